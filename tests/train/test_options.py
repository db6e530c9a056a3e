"""Precision, the log, and the options around the step."""

import json
import time
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from ranks import Job
from torch import nn
from torch.utils.data import TensorDataset
from toys import EVERYTHING, Averaged, Masked, Points, Regression, TwoMasks, assert_same_run, fit, saved

import accel_train as at


class Typed(Regression):
    def predict(self, batch):
        outputs = super().predict(batch)
        self.dtypes = [outputs.dtype]
        return {"nested": [outputs]}

    def loss(self, outputs, batch):
        outputs = outputs["nested"][0]
        self.dtypes += [outputs.dtype, (outputs @ outputs.T).dtype, batch["y"].dtype]
        return super().loss(outputs, batch)


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.gpu)])
def test_the_networks_run_in_low_precision_and_the_loss_in_fp32(precision):
    result = fit(task := Typed(), precision=precision, steps=40, log_every=10)
    assert task.dtypes == [torch.bfloat16 if precision == "bf16" else torch.float16] + [torch.float32] * 3
    assert result.history[-1]["train/loss"] < result.history[0]["train/loss"] / 2
    fit(task, run_dir="afterwards")
    assert task.dtypes[0] == torch.float32


def beside_the_users_accelerator():
    theirs = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=4)
    fit(task := Typed(), run_dir="apart")
    assert task.dtypes[0] == torch.float32
    assert (theirs.mixed_precision, theirs.gradient_accumulation_steps) == ("bf16", 4)
    with pytest.raises(ValueError, match="gradient_accumulation_steps"):
        fit(task, accelerator=theirs)
    theirs.gradient_accumulation_steps = 1
    with pytest.raises(ValueError, match="contradicts"):
        fit(task, accelerator=theirs, precision="fp32")
    fit(task, accelerator=theirs)
    return task.dtypes[0]


def test_the_users_accelerator_is_used_if_given_and_untouched_if_not():
    assert Job(beside_the_users_accelerator).results() == [torch.bfloat16]


def test_the_launchers_flags_are_honoured_or_contradict(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "EAGER")
    for setting in ({"precision": "fp32"}, {"compile": False}, {"compile": "inductor"}):
        with pytest.raises(ValueError, match=r"launcher's .* contradicts"):
            fit(Regression(), **setting)
    task = Regression()
    task.loss = lambda outputs, batch: {"loss": outputs.mean(), "compiled": float(torch.compiler.is_compiling())}
    result = fit(task)
    assert (result.config["precision"], result.metrics["train/compiled"]) == ("bf16", 1)


def test_compiled_and_in_bf16():
    fit(task := Typed(), precision="bf16", compile="eager", steps=2)
    assert task.dtypes == [torch.bfloat16] + [torch.float32] * 3


def test_training_leaves_the_callers_generators_alone():
    before = torch.get_rng_state()
    fit(Averaged(), Points(noisy=True), **EVERYTHING)
    assert torch.equal(torch.get_rng_state(), before)


def test_the_log(capsys):
    result = fit(Averaged(), epochs=2, micro_batch_size=4, log_every=4, **EVERYTHING)
    first, _, line, *_ = capsys.readouterr().err.splitlines()
    assert "1 process, fp32: batch 8 = 1 x 2 x micro-batch 4" in first and line.startswith("step 4/6  loss ")
    assert [row["step"] for row in result.history] == [4, 6]
    row = result.history[0]
    assert (row["train/lr"], row["train/ema"]) == (EVERYTHING["lr"](3, 6), pytest.approx(0.895))
    assert (row["train/weight_decay"], row["train/epoch"]) == pytest.approx((0.2, 32 / 23))
    assert all(row[f"perf/{key}"] > 0 for key in ("samples_per_s", "data_wait_s", "peak_memory_mb"))
    assert at.load("run").scheduled["ema"] == pytest.approx(0.8 + 0.19 * 5 / 6)


def test_a_misspelt_schedule_is_noticed(capsys):
    fit(Averaged(), schedules={"ema": 0.9, "beta_1": 0.5})
    assert [line.split()[1] for line in capsys.readouterr().err.splitlines() if "warning" in line] == [
        "schedules.beta_1"
    ]
    with pytest.raises(ValueError, match="has no 'ema'"):
        fit(Averaged(), run_dir="other")


@pytest.mark.parametrize(
    ("kind", "backend"), [(TwoMasks, "aot_eager"), pytest.param(Averaged, True, marks=pytest.mark.slow)]
)
def test_compiled_training_matches_and_resumes_exactly(kind, backend):
    settings = EVERYTHING | {"micro_batch_size": 5}
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    fit(kind(dropout=0.0, norm=False), run_dir="eager", **settings)
    for run_dir, stop in [("unbroken", None), ("run", 3), ("run", None)]:
        fit(kind(dropout=0.0, norm=False), run_dir=run_dir, compile=backend, stop_after=stop, **settings)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 3 * 2  # for each Trainer and shape
    assert_same_run("run", "unbroken")
    torch.testing.assert_close(saved("run"), saved("eager"))


def convolutional():
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Conv2d(2, 2, 3, padding=1, bias=False), nn.BatchNorm2d(2), nn.Dropout(0.2)) for _ in range(2)
    ]
    data = TensorDataset(torch.randn(9, 2, 4, 4), torch.randn(9, 2, 4, 4))
    return at.Supervised(nn.Sequential(*blocks), nn.functional.mse_loss), data


def test_activation_checkpointing_recomputes_and_changes_nothing():
    calls, (task, data) = [], convolutional()
    task.model[1][0].register_forward_hook(lambda *_: calls.append(1))
    fit(task, data, activation_checkpointing=True)
    fit(*convolutional(), run_dir="plain")
    assert len(calls) == 12
    assert_same_run("run", "plain")


def test_channels_last_resumes_exactly():
    for run_dir, stop in [("unbroken", None), ("run", 3), ("run", None)]:
        layouts, (task, data) = [], convolutional()
        task.model.register_forward_pre_hook(lambda _, inputs, seen=layouts: seen.append(inputs[0].stride()))
        fit(task, data, run_dir=run_dir, channels_last=True, stop_after=stop)
    assert task.model[0][0].weight.stride()[1] == layouts[0][1] == 1
    assert_same_run("run", "unbroken")


class Hungry(Averaged):
    room = 5

    def predict(self, batch):
        outputs = super().predict(batch)
        if len(outputs) > self.room:
            raise torch.OutOfMemoryError("as a GPU would")
        return outputs


def test_auto_finds_the_largest_micro_batch_and_keeps_it(monkeypatch):
    settings = EVERYTHING | {"batch_size": 32}
    fit(Hungry(), micro_batch_size="auto", stop_after=3, **settings)
    monkeypatch.setattr(Hungry, "room", 99)
    assert fit(Hungry(), micro_batch_size="auto", **settings).config["micro_batch_size"] == 5
    fit(Hungry(), run_dir="fixed", micro_batch_size=5, **settings)
    assert_same_run("run", "fixed")


def test_the_profiler_writes_a_trace():
    fit(Regression(), profile=True, steps=20)
    events = json.loads(Path("run/profile/trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "aten::_fused_adamw_" for event in events if event.get("cat") == "cpu_op") == 10


class Slow(Points):
    def __getitem__(self, index):
        time.sleep(0.1)
        return super().__getitem__(index)


@pytest.mark.slow
def test_a_starved_run_says_so(capsys):
    fit(Regression(), Slow(), steps=3, log_every=1)
    assert capsys.readouterr().err.count("waiting for data") == 1


def test_workers_live_across_epochs():
    import os

    class Stamped(Points):
        def __getitem__(self, index):
            return super().__getitem__(index) | {"pid": os.getpid()}

    pids, task = set(), Masked()
    task.predict = lambda batch: pids.update(batch["pid"].tolist()) or task.net(batch["x"])
    fit(task, Stamped(), workers=2, epochs=5)
    assert len(pids) == 2 and os.getpid() not in pids


def test_runs_without_a_folder_get_a_fresh_one_and_can_be_compared():
    import pandas

    results = [fit(Regression(), val_data=Points(3), run_dir=None, lr=lr, log_every=2) for lr in (0.1, 0.01)]
    assert results[0].run_dir != results[1].run_dir
    frame = pandas.DataFrame(at.Run(results[1].run_dir).history).set_index("step")
    assert frame["val/loss"].dropna().index.tolist() == [6]
    axes = at.plot_runs([results[0], results[1].run_dir]).axes
    assert [ax.get_title() for ax in axes] == ["train/loss", "val/loss"]
    assert list(axes[0].lines[1].get_ydata()) == frame["train/loss"].tolist()
    assert list(at.Linear(0, 4).plot(4).lines[0].get_ydata()) == [0, 1, 2, 3]


def test_activation_checkpointing_under_a_loss_on_the_networks_gradient():
    class Eikonal(Regression):
        def predict(self, batch):
            x = batch["x"].requires_grad_()
            return torch.autograd.grad(self.net(x).sum(), x, create_graph=True)[0][:, :3]

    fit(Eikonal(), activation_checkpointing="net")
    fit(Eikonal(), run_dir="plain")
    assert_same_run("run", "plain")


def with_new_tf32_switch():
    from accel_train.runtime.precision import tensor_float_32

    matmul, seen = torch.backends.cuda.matmul, []
    for allowed in (True, False):
        with tensor_float_32(allowed, torch.device("cuda")):
            seen.append(matmul.fp32_precision)
        seen.append(matmul.fp32_precision)
        matmul.fp32_precision = "tf32"
    return seen


def test_tf32_is_set_and_put_back_with_either_of_torchs_switches():
    assert Job(with_new_tf32_switch).results() == [["tf32", "ieee", "ieee", "tf32"]]
