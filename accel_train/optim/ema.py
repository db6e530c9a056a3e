"""Exponential moving averages of weights."""

from __future__ import annotations

import operator
import weakref
from typing import NamedTuple

import torch
from torch import Tensor, nn

from accel_train.errors import InputError, abridged
from accel_train.runtime.compat import lerp_each, own_buffers, own_members
from accel_train.runtime.console import warn
from accel_train.runtime.listing import Listing
from accel_train.runtime.names import named_parameters, named_tensors
from accel_train.runtime.sharding import is_sharded, local

_TRAITS = operator.attrgetter("dtype", "requires_grad")
_checked: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_pairings: weakref.WeakKeyDictionary[nn.Module, _Pairing] = weakref.WeakKeyDictionary()  # by target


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
    pairing = _pairings.get(target)
    if pairing is None or not pairing.holds_for(source, buffers):
        pairing = _pairings[target] = _Pairing(target, source, buffers)
    if not isinstance(momentum, Tensor) and not 0 <= momentum <= 1:
        raise InputError(f"ema_update's momentum must lie between 0 and 1, not {momentum}")
    weight = 1.0 - momentum
    for old, new in zip(*pairing.ready(pairing.others), strict=True):
        if old.is_floating_point():  # a mask may hold infinities, and between two of those lies NaN
            old.copy_(torch.where(old == new, old, old.lerp(new, weight)))
        else:
            old.copy_(new)
    averages, learned = pairing.ready(pairing.learned)
    if learned:
        _warn_if_too_coarse(target, averages, weight)
        lerp_each(averages, learned, weight)


class _Pairs(NamedTuple):
    targets: list[Tensor]
    sources: list[Tensor]


class _Pairing:
    """The tensors of two modules, matched by name. That takes far longer than an update, so it is remembered."""

    def __init__(self, target: nn.Module, source: nn.Module, buffers: bool) -> None:
        targets, sources = (
            named_tensors(module) if buffers else named_parameters(module, aliases=True) for module in (target, source)
        )
        if odd := [name for name in targets | sources if name not in targets or name not in sources]:
            raise InputError(f"ema_update needs two modules with the same tensors, but only one has {abridged(odd)}")
        pairs = {tensor: sources[name] for name, tensor in targets.items()}  # a tied tensor moves once
        self.learned, self.others = _Pairs([], []), _Pairs([], [])
        for old, new in pairs.items():
            kind = self.learned if new.requires_grad else self.others
            kind.targets.append(old)
            kind.sources.append(new)
        self._are_ready = all(
            old.dtype == new.dtype and not is_sharded(old) and not is_sharded(new) for old, new in pairs.items()
        )

        modules = [*target.modules(), *source.modules()]
        self._source, self._has_buffers = weakref.ref(source), buffers
        self._listing = Listing([table for module in modules for table in (*own_members(module), own_buffers(module))])
        self._tensors = [*pairs, *pairs.values()]
        self._traits = list(map(_TRAITS, self._tensors))

    def holds_for(self, source: nn.Module, buffers: bool) -> bool:
        is_same_call = self._source() is source and self._has_buffers == buffers
        return is_same_call and self._listing.is_current() and list(map(_TRAITS, self._tensors)) == self._traits

    def ready(self, pairs: _Pairs) -> _Pairs:
        """This process's shards, with the sources in the targets' dtypes."""
        if self._are_ready:
            return pairs
        sources = [local(new).to(old.dtype) for old, new in zip(*pairs, strict=True)]
        return _Pairs(list(map(local, pairs.targets)), sources)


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
