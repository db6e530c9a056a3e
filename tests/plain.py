"""Plain networks, pairs and a plain PyTorch loop, as the independent answer for what people bring."""

import torch
from torch import nn
from torch.utils.data import TensorDataset
from toys import assert_identical, rows

import accel_train as at

X = torch.rand(16, 4, generator=torch.Generator().manual_seed(0))
Y = X[:, :2].sin() + X[:, 2:]
PAIRS = TensorDataset(X, Y)


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))


def seeded(build=mlp):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return build()


def supervised(build=mlp, kind=at.Supervised):
    return seeded(lambda: kind(build(), nn.functional.mse_loss))


def take_steps(net, optimizer, steps, x=X, y=Y, clip_norm=None):
    """Each on all of the samples, so that their order does not matter."""
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.mse_loss(net(x), y).backward()
        if clip_norm:
            nn.utils.clip_grad_norm_(net.parameters(), clip_norm)
        optimizer.step()
    return net


def assert_same_state(a, b):
    assert_identical(dict(a.state_dict()), dict(b.state_dict()))


def assert_close_state(a, b, **tolerances):
    torch.testing.assert_close(dict(a.state_dict()), dict(b.state_dict()), **tolerances)


def logged(key, run_dir="run"):
    return {row["step"]: row[key] for row in rows(run_dir) if key in row}
