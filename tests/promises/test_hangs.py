"""Nothing hangs: a collective that cannot succeed fails by name, and a rank that waits says for which."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from plain import PAIRS, X, Y, logged, supervised
from ranks import Job, on_ranks
from torch.utils.data import Subset
from toys import Points, Regression, assert_same_run, fit, saved_steps, trainer

import accel_train as at
from accel_train.runtime import watchdog

ELEVEN = Subset(PAIRS, range(11))


def with_metric(where):
    from torchmetrics.regression import MeanAbsoluteError  # slow to import, and only some ranks need it

    class Measured(at.Supervised):
        def __init__(self, model, loss_fn):
            super().__init__(model, loss_fn)
            self.error = MeanAbsoluteError()

        def evaluate(self, batch):
            if where == "evaluate":
                self.error.update(self.predict(batch), batch[1])
            return {"outputs": self.predict(batch), "targets": batch[1]}

        def summarize(self, rows):
            metric = MeanAbsoluteError() if where == "no attribute" else self.error
            if where != "evaluate":
                metric.update(rows["outputs"], rows["targets"])
            return {"error": metric.compute()}

    return supervised(kind=Measured)


def use_torchmetrics():
    for where in ("evaluate", "summarize"):
        fit(task := with_metric(where), PAIRS, ELEVEN, run_dir=where, eval_every=2)
        expected = (task.model(X[:11]) - Y[:11]).abs().mean().item()
        assert logged("val/error", where)[6] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(at.InputError, match=r"summarize\(\) runs on the main process alone"):
        next(trainer(with_metric("no attribute"), PAIRS, ELEVEN).steps())


@pytest.mark.slow
def test_torchmetrics_gives_the_score_of_all_samples_or_fails_by_name_on_two_ranks():
    on_ranks(2, use_torchmetrics)


class Gathering(at.Supervised):
    def loss(self, outputs, batch):
        dist.all_gather([torch.empty_like(outputs) for _ in range(2)], outputs.detach())
        return super().loss(outputs, batch)


class TalkingPreview(at.Supervised):
    def preview(self, batch):
        dist.barrier()
        return {}


def communicate():
    assert fit(supervised(kind=Gathering), PAIRS, PAIRS, run_dir="even").step == 6
    failures = [
        (Gathering, ELEVEN, {}, "11 samples in batches of 4 do not divide evenly"),
        (Gathering, Subset(PAIRS, range(13)), {}, "13 samples in batches of 4 do not divide evenly"),
        (TalkingPreview, PAIRS, {}, r"preview\(\) runs on the main process alone"),
        (Gathering, None, {"micro_batch_size": 3}, "the forward pass or the loss communicates"),
    ]
    for number, (kind, val_data, settings, message) in enumerate(failures):
        with pytest.raises(at.InputError, match=message):
            next(trainer(supervised(kind=kind), PAIRS, val_data, run_dir=f"run-{number}", **settings).steps())


def test_a_collective_that_not_all_ranks_would_join_fails_by_name_by_the_first_step():
    on_ranks(2, communicate)


def leave_the_other_waiting(stuck_rank):
    watchdog.TELL_AFTER_S = watchdog.GRACE_AFTER_SIGNAL_S = 0.2
    task = supervised()
    for step in trainer(task, PAIRS, save_every=1).steps():
        if step == 2 and dist.get_rank() == stuck_rank:
            task.model.register_forward_hook(lambda *_: time.sleep(600))


@pytest.mark.parametrize("stuck_rank", [0, 1])
def test_a_rank_that_waits_says_for_which_and_obeys_sigterm(stuck_rank):
    job = Job(leave_the_other_waiting, stuck_rank, count=2)
    waiting = job.processes[1 - stuck_rank]
    try:
        job.wait_for(lambda: f"s for process {stuck_rank}" in job.output and 2 in saved_steps())
        os.kill(waiting.pid, signal.SIGTERM)
        waiting.join(60)
        assert waiting.exitcode == 128 + signal.SIGTERM, job.output
    finally:
        for process in job.processes:
            process.kill()
    assert f"exits, as process {stuck_rank} is not coming" in job.output


def outlive_the_launcher():
    """This process stands for the launcher, and its child for a rank."""
    os.environ["TORCHELASTIC_RUN_ID"] = "test"
    launcher = os.getpid()
    if os.fork():
        while not Path("built").exists():
            time.sleep(0.01)
        os._exit(0)
    outcome = "trained"
    try:
        running = trainer(supervised(), PAIRS)
        Path("built").touch()
        while os.getppid() == launcher:
            time.sleep(0.01)
        running.fit()
    except SystemExit as leaving:
        outcome = str(leaving.code)
    finally:
        Path("writing").write_text(outcome)
        os.rename("writing", "outcome")
        os._exit(0)


def wait_for_outcome():
    deadline = time.monotonic() + 120
    while not Path("outcome").exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return Path("outcome").read_text()


def test_a_rank_whose_launcher_died_before_fit_does_not_start():
    Job(outlive_the_launcher)
    assert wait_for_outcome() == str(128 + signal.SIGTERM)
    assert not Path("run").exists()


RANK = """
import os, pathlib, time
import torch, accel_train as at
launcher = os.getppid()
os.kill(launcher, 9)
while os.getppid() == launcher:
    time.sleep(0.01)
task = at.Supervised(torch.nn.Linear(1, 1), torch.nn.functional.mse_loss)
try:
    at.Trainer(task, [(torch.ones(1), torch.ones(1))], at.TrainConfig(run_dir="run", steps=2)).fit()
finally:
    pathlib.Path("outcome").touch()
"""


@pytest.mark.slow
def test_a_rank_whose_real_launcher_died_while_the_data_loaded_does_not_start():
    Path("rank.py").write_text(RANK)
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "1", "rank.py"]
    assert subprocess.run(launch).returncode == -signal.SIGKILL
    wait_for_outcome()
    assert not Path("run").exists()


class Hanging(Points):
    """On the last process, each reader hangs in its second sample from step 4 on."""

    def __init__(self, may_hang=False):
        super().__init__(64, noisy=True)
        self.may_hang, self.step = may_hang and os.environ.get("RANK", "1") == "1", 0
        self.late_reads = 0

    def set_step(self, step):
        self.step = step

    def __getitem__(self, index):
        self.late_reads += self.step >= 3
        if self.may_hang and self.late_reads > 1:
            Path(f"hung-{os.getpid()}").touch()
            re.match("(a+)+b", "a" * 99) if Path("hold the GIL").exists() else time.sleep(600)
        return super().__getitem__(index)


def load_until_hung(may_hang, workers, run_dir="run"):
    watchdog.TELL_AFTER_S = watchdog.HUNG_AFTER_S = 0.2
    data = Hanging(may_hang)
    fit(Regression(dropout=0.2), data, run_dir=run_dir, batch_size=4, micro_batch_size=1, workers=workers)


def hung_workers():
    return [psutil.Process(int(path.name[5:])) for path in Path().glob("hung-*")]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
@pytest.mark.parametrize(("count", "workers"), [(1, 0), (1, 2), (2, 1)])
def test_a_hung_read_is_named_and_sigterm_saves_the_finished_steps(count, workers):
    """With two ranks, the signal goes only to the one that does not hang."""
    job = Job(load_until_hung, True, workers, count=count)
    try:
        job.wait_for(lambda: "to read samples" in job.output and hung_workers())
        hung = hung_workers()
        job.processes[0].terminate()
    finally:
        assert job.exit_codes(60) == [128 + signal.SIGTERM] * count, job.output
    assert saved_steps() == [3] and all(map(has_ended, hung))
    for run_dir in ("run", "unbroken"):
        Job(load_until_hung, False, 0, run_dir, count=count).results()
    assert_same_run("run", "unbroken")


def test_a_hung_worker_ends_with_a_job_that_is_killed():
    if sys.platform == "linux":
        Path("hold the GIL").touch()
    job = Job(load_until_hung, True, 1)
    job.wait_for(hung_workers)
    [worker] = hung_workers()
    job.processes[0].kill()
    deadline = time.monotonic() + 60
    while not has_ended(worker):
        assert time.monotonic() < deadline or worker.kill()
        time.sleep(0.01)
