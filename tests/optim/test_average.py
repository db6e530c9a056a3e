"""The config's `ema`, against an average that the test keeps itself."""

import copy
import gc
import weakref

import pytest
import torch
from plain import PAIRS, X, Y, assert_same_state, logged, mlp, seeded, supervised
from ranks import on_ranks
from safetensors.torch import load_file
from torch import nn
from toys import Points, Regression, assert_identical, assert_same_run, fit, saved, trainer

import accel_train as at
from accel_train.cli import main

EMA = "ema.safetensors"


def averaged(running, momentum, skipped=()):
    average, updates = {}, 0
    for step in running.steps():
        if step not in skipped:
            updates += 1
            m = min(momentum(step - 1), 1 - 1 / updates)
            state = {name: t.double() for name, t in running.task.state_dict().items() if t.is_floating_point()}
            average = {name: m * average.get(name, 0) + (1 - m) * t for name, t in state.items()}
    return {name: tensor.float() for name, tensor in average.items()}


def test_it_covers_what_trains_and_passes_over_a_skipped_step():
    class Poisoned(Regression):
        def loss(self, outputs, batch):
            return super().loss(outputs, batch) * self.scheduled["poison"]

    schedules = {"poison": lambda step, _: torch.nan if step in (0, 4) else 1.0}
    running = trainer(Poisoned(norm=True), steps=10, ema=at.Linear(0.6, 0.9), freeze=["net.0"], schedules=schedules)
    expected = averaged(running, lambda step: 0.6 + 0.03 * step, skipped=(1, 5))
    torch.testing.assert_close(saved("run", EMA), {n: t for n, t in expected.items() if not n.startswith("net.0")})
    loaded = at.load("run", Poisoned(norm=True), ema=True).state_dict()
    torch.testing.assert_close({name: loaded[name] for name in expected}, expected)


def test_weights_in_bf16_are_averaged_in_fp32_and_ties_hold():
    def build():
        return nn.Sequential(tied := nn.Linear(4, 4), nn.Tanh(), tied, nn.Linear(4, 2)).bfloat16()

    pairs = [(x.bfloat16(), y) for x, y in PAIRS]
    expected = averaged(trainer(supervised(build), pairs, ema=0.8), lambda _: 0.8)
    torch.testing.assert_close(saved("run", EMA), {n: t for n, t in expected.items() if not n.startswith("model.2")})
    assert main(["export", "run", "ema.safetensors", "--ema"]) == 0
    torch.testing.assert_close(load_file("ema.safetensors"), {name: t.bfloat16() for name, t in expected.items()})


def score_and_resume():
    settings = {"steps": 9, "micro_batch_size": 2, "eval_every": 2, "log_every": 2, "lr": 0.3}
    for run_dir, stop in (("unbroken", None), ("run", 3), ("run", 4), ("run", None)):
        task = Regression(dropout=0.2, norm=True)
        fit(task, None, Points(7), run_dir=run_dir, stop_after=stop, ema=0.7, best_metric="val/loss_ema", **settings)
    fit(without := Regression(dropout=0.2, norm=True), run_dir="without", **settings)
    assert_same_state(task, without)


@pytest.mark.parametrize("count", [1, 3])
def test_it_is_scored_resumes_exactly_and_does_not_disturb_training(count):
    on_ranks(count, score_and_resume)
    assert_same_run("run", "unbroken")
    scores, data = logged("val/loss_ema"), Points(7)
    assert scores != logged("val/loss")
    best = at.load("run", Regression(dropout=0.2, norm=True), best=True)
    assert (best.net(data.x) - data.y).square().mean().item() == pytest.approx(min(scores.values()), rel=1e-5)


def test_the_best_by_a_key_of_the_tasks_own_is_not_the_average():
    class Own(Regression):
        def evaluate(self, batch):
            return {"loss_ema": self.loss(self.predict(batch), batch)}

    fit(task := Own(), None, Points(), ema=0.9, best_metric="val/loss_ema")
    assert_same_state(at.load("run", Own(), best=True), task)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_average_moves_as_one_in_fp32_does_also_across_a_checkpoint(dtype):
    def build():
        return nn.ModuleDict({"average": nn.PReLU(init=1.0).to(dtype), "net": nn.PReLU(init=2.0).to(dtype)})

    both, wide = build(), nn.PReLU(init=1.0)
    for step in range(1, 301):
        at.ema_update(both.average, both.net, 0.999)
        at.ema_update(wide, both.net, 0.999)
        if step % 101 == 0:
            at.save_checkpoint("run", both, step=step)
            at.load_checkpoint("run", both := build())
        assert_identical(both.average.weight, wide.weight.to(dtype))
    assert wide.weight.item() == pytest.approx(2 - 0.999**300, abs=1e-4)


class Spectral(at.Supervised):
    def __init__(self, normed):
        layers = [nn.Unflatten(1, (4, 1)), normed(nn.ConvTranspose1d(4, 4, 3)), nn.Flatten(), normed(nn.Linear(12, 2))]
        super().__init__(nn.Sequential(*layers), nn.functional.mse_loss)
        self.own = copy.deepcopy(self.model).requires_grad_(False)

    def after_update(self):
        at.ema_update(self.own, self.model, 0.95)


@pytest.mark.parametrize("normed", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_an_average_of_spectrally_normalised_layers_has_a_norm_of_one(normed):
    run = fit(task := seeded(lambda: Spectral(normed)), PAIRS, PAIRS, ema=0.99, steps=40, lr=0.1)
    loaded = at.load("run", Spectral(normed), ema=True)
    assert nn.functional.mse_loss(loaded.model(X), Y).item() == pytest.approx(run.metrics["val/loss_ema"], rel=1e-5)
    for net, tolerance in ((loaded.model, 1e-5), (task.own.eval(), 1e-2)):
        net(X)
        for matrix in (net[1].weight.transpose(0, 1).flatten(1), net[3].weight):
            assert torch.linalg.matrix_norm(matrix, 2).item() == pytest.approx(1, abs=tolerance)


def test_the_commands_take_the_average(capsys):
    run = fit(Regression(), None, Points(), ema=0.9)
    assert main(["eval", "run", "--ema", "--val_data", "toys.Points"]) == 0
    assert f"{run.metrics['val/loss_ema']:.5g}"[:-1] in capsys.readouterr().out
    assert main(["export", "run", "--ema", "--module", "net", "net.safetensors"]) == 0
    assert_identical(load_file("net.safetensors")["0.weight"], saved("run", EMA)["net.0.weight"])


def test_a_failure_while_the_average_is_scored_leaves_the_weights_that_train():
    task, calls = Regression(), iter(range(1, 100))
    task.evaluate = lambda batch: {"zero": 1 / 0 if next(calls) == 4 else 0}
    running = trainer(task, None, Points(3), ema=0.9, eval_every=3)
    with pytest.raises(ZeroDivisionError):
        running.fit()
    running.fit()
    fit(unbroken := Regression(), run_dir="unbroken")
    assert_same_state(task, unbroken)


def test_what_cannot_work_is_refused():
    for ema, message in ((1.0, "below 1"), (True, "must be a number"), (at.Linear(0.9, 2), "from 0 to 1")):
        with pytest.raises(at.InputError, match=message):
            fit(Regression(), ema=ema)
    task = Regression()
    task.evaluate = lambda batch: {"loss": 1, "loss_ema": 2}
    with pytest.raises(at.InputError, match="val/loss_ema, but the Task uses that key"):
        fit(task, None, Points(3), ema=0.9)
    fit(Regression(), stop_after=3)
    with pytest.raises(at.InputError, match="holds no average"):
        at.load("run", ema=True)
    with pytest.raises(at.InputError, match=r"ema: null -> 0\.9"):
        fit(Regression(), ema=0.9)


CHANGES = {
    "a new parameter": lambda net: setattr(net[0], "weight", nn.Parameter(torch.ones(8, 4))),
    "a new layer": lambda net: net.__setitem__(0, nn.Linear(4, 8)),
    "new memory": lambda net: setattr(net[0].weight, "data", torch.ones(8, 4)),
    "a cast": lambda net: net.double(),
    "freezing": lambda net: net.requires_grad_(False),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("side", [0, 1])
def test_ema_update_notices(change, side):
    average, net = pair = mlp(), mlp()
    at.ema_update(average, net, 0.5)
    CHANGES[change](pair[side])
    wanted = [
        (0.5 * (old + new)).to(old.dtype) for old, new in zip(average.parameters(), net.parameters(), strict=True)
    ]
    at.ema_update(average, net, 0.5)
    torch.testing.assert_close(list(average.parameters()), wanted, rtol=1e-6, atol=1e-6)


def test_ema_update_follows_another_source_and_keeps_no_module_alive():
    average, first, second = mlp(), mlp(), mlp()
    at.ema_update(average, first, 0.5)
    at.ema_update(average, second, 0.0)
    assert_same_state(average, copy.deepcopy(second))
    weights = [weakref.ref(net[0].weight) for net in (average, first, second)]
    del average, first, second
    gc.collect()
    assert [weight() for weight in weights] == [None] * 3
