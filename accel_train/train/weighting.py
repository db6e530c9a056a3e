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
from accel_train.mean import Mean, Part, on_device, reciprocal
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.foreach import multiply_each
from accel_train.runtime.sharding import local
from accel_train.task import Task
from accel_train.train.objective import Losses


class Counts(NamedTuple):
    """What a Task's `counts` said, by name or by position: for this micro-batch, and for the batch."""

    names: tuple[str | int, ...]
    here: Tensor
    in_batch: Tensor
    samples_in_batch: Tensor  # fewer than the batch size, if `collate` drops some


class WeightedLoss(NamedTuple):
    """The scalar to back-propagate. The assumed counts go by position in the loss, and are checked later."""

    value: Tensor
    assumed_counts: dict[int, Tensor | float]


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
    """Scales the losses of one step's micro-batches. The Accelerator then averages over them and over the processes.

    A plain mean is weighted by its share of the samples. A Mean is divided by the count seen so far, and the gradients
    that have piled up are rescaled as that count grows: this needs no look ahead, and keeps fp16 gradients in range.
    Several Means cannot be treated so, as their gradients mix, and take their counts from the Task's `counts`.
    """

    def __init__(self, parameters: list[Tensor], plan: Plan, distributed: Distributed) -> None:
        self.parameters, self.batch_size, self.distributed = parameters, plan.batch_size, distributed
        self._window = len(plan.assignments)
        self._averaged_over = self._window * distributed.world_size
        # These two carry over between micro-batches, and CUDA graphs need them to stay in place.
        self._running = torch.zeros(2, device=distributed.device)
        self._count_so_far, self._divisor = self._running
        self._is_plain = False  # whether the latest loss was weighted by its share of the samples alone
        self._has_counts: bool | None = None  # as the step's earlier micro-batches had it

    def reset(self) -> None:
        """Begin a step."""
        self._running.zero_()
        self._has_counts = None

    def weigh(self, losses: Losses, size: int, counts: Counts | None, reduces: bool) -> WeightedLoss:
        """The loss of a micro-batch of `size` samples. With `reduces`, every process must call this."""
        parts = losses.terms["loss"].parts
        counted = {position: part.count for position, part in enumerate(parts) if part.count is not None}
        self._is_plain = not counted
        if counted and counts is not None:
            return self._by_declared_counts(losses, size, counts)
        if 0 < len(counted) < len(parts):
            raise unknown_counts("a Mean to a plain scalar, which is a mean over samples")
        if self._has_counts not in (None, bool(counted)):
            raise InputError("the loss is a Mean for some micro-batches and a plain scalar for others. Use one form.")
        self._has_counts = bool(counted)
        if not counted:
            share = self._share(size)
            return WeightedLoss(losses.totals[0] if share == 1 else losses.totals[0] * share, {})
        scale = self._running_scale(counted[0] if size else 0.0, reduces)
        assumed = dict.fromkeys(counted, counted[0]) if len(counted) > 1 else {}
        return WeightedLoss(_sum(losses.totals) * (scale * self._window if size else 0.0), assumed)

    def make_up_for_dropped(self, samples: int) -> None:
        """After a step's last micro-batch, given how many samples this process had. Every process must call this."""
        if self._is_plain and (self.distributed.world_size > 1 or samples < self.batch_size):
            self._rescale(self._shortfall(self.distributed.sum(on_device(samples, self.distributed.device))))

    def _shortfall(self, samples: Tensor) -> Tensor:
        """The batch size over the number of samples that the batch really had: exactly 1 if it had all."""
        return torch.full_like(samples, self.batch_size) / samples.clamp(min=1)

    def _rescale(self, factor: Tensor) -> None:
        if gradients := [local(p.grad) for p in self.parameters if p.grad is not None]:
            multiply_each(gradients, factor)

    def _share(self, size: int) -> float:
        return size * self._averaged_over / self.batch_size

    def _by_declared_counts(self, losses: Losses, size: int, counts: Counts) -> WeightedLoss:
        own_count = _match(losses.terms, counts.names)
        weighted = []
        for position, total in enumerate(losses.totals):
            if position in own_count:
                scale = reciprocal(counts.in_batch[own_count[position]]) * self._averaged_over * bool(size)
                weighted.append(total * scale)
            else:
                weighted.append(total * (self._share(size) * self._shortfall(counts.samples_in_batch)))
        return WeightedLoss(_sum(weighted), {position: counts.here[index] for position, index in own_count.items()})

    def _running_scale(self, count: Tensor | float, reduces: bool) -> Tensor | float:
        """One over the count so far. The gradients that have piled up are brought to the same scale."""
        divisor = self._count_so_far.add_(on_device(count, self.distributed.device))
        if reduces:
            divisor = self.distributed.sum(divisor) / self.distributed.world_size
        scale = reciprocal(divisor)
        self._rescale(self._divisor * scale)
        self._divisor.copy_(divisor)
        return scale


def unknown_counts(what: str) -> InputError:
    return InputError(
        f"the loss adds {what}. That needs the whole batch's counts before the backward pass: "
        "define counts(batch) on the Task, returning each Mean's count from the labels alone."
    )


def _sum(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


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
