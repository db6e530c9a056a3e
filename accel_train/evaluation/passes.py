"""One pass over a dataset: every sample once, on any number of processes, with the generators left as they were."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, pairwise
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from accel_train.data.collating import MicroBatch
from accel_train.data.datasets import IndexedDataset, count_of, evaluation_groups
from accel_train.data.loader import Loader
from accel_train.data.order import MicroBatchSpec, evaluation_spec
from accel_train.data.reader import ReadOptions
from accel_train.data.seeds import seed_all, undisturbed
from accel_train.errors import InputError
from accel_train.runtime.buffers import take_main_buffers
from accel_train.runtime.collectives import Evenness, refusing_collectives
from accel_train.runtime.console import warn_once, with_progress
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.nested import map_tensors
from accel_train.runtime.snapshot import TaskSnapshot, affordable_frozen, in_mode

T = TypeVar("T")


class Result(NamedTuple, Generic[T]):
    """What the function made of a batch, and the dataset indices of that batch's samples."""

    samples: Sequence[int]
    value: T


@dataclass(frozen=True)
class Pass:
    """Calls a function on batches, under autocast and without gradients. Every process must call the methods.

    A pass that `is_trial` takes only each process's first batch, and on several processes the uneven last ones.
    """

    distributed: Distributed
    batch_size: int
    workers: int = 0
    channels_last: bool = False
    seed: int = 0
    options: ReadOptions = field(default_factory=ReadOptions)
    is_trial: bool = False
    stretch_size: int | None = None  # no batch crosses from one stretch of so many samples into the next
    activity: str | None = None  # what to call the pass, if it is to show its progress
    before_batch: Callable[[], None] = lambda: None  # may raise, to end the pass

    def stretches(self, dataset: IndexedDataset) -> list[Sequence[int]]:
        """Samples that may share a batch. The sources of a Mix, and the buckets of Buckets, are never mixed in one."""
        groups, size = list(evaluation_groups(dataset)), self.stretch_size
        if size is None:
            return groups
        # A single sample that is left over joins the stretch before it, as it has no other to meet.
        starts = [range(0, max(len(group) - 1, 1), size) for group in groups]
        return [
            group[first:stop]
            for group, firsts in zip(groups, starts, strict=True)
            for first, stop in pairwise([*firsts, len(group)])
        ]

    def batches(self, dataset: IndexedDataset) -> list[Sequence[int]]:
        """The samples of each batch."""
        size = self.batch_size
        return [each[first : first + size] for each in self.stretches(dataset) for first in range(0, len(each), size)]

    def over(self, dataset: IndexedDataset, function: Callable[[MicroBatch], T]) -> list[Result[T]]:
        """The result for each batch, on the CPU. Every process gets all, in the order of their first samples."""
        return sorted(self.each(dataset, function, rounds_at_once=None), key=lambda result: result.samples[0])

    def each(
        self, dataset: IndexedDataset, function: Callable[[MicroBatch], T], rounds_at_once: int | None = 1
    ) -> Generator[Result[T], None, None]:
        """The same results in the order of `batches`, with few held at once. In a round, each process takes a batch."""
        distributed, rounds = self.distributed, self._rounds(dataset)
        # A sharded model needs every process in every forward pass.
        mine = [one for one in rounds if distributed.rank < len(one) or distributed.is_sharded]
        evennesses = map(self._evenness, mine)
        message = (
            f"evaluation communicates between processes, but {count_of(dataset)} samples in batches of "
            f"{self.batch_size} do not divide evenly among {distributed.world_size}, so it would hang. "
            "Define an evaluate() that does not communicate, or choose an eval_batch_size that divides evenly."
        )

        def guarded(batch: MicroBatch) -> T:
            with refusing_collectives(next(evennesses), message):
                return function(batch)

        outcomes = self._apply(dataset, map(self._my_spec, mine), self.workers, guarded)
        if self.activity and distributed.is_main:
            outcomes = with_progress(outcomes, len(mine), f"{self.activity} {count_of(dataset):,} samples")

        def my_share() -> list[Result[T]]:
            return self._to_host([result for result in islice(outcomes, rounds_at_once) if result is not None])

        seen = 0
        with contextlib.closing(outcomes):
            for _ in range(0, len(rounds), rounds_at_once or len(rounds)):
                # A sharded model's forward pass has collectives, so its failure on one process cannot be shared.
                shares = distributed.gather(my_share()) if distributed.is_sharded else distributed.together(my_share)
                for result in chain(*shares):
                    seen += len(result.samples)
                    yield result
        self._note_dropped(count_of(dataset), seen)

    def _rounds(self, dataset: IndexedDataset) -> list[list[Sequence[int]]]:
        batches, count = self.batches(dataset), self.distributed.world_size
        rounds = [batches[first : first + count] for first in range(0, len(batches), count)]
        if self.is_trial:
            return rounds[:1] + [one for one in rounds[1:] if self._evenness(one) is not Evenness.EVEN][-1:]
        return rounds

    def _note_dropped(self, count: int, seen: int) -> None:
        if self.is_trial or seen == count:
            return
        if not seen:
            raise InputError("collate dropped every evaluation sample. Check that the files can be read.")
        if self.distributed.is_main:
            warn_once(f"collate dropped {count - seen} of {count} evaluation samples")

    def first(self, dataset: IndexedDataset, function: Callable[[MicroBatch], T], name: str) -> T | None:
        """The result for the first batch, on the main process. The others help if they hold shards of the weights."""
        specs = [evaluation_spec(self.batches(dataset)[0], self.seed)]
        results: list[Result[T]] = []

        def make() -> None:
            # In a worker if there are any: a file that this process opened would be shared by all later ones.
            results.extend(filter(None, self._apply(dataset, specs, min(self.workers, 1), function)))

        if self.distributed.is_sharded:
            make()
        else:
            self.alone(make, name)
        return results[0].value if results and self.distributed.is_main else None

    def alone(self, function: Callable[[], T], name: str) -> T:
        """Call a hook of the Task on the main process, and give all its result."""
        message = (
            f"{name}() runs on the main process alone, but it communicates with the others, which would hang. Leave "
            "that out. A torchmetrics object must be an attribute of the Task, unless it is updated here and has "
            "sync_on_compute=False."
        )

        def call() -> T:
            with refusing_collectives(Evenness.of([1], self.distributed.world_size), message):
                return function()

        return self.distributed.on_main(call)

    def _my_spec(self, one_round: list[Sequence[int]]) -> MicroBatchSpec:
        is_padding = self.distributed.rank >= len(one_round)
        return evaluation_spec(one_round[0 if is_padding else self.distributed.rank], self.seed, is_padding)

    def _evenness(self, one_round: list[Sequence[int]]) -> Evenness:
        return (
            Evenness.EVEN
            if self.distributed.is_sharded
            else Evenness.of(list(map(len, one_round)), self.distributed.world_size)
        )

    def _apply(
        self,
        dataset: IndexedDataset,
        specs: Iterable[MicroBatchSpec],
        workers: int,
        function: Callable[[MicroBatch], T],
    ) -> Generator[Result[T] | None, None, None]:
        """None stands for a batch that was only padding."""
        device = self.distributed.device
        with undisturbed(device), Loader(dataset, specs, device, workers, self.channels_last, self.options) as loader:
            for batch in loader:
                self.before_batch()
                seed_all(batch.spec.forward_seed, device)
                try:
                    with torch.no_grad(), self.distributed.accelerator.autocast():
                        value = function(batch)
                except Exception as error:
                    error.add_note(f"This happened in the batch of evaluation samples {list(batch.spec.indices)}.")
                    if isinstance(error, AttributeError) and error.name == "phase":
                        error.add_note('A run with phases sets it. On a Task that no run has had, set phase = "main".')
                    raise
                yield None if batch.spec.is_padding else Result(batch.spec.indices, value)

    def _to_host(self, results: list[Result[T]]) -> list[Result[T]]:
        """With one wait for the device, however many there are."""
        device = self.distributed.device
        if device.type == "cpu":
            return results
        copies = [Result(samples, map_tensors(_start_copy, value)) for samples, value in results]
        torch.get_device_module(device).synchronize()
        return copies


@contextlib.contextmanager
def evaluating(module: nn.Module, distributed: Distributed) -> Iterator[None]:
    """In eval mode, with the buffers that a checkpoint holds. All is put back afterwards. Every process must call this.

    That includes the frozen weights that a mode may change, as where eval mode merges a LoRA into them.
    """
    trained: list[Tensor] = [parameter for parameter in module.parameters() if parameter.requires_grad]
    own_modes = (child for child in module.modules() if type(child).train is not nn.Module.train)
    merged = [parameter for child in own_modes for parameter in child.parameters(recurse=False)]
    with (
        TaskSnapshot(module, [*merged, *affordable_frozen(module, trained)]),
        undisturbed(distributed.device),
        in_mode(module, training=False),
    ):
        take_main_buffers(module, distributed)
        yield


def dataset_order(results: Sequence[Result[T]]) -> Tensor | None:
    """What puts the joined rows of these results in dataset order. None if they are."""
    samples = torch.tensor([index for result in results for index in result.samples])
    return None if bool((samples.diff() > 0).all()) else samples.argsort()


def _start_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", non_blocking=True)
