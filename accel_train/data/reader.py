"""Reading one micro-batch from a dataset, with every generator seeded. This runs in the workers, if there are any."""

from __future__ import annotations

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

from accel_train.data.collating import Collator, MicroBatch, failure
from accel_train.data.datasets import BadFile, Collate, IndexedDataset, read_batch, reads_batches, replacement, stage
from accel_train.data.hooks import Hooks
from accel_train.data.order import MicroBatchSpec, Unreadable
from accel_train.data.seeds import Generator, derive_seed, find_generators, seed_all
from accel_train.errors import InputError, RunError

_MAX_REPLACEMENTS = 1000


@dataclass(frozen=True)
class ReadOptions:
    collate: Collate | None = None  # in place of the dataset's
    seed: int = 0  # for the dataset's hooks
    max_unreadable: int = 0  # in training


class _SampleFailed(Exception):
    """Raised from the dataset's own error."""

    def __init__(self, position: int) -> None:
        self.position = position  # in the micro-batch


class Reader(Dataset):
    """Maps a MicroBatchSpec to its MicroBatch. Every generator is seeded before each sample, and before `collate`."""

    def __init__(self, dataset: IndexedDataset, options: ReadOptions) -> None:
        self.dataset, self.options = dataset, options
        self._collator = Collator(dataset, options.collate)
        self._hooks = Hooks(dataset, options.seed)
        self._uses_getitems = reads_batches(dataset)
        self._generators: dict[str, Generator] = {}  # the dataset's own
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
        batch = self._read_with_replacements(spec)
        for attempt in range(_MAX_REPLACEMENTS):
            if batch.spec.indices:
                return batch
            indices = [self._replacement(spec, position, attempt) for position in range(len(spec.indices))]
            batch = self._read_with_replacements(spec._replace(indices=indices, is_padding=True))
        raise InputError("collate drops every sample that it is given. Check that the files can be read.")

    def _read_with_replacements(self, spec: MicroBatchSpec) -> MicroBatch:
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
            if len(distinct) > allowed or attempts[position] == _MAX_REPLACEMENTS:
                if spec.step is not None:
                    error.add_note(f"Training passes over up to max_unreadable_samples ({allowed}) such samples.")
                raise error from cause
            indices = list(spec.indices)
            indices[position] = self._replacement(spec, position, attempts[position])
            attempts[position] += 1
            spec = spec._replace(indices=indices, unreadable=[*spec.unreadable, Unreadable(index, str(error))])

    def _replacement(self, spec: MicroBatchSpec, position: int, attempt: int) -> int:
        seed = derive_seed(spec.sample_seeds[position], "stand-in", attempt)
        return replacement(self.dataset, spec.indices[position], seed)

    def _read(self, spec: MicroBatchSpec) -> MicroBatch:
        if not self._has_read:
            self._find_generators()
        samples = self._read_at_once(spec) if self._uses_getitems else None
        if samples is None:
            self._uses_getitems = False
            samples = self._read_each(spec)
        self._seed(spec.collate_seed)
        batch = self._collator.collate(samples, spec)
        if not self._has_read:
            self._has_read = True
            if self._find_generators():  # one that is made on first use, as for a worker, has not been seeded yet
                return self._read(spec)
        return batch

    def _read_each(self, spec: MicroBatchSpec) -> list[Any]:
        samples = []
        for position, (index, seed) in enumerate(zip(spec.indices, spec.sample_seeds, strict=True)):
            if spec.epochs:
                self._set_epoch(spec, position)
            self._seed(seed)
            try:
                samples.append(self.dataset[index])
            except (BadFile, RunError, MemoryError):
                raise
            except Exception as error:
                raise _SampleFailed(position) from error
        return samples

    def _read_at_once(self, spec: MicroBatchSpec) -> Any:
        """What `__getitems__` gives, called once for each epoch, or None if the samples must be read one by one.

        They must if it draws random numbers, as a sample's noise may not depend on its neighbours. Only a batch that
        comes collated already, for a `collate` that expects this, is seeded as one.
        """
        every, samples = range(len(spec.indices)), []
        for _, group in itertools.groupby(every, lambda position: spec.epochs[position] if spec.epochs else 0):
            positions = list(group)
            some, has_drawn = self._call_getitems(spec, positions)
            if not (isinstance(some, list) and len(some) == len(positions)):
                if self._collator.function_for(spec) is default_collate:
                    return None
                return some if len(positions) == len(every) else self._call_getitems(spec, every)[0]
            if has_drawn:
                return None
            samples += some
        return samples

    def _call_getitems(self, spec: MicroBatchSpec, positions: Sequence[int]) -> tuple[Any, bool]:
        """Its result, and whether it drew random numbers."""
        for position in positions if spec.epochs else ():
            self._set_epoch(spec, position)
        self._seed(spec.sample_seeds[0])
        first_numbers = self._draw()
        self._seed(spec.sample_seeds[0])
        try:
            samples = read_batch(self.dataset, [spec.indices[position] for position in positions])
        except (BadFile, RunError):
            raise
        except Exception as error:
            self._read_each(spec)  # which names the sample, if one is to blame
            raise failure("load samples", self.dataset, spec.indices, error) from error
        return samples, self._draw() != first_numbers

    def _set_epoch(self, spec: MicroBatchSpec, position: int) -> None:
        if self._hooks.set_epoch(spec.indices[position], spec.epochs[position]):
            self._find_generators()  # it may have made new ones

    def _find_generators(self) -> bool:
        """Returns whether there are new ones."""
        known, self._generators = self._generators, find_generators(self.dataset, self._collator.functions)
        return not self._generators.keys() <= known.keys()

    def _seed(self, seed: int) -> None:
        seed_all(seed)
        for generator in self._generators.values():
            generator.seed(seed)

    def _draw(self) -> list[float]:
        """The next number of every generator."""
        own = [generator.draw() for generator in self._generators.values()]
        return [random.random(), np.random.random(), torch.rand((), dtype=torch.float64, device="cpu").item(), *own]
