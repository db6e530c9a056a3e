"""Reading one micro-batch from a dataset, with every generator seeded. This runs in the workers, if there are any."""

from __future__ import annotations

import contextlib
import enum
import functools
import gc
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import Dataset, TensorDataset, default_collate

from accel_train.data.collating import Collator, MicroBatch, failure
from accel_train.data.datasets import BadFile, Collate, IndexedDataset, read_batch, reads_batches, stage, stand_in
from accel_train.data.generators import NUMPY, PYTHON, TORCH, Generator, held_by, trying_without, watching
from accel_train.data.hooks import Hooks, has_hooks
from accel_train.data.order import MicroBatchSpec, Unreadable
from accel_train.data.seeds import derive_seed
from accel_train.errors import InputError, RunError

_MAX_STAND_INS = 1000
_OBJECTS_PER_SAMPLE = 16
_GLOBAL = (TORCH, PYTHON, NUMPY)
_WORTH_WATCHING_TORCH = 64  # samples; seeding it for fewer costs less


class Way(enum.IntEnum):
    """A run reads its data to the end in the way that it began with."""

    FIRST = 1
    """Only `__getitem__` is called, and only the global generators are seeded."""
    SECOND = 2
    """The dataset's own generators are seeded too, and `__getitems__`, `set_epoch` and `set_step` are honoured."""


@dataclass(frozen=True)
class ReadOptions:
    way: Way = Way.SECOND
    collate: Collate | None = None  # in place of the dataset's
    seed: int = 0  # for the dataset's hooks
    max_unreadable: int = 0  # in training


def is_read_anew(dataset: IndexedDataset) -> bool:
    """Whether the ways of reading differ for this dataset."""
    is_hooked = has_hooks(dataset, "set_epoch") or has_hooks(dataset, "set_step")
    return is_hooked or reads_batches(dataset) or bool(held_by(dataset))


class _SampleFailed(Exception):
    """Raised from the dataset's own error."""

    def __init__(self, position: int) -> None:
        self.position = position  # in the draw


class Reader(Dataset):
    """Turns a Draw into a batch, as if every generator were seeded before each sample.

    Seeding the global ones costs more than loading a small sample. So one that the first batch left untouched is
    only watched from then on. Should it move after all, that batch is read again with it seeded.
    """

    def __init__(self, dataset: IndexedDataset, options: ReadOptions) -> None:
        self.dataset, self.options = dataset, options
        self._collator = Collator(dataset, options.collate)
        self._is_first_way = options.way is Way.FIRST
        self._hooks = Hooks(None if self._is_first_way else dataset, options.seed)
        self._reads_batches = not self._is_first_way and reads_batches(dataset)
        self._own: dict[str, Generator] = {}
        self._idle: set[Generator] = set()
        self._has_read = False

    def __getitem__(self, spec: MicroBatchSpec) -> MicroBatch | InputError | RunError:
        try:
            self._hooks.set_step(spec.step)
            stage(self.dataset, spec.indices, spec.ahead)
            return self._read_or_pad(spec)
        except (InputError, RunError) as error:  # raised in a worker, it would reach the user wrapped in a traceback
            return error

    def _read_or_pad(self, spec: MicroBatchSpec) -> MicroBatch:
        """If `collate` drops every sample, others are read as padding: the other processes expect a pass."""
        batch = self._read_with_stand_ins(spec)
        for attempt in range(_MAX_STAND_INS):
            if batch.spec.indices:
                return batch
            indices = [self._stand_in(spec, position, attempt) for position in range(len(spec.indices))]
            batch = self._read_with_stand_ins(spec._replace(indices=indices, is_padding=True))
        raise InputError("collate drops every sample that it is given. Check that the files can be read.")

    def _read_with_stand_ins(self, spec: MicroBatchSpec) -> MicroBatch:
        """In training, replace samples that cannot be read by others that depend on their position alone."""
        allowed = 0 if spec.step is None else self.options.max_unreadable
        attempts = [0] * len(spec.indices)
        while True:
            try:
                return self._read(spec)
            except _SampleFailed as failed:
                position, cause = failed.position, failed.__cause__
            assert isinstance(cause, Exception)
            index = spec.indices[position]
            error = failure("load sample", self.dataset, [index], cause)
            distinct = {index, *(earlier.sample for earlier in spec.unreadable)}
            if len(distinct) > allowed or attempts[position] == _MAX_STAND_INS:
                if spec.step is not None:
                    error.add_note(f"Training passes over up to max_unreadable_samples ({allowed}) such samples.")
                raise error from cause
            indices = list(spec.indices)
            indices[position] = self._stand_in(spec, position, attempts[position])
            attempts[position] += 1
            spec = spec._replace(indices=indices, unreadable=[*spec.unreadable, Unreadable(index, str(error))])

    def _stand_in(self, spec: MicroBatchSpec, position: int, attempt: int) -> int:
        return stand_in(
            self.dataset, spec.indices[position], derive_seed(spec.sample_seeds[position], "stand-in", attempt)
        )

    def _read(self, spec: MicroBatchSpec) -> MicroBatch:
        if type(self.dataset) is TensorDataset and self._collator.functions == [default_collate]:
            rows = torch.tensor(spec.indices)
            return MicroBatch([tensor[rows] for tensor in self.dataset.tensors], spec)
        if not self._has_read:
            return self._read_first(spec)
        if self._reads_batches and (samples := self._read_at_once(spec)) is not None:
            _seed(self._generators(), spec.collate_seed)
            return self._collator.collate(samples, spec)
        try:
            with _room_for(len(spec.indices)):
                batch, used = trying_without(lambda: self._read_each(spec), self._idle)
        except _SampleFailed:
            if not self._idle or not self.options.max_unreadable:
                raise
            self._idle = set()  # it may have failed on numbers that were not its own
            return self._read(spec)
        self._idle -= used
        return self._read(spec) if used else batch

    def _generators(self) -> list[Generator]:
        return [*_GLOBAL, *self._own.values()]

    def _find_own_generators(self) -> bool:
        """Returns whether there are new ones."""
        known = self._own.keys()
        if not self._is_first_way:
            self._own = held_by(self.dataset, self._collator.functions)
        return not self._own.keys() <= known

    def _read_first(self, spec: MicroBatchSpec) -> MicroBatch:
        """Find out which generators the dataset has, and which it uses."""
        self._find_own_generators()
        self._has_read = True
        batch = self._read(spec) if self._reads_batches else self._read_watching_each(spec)
        if self._find_own_generators():  # it has made one on first use, as for a worker
            return self._read(spec)
        return batch

    def _read_watching_each(self, spec: MicroBatchSpec) -> MicroBatch:
        samples: list[Any] = []
        used: set[Generator] = set()
        for position, seed in enumerate(spec.sample_seeds):
            self._enter_epoch(spec, position)
            _seed(self._own.values(), seed)
            sample, moved = watching(functools.partial(self._sample, spec, position), _GLOBAL, seed)
            samples.append(sample)
            used |= moved
        _seed(self._own.values(), spec.collate_seed)
        batch, moved = watching(lambda: self._collator.collate(samples, spec), _GLOBAL, spec.collate_seed)
        self._idle = set(_GLOBAL) - used - moved
        if len(samples) < _WORTH_WATCHING_TORCH:
            self._idle.discard(TORCH)
        return batch

    def _enter_epoch(self, spec: MicroBatchSpec, position: int) -> bool:
        """Returns whether that has brought new generators, as a `set_epoch` may."""
        is_new = bool(spec.epochs) and self._hooks.set_epoch(spec.indices[position], spec.epochs[position])
        if is_new:
            self._find_own_generators()
        return is_new

    def _read_each(self, spec: MicroBatchSpec) -> MicroBatch:
        in_use = [generator for generator in self._generators() if generator not in self._idle]
        samples = []
        for position, seed in enumerate(spec.sample_seeds):
            if spec.epochs and self._enter_epoch(spec, position):
                in_use = [generator for generator in self._generators() if generator not in self._idle]
            for generator in in_use:
                generator.seed(seed)
            samples.append(self._sample(spec, position))
        _seed(in_use, spec.collate_seed)
        return self._collator.collate(samples, spec)

    def _read_at_once(self, spec: MicroBatchSpec) -> Any:
        """What `__getitems__` gives, or None if the samples have to be read one by one.

        They do if it draws random numbers, as each sample's must not depend on its neighbours. Only a batch that comes
        collated already, for a `collate` that expects this, is seeded as one.
        """
        try:
            samples, used = trying_without(lambda: self._call_getitems(spec), self._generators())
        except (BadFile, RunError):
            raise
        except Exception as error:
            self._read_each(spec)  # which names the sample, if one is to blame
            raise failure("load samples", self.dataset, spec.indices, error) from error
        is_list = isinstance(samples, list) and len(samples) == len(spec.indices)
        if (is_list and used) or (not is_list and self._collator.function_for(spec) is default_collate):
            self._reads_batches = False
            return None
        if used:
            _seed(used, spec.sample_seeds[0])
            return self._call_getitems(spec)
        return samples

    def _call_getitems(self, spec: MicroBatchSpec) -> Any:
        """Once for each epoch that the draw touches, unless that gives batches which cannot be joined."""
        positions = range(len(spec.indices))
        runs = [list(run) for _, run in itertools.groupby(positions, lambda p: spec.epochs[p] if spec.epochs else 0)]
        samples = []
        for run in runs:
            for position in run if spec.epochs else ():
                self._enter_epoch(spec, position)
            some = read_batch(self.dataset, [spec.indices[position] for position in run])
            if len(runs) == 1:
                return some
            if not isinstance(some, list):
                return read_batch(self.dataset, list(spec.indices))
            samples += some
        return samples

    def _sample(self, spec: MicroBatchSpec, position: int) -> Any:
        try:
            return self.dataset[spec.indices[position]]
        except (BadFile, RunError, MemoryError):
            raise
        except Exception as error:
            raise _SampleFailed(position) from error


@contextlib.contextmanager
def _room_for(samples: int) -> Iterator[None]:
    """Keep the samples from setting Python's garbage collector off. Real garbage beyond their number still does.

    It would take them for long-lived, and so walk all of the program's objects again every few large batches.
    """
    young, *older = gc.get_threshold()
    try:
        gc.set_threshold(young and young + _OBJECTS_PER_SAMPLE * samples, *older)  # at 0 it is off
        yield
    finally:
        gc.set_threshold(young, *older)


def _seed(generators: Iterable[Generator], seed: int) -> None:
    for generator in generators:
        generator.seed(seed)
