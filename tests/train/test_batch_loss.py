"""`batch_loss`, against plain PyTorch on the whole batch."""

import weakref

import pytest
import torch
from accelerate import Accelerator
from plain import X, Y, assert_close_state, logged, mlp, seeded
from ranks import Job, on_ranks
from torch import nn
from torch.nn import functional as F
from torch.utils.data import default_collate
from toys import Regression, assert_same_run, fit, rows

import accel_train as at

SAMPLES = [{"x": x, "y": y, "index": i, "name": f"pair-{i}"} for i, (x, y) in enumerate(zip(X, Y, strict=True))]
SETTINGS = {"batch_size": 16, "steps": 4, "optimizer": "SGD", "lr": 0.2, "log_every": 1}


class Clip(at.Task):
    """`scale` goes through `predict`, only the loss uses `temperature`, and nothing uses `idle`."""

    def __init__(self, middle=nn.Identity):
        super().__init__()
        self.left = seeded(lambda: nn.Sequential(nn.Linear(4, 8), middle(), nn.Tanh(), nn.Linear(8, 3)))
        self.right = seeded(lambda: nn.Linear(2, 3))
        self.scale, self.temperature, self.idle = (nn.Parameter(torch.tensor(value)) for value in (2.0, 0.5, 1.0))

    def predict(self, batch):
        views = F.normalize(self.left(batch["x"])), F.normalize(self.right(batch["y"]))
        return {"views": views, "scale": self.scale, "index": batch["index"], "names": batch["name"]}

    def batch_loss(self, outputs):
        assert outputs["names"] == [f"pair-{index}" for index in outputs["index"]]
        left, right = outputs["views"]
        logits, own = outputs["scale"] * left @ right.T / self.temperature, torch.arange(len(left))
        right_ones = at.Mean((logits.argmax(1) == own).sum(), len(own))
        return {"loss": F.cross_entropy(logits, own), "accuracy": right_ones, "size": len(own)}


def plain_loop(task, samples=SAMPLES):
    optimizer, losses = torch.optim.SGD(task.parameters(), 0.2), {}
    for step in range(4):
        optimizer.zero_grad()
        loss = task.batch_loss(task.predict(default_collate(samples)))["loss"]
        loss.backward()
        optimizer.step()
        losses[step + 1] = loss.item()
    return losses


def dropping(samples):
    kept = [sample for sample in samples if sample["index"] % 3]
    return default_collate(kept) if kept else None


def match_a_plain_loop():
    losses = plain_loop(plain := Clip())
    whole = plain.batch_loss(plain.predict(default_collate(SAMPLES)))["loss"].item()
    for size in (16, 9, 6, 5, 1):  # on three processes: two idle, one idle, one turn each, and uneven turns
        run = fit(task := Clip(), SAMPLES, SAMPLES, run_dir=f"by-{size}", micro_batch_size=size, **SETTINGS)
        assert_close_state(task, plain)
        assert logged("train/loss", run.run_dir) == pytest.approx(losses, rel=1e-5)
        assert run.metrics["val/loss"] == pytest.approx(whole, rel=1e-5) and task.idle.grad is None
    assert plain.temperature != 0.5 and plain.scale != 2

    plain_loop(plain := Clip(), [sample for sample in SAMPLES if sample["index"] % 3])
    config = at.TrainConfig(run_dir="dropped", micro_batch_size=2, **SETTINGS)
    at.Trainer(task := Clip(), SAMPLES, config, collate_fn=dropping).fit()
    assert_close_state(task, plain)


@pytest.mark.parametrize("count", [1, 3])
def test_the_gradient_and_the_scores_are_the_whole_batchs(count):
    on_ranks(count, match_a_plain_loop)


class Stateful(Clip):
    """Dropout, buffers that `predict` reads and writes, and one that the loss writes and `predict` reads."""

    def __init__(self):
        spectral = nn.utils.parametrizations.spectral_norm
        super().__init__(lambda: nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.3), spectral(nn.Linear(8, 8))))
        self.register_buffer("centre", torch.zeros(4))
        self.calls = []

    def predict(self, batch):
        state = {name: buffer.clone() for name, buffer in self.named_buffers()}
        self.calls.append((dict(batch), torch.get_rng_state(), state))
        batch["x"] = batch["x"] - self.centre
        return super().predict(batch)

    def batch_loss(self, outputs):
        self.centre += 0.1
        self.order = outputs["index"].tolist()
        return super().batch_loss(outputs)


def first_passes(run_dir):
    settings = SETTINGS | {"batch_size": 14, "micro_batch_size": 2, "run_dir": run_dir}
    fit(Stateful(), SAMPLES, stop_after=1, **settings)
    fit(task := Stateful(), SAMPLES, stop_after=2, **settings)
    return task.calls[len(task.calls) // 2 :], task.order  # the first step's have come from the checkpoint


@pytest.mark.parametrize("count", [1, 3])
def test_dropout_and_buffers_are_those_of_a_single_pass(count):
    by_rank = on_ranks(count, first_passes, "run")
    calls = [by_rank[number % count][0][number // count] for number in range(7)]
    assert [index for batch, *_ in calls for index in batch["index"].tolist()] == by_rank[0][1]

    plain, outputs = at.load("run/checkpoints/step-00000001", Stateful()).train(), []
    for batch, generator, buffers in calls:
        torch.set_rng_state(generator)
        outputs.append(torch.func.functional_call(plain, buffers, (batch,)))
        if batch is by_rank[0][0][-1][0]:
            main_buffers = buffers
    joined = {key: torch.cat([each[key] for each in outputs]) for key in ("index",)} | {"scale": plain.scale}
    joined |= {"views": [torch.cat([each["views"][side] for each in outputs]) for side in (0, 1)]}
    plain.batch_loss(joined | {"names": [name for each in outputs for name in each["names"]]})["loss"].backward()
    torch.optim.SGD(plain.parameters(), 0.2).step()
    trained = at.load("run", Stateful())
    torch.testing.assert_close(dict(trained.named_parameters()), dict(plain.named_parameters()))
    torch.testing.assert_close(dict(trained.named_buffers()), main_buffers | {"centre": torch.full((4,), 0.2)})
    assert trained.left[1][0].num_batches_tracked == 2 * len(by_rank[0][0])


def resume(extra):
    settings = {"batch_size": 14, "micro_batch_size": 2, "log_every": 2, "ema": 0.9, "clip_norm": 1.0} | extra
    samples = [sample | {"x": sample["x"] * (torch.nan if sample["index"] == 3 else 1)} for sample in SAMPLES * 2][4:]
    for run_dir, stop in (("unbroken", None), ("run", 3), ("run", None)):
        fit(Stateful(), samples, SAMPLES, run_dir=run_dir, stop_after=stop, **settings)


@pytest.mark.parametrize(
    ("count", "extra"),
    [
        (1, {"activation_checkpointing": ["left"]}),
        (3, {"precision": "bf16", "optimizers": {"right": {"parameters": ["right", "temperature"], "phase": "right"}}}),
    ],
)
def test_it_resumes_to_the_same_bits_and_skips_a_nan(count, extra):
    job = Job(resume, extra, count=count)
    job.results()
    assert_same_run("run", "unbroken")
    assert rows()[-2]["train/skipped_steps"] == 3 and "second pass" not in job.output


def match_with(kind):
    accelerator = Accelerator(cpu=True)
    if kind == "scaler":
        accelerator.scaler = torch.amp.GradScaler("cpu")
    compile = "aot_eager" if kind == "compile" else None
    fit(task := Clip(), SAMPLES, None, accelerator, micro_batch_size=4, compile=compile, **SETTINGS)
    plain_loop(plain := Clip())
    assert_close_state(task, plain)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["scaler", "compile", "launcher's compile"])
def test_with_fp16s_loss_scale_and_compiled(kind, monkeypatch):
    if kind == "launcher's compile":
        monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "EAGER")
    on_ranks(2, match_with, kind)


@pytest.mark.parametrize(("size", "passes"), [(16, 1), (4, 7)])
def test_one_micro_batchs_activations_are_alive_at_a_time(size, passes):
    task, alive, counts = Clip(), weakref.WeakSet(), []

    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            alive.add(self)

    task.left.register_forward_pre_hook(lambda *_: counts.append(len(alive)))
    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
        fit(task, SAMPLES, micro_batch_size=size, **SETTINGS | {"steps": 1})
    assert counts == [0] * passes


def test_validation_has_batches_of_the_training_size_and_no_single_sample():
    run = fit(Clip(), SAMPLES, SAMPLES, steps=1, batch_size=5, micro_batch_size=2)
    assert run.metrics["val/size"] == (5 * 5 + 5 * 5 + 6 * 6) / 16
    run = fit(Clip(), SAMPLES, SAMPLES, run_dir="given", steps=1, batch_size=5, eval_batch_size=8)
    assert run.metrics["val/size"] == 8


class Returning(at.Task):
    def __init__(self, outputs):
        super().__init__()
        self.net, self.outputs = seeded(mlp), outputs

    def predict(self, batch):
        return self.outputs(self.net(batch["x"]))

    def batch_loss(self, outputs):
        return outputs[0].square().mean()


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (lambda z: [torch.cat([z, -z])], r"shape \[10, 2\] for 5 samples.* several views as a tuple"),
        (lambda z: [z @ z.T], r"rows of the shapes \[\(1,\), \(5,\)\]"),
        (lambda z: [z, len(z)], "int that differs between micro-batches"),
        (lambda z: [z] * (len(z) + 1), "the same structure"),
        (lambda z: [z.detach()], "depends on no trainable parameter"),
    ],
)
def test_outputs_that_cannot_be_joined_are_refused(outputs, message):
    with pytest.raises(at.InputError, match=message):
        fit(Returning(outputs), SAMPLES, micro_batch_size=5, **SETTINGS)


def test_a_second_pass_that_differs_is_refused():
    calls = iter(range(1, 100))
    with pytest.raises(at.InputError, match="other values in its second pass"):
        fit(Returning(lambda z: [z * next(calls)]), SAMPLES, micro_batch_size=8, batch_size=16, steps=1)


def test_what_would_lose_the_other_micro_batches_is_refused_or_named(capsys):
    class Scored(Clip):
        def evaluate(self, batch):
            return super().evaluate(batch)

    with pytest.raises(at.InputError, match="depends only on scalars"):
        fit(Returning(lambda z: [z.var(), z]), SAMPLES, micro_batch_size=8, batch_size=16, steps=1)
    fit(Scored(), SAMPLES, SAMPLES, run_dir="scored", micro_batch_size=8, batch_size=16, steps=1)
    assert "the batch_loss of one evaluation batch" in capsys.readouterr().err


def test_batch_loss_counts_only_where_loss_is_not_defined():
    class Named(Regression):
        def batch_loss(self, outputs):
            raise AssertionError

    fit(Named(), micro_batch_size=3)
    fit(Regression(), micro_batch_size=3, run_dir="unnamed")
    assert_same_run("run", "unnamed")
