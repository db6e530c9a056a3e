"""Exponential moving averages of weights."""

from typing import Any

import torch
from torch import Tensor, nn

from accel_train.errors import InputError, abridged
from accel_train.runtime.names import local, named_parameters, named_tensors


@torch.no_grad()
def ema_update(target: nn.Module, source: nn.Module, momentum: float | Tensor, *, buffers: bool = True) -> None:
    """target ← momentum · target + (1 − momentum) · source, by name, with no host read.

    Float buffers are averaged too and other buffers copied, unless `buffers` is false.
    """
    targets, sources = (named_tensors(m) if buffers else named_parameters(m, aliases=True) for m in (target, source))
    if odd := [name for name in targets | sources if name not in targets or name not in sources]:
        raise InputError(f"ema_update needs two modules with the same tensors, but only one has {abridged(odd)}")
    if not isinstance(momentum, Tensor) and not 0 <= momentum <= 1:
        raise InputError(f"ema_update's momentum must lie between 0 and 1, not {momentum}")
    weight: Any = 1.0 - momentum
    pairs = {tensor: sources[name] for name, tensor in targets.items()}  # a tied tensor moves once
    learned = [(local(old), local(new).to(old.dtype)) for old, new in pairs.items() if new.requires_grad]
    if learned:
        weights = [weight] * len(learned) if isinstance(weight, Tensor) else weight
        torch._foreach_lerp_([old for old, _ in learned], [new for _, new in learned], weights)
    for old, new in ((local(old), local(new).to(old.dtype)) for old, new in pairs.items() if not new.requires_grad):
        # A mask may hold infinities, and between two of those lies NaN.
        old.copy_(torch.where(old == new, old, old.lerp(new, weight)) if old.is_floating_point() else new)
