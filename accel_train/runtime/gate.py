"""Calling a function so that a flag on the device decides whether its writes to parameters stay."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from accel_train.runtime import compat
from accel_train.runtime.nested import tensors
from accel_train.runtime.sharding import is_sharded, local


@torch.no_grad()
def call_unless(skip: Tensor, function: Callable[[], object], parameters: list[nn.Parameter]) -> None:
    """Call a function so that it changes none of these parameters if the device flag `skip` is true."""
    homes = [parameter.data for parameter in parameters]
    with _Gate({_storage(home) for home in homes}, skip):
        function()
    for parameter, home in zip(parameters, homes, strict=True):
        has_moved = not is_sharded(parameter) and parameter.data_ptr() != home.data_ptr()  # `parameter.data = ...`
        if has_moved and parameter.shape == home.shape:  # another shape is for the caller to notice
            parameter.data = home.copy_(torch.where(skip, home, parameter))


class _Gate(compat.OperatorMode):
    """Undoes writes to the given storages where `skip` is true."""

    def __init__(self, storages: set[int], skip: Tensor) -> None:
        super().__init__()
        self.storages, self.skip = storages, skip

    def __torch_dispatch__(self, func: compat.Operator, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        if func in (compat.LERP_EACH_BY_TENSORS, compat.LERP_EACH_BY_NUMBER):
            targets, sources, weight = args
            self._average(targets, sources, weight if isinstance(weight, list | tuple) else [weight] * len(targets))
            return None
        written = tensors(compat.written_arguments(func, args, kwargs))
        guarded = [local(tensor) for tensor in written if _storage(tensor) in self.storages]
        before = [tensor.clone() for tensor in guarded]
        result = func(*args, **kwargs)
        for tensor, old in zip(guarded, before, strict=True):
            tensor.copy_(torch.where(self.skip, old, tensor))
        return result

    def _average(self, targets: list[Tensor], sources: list[Tensor], weights: Sequence[Tensor | float]) -> None:
        """An EMA is called off by a weight of zero, with no copy of the model."""
        gated: dict[int, Tensor] = {}
        for target, source, weight in zip(targets, sources, weights, strict=True):
            if id(weight) not in gated:
                gated[id(weight)] = local(torch.where(self.skip, 0.0, weight))
            local(target).lerp_(local(source), gated[id(weight)])


def _storage(tensor: Tensor) -> int:
    return local(tensor).untyped_storage().data_ptr()
