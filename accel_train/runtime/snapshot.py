"""Capturing what a forward pass or a change of mode can alter in a module, and putting it back."""

from __future__ import annotations

import copy
import logging
import operator
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from types import ModuleType
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from accel_train.runtime.foreach import copy_each
from accel_train.runtime.names import MODULE_BOOKKEEPING, all_members, members

_SET_BY_THE_TRAINER = {"sample_indices", "init_args", "scheduled"}
_CONTAINERS = (list, dict, set, deque, defaultdict, OrderedDict)
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_PACKED_BYTES = 2**18  # buffers up to this size share one copy, and so one kernel launch
# How far a module's attributes are searched for state.
_DEPTH = 3
_MAX_MEMBERS = 256
_MAX_VALUES = 2**24


class TaskSnapshot:
    """A module's state as it is now. As a context manager, it restores that state on exit.

    It always covers the buffers, persistent or not, also where they are later added, replaced or resized.

    Args:
        module: the root of the modules to cover.
        attributes: also cover modes, submodules, and the numbers, tensors, arrays and random generators that the
            modules hold as plain attributes, up to three containers or objects deep.
        parameters: also cover the values of these parameters. True is for all, which are copied to host memory.
    """

    def __init__(self, module: nn.Module, *, attributes: bool = True, parameters: bool | list[Tensor] = False) -> None:
        self._tables = [(own.buffers, dict(own.buffers)) for own in all_members(module)]
        self._packs = _packed([buffer for _, entries in self._tables for buffer in entries.values()])
        self._attributes = list(_attributes_of(module)) if attributes else []
        covered = module.parameters() if parameters is True else parameters or ()
        self._parameters = {p: _copy_of(p, "cpu" if parameters is True else p.device) for p in covered}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def restore(self) -> None:
        """Put everything back. This can be repeated."""
        for attribute in self._attributes:
            attribute.restore()
        for table, entries in self._tables:
            refill(table, entries)
        for pack in self._packs:
            pack.write(pack.saved)
        for parameter, (alias, values) in self._parameters.items():
            if not has_same_form(parameter, alias):
                parameter.data = alias
            parameter.data.copy_(values)

    @torch.no_grad()
    def restore_if(self, flag: Tensor) -> None:
        """`restore` if a boolean scalar is true. A GPU is not waited for if only the values of buffers can differ."""
        if flag.is_cpu or self._attributes or self._parameters or not self._has_same_forms():
            if flag:
                self.restore()
            return
        for pack in self._packs:
            pack.write(torch.where(flag.to(pack.saved.device), pack.saved, pack.read()))
        for table, name, then in self._replaced():  # into new memory, as the new one may be a view of the batch
            table[name] = torch.where(flag.to(then.device), then, table[name])

    @torch.no_grad()
    def nonfinite_flags(self) -> list[Tensor]:
        """Boolean scalars, one of which is true if a buffer is no longer finite. Old infinities do not count."""
        flags = []
        for pack in self._packs:
            if not pack.saved.is_floating_point() or not is_dense(pack.saved):
                continue
            if pack.has_same_forms():
                flags.append((pack.saved.isfinite() > pack.read().isfinite()).any())
            else:
                flags += map(_has_become_nonfinite, pack.split(pack.saved), pack.tensors)
        for table, name, then in self._replaced():
            if (now := table[name]) is not None and is_dense(now) and now.is_floating_point():
                flags.append(_has_become_nonfinite(then, now))
        return flags

    def changed_attributes(self) -> list[str]:
        """The names of the plain attributes that differ by now. A tensor on a GPU is compared only by identity."""
        return list(dict.fromkeys(name for attribute in self._attributes for name in attribute.changes()))

    def changed_parameters(self) -> list[Tensor]:
        """Those of the covered ones whose values differ by now. This waits for the device."""
        return [p for p, (_, then) in self._parameters.items() if not _has_same_bytes(then, p.detach().to(then.device))]

    def changed_generators(self) -> list[str]:
        """The attributes that hold a random generator which has moved, outside modules that have extra state."""
        return [
            name for attribute in self._attributes if attribute.is_unsaved_generator for name in attribute.changes()
        ]

    def has_same_buffers(self) -> bool:
        """Whether the modules still hold the very same tensors, whatever their values."""
        return all(_holds(table, entries) for table, entries in self._tables)

    def _replaced(self) -> Iterator[tuple[dict[str, Any], str, Any]]:
        """Each table entry that is new or holds another tensor, with the tensor that it held."""
        for table, entries in self._tables:
            if (table or entries) and not _holds(table, entries):
                yield from ((table, n, entries.get(n)) for n, now in list(table.items()) if now is not entries.get(n))

    def _has_same_forms(self) -> bool:
        return (
            all(len(table) == len(entries) for table, entries in self._tables)
            and all(is_dense(pack.saved) and pack.has_same_forms() for pack in self._packs)
            and all(has_same_form(then, table[name]) for table, name, then in self._replaced())
        )


def refill(table: dict[str, Any], entries: dict[str, Any]) -> None:
    """Make a module's table hold these entries. A scripted module's table is no dict, and its keys are fixed."""
    if list(table.keys()) != list(entries):
        table.clear()
    for name, value in entries.items():
        if name not in table or table[name] is not value:
            table[name] = value


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor)


def has_same_form(a: Tensor | None, b: Tensor | None) -> bool:
    """Whether both are tensors of one shape, dtype, device and layout."""
    if a is None or b is None:
        return False
    return a.shape == b.shape and a.dtype == b.dtype and a.device == b.device and a.layout == b.layout


def writable(tensor: Tensor) -> Tensor:
    """A dense tensor's own memory, with each value of a broadcast view once. Autograd does not see writes to it."""
    view = tensor.data
    if view.is_contiguous():
        return view
    for dim, stride in enumerate(view.stride()):
        if stride == 0:
            view = view.narrow(dim, 0, 1)
    return view


def _holds(table: dict[str, Any], entries: dict[str, Any]) -> bool:
    return len(table) == len(entries) and (not entries or all(map(operator.is_, table.values(), entries.values())))


def _has_become_nonfinite(before: Tensor | None, now: Tensor) -> Tensor:
    if before is None or not is_dense(before) or before.numel() == 0:  # it may be a mask that is built late
        return now.isnan().any()
    return before.isfinite().all() & ~now.isfinite().all()


def _copy_of(parameter: Tensor, device: torch.device | str) -> tuple[Tensor, Tensor]:
    """An alias, which keeps the parameter's memory and shape, and a copy of its values."""
    return parameter.data, parameter.data if parameter.is_meta else parameter.detach().to(device, copy=True)


# Buffers


class _Pack:
    """Buffers of one dtype and device, and a copy of their values laid end to end. A sparse one is alone."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors
        self._shapes = [tensor.shape for tensor in tensors]
        with torch.no_grad():
            self.saved = self.read().clone() if len(tensors) == 1 else self.read()

    def read(self) -> Tensor:
        if len(self.tensors) == 1:
            return self.tensors[0].detach()
        return torch.cat([tensor if tensor.ndim == 1 else tensor.reshape(-1) for tensor in self.tensors])

    def split(self, values: Tensor) -> list[Tensor]:
        if len(self.tensors) == 1:
            return [values]
        pieces = values.split([shape.numel() for shape in self._shapes])
        return [piece.view(shape) for piece, shape in zip(pieces, self._shapes, strict=True)]

    def has_same_forms(self) -> bool:
        dtype = self.saved.dtype
        return [t.shape for t in self.tensors] == self._shapes and all(t.dtype == dtype for t in self.tensors)

    def write(self, values: Tensor) -> None:
        if not is_dense(values):
            self.tensors[0].detach().copy_(values)
            return
        targets, sources = [], []
        for tensor, piece in zip(self.tensors, self.split(values), strict=True):
            if not has_same_form(tensor, piece):
                tensor.data = torch.empty_like(piece)
            targets.append(target := writable(tensor))
            sources.append(piece if target.shape == piece.shape else piece[tuple(map(slice, target.shape))])
        copy_each(targets, sources)


def _packed(buffers: list[Tensor | None]) -> list[_Pack]:
    groups: dict[object, list[Tensor]] = {}
    for key, buffer in {id(buffer): buffer for buffer in buffers}.items():
        if buffer is not None and not nn.parameter.is_lazy(buffer):
            is_small = buffer.layout == torch.strided and not buffer.is_quantized and buffer.nbytes < _PACKED_BYTES
            groups.setdefault((buffer.dtype, buffer.device) if is_small else key, []).append(buffer)
    return [_Pack(group) for group in groups.values()]


# Plain attributes


class _Attribute(NamedTuple):
    """One mutable object: how to put it back, and the names under which it differs from what it was."""

    restore: Callable[[], object]
    changes: Callable[[], list[str]]
    is_unsaved_generator: bool = False


def _attributes_of(root: nn.Module) -> Iterator[_Attribute]:
    for path, module in root.named_modules():
        lead = f"{path}." if path else ""
        parameters, _, children = members(module)
        for table in (vars(module), parameters, children):
            entries = dict(table)
            yield _Attribute(partial(refill, table, entries), partial(_changed_entries, lead, table, entries))
        for name in vars(module).keys() - MODULE_BOOKKEEPING - _SET_BY_THE_TRAINER:
            if name.startswith("__"):  # a library's own, such as FSDP's state
                continue
            is_generator = isinstance(value := vars(module)[name], _GENERATORS)
            is_unsaved = is_generator and type(module).get_extra_state is nn.Module.get_extra_state
            for part in _mutable_parts(lead + name, value, _DEPTH):
                yield part._replace(is_unsaved_generator=is_unsaved)


def _changed_entries(lead: str, table: dict[str, Any], entries: dict[str, Any]) -> list[str]:
    if _holds(table, entries):
        return []
    now = dict(table)
    names = (name for name in entries | now if name not in _SET_BY_THE_TRAINER)
    return [lead + name for name in names if not _is_same(entries.get(name), now.get(name))]


def _is_same(a: object, b: object) -> bool:
    """Mutable objects are the same only if they are identical. Their contents are compared apart."""
    if type(a) is type(b) and isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str | np.generic) and bool(a == b))


def _mutable_parts(name: str, value: Any, depth: int) -> Iterator[_Attribute]:
    def tracked(get: Callable[[], Any], put: Callable[[Any], object], same: Callable[[Any, Any], Any]) -> _Attribute:
        saved = get()
        return _Attribute(lambda: put(saved), lambda: [] if same(saved, get()) else [name])

    if value is None or isinstance(value, int | float | str | nn.Module | type | ModuleType | logging.Logger):
        return
    if isinstance(value, Tensor):
        if is_dense(value) and value.is_contiguous() and value.numel() <= _MAX_VALUES and not value.requires_grad:
            pack = _Pack([value])
            differs = lambda: value.is_cpu and not _has_same_bytes(pack.saved, value)  # noqa: E731
            yield _Attribute(lambda: pack.write(pack.saved), lambda: [name] if differs() else [])
    elif isinstance(value, np.ndarray):
        if value.size <= _MAX_VALUES and value.flags.writeable:
            yield tracked(value.copy, partial(np.copyto, value), lambda a, b: a.tobytes() == b.tobytes())
    elif isinstance(value, torch.Generator):
        yield tracked(value.get_state, value.set_state, torch.equal)
    elif isinstance(value, random.Random):
        if not isinstance(value, random.SystemRandom):
            yield tracked(value.getstate, value.setstate, operator.eq)
    elif isinstance(value, np.random.RandomState):
        yield tracked(value.get_state, value.set_state, _has_same_repr)
    elif isinstance(value, np.random.Generator):
        bits = value.bit_generator
        yield tracked(lambda: bits.state, partial(setattr, bits, "state"), _has_same_repr)
    elif depth:
        container = value if isinstance(value, (tuple, *_CONTAINERS)) else getattr(value, "__dict__", ())
        if type(container) in _CONTAINERS:
            yield tracked(partial(copy.copy, container), partial(_refill_container, container), _has_same_members)
        for member in _first_members(container):
            yield from _mutable_parts(name, member, depth - 1)


def _has_same_bytes(a: Tensor, b: Tensor) -> bool:
    return has_same_form(a, b) and torch.equal(a.reshape(-1).view(torch.uint8), b.reshape(-1).view(torch.uint8))


def _has_same_repr(a: object, b: object) -> bool:
    return repr(a) == repr(b)


def _first_members(container: Any) -> list[Any]:
    return list(islice(container.values() if isinstance(container, dict) else container, _MAX_MEMBERS))


def _has_same_members(a: Any, b: Any) -> bool:
    return len(a) == len(b) and all(map(_is_same, _first_members(a), _first_members(b)))


def _refill_container(container: Any, contents: Any) -> None:
    if not _has_same_members(container, contents):
        container.clear()
        (container.extend if isinstance(container, list | deque) else container.update)(contents)
