"""DataSource: the batches of a run, from any step."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import Any

from accel_train.config.changes import may_change
from accel_train.config.describing import JsonObject
from accel_train.config.settings import TrainConfig
from accel_train.data.collating import MicroBatch, check_collates, has_own_collate
from accel_train.data.datasets import (
    Collate,
    OrderedDataset,
    identity,
    is_stream,
    members,
    order_of,
    versions,
    walk,
    with_lanes,
)
from accel_train.data.hooks import has_hooks
from accel_train.data.loader import DevicePrefetcher, Loader
from accel_train.data.order import Layout, MicroBatchSpec, Order, Plan
from accel_train.data.reader import ReadOptions
from accel_train.data.streams import StreamBatcher
from accel_train.errors import InputError, abridged
from accel_train.runtime.console import warn
from accel_train.runtime.distributed import Distributed

MAX_UNREAD_STEPS = 10_000
"""The Trainer reads the steps' results back at least this often, and may then go back over skipped steps."""


class DataSource:
    """Gives each process its micro-batches of every step. Every process must call the methods.

    An indexed dataset's batches follow from the seed, the step and the sizes of the earlier batches. A stream's state
    also says where its readers stand.

    The config's `micro_batch_size` must be a number. Call `load_state_dict` before `batches`, also in a new run.
    """

    def __init__(
        self, dataset: Any, config: TrainConfig, distributed: Distributed, collate: Collate | None = None
    ) -> None:
        self.dataset = dataset
        self.plan: Plan  # from `load_state_dict` on
        self.options = ReadOptions(collate=collate, seed=config.seed, max_unreadable=config.max_unreadable_samples)
        self.has_own_collate = has_own_collate(dataset, collate)
        self.notes: list[str] = []  # for the user, after the run's first line
        self._config, self._distributed = config, distributed
        self._prefetcher: DevicePrefetcher | None = None
        self._unreadable: set[int] = set()
        self._versions = versions(dataset)
        self._stream: StreamBatcher | None = None
        self._order: Order | None = None

    def identity(self) -> JsonObject:
        """What can be told of the dataset from outside, for a resume to compare with."""
        return {"length": None} if is_stream(self.dataset) else identity(self.dataset)

    def batches(self, start_step: int, stop_step: int) -> Generator[Iterator[MicroBatch], None, None]:
        """For each step after `start_step` finished ones: this process's micro-batches, on its device.

        A step's first micro-batch is loaded at once, and the rest when asked for. Closing this ends the workers.
        """
        with self._open(start_step, stop_step) as self._prefetcher:
            yield from self._prefetcher.batches(len(self.plan.assignments))

    def take_wait_s(self) -> float:
        """The seconds spent waiting for samples since this was last asked."""
        return self._prefetcher.take_wait_s() if self._prefetcher else 0.0

    def figures(self, step: int) -> dict[str, float]:
        """What the log says of the data after a step, such as the epoch."""
        if self._stream is not None:
            return {"epoch": self._stream.epoch_at(step)}
        assert self._order is not None
        position = self.plan.layout.position(step)
        figures = {"epoch": position / len(self.dataset)}
        figures |= {f"epoch/{name}": epochs for name, epochs in self._order.progress(position).items()}
        if self.options.max_unreadable:
            figures["unreadable_samples"] = len(self._gather_unreadable())
        return figures

    def state_dict(self, step: int) -> JsonObject:
        """What a checkpoint of this step must hold."""
        layout = self.plan.layout
        state: JsonObject = {"stretches": list(map(list, layout.stretches(step))), "lane_size": layout.lane_size}
        if self._stream is not None:
            return state | self._stream.state_dict(step)
        return state | {"unreadable": sorted(self._gather_unreadable()), "versions": self._versions}

    def load_state_dict(self, state: JsonObject, step: int) -> None:
        """Stand after `step` finished steps. A new run has no state."""
        config, distributed = self._config, self._distributed
        assert isinstance(config.micro_batch_size, int)
        layout = Layout(config.seed, config.batch_size, config.micro_batch_size, lane_size=state.get("lane_size", 0))
        layout = with_lanes(self.dataset, layout.after(state.get("stretches", ())))
        self.plan = Plan(layout, distributed.rank, distributed.world_size, lockstep=distributed.is_sharded)
        if not is_stream(self.dataset):
            _refuse_lost_orders(self.dataset)
            distributed.on_main(lambda: self._refuse_edited_files(state.get("versions", {})))
            self._order = order_of(self.dataset, layout)
            check_collates(self.dataset, self.options.collate, is_training=True)
            self._unreadable = set(state.get("unreadable", ()))
            return
        if config.max_unreadable_samples:
            raise InputError(
                "max_unreadable_samples needs samples by index. Leave unreadable ones out in the stream itself."
            )
        self._stream = StreamBatcher(
            self.dataset,
            self.plan,
            config,
            self._distributed,
            self.options.collate,
            saved=state if "traits" in state else {},
            step=step,
            remembered_steps=min(config.log_every, MAX_UNREAD_STEPS) + config.max_nonfinite_steps,
        )
        self.notes = self._stream.notes

    def _refuse_edited_files(self, before: dict[str, str]) -> None:
        edited = [key.partition(":")[2] for key, now in self._versions.items() if before.get(key, now) != now]
        if edited and not may_change(self._config, "train_data"):
            raise InputError(
                f"the file {abridged(edited)} has other contents than when the run was saved. "
                "Restore it, or set allow_changes to continue with it as it is."
            )

    def _open(self, start_step: int, stop_step: int) -> DevicePrefetcher:
        config, device = self._config, self._distributed.device
        if self._stream is not None:
            batches = self._stream.micro_batches(start_step, stop_step)
            return DevicePrefetcher(batches, self._stream.close, device, config.channels_last)
        assert self._order is not None
        specs = self.plan.specs(self._order, start_step, stop_step, with_epochs=has_hooks(self.dataset, "set_epoch"))
        return Loader(
            self.dataset,
            specs,
            device,
            config.workers,
            config.channels_last,
            self.options,
            self._count_unreadable,
            peers=self._distributed,
            ahead=len(self.plan.assignments),
        )

    def _count_unreadable(self, spec: MicroBatchSpec) -> None:
        limit = self.options.max_unreadable
        for sample, message in spec.unreadable:
            if sample in self._unreadable:
                continue
            if len(self._unreadable) >= limit:
                raise self._too_many(message)
            self._unreadable.add(sample)
            warn(f"{message}. Another sample stands in for it ({len(self._unreadable)} of at most {limit}).")

    def _gather_unreadable(self) -> set[int]:
        """Each process has counted only its own since this was last asked."""
        if self.options.max_unreadable:
            self._unreadable = set().union(*self._distributed.gather(self._unreadable))
            if len(self._unreadable) > self.options.max_unreadable:
                raise self._too_many(f"samples {abridged(sorted(self._unreadable))} are unreadable")
        return self._unreadable

    def _too_many(self, cause: str) -> InputError:
        limit = self.options.max_unreadable
        return InputError(
            f"{cause}. That makes more than max_unreadable_samples ({limit}). Mend the files, or raise it."
        )


def _refuse_lost_orders(dataset: object) -> None:
    for outer in walk(dataset):
        for inner in members(outer) if not isinstance(outer, OrderedDataset) else ():
            if isinstance(inner, OrderedDataset) and members(inner):
                around, kind = type(outer).__name__, type(inner).__name__
                raise InputError(
                    f"a {around} shuffles plainly, so the {kind} inside it would have no effect. Put {kind} outside, "
                    "or combine the datasets with Mix."
                )
