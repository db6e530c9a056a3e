"""Deciding, on the device and on all processes alike, whether an update is skipped."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from accel_train.runtime.distributed import Distributed
from accel_train.train.metrics import SkipDecision


class NonFiniteGuard:
    """Skips an update whose loss, gradient or buffers are non-finite on any process.

    Each phase counts its own failures. After a step in which one reaches `max_failures` in a row, every update of
    every phase is skipped, until the host reads the decisions back and stops the run.
    """

    def __init__(self, max_failures: int, distributed: Distributed) -> None:
        self._max_failures, self._distributed = max_failures, distributed
        self._failures: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=distributed.device))
        self._has_halted = torch.zeros((), dtype=torch.bool, device=distributed.device)

    def resume(self, phase: str, failures_in_a_row: int) -> None:
        """Go on from a checkpoint's count, with at least one more try."""
        self._failures[phase].fill_(min(failures_in_a_row, self._max_failures - 1))

    def begin_step(self) -> None:
        for failures in self._failures.values():
            self._has_halted |= failures >= self._max_failures

    def decide(
        self,
        phase: str,
        loss: Tensor,
        buffer_flags: list[Tensor],
        grad_norm: Tensor,
        try_update: Callable[[], bool] | None = None,
    ) -> SkipDecision[Tensor]:
        """Every process must call this, with its own loss and flags, and gets the same answer.

        `try_update` makes an update that can still fail, and is called unless that is skipped anyway.
        """
        device, scaler = self._distributed.device, self._distributed.accelerator.scaler
        nonfinite_flag = (loss - loss).to(device, torch.float32)  # NaN or zero
        for flag in buffer_flags:
            nonfinite_flag.masked_fill_(flag.to(device), torch.nan)
        nonfinite_flag = self._distributed.sum(nonfinite_flag)
        skip = has_failed = (nonfinite_flag * grad_norm).isnan() | self._has_halted  # zero times infinity is NaN
        if try_update is not None and not skip and not try_update():
            skip = has_failed = ~skip
        if scaler is not None:
            # An overflow of the scaled gradients alone is how fp16 finds its scale.
            scale_is_spent = scaler.scale(torch.ones_like(nonfinite_flag)) <= 1
            has_failed = skip & (nonfinite_flag.isnan() | self._has_halted | scale_is_spent)
        self._failures[phase] = (self._failures[phase] + 1) * has_failed
        return SkipDecision(grad_norm, skip, self._failures[phase])
