"""Small Tasks and datasets that the tests share."""

import copy
import json
import random
import weakref
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import Dataset

import accel_train as at


class Points(Dataset):
    """A regression set with masks. With `noisy`, it augments from all three generators."""

    def __init__(self, length: int = 23, noisy: bool = False, seed: int = 0, broken: list[int] | None = None):
        generator = torch.Generator().manual_seed(seed)
        self.x = torch.randn(length, 4, generator=generator)
        self.y = self.x[:, :3].sin() + self.x[:, 3:]
        self.mask = torch.rand(length, 3, generator=generator) < torch.rand(length, 1, generator=generator)
        self.mask[::3] = False
        self.noisy, self.broken = noisy, broken or []

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        if index in self.broken:
            raise KeyError("unreadable")
        x = self.x[index]
        if self.noisy:
            x = x + 0.1 * (random.random() + np.random.randn() + torch.randn(4))
        return {"x": x, "y": self.y[index], "mask": self.mask[index], "index": index, "more": ("text", [x[0]])}

    def sample_name(self, index):
        return f"point-{index}"


_notes = weakref.WeakKeyDictionary()


@property
def notes(task):
    """For a class attribute: a list for each Task that is not its state, and so is neither saved nor undone."""
    return _notes.setdefault(task, [])


class Regression(at.Task):
    def __init__(self, width: int = 8, dropout: float = 0.0, norm: bool = False):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            middle = nn.BatchNorm1d(width) if norm else nn.Identity()
            self.net = nn.Sequential(nn.Linear(4, width), middle, nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, 3))

    def predict(self, batch):
        return self.net(batch["x"])

    def loss(self, outputs, batch):
        return (outputs - batch["y"]).square().mean()


class Masked(Regression):
    def loss(self, outputs, batch):
        error = (outputs - batch["y"]).square()
        return {"loss": at.Mean((error * batch["mask"]).sum(), batch["mask"].sum()), "plain": error.mean()}


class TwoMasks(Regression):
    def counts(self, batch):
        return {"outside": (~batch["mask"]).sum(), "inside": batch["mask"].sum()}

    def loss(self, outputs, batch):
        error, mask = (outputs - batch["y"]).square(), batch["mask"]
        inside, outside = (at.Mean((error * part).sum(), part.sum()) for part in (mask, ~mask))
        return {"loss": inside + 0.5 * outside + 0.1 * outputs.abs().mean(), "inside": inside, "outside": outside}


class Averaged(Masked):
    """Keeps an EMA, on the scheduled momentum."""

    def __init__(self, width: int = 8, dropout: float = 0.2, norm: bool = True):
        super().__init__(width, dropout, norm)
        self.average = copy.deepcopy(self.net)
        at.freeze(self.average)

    def after_update(self):
        at.ema_update(self.average, self.net, self.scheduled["ema"])


EVERYTHING = {
    "lr": at.Cosine(0.05, 1e-3, warmup_steps=2),
    "weight_decay": at.Linear(0.1, 0.3),
    "schedules": {"ema": at.Linear(0.8, 0.99)},
    "clip_norm": 1.0,
}


def trainer(task, data=None, val_data=None, accelerator=None, **settings):
    settings = (
        {"run_dir": "run", "batch_size": 8, "lr": 0.05} | ({} if "epochs" in settings else {"steps": 6}) | settings
    )
    data = Points() if data is None else data
    return at.Trainer(task, data, at.TrainConfig(**settings), val_data=val_data, accelerator=accelerator)


def fit(*args, **settings):
    return trainer(*args, **settings).fit()


def saved(run_dir, file="model.safetensors"):
    return load_file(at.Run(run_dir).last_checkpoint / file)


def saved_steps(run_dir="run"):
    return sorted(int(path.name[5:]) for path in Path(run_dir, "checkpoints").glob("step-*"))


def rows(run_dir="run"):
    """metrics.jsonl, without the timings."""
    lines = Path(run_dir, "metrics.jsonl").read_text().splitlines()
    return [{key: value for key, value in json.loads(line).items() if not key.startswith("perf/")} for line in lines]


def assert_identical(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def assert_same_run(a, b):
    for file in ("model.safetensors", "optimizer.safetensors"):
        assert_identical(saved(a, file), saved(b, file))
    if any((at.Run(run_dir).last_checkpoint / "ema.safetensors").exists() for run_dir in (a, b)):
        assert_identical(saved(a, "ema.safetensors"), saved(b, "ema.safetensors"))
    assert rows(a) == rows(b)
