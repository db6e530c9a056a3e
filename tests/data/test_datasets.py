"""Datasets as people bring them: with open files, batched reads, generators of their own, and samples to drop."""

import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from plain import PAIRS, X, Y, assert_close_state, logged, seeded, supervised, take_steps
from ranks import on_ranks
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Subset, TensorDataset, default_collate
from toys import Regression, assert_identical, assert_same_run, fit, trainer

import accel_train as at
from accel_train.data.order import evaluation_spec
from accel_train.data.reader import Reader, ReadOptions


class Noting:
    """Leaves a file for each process that reads a sample."""

    def __len__(self):
        return len(PAIRS)

    def __getitem__(self, index):
        Path(f"reader-{os.getpid()}").touch()
        return PAIRS[index]


class Previewed(at.Supervised):
    def preview(self, batch):
        return {"inputs": batch[0]}


def test_with_workers_the_main_process_never_reads_a_sample():
    settings = {"steps": 2, "workers": 1, "best_metric": "val/loss"}
    fit(supervised(kind=Previewed), Noting(), Noting(), **settings)
    readers = {path.name for path in Path().glob("reader-*")}
    assert readers and f"reader-{os.getpid()}" not in readers
    assert list(Path("run/previews").glob("*.png"))


class Batched:
    def __init__(self):
        self.single_reads, self.batch_sizes = 0, []

    def __len__(self):
        return len(PAIRS)

    def __getitem__(self, index):
        self.single_reads += 1
        return PAIRS[index]

    def __getitems__(self, indices):
        self.batch_sizes.append(len(indices))
        return [PAIRS[index] for index in indices]


@pytest.mark.parametrize(
    "wrap", [lambda data: data, lambda data: Subset(data, range(16))], ids=["alone", "in a Subset"]
)
def test_getitems_is_called_once_for_each_micro_batch(wrap):
    data = Batched()
    fit(supervised(), wrap(data), micro_batch_size=4)
    fit(supervised(), PAIRS, micro_batch_size=4, run_dir="plain")
    assert (data.single_reads, data.batch_sizes) == (0, [4] * 12)
    assert_same_run("run", "plain")


def test_a_subclass_that_overrides_getitem_alone_is_read_through_it():
    class Doubled(Batched):
        def __getitem__(self, index):
            return 2 * X[index], Y[index]

    fit(supervised(), Doubled())
    fit(supervised(), list(zip(2 * X, Y, strict=True)), run_dir="plain")
    assert_same_run("run", "plain")


def test_a_hugging_face_dataset_trains_as_its_rows_do():
    import datasets  # here, as each rank imports this file

    table = datasets.Dataset.from_dict({"x": X.tolist(), "y": X[:, :3].tolist()}).with_format("torch")
    fit(Regression(), table, table)
    rows = [{"x": x, "y": x[:3]} for x in X]
    fit(Regression(), rows, rows, run_dir="plain")
    assert_same_run("run", "plain")


class Noisy:
    def __init__(self, noise):
        self.noise = noise

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.as_tensor(self.noise(), dtype=torch.float32), Y[0]


class NoisyInBatches(Noisy):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def from_albumentations():
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks PyPI for its newest version
    import albumentations

    transform = albumentations.Compose([albumentations.GaussNoise(std_range=(0.05, 0.1), p=1)])
    return Noisy(lambda: transform(image=np.full((2, 2, 1), 0.5, np.float32))["image"].ravel())


def from_generator(generator, draw, kind=Noisy):
    return kind(lambda: draw(generator))


GLOBAL_GENERATOR = np.random.default_rng()


def jitter():
    return [GLOBAL_GENERATOR.random() for _ in range(4)]


class ThroughHelpers(Noisy):
    generator = random.Random()

    def __getitem__(self, index):
        return torch.tensor(self.shifted()), Y[0]

    def shifted(self):
        return [value + self.generator.random() for value in jitter()]


NOISY = {
    "a class's, and a helper's global": lambda: ThroughHelpers(None),
    "albumentations": from_albumentations,
    "NumPy": lambda: from_generator(np.random.default_rng(0), lambda generator: generator.random(4)),
    "RandomState": lambda: from_generator(np.random.RandomState(), lambda generator: generator.rand(4)),
    "Python": lambda: from_generator(random.Random(), lambda generator: [generator.random() for _ in range(4)]),
    "torch": lambda: from_generator(torch.Generator(), lambda generator: torch.rand(4, generator=generator)),
    "batched": lambda: from_generator(np.random.default_rng(), lambda generator: generator.random(4), NoisyInBatches),
}


@pytest.mark.parametrize("name", NOISY)
def test_a_datasets_own_generator_gives_fresh_noise_that_depends_on_the_position_alone(name):
    def inputs_seen(**settings):
        task, seen = supervised(), []
        task.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        fit(task, NOISY[name](), batch_size=4, **settings)
        return torch.cat(seen)

    unbroken = inputs_seen(run_dir="unbroken")
    assert len(unbroken.unique(dim=0)) == 24
    resumed = [inputs_seen(stop_after=3, micro_batch_size=3, workers=2), inputs_seen(micro_batch_size=3)]
    assert_identical(torch.cat(resumed), unbroken)


class Files:
    def __init__(self, names):
        self.names, self._cache = names, [os.getpid()] * len(names)

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        raise AssertionError("no sample is read for the comparison")


def refusals():
    import datasets

    rank = int(os.environ["RANK"])
    order = torch.randperm(16, generator=torch.Generator().manual_seed(rank)).tolist()
    kinds = {
        "subset": lambda order: Subset(PAIRS, order[:8]),
        "list": lambda order: [PAIRS[index] for index in order],
        "tensors": lambda order: TensorDataset(X[order] + 1e-7 * rank, Y[order]),
        "files": lambda order: Files([f"/disk-{rank}/{index}.png" for index in order]),
        "table": lambda order: at.Mix({"a": datasets.Dataset.from_dict({"x": range(16)}).select(order)}),
    }
    found = []
    for name, make in kinds.items():
        same = make(list(range(16)))
        for train_data, val_data in [(same, same), (make(order), same), (same, make(order))]:
            try:
                trainer(supervised(), train_data, val_data)
            except at.InputError as error:
                found.append((name, str(error).split()[6]))
    return found


@pytest.mark.slow
def test_processes_that_hold_different_data_are_refused():
    names = ["subset", "list", "tensors", "files", "table"]
    assert on_ranks(2, refusals) == [[(name, key) for name in names for key in ("train_data", "val_data")]] * 2


class Gappy:
    """Its first five samples are unreadable: they are None, or carry a mark that `collate` looks for."""

    def __init__(self, marked):
        self.marked = marked

    def __len__(self):
        return len(PAIRS)

    def __getitem__(self, index):
        if index >= 5:
            return PAIRS[index]
        return (torch.full((4,), torch.nan), Y[index]) if self.marked else None

    def collate(self, samples):
        kept = [sample for sample in samples if sample is not None and sample[0].isfinite().all()]
        return default_collate(kept) if kept or not self.marked else None


def train_with_gaps(marked, size):
    task = supervised()
    settings = {"optimizer": "SGD", "lr": 0.1, "steps": 2, "batch_size": 16, "micro_batch_size": size}
    fit(task, Gappy(marked), Gappy(marked), **settings)
    return task.model


def assert_trained_on_the_readable_samples(trained):
    net = seeded()
    take_steps(net, torch.optim.SGD(net.parameters(), lr=0.1), 2, X[5:], Y[5:])
    assert_close_state(trained, net)
    assert logged("val/loss")[2] == pytest.approx(nn.functional.mse_loss(net(X[5:]), Y[5:]).item(), rel=1e-5)


@pytest.mark.parametrize("marked", [False, True])
@pytest.mark.parametrize("size", [16, 5, 1])
def test_dropped_samples_do_not_make_the_gradient_or_the_score_depend_on_the_split(marked, size):
    assert_trained_on_the_readable_samples(train_with_gaps(marked, size))


def test_dropped_samples_on_two_ranks():
    assert_trained_on_the_readable_samples(on_ranks(2, train_with_gaps, False, 3)[0])


def test_a_collate_that_drops_samples_and_changes_the_rest_gives_the_whole_batchs_gradient():
    def collate(samples):
        x, y = default_collate([(x, y) for x, y in samples if not torch.equal(x, X[3])])
        return 2 * x, y

    task, net, kept = supervised(), seeded(), torch.arange(16) != 3
    config = at.TrainConfig(optimizer="SGD", lr=0.1, steps=2, batch_size=16, micro_batch_size=4)
    at.Trainer(task, PAIRS, config, collate_fn=collate).fit()
    take_steps(net, torch.optim.SGD(net.parameters(), lr=0.1), 2, 2 * X[kept], Y[kept])
    assert_close_state(task.model, net)


def padded(samples):
    return {key: pad_sequence([sample[key] for sample in samples], batch_first=True) for key in samples[0]}


def packed(samples):
    return {key: torch.cat([sample[key] for sample in samples]).view(2, -1) for key in samples[0]}


def blended(samples):
    return {key: (rows[::2] + rows[1::2]) / 2 for key, rows in padded(samples).items()}


COLLATES = {
    "drops and pads": (lambda samples: padded([s for s in samples if len(s["ids"]) != 2]), [1, 2, 3, 5]),
    "packs": (packed, range(6)),
    "blends pairs": (blended, range(6)),
    "puts time first": (lambda samples: {key: rows.T for key, rows in padded(samples).items()}, range(6)),
}


@pytest.mark.parametrize("name", COLLATES)
def test_collate_is_called_once_and_fewer_rows_are_not_always_dropped_samples(name):
    (collate, kept), sizes = COLLATES[name], []
    data = [
        {"ids": 10 * n + torch.arange(1, 1 + size), "mask": torch.ones(size)}
        for n, size in enumerate([2, 3, 1, 3, 2, 3])
    ]
    options = ReadOptions(collate=lambda samples: sizes.append(len(samples)) or collate(samples))
    assert Reader(data, options)[evaluation_spec(range(6))].spec.indices == list(kept)
    assert sizes == [6]
