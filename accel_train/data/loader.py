"""From draws to micro-batches on the device: seeded loading, worker processes and overlapped copies."""

from __future__ import annotations

import bisect
import functools
import multiprocessing.util
import random
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset, TensorDataset, default_collate

from accel_train.data.order import Draw
from accel_train.data.seeds import derive_seed, seed_numpy, seed_python, seed_torch
from accel_train.errors import InputError, abridged
from accel_train.runtime.nested import map_leaves

T = TypeVar("T")


class MicroBatch(NamedTuple):
    data: Any
    draw: Draw


def check_dataset(dataset: Any, key: str) -> None:
    """Refuse what cannot be read by index."""
    if isinstance(dataset, DataLoader):
        raise InputError(f"{key} is a DataLoader. Pass its .dataset: batches are made from the seed and the step.")
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, IterableDataset | Mapping | str) or not indexed:
        raise InputError(
            f"{key} ({type(dataset).__name__}) is iterable at most, and an iterable dataset cannot be resumed exactly. "
            "Use a map-style dataset, with __len__ and __getitem__."
        )
    if len(dataset) == 0:
        raise InputError(f"{key} is empty. Check its folder or split.")


def sample_name(dataset: Any, index: int) -> str:
    """What the dataset calls a sample, or "" if it has no `sample_name`."""
    if isinstance(dataset, Subset):
        return sample_name(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, ConcatDataset) and not hasattr(dataset, "sample_name"):
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        return sample_name(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
    return str(dataset.sample_name(index)) if hasattr(dataset, "sample_name") else ""


def name_samples(dataset: Any, indices: Iterable[int], limit: int = 64) -> str:
    return abridged((f"{i} ({name})" if (name := sample_name(dataset, i)) else i for i in indices), limit)


def _collate_function(dataset: Any) -> Callable[[list[Any]], Any]:
    if isinstance(dataset, Subset) and not hasattr(dataset, "collate"):
        return _collate_function(dataset.dataset)
    if isinstance(dataset, ConcatDataset) and not hasattr(dataset, "collate"):
        functions = [_collate_function(part) for part in dataset.datasets]
        if len({getattr(function, "__func__", function) for function in functions}) > 1:
            raise InputError("the parts of a ConcatDataset collate differently. Set .collate on the whole.")
        return functions[0]
    return getattr(dataset, "collate", None) or default_collate


Seeder = Callable[[int], None]
_NEXT_VALUE: dict[Seeder, Callable[[], float]] = {seed_python: random.random, seed_numpy: np.random.random}
_WATCH_SEED = derive_seed("watch")


@functools.lru_cache(maxsize=4)
def _first_value(seeder: Seeder, seed: int) -> float:
    seeder(seed)
    return _NEXT_VALUE[seeder]()


def _used_by(function: Callable[[], T], seeders: Iterable[Seeder], seed: int) -> tuple[T, set[Seeder]]:
    """Seed these generators and call the function. Returns its result, and those that it drew from."""
    expected = {seeder: _first_value(seeder, seed) for seeder in seeders}
    for seeder in expected:
        seeder(seed)
    result = function()
    return result, {seeder for seeder, value in expected.items() if _NEXT_VALUE[seeder]() != value}


class _Reader(Dataset):
    """Turns a Draw into a batch, as if all three generators were seeded before each sample.

    Seeding Python's and NumPy's costs more than loading a small sample. So one that the first batch left untouched
    is only watched from then on. Should it move after all, that batch is read again with it seeded.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.collate = _collate_function(dataset)
        self.idle: set[Seeder] | None = None

    def __getitem__(self, draw: Draw) -> MicroBatch | InputError:
        try:
            return MicroBatch(self._read(draw), draw)
        except InputError as error:  # raised in a worker, it would reach the user wrapped in a traceback
            return error

    def _read(self, draw: Draw) -> Any:
        if type(self.dataset) is TensorDataset and self.collate is default_collate:
            rows = torch.tensor(draw.indices)
            return [tensor[rows] for tensor in self.dataset.tensors]
        if self.idle is None:
            return self._probe(draw)
        batch, used = _used_by(lambda: self._read_seeded(draw), self.idle, _WATCH_SEED)
        self.idle -= used
        return self._read(draw) if used else batch

    def _read_seeded(self, draw: Draw) -> Any:
        seeders, samples = [seed_torch, *(_NEXT_VALUE.keys() - (self.idle or ()))], []
        for index, seed in zip(draw.indices, draw.sample_seeds, strict=True):
            for seeder in seeders:
                seeder(seed)
            samples.append(self._sample(index))
        for seeder in seeders:
            seeder(draw.collate_seed)
        return self._collate(samples, draw)

    def _probe(self, draw: Draw) -> Any:
        idle = self.idle = set(_NEXT_VALUE)

        def watched(seed: int, function: Callable[..., Any], *arguments: Any) -> Any:
            seed_torch(seed)
            result, used = _used_by(lambda: function(*arguments), _NEXT_VALUE, seed)
            idle.difference_update(used)
            return result

        samples = [watched(seed, self._sample, i) for i, seed in zip(draw.indices, draw.sample_seeds, strict=True)]
        return watched(draw.collate_seed, self._collate, samples, draw)

    def _sample(self, index: int) -> Any:
        try:
            return self.dataset[index]
        except Exception as error:
            raise self._failure("load sample", [index], error) from error

    def _collate(self, samples: list[Any], draw: Draw) -> Any:
        try:
            return self.collate(samples)
        except Exception as error:
            raise self._failure("collate samples", draw.indices, error) from error

    def _failure(self, action: str, indices: Iterable[int], error: Exception) -> Exception:
        start = f"could not {action} {name_samples(self.dataset, indices)}"
        if isinstance(error, InputError):
            return InputError(f"{start}: {error}")
        return RuntimeError(f"{start}: {type(error).__name__}: {error}")


def _outlive_signals(_: int) -> None:
    """Ctrl-C and schedulers signal workers too, but the step that is being finished still needs their data."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)


def _unchanged(value: Any) -> Any:
    return value


def _stop_workers(iterator: Any) -> None:
    iterator._shutdown_workers()
    for worker in iterator._workers:
        worker.kill()  # one that is stuck in a sample ignores SIGTERM, and would hold up the exit


class Loader:
    """Iterates once over micro-batches, with one set of workers for all epochs. Use it in a `with` block."""

    def __init__(
        self, dataset: Any, draws: Iterable[Draw], device: torch.device, workers: int = 0, channels_last: bool = False
    ) -> None:
        self.device, self.channels_last = device, channels_last
        self.wait_s = 0.0
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._in_flight: deque[Any] = deque()
        self._close: Callable[[], object] = lambda: None
        reader = _Reader(dataset)
        self._batches: Any = map(reader.__getitem__, draws)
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
            self._close = multiprocessing.util.Finalize(self, _stop_workers, [self._batches], exitpriority=10)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> MicroBatch:
        start = time.perf_counter()
        batch = next(self._batches)
        self.wait_s += time.perf_counter() - start
        if isinstance(batch, InputError):
            raise batch
        if self._copy_stream is not None:
            return MicroBatch(self._copy_ahead(batch.data, self._copy_stream), batch.draw)
        if self.device.type == "cpu" and not self.channels_last:
            return batch
        return MicroBatch(map_leaves(self._place, batch.data), batch.draw)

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
