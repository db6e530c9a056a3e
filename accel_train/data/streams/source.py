"""A stream as a run's source: full batches, and each sample once an epoch over all processes and workers."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from accel_train.config.describing import JsonObject
from accel_train.data.collating import Collator, MicroBatch
from accel_train.data.hooks import call_seeded
from accel_train.data.loader import DevicePrefetcher
from accel_train.data.order import Assignment
from accel_train.data.seeds import seed_all
from accel_train.data.sources import DataSource, Loading
from accel_train.data.streams.readers import (
    EpochReader,
    EpochSpec,
    LocalReader,
    ReaderState,
    ResumePoint,
    WorkerReader,
    compacted,
)
from accel_train.data.streams.traits import find_traits, has_state, is_one_shot, refresh_rank
from accel_train.errors import InputError, RunError
from accel_train.runtime.console import warn


class _State(NamedTuple):
    """Where this process stands in the stream."""

    epoch: int
    positions: list[ReaderState]


class StreamSource(DataSource):
    """A stream that gives each process its own share is read by all, and one that runs dry is fed by the others until
    the epoch ends. Any other stream is read by the main process alone, which scatters its samples.

    `remembered_steps` says how far back a checkpoint may be asked for.
    """

    def __init__(
        self,
        stream: Iterable[Any],
        loading: Loading,
        saved: JsonObject,
        step: int,
        declared: str | None,
        remembered_steps: int,
    ) -> None:
        self._stream, self._loading, self._distributed, self._plan = stream, loading, loading.distributed, loading.plan
        self._collator = Collator(stream, loading.options.collate)
        self._remembered_steps = remembered_steps
        self.notes = []
        workers = 0 if is_one_shot(stream) else loading.workers
        if self._distributed.world_size > 1:
            refresh_rank(stream)
        self._traits = find_traits(stream, declared, saved, self._distributed.world_size, workers)
        self._is_shared = bool(self._traits.splits_by_process) and self._distributed.world_size > 1
        self._readers = max(1, workers) if self._traits.splits_by_worker else 1
        self.has_lost_its_place = False
        self._places = {step: self._saved_place(saved)}
        self._has_workers = workers > 0 or self._readers > 1
        self._epoch_number = self._places[step].epoch
        self._epoch = EpochReader()
        self._live_step: int | None = None  # the step whose samples come next from a reader in this process
        if self._is_shared and self._plan.micro_batches < self._distributed.world_size:
            raise InputError(
                "a stream that splits itself needs a micro-batch for each process. Lower micro_batch_size."
            )
        self.notes += self._describe()

    def _saved_place(self, saved: JsonObject) -> _State:
        """A run keeps its number of readers, as each has its own place."""
        if not saved:
            return _State(0, [ReaderState()] * self._readers)
        by_rank = [
            [ReaderState(taken, ResumePoint(*point)) for taken, point in rank] for rank in saved["positions"] if rank
        ]
        if len(by_rank) != (self._distributed.world_size if self._is_shared else 1):
            self.has_lost_its_place = True
            return _State(saved["epoch"] + 1, [ReaderState()] * self._readers)
        positions = by_rank[self._distributed.rank if self._is_shared else 0]
        self._readers = len(positions)
        if behind := sum(position.taken for rank in by_rank for position in rank if position.point.state is None):
            self.notes.append(f"the stream is read forward over {behind:,} samples, to where the run was in this epoch")
        return _State(saved["epoch"], positions)

    def _describe(self) -> list[str]:
        traits, workers = self._traits, self._loading.workers
        resumes = "from its state_dict()" if traits.uses_state else "by reading forward"
        if has_state(self._stream) and not traits.uses_state:
            resumes += ", as its state_dict() does not bring back the same samples"
        if self._is_shared or self._readers > 1:
            limits = "It splits itself, so another count of processes or workers sees other samples."
        else:
            limits = "Any process count sees the same samples."
        limits += " A resumed run ends with the same bits if the stream gives the same samples each time."
        notes = [f"train_data is a stream, which resumes {resumes}. {limits} The other promises hold."]
        if self._distributed.world_size > 1 and not self._is_shared:
            notes.append("the stream does not split itself among processes, so the main one reads it for all")
        if workers > self._readers:
            notes.append(
                f"{self._readers * self._has_workers} of the {workers} workers read the stream. In a new run, all do "
                "if it splits itself among them, and stream_splits says so."
            )
        if self._has_workers and hasattr(self._stream, "set_step"):
            notes.append(
                "warning: workers read a stream ahead of the steps, so its set_step is not called. Use workers: 0."
            )
        return notes

    def open(self, start_step: int, stop_step: int) -> DevicePrefetcher:
        batches = self._micro_batches(start_step, stop_step)
        return DevicePrefetcher(
            batches, lambda: self._epoch.close(), self._distributed.device, self._loading.channels_last
        )

    def figures(self, step: int) -> dict[str, float]:
        return {"epoch": self._places[step].epoch}

    def state_dict(self, step: int) -> JsonObject:
        place = self._places[step]
        mine = [[position.taken, list(position.point)] for position in place.positions] if self._reads else []
        positions = self._distributed.gather(mine)
        return {
            "traits": self._traits._asdict(),
            "processes": len(positions),
            "epoch": place.epoch,
            "positions": positions,
        }

    @property
    def _reads(self) -> bool:
        return self._is_shared or self._distributed.is_main

    def _micro_batches(self, start_step: int, stop_step: int) -> Iterator[MicroBatch]:
        for step in range(start_step, stop_step):
            if not self._has_workers and hasattr(self._stream, "set_step"):
                call_seeded(self._stream, "set_step", step, self._plan.seed)
            if step == start_step and step != self._live_step:  # an iterator cannot go back, but it can go on
                self._distributed.together(lambda: self._begin_epoch(self._places[start_step]))
            self._live_step = None
            by_turn = self._own_share() if self._is_shared else self._scattered()
            if step == 0:
                self._warn_of_equal_readers()
            self._places[step + 1] = _State(self._epoch_number, self._epoch.positions())
            self._live_step = None if self._has_workers else step + 1
            self._places.pop(step - self._remembered_steps, None)
            for turn, samples in zip(self._plan.turns, by_turn, strict=True):
                yield self._collated(step, turn, samples)

    def _warn_of_equal_readers(self) -> None:
        """A check of the stated split. Only first samples have the same noise, so those are compared."""
        firsts = list(itertools.chain(*self._distributed.gather(self._epoch.first_digests())))
        if len(set(firsts)) < len(firsts) and self._distributed.is_main:
            warn(
                "processes or workers that should each have a share of the stream began with the same sample, so "
                "they may be giving the same samples throughout. All begin an epoch with the same random numbers: "
                "seed the stream with its rank and its worker's id too. If it does not split itself, set "
                "stream_splits to none."
            )

    def _collated(self, step: int, turn: Assignment, samples: list[Any]) -> MicroBatch:
        """Samples are known by their position in the run."""
        first = self._plan.positions(step, turn.number).start
        spec = self._plan.spec(step, turn, list(range(first, first + len(samples))))
        seed_all(spec.collate_seed)
        batch = self._collator.collate(samples, spec)
        if not batch.spec.indices:
            raise InputError("collate dropped all of a micro-batch. Leave unreadable samples out in the stream itself.")
        return batch

    def _begin_epoch(self, place: _State) -> None:
        self._epoch.close()
        self._epoch_number = place.epoch
        spec = EpochSpec(self._plan.seed, place.epoch, (self._distributed.rank,), self._traits.uses_state)
        if self._reads and self._has_workers:
            self._epoch = WorkerReader(self._stream, spec, place.positions)
        elif self._reads:
            self._epoch = LocalReader(self._stream, spec, *place.positions)

    def _next_epoch(self, had_samples: bool) -> None:
        if not had_samples and self._epoch_number == 0:
            raise InputError("train_data is empty. Check its files or split.")
        if not had_samples:
            raise RunError(
                "the stream has ended, and does not begin again. "
                "Pass an object whose __iter__ starts afresh, or lower steps."
            )
        self._begin_epoch(_State(self._epoch_number + 1, [ReaderState()] * self._readers))

    def _has_given_samples(self) -> bool:
        return any(position.taken for position in self._epoch.positions())

    def _scattered(self) -> list[list[Any]]:
        """The main process reads the batch, and sends each process its micro-batches."""
        plan, scattered = self._plan, []

        def read() -> int:
            samples = self._epoch.take(plan.batch_size)
            while len(samples) < plan.batch_size:
                self._next_epoch(self._has_given_samples())
                samples += self._epoch.take(plan.batch_size - len(samples))
            for rank in range(self._distributed.world_size):
                scattered.append(
                    [[samples[i] for i in plan.layout.offsets(turn.number)] for turn in plan.turns_of(rank)]
                )
            return self._epoch_number

        self._epoch_number = self._distributed.on_main(read)
        return self._distributed.scatter([compacted(share) for share in scattered] if len(scattered) > 1 else scattered)

    def _own_share(self) -> list[list[Any]]:
        sizes = [len(self._plan.layout.offsets(turn.number)) for turn in self._plan.turns if not turn.is_padding]
        samples = iter(self._filled(sum(sizes)))
        by_turn = [list(itertools.islice(samples, size)) for size in sizes]
        return by_turn + by_turn[:1] * (len(self._plan.turns) - len(sizes))

    def _filled(self, quota: int) -> list[Any]:
        """This many samples: its own while they last, then those of other processes, and then the next epoch's."""
        distributed = self._distributed
        mine: list[Any] = []

        def top_up() -> int:
            mine.extend(self._epoch.take(quota - len(mine)))
            return quota - len(mine)

        while any(lacking := distributed.together(top_up)):
            givers = [rank for rank, count in enumerate(lacking) if count == 0]
            while sum(lacking) and givers:
                asked = {rank: len(range(sum(lacking))[n :: len(givers)]) for n, rank in enumerate(givers)}
                gifts = distributed.together(lambda: compacted(self._epoch.take(asked.get(distributed.rank, 0))))  # noqa: B023
                givers = [rank for rank in givers if len(gifts[rank]) == asked[rank]]
                pool = itertools.chain(*gifts)
                shares = [list(itertools.islice(pool, count)) for count in lacking]
                lacking = [count - len(share) for count, share in zip(lacking, shares, strict=True)]
                mine.extend(shares[distributed.rank])
            if not sum(lacking):
                break
            had_samples = any(distributed.gather(self._has_given_samples()))
            distributed.together(lambda: self._next_epoch(had_samples))  # noqa: B023
        return mine
