"""Captured training equals uncaptured: with CUDA graphs on a GPU, and on a CPU with a tape that acts like one."""

import argparse
import contextlib
import random

import numpy as np
import pytest
import torch
from host_reads import HostReads
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from toys import EVERYTHING, Averaged, Masked, Points, Regression, TwoMasks, assert_same_run, fit, rows, trainer

import accel_train as at
from accel_train.train import cuda_graph as graphs


class Tape(TorchDispatchMode):
    """Replays operators on the recorded tensors, with Python's part in them frozen, as a CUDA graph does."""

    def __init__(self, device):
        super().__init__()
        self.warming_up = contextlib.nullcontext

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is not torch.ops.aten._local_scalar_dense.default
        result = func(*args, **(kwargs or {}))
        if func.namespace == "aten":
            self.calls.append((func, args, kwargs or {}, [x.data for x in tree_leaves(result) if torch.is_tensor(x)]))
        return result

    @contextlib.contextmanager
    def noting_waits(self, found):
        with HostReads() as reads:
            yield
        found += reads.found

    def record(self, function):
        calls = self.calls = []
        with self:
            result = function()
        has_run = [True]  # recording ran it, which a real capture would not have

        @torch.no_grad()
        def replay():
            for func, args, kwargs, outputs in () if has_run and has_run.pop() else calls:
                if not func.is_view and torch.Tag.inplace_view not in func.tags:
                    fresh = [x for x in tree_leaves(func(*args, **kwargs)) if torch.is_tensor(x)]
                    for output, value in zip(outputs, fresh, strict=True):
                        output.copy_(value)

        return replay, result


@pytest.fixture(params=["tape", pytest.param("cuda", marks=pytest.mark.gpu)])
def replays(request, monkeypatch):
    """Makes capture possible, and counts how often each graph is replayed."""
    counts, device = [], "cuda" if request.param == "cuda" else "cpu"

    class Counting(graphs.CudaGraphs if device == "cuda" else Tape):
        def record(self, function):
            (replay, result), index = super().record(function), len(counts)
            counts.append(0)
            return lambda: counts.__setitem__(index, counts[index] + 1) or replay(), result

    monkeypatch.setenv("ACCELERATE_USE_CPU", str(device == "cpu"))
    monkeypatch.setitem(graphs.BACKENDS, device, Counting)
    return counts


def both_ways(make_task, data=None, **settings):
    settings = {"steps": 16, "log_every": 3, "eval_every": 5, "val_data": Points(4)} | settings
    data = data or Points(noisy=True)
    fit(make_task(), data, run_dir="uncaptured", **settings)
    for stop in (9, None):
        fit(make_task(), data, cuda_graph=True, stop_after=stop, **settings)
    assert_same_run("run", "uncaptured")


@pytest.mark.parametrize(("micro", "before", "after"), [(8, [6], [4]), (3, [14, 6], [11, 4])])
def test_with_schedules_ema_dropout_evaluation_a_nan_and_a_resume(replays, micro, before, after):
    data = Points(100, noisy=True)
    data.x[5] = torch.nan
    both_ways(Averaged, data, micro_batch_size=micro, **EVERYTHING)
    assert replays == before + after
    assert rows()[-2]["train/skipped_steps"] >= 1


def test_with_the_configs_ema_and_plateau(replays):
    both_ways(Masked, ema=0.8, best_metric="val/loss_ema", best_mode="max", plateau={"patience": 1}, eval_every=2)
    assert min(replays) >= 4 and rows()[-2]["train/lr"] < 0.05


def test_several_optimizers_and_batch_loss_say_that_they_are_not_captured(replays, capsys):
    class Meeting(Regression):
        loss, batch_loss = at.Task.loss, torch.var

    fit(Regression(), cuda_graph=True, optimizers={"head": {"parameters": "net.4"}})
    fit(Meeting(), cuda_graph=True, run_dir="meeting")
    said = capsys.readouterr().err
    assert not replays and "only runs with one optimizer" in said and "two passes of batch_loss" in said


def test_with_declared_counts(replays):
    both_ways(TwoMasks, micro_batch_size=4, weight_decay=0.1)
    assert replays == [15, 11]


class ByHand(Regression):
    def __init__(self, is_squared):
        super().__init__()
        self.is_squared = is_squared

    def loss(self, outputs, batch):
        error = ((outputs - batch["y"]).square() * batch["mask"]).sum() / batch["mask"].sum().clamp(min=1)
        return {"loss": error if self.is_squared else (error + 1).sqrt(), "log": (error + 1).log()}


def test_a_loss_that_takes_one_pass_is_captured_and_one_that_takes_two_says_why_not(replays, capsys):
    both_ways(lambda: ByHand(is_squared=True), micro_batch_size=4)
    assert len(replays) == 4 and min(replays) >= 4  # The last micro-batch and the rest, before and after a resume.
    fit(ByHand(is_squared=False), run_dir="root", micro_batch_size=4, cuda_graph=True)
    assert len(replays) == 4 and "because the loss takes two passes" in capsys.readouterr().err


class Ignoring(Regression):
    def loss(self, outputs, batch):
        labels = torch.where(batch["x"][:, 0] > -0.5, batch["y"].argmax(1), -100)
        return torch.nn.functional.cross_entropy(outputs, labels)


@pytest.mark.parametrize("micro", [8, 4])
def test_a_cross_entropy_with_ignored_labels_is_captured(replays, micro):
    both_ways(Ignoring, micro_batch_size=micro)
    assert replays and min(replays) >= 4


class Growing(Regression):
    """After step 7 it loses a row and gains `added`. With one, only the addresses change."""

    def __init__(self, added):
        super().__init__()
        self.added, self.offsets = added, torch.nn.Parameter(torch.eye(3))

    def predict(self, batch):
        return super().predict(batch) + self.offsets.sin().sum(0)

    def after_update(self):
        if self.global_step == 6:
            self.edit_rows("offsets", keep=[2, 1], append={"offsets": self.offsets[: self.added] / 2})


@pytest.mark.parametrize("added", [1, 2])
def test_the_passes_are_recorded_again_after_edit_rows(replays, added):
    fit(Growing(added), steps=16, ema=0.5, cuda_graph=True, run_dir="unbroken")
    assert replays == [4, 6]
    both_ways(lambda: Growing(added), ema=0.5)


class Ragged(Points):
    def collate(self, samples):
        return torch.utils.data.default_collate(samples) | {"padding": torch.zeros(random.randint(1, 3))}


def test_recurring_shapes_get_a_graph_each_up_to_a_limit(replays, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 2)
    fit(Masked(), Ragged(), run_dir="uncaptured", steps=40)
    fit(Masked(), Ragged(), cuda_graph=True, steps=40)
    assert_same_run("run", "uncaptured")
    assert len(replays) == 2 and min(replays) > 1


class Awkward(Regression):
    def __init__(self, how):
        super().__init__()
        self.how, self.calls = how, 0

    def count(self):
        self.calls += 1
        return self.calls

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, calls):
        self.calls = calls

    def predict(self, batch):
        x = batch["x"]
        factors = {
            "reads a value on the host (.item()": lambda: 2 if x.sum() > 0 else 1,
            "reads a value on the host (.tolist()": lambda: x.tolist()[0][0],
            "reads a value on the host (indexing with a mask": lambda: x[x > 0].sum(),
            "draws from Python's generator": random.random,
            "draws from NumPy's generator": np.random.rand,
            "changes its attribute 'calls'": self.count,
            "looks at the text": lambda: 1 + (batch["more"][0][0] == "text"),
        }
        return self.net(x) * factors[self.how]()


@pytest.mark.parametrize(
    "how",
    [
        "reads a value on the host (.item()",
        "reads a value on the host (.tolist()",
        "reads a value on the host (indexing with a mask",
        "draws from Python's generator",
        "draws from NumPy's generator",
        "changes its attribute 'calls'",
        "looks at the text",
    ],
)
def test_what_cannot_be_captured_is_named_and_runs_uncaptured(replays, how, capsys):
    both_ways(lambda: Awkward(how), val_data=None)
    assert replays == []
    assert capsys.readouterr().err.count(f"running uncaptured, because the Task {how.partition('(')[0]}") == 2


@pytest.mark.parametrize("settings", [{"optimizer": "SGD"}, {"schedules": {"beta1": at.Linear(0.9, 0.5)}}])
def test_with_any_optimizer_and_schedule(replays, settings):
    both_ways(Regression, **settings)
    assert replays == [6, 4]


def test_an_attribute_changed_from_the_loop_is_noticed(replays):
    for run_dir in ("uncaptured", "run"):
        running = trainer(Regression(dropout=0.5), run_dir=run_dir, steps=14, cuda_graph=run_dir == "run")
        for step in running.steps():
            running.task.net[3].p = 0.5 if step < 7 else 0.1
    assert_same_run("run", "uncaptured")
    assert replays == [4, 4]


def test_without_a_gpu_the_switch_says_so_and_changes_nothing(capsys, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    both_ways(Averaged, **EVERYTHING)
    assert "because the device is cpu" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("micro", [8, 4])
def test_compiled_in_bf16(micro, capsys):
    both_ways(Averaged, micro_batch_size=micro, compile=True, precision="bf16", **EVERYTHING)
    assert "uncaptured, because" not in capsys.readouterr().err


class Annealed(Regression):
    def __init__(self, counts_calls):
        super().__init__()
        self.settings = argparse.Namespace(weights=np.ones(1), calls=0, step=int(counts_calls))
        self.temperature = torch.tensor(0.5)

    def loss(self, outputs, batch):
        self.settings.calls += self.settings.step
        return super().loss(outputs * self.temperature, batch) * float(self.settings.weights[0] + self.settings.calls)


@pytest.mark.parametrize("counts_calls", [False, True])
def test_state_inside_a_helper_object_is_noticed(replays, counts_calls):
    for run_dir in ("uncaptured", "run"):
        running = trainer(Annealed(counts_calls), run_dir=run_dir, steps=14, cuda_graph=run_dir == "run")
        for step in running.steps():
            running.task.settings.weights[0] = 1 if step < 7 else 2
    assert_same_run("run", "uncaptured")
    assert replays == ([] if counts_calls else [4, 4])


class SometimesUnused(Regression):
    def __init__(self):
        super().__init__()
        self.extra = torch.nn.Parameter(torch.ones(3, 3))

    def predict(self, batch):
        outputs = super().predict(batch)
        return outputs @ self.extra if len(batch["padding"]) > 1 else outputs


@pytest.mark.parametrize("micro", [8, 4])
def test_a_parameter_that_only_some_shapes_use_does_not_decay_in_the_others(replays, micro, capsys):
    both_ways(SometimesUnused, Ragged(), val_data=None, micro_batch_size=micro, weight_decay=0.5)
    assert sum(replays) > 0 and "uncaptured, because" not in capsys.readouterr().err


@pytest.mark.parametrize("spoils_the_generator", [False, True])
def test_after_a_failed_capture_it_goes_on_or_saves_and_says_why_not(replays, monkeypatch, spoils_the_generator):
    def refuse(*arguments, **options):
        raise RuntimeError("offset increment outside graph capture")

    def record(self, function):
        if spoils_the_generator:
            monkeypatch.setattr(torch, "rand", refuse)
        raise RuntimeError("operation not permitted")

    for backend in graphs.BACKENDS.values():
        monkeypatch.setattr(backend, "record", record)
    if spoils_the_generator:
        with pytest.raises(at.RunError, match=r"operation not permitted.*Turn cuda_graph off"):
            fit(Regression(), cuda_graph=True)
        assert at.Run("run").step == graphs.WARMUP_CALLS
    else:
        both_ways(lambda: Regression(dropout=0.2))
