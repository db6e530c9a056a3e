"""From specs to micro-batches on the device: reading them, and overlapped copies."""

from __future__ import annotations

import functools
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import torch
from torch import Tensor

from accel_train.data.collating import MicroBatch
from accel_train.data.datasets import IndexedDataset
from accel_train.data.order import MicroBatchSpec
from accel_train.data.reader import Reader, ReadOptions
from accel_train.data.workers import Workers
from accel_train.errors import abridged
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.nested import map_leaves
from accel_train.runtime.signals import waiting_for


class DevicePrefetcher:
    """Iterates once over micro-batches, and puts each on the device. Use it in a `with` block."""

    def __init__(
        self,
        batches: Iterator[MicroBatch | Exception],
        close: Callable[[], object],
        device: torch.device,
        channels_last: bool,
    ) -> None:
        self.device, self.channels_last = device, channels_last
        self._batches, self._close = batches, close
        self._wait_s = 0.0
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._in_flight: deque[torch.cuda.Event] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> MicroBatch:
        return self._on_device(self._load())

    def _load(self) -> MicroBatch:
        start = time.perf_counter()
        batch = next(self._batches)
        self._wait_s += time.perf_counter() - start
        if isinstance(batch, Exception):
            raise batch
        return batch

    def _on_device(self, batch: MicroBatch) -> MicroBatch:
        if self._copy_stream is not None:
            return MicroBatch(self._copy_ahead(batch.data, self._copy_stream), batch.spec)
        if self.device.type == "cpu" and not self.channels_last:
            return batch
        return MicroBatch(map_leaves(self._place, batch.data), batch.spec)

    def batches(self, count: int) -> Iterator[Iterator[MicroBatch]]:
        """The micro-batches in groups of `count`. Each group's first is loaded at once, and the rest when asked for."""
        for first in self:
            yield itertools.chain([first], itertools.islice(self, count - 1))

    def take_wait_s(self) -> float:
        """The seconds spent waiting for samples since this was last asked."""
        wait_s, self._wait_s = self._wait_s, 0.0
        return wait_s

    def _place(self, tensor: Any) -> Any:
        if not isinstance(tensor, Tensor):  # a graph, a batch of meshes or the like may know how to move itself
            return tensor.to(self.device) if hasattr(tensor, "to") else tensor
        if self._copy_stream is not None and tensor.is_cpu and tensor.layout == torch.strided:
            tensor = tensor.contiguous().pin_memory().to(self.device, non_blocking=True)
        elif self.device.type != "cpu":
            tensor = tensor.to(self.device)
        is_image = self.channels_last and tensor.ndim == 4 and tensor.is_floating_point()
        return tensor.contiguous(memory_format=torch.channels_last) if is_image else tensor

    def _copy_ahead(self, data: Any, side: torch.cuda.Stream) -> Any:
        """Copy on a side stream while the device still works on earlier micro-batches."""
        compute = torch.cuda.current_stream(self.device)
        self._in_flight.append(compute.record_event())
        if len(self._in_flight) > 2:  # a host that ran further ahead would only pile up inputs on the device
            self._in_flight.popleft().synchronize()

        def copy(tensor: Any) -> Any:
            if not isinstance(tensor, Tensor) or not tensor.is_cpu:  # these belong to the compute stream
                return self._place(tensor)
            with torch.cuda.stream(side):
                placed = self._place(tensor)
            if placed.layout == torch.strided:
                placed.record_stream(compute)
            return placed

        data = map_leaves(copy, data)
        compute.wait_stream(side)
        return data


class Loader(DevicePrefetcher):
    """The micro-batches of some specs, with one set of workers for all epochs.

    `on_read(spec)` is called for each, with the samples that it really holds. Given `peers`, whose loaders are at the
    same steps, workers load a step's `ahead` micro-batches before any process begins it. A hung or dead worker then
    stops all of them between two steps, and none is left waiting for a gradient.
    """

    def __init__(
        self,
        dataset: IndexedDataset,
        specs: Iterable[MicroBatchSpec],
        device: torch.device,
        workers: int = 0,
        channels_last: bool = False,
        options: ReadOptions | None = None,
        on_read: Callable[[MicroBatchSpec], None] = lambda spec: None,
        peers: Distributed | None = None,
        ahead: int = 0,
    ) -> None:
        self._on_read = on_read
        is_alone = peers is None or peers.world_size == 1
        self._peers = peers if workers and not is_alone else None
        reader = Reader(dataset, options or ReadOptions())
        if workers:
            specs, awaited = itertools.tee(specs)
            names = (functools.partial(_name, spec, "a loader worker") for spec in awaited)
            ahead = ahead if self._peers else 0
            pool = Workers(reader, specs, workers, pin_memory=device.type == "cuda", ahead=ahead, names=names)
            super().__init__(pool.results, lambda: pool.close(), device, channels_last)
        else:
            super().__init__(
                map(functools.partial(_read, reader, is_alone), specs), lambda: None, device, channels_last
            )

    def batches(self, count: int) -> Iterator[Iterator[MicroBatch]]:
        if self._peers is None:
            yield from super().batches(count)
            return
        while loaded := self._peers.each(lambda: list(itertools.islice(iter(self._load, None), count))):
            yield (self._on_device(loaded.pop(0)) for _ in range(len(loaded)))

    def _load(self) -> MicroBatch:
        batch = super()._load()
        self._on_read(batch.spec)
        return batch


def _read(reader: Reader, is_alone: bool, spec: MicroBatchSpec) -> MicroBatch | Exception:
    """Other processes may be within the step already, and could not save unless this one finishes it."""
    with waiting_for(functools.partial(_name, spec, "the dataset"), may_end=is_alone):
        return reader[spec]


def _name(spec: MicroBatchSpec, reader: str) -> str:
    return f"{reader} to read samples {abridged(spec.indices)}"
