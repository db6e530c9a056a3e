"""Putting a module's buffers back as they were: whatever their shape or view, and also if they were replaced."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from accel_train.runtime.compat import own_buffers, refill

Table = dict[str, Tensor | None]


def writable(tensor: Tensor) -> Tensor:
    """A dense tensor's own memory, each value once. Writes to it are hidden from autograd and from `write_count`."""
    view = tensor.data
    if view.is_contiguous():
        return view
    for dim, stride in enumerate(view.stride()):
        if stride == 0:  # broadcast
            view = view.narrow(dim, 0, 1)
    return view


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor)


class Kept(NamedTuple):
    """A buffer, an alias that keeps its memory and shape even if the buffer is resized, and a copy of its values."""

    buffer: Tensor
    alias: Tensor
    values: Tensor

    @classmethod
    def of(cls, buffer: Tensor) -> Kept:
        return cls(buffer, buffer.data, (writable(buffer) if is_dense(buffer) else buffer.data).clone())

    def restore(self) -> None:
        if not is_dense(self.buffer):
            self.buffer.detach().copy_(self.values)
            return
        if not has_same_form(self.buffer, self.alias):
            self.buffer.data = self.alias
        writable(self.buffer).copy_(self.values)


def has_same_form(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and a.device == b.device and a.layout == b.layout


@contextlib.contextmanager
def buffers_put_back(module: nn.Module, is_constant: Callable[[Tensor], bool] = lambda _: False) -> Iterator[None]:
    """Leave every buffer as it was found. This copies each one that is not known to be constant."""
    tables = [(own_buffers(owner), dict(own_buffers(owner))) for owner in module.modules()]
    kept = [Kept.of(buffer) for buffer in module.buffers() if not (nn.parameter.is_lazy(buffer) or is_constant(buffer))]
    try:
        yield
    finally:
        for table, entries in tables:
            refill(table, entries)
        for buffer in kept:
            buffer.restore()


class BuffersOfThen:
    """Each time this is entered, a module has copies of the buffers that it had when this was built.

    `constant_value(buffer)` returns how to get that value later, for a buffer that need not be copied now, or None.
    """

    def __init__(self, module: nn.Module, constant_value: Callable[[Tensor], Callable[[], Tensor] | None]) -> None:
        self._tables = [table for table in map(own_buffers, module.modules()) if table]
        self._then = [dict(table) for table in self._tables]
        self._values = {buffer: constant_value(buffer) or buffer.detach().clone().clone for buffer in module.buffers()}
        self._now: list[Table] = []

    def __enter__(self) -> None:
        copies = {buffer: value() for buffer, value in self._values.items()}
        self._now = [dict(table) for table in self._tables]
        for table, entries in zip(self._tables, self._then, strict=True):
            refill(table, {name: None if buffer is None else copies[buffer] for name, buffer in entries.items()})

    def __exit__(self, *_: object) -> None:
        for table, entries in zip(self._tables, self._now, strict=True):
            refill(table, entries)
