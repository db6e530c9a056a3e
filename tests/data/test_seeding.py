"""However a dataset asks for random numbers, it gets those of its sample's seed."""

import functools

import numpy as np
import pytest
import torch

from accel_train.data.order import Layout, Plan, Shuffle
from accel_train.data.reader import Reader, ReadOptions
from accel_train.data.seeds import derive_seed


def forked():
    with torch.random.fork_rng(devices=[]):
        return torch.rand(()).item()


def with_numpy_put_back():
    state = np.random.get_state()
    drawn = np.random.rand()
    np.random.set_state(state)
    return drawn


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
def test_a_sample_that_alone_uses_torchs_generator_finds_it_seeded(use, first_user):
    specs = list(Plan(Layout(0, 100, 100)).specs(Shuffle(400, 0), 0, 4))
    data = Occasional(USES[use], {spec.indices[5] for spec in specs[first_user:]})
    reader = Reader(data, ReadOptions())
    for spec in specs:
        values = reader[spec].data
        torch.manual_seed(spec.sample_seeds[5])
        assert values[5].item() == data[spec.indices[5]]


def test_samples_that_put_the_generator_back_still_get_noise_of_their_own():
    reader = Reader(Occasional(with_numpy_put_back, range(400)), ReadOptions())
    drawn = torch.cat([reader[spec].data for spec in Plan(Layout(0, 100, 100)).specs(Shuffle(400, 0), 0, 4)])
    assert len(drawn.unique()) == 400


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
def test_set_epoch_draws_from_its_own_seed(shuffle):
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


class Counted:
    def __init__(self, make_late):
        self.reads, self.rng = [], None if make_late else np.random.default_rng()

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.reads.append(index)
        self.rng = self.rng or np.random.default_rng()
        return self.rng.random()


def read_three_steps(data):
    reader = Reader(data, ReadOptions())
    return torch.cat([reader[spec].data for spec in Plan(Layout(0, 4, 4)).specs(Shuffle(12, 0), 0, 3)])


def test_each_sample_is_read_once():
    read_three_steps(data := Counted(make_late=False))
    assert sorted(data.reads) == list(range(12))


def test_a_generator_that_is_made_on_first_use_is_seeded_from_the_first_sample_on():
    assert torch.equal(read_three_steps(Counted(make_late=True)), read_three_steps(Counted(make_late=False)))


class NoisyInBatches:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.rand(())

    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Collated(NoisyInBatches):
    def __getitems__(self, indices):
        return torch.rand(len(indices))

    def collate(self, batch):
        return batch


@pytest.mark.parametrize("kind", [NoisyInBatches, Collated])
def test_getitems_gives_each_sample_its_own_noise_unless_it_collates(kind):
    def noise(seed, *shape):
        return torch.rand(shape, generator=torch.Generator().manual_seed(seed))

    reader = Reader(kind(), ReadOptions())
    for spec in Plan(Layout(0, 4, 4)).specs(Shuffle(12, 0), 0, 3):
        seeds = spec.sample_seeds
        wanted = noise(seeds[0], 4) if kind is Collated else torch.stack(list(map(noise, seeds)))
        assert torch.equal(reader[spec].data, wanted)
