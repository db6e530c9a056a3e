"""`check` passes what keeps the promises, and names what does not."""

import time
import weakref
from pathlib import Path

import pytest
import torch
from plain import PAIRS, assert_same_state
from ranks import Job, on_ranks
from torch.utils.data import Subset, get_worker_info
from toys import EVERYTHING, Averaged, Masked, Points, Regression, TwoMasks, fit, trainer
from train.test_batch_loss import SAMPLES, Clip
from train.test_phases import LATE, Gan

import accel_train as at
from accel_train.cli import main


def check(task, data=None, val_data=None, **settings):
    findings = trainer(task, data, val_data, **settings).check()
    assert bool(findings) == (not findings.failed)
    return {row.check: f"{row.outcome} {row.details}" for row in findings.rows}


def failures(found):
    return [name for name, text in found.items() if text.startswith("FAILED")]


def check_sound_tasks():
    task = TwoMasks(dropout=0.3)
    found = check(task, Points(noisy=True), Points(5, seed=1), micro_batch_size=3, clip_norm=1.0)
    assert [text for text in found.values() if not text.startswith("ok")] == [] and len(found) == 10
    assert_same_state(task, TwoMasks())
    assert not failures(check(Clip(), SAMPLES)) and not failures(check(Gan(), PAIRS, **LATE))
    assert not Path("run").exists()


@pytest.mark.parametrize("count", [1, 2])
def test_sound_tasks_pass_and_are_left_untouched(count):
    on_ranks(count, check_sound_tasks)


class Centred(Regression):
    def predict(self, batch):
        return self.net(batch["x"] - batch["x"].mean(0))


CALLS = weakref.WeakKeyDictionary()


class Counting(Regression):
    def loss(self, outputs, batch):
        return super().loss(outputs, batch) * (1 + CALLS.get(self, 0))

    def after_update(self):
        CALLS[self] = CALLS.get(self, 0) + 1


class Unseeded(Regression):
    def predict(self, batch):
        return super().predict(batch) + time.perf_counter() % 1


class Clocked(Points):
    def __getitem__(self, index):
        return super().__getitem__(index) | {"x": self.x[index] + time.perf_counter() % 1}


class ByWorker(Points):
    def __getitem__(self, index):
        return super().__getitem__(index) | {"x": self.x[index] + bool(get_worker_info())}


class Compiling(Regression):
    def predict(self, batch):
        return super().predict(batch) * (2 if torch.compiler.is_compiling() else 1)


class BadPreview(Regression):
    def preview(self, batch):
        return {"picture": batch["image"]}


WHOLE = Points(40, noisy=True)


@pytest.mark.parametrize(
    ("arguments", "settings", "name", "cause"),
    [
        ([Centred(dropout=0.5, norm=True)], {}, "micro-batch size", "Samples may meet in predict()"),
        ([Counting()], {}, "resume", "No checkpoint holds state outside the Task"),
        ([Unseeded()], {}, "same bits", "non-deterministic kernel: set deterministic"),
        ([Regression(), Clocked()], {}, "same batches", "reads the clock"),
        ([Regression(), ByWorker()], {}, "workers", "get_worker_info"),
        ([Regression(), Points(broken=list(range(23)))], {}, "training", "could not load sample"),
        ([BadPreview(), None, Points(3, seed=1)], {}, "evaluation", "KeyError: 'image'"),
        ([Regression(), None, Points(3, seed=1)], {"best_metric": "val/los", "best_mode": "min"}, "evaluation", "los'"),
        ([Regression(), Subset(WHOLE, range(30)), Subset(WHOLE, range(28, 40))], {}, "overlap", "0 (point-28), 1 ("),
        ([Regression(), Points(), Subset(Points(), [4])], {}, "overlap", "have the values of training samples"),
        ([Compiling()], {"compile": "eager"}, "compile", "Turn compile off"),
    ],
)
def test_a_fault_fails_its_own_check_with_its_cause(arguments, settings, name, cause):
    found = check(*arguments, **settings)
    assert failures(found) == [name] and cause in found[name]


class Noisy(Masked):
    def predict(self, batch):
        return super().predict(batch) + torch.randn(len(batch["x"]), 3)


@pytest.mark.slow
def test_what_the_promises_exclude_is_a_note():
    for task, settings, name, reason in [
        (Averaged(), EVERYTHING, "micro-batch size", "BatchNorm"),
        (Noisy(), {"compile": "eager"}, "micro-batch size", "draws noise"),
        (Clip(), {"data": SAMPLES}, "gradients", "no gradient reaches idle"),
        (Regression(), {"cuda_graph": not torch.cuda.is_available()}, "evaluation", "no val_data"),
    ]:
        found = check(task, **settings)
        assert not failures(found) and found[name].startswith("note") and reason in found[name]


def test_the_command_has_status_1_if_a_promise_is_broken(capsys, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    Path("config.yaml").write_text("task: toys.Masked\ntrain_data: toys.Points\nsteps: 1\nbatch_size: 8\nrun_dir: run")
    assert main(["check", "config.yaml"]) == 0
    assert main(["check", "config.yaml", "--task", "test_check.Centred"]) == 1
    said = capsys.readouterr()
    assert "micro-batch size  FAILED" in said.out and "these checks failed: micro-batch size" in said.err
    assert [path.name for path in Path().iterdir()] == ["config.yaml"]


def check_bundled():
    assert main(["train", "triplane-vae-tiny", "--steps", "1", "--val_data.count", "1"]) == 0  # which diffusion reads
    names = ["triplane-vae-tiny", "triplane-diffusion-tiny", "jepa-tiny", "pointmap-tiny", "flow-tiny"]
    return [name for name in names if main(["check", name])]


@pytest.mark.slow
def test_every_small_bundled_config_passes():
    job = Job(check_bundled)
    assert job.results(timeout_s=600) == [[]], job.output


def test_deterministic_holds_for_the_run_alone():
    seen, task = [], Regression()
    task.after_update = lambda: seen.append(torch.are_deterministic_algorithms_enabled())
    fit(task, steps=1, deterministic=True)
    assert seen == [True] and not torch.are_deterministic_algorithms_enabled()
    assert not fit(Regression(), run_dir="usual").config["deterministic"] and at.Run("run").config["deterministic"]
