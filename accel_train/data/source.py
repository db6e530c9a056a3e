"""DataSource: the batches of a run, from any step."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import Any

from accel_train.config.changes import may_change
from accel_train.config.describing import JsonObject
from accel_train.config.settings import TrainConfig
from accel_train.data import sources
from accel_train.data.collating import MicroBatch, has_own_collate
from accel_train.data.datasets import Collate, identity, is_stream
from accel_train.data.loader import DevicePrefetcher
from accel_train.data.order import Layout, Plan
from accel_train.data.reader import ReadOptions
from accel_train.data.streams.source import StreamSource
from accel_train.errors import InputError
from accel_train.runtime.distributed import Distributed

MAX_UNREAD_STEPS = 10_000
"""The Trainer reads the steps' results back at least this often, and may then go back over skipped steps."""


class DataSource:
    """Gives each process its micro-batches of every step. Every process must call the methods.

    The config's `micro_batch_size` must be a number. Call `load_state_dict` before `batches`, also in a new run.
    """

    def __init__(
        self, dataset: Any, config: TrainConfig, distributed: Distributed, collate: Collate | None = None
    ) -> None:
        assert isinstance(config.micro_batch_size, int)
        layout = Layout(config.seed, config.batch_size, config.micro_batch_size)
        self.dataset = dataset
        self.plan = Plan(layout, distributed.rank, distributed.world_size, lockstep=distributed.is_sharded)
        self.options = ReadOptions(collate=collate, seed=config.seed, max_unreadable=config.max_unreadable_samples)
        self.may_drop_samples = has_own_collate(dataset, collate)
        self.notes: list[str] = []  # for the user, after the run's first line
        self._config, self._distributed = config, distributed
        self._prefetcher: DevicePrefetcher | None = None
        self._source: sources.DataSource

    def identity(self) -> JsonObject:
        """What can be told of the dataset from outside, for a resume to compare with."""
        return {"length": None} if is_stream(self.dataset) else identity(self.dataset)

    def batches(self, start_step: int, stop_step: int) -> Generator[Iterator[MicroBatch], None, None]:
        """For each step after `start_step` finished ones: this process's micro-batches, on its device.

        A step's first micro-batch is loaded at once, and the rest when asked for. Closing this ends the workers.
        """
        with self._source.open(start_step, stop_step) as self._prefetcher:
            yield from self._prefetcher.batches(len(self.plan.turns))

    def take_wait_s(self) -> float:
        """The seconds spent waiting for samples since this was last asked."""
        return self._prefetcher.take_wait_s() if self._prefetcher else 0.0

    def figures(self, step: int) -> dict[str, float]:
        """What the log says of the data after a step, such as the epoch."""
        return self._source.figures(step)

    def state_dict(self, step: int) -> JsonObject:
        """What a checkpoint of this step must hold."""
        return self._source.state_dict(step)

    def load_state_dict(self, state: JsonObject, step: int) -> None:
        """Stand after `step` finished steps. A new run has no state."""
        config = self._config
        loading = sources.Loading(self.plan, self._distributed, self.options, config.workers, config.channels_last)
        if not is_stream(self.dataset):
            self._source = sources.IndexedSource(self.dataset, loading, state)
            self.notes = self._source.notes
            return
        if config.max_unreadable_samples:
            raise InputError(
                "max_unreadable_samples needs samples by index. Leave unreadable ones out in the stream itself."
            )
        remembered_steps = min(config.log_every, MAX_UNREAD_STEPS) + config.max_nonfinite_steps
        self._source = source = StreamSource(
            self.dataset, loading, state if "traits" in state else {}, step, config.stream_splits, remembered_steps
        )
        self.notes = source.notes
        if source.has_lost_its_place:
            change = "the stream splits itself among processes, and their number has changed"
            if not may_change(config, "train_data"):
                raise InputError(f"{change}. Use as many as before, or set allow_changes to go on with its next epoch.")
            self.notes.append(f"warning: {change}, so the rest of its epoch is passed over")
