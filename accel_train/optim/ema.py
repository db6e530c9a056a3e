"""Exponential moving averages of weights."""

import torch
from torch import Tensor, nn

from accel_train.errors import InputError, abridged
from accel_train.runtime.compat import lerp_each
from accel_train.runtime.names import named_parameters, named_tensors
from accel_train.runtime.sharding import local


@torch.no_grad()
def ema_update(target: nn.Module, source: nn.Module, momentum: float | Tensor, *, buffers: bool = True) -> None:
    """target ← momentum · target + (1 − momentum) · source, by name, with no host read.

    Args:
        target: the average, which is changed in place.
        source: a module with the same tensors.
        momentum: from 0 to 1, as a number or a device scalar.
        buffers: also average float buffers, and copy other buffers.

    Example:
        >>> import torch, accel_train as at
        >>> average, net = torch.nn.PReLU(init=0.0), torch.nn.PReLU(init=1.0)
        >>> at.ema_update(average, net, momentum=0.75)
        >>> average.weight.item()
        0.25
    """
    targets, sources = (named_tensors(m) if buffers else named_parameters(m, aliases=True) for m in (target, source))
    if odd := [name for name in targets | sources if name not in targets or name not in sources]:
        raise InputError(f"ema_update needs two modules with the same tensors, but only one has {abridged(odd)}")
    if not isinstance(momentum, Tensor) and not 0 <= momentum <= 1:
        raise InputError(f"ema_update's momentum must lie between 0 and 1, not {momentum}")
    weight = 1.0 - momentum
    pairs = {tensor: sources[name] for name, tensor in targets.items()}  # a tied tensor moves once
    averages, learned = [], []
    for old, new in pairs.items():
        is_learned = new.requires_grad
        old, new = local(old), local(new).to(old.dtype)
        if is_learned:
            averages.append(old)
            learned.append(new)
        elif old.is_floating_point():  # a mask may hold infinities, and between two of those lies NaN
            old.copy_(torch.where(old == new, old, old.lerp(new, weight)))
        else:
            old.copy_(new)
    if learned:
        lerp_each(averages, learned, weight)
