"""Optimizers that compute the loss again, against plain PyTorch loops."""

import pytest
import torch
from plain import PAIRS, X, Y, assert_close_state, assert_same_state, logged, mlp, seeded, supervised
from pytorch_optimizer import SAM
from ranks import on_ranks
from torch import nn
from torch.utils.data import TensorDataset
from toys import assert_identical, assert_same_run, fit

import accel_train as at

DOUBLES = TensorDataset(X.double(), Y.double())


def masked_loss(outputs, target):
    return ((outputs - target).square() * (target > 0.7)).sum() / (target > 0.7).sum()


def lbfgs(parameters, **more):
    return torch.optim.LBFGS(parameters, lr=1.0, max_iter=3, line_search_fn="strong_wolfe", **more)


def sam(parameters):
    return SAM(parameters, torch.optim.SGD, rho=0.2, lr=1.0, momentum=0.5)


def step_plainly(net, optimizer, loss_fn, x, y):
    def closure():
        optimizer.zero_grad()
        (loss := loss_fn(net(x), y)).backward()
        return loss

    closure()
    optimizer.step(closure)


SAM_ARGUMENTS = {"base_optimizer": "torch.optim.SGD", "rho": 0.2, "momentum": 0.5}
SETTINGS = {
    lbfgs: {"optimizer": {"class_path": "LBFGS", "init_args": {"max_iter": 3, "line_search_fn": "strong_wolfe"}}},
    sam: {"optimizer": {"class_path": "pytorch_optimizer.SAM", "init_args": SAM_ARGUMENTS}, "closure": True},
}


def equal_a_plain_loop_and_resume():
    for build, settings in SETTINGS.items():
        net = seeded(mlp).double()
        optimizer = build(net.parameters())
        for group in optimizer.param_groups:
            group["lr"] = 1.0 if build is lbfgs else 0.1
        for _ in range(4):
            step_plainly(net, optimizer, masked_loss, *DOUBLES.tensors)
        settings = settings | {"batch_size": 16, "micro_batch_size": 3, "steps": 4}
        settings["lr"] = 1.0 if build is lbfgs else at.Constant(0.1)
        for run_dir, stop in (("run", 2), ("run", None), ("unbroken", None)):
            task = at.Supervised(seeded(mlp).double(), masked_loss)
            fit(task, DOUBLES, run_dir=f"{build.__name__}/{run_dir}", stop_after=stop, **settings)
        assert_close_state(task.model, net, rtol=1e-4, atol=1e-5)
        assert_same_run(f"{build.__name__}/run", f"{build.__name__}/unbroken")


@pytest.mark.parametrize("count", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_lbfgs_and_sam_equal_a_plain_loop_and_resume(count):
    on_ranks(count, equal_a_plain_loop_and_resume)


def test_each_call_has_the_same_noise_and_statistics_move_once():
    def build():
        return nn.Sequential(nn.Dropout(0.5), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))

    task, masks = supervised(build), []
    task.model[0].register_forward_hook(lambda _, inputs, outputs: masks.append(outputs))
    fit(task, PAIRS, steps=1, lr=1.0, **SETTINGS[sam])
    fit(once := supervised(build), PAIRS, steps=1, run_dir="once")
    assert len(masks) == 2
    assert_identical(*masks)
    assert_identical(list(task.buffers()), list(once.buffers()))


def test_another_optimizer_of_the_phase_gets_the_gradient_of_the_steps_own_weights():
    net = seeded(mlp)
    nn.functional.mse_loss(net(X), Y).backward()
    head = {"parameters": ["model.4"], "optimizer": "LBFGS", "lr": 1.0}
    fit(task := supervised(), PAIRS, steps=1, batch_size=16, optimizer="SGD", lr=0.1, optimizers={"head": head})
    torch.testing.assert_close(task.model[0].weight, net[0].weight - 0.1 * net[0].weight.grad)
    assert nn.functional.mse_loss(task.model(X), Y) < 0.2 * nn.functional.mse_loss(net(X), Y)


def test_a_closure_that_turns_non_finite_skips_the_step():
    calls = iter(range(100))

    def loss(outputs, target):
        return nn.functional.mse_loss(outputs, target) * (torch.nan if next(calls) == 3 else 1.0)

    settings = SETTINGS[sam] | {"steps": 3, "lr": at.Constant(0.1), "log_every": 1}
    fit(task := at.Supervised(seeded(mlp), loss), PAIRS, **settings)
    fit(passing_over := supervised(), PAIRS, run_dir="other", skip_steps=[2], **settings)
    assert logged("train/skipped_steps") == {1: 0, 2: 1, 3: 1}
    assert_same_state(task, passing_over)
