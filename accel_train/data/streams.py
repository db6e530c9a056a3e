"""Training on a stream: full batches, and each sample once an epoch over all processes and workers."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from accel_train.config.changes import may_change
from accel_train.config.describing import JsonObject
from accel_train.config.settings import TrainConfig
from accel_train.data.collating import Collator, MicroBatch
from accel_train.data.datasets import Collate
from accel_train.data.hooks import Hooks, has_hooks
from accel_train.data.order import Assignment, Plan
from accel_train.data.seeds import generator_states, restore_generators, seed_all
from accel_train.data.stream_readers import (
    EpochReader,
    EpochSpec,
    LocalReader,
    ReaderState,
    ResumePoint,
    WorkerReader,
    comes_from,
    compacted,
)
from accel_train.errors import InputError, RunError
from accel_train.runtime.distributed import Distributed


class _Place(NamedTuple):
    """Where this process stands in the stream."""

    epoch: int
    positions: list[ReaderState]
    generators: dict[str, Any] | None = None  # the stream's own, as they stood when the epoch began


class StreamBatcher:
    """Cuts a stream into this process's micro-batches. Every process must build one, and call its methods.

    A stream that gives each process its own share is read by all, and one that runs dry is fed by the others until
    the epoch ends. Any other stream is read by the main process alone, which scatters its samples.

    It begins after `step` steps, from the `saved` state of then. `state_dict` can go `remembered_steps` back.
    """

    def __init__(
        self,
        stream: Iterable[Any],
        plan: Plan,
        config: TrainConfig,
        distributed: Distributed,
        collate: Collate | None,
        *,
        saved: JsonObject,
        step: int,
        remembered_steps: int,
    ) -> None:
        self._stream, self._plan, self._config, self._distributed = stream, plan, config, distributed
        self._collator = Collator(stream, collate)
        self._remembered_steps = remembered_steps
        self.notes: list[str] = []
        self._hooks = Hooks(stream, plan.seed)
        hears_steps = has_hooks(stream, "set_step")  # which a worker, as it reads ahead, could not be told in time
        workers = 0 if _is_one_shot(stream) or hears_steps else config.workers
        if distributed.world_size > 1:
            _refresh_rank(stream)
        self._traits = _find_traits(stream, config.stream_splits, saved, distributed.world_size, workers)
        self._is_shared = bool(self._traits.splits_by_process) and distributed.world_size > 1
        if self._is_shared and plan.micro_batches < distributed.world_size:
            raise InputError(
                "a stream that splits itself needs a micro-batch for each process. Lower micro_batch_size."
            )
        self._readers = max(1, workers) if self._traits.splits_by_worker else 1
        self._places = {step: self._saved_place(saved)}
        self._has_workers = workers > 0 or self._readers > 1
        if self._has_workers and hears_steps:
            raise InputError(
                f"this run's stream is read by {self._readers} workers, which cannot call its set_step. "
                "Remove that method to go on as before, or begin a new run."
            )
        self._epoch_number, self._generators = self._places[step].epoch, self._places[step].generators
        self._step = step  # whose samples are being read
        self._epoch = EpochReader()
        self._live_step: int | None = None  # the step whose samples come next from a reader in this process
        self.notes += self._describe()

    def _saved_place(self, saved: JsonObject) -> _Place:
        """A run keeps its number of readers, as each has its own place."""
        if not saved:
            return _Place(0, [ReaderState()] * self._readers)
        by_rank = [
            [ReaderState(taken, ResumePoint(*point)) for taken, point in rank] for rank in saved["positions"] if rank
        ]
        if len(by_rank) != (self._distributed.world_size if self._is_shared else 1):
            change = "the stream splits itself among processes, and their number has changed"
            if not may_change(self._config, "train_data"):
                raise InputError(f"{change}. Use as many as before, or set allow_changes to go on with its next epoch.")
            self.notes.append(f"warning: {change}, so the rest of its epoch is passed over")
            return _Place(saved["epoch"] + 1, [ReaderState()] * self._readers)
        rank = self._distributed.rank if self._is_shared else 0
        positions = by_rank[rank]
        self._readers = len(positions)
        if behind := sum(position.taken for each in by_rank for position in each if position.point.state is None):
            self.notes.append(f"the stream is read forward over {behind:,} samples, to where the run was in this epoch")
        return _Place(saved["epoch"], positions, saved["generators"][rank])

    def _describe(self) -> list[str]:
        traits, workers = self._traits, self._config.workers
        resumes = "from its state_dict()" if traits.uses_state else "by reading forward"
        if _has_state(self._stream) and not traits.uses_state:
            resumes += ", as its state_dict() does not bring back the same samples"
        if self._is_shared or self._readers > 1:
            limits = "It splits itself, so another count of processes or workers sees other samples."
        else:
            limits = "Any process count sees the same samples."
        limits += " A resume is refused unless the stream gives the same samples again."
        notes = [f"train_data is a stream, which resumes {resumes}. {limits} The other promises hold."]
        if self._distributed.world_size > 1 and not self._is_shared:
            notes.append("the stream does not split itself among processes, so the main one reads it for all")
        if workers and not self._has_workers:
            notes.append("no worker reads the stream, as it has a set_step or can be read only once")
        elif workers > self._readers:
            notes.append(
                f"{self._readers} of the {workers} workers read the stream. In a new run, all do "
                "if it splits itself among them, and stream_splits says so."
            )
        return notes

    def close(self) -> None:
        """End any workers."""
        self._epoch.close()

    def epoch_at(self, step: int) -> int:
        return self._places[step].epoch

    def state_dict(self, step: int) -> JsonObject:
        place = self._places[step]
        mine = [[position.taken, list(position.point)] for position in place.positions] if self._reads else []
        positions = self._distributed.gather(mine)
        return {
            "traits": self._traits._asdict(),
            "processes": len(positions),
            "epoch": place.epoch,
            "positions": positions,
            "generators": self._distributed.gather(place.generators),
        }

    @property
    def _reads(self) -> bool:
        return self._is_shared or self._distributed.is_main

    def micro_batches(self, start_step: int, stop_step: int) -> Iterator[MicroBatch]:
        for step in range(start_step, stop_step):
            self._step = step
            if step == start_step and step != self._live_step:  # an iterator cannot go back, but it can go on
                self._distributed.together(lambda: self._begin_epoch(self._places[start_step]))
            self._live_step = None
            self._hooks.set_step(step)
            by_turn = self._own_share() if self._is_shared else self._scattered()
            if step == 0 and not _is_resampled(self._stream):
                self._refuse_equal_readers()
            self._places[step + 1] = _Place(self._epoch_number, self._epoch.positions(), self._generators)
            self._live_step = None if self._has_workers else step + 1
            self._places.pop(step - self._remembered_steps, None)
            for turn, samples in zip(self._plan.assignments, by_turn, strict=True):
                yield self._collated(step, turn, samples)

    def _refuse_equal_readers(self) -> None:
        """A check of the stated split. Only first samples have the same noise, so those are compared."""
        by_rank = [tuple(firsts) for firsts in self._distributed.gather(self._epoch.first_digests()) if firsts]
        if any(len(group) > 1 and len(set(group)) == 1 for group in [by_rank, *by_rank]):
            raise InputError(
                "processes or workers that should each have a share of the stream all began with the same sample. "
                "If it does not split itself among them, correct stream_splits. If it draws its samples at random, "
                "seed it with its rank and its worker's id too, as all begin an epoch with the same random numbers."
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

    def _begin_epoch(self, place: _Place) -> None:
        self._epoch.close()
        self._epoch_number = place.epoch
        if not self._reads:
            return
        restore_generators(self._stream, place.generators or {})
        self._generators = generator_states(self._stream)
        may_differ = may_change(self._config, "train_data")
        spec = EpochSpec(self._plan.seed, place.epoch, (self._distributed.rank,), self._traits.uses_state, may_differ)
        if self._has_workers:
            self._epoch = WorkerReader(self._stream, spec, place.positions)
        else:
            (position,) = place.positions
            self._epoch = LocalReader(self._stream, spec, position, self._step_teller(position.taken))

    def _step_teller(self, taken: int) -> Callable[[int], None]:
        """While the epoch's first samples are read again, the stream is told the steps that they were for."""
        layout, now = self._plan.layout, self._step
        own = sum(self._own_sizes()) if self._is_shared else layout.batch_size

        def tell(sample: int) -> None:
            if sample < taken:
                position = layout.position(now) - (taken - sample) * layout.batch_size / own
                self._hooks.set_step(int(layout.steps_for(max(position, 0))))
            else:
                self._hooks.set_step(self._step)

        return tell

    def _next_epoch(self, had_samples: bool) -> None:
        if not had_samples and self._epoch_number == 0:
            raise InputError("train_data is empty. Check its files or split.")
        if not had_samples:
            raise RunError(
                "the stream has ended, and does not begin again. "
                "Pass an object whose __iter__ starts afresh, or lower steps."
            )
        self._begin_epoch(_Place(self._epoch_number + 1, [ReaderState()] * self._readers))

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
                    [[samples[i] for i in plan.layout.offsets(turn.number)] for turn in plan.assignments_of(rank)]
                )
            return self._epoch_number

        self._epoch_number = self._distributed.on_main(read)
        return self._distributed.scatter([compacted(share) for share in scattered] if len(scattered) > 1 else scattered)

    def _own_sizes(self) -> list[int]:
        return [len(self._plan.layout.offsets(turn.number)) for turn in self._plan.assignments if not turn.is_padding]

    def _own_share(self) -> list[list[Any]]:
        sizes = self._own_sizes()
        samples = iter(self._filled(sum(sizes)))
        by_turn = [list(itertools.islice(samples, size)) for size in sizes]
        return by_turn + by_turn[:1] * (len(self._plan.assignments) - len(sizes))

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


class Traits(NamedTuple):
    """Whether each process, and each worker, gets a share of its own. None stands for unknown."""

    splits_by_process: bool | None
    splits_by_worker: bool | None
    uses_state: bool


def _find_traits(stream: object, declared: str | None, saved: JsonObject, processes: int, workers: int) -> Traits:
    """Refuses a stream whose split matters and is unknown. `saved` is the data state of the run that is continued."""
    by_process, by_worker = _known_splits(stream, processes)
    if by_process and processes > 1 and declared in ("none", "workers") and not _is_resampled(stream):
        raise InputError(
            f"this {type(stream).__name__} gives each process only a share, so with stream_splits: {declared} the "
            "other shares would never be read. Leave stream_splits out."
        )
    uses_state = _has_state(stream) and not _has_shuffle_buffer(stream)
    if stored := saved.get("traits"):
        uses_state = stored["uses_state"]
        by_worker = bool(stored["splits_by_worker"])  # a run keeps its number of readers
        if saved["processes"] == processes or by_process is None:
            by_process = stored["splits_by_process"]
    if declared is not None:
        return Traits(declared in ("processes", "both"), declared in ("workers", "both"), uses_state)
    for splits, count, readers in [(by_process, processes, "processes"), (by_worker, workers, "workers")]:
        if splits is None and count > 1:
            raise InputError(
                f"cannot tell whether this {type(stream).__name__} gives each of the {count} {readers} a share of its "
                "own, so samples might be seen twice or never. Set stream_splits to say among whom it divides them by "
                "itself: none, processes, workers or both."
            )
    return Traits(by_process, by_worker, uses_state)


def _known_splits(stream: Any, processes: int) -> tuple[bool | None, bool | None]:
    """By process and by worker. A split is never ruled out, as a script may give each process other files."""
    if comes_from("datasets", stream):
        node = getattr(stream, "_distributed", None)  # no public name shows split_dataset_by_node
        return (node is not None and node.world_size == processes) or None, True
    if _is_resampled(stream):
        return True, True
    if stages := _stages(stream):
        return "split_by_node" in stages or None, "split_by_worker" in stages or None
    if comes_from("litdata", stream):
        return hasattr(stream, "distributed_env") or None, True
    return None, None


def _stages(stream: object) -> set[str]:
    """The names in a webdataset's pipeline."""
    pipeline = getattr(stream, "pipeline", ()) if comes_from("webdataset", stream) else ()
    return {getattr(stage, "__name__", type(stage).__name__) for stage in pipeline}


def _is_resampled(stream: object) -> bool:
    """Each reader then draws its own files, and two may well draw the same."""
    return bool(_stages(stream) & {"ResampledShards", "ResampledShardList"})


def _has_shuffle_buffer(stream: object) -> bool:
    """Hugging Face leaves its shuffle buffer out of the state."""

    def shuffles(stage: object) -> bool:
        inner = getattr(stage, "ex_iterables", None) or [getattr(stage, "ex_iterable", None)]
        return "BufferShuffled" in type(stage).__name__ or any(shuffles(each) for each in inner if each is not None)

    return shuffles(getattr(stream, "_ex_iterable", None))  # neither a public name nor state_dict() shows the buffer


def _is_one_shot(stream: object) -> bool:
    """A fork would copy such an iterator, and not move it on. Some datasets are their own iterator, but begin anew."""
    return isinstance(stream, Iterator) and not isinstance(stream, IterableDataset)


def _refresh_rank(stream: Any) -> None:
    """A litdata stream that was built before the processes met takes each for the first, so all get one share."""
    if hasattr(getattr(stream, "distributed_env", None), "detect"):
        stream.distributed_env = stream.distributed_env.detect()


def _has_state(stream: object) -> bool:
    """litdata's `state_dict` wants to be told of its own loader, and so cannot be used."""
    if not all(callable(getattr(stream, name, None)) for name in ("state_dict", "load_state_dict")):
        return False
    parameters = inspect.signature(stream.state_dict).parameters.values()  # type: ignore[attr-defined]
    return all(p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)
