"""Exponential moving averages of weights."""

from weakref import WeakSet

import torch
from torch import Tensor, nn

from accel_train.errors import InputError, abridged
from accel_train.runtime.compat import lerp_each
from accel_train.runtime.console import warn
from accel_train.runtime.names import named_parameters, named_tensors
from accel_train.runtime.sharding import local

_checked: WeakSet[nn.Module] = WeakSet()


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
        _warn_if_too_coarse(target, averages, weight)
        lerp_each(averages, learned, weight)


def _warn_if_too_coarse(target: nn.Module, averages: list[Tensor], weight: Tensor | float) -> None:
    """An update that is small beside the gap between two 16-bit numbers is rounded away."""
    if target in _checked:
        return
    for dtype in {average.dtype for average in averages} & {torch.bfloat16, torch.float16}:
        if not isinstance(weight, Tensor) and not 0 < weight < 16 * torch.finfo(dtype).eps:
            return  # a later call may have a higher momentum
        warn(
            f"an average in {dtype} barely moves, as its updates are rounded away. Keep it in float32: average.float()"
        )
    _checked.add(target)
