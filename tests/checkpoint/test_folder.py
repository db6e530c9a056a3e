"""A run's folder: checkpoints that will not go or have gone, and readers of a run that is live."""

import errno
import fcntl
import itertools
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
from plain import PAIRS, supervised
from ranks import Job
from toys import assert_same_run, fit, rows, saved_steps, trainer

import accel_train as at
from accel_train.checkpoint import lease
from accel_train.cli import main
from accel_train.runtime.files import fsync, in_parallel

OFTEN = {"steps": 8, "save_every": 1, "keep": 2}


def test_a_checkpoint_that_was_moved_and_linked_back_loses_only_its_link():
    fit(supervised(), PAIRS, stop_after=2, **OFTEN)
    old = Path("run/checkpoints/step-00000001")
    old.symlink_to(old.rename("archive").absolute())
    for stop in (5, None):
        fit(supervised(), PAIRS, stop_after=stop, **OFTEN)
    assert sorted(os.listdir("run/checkpoints")) == ["step-00000007", "step-00000008"]
    assert at.load_checkpoint("archive", supervised()).step == 1


def train_without_permission(refused_event):
    """By an audit hook, since a file's mode does not stop root."""

    def refuse(event, args):
        if event == refused_event and "step-00000001" in str(args[0]) and "writing" not in str(args[0]):
            raise PermissionError(13, "Permission denied")

    sys.addaudithook(refuse)
    for stop in (4, 6, None):
        fit(supervised(), PAIRS, stop_after=stop, **OFTEN)


@pytest.mark.parametrize("refused_event", ["os.rename", "shutil.rmtree"])
def test_a_checkpoint_that_cannot_be_deleted_is_warned_of_once_and_blocks_nothing(refused_event):
    job = Job(train_without_permission, refused_event)
    job.results()
    assert job.output.count("could not delete") == 1
    assert [step for step in saved_steps() if step > 1] == [7, 8]


@pytest.mark.parametrize("how", ["deleted", "empty", "not mounted"])
def test_missing_checkpoints_beside_a_log_are_refused_and_the_log_stays(how):
    fit(supervised(), PAIRS, stop_after=4, log_every=1, **OFTEN)
    before, folder = rows(), Path("run/checkpoints")
    folder.rename("elsewhere")
    if how == "empty":
        folder.mkdir()
    elif how == "not mounted":
        folder.symlink_to(Path("nowhere").absolute())
    with pytest.raises(at.InputError, match="checkpoints are missing from"):
        fit(supervised(), PAIRS, log_every=1, **OFTEN)
    assert rows() == before


def be_killed_before_saving():
    for step in trainer(supervised(), PAIRS, log_every=1).steps():
        if step == 3:
            os._exit(1)


def test_a_run_that_was_killed_before_its_first_checkpoint_starts_again_and_keeps_its_old_log():
    Job(be_killed_before_saving).exit_codes()
    before = Path("run/metrics.jsonl").read_text()
    for run_dir in ("run", "unbroken"):
        fit(supervised(), PAIRS, run_dir=run_dir, log_every=1)
    assert_same_run("run", "unbroken")
    assert Path("run/metrics-before-restart.jsonl").read_text() == before


def test_the_lock_is_an_flock_on_the_runs_lock_file():
    """So that it also holds between releases."""
    fit(supervised(), PAIRS, stop_after=1)
    with open("run/.accel_train.lock") as file:
        for _ in trainer(supervised(), PAIRS, stop_after=2).steps():
            with pytest.raises(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(at.InputError, match="another run is already using it"):
            fit(supervised(), PAIRS)


def be_outlived_by_a_child():
    for _ in trainer(supervised(), PAIRS).steps():
        if os.fork() == 0:
            Path("child.tmp").write_text(str(os.getpid()))
            os.rename("child.tmp", "child")
            signal.alarm(60)
            signal.pause()
        os._exit(1)


def test_a_forked_child_that_outlives_its_run_does_not_keep_the_lock():
    job = Job(be_outlived_by_a_child)
    while not Path("child").exists() or job.processes[0].is_alive():
        assert "Traceback" not in job.output
        time.sleep(0.005)
    try:
        assert fit(supervised(), PAIRS).step == 6
    finally:
        os.kill(int(Path("child").read_text()), signal.SIGKILL)


def test_a_file_system_without_locks_still_refuses_a_second_run(monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(lease, "RENEW_EVERY_S", 0.05)
    for _ in trainer(supervised(), PAIRS, stop_after=1).steps():
        with pytest.raises(at.InputError, match="another run is already using it"):
            fit(supervised(), PAIRS)
    assert fit(supervised(), PAIRS).step == 6


@pytest.mark.parametrize(
    ("starts", "left"),
    [
        ([{"keep": 1, "keep_every": 2}, {"keep": 1}, {"keep": 1}], [2, 4, 12]),
        ([{"keep": None}, {"keep": 1}, {"keep": 1}], [1, 2, 3, 4, 12]),
        ([{"keep": 1}, {"keep": 1, "keep_every": 4}, {"keep": 1}], [4, 8, 12]),
        ([{"keep": 1}, {"keep": 2}, {"keep": 3}], [10, 11, 12]),
        ([{"keep": 4}, {"keep": 4}, {"keep": 1}], [7, 8, 12]),
    ],
)
def test_a_resume_deletes_nothing_that_an_earlier_start_would_have_kept(starts, left):
    for stop, settings in zip((4, 8, 12), starts, strict=True):
        fit(supervised(), PAIRS, steps=12, save_every=1, stop_after=stop, **settings)
    assert saved_steps() == left


READERS = {
    "load": lambda: at.load("run", supervised()),
    "load the best": lambda: at.load("run", supervised(), best=True),
    "load_checkpoint": lambda: at.load_checkpoint("run", supervised(), missing_ok=True).path.name,
    "load_weights": lambda: at.load_weights(supervised(), "run"),
    "best_checkpoint": lambda: at.Run("run").best_checkpoint.name,
    "inspect": lambda: main(["inspect", "run"]) == 0,
    "export": lambda: main(["export", "run", "out.safetensors"]) == 0,
}


def read_while_pruning():
    """Just before a reader's n-th look at a file, the run saves its next step and prunes the last."""
    settings = {"steps": 2, "keep": None, "eval_every": 1, "best_metric": "val/loss", "optimizer": "SGD"}
    fit(supervised(), PAIRS, PAIRS, run_dir="whole", batch_size=16, **settings)
    countdown = 0

    def audit(event, args):
        nonlocal countdown
        if event in ("open", "os.scandir", "os.listdir") and "checkpoints" in str(args[0]) and countdown:
            countdown -= 1
            if not countdown:
                os.rename("run/next", "run/checkpoints/step-00000002")
                shutil.rmtree("run/checkpoints/step-00000001")

    sys.addaudithook(audit)
    for name, read in READERS.items():
        for point in itertools.count(1):
            shutil.rmtree("run", ignore_errors=True)
            shutil.copytree("whole", "run")
            os.rename("run/checkpoints/step-00000002", "run/next")
            countdown = point
            assert read(), (name, point)
            was_in_time, countdown = countdown == 0, 0
            if not was_in_time:
                break
        assert point > 2, name


def test_readers_of_a_live_run_retry_when_a_checkpoint_is_pruned_under_them():
    job = Job(read_while_pruning)
    job.results()
    assert "damaged" not in job.output.lower()


def test_a_failure_on_one_thread_is_raised_once_the_others_have_ended():
    def write_late():
        time.sleep(0.05)
        Path("late").touch()

    with pytest.raises(FileNotFoundError):
        in_parallel(lambda: fsync(Path("missing")), write_late)
    assert Path("late").exists()


def test_pruned_checkpoints_are_gone_when_the_run_ends():
    fit(supervised(), PAIRS, save_every=1, keep=1)
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-00000006"]


@pytest.mark.parametrize("key", ["steps", "epochs"])
def test_a_run_that_is_made_longer_keeps_each_checkpoint_that_it_had_ended_with(key):
    ends = [fit(supervised(), PAIRS, save_every=1, keep=2, allow_changes=[key], **{key: n}).step for n in (3, 7, 12)]
    assert saved_steps() == [ends[0], ends[1], ends[2] - 1, ends[2]]
