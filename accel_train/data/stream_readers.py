"""One process's samples of one epoch of a stream, read in it or in its workers, and where to resume them."""

from __future__ import annotations

import contextlib
import copy
import itertools
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from accel_train.config.describing import digest
from accel_train.data.hooks import call_seeded
from accel_train.data.seeds import derive_seed, generator_states, restore_generators, seed_all
from accel_train.data.workers import Workers
from accel_train.errors import InputError
from accel_train.runtime.console import warn
from accel_train.runtime.nested import leaves, map_tensors

_CHUNK = 16  # samples that a worker sends at once


class ResumePoint(NamedTuple):
    """A point to resume a reader from: after `at` samples, of which the last has the digest `last`.

    `state` is the stream's own, if that is used. It is from before the last sample, so that a resume can check it.
    """

    at: int = 0
    state: Any = None
    last: str | None = None


class EpochSpec(NamedTuple):
    """How one reader is to read one epoch. `name` is its rank and then its worker, which decide its noise."""

    seed: int
    epoch: int
    name: tuple[int, ...]
    uses_state: bool
    may_differ: bool  # from what it gave before the run was stopped


def comes_from(library: str, stream: object) -> bool:
    return any(cls.__module__.partition(".")[0] == library for cls in type(stream).__mro__)


def digest_sample(sample: object) -> str:
    """Of its plain values, followed by that of any arrays inside its objects. A resume compares the parts it has."""

    def of_leaf(leaf: object) -> object:
        if isinstance(leaf, torch.Tensor | np.ndarray):
            return digest(leaf)
        if isinstance(leaf, bytes):
            return digest(np.frombuffer(leaf, np.uint8))
        if hasattr(leaf, "__array_interface__"):  # a picture
            return digest(np.asarray(leaf))
        if leaf is None or isinstance(leaf, str | int | float):
            return leaf
        return [of_leaf(inner) for inner in leaves(getattr(leaf, "__dict__", {})) if not hasattr(inner, "__dict__")]

    held = [digest(array) for leaf in leaves(sample) for array in _held_arrays(leaf)]
    return digest([of_leaf(leaf) for leaf in leaves(sample)]) + (digest(held) if held else "")


def _held_arrays(holder: object, depth: int = 3) -> Iterator[Tensor | np.ndarray]:
    """Those inside an object such as a graph."""
    for leaf in leaves(getattr(holder, "__dict__", {})) if depth and not isinstance(holder, type) else ():
        yield from [leaf] if isinstance(leaf, Tensor | np.ndarray) else _held_arrays(leaf, depth - 1)


def _telling_digests(samples: list[Any]) -> list[str]:
    """Without those of objects that show nothing of what they hold, which all look alike."""
    return [each for each in map(digest_sample, samples) if each != digest_sample(object())]


def _set_epoch(stream: Any, spec: EpochSpec) -> None:
    """Never in a worker: Hugging Face's streams add to an epoch in shared memory, so two workers would race."""
    if callable(getattr(stream, "set_epoch", None)):
        call_seeded(stream, "set_epoch", spec.epoch, spec.seed)


class Cursor:
    """Reads one epoch, from `point` on.

    It gets there by the stream's state, if the point has one and that leads to the same last sample. Otherwise it reads
    forward from the start. `before_sample(n)` is called before the epoch's n-th sample is read.
    """

    def __init__(
        self, stream: Any, spec: EpochSpec, point: ResumePoint, before_sample: Callable[[int], None] = lambda _: None
    ) -> None:
        self._stream, self._spec, self._before_sample = stream, spec, before_sample
        self.point = point
        self._taken = 0
        self._samples: Iterator[Any] = iter(())
        if self._seek(0, point) if point.state is None else self._seek_by_state(point):
            return
        if not spec.may_differ:
            raise InputError(
                "the stream gives other samples than before the run was stopped, so the run cannot go on where it was. "
                "Let it shuffle with the global generators, or from the number that set_epoch gives, or use Shards. "
                "To go on all the same, and repeat or miss samples in this epoch, set allow_changes."
            )
        warn("the stream gives other samples than before, so this epoch may repeat some and miss others")

    def take(self, count: int) -> list[Any]:
        """Fewer, once the epoch has ended."""
        samples = self._take(count - 1)
        if len(samples) != count - 1:
            return samples
        state = None
        if self._spec.uses_state and self._taken > 0:
            state = copy.deepcopy(self._stream.state_dict())
        last = self._take(1)
        if last:
            self.point = ResumePoint(self._taken, state, digest_sample(last[0]))
        return samples + last

    def _take(self, count: int) -> list[Any]:
        samples = []
        for _ in range(count):
            self._before_sample(self._taken)
            self._seed(as_first=self._taken == 0)
            try:
                samples.append(next(self._samples))
            except StopIteration:
                break
            self._taken += 1
        return samples

    def _seed(self, as_first: bool) -> None:
        """All readers begin alike, as a stream may shuffle its files and then take its own share of them."""
        spec = self._spec
        seed_all(derive_seed(spec.seed, "stream", spec.epoch, None if as_first else (spec.name, self._taken)))

    def _seek(self, taken: int, point: ResumePoint) -> bool:
        """Begin to iterate, after `taken` samples, and read up to the point. Returns whether its last sample came."""
        self._taken = taken
        self._seed(as_first=True)
        self._samples = itertools.chain(self._stream)  # which, unlike some streams' own iterators, stays ended
        last: list[Any] = []
        while self._taken < point.at and (last := self._take(1)):
            pass
        return point.at == 0 or (bool(last) and digest_sample(last[0]).startswith(point.last or ""))

    def _seek_by_state(self, point: ResumePoint) -> bool:
        stream, initial, generators = self._stream, None, generator_states(self._stream)
        with contextlib.suppress(AttributeError):  # it may have no state before its first iteration
            initial = copy.deepcopy(stream.state_dict())
        stream.load_state_dict(copy.deepcopy(point.state))
        is_found = self._seek(point.at - 1, point)
        if not is_found and initial is not None:  # a shuffle buffer, for one, is often left out of the state
            stream.load_state_dict(initial)
            restore_generators(stream, generators)
            is_found = self._seek(0, point)
        if comes_from("datasets", stream):
            stream.load_state_dict(None)  # or a later run of it would begin here too
        return is_found


class ReaderState(NamedTuple):
    """How many of a reader's samples were used, and its last resume point that is not past them."""

    taken: int = 0
    point: ResumePoint = ResumePoint()


class EpochReader:
    """One process's samples of one epoch. The base class has none, as on a process that another reads for."""

    def take(self, count: int) -> list[Any]:
        """Fewer, once the epoch has ended."""
        return []

    def positions(self) -> list[ReaderState]:
        """One for each reader."""
        return []

    def first_digests(self) -> list[str]:
        """Those of each reader's first sample, if it has arrived."""
        return []

    def close(self) -> None:
        """End any workers."""


class LocalReader(EpochReader):
    def __init__(
        self, stream: Iterable[Any], spec: EpochSpec, position: ReaderState, before_sample: Callable[[int], None]
    ) -> None:
        before_sample(0)
        _set_epoch(stream, spec)
        self._cursor = Cursor(stream, spec._replace(name=(*spec.name, 0)), position.point, before_sample)
        self._cursor.take(position.taken - position.point.at)
        self._taken = position.taken
        self._first: list[str] = []

    def take(self, count: int) -> list[Any]:
        samples = self._cursor.take(count)
        if self._taken == 0:
            self._first = _telling_digests(samples[:1])
        self._taken += len(samples)
        return samples

    def positions(self) -> list[ReaderState]:
        return [ReaderState(self._taken, self._cursor.point)]

    def first_digests(self) -> list[str]:
        return self._first


class _Chunk(NamedTuple):
    worker: int
    samples: bytes  # pickled, as torch would open a shared file for each tensor
    point: ResumePoint
    is_last: bool
    generators: bytes  # the stream's own, at the end of the first worker's epoch


class _Chunks(IterableDataset):
    def __init__(self, stream: Iterable[Any], spec: EpochSpec, points: list[ResumePoint]) -> None:
        self.stream, self.spec, self.points = stream, spec, points

    def __iter__(self) -> Iterator[_Chunk | InputError]:
        info = get_worker_info()
        worker = info.id if info else 0
        try:
            cursor = Cursor(self.stream, self.spec._replace(name=(*self.spec.name, worker)), self.points[worker])
        except InputError as error:  # raised here, it would reach the user wrapped in a traceback
            yield error
            return
        for size in itertools.chain([1], itertools.repeat(_CHUNK)):  # so that there is a point to check from the start
            samples = cursor.take(size)
            is_last = len(samples) < size
            generators = generator_states(self.stream) if is_last and worker == 0 else {}
            yield _Chunk(worker, pickle.dumps(compacted(samples)), cursor.point, is_last, pickle.dumps(generators))
            if is_last:
                return


def compacted(samples: list[Any]) -> list[Any]:
    """For pickling, which would take along all of the tensor that a view looks into."""

    def is_view(tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and tensor.untyped_storage().nbytes() > tensor.nbytes

    return map_tensors(lambda tensor: tensor.clone() if is_view(tensor) else tensor, samples)


class _Queue:
    """What has arrived from one worker."""

    def __init__(self, position: ReaderState) -> None:
        self.position = position
        self.samples: deque[Any] = deque()
        self.has_ended = False
        self.first: list[str] = []
        self._received = position.point.at
        self._points: deque[ResumePoint] = deque()

    def add(self, chunk: _Chunk) -> None:
        samples = pickle.loads(chunk.samples)
        self.samples.extend(samples[max(0, self.position.taken - self._received) :])
        if self._received == 0:
            self.first = _telling_digests(samples[:1])
        self._received += len(samples)
        self._points.append(chunk.point)
        self.has_ended = chunk.is_last

    def pop(self) -> Any:
        taken, point = self.position.taken + 1, self.position.point
        while self._points and self._points[0].at <= taken:
            point = self._points.popleft()
        self.position = ReaderState(taken, point)
        return self.samples.popleft()


class WorkerReader(EpochReader):
    """The next sample is always that of the worker which has given the fewest, so the order never depends on timing."""

    def __init__(self, stream: Iterable[Any], spec: EpochSpec, positions: list[ReaderState]) -> None:
        self._stream, self._queues = stream, [_Queue(position) for position in positions]
        _set_epoch(stream, spec)
        chunks = _Chunks(stream, spec, [position.point for position in positions])
        self._workers = Workers(chunks, None, len(positions), seed=derive_seed(spec.seed, "workers", spec.epoch))

    def take(self, count: int) -> list[Any]:
        samples: list[Any] = []
        while len(samples) < count:
            live = [queue for queue in self._queues if queue.samples or not queue.has_ended]
            if not live:
                break
            queue = min(live, key=lambda queue: queue.position.taken)
            if queue.samples:
                samples.append(queue.pop())
            else:
                chunk = next(self._workers.results)
                if isinstance(chunk, InputError):
                    raise chunk
                self._queues[chunk.worker].add(chunk)
                restore_generators(self._stream, pickle.loads(chunk.generators))  # or every epoch would be alike
        return samples

    def positions(self) -> list[ReaderState]:
        return [queue.position for queue in self._queues]

    def first_digests(self) -> list[str]:
        return [digest for queue in self._queues for digest in queue.first]

    def close(self) -> None:
        self._workers.close()
