"""From specs to micro-batches on the device: worker processes and overlapped copies."""

from __future__ import annotations

import itertools
import multiprocessing.util
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from accel_train.data.collating import MicroBatch
from accel_train.data.datasets import IndexedDataset
from accel_train.data.order import MicroBatchSpec
from accel_train.data.reader import Reader, ReadOptions
from accel_train.runtime.nested import map_leaves
from accel_train.runtime.signals import STOPPING


def _ignore_stop_signals(_: int) -> None:
    """Ctrl-C and schedulers signal workers too, but the step that is being finished still needs their data."""
    signal.set_wakeup_fd(-1)  # or the parent would take this worker's signals for its own
    for number in STOPPING:
        signal.signal(number, signal.SIG_IGN)


def _unchanged(value: object) -> object:
    return value


def _end_workers(results: Any, workers: list[BaseProcess]) -> None:
    results.__del__()  # which ends them. A traceback that refers to the iterator would put that off
    for worker in workers:
        worker.kill()  # one that is stuck in a sample ignores SIGTERM, and would hold up the exit


class Workers:
    """The results of a DataLoader whose items are made in `count` processes, as they are and in order.

    `seed` decides what `get_worker_info().seed` gives.
    """

    def __init__(
        self, dataset: Dataset, sampler: Iterable[object] | None, count: int, pin_memory: bool = False, seed: int = 0
    ) -> None:
        loader = DataLoader(
            dataset,
            sampler=sampler,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=count,
            pin_memory=pin_memory,
            worker_init_fn=_ignore_stop_signals,
            generator=torch.Generator().manual_seed(seed),
            multiprocessing_context="fork" if sys.platform == "linux" else None,  # classes defined in a cell
        )
        others = multiprocessing.active_children()
        self.results: Iterator[Any] = iter(loader)
        workers = [child for child in multiprocessing.active_children() if child not in others]
        # Also at exit, and then before multiprocessing waits for its children.
        self.close = multiprocessing.util.Finalize(self, _end_workers, [self.results, workers], exitpriority=10)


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
        start = time.perf_counter()
        batch = next(self._batches)
        self._wait_s += time.perf_counter() - start
        if isinstance(batch, Exception):
            raise batch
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

    `on_read(spec)` is called for each, with the samples that it really holds.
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
    ) -> None:
        self._on_read = on_read
        reader = Reader(dataset, options or ReadOptions())
        if workers:
            pool = Workers(reader, specs, workers, pin_memory=device.type == "cuda")
            super().__init__(pool.results, lambda: pool.close(), device, channels_last)
        else:
            super().__init__(map(reader.__getitem__, specs), lambda: None, device, channels_last)

    def __next__(self) -> MicroBatch:
        batch = super().__next__()
        self._on_read(batch.spec)
        return batch
