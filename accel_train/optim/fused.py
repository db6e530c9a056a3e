"""Stepping a fused Adam or AdamW so that a flag on the device can call the update off."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from accel_train.optim.wrappers import parameters_of
from accel_train.runtime import compat
from accel_train.runtime.sharding import are_alike


class FusedStep:
    """Calls the kernel directly where `optimizer.step()` would do no more, which spares the host its checks."""

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self._one = torch.ones((), device=device)
        self._optimizer = optimizer
        self._is_plain = type(optimizer) in (Adam, AdamW) and are_alike(parameters_of(optimizer))

    def take_unless(self, skip: Tensor) -> None:
        optimizer = self._optimizer
        used = [[p for p in group["params"] if p.grad is not None] for group in optimizer.param_groups]
        states = [[optimizer.state.get(parameter, {}) for parameter in parameters] for parameters in used]
        have_moments = all(map(all, states))  # which torch makes at a parameter's first gradient
        if not (self._is_plain and have_moments) or compat.has_step_hooks(optimizer):
            compat.fused_step_unless(optimizer, skip)
            return
        skip = skip.float()
        if steps := [state["step"] for own_states in states for state in own_states]:
            compat.add_to_each(steps, self._one - skip)
        for group, parameters, own_states in zip(optimizer.param_groups, used, states, strict=True):
            if parameters:
                compat.adam_kernel_unless(group, parameters, own_states, skip)
