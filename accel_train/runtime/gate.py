"""Calling a function so that a flag on the device decides whether its writes to parameters stay."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from accel_train.runtime import compat
from accel_train.runtime.nested import tensors
from accel_train.runtime.sharding import is_sharded, local

_ADDRESS = operator.methodcaller("data_ptr")


class Gate:
    """Stands before some parameters."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self._parameters = parameters
        self._movable = [parameter for parameter in parameters if not is_sharded(parameter)]
        self._homes: list[Tensor] = []  # which keep their memory, should `parameter.data = ...` move them
        self._addresses: list[int] = []

    @torch.no_grad()
    def call_unless(self, skip: Tensor, function: Callable[[], object]) -> None:
        """Call a function so that it changes none of the parameters if the device flag `skip` is true."""
        if self._have_moved():
            self._homes = [parameter.data for parameter in self._movable]
            self._addresses = list(map(_ADDRESS, self._homes))
        with _Undoing(self._parameters, self._homes, skip):
            function()
        if self._have_moved():
            self._bring_home(skip)

    def _have_moved(self) -> bool:
        return list(map(_ADDRESS, self._movable)) != self._addresses

    def _bring_home(self, skip: Tensor) -> None:
        for parameter, home in zip(self._movable, self._homes, strict=True):
            if parameter.data_ptr() != home.data_ptr() and parameter.shape == home.shape:  # the caller notices others
                parameter.data = home.copy_(torch.where(skip, home, parameter))


class _Undoing(compat.OperatorMode):
    """Undoes writes to the parameters' memory where `skip` is true."""

    def __init__(self, parameters: list[nn.Parameter], homes: list[Tensor], skip: Tensor) -> None:
        super().__init__()
        self._parameters, self._homes, self.skip = parameters, homes, skip
        self._is_sharded = len(homes) < len(parameters)

    @functools.cached_property
    def storages(self) -> set[int]:
        """A plain EMA never asks for them."""
        return set(map(_storage, [*self._homes, *filter(is_sharded, self._parameters)]))

    def __torch_dispatch__(self, func: compat.Operator, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        if func in (compat.LERP_EACH_BY_TENSORS, compat.LERP_EACH_BY_NUMBER):
            self._average(*args)
            return None
        written = tensors(compat.written_arguments(func, args, kwargs))
        guarded = [local(tensor) for tensor in written if _storage(tensor) in self.storages]
        before = [tensor.clone() for tensor in guarded]
        result = func(*args, **kwargs)
        for tensor, old in zip(guarded, before, strict=True):
            tensor.copy_(torch.where(self.skip, old, tensor))
        return result

    def _average(self, targets: list[Tensor], sources: list[Tensor], weight: Sequence[Tensor] | float) -> None:
        """An EMA is called off by a weight of zero, with no copy of the model."""
        if self._is_sharded:
            targets, sources = list(map(local, targets)), list(map(local, sources))
        if not isinstance(weight, Sequence):
            compat.lerp_each(targets, sources, torch.where(self.skip, 0.0, weight))
            return
        gated = {each: local(torch.where(self.skip, 0.0, each)) for each in set(weight)}
        compat.lerp_each(targets, sources, [gated[each] for each in weight])


def _storage(tensor: Tensor) -> int:
    return local(tensor).untyped_storage().data_ptr()
