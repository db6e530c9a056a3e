"""Promises 1, 3 and 6, for a module, an optimizer, a dataset, a split and a stopping point that a seed draws.

To cover a new part, add it to its list.
"""

import copy
import random
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import prodigyopt
import pytest
import pytorch_optimizer
import schedulefree
import torch
from plain import X, Y, assert_close_state, assert_same_state, logged, mlp, seeded
from torch import nn
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate
from toys import assert_same_run, trainer

import accel_train as at

STEPS, BATCH_SIZE, LR = 8, 6, 0.02
SEEDS, SLOW_SEEDS = 30, 150


class Module(NamedTuple):
    """`build()` maps [n, 4] to [n, 2]. Where samples meet or noise is drawn, a micro-batch has a result of its own."""

    name: str
    build: Callable
    depends_on_split: bool = False


class Optimizer(NamedTuple):
    """`build(groups)` has the learning rate `LR`, and no weight decay."""

    name: str
    build: Callable


class Data(NamedTuple):
    """`build(x, y)` gives a dataset of such pairs."""

    name: str
    build: Callable


class Split(NamedTuple):
    name: str
    settings: dict


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.second(self.first(x).tanh())[:, :2]


class Queue(nn.Module):
    """A buffer that grows, and that the output depends on."""

    def __init__(self):
        super().__init__()
        self.register_buffer("means", torch.zeros(1, 4))

    def forward(self, x):
        outputs = x - self.means.mean(0)
        self.means = torch.cat([self.means, x.detach().mean(0, keepdim=True)])
        return outputs


def partly_frozen():
    net = mlp()
    net[0].requires_grad_(False)
    return net


def spectral():
    return nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), mlp())


class Augmented:
    def __init__(self, x, y):
        self.x, self.y, self.generator = x, y, np.random.default_rng()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + 0.1 * (self.generator.random() + random.random() + torch.rand(4)), self.y[index]


class Batched(TensorDataset):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Dropping(list):
    def collate(self, samples):
        return default_collate([sample for sample in samples if sample is not None])


class Streamed:
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return ((x + 0.1 * torch.rand(4), y) for x, y in zip(self.x, self.y, strict=True))


MODULES = [
    Module("mlp", mlp),
    Module("tied and unused", Tied),
    Module("partly frozen", partly_frozen),
    Module("weight norm", lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), mlp())),
    Module("dropout", lambda: nn.Sequential(nn.Dropout(0.2), mlp()), depends_on_split=True),
    Module(
        "batch norm",
        lambda: nn.Sequential(nn.Unflatten(1, (2, 2)), nn.BatchNorm1d(2), nn.Flatten(), mlp()),
        depends_on_split=True,
    ),
    Module("spectral norm", spectral, depends_on_split=True),
    Module("growing buffer", lambda: nn.Sequential(Queue(), mlp()), depends_on_split=True),
]
OPTIMIZERS = [
    Optimizer("AdamW", lambda groups: torch.optim.AdamW(groups, lr=LR, weight_decay=0, fused=True)),
    Optimizer("SGD", partial(torch.optim.SGD, lr=LR, momentum=0.9)),
    Optimizer("NAdam", partial(torch.optim.NAdam, lr=LR)),
    Optimizer("Prodigy", partial(prodigyopt.Prodigy, lr=LR, d0=0.1)),
    Optimizer("MADGRAD", partial(pytorch_optimizer.MADGRAD, lr=LR)),
    Optimizer("Lookahead", lambda groups: pytorch_optimizer.Lookahead(torch.optim.Adam(groups, lr=LR), k=3)),
    Optimizer("schedule-free", partial(schedulefree.AdamWScheduleFree, lr=LR)),
]
DATASETS = [
    Data("tensors", TensorDataset),
    Data("joined subsets", lambda x, y: ConcatDataset([Subset(TensorDataset(x, y), range(k, 16, 2)) for k in (0, 1)])),
    Data("own generator", Augmented),
    Data("batched reads", Batched),
    Data("dropping", lambda x, y: Dropping(None if k in (5, 9) else (x[k], y[k]) for k in range(len(x)))),
    Data("weighted", lambda x, y: at.Weighted(Augmented(x, y), [3 if row.isnan().any() else 1 for row in x])),
    Data("buckets", lambda x, y: at.Buckets(Batched(x, y), [k % 3 for k in range(len(x))])),
    Data("mix", lambda x, y: at.Mix({"a": Augmented(x[:7], y[:7]), "b": Batched(x[7:], y[7:])})),
    Data("stream", Streamed),
]
SPLITS = [
    Split("whole", {}),
    Split("even", {"micro_batch_size": 3}),
    Split("uneven", {"micro_batch_size": 4}),
    Split("singly", {"micro_batch_size": 1}),
    Split("recomputed", {"micro_batch_size": 4, "activation_checkpointing": ["model"]}),
]


class Seen(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor
    random_state: torch.Tensor
    gradients: list

    @property
    def size(self):
        """Where `collate` drops a whole micro-batch, other samples stand in for it, and count for nothing."""
        return len(self.x) if self.gradients[0].any() else 0


SEEN = []  # outside the Task, in which a skipped step leaves no trace


class Watched(at.Supervised):
    """Notes the micro-batches that it trains on, for a plain loop to take again."""

    def predict(self, batch):
        seen = Seen(*batch, torch.get_rng_state(), gradients=[])
        outputs = super().predict(batch)
        if self.training:
            outputs.register_hook(seen.gradients.append)
            SEEN.append(seen)
        return outputs

    def loss(self, outputs, batch):
        return nn.functional.mse_loss(outputs, batch[1])


def draw(seed):
    """Each list is gone through in a shuffled order, and then in another."""

    def part(name, parts):
        lap, position = divmod(seed, len(parts))
        return random.Random(f"{name} {lap}").sample(parts, len(parts))[position]

    return part("module", MODULES), part("optimizer", OPTIMIZERS), part("data", DATASETS), part("split", SPLITS)


def train_plainly(module, optimizer, batches):
    """Returns the network, and how many of the batches it passed over for a NaN."""
    net, skipped = seeded(module.build), 0
    optimizer = optimizer.build([parameter for parameter in net.parameters() if parameter.requires_grad])
    getattr(optimizer, "train", lambda: None)()
    for micro_batches in batches:
        x = torch.cat([seen.x[: seen.size] for seen in micro_batches])
        y = torch.cat([seen.y[: seen.size] for seen in micro_batches])
        assert len(x) <= BATCH_SIZE
        if x.isnan().any():
            skipped += 1
            continue
        optimizer.zero_grad()
        if module.depends_on_split:
            for seen in micro_batches:
                torch.set_rng_state(seen.random_state)
                (nn.functional.mse_loss(net(seen.x), seen.y) * seen.size / len(x)).backward()
        else:
            nn.functional.mse_loss(net(x), y).backward()
        optimizer.step()
    getattr(optimizer, "eval", lambda: None)()
    return net, skipped


def title(seed):
    return f"{seed}: {', '.join(part.name for part in draw(seed))}"


def check(seed):
    module, optimizer, data, split = draw(seed)
    chooser, x = random.Random(seed), X.clone()
    x[chooser.choice([0, 3, 8, 14])] = torch.nan
    settings = {"steps": STEPS, "batch_size": BATCH_SIZE, "lr": LR, "optimizer": optimizer.build, "log_every": 1}
    settings |= {"seed": seed, "eval_every": chooser.randint(2, STEPS)} | split.settings
    settings["max_nonfinite_steps"] = STEPS + 1  # drawn with replacement, the NaN may come in any number of steps

    def start(**more):
        task = seeded(lambda: Watched(module.build(), None))
        return trainer(task, data.build(x, Y), TensorDataset(X[:2], Y[:2]), **settings, **more)

    SEEN.clear()
    unbroken, batches = start(run_dir="unbroken"), []
    for _ in unbroken.steps():
        batches.append(copy.copy(SEEN))
        SEEN.clear()

    start(stop_after=chooser.randrange(1, STEPS)).fit()
    (resumed := start()).fit()
    assert_same_run("run", "unbroken")
    assert_same_state(resumed.task, unbroken.task)

    net, skipped = train_plainly(module, optimizer, batches)
    assert_close_state(unbroken.task.model, net, rtol=1e-4, atol=1e-4)
    assert logged("train/skipped_steps")[STEPS] == skipped > 0


@pytest.mark.parametrize("seed", range(SEEDS), ids=title)
def test_a_run_of_drawn_parts_equals_a_plain_loop_and_resumes_exactly(seed):
    check(seed)


@pytest.mark.slow
def test_many_more_draws(tmp_path_factory, monkeypatch, pytestconfig):
    for seed in range(SEEDS, SLOW_SEEDS * pytestconfig.getoption("sweep")):
        monkeypatch.chdir(tmp_path_factory.mktemp("draw"))
        print(title(seed))
        check(seed)


def test_the_seeds_that_always_run_reach_every_part():
    for column, parts in enumerate([MODULES, OPTIMIZERS, DATASETS, SPLITS]):
        assert {draw(seed)[column].name for seed in range(SEEDS)} == {part.name for part in parts}
