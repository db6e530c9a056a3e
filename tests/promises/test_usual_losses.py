"""Promise 3 for any loss as people write it: the gradient, the log and val/loss are those of plain PyTorch."""

import contextlib
import functools
import io
import random

import pytest
import torch
import usual_losses as usual
from plain import seeded
from ranks import on_ranks
from torch import nn
from toys import rows

import accel_train as at
from accel_train.data.order import stream

STEPS = 2


class Usual(at.Task):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.net = seeded(lambda: nn.Sequential(nn.Conv2d(3, 8, 1), nn.Tanh(), nn.Conv2d(8, 4, 1)))

    def predict(self, batch):
        return self.net(batch["x"])

    def loss(self, outputs, batch):
        return self.function(outputs, batch)


class FromPredict(Usual):
    def predict(self, batch):
        logits = self.net(batch["x"])
        return {"loss": self.function(logits, batch), "logits": logits}

    def loss(self, outputs, batch):
        return outputs["loss"]


def terms(task, batch):
    result = task.loss(task.predict(batch), batch)
    return result if isinstance(result, dict) else {"loss": result}


def compare(kind, function, size, run_dir, with_boxes=False, **settings):
    """Trains in micro-batches of this size, checks against whole batches, and returns what the run said."""
    collate = functools.partial(usual.collate, with_boxes=with_boxes)
    plain, task, data = kind(function), kind(function), usual.samples()
    optimizer, logged = torch.optim.SGD(plain.parameters(), 0.1), []
    for step in range(STEPS):
        optimizer.zero_grad()
        whole = terms(
            plain, collate([data[index] for index in stream(0, len(data), step * len(data), (step + 1) * len(data))[0]])
        )
        whole["loss"].backward()
        optimizer.step()
        logged.append({f"train/{name}": torch.as_tensor(value).item() for name, value in whole.items()})
    scores = {f"val/{name}": torch.as_tensor(value).item() for name, value in terms(plain, collate(data)).items()}
    settings = {"steps": STEPS, "batch_size": usual.SIZE, "optimizer": "SGD", "lr": 0.1, "log_every": 1} | settings
    config = at.TrainConfig(run_dir=run_dir, micro_batch_size=size, **settings)
    with contextlib.redirect_stderr(said := io.StringIO()):
        at.Trainer(task, data, config, val_data=data, collate_fn=collate).fit()
    torch.testing.assert_close(task.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)
    for row, wanted in zip(rows(run_dir), [*logged, scores], strict=True):
        assert {key: row[key] for key in wanted} == pytest.approx(wanted, rel=1e-4, abs=1e-5)
    return said.getvalue()


@pytest.mark.parametrize("name", usual.LOSSES)
def test_a_loss_is_exact_by_the_quickest_route(name):
    route, function = usual.LOSSES[name]
    said = compare(Usual, function, 3, "three", with_boxes="boxes" in name)
    assert route in said.rpartition("the loss takes")[2].partition("\n")[0]
    compare(Usual, function, 1, "one", with_boxes="boxes" in name)


def compare_all(names, size):
    for number, name in enumerate(names):
        try:
            compare(Usual, usual.LOSSES[name][1], size, f"run-{number}", with_boxes="boxes" in name)
        except Exception as error:
            error.add_note(name)
            raise


ONE_OF_EACH = ["two heads", "class weights", "RAFT", "cross-entropy and batch Dice", "guarded by any()", "all boxes"]


@pytest.mark.parametrize("size", [2, 6])  # the larger leaves one process with only padding
def test_each_route_on_three_processes(size):
    on_ranks(3, compare_all, ONE_OF_EACH, size)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "size"), [(2, 5), (3, 2)])
def test_every_loss_on_several_processes(count, size):
    on_ranks(count, compare_all, list(usual.LOSSES), size)


@pytest.mark.parametrize("name", ["ignore_index", "SSIM", "cross-entropy and batch Dice", "KL", "mean of a selection"])
def test_a_loss_that_predict_computes(name):
    route, function = usual.LOSSES[name]
    said = compare(FromPredict, function, 3, "run")
    assert route in said and "predict() is traced" in said


# Losses composed from reductions

ELEMENTWISE = [torch.tanh, torch.square, torch.sigmoid, lambda x: (x * x + 1).sqrt(), lambda x: 0.5 * x - 0.1]
ON_VALUES = [
    lambda x, b: x * b["valid"].reshape(len(x), -1).float().mean(1).view(-1, *[1] * (x.ndim - 1)),
    lambda x, b: x.softmax(-1),
    lambda x, b: x.flip(-1) * x,
    lambda x, b: x.flatten(1),
    lambda x, b: x.transpose(1, -1),
    lambda x, b: x[:, 1:] if x.shape[1] > 2 else x,
    lambda x, b: torch.stack([x, x.tanh()], -1),
    lambda x, b: x.transpose(0, 1).cumsum(0).transpose(0, 1),
    lambda x, b: x - x.mean(0),
    lambda x, b: x.cumsum(0) / 4,
    lambda x, b: x.softmax(0),
]
REDUCTIONS = [
    lambda x, b: x.mean(),
    lambda x, b: 0.01 * x.sum(),
    lambda x, b: x.sum() / x.shape[0] / 50,
    lambda x, b: x.flatten(1).mean(1).mean(),
    lambda x, b: x.mean(0).square().mean(),
    lambda x, b: x.transpose(0, 1).flatten(1).sum(1).tanh().mean(),
    lambda x, b: x[b["class"] > 0].mean(),
    lambda x, b: x[b["weight"] > 0.5].sum() / (20 * (b["weight"] > 0.5).sum() + 1),
    lambda x, b: (x.flatten(1).mean(1) * b["weight"]).sum() / b["weight"].sum().clamp(min=2),
    lambda x, b: nn.functional.huber_loss(x, torch.ones_like(x)),
    lambda x, b: x.flatten(1).logsumexp(1).mean(),
    lambda x, b: x.flatten().logsumexp(0),
]
COMBINATIONS = [
    lambda a, c: a + 0.3 * c,
    lambda a, c: (a - c) / 2,
    lambda a, c: a * c,
    lambda a, c: a / (c.square() + 1),
    lambda a, c: torch.stack([a, c]).mean(),
    lambda a, c: torch.maximum(a, c),
]


def composed(seed):
    def term(draw, outputs, batch):
        for _ in range(draw.randrange(3)):
            outputs = draw.choice(ON_VALUES)(draw.choice(ELEMENTWISE)(outputs), batch)
        value = draw.choice(REDUCTIONS)(outputs, batch)
        return draw.choice(ELEMENTWISE)(value) if draw.random() < 0.2 else value

    def loss(outputs, batch):
        draw = random.Random(seed)
        total = term(draw, outputs, batch)
        for _ in range(draw.randrange(3)):
            total = draw.choice(COMBINATIONS)(total, term(draw, outputs, batch))
        return {"loss": total, "logged": term(draw, outputs, batch)} if draw.random() < 0.3 else total

    return loss


def compare_composed(seeds):
    said = ""
    for seed in seeds:
        try:
            said += compare(Usual, composed(seed), 1 + seed % 7, f"run-{seed}")
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    return said


def test_composed_losses_equal_plain_pytorch():
    said = compare_composed(range(60))
    assert all(route in said for route in (usual.SHARES, usual.ONE_COUNT, usual.SUMS, usual.JOINED))


@pytest.mark.slow
@pytest.mark.parametrize(("count", "draws"), [(1, 300), (3, 40)])
def test_more_composed_losses(count, draws, pytestconfig):
    on_ranks(count, compare_composed, range(100, 100 + draws * pytestconfig.getoption("sweep")))
