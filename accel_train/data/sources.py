"""Where a run's batches come from. The loop sees only a Source, whatever the dataset."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from accel_train.config.describing import JsonObject
from accel_train.data.collating import check_collates
from accel_train.data.datasets import IndexedDataset, OrderedDataset, members, order_of, walk
from accel_train.data.hooks import has_hooks
from accel_train.data.loader import DevicePrefetcher, Loader
from accel_train.data.order import MicroBatchSpec, Plan, Unreadable
from accel_train.data.reader import ReadOptions
from accel_train.errors import InputError, abridged
from accel_train.runtime.console import warn
from accel_train.runtime.distributed import Distributed


@dataclass(frozen=True)
class Loading:
    """How a run wants its data read."""

    plan: Plan
    distributed: Distributed
    options: ReadOptions
    workers: int
    channels_last: bool


class DataSource:
    """Every process must call the methods."""

    notes: list[str]
    """For the user, after the run's first line."""

    def open(self, start_step: int, stop_step: int) -> DevicePrefetcher:
        """This process's micro-batches for the steps that follow `start_step` finished ones."""
        raise NotImplementedError

    def figures(self, step: int) -> dict[str, float]:
        """What the log says of the data after a step, such as the epoch."""
        raise NotImplementedError

    def state_dict(self, step: int) -> JsonObject:
        """What a checkpoint of this step must hold. The constructor takes it back."""
        raise NotImplementedError


class IndexedSource(DataSource):
    """Its batches follow from the seed and the step. All that it remembers is which samples were unreadable."""

    def __init__(self, dataset: IndexedDataset, loading: Loading, saved: JsonObject) -> None:
        check_collates(dataset, loading.options.collate, is_training=True)
        self._dataset, self._loading = dataset, loading
        self._order = order_of(dataset, loading.plan.layout)
        self._unreadable: set[int] = set(saved.get("unreadable", ()))
        self._wants_epochs = has_hooks(dataset, "set_epoch")
        self.notes = [f"warning: {text}" for text in _doubts(dataset)]

    def open(self, start_step: int, stop_step: int) -> DevicePrefetcher:
        loading = self._loading
        specs = loading.plan.specs(self._order, start_step, stop_step, self._wants_epochs)
        device = loading.distributed.device
        return Loader(self._dataset, specs, device, loading.workers, loading.channels_last, loading.options, self._note)

    def figures(self, step: int) -> dict[str, float]:
        position = step * self._loading.plan.batch_size
        figures = {"epoch": position / len(self._dataset)}
        figures |= {f"epoch/{name}": epochs for name, epochs in self._order.progress(position).items()}
        if self._loading.options.max_unreadable:
            figures["unreadable_samples"] = len(self._all_unreadable())
        return figures

    def state_dict(self, step: int) -> JsonObject:
        unreadable = self._all_unreadable()
        return {"unreadable": sorted(unreadable)} if unreadable else {}

    def _note(self, spec: MicroBatchSpec) -> None:
        for sample in spec.unreadable:
            self._note_one(sample)

    def _note_one(self, unreadable: Unreadable) -> None:
        if unreadable.sample in self._unreadable:
            return
        limit = self._loading.options.max_unreadable
        if len(self._unreadable) >= limit:
            raise InputError(f"{unreadable.message}. {self._too_many()}")
        self._unreadable.add(unreadable.sample)
        warn(f"{unreadable.message}. Another sample stands in for it ({len(self._unreadable)} of at most {limit}).")

    def _all_unreadable(self) -> set[int]:
        """Each process has counted only its own since this was last asked."""
        if self._loading.options.max_unreadable:
            self._unreadable = set().union(*self._loading.distributed.gather(self._unreadable))
            if len(self._unreadable) > self._loading.options.max_unreadable:
                raise InputError(f"samples {abridged(sorted(self._unreadable))} are unreadable. {self._too_many()}")
        return self._unreadable

    def _too_many(self) -> str:
        limit = self._loading.options.max_unreadable
        return f"That makes more than max_unreadable_samples ({limit}). Mend the files, or raise it."


def _doubts(dataset: IndexedDataset) -> Iterator[str]:
    for outer in walk(dataset):
        for inner in members(outer) if not isinstance(outer, OrderedDataset) else ():
            if isinstance(inner, OrderedDataset) and members(inner):
                around, kind = type(outer).__name__, type(inner).__name__
                yield f"a {around} shuffles plainly, so the {kind} inside it has no effect. Put {kind} outside."
