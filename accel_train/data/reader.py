"""Reading one micro-batch from a dataset, with every generator seeded. This runs in the workers, if there are any."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch.utils.data import Dataset, TensorDataset, default_collate

from accel_train.data.datasets import IndexedDataset, collate_function, name_samples
from accel_train.data.order import Draw
from accel_train.data.seeds import derive_seed, seed_numpy, seed_python, seed_torch
from accel_train.errors import InputError

T = TypeVar("T")


class MicroBatch(NamedTuple):
    data: Any
    draw: Draw


Seeder = Callable[[int], None]
_NEXT_VALUE: dict[Seeder, Callable[[], float]] = {seed_python: random.random, seed_numpy: np.random.random}
_WATCH_SEED = derive_seed("watch")


@functools.lru_cache(maxsize=4)
def _first_value(seeder: Seeder, seed: int) -> float:
    seeder(seed)
    return _NEXT_VALUE[seeder]()


def _used_by(function: Callable[[], T], seeders: Iterable[Seeder], seed: int) -> tuple[T, set[Seeder]]:
    """Seed these generators and call the function. Returns its result, and those that it drew from."""
    expected = {seeder: _first_value(seeder, seed) for seeder in seeders}
    for seeder in expected:
        seeder(seed)
    result = function()
    return result, {seeder for seeder, value in expected.items() if _NEXT_VALUE[seeder]() != value}


class Reader(Dataset):
    """Turns a Draw into a batch, as if all three generators were seeded before each sample.

    Seeding Python's and NumPy's costs more than loading a small sample. So one that the first batch left untouched
    is only watched from then on. Should it move after all, that batch is read again with it seeded.
    """

    def __init__(self, dataset: IndexedDataset) -> None:
        self.dataset = dataset
        self.collate = collate_function(dataset)
        self.idle: set[Seeder] | None = None

    def __getitem__(self, draw: Draw) -> MicroBatch | InputError:
        try:
            return MicroBatch(self._read(draw), draw)
        except InputError as error:  # raised in a worker, it would reach the user wrapped in a traceback
            return error

    def _read(self, draw: Draw) -> Any:
        if type(self.dataset) is TensorDataset and self.collate is default_collate:
            rows = torch.tensor(draw.indices)
            return [tensor[rows] for tensor in self.dataset.tensors]
        if self.idle is None:
            return self._probe(draw)
        batch, used = _used_by(lambda: self._read_seeded(draw), self.idle, _WATCH_SEED)
        self.idle -= used
        return self._read(draw) if used else batch

    def _read_seeded(self, draw: Draw) -> Any:
        seeders, samples = [seed_torch, *(_NEXT_VALUE.keys() - (self.idle or ()))], []
        for index, seed in zip(draw.indices, draw.sample_seeds, strict=True):
            for seeder in seeders:
                seeder(seed)
            samples.append(self._sample(index))
        for seeder in seeders:
            seeder(draw.collate_seed)
        return self._collate(samples, draw)

    def _probe(self, draw: Draw) -> Any:
        idle = self.idle = set(_NEXT_VALUE)

        def watched(seed: int, function: Callable[..., Any], *arguments: Any) -> Any:
            seed_torch(seed)
            result, used = _used_by(lambda: function(*arguments), _NEXT_VALUE, seed)
            idle.difference_update(used)
            return result

        samples = [watched(seed, self._sample, i) for i, seed in zip(draw.indices, draw.sample_seeds, strict=True)]
        return watched(draw.collate_seed, self._collate, samples, draw)

    def _sample(self, index: int) -> Any:
        try:
            return self.dataset[index]
        except Exception as error:
            raise self._failure("load sample", [index], error) from error

    def _collate(self, samples: list[Any], draw: Draw) -> Any:
        try:
            return self.collate(samples)
        except Exception as error:
            raise self._failure("collate samples", draw.indices, error) from error

    def _failure(self, action: str, indices: Iterable[int], error: Exception) -> Exception:
        start = f"could not {action} {name_samples(self.dataset, indices)}"
        if isinstance(error, InputError):
            return InputError(f"{start}: {error}")
        return RuntimeError(f"{start}: {type(error).__name__}: {error}")
