"""Promises 2 and 7: kills, damage, full disks, signals and exceptions never cost a run."""

import os
import random
import resource
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from ranks import Job
from toys import EVERYTHING, Averaged, Points, Regression, assert_identical, assert_same_run, fit, saved_steps, trainer

import accel_train as at
from accel_train.checkpoint import format
from accel_train.cli import main

SHORT = {"steps": 3, "save_every": 1, "keep": 1, "log_every": 1}


def die_at(point):
    """Continue from step 1, and be killed just before the n-th thing that happens to a file."""
    seen, run = 0, os.path.abspath("run")

    def count():
        nonlocal seen
        if (seen := seen + 1) == point:
            os.kill(os.getpid(), signal.SIGKILL)

    def audit(event, args):
        is_removal = event in ("os.remove", "os.rmdir")  # rmtree gives relative names
        changes = event in ("os.rename", "os.mkdir", "os.chmod") or (event == "open" and args[2] & os.O_ACCMODE)
        if is_removal or (changes and str(args[0]).startswith(run)):
            count()

    running, real_fsync = trainer(Regression(), **SHORT, stop_after=2), os.fsync
    os.fsync = lambda descriptor: count() or real_fsync(descriptor)
    sys.addaudithook(audit)
    running.fit()
    seen = point


def test_a_kill_at_every_point_of_a_save_and_clean_up():
    fit(Regression(), run_dir="unbroken", **SHORT)
    fit(Regression(), run_dir="start", **SHORT, stop_after=1)
    for point in range(1, 100):
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree("start", "run")
        job = Job(die_at, point)
        assert job.exit_codes() in ([0], [-signal.SIGKILL]), job.output
        assert main(["inspect", "run"]) == 0
        assert list(trainer(Regression(), **SHORT).steps()) in ([2, 3], [3])
        assert_same_run("run", "unbroken")
        assert os.listdir("run/checkpoints") == ["step-00000003"]
        if job.exit_codes() == [0]:
            break
    assert 20 < point < 99


def train_long(run_dir="run", steps=150, workers=0):
    settings = EVERYTHING | {"save_every": 1, "keep": 1, "log_every": 7, "micro_batch_size": 4}
    fit(Averaged(width=64), Points(noisy=True), run_dir=run_dir, steps=steps, workers=workers, **settings)


@pytest.mark.slow
def test_kills_at_random_moments():
    chooser, reached = random.Random(0), 0
    for _ in range(6):
        job = Job(train_long, "run", 200, 1)  # its orphaned worker must not keep the lock
        job.wait_for(lambda: max(saved_steps(), default=0) > reached)  # noqa: B023
        time.sleep(chooser.random() * 0.03)
        job.processes[0].kill()
        assert job.exit_codes() == [-signal.SIGKILL]
        reached = max(saved_steps())
    train_long("run", 200)
    train_long("unbroken", 200)
    assert_same_run("run", "unbroken")


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "flipped weight": lambda c: flip(c / "model.safetensors", -1),
    "flipped moment": lambda c: flip(c / "optimizer.safetensors", -1),
    "flipped step": lambda c: flip(c / "manifest.json", (c / "manifest.json").read_text().index('"step": ') + 8),
    "truncated weights": lambda c: os.truncate(c / "model.safetensors", 100),
    "empty manifest": lambda c: os.truncate(c / "manifest.json", 0),
    "missing file": lambda c: (c / "optimizer.safetensors").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside(damage, tmp_path, capsys):
    fit(Regression(), run_dir="unbroken", log_every=1)
    fit(Regression(), save_every=2, stop_after=4, log_every=1)
    DAMAGE[damage](tmp_path / "run/checkpoints/step-00000004")
    assert main(["inspect", "run"]) != 0
    capsys.readouterr()
    assert list(trainer(Regression(), log_every=1).steps()) == [3, 4, 5, 6]
    assert "step-00000004 is damaged" in capsys.readouterr().err
    assert (tmp_path / "run/checkpoints/damaged-step-00000004/manifest.json").exists()
    assert_same_run("run", "unbroken")


def test_with_no_whole_checkpoint_the_run_never_starts_again(tmp_path):
    fit(Regression(), stop_after=2)
    DAMAGE["flipped weight"](tmp_path / "run/checkpoints/step-00000002")
    for _ in range(2):
        with pytest.raises(ValueError, match=r"every checkpoint .* is damaged"):
            fit(Regression())
    with pytest.raises(ValueError, match="damaged"):
        at.load_checkpoint("run", Regression(), missing_ok=True)


def run_out_of_space():
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
    running = trainer(Regression(width=2000), save_every=1, keep=1)
    with pytest.raises(at.RunError, match=r"could not write .*step-00000003.*intact"):
        running.fit()
    left = sorted(os.listdir("run/checkpoints"))
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    return left, next(iter(running.steps()))


def test_a_failed_write_is_reported_and_costs_nothing():
    fit(Regression(width=2000), stop_after=2)
    [(left, next_step)] = Job(run_out_of_space).results()
    assert left == ["step-00000002"]
    assert next_step > 3  # what could not be saved was still in memory
    fit(Regression(width=2000))
    fit(Regression(width=2000), run_dir="unbroken")
    assert_same_run("run", "unbroken")


def test_a_slow_writer_saves_its_own_step_while_training_goes_on(monkeypatch):
    may_write, write = threading.Event(), format.write
    monkeypatch.setattr(format, "write", lambda *args: may_write.wait(60) and write(*args))
    running = trainer(Regression(), save_every=3)
    for step in running.steps():
        if step == 3:
            then = {name: tensor.clone() for name, tensor in running.task.state_dict().items()}
        if step == 6:
            assert saved_steps() == []
            may_write.set()
    assert_identical(dict(at.load("run/checkpoints/step-00000003").state_dict()), then)


def signalled(number, run_dir):
    os.setpgid(0, 0)
    running = trainer(Averaged(), Points(noisy=True), run_dir=run_dir, steps=12, workers=1, **EVERYTHING)
    for step in running.steps():
        if step == 2 and number and running.accelerator.is_last_process:
            os.killpg(0, number)  # the workers get it too, as from a terminal or a scheduler


@pytest.mark.parametrize(("number", "count"), [(signal.SIGTERM, 2), (signal.SIGUSR1, 1), (signal.SIGINT, 1)])
def test_a_signal_saves_on_all_ranks_and_exits(number, count):
    job = Job(signalled, number, "run", count=count)
    assert job.exit_codes() == [1 if number == signal.SIGINT else 128 + number] * count, job.output
    assert saved_steps() == [2]
    for run_dir in ("run", "unbroken"):
        Job(signalled, 0, run_dir, count=count).results()
    assert_same_run("run", "unbroken")


def hang():
    for _ in trainer(Regression()).steps():
        Path("hanging").touch()
        time.sleep(600)


def test_a_second_run_is_locked_out_and_a_second_ctrl_c_exits_at_once():
    job = Job(hang)
    job.wait_for(Path("hanging").exists)
    with pytest.raises(ValueError, match="another run is already using it"):
        fit(Regression())
    os.kill(job.processes[0].pid, signal.SIGINT)
    job.wait_for(lambda: "again to exit at once" in job.output)
    os.kill(job.processes[0].pid, signal.SIGINT)
    assert job.exit_codes() == [-signal.SIGINT]
    assert fit(Regression()).step == 6


class Fragile(Regression):
    def predict(self, batch):
        if 17 in batch["index"]:
            raise ZeroDivisionError("in the model")
        return super().predict(batch)


def fail(where):
    task, data = (Fragile(), Points()) if where == "model" else (Regression(), Points(broken=[17]))
    fit(task, data, batch_size=2, steps=100, workers=int(where == "worker"))


@pytest.mark.parametrize(("where", "named"), [("model", "samples [17]"), ("worker", "sample 17 (point-17): KeyError")])
def test_an_exception_on_one_rank_ends_the_job_and_names_the_sample(where, named):
    job = Job(fail, where, count=2)
    assert all(job.exit_codes())
    assert named in job.output


def test_a_single_process_saves_the_step_before_an_exception():
    settings = EVERYTHING | {"batch_size": 4, "micro_batch_size": 2, "steps": 20}
    with pytest.raises(RuntimeError, match="sample 17"):
        fit(Averaged(), Points(60, broken=[17]), **settings)
    assert saved_steps()
    fit(Averaged(), Points(60), **settings)
    fit(Averaged(), Points(60), run_dir="unbroken", **settings)
    assert_same_run("run", "unbroken")


def test_retention_keeps_the_last_the_regular_and_the_best():
    scores = iter([torch.nan, 0.2, 0.9, torch.nan, 0.5, 0.1, 0.9, 0.3, 0.2, 0.1, 0.4])

    def scored():
        task = Regression()
        task.evaluate = lambda batch: {"score": torch.tensor(next(scores))}
        return task

    settings = {"steps": 11, "eval_every": 1, "save_every": 1, "keep": 2, "keep_every": 4, "val_data": Points(2)}
    for stop in (5, None):
        result = fit(scored(), best_metric="val/score", best_mode="max", stop_after=stop, **settings)
    assert saved_steps() == [3, 4, 8, 10, 11]
    assert result.best_checkpoint.name == "step-00000003"
    assert_identical(at.load("run", best=True).state_dict(), at.load(result.best_checkpoint).state_dict())


def test_saving_by_elapsed_time():
    fit(Regression(), save_every=None, save_every_minutes=1e-9, keep=None)
    fit(Regression(), run_dir="never", save_every=None, save_every_minutes=600, keep=None)
    assert (saved_steps(), saved_steps("never")) == ([1, 2, 3, 4, 5, 6], [6])


def test_half_trained_weights_are_never_taken_for_fresh_ones():
    task, calls = Regression(), iter([1, 1, 0, 1, 1, 1, 1, 1, 1])
    task.after_update = lambda: 1 / next(calls)
    running = trainer(task)
    with pytest.raises(ZeroDivisionError):
        running.fit()
    with pytest.raises(ValueError, match="half trained"):
        running.fit()
