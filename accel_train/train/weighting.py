"""Weighting each micro-batch's loss, so that the gradients add up to that of the one big batch."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel_train.data.collating import MicroBatch
from accel_train.data.order import Plan
from accel_train.errors import InputError
from accel_train.losses.formula import evaluate, sums
from accel_train.losses.routes import TracedLoss
from accel_train.mean import Mean, Part, on_device, reciprocal
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.foreach import multiply_each
from accel_train.runtime.sharding import local
from accel_train.task import Task


class Counts(NamedTuple):
    """What a Task's `counts` said, by name or by position: for this micro-batch, and for the batch."""

    names: tuple[str | int, ...]
    here: Tensor
    in_batch: Tensor
    samples_in_batch: Tensor  # fewer than the batch size, if `collate` drops some


def declares_counts(task: Task) -> bool:
    return inspect.isroutine(getattr(task, "counts", None))  # it is a likely name for a buffer too


def with_counts(task: Task, batch: Iterable[MicroBatch], distributed: Distributed) -> list[tuple[MicroBatch, Counts]]:
    """Ask the Task for the counts of all of this process's micro-batches. Every process must call this."""
    micro_batches = list(batch)
    declared = [_declared_counts(task, data) for data, _ in micro_batches]
    each = [torch.stack([on_device(count, distributed.device) for count in counts.values()]) for counts in declared]
    without_padding = [here * bool(spec.size) for here, (_, spec) in zip(each, micro_batches, strict=True)]
    samples = on_device(sum(spec.size for _, spec in micro_batches), distributed.device)
    totals = distributed.sum(torch.cat([torch.stack(without_padding).sum(0), samples[None]]))
    return [
        (micro_batch, Counts(tuple(counts), here, totals[:-1], totals[-1]))
        for micro_batch, counts, here in zip(micro_batches, declared, each, strict=True)
    ]


def _declared_counts(task: Task, data: Any) -> Mapping[str | int, Tensor | float]:
    declared = task.counts(data)  # type: ignore[operator]
    if not isinstance(declared, Mapping):
        is_several = isinstance(declared, tuple | list) or getattr(declared, "ndim", 0) == 1
        declared = dict(enumerate(declared if is_several else [declared]))
    if not declared or any(isinstance(count, Tensor) and count.numel() != 1 for count in declared.values()):
        raise InputError("counts(batch) must return one scalar for each Mean in the loss, such as valid.sum()")
    return declared


class LossWeighter:
    """Scales the losses of one step's micro-batches. The Accelerator then averages over them and over the processes."""

    def __init__(self, parameters: list[Tensor], plan: Plan, distributed: Distributed) -> None:
        self.parameters, self.batch_size, self.distributed = parameters, plan.batch_size, distributed
        self._averaged_over = len(plan.assignments) * distributed.world_size
        # These two carry over between micro-batches, and CUDA graphs need them to stay in place.
        self._count_so_far, self._divisor = (torch.zeros((), device=distributed.device) for _ in range(2))
        self._one = torch.ones((), device=distributed.device)

    def reset(self) -> None:
        """Begin a step."""
        self._count_so_far.zero_()
        self._divisor.fill_(1)

    def by_shares(
        self, terms: dict[str, Mean], size: int, counts: Counts | None
    ) -> tuple[Tensor, dict[int, Tensor | float]]:
        """The loss of a micro-batch of `size` samples, with each Mean divided by its count in `counts`.

        Also returns what `counts` said of this micro-batch, by position in the loss, to be checked later.
        """
        if counts is None:
            share = self._share(size)
            return terms["loss"].value if share == 1 else terms["loss"].value * share, {}
        own_count, weighted = _match(terms, counts.names), []
        for position, (total, _) in enumerate(terms["loss"].parts):
            if position in own_count:
                weighted.append(
                    total * (reciprocal(counts.in_batch[own_count[position]]) * self._averaged_over * bool(size))
                )
            else:
                weighted.append(total * (self._share(size) * self._shortfall(counts.samples_in_batch)))
        assumed: dict[int, Tensor | float] = {position: counts.here[index] for position, index in own_count.items()}
        return sum(weighted[1:], weighted[0]), assumed

    def by_running_count(self, traced: TracedLoss, loss: Mean, size: int) -> Tensor:
        """The loss divided by the count seen so far. The gradients that have piled up are brought to the same scale.

        This needs no look ahead. Only fp16 and sharding need it in every pass: otherwise totals pile up undivided until
        the last. Every process must call this, whatever its loss.
        """
        distributed, denominator = self.distributed, traced.denominator if traced.has_one_count else None
        leaves = sums(denominator)
        count = self._count_so_far.add_(on_device(leaves[0].value if leaves and size else 0.0, distributed.device))
        reduces = distributed.world_size > 1 and (distributed.accelerator.sync_gradients or distributed.is_sharded)
        if reduces:
            distributed.watchdog.arrive()
        count = distributed.sum(count) if reduces else count
        if denominator is None:  # a bare sum, or a loss that will take another route
            return loss.value * (self._averaged_over * bool(size))
        undivided = evaluate(traced.formulas["loss"], {denominator: self._one}).reshape(())
        if not (reduces or distributed.accelerator.sync_gradients or distributed.accelerator.scaler):
            return undivided * (self._averaged_over * bool(size))
        so_far = count if reduces else count * distributed.world_size
        divisor = on_device(evaluate(denominator, {leaves[0]: so_far}), distributed.device)
        self._rescale(self._divisor * (scale := reciprocal(divisor)))
        self._divisor.copy_(divisor)
        return undivided * (scale * (self._averaged_over * bool(size)))

    def make_up_for_dropped(self, samples: int) -> None:
        """After a step's last micro-batch, given how many samples this process had. Every process must call this."""
        if self.distributed.world_size > 1 or samples < self.batch_size:
            self._rescale(self._shortfall(self.distributed.sum(on_device(samples, self.distributed.device))))

    def _shortfall(self, samples: Tensor) -> Tensor:
        """The batch size over the number of samples that the batch really had: exactly 1 if it had all."""
        return torch.full_like(samples, self.batch_size) / samples.clamp(min=1)

    def _rescale(self, factor: Tensor) -> None:
        if gradients := [local(p.grad) for p in self.parameters if p.grad is not None]:
            multiply_each(gradients, factor)

    def _share(self, size: int) -> float:
        return size * self._averaged_over / self.batch_size


def _match(terms: dict[str, Mean], names: tuple[str | int, ...]) -> dict[int, int]:
    """For the position of each Mean in the loss, that of its declared count: by a term's name, or else in order."""
    counted: dict[int, Part] = {i: part for i, part in enumerate(terms["loss"].parts) if part.count is not None}
    by_identity = {}
    for index, name in enumerate(names):
        if isinstance(name, str) and name in terms and len(terms[name].parts) == 1:
            by_identity[id(terms[name].parts[0].count)] = index
    if all(id(part.count) in by_identity for part in counted.values()):
        return {position: by_identity[id(part.count)] for position, part in counted.items()}
    if len(names) != len(counted):
        raise InputError(f"the loss adds {len(counted)} Means, but counts(batch) returned {len(names)} counts")
    return {position: index for index, position in enumerate(counted)}
