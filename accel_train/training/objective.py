"""The loss of the one big batch, assembled from micro-batches."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from accel_train.errors import InputError
from accel_train.mean import Mean, Part, reciprocal
from accel_train.runtime.names import local
from accel_train.runtime.processes import Processes
from accel_train.task import Task, loss_terms


class Objective(nn.Module):
    """The module that Accelerate prepares. All networks run inside its forward, and the Task itself stays unwrapped."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task

    def forward(self, batch: Any, method: str | None = None) -> Any:
        if method is not None:  # a sharded model gathers its weights only in here
            return _Opaque(getattr(self.task, method)(batch))
        terms = loss_terms(self.task, batch)
        totals = [part.total for part in terms["loss"].parts]
        if torch.is_grad_enabled() and not any(total.requires_grad for total in totals):
            if all(part.count is None for part in terms["loss"].parts):
                raise InputError(
                    "the loss depends on no trainable parameter. Look for .detach(), .item(), no_grad or a freeze."
                )
            # An empty mask may well skip the networks, but DDP needs every rank to go through a backward pass.
            anchor = next(parameter for parameter in self.parameters() if parameter.requires_grad)
            totals[0] = totals[0] + 0 * anchor.flatten()[0]
        return totals, _Opaque(terms)


class _Opaque:
    """Hides a value from DDP, which takes every tensor that a forward pass returns for part of the loss."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Counts(NamedTuple):
    """What a Task's `counts` said: for this micro-batch, and summed over the whole batch."""

    names: tuple[Any, ...]
    here: Tensor
    whole: Tensor


def declared_counts(task: Task, batch: Any, device: torch.device) -> tuple[tuple[Any, ...], Tensor]:
    declared = task.counts(batch)  # type: ignore[operator]
    if not isinstance(declared, Mapping):
        several = isinstance(declared, tuple | list) or getattr(declared, "ndim", 0) == 1
        declared = dict(enumerate(declared if several else [declared]))
    if not declared or any(isinstance(count, Tensor) and count.numel() != 1 for count in declared.values()):
        raise InputError("counts(batch) must return one scalar for each Mean in the loss, such as valid.sum()")
    return tuple(declared), torch.stack([on_device(count, device) for count in declared.values()])


def on_device(value: Tensor | float, device: torch.device) -> Tensor:
    """A float32 scalar, made without a copy from the host."""
    if isinstance(value, Tensor) and value.device.type == device.type:
        return value.detach().reshape(()).float()
    return torch.full((), float(value), device=device)


class Weigher:
    """Scales each micro-batch's loss so that the reduced gradient is that of the whole batch.

    A plain mean is weighted by its share of the samples. A Mean is divided by the count seen so far, and the gradients
    that have piled up are rescaled as that count grows: this needs no look ahead, and keeps fp16 gradients in range.
    Several Means cannot be treated so, as their gradients mix, and take their counts from the Task's `counts`.
    """

    def __init__(self, processes: Processes, batch_size: int) -> None:
        self.processes, self.batch_size = processes, batch_size
        # These two carry over between a step's micro-batches, so that CUDA graphs need them to stay in place.
        self._seen = torch.zeros((), device=processes.device)
        self._divisor = torch.zeros((), device=processes.device)
        self._is_counted = False

    def weigh(
        self,
        totals: list[Tensor],
        terms: dict[str, Mean],
        size: int,
        counts: Counts | None,
        first: bool,
        last: bool,
        parameters: Iterable[Tensor],
    ) -> tuple[Tensor, list[Tensor | float]]:
        """The scalar to back-propagate, and what each of the loss's counts was assumed to be, where one was."""
        parts = terms["loss"].parts
        counted = [part for part in parts if part.count is not None]
        ranks = self.processes.count  # DDP and FSDP average over ranks
        share = size * ranks / self.batch_size
        if counts is not None and counted:
            order = _match(counted, terms, counts.names)
            scales = iter(reciprocal(counts.whole[index]) * ranks * bool(size) for index in order)
            weights = [share if part.count is None else next(scales) for part in parts]
            scaled = [total * weight for total, weight in zip(totals, weights, strict=True)]
            return sum(scaled[1:], scaled[0]), [counts.here[index] for index in order]
        if counted and len(counted) < len(parts):
            raise unknown_counts("a Mean to a plain scalar, which is a mean over samples")
        if not first and bool(counted) != self._is_counted:
            raise InputError("the loss is a Mean for some micro-batches and a plain scalar for others. Use one form.")
        self._is_counted = bool(counted)
        if not counted:
            return totals[0] if share == 1 else totals[0] * share, []
        count = on_device(counted[0].count if size else 0.0, self._seen.device)  # type: ignore[arg-type]
        divisor = self._seen.copy_(count) if first else self._seen.add_(count)
        if last or self.processes.is_sharded:
            divisor = self.processes.sum(divisor) / ranks
        scale = reciprocal(divisor)
        if not first and (gradients := [local(p.grad) for p in parameters if p.grad is not None]):
            torch._foreach_mul_(gradients, self._divisor * scale)
        self._divisor.copy_(divisor)
        assumed: list[Any] = [counted[0].count] * len(counted) if len(counted) > 1 else []
        return sum(totals[1:], totals[0]) * (scale if size else 0.0), assumed


def unknown_counts(what: str) -> InputError:
    return InputError(
        f"the loss adds {what}. That needs the whole batch's counts before the backward pass: "
        "define counts(batch) on the Task, returning each Mean's count from the labels alone."
    )


def _match(counted: list[Part], terms: dict[str, Mean], names: tuple[Any, ...]) -> list[int]:
    """For each Mean in the loss, which declared count is its own: by the loss term of that name, or else in order."""
    by_name = {id(terms[n].parts[0].count): i for i, n in enumerate(names) if n in terms and len(terms[n].parts) == 1}
    if all(id(part.count) in by_name for part in counted):
        return [by_name[id(part.count)] for part in counted]
    if len(names) != len(counted):
        raise InputError(f"the loss adds {len(counted)} Means, but counts(batch) returned {len(names)} counts")
    return list(range(len(counted)))
