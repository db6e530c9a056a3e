"""An optimizer's state is saved wherever it lives, its modes are honoured, and its groups keep their ratios."""

import json
from functools import partial

import prodigyopt
import pytest
import pytorch_optimizer
import schedulefree
import torch
from plain import PAIRS, X, Y, assert_close_state, assert_same_state, logged, mlp, seeded, supervised, take_steps
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset
from toys import assert_identical, assert_same_run, fit, trainer

import accel_train as at
from accel_train.cli import main

LR = 0.02


def adam(groups):
    return torch.optim.AdamW(groups, lr=LR, weight_decay=0)


class Counting(torch.optim.SGD):
    """Keeps one count in its groups, one under a key that is no parameter, and one outside its state dict."""

    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.calls = 0

    def step(self):
        self.calls += 1
        self.state["total"] = self.state.get("total", 0) + 1
        for group in self.param_groups:
            group["k"] = group.get("k", 0) + 1
            group["lr"] /= (group["k"] + self.state["total"] + self.calls) ** 0.5
        super().step()


OPTIMIZERS = {
    "Prodigy": prodigyopt.Prodigy,
    "counts in three places": Counting,
    "MADGRAD": pytorch_optimizer.MADGRAD,
    "SOAP": pytorch_optimizer.SOAP,  # whose eigenvectors lie transposed in memory
    "SPlus": pytorch_optimizer.SPlus,
    "Lookahead": lambda groups: pytorch_optimizer.Lookahead(adam(groups), k=3),
    "TRAC": lambda groups: pytorch_optimizer.TRAC(adam(groups)),
    "schedule-free": schedulefree.AdamWScheduleFree,
    "schedule-free wrapper": lambda groups: schedulefree.ScheduleFreeWrapper(torch.optim.SGD(groups, lr=LR)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_run_that_is_stopped_and_extended_ends_on_the_same_bits(name, capsys):
    settings = {"optimizer": OPTIMIZERS[name], "lr": LR, "log_every": 1, "eval_at_start": True, "eval_every": 4}
    unbroken, resumed = supervised(), supervised()
    fit(unbroken, PAIRS, PAIRS, run_dir="unbroken", steps=12, **settings)
    fit(supervised(), PAIRS, PAIRS, steps=8, stop_after=5, **settings)
    fit(supervised(), PAIRS, PAIRS, steps=8, **settings)
    fit(resumed, PAIRS, PAIRS, steps=12, allow_changes=["steps"], **settings)
    assert_same_run("run", "unbroken")
    assert_same_state(resumed, unbroken)
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_your_own_loop_resumes_to_the_bits_of_one_that_never_saved(name):
    def start():
        net, build = seeded(), OPTIMIZERS[name]
        optimizer = build(net.parameters(), lr=LR) if isinstance(build, type) else build(net.parameters())
        if hasattr(optimizer, "train"):
            optimizer.train()
        return net, optimizer

    first, second = start(), start()
    take_steps(*first, 4)
    at.save_checkpoint("run", *first, step=4)
    at.load_checkpoint("run", *second)
    unbroken = take_steps(*start(), 8)
    assert_same_state(take_steps(*second, 4), unbroken)
    assert_same_state(take_steps(*first, 4), unbroken)


def test_prodigy_finds_the_step_size_that_it_finds_in_a_plain_loop():
    net, task = seeded(), supervised()
    take_steps(net, optimizer := prodigyopt.Prodigy(net.parameters(), lr=1.0), 20)
    settings = {"optimizer": prodigyopt.Prodigy, "lr": 1.0, "batch_size": 16, "allow_changes": ["steps"]}
    fit(supervised(), PAIRS, steps=15, **settings)
    run = fit(task, PAIRS, steps=20, **settings)
    groups = json.loads((run.last_checkpoint / "manifest.json").read_text())["optimizer"]["groups"]
    assert groups[0]["fields"]["d"] == pytest.approx(optimizer.param_groups[0]["d"], rel=1e-2)
    assert optimizer.param_groups[0]["d"] > 1e-3


def test_a_schedule_free_run_is_scored_saved_and_exported_at_its_average():
    net, task = seeded(), supervised()
    optimizer = schedulefree.SGDScheduleFree(net.parameters(), lr=0.2)
    optimizer.train()
    take_steps(net, optimizer, 10)
    loss_in_training = nn.functional.mse_loss(net(X), Y).item()
    optimizer.eval()
    loss = nn.functional.mse_loss(net(X), Y).item()
    assert loss != pytest.approx(loss_in_training, rel=1e-3)

    fit(task, PAIRS, PAIRS, optimizer=schedulefree.SGDScheduleFree, lr=0.2, steps=10, batch_size=16, eval_every=3)
    assert logged("val/loss")[10] == pytest.approx(loss, rel=1e-5)
    assert_close_state(task.model, net)
    assert_same_state(at.load("run", supervised()), task)
    assert main(["export", "run", "net.safetensors", "--module", "model"]) == 0
    assert_identical(load_file("net.safetensors"), dict(task.model.state_dict()))


def two_rates(net, slow_rate=1e-5):
    slow = {"params": net[0].parameters(), "lr": slow_rate}
    return torch.optim.SGD([slow, {"params": net[1:].parameters()}], lr=1e-3)


def test_groups_keep_the_ratio_of_their_rates_in_the_trainer_and_on_a_resume():
    net = seeded()
    optimizer = two_rates(net)
    for rate in (0.4, 0.3, 0.2, 0.1):
        optimizer.param_groups[0]["lr"], optimizer.param_groups[1]["lr"] = rate / 100, rate
        take_steps(net, optimizer, 1)

    def train(stop):
        task = supervised()
        settings = {"lr": at.Linear(0.4, 0.0), "steps": 4, "batch_size": 16, "stop_after": stop}
        fit(task, PAIRS, optimizer=lambda groups: two_rates(task.model), **settings)
        return task

    train(2)
    assert_close_state(train(None).model, net)


def test_groups_keep_the_ratio_of_their_rates_under_apply_schedules():
    optimizer = two_rates(mlp())
    for step, rate in enumerate([0.0, 0.5, 1.0]):  # a warm-up from 0 must not lose the ratio
        at.apply_schedules(optimizer, step, 3, lr=rate)
        assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([rate / 100, rate])


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"freeze": ["model.0"]}, "optimizer state of model.0.bias, model.0.weight is dropped"),
        ({"optimizer": "SGD"}, "no state for SGD"),
        ({"optimizer": OPTIMIZERS["Lookahead"]}, "but not of Lookahead around it"),
    ],
)
def test_saved_state_that_finds_no_place_is_reported(change, said, capsys):
    fit(supervised(), PAIRS, lr=LR, stop_after=2)
    fit(supervised(), PAIRS, lr=LR, allow_changes=True, **change)
    assert said in capsys.readouterr().err


def test_state_that_cannot_be_saved_is_refused_by_the_first_step():
    steps = trainer(supervised(), PAIRS, optimizer=pytorch_optimizer.ScalableShampoo).steps()
    with pytest.raises(at.InputError, match=r"cannot save .* a PreConditioner"):
        next(steps)


WORDS = torch.tensor([[index % 7, index % 5] for index in range(16)])


@pytest.mark.parametrize("micro_batch_size", [16, 5])
def test_sparse_gradients_are_clipped_as_dense_ones_are(micro_batch_size):
    dense, task = seeded(lambda: nn.EmbeddingBag(7, 2)), supervised(lambda: nn.EmbeddingBag(7, 2, sparse=True))
    take_steps(dense, torch.optim.SGD(dense.parameters(), lr=0.5), 3, WORDS, clip_norm=0.1)
    settings = {"optimizer": "SGD", "lr": 0.5, "steps": 3, "batch_size": 16, "micro_batch_size": micro_batch_size}
    fit(task, TensorDataset(WORDS, Y), clip_norm=0.1, **settings)
    assert_close_state(task.model, dense)


@pytest.mark.parametrize("optimizer", [partial(torch.optim.SGD, momentum=0.9), "SparseAdam", "Adagrad"], ids=str)
def test_an_optimizer_of_sparse_gradients_resumes(optimizer):
    for run_dir, stop in (("unbroken", None), ("run", 3), ("run", None)):
        task = supervised(lambda: nn.EmbeddingBag(7, 2, sparse=True))
        fit(task, TensorDataset(WORDS, Y), optimizer=optimizer, run_dir=run_dir, stop_after=stop)
    assert_same_run("run", "unbroken")


def test_an_optimizers_hooks_still_see_every_step():
    calls = []

    def hooked(groups):
        optimizer = torch.optim.AdamW(groups, fused=True, weight_decay=0.01)
        optimizer.register_step_post_hook(lambda *_: calls.append(1))
        return optimizer

    fit(supervised(), PAIRS, optimizer=hooked, weight_decay=0.01)
    assert len(calls) == 6


class WithoutAClosure(torch.optim.SGD):
    def step(self):
        super().step()


def test_an_optimizer_whose_step_takes_no_closure_trains():
    net = seeded()
    take_steps(net, torch.optim.SGD(net.parameters(), lr=0.1), 3)
    fit(task := supervised(), PAIRS, optimizer=WithoutAClosure, lr=0.1, steps=3, batch_size=16)
    assert_close_state(task.model, net)


def test_a_list_that_an_optimizer_keeps_outside_its_state_dict_is_resumed():
    class Averaging(torch.optim.SGD):
        def __init__(self, params, lr):
            super().__init__(params, lr)
            self.norms = []

        def step(self, closure=None):
            self.norms.append(self.param_groups[0]["params"][0].grad.norm())
            for parameter in (parameter for group in self.param_groups for parameter in group["params"]):
                parameter.grad /= sum(self.norms)
            super().step()

    for run_dir, stop in (("unbroken", None), ("run", 3), ("run", None)):
        fit(supervised(), PAIRS, run_dir=run_dir, stop_after=stop, optimizer=Averaging)
    assert_same_run("run", "unbroken")
