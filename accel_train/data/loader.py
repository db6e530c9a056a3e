"""From draws to micro-batches on the device: worker processes and overlapped copies."""

from __future__ import annotations

import itertools
import multiprocessing.util
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from accel_train.data.datasets import IndexedDataset
from accel_train.data.order import Draw
from accel_train.data.reader import MicroBatch, Reader, ReadOptions
from accel_train.errors import InputError
from accel_train.runtime.compat import kill_workers
from accel_train.runtime.nested import map_leaves
from accel_train.runtime.signals import STOPPING


def _outlive_signals(_: int) -> None:
    """Ctrl-C and schedulers signal workers too, but the step that is being finished still needs their data."""
    signal.set_wakeup_fd(-1)  # or the parent would take this worker's signals for its own
    for number in STOPPING:
        signal.signal(number, signal.SIG_IGN)


def _unchanged(value: object) -> object:
    return value


class Loader:
    """Iterates once over micro-batches, with one set of workers for all epochs. Use it in a `with` block."""

    def __init__(
        self,
        dataset: IndexedDataset,
        draws: Iterable[Draw],
        device: torch.device,
        workers: int = 0,
        channels_last: bool = False,
        options: ReadOptions | None = None,
    ) -> None:
        self.device, self.channels_last = device, channels_last
        self._wait_s = 0.0
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._in_flight: deque[torch.cuda.Event] = deque()
        self._close: Callable[[], object] = lambda: None
        reader = Reader(dataset, options or ReadOptions())
        self._batches: Iterator[MicroBatch | InputError] = map(reader.__getitem__, draws)
        if workers:
            loader = DataLoader(
                reader,
                sampler=draws,
                batch_size=None,
                collate_fn=_unchanged,
                num_workers=workers,
                pin_memory=device.type == "cuda",
                worker_init_fn=_outlive_signals,
                generator=torch.Generator(),
                multiprocessing_context="fork" if sys.platform == "linux" else None,  # classes defined in a cell
            )
            self._batches = iter(loader)
            self._close = multiprocessing.util.Finalize(self, kill_workers, [self._batches], exitpriority=10)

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
        if isinstance(batch, InputError):
            raise batch
        if self._copy_stream is not None:
            return MicroBatch(self._copy_ahead(batch.data, self._copy_stream), batch.draw)
        if self.device.type == "cpu" and not self.channels_last:
            return batch
        return MicroBatch(map_leaves(self._place, batch.data), batch.draw)

    def batches(self, turns: int) -> Iterator[Iterator[MicroBatch]]:
        """The micro-batches in runs of `turns`. Each run's first is loaded at once, and the rest when asked for."""
        for first in self:
            yield itertools.chain([first], itertools.islice(self, turns - 1))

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
