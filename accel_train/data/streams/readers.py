"""One process's samples of one epoch: read in this process, or by its workers in turn."""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from accel_train.data.loader import Workers
from accel_train.data.seeds import derive_seed
from accel_train.data.streams.cursor import Cursor, Lap, Mark, digest_sample
from accel_train.runtime.console import warn
from accel_train.runtime.nested import map_tensors

_CHUNK = 16  # samples that a worker sends at once


class Position(NamedTuple):
    """How many of a reader's samples were used, and its last mark that is not past them."""

    taken: int = 0
    mark: Mark = Mark()


class Epoch:
    """This one has no samples, as on a process that another reads for."""

    def take(self, count: int) -> list[Any]:
        """Fewer, once the epoch has ended."""
        return []

    def positions(self) -> list[Position]:
        """One for each reader."""
        return []

    def first_digests(self) -> list[str]:
        """Those of each reader's first sample, if it has arrived."""
        return []

    def close(self) -> None:
        """End any workers."""


def _open_cursor(stream: Iterable[Any], lap: Lap, reader: int, mark: Mark) -> Cursor:
    cursor = Cursor(stream, lap._replace(name=(*lap.name, reader)), mark)
    if not cursor.has_found_its_place:
        warn("the stream gives other samples than before, so this epoch may repeat some and miss others")
    return cursor


class InThisProcess(Epoch):
    def __init__(self, stream: Iterable[Any], lap: Lap, position: Position) -> None:
        self._cursor = _open_cursor(stream, lap, 0, position.mark)
        self._cursor.take(position.taken - position.mark.at)
        self._taken = position.taken
        self._first: list[str] = []

    def take(self, count: int) -> list[Any]:
        samples = self._cursor.take(count)
        self._taken += len(samples)
        self._first = self._first or list(map(digest_sample, samples[:1]))
        return samples

    def positions(self) -> list[Position]:
        return [Position(self._taken, self._cursor.mark)]

    def first_digests(self) -> list[str]:
        return self._first


class _Chunk(NamedTuple):
    worker: int
    samples: bytes  # pickled, as torch would open a shared file for each tensor
    mark: Mark
    is_last: bool


class _Chunks(IterableDataset):
    def __init__(self, stream: Iterable[Any], lap: Lap, marks: list[Mark]) -> None:
        self.stream, self.lap, self.marks = stream, lap, marks

    def __iter__(self) -> Iterator[_Chunk]:
        worker = worker_number()
        cursor = _open_cursor(self.stream, self.lap, worker, self.marks[worker])
        is_last = False
        while not is_last:
            samples = cursor.take(_CHUNK)
            is_last = len(samples) < _CHUNK
            yield _Chunk(worker, pickle.dumps(compacted(samples)), cursor.mark, is_last)


def worker_number() -> int:
    info = get_worker_info()
    return info.id if info else 0


def compacted(samples: list[Any]) -> list[Any]:
    """For pickling, which would take along all of the tensor that a view looks into."""

    def is_view(tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and tensor.untyped_storage().nbytes() > tensor.nbytes

    return map_tensors(lambda tensor: tensor.clone() if is_view(tensor) else tensor, samples)


class _Queue:
    """What has arrived from one worker."""

    def __init__(self, position: Position) -> None:
        self.position = position
        self.samples: deque[Any] = deque()
        self.has_ended = False
        self.first: list[str] = []
        self._received = position.mark.at
        self._marks: deque[Mark] = deque()

    def add(self, chunk: _Chunk) -> None:
        samples = pickle.loads(chunk.samples)
        self.samples.extend(samples[max(0, self.position.taken - self._received) :])
        self._received += len(samples)
        self.first = self.first or list(map(digest_sample, samples[:1]))
        self._marks.append(chunk.mark)
        self.has_ended = chunk.is_last

    def pop(self) -> Any:
        taken, mark = self.position.taken + 1, self.position.mark
        while self._marks and self._marks[0].at <= taken:
            mark = self._marks.popleft()
        self.position = Position(taken, mark)
        return self.samples.popleft()


class InWorkers(Epoch):
    """The next sample is always that of the worker which has given the fewest, so the order never depends on timing."""

    def __init__(self, stream: Iterable[Any], lap: Lap, positions: list[Position]) -> None:
        self._queues = [_Queue(position) for position in positions]
        chunks = _Chunks(stream, lap, [position.mark for position in positions])
        self._workers = Workers(chunks, None, len(positions), seed=derive_seed(lap.seed, "workers", lap.epoch))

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
                self._queues[chunk.worker].add(chunk)
        return samples

    def positions(self) -> list[Position]:
        return [queue.position for queue in self._queues]

    def first_digests(self) -> list[str]:
        return [digest for queue in self._queues for digest in queue.first]

    def close(self) -> None:
        self._workers.close()
