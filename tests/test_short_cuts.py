"""Where the step goes round torch's own Python code, it gives the same bits and misses no change."""

import copy
import functools
import gc
import weakref

import numpy as np
import pytest
import torch
from plain import PAIRS, X, Y, assert_same_state, mlp, seeded, supervised
from torch import nn
from toys import assert_identical, fit

import accel_train as at
from accel_train.data.order import Layout, Plan, Shuffle
from accel_train.data.reader import Reader, ReadOptions
from accel_train.data.seeds import derive_seed
from accel_train.optim.clipping import Clipper
from accel_train.optim.fused import FusedStep


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "maximize": True}, {"lr": torch.tensor(0.02)}])
def test_the_kernel_alone_equals_torchs_clipping_and_step(kind, options):
    ours, theirs = seeded(), seeded()
    optimizers = [kind(net.parameters(), weight_decay=0.1, fused=True, **options) for net in (ours, theirs)]
    clipper, fused = Clipper(list(ours.parameters()), 0.3), FusedStep(optimizers[0], torch.device("cpu"))
    for step in range(8):
        for net in (ours, theirs):
            net.zero_grad()
            nn.functional.mse_loss(net(X), Y).backward()
            if step in (0, 1, 5):  # its state begins late, and then falls behind
                net[2].weight.grad = None
        assert_identical(clipper.clip(), nn.utils.clip_grad_norm_(theirs.parameters(), 0.3))
        fused.take_unless(torch.tensor(step == 4))
        if step != 4:
            optimizers[1].step()
    assert_same_state(ours, theirs)
    assert_identical(*(optimizer.state_dict()["state"] for optimizer in optimizers))


def test_an_optimizers_hooks_still_see_every_step():
    calls = []

    def hooked(groups):
        optimizer = torch.optim.AdamW(groups, fused=True, weight_decay=0.01)
        optimizer.register_step_post_hook(lambda *_: calls.append(1))
        return optimizer

    fit(supervised(), PAIRS, optimizer=hooked, weight_decay=0.01)
    assert len(calls) == 6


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


def forked():
    with torch.random.fork_rng(devices=[]):
        return torch.rand(()).item()


USES = {
    "a draw": lambda: torch.rand(()).item(),
    "fork_rng": forked,
    "initial_seed": lambda: np.random.default_rng(torch.initial_seed()).random(),
    "by name": lambda: torch.default_generator.initial_seed() % 1000 / 1000,
    "as an argument": lambda: torch.rand((), generator=torch.default_generator).item(),
}


class Occasional:
    def __init__(self, use, users):
        self.use, self.users = use, users

    def __len__(self):
        return 400

    def __getitem__(self, index):
        return self.use() if index in self.users else 0.0


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("first_user", [0, 2])
def test_a_sample_that_wants_torchs_generator_after_all_finds_it_seeded(use, first_user):
    specs = list(Plan(Layout(0, 100, 100)).specs(Shuffle(400, 0), 0, 4))
    data = Occasional(USES[use], {spec.indices[5] for spec in specs[first_user:]})
    reader, generator, threshold = Reader(data, ReadOptions()), torch.default_generator, gc.get_threshold()
    for spec in specs:
        values = reader[spec].data
        generator.manual_seed(spec.sample_seeds[5])
        assert values[5].item() == data[spec.indices[5]]
    assert torch.default_generator is torch.random.default_generator is generator and gc.get_threshold() == threshold


class Reshuffled:
    """Its samples draw nothing themselves."""

    def __init__(self, shuffle):
        self.shuffle = shuffle

    def __len__(self):
        return 128

    def set_epoch(self, epoch):
        self.values = self.shuffle()

    def __getitem__(self, index):
        return self.values[index]


@pytest.mark.parametrize(
    "shuffle",
    [
        lambda: torch.randperm(128),
        lambda: torch.randperm(128, generator=torch.default_generator),
        lambda: torch.manual_seed(torch.initial_seed()) and torch.randperm(128),
    ],
)
def test_set_epoch_draws_from_its_own_seed_while_torchs_generator_is_only_watched(shuffle):
    reader = Reader(Reshuffled(shuffle), ReadOptions())
    for spec in Plan(Layout(0, 64, 64)).specs(Shuffle(128, 0), 0, 6, with_epochs=True):
        wanted = torch.randperm(
            128, generator=torch.Generator().manual_seed(derive_seed(0, "set_epoch", spec.epochs[0]))
        )
        assert torch.equal(reader[spec].data, wanted[spec.indices])


def test_a_table_that_a_late_sample_seeds_and_keeps_is_right():
    @functools.cache
    def table():
        torch.manual_seed(7)
        return torch.rand(()).item()

    specs = list(Plan(Layout(0, 100, 100)).specs(Shuffle(400, 0), 0, 2))
    reader = Reader(Occasional(table, {specs[1].indices[5]}), ReadOptions())
    values = [reader[spec].data for spec in specs]
    assert values[1][5].item() == torch.rand((), generator=torch.Generator().manual_seed(7)).item()
