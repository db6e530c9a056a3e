"""Evaluation never costs work: what is due is saved first, a failure is made up for, and a mistake shows at once."""

import io
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from plain import PAIRS, assert_same_state, logged, mlp, supervised
from ranks import Job
from torch import nn
from toys import Points, Regression, assert_same_run, fit, rows, saved_steps, trainer

import accel_train as at
from accel_train.cli import main

SETTINGS = {"steps": 4, "eval_every": 2, "log_every": 1, "best_metric": "val/loss", "optimizer": "SGD"}


class Troubled(at.Supervised):
    """Calls `trouble` in the evaluation that follows its second step."""

    def __init__(self, model, loss_fn):
        super().__init__(model, loss_fn)
        self.trouble = lambda: None
        self.register_buffer("updates", torch.zeros(()))

    def after_update(self):
        self.updates += 1

    def evaluate(self, batch):
        if self.updates == 2:
            self.trouble()
        return super().evaluate(batch)


def train(trouble=lambda: None, **settings):
    task = supervised(kind=Troubled)
    task.trouble = trouble
    return fit(task, PAIRS, PAIRS, **SETTINGS | settings)


def assert_made_up_for(**settings):
    """The best score is that of the troubled evaluation, as the loss falls and the highest is asked for."""
    assert train(best_mode="max", **settings).best_checkpoint.name == "step-00000002"
    train(best_mode="max", run_dir="unbroken", **settings)
    assert_same_run("run", "unbroken")


def be_killed_in_evaluation():
    train(lambda: os.kill(os.getpid(), signal.SIGKILL), save_every=2, best_mode="max")


def test_a_kill_in_an_evaluation_finds_the_due_checkpoint_on_the_disk():
    assert Job(be_killed_in_evaluation).exit_codes() == [-signal.SIGKILL]
    assert saved_steps() == [2]
    assert_made_up_for(save_every=2)


@pytest.mark.parametrize("save_every", [2, None])
@pytest.mark.parametrize("error", [ZeroDivisionError, torch.OutOfMemoryError])
def test_an_evaluation_that_failed_is_made_up_for(error, save_every):
    def fail():
        raise error

    with pytest.raises(error):
        train(fail, save_every=save_every, best_mode="max")
    assert saved_steps() == [2]
    assert_made_up_for(save_every=save_every)


def evaluate_until_released():
    def wait():
        Path(f"evaluating-{os.getpid()}").touch()
        while not Path("released").exists():
            time.sleep(0.01)

    train(wait, best_mode="max")


@pytest.mark.parametrize("then", ["killed", "released"])
def test_a_signal_saves_while_evaluate_is_still_running(then):
    job = Job(evaluate_until_released)
    [process] = job.processes
    job.wait_for(Path(f"evaluating-{process.pid}").exists)
    assert saved_steps() == []
    os.kill(process.pid, signal.SIGTERM)
    job.wait_for(lambda: saved_steps() == [2])
    if then == "killed":
        process.kill()
    else:
        Path("released").touch()
    assert job.exit_codes() == [-signal.SIGKILL if then == "killed" else 128 + signal.SIGTERM], job.output
    assert_made_up_for()


def test_a_signal_to_another_rank_in_an_evaluation_saves_and_stops_all():
    job = Job(evaluate_until_released, count=2)
    job.wait_for(lambda: len(list(Path().glob("evaluating-*"))) == 2)
    os.kill(job.processes[1].pid, signal.SIGTERM)
    job.wait_for(lambda: "SIGTERM" in job.output)
    Path("released").touch()
    assert job.exit_codes() == [128 + signal.SIGTERM] * 2, job.output
    assert saved_steps() == [2]


def train_and_edit(edits, run_dir="run", stop_after=None):
    """An edit in the loop's body changes the tensors, so the checkpoint from before the evaluation is replaced."""
    running = trainer(supervised(), PAIRS, PAIRS, run_dir=run_dir, stop_after=stop_after, save_every=2, **SETTINGS)
    for step in running.steps():
        if edits and step == 2:
            running.task.model[4].bias.data.fill_(7)


def test_what_the_loops_body_changes_at_an_evaluation_reaches_the_checkpoint():
    train_and_edit(True)
    assert at.load("run/checkpoints/step-00000002", supervised()).model[4].bias.tolist() == [7, 7]
    assert sorted(os.listdir("run/checkpoints")) == ["step-00000002", "step-00000004"]


def test_scores_are_added_to_a_checkpoint_without_writing_its_tensors_again():
    for step in trainer(supervised(), PAIRS, PAIRS, **SETTINGS).steps():
        if step == 4:
            os.link("run/checkpoints/step-00000004/model.safetensors", "before")
    assert os.path.samefile("before", at.Run("run").best_checkpoint / "model.safetensors")


def die_at(point, edits):
    """Be killed just before the n-th change to a file, counted from the end of the evaluation."""
    seen, is_counting = 0, False

    def audit(event, args):
        nonlocal seen, is_counting
        is_write = event == "open" and isinstance(args[2], int) and args[2] & os.O_ACCMODE
        if is_counting and (is_write or event in ("os.rename", "os.mkdir", "os.chmod", "os.remove", "os.rmdir")):
            seen += 1
            if seen == point:
                os.kill(os.getpid(), signal.SIGKILL)
        is_counting = is_counting or (event == "os.rename" and str(args[1]).endswith("step-00000002"))

    sys.addaudithook(audit)
    train_and_edit(edits, stop_after=2)
    is_counting = False


@pytest.mark.parametrize("edits", [False, True], ids=["amended", "replaced"])
@pytest.mark.slow
def test_a_kill_at_every_file_operation_after_the_checkpoint_from_before_an_evaluation(edits):
    train_and_edit(edits, "unbroken")
    for point in range(1, 50):
        shutil.rmtree("run", ignore_errors=True)
        job = Job(die_at, point, edits)
        assert job.exit_codes() in ([0], [-signal.SIGKILL]), job.output
        assert main(["inspect", "run"]) == 0, point
        assert at.load_checkpoint("run", supervised(), missing_ok=True).step == at.Run("run").step == 2
        train_and_edit(edits)
        assert_same_run("run", "unbroken")
        assert at.Run("run").best_checkpoint.name == at.Run("unbroken").best_checkpoint.name
        assert sorted(os.listdir("run/checkpoints")) == ["step-00000002", "step-00000004"]
        if job.exit_codes() == [0]:
            break
    assert (10 if edits else 3) < point < 49


MISTAKES = {
    "a misspelt key": ("evaluate", lambda batch: {"score": batch["z"]}, KeyError),
    "no dict": ("evaluate", lambda batch: batch["x"], at.InputError),
    "too few rows": ("evaluate", lambda batch: {"score": batch["x"][:1]}, at.InputError),
    "a misspelt method": ("summarize", lambda rows: rows.men(), AttributeError),
    "no number": ("summarize", lambda rows: {"score": torch.ones(3, 3, 3)}, at.InputError),
    "no picture": ("preview", lambda batch: {"picture": torch.zeros(2, 5, 5, 5)}, at.InputError),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_in_a_hook_shows_by_the_first_step(name):
    hook, function, error = MISTAKES[name]
    task = Regression()
    setattr(task, hook, function)
    with pytest.raises(error):
        next(trainer(task, val_data=Points(), steps=1000).steps())
    assert fit(Regression(), val_data=Points(), best_metric="val/loss").best_checkpoint.name == "step-00000006"


def test_a_misspelt_best_metric_is_told_by_the_first_step(capsys):
    settings = {"steps": 1000, "best_metric": "val/the_loss"}
    with pytest.raises(at.InputError, match="evaluation gives no 'val/the_loss'"):
        next(trainer(Regression(), val_data=Points(4), **settings).steps())
    next(trainer(Regression(), val_data=Points(), **settings).steps())  # where more samples might bring the key
    assert "warning: on one batch, best_metric" in capsys.readouterr().err


def test_what_one_batch_is_too_small_for_is_only_warned_of(capsys):
    task = Regression()
    task.evaluate = lambda batch: {"index": batch["index"]}
    task.summarize = lambda rows: {"twentieth": rows["index"].kthvalue(20).values}
    assert fit(task, val_data=Points()).metrics["val/twentieth"] == 19
    assert "may only be too few samples" in capsys.readouterr().err


class Leaky(at.Supervised):
    def __init__(self, model, loss_fn):
        super().__init__(model, loss_fn)
        self.seen, self.calls, self.generator = [], 0, torch.Generator().manual_seed(0)
        self.register_buffer("total", torch.zeros(()))

    def evaluate(self, batch):
        self.seen.append(torch.rand((), generator=self.generator))
        self.calls += 1
        self.total += 1
        return super().evaluate(batch)


def test_the_trial_leaves_no_trace():
    def noisy():
        return nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), mlp())

    tried, untried = supervised(noisy, Leaky), supervised(noisy, Leaky)
    fit(tried, PAIRS, PAIRS, stop_after=3, log_every=1)
    fit(untried, PAIRS, run_dir="untried", stop_after=3, log_every=1)
    assert (tried.seen, tried.calls) == ([], 0)
    assert torch.equal(tried.generator.get_state(), untried.generator.get_state())
    assert_same_state(tried, untried)
    assert rows() == rows("untried")


@pytest.mark.parametrize("number", [np.float64(0.5), np.float32(0.5), np.int64(3), np.array(0.5), np.bool_(True)])
def test_numpy_numbers_are_logged(number):
    class Logging(Regression):
        def loss(self, outputs, batch):
            return {"loss": super().loss(outputs, batch), "term": number, "mean": at.Mean(number, np.int64(1))}

        def summarize(self, rows):
            return {"summary": number}

    metrics = fit(Logging(), val_data=Points(), steps=1).metrics
    assert {metrics[key] for key in ("train/term", "train/mean", "val/term", "val/summary")} == {float(number)}


def test_a_users_key_is_never_mixed_with_one_of_ours():
    names = ("lr", "grad_norm", "epoch", "samples", "skipped_steps")

    class Clashing(Regression):
        def loss(self, outputs, batch):
            return {"loss": super().loss(outputs, batch)} | dict.fromkeys(names, -1.0)

    fit(Clashing())
    fit(Regression(), run_dir="plain")
    [clashing], [plain] = rows(), rows("plain")
    for name in names:
        assert (clashing[f"train/{name}"], clashing[f"trainer/{name}"]) == (-1, plain[f"train/{name}"])


def lose_the_terminal(how):
    if how == "pipe":
        reading, writing = os.pipe()
    else:
        reading, writing = os.openpty()
    os.dup2(writing, 2)
    sys.stderr = sys.__stderr__ = io.TextIOWrapper(io.FileIO(2, "w", closefd=False), line_buffering=True)
    for step in trainer(Regression(), val_data=Points(), log_every=1, eval_every=1).steps():
        if step == 2:
            os.close(reading)


@pytest.mark.parametrize("how", ["pipe", "terminal"])
def test_a_run_outlives_its_terminal(how):
    Job(lose_the_terminal, how).results()
    assert list(logged("val/loss")) == [1, 2, 3, 4, 5, 6]
