"""Deciding, on the device and on all processes alike, whether an update is skipped."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from accel_train.runtime.distributed import Distributed
from accel_train.training.readings import Verdict


class Judge:
    """Skips an update whose loss, gradient or buffers are non-finite anywhere.

    Each phase counts its own failures. After a step in which one reaches `max_failures` in a row, every update of
    every phase is skipped, until the host looks and stops the run.
    """

    def __init__(self, max_failures: int, failures_in_a_row: Mapping[str, int], distributed: Distributed) -> None:
        self.max_failures, self.distributed = max_failures, distributed
        counts = [float(min(count, max_failures - 1)) for count in failures_in_a_row.values()]
        self._failures = torch.tensor(counts, device=distributed.device)
        self._failures_of = dict(zip(failures_in_a_row, self._failures, strict=True))  # views
        self._has_halted = torch.zeros((), dtype=torch.bool, device=distributed.device)
        self._poison = torch.zeros((), device=distributed.device)  # NaN once a loss of this phase was not finite
        # Each operator is a kernel launch, and a Python number in one costs about as much again.
        self._zero, self._one, self._limit = torch.tensor([0.0, 1.0, max_failures], device=distributed.device)

    def begin_step(self) -> None:
        worst = self._failures.max() if len(self._failures_of) > 1 else next(iter(self._failures_of.values()))
        torch.ge(worst, self._limit, out=self._has_halted)

    def begin_phase(self) -> None:
        self._poison.zero_()

    def note(self, loss: Tensor) -> None:
        self._poison.addcmul_(self._zero, loss.detach())

    def own_poison(self, spoiled_buffers: list[Tensor]) -> Tensor:
        """NaN if a loss of this process was non-finite or any of these flags is true, and else zero."""
        for is_spoiled in spoiled_buffers:
            self._poison.masked_fill_(is_spoiled.to(self.distributed.device), torch.nan)
        return self._poison

    def decide(self, phase: str, grad_norm: Tensor, poison: Tensor) -> Verdict[Tensor]:
        """`poison` is that of all processes together."""
        has_halted, failures_in_a_row = self._has_halted, self._failures_of[phase]
        skip = poison.addcmul(self._zero, grad_norm).isnan() | has_halted
        has_failed = skip
        if (scaler := self.distributed.accelerator.scaler) is not None:
            # An overflow of the scaled gradients alone is how fp16 finds its scale.
            scale_is_spent = scaler.scale(torch.ones_like(poison)) <= 1
            has_failed = skip & (poison.isnan() | has_halted | scale_is_spent)
        failures_in_a_row.add_(self._one).mul_(has_failed)
        return Verdict(grad_norm, skip, failures_in_a_row.clone())
