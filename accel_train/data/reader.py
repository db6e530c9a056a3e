"""Reading one micro-batch from a dataset, with every generator seeded. This runs in the workers, if there are any."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import Dataset, TensorDataset, default_collate

from accel_train.data.datasets import IndexedDataset, collate_function, name_samples, reads_batches
from accel_train.data.dropping import DropFinder
from accel_train.data.generators import NUMPY, PYTHON, TORCH, Generator, held_by, watching
from accel_train.data.order import Draw
from accel_train.errors import InputError

_MAX_STAND_INS = 1000


class Way(enum.IntEnum):
    """A run reads its data to the end in the way that it began with."""

    FIRST = 1
    """Only `__getitem__` is called, and only the global generators are seeded."""
    SECOND = 2
    """The dataset's own generators are seeded too, and `__getitems__` is honoured."""


@dataclass(frozen=True)
class ReadOptions:
    way: Way = Way.SECOND
    collate: Callable[[list[Any]], Any] | None = None  # in place of the dataset's


class MicroBatch(NamedTuple):
    """In `draw`, the indices are those of the samples that `data` really holds."""

    data: Any
    draw: Draw


def is_read_anew(dataset: IndexedDataset) -> bool:
    """Whether the ways of reading differ for this dataset."""
    return reads_batches(dataset) or bool(held_by(dataset))


class Reader(Dataset):
    """Turns a Draw into a batch, as if every generator were seeded before each sample.

    Seeding them all costs more than loading a small sample. So one that the first batch left untouched is only watched
    from then on. Should it move after all, that batch is read again with it seeded.
    """

    def __init__(self, dataset: IndexedDataset, options: ReadOptions) -> None:
        self.dataset, self.way = dataset, options.way
        self.collate = options.collate or collate_function(dataset)
        self._drop_finder = None if self.collate is default_collate else DropFinder(self.collate)
        self._reads_batches = self.way > Way.FIRST and reads_batches(dataset)
        self._own: dict[str, Generator] = {}
        self._idle: set[Generator] | None = None

    def __getitem__(self, draw: Draw) -> MicroBatch | InputError:
        try:
            return self._read_or_stand_in(draw)
        except InputError as error:  # raised in a worker, it would reach the user wrapped in a traceback
            return error

    def _read_or_stand_in(self, draw: Draw) -> MicroBatch:
        """If `collate` drops every sample, later ones stand in as padding: the other processes expect a pass."""
        batch = self._read(draw)
        for offset in range(1, _MAX_STAND_INS):
            if batch.draw.indices:
                return batch
            indices = [(index + offset) % len(self.dataset) for index in draw.indices]
            batch = self._read(draw._replace(indices=indices, is_padding=True))
        raise InputError(f"collate drops every sample from {draw.indices[0]} on. Check that the files can be read.")

    def _read(self, draw: Draw) -> MicroBatch:
        if type(self.dataset) is TensorDataset and self.collate is default_collate:
            rows = torch.tensor(draw.indices)
            return MicroBatch([tensor[rows] for tensor in self.dataset.tensors], draw)
        if self._idle is None:
            return self._read_first(draw)
        if self._reads_batches and (samples := self._read_at_once(draw)) is not None:
            return self._seeded(self._generators(), draw.collate_seed, self._collate, samples, draw)
        batch, used = watching(lambda: self._read_each(draw), self._idle)
        self._idle -= used
        return self._read(draw) if used else batch

    def _generators(self) -> list[Generator]:
        return [TORCH, PYTHON, NUMPY, *self._own.values()]

    def _find_own_generators(self) -> bool:
        """Returns whether there are new ones."""
        known = self._own.keys()
        if self.way > Way.FIRST:
            self._own = held_by(self.dataset, self.collate)
        return not self._own.keys() <= known

    def _read_first(self, draw: Draw) -> MicroBatch:
        """Find out which generators the dataset has, and which it uses."""
        self._find_own_generators()
        idle = self._idle = set(self._generators()) - {TORCH}  # which is cheap to seed

        def watched(seed: int, function: Callable[..., Any], *arguments: object) -> Any:
            TORCH.seed(seed)
            result, used = watching(lambda: function(*arguments), self._generators()[1:], seed)
            idle.difference_update(used)
            return result

        if self._reads_batches:
            batch = self._read(draw)
        else:
            samples = [watched(seed, self._sample, i) for i, seed in zip(draw.indices, draw.sample_seeds, strict=True)]
            batch = watched(draw.collate_seed, self._collate, samples, draw)
        own = self._own
        if self._find_own_generators():  # it has made one on first use, as for a worker
            self._idle = set(self._generators()) - {TORCH}
            return self._read(draw)
        self._own = own
        return batch

    def _read_each(self, draw: Draw) -> MicroBatch:
        seeders = [generator.seed for generator in self._generators() if generator not in (self._idle or ())]
        samples = []
        for index, seed in zip(draw.indices, draw.sample_seeds, strict=True):
            for seeder in seeders:
                seeder(seed)
            samples.append(self._sample(index))
        for seeder in seeders:
            seeder(draw.collate_seed)
        return self._collate(samples, draw)

    def _read_at_once(self, draw: Draw) -> Any:
        """What `__getitems__` gives, or None if the samples have to be read one by one.

        They do if it draws random numbers, as each sample's must not depend on its neighbours. Only a batch that comes
        collated already, for a `collate` that expects this, is seeded as one.
        """
        try:
            samples, used = watching(lambda: self.dataset.__getitems__(list(draw.indices)), self._generators())  # type: ignore[attr-defined]
        except Exception as error:
            self._read_each(draw)  # which names the sample, if one is to blame
            raise self._failure("load samples", draw.indices, error) from error
        is_list = isinstance(samples, list) and len(samples) == len(draw.indices)
        if is_list and not used:
            return samples
        if is_list or self.collate is default_collate:
            self._reads_batches = False
            return None
        if used:
            return self._seeded(used, draw.sample_seeds[0], self.dataset.__getitems__, list(draw.indices))  # type: ignore[attr-defined]
        return samples

    def _seeded(
        self, generators: Iterable[Generator], seed: int, function: Callable[..., Any], *arguments: object
    ) -> Any:
        for generator in generators:
            generator.seed(seed)
        return function(*arguments)

    def _sample(self, index: int) -> Any:
        try:
            return self.dataset[index]
        except Exception as error:
            raise self._failure("load sample", [index], error) from error

    def _collate(self, samples: Any, draw: Draw) -> MicroBatch:
        finder = self._drop_finder if isinstance(samples, list) and len(samples) == len(draw.indices) else None
        given = list(samples) if finder else samples  # it may take them out of the list
        try:
            data = self.collate(samples)
        except Exception as error:
            if finder and all(sample is None for sample in given):
                return MicroBatch(None, draw._replace(indices=[]))
            raise self._failure("collate samples", draw.indices, error) from error
        if finder:
            draw = draw._replace(indices=[draw.indices[position] for position in finder.kept(given, data)])
        return MicroBatch(data, draw)

    def _failure(self, action: str, indices: Iterable[int], error: Exception) -> Exception:
        start = f"could not {action} {name_samples(self.dataset, indices)}"
        if isinstance(error, InputError):
            return InputError(f"{start}: {error}")
        return RuntimeError(f"{start}: {type(error).__name__}: {error}")
