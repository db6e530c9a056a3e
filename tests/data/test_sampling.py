import random
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from accel_train.data.loader import Loader
from accel_train.data.order import Layout, Plan, Shuffle, stream
from accel_train.data.seeds import seed_all

CPU = torch.device("cpu")


@pytest.mark.parametrize("length", [1, 2, 5, 16, 17, 1000, 8193])
def test_every_epoch_is_a_permutation(length):
    indices, seeds = stream(3, length, 0, 3 * length)
    epochs = [indices[start : start + length] for start in range(0, 3 * length, length)]
    assert all(sorted(epoch) == list(range(length)) for epoch in epochs)
    assert len(set(seeds)) == len(seeds)
    assert length < 16 or epochs[0] != epochs[1] != stream(4, length, 0, length)[0]


def test_all_orders_of_a_small_set_are_equally_likely():
    indices, _ = stream(0, 4, 0, 4 * 24_000)
    counts = Counter(tuple(indices[start : start + 4]) for start in range(0, len(indices), 4))
    assert len(counts) == 24
    assert sum((count - 1000) ** 2 / 1000 for count in counts.values()) < 50  # chi-squared, 23 degrees: p = 0.001


def test_neighbouring_seeds_share_nothing():
    assert not set(stream(0, 100, 0, 1000)[1]) & set(stream(1, 100, 0, 1000)[1])
    seed_all(stream(0, 1, 0, 1)[1][0])
    assert not set(np.random.randint(0, 2**16, 8)) & set(torch.randint(0, 2**16, (8,)).tolist())


def test_any_split_deals_the_same_micro_batches():
    chooser = random.Random(0)
    for _ in range(25):
        length, batch, ranks, step = (chooser.randint(1, top) for top in (10**12, 40, 5, 10**9))
        micro, lockstep = chooser.randint(1, batch), chooser.random() < 0.5
        alone = list(Plan(Layout(1, batch, micro)).specs(Shuffle(length, 1), step, step + 1))
        dealt = [
            list(Plan(Layout(1, batch, micro), r, ranks, lockstep).specs(Shuffle(length, 1), step, step + 1))
            for r in range(ranks)
        ]
        assert sorted(spec for mine in dealt for spec in mine if spec.size) == sorted(alone)
        assert [i for spec in alone for i in spec.indices] == stream(1, length, step * batch, (step + 1) * batch)[0]
        assert all(dealt) and (not lockstep or len(set(map(len, dealt))) == 1)


class RarelyRandom:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return np.array([random.random() if index == 7 else 0, np.random.rand() if index == 30 else 0, torch.rand(())])

    def collate(self, samples):
        return default_collate(samples) + torch.rand(())


@pytest.mark.parametrize("workers", [0, 2])
def test_loading_equals_seeding_everything_before_each_sample(workers):
    dataset, specs = RarelyRandom(), list(Plan(Layout(0, 2, 2)).specs(Shuffle(40, 0), 0, 40))
    assert not {7, 30} & set(specs[0].indices)
    with Loader(Subset(dataset, range(40)), specs, CPU, workers) as loader:
        loaded = [batch.data for batch in loader]
    for spec, batch in zip(specs, loaded, strict=True):
        samples = [seed_all(seed) or dataset[i] for i, seed in zip(spec.indices, spec.sample_seeds, strict=True)]
        seed_all(spec.collate_seed)
        assert torch.equal(batch, dataset.collate(samples))


def test_a_tensor_dataset_gives_what_indexing_gives():
    dataset = TensorDataset(torch.randn(9, 2), torch.arange(9))
    with Loader(dataset, Plan(Layout(0, 4, 4)).specs(Shuffle(9, 0), 0, 3), CPU) as loader:
        for batch, spec in loader:
            torch.testing.assert_close(batch, default_collate([dataset[index] for index in spec.indices]))


class Boxes:
    def __init__(self, tensor):
        self.tensor = tensor

    def to(self, device):
        return Boxes(self.tensor.to(device))


class Boxed(TensorDataset):
    def collate(self, samples):
        return {"boxes": Boxes(torch.ones(2)), "packed": torch.nn.utils.rnn.pack_sequence([torch.ones(2)])}


def test_concatenated_datasets_keep_their_collate_and_objects_move_themselves():
    boxed, specs = Boxed(torch.ones(2)), list(Plan(Layout(0, 4, 4)).specs(Shuffle(4, 0), 0, 1))
    batch = next(Loader(boxed + boxed, specs, torch.device("meta"))).data
    assert batch["boxes"].tensor.is_meta and batch["packed"].data.is_meta and batch["packed"].batch_sizes.is_cpu
    with pytest.raises(ValueError, match="collate differently"):
        Loader(boxed + TensorDataset(torch.ones(2)), specs, CPU)
