"""One pass over a dataset: every sample once, on any number of processes, with the generators left as they were."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Generic, NamedTuple, TypeVar

import torch

from accel_train.data.datasets import IndexedDataset
from accel_train.data.loader import Loader
from accel_train.data.order import Draw, evaluation_draws
from accel_train.data.reader import MicroBatch
from accel_train.data.seeds import seed_all, undisturbed
from accel_train.runtime.nested import map_tensors
from accel_train.runtime.processes import Processes

T = TypeVar("T")


class _Result(NamedTuple, Generic[T]):
    first_sample: int
    value: T


@dataclass(frozen=True)
class Pass:
    """Calls a function on batches, under autocast and without gradients. Every process must call the methods."""

    processes: Processes
    batch_size: int
    workers: int = 0
    channels_last: bool = False
    seed: int = 0

    def over(self, dataset: IndexedDataset, function: Callable[[MicroBatch], T]) -> list[T]:
        """The result for each batch, in dataset order and on the CPU. Every process gets all of them."""
        processes = self.processes
        draws = evaluation_draws(
            len(dataset), self.batch_size, processes.rank, processes.count, processes.is_sharded, self.seed
        )

        def my_share() -> list[_Result[T]]:
            return self._to_host(list(self._apply(dataset, draws, self.workers, function)))

        # A sharded model's forward pass has collectives, so its failure on one process cannot be shared.
        shares = processes.gather(my_share()) if processes.is_sharded else processes.together(my_share)
        return [result.value for result in sorted(chain(*shares), key=lambda result: result.first_sample)]

    def first(self, dataset: IndexedDataset, function: Callable[[MicroBatch], T]) -> T | None:
        """The result for the first batch, on the main process. The others help if they hold shards of the weights."""
        draws = islice(evaluation_draws(len(dataset), self.batch_size, 0, 1, False, self.seed), 1)
        results: list[_Result[T]] = []

        def make() -> None:
            results.extend(self._apply(dataset, draws, 0, function))

        if self.processes.is_sharded:
            make()
        else:
            self.processes.on_main(make)
        return results[0].value if self.processes.is_main else None

    def _apply(
        self, dataset: IndexedDataset, draws: Iterable[Draw], workers: int, function: Callable[[MicroBatch], T]
    ) -> Iterator[_Result[T]]:
        device = self.processes.device
        with undisturbed(device), Loader(dataset, draws, device, workers, self.channels_last) as loader:
            for batch in loader:
                seed_all(batch.draw.forward_seed, device)
                try:
                    with torch.no_grad(), self.processes.accelerator.autocast():
                        value = function(batch)
                except Exception as error:
                    error.add_note(f"This happened in the batch of evaluation samples {list(batch.draw.indices)}.")
                    raise
                if not batch.draw.is_padding:
                    yield _Result(batch.draw.indices[0], value)

    def _to_host(self, results: list[_Result[T]]) -> list[_Result[T]]:
        """With one wait for the device, however many there are."""
        device = self.processes.device
        copies = map_tensors(lambda tensor: tensor.to("cpu", non_blocking=True), results)
        if device.type != "cpu":
            torch.get_device_module(device).synchronize()
        return copies
