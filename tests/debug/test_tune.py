"""`tune` keeps what pays, rejects what fails or bends the loss, and changes nothing."""

import os
from pathlib import Path

import pytest
import torch
import yaml
from accelerate import Accelerator
from plain import PAIRS, assert_same_state
from ranks import on_ranks
from torch.utils.data import get_worker_info
from toys import Points, Regression, TwoMasks, trainer
from train.test_phases import LATE, Gan

import accel_train as at
from accel_train.cli import main
from accel_train.debug import timing
from accel_train.debug.timing import COMPARED_STEPS, Timing, time_steps
from accel_train.debug.tune import Search


@pytest.fixture(autouse=True)
def _short_trials(monkeypatch):
    monkeypatch.setattr(timing, "TIMED_S", 0.01)


def outcomes(tuning):
    return {tuple(change.items()): outcome for change, _, outcome in tuning.trials if change}


def rejected(tuning):
    return {change[0][0]: outcome for change, outcome in outcomes(tuning).items() if outcome.startswith("rejected")}


# The search, on a machine whose times are a formula.


def search(steps=10_000, compile_s=40.0, load_s=0.3, cores=8, **config):
    def measure(changes, to_beat_s):
        settings = {"workers": 0, "micro_batch_size": 4} | config | changes
        size, workers = settings["micro_batch_size"], settings["workers"]
        if size > 16:
            raise torch.OutOfMemoryError("no room")
        compute_s = (0.1 + 0.4 / size) / (2 if settings.get("compile") else 1)
        compute_s *= (0.99 if settings.get("channels_last") else 1) * (0.5 if "precision" in settings else 1)
        step_s = max(compute_s, load_s / workers) if workers else compute_s + load_s
        losses = [[1.2 if "precision" in settings else 1.0]] * COMPARED_STEPS
        return Timing(size, True, losses, step_s, step_s - compute_s, compile_s * settings.get("compile", 0))

    sandbox = trainer(steps=steps, task=Regression(), batch_size=64, **config)._sandbox()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
        return Search(sandbox, measure({}, 0), 0.0, measure).run()


def test_the_search_keeps_what_pays_and_comes_back_for_workers():
    tuning = search(load_s=0.2)
    assert tuning.best == {"workers": 4, "micro_batch_size": 16, "compile": True}
    assert tuning.gain == pytest.approx(0.4 / 0.0625)
    found = outcomes(tuning)
    assert found[(("precision", "bf16"),)] == "rejected: the loss is off by 20.0%, and 5.0% is allowed"
    assert found[(("micro_batch_size", 32),)] == "rejected: OutOfMemoryError: no room"
    assert found[(("channels_last", True),)] == "not kept: 1.01 times as fast"
    assert "40 s to compile, paid back after 1,600 steps (200 s)" in found[(("compile", True),)]
    lines = str(tuning).split("as fast:\n")[-1]
    assert yaml.safe_load(lines) == tuning.best
    assert ["changes the numbers" in line for line in lines.splitlines()] == [False, True, True]
    assert "<pre>" in tuning._repr_html_()


def test_a_run_too_short_to_pay_for_compiling_is_left_uncompiled():
    tuning = search(steps=500, load_s=0)
    assert tuning.best == {"micro_batch_size": 16}
    assert outcomes(tuning)[(("compile", True),)].endswith("after 640 steps (80 s), and the run is shorter")


def test_workers_stop_at_the_number_of_cores():
    assert search(load_s=10, cores=6).best == {"workers": 6}


def test_a_config_at_its_best_is_left_alone():
    tuning = search(load_s=0.2, workers=4, micro_batch_size=16, compile=True)
    assert (tuning.best, tuning.gain) == ({}, 1) and "Keep the config" in str(tuning)


# Real steps. No test rests on which of them is faster.


def test_the_losses_that_are_compared_are_those_of_the_run():
    settings = {"steps": COMPARED_STEPS, "log_every": 1, "micro_batch_size": 3}
    found = time_steps(trainer(TwoMasks(dropout=0.3), **settings)._sandbox())
    run = trainer(TwoMasks(dropout=0.3), **settings).fit()
    assert [loss for (loss,) in found.losses] == [row["train/loss"] for row in run.history]
    assert found.peak_bytes > 2**20


def tune_sound_tasks():
    timing.TIMED_S = 0.01
    task, settings = TwoMasks(dropout=0.3), {"compile": "aot_eager", "steps": 2}
    tuning = trainer(task, Points(noisy=True), micro_batch_size=2, workers=1, **settings).tune()
    assert {change[0][0] for change in outcomes(tuning)} == {"workers", "precision", "micro_batch_size", "compile"}
    assert not rejected(tuning)
    assert_same_state(task, TwoMasks())
    assert not Path("run").exists()
    return str(tuning)


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2])
def test_sound_tasks_have_no_setting_rejected_and_are_left_untouched(count):
    assert len(set(on_ranks(count, tune_sound_tasks))) == 1


class Fragile(Regression):
    """Wrong in bf16 and in smaller micro-batches, and broken when it is not compiled."""

    def predict(self, batch):
        if not torch.compiler.is_compiling():
            raise ValueError("only compiled")
        return super().predict(batch) + 9 * torch.is_autocast_enabled("cpu") + 9 * (len(batch["x"]) < 8)


class NotInWorkers(Points):
    def __getitem__(self, index):
        if get_worker_info():
            raise OSError("the file is open elsewhere")
        return super().__getitem__(index)


@pytest.mark.slow
def test_a_setting_that_fails_or_bends_the_loss_is_rejected():
    found = rejected(tuning := trainer(Fragile(), NotInWorkers(), batch_size=8, compile="eager").tune())
    assert "the loss is off" in found["precision"] and "the loss is off" in found["micro_batch_size"]
    assert "only compiled" in found["compile"] and "open elsewhere" in found["workers"]
    assert tuning.best == {}


class Stream:
    def __iter__(self):
        return map(Points().__getitem__, range(23))


@pytest.mark.slow
def test_phases_streams_and_the_users_accelerator():
    assert not rejected(trainer(Gan(), PAIRS, compile="eager", **LATE).tune())
    tuning = trainer(Regression(), Stream(), accelerator=Accelerator(cpu=True), compile="eager").tune()
    assert "your own Accelerator" in rejected(tuning).pop("precision") and "workers" in tuning.change_numbers


def test_an_iterator_is_refused_before_it_is_read():
    samples = iter(PAIRS)
    with pytest.raises(at.InputError, match="only once"):
        trainer(Regression(), samples).tune()
    assert len(list(samples)) == len(PAIRS)


class Diverged(Regression):
    def predict(self, batch):
        return super().predict(batch) / 0


def test_steps_that_are_not_finite_are_refused():
    with pytest.raises(at.RunError, match=r"not finite.*check"):
        trainer(Diverged()).tune()


@pytest.mark.slow
def test_the_command_prints_the_table_and_changes_no_run(capsys):
    config = {"task": "toys.Regression", "train_data": "toys.Points", "steps": 2, "run_dir": "run", "compile": "eager"}
    Path("toy.yaml").write_text(yaml.safe_dump(config))
    assert main(["train", "toy.yaml"]) == 0
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    capsys.readouterr()
    assert main(["tune", "run", "--batch_size", "4"]) == 0
    out = capsys.readouterr().out
    assert out.startswith("setting") and "micro_batch_size: 2" in out and "precision: bf16" in out
    assert {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()} == before
