"""The state that modules keep on the host, in plain attributes: noticing a change, and undoing one."""

from __future__ import annotations

import contextlib
import copy
import logging
import operator
import random
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from accel_train.runtime import compat
from accel_train.runtime.buffers import buffers_put_back, has_same_form

_NOT_STATE = compat.MODULE_BOOKKEEPING | {"sample_indices", "init_args"}
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
# How far attributes are searched for state.
_DEPTH = 3
_MAX_MEMBERS = 256
_MAX_VALUES = 2**16
_MAX_COPIED_VALUES = 2**24


class Attribute(NamedTuple):
    """An attribute of the module at this position. Its table of buffers counts as one."""

    module: int
    name: str


def host_state(modules: list[nn.Module]) -> dict[Attribute, object]:
    """A fingerprint of each of the modules' plain attributes, and of where their buffers are."""
    state: dict[Attribute, object] = {}
    for position, module in enumerate(modules):
        for name, value in vars(module).items():
            if name in (compat.BUFFER_TABLE, "scheduled"):  # tensors that are meant to be written in place
                state[Attribute(position, name)] = [id(tensor) for tensor in value.values()]
            elif name not in _NOT_STATE:
                state[Attribute(position, name)] = _fingerprint(value)
    return state


def generator_states(root: nn.Module) -> dict[str, object]:
    """Where each random generator among the modules' attributes stands. A module with extra state may save its own."""
    states = {}
    for path, module in root.named_modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            continue
        for name, value in vars(module).items():
            full_name = f"{path}.{name}".lstrip(".")
            if isinstance(value, torch.Generator):
                states[full_name] = _fingerprint(value.get_state().numpy())
            elif isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
                states[full_name] = _fingerprint(value)
    return states


@contextlib.contextmanager
def put_back(root: nn.Module) -> Iterator[None]:
    """Leave the buffers, attributes and submodules of a module, and of all below it, as they were found."""
    undoers: list[Callable[[], object]] = []
    for module in root.modules():
        for table in (vars(module), *compat.own_members(module)):
            undoers.append(partial(compat.refill, table, dict(table)))
        for name in vars(module).keys() - _NOT_STATE:
            undoers += _undoers(vars(module)[name])
    with buffers_put_back(root):
        try:
            yield
        finally:
            for undo in undoers:
                undo()


@contextlib.contextmanager
def parameters_put_back(root: nn.Module) -> Iterator[None]:
    """For a forward pass that writes to them, as a codebook that is kept as a frozen parameter does."""
    kept = {p: (p.data, p.data if p.is_meta else p.detach().to("cpu", copy=True)) for p in root.parameters()}
    try:
        yield
    finally:
        for parameter, (alias, values) in kept.items():
            if not has_same_form(parameter, alias):
                parameter.data = alias
            parameter.data.copy_(values)


def _contents(value: Any) -> Any:
    """The container that holds a value's members, for a plain object its `vars`, or None."""
    if isinstance(value, list | tuple | dict | set):
        return value
    is_code = isinstance(value, nn.Module | Tensor | type | ModuleType | logging.Logger)
    return None if is_code else getattr(value, "__dict__", None)


def _members(container: Any) -> list[Any]:
    return list(islice(container.values() if isinstance(container, dict) else container, _MAX_MEMBERS))


def _fingerprint(value: Any, depth: int = _DEPTH) -> object:
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, Tensor):  # a graph holds a device tensor by its address, and a host one by its value
        return id(value), compat.write_count(value) if value.is_cpu and not value.requires_grad else 0
    if isinstance(value, np.ndarray | np.generic):
        return value.tobytes() if value.size <= _MAX_VALUES else id(value)
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return repr(value.get_state())
    if depth and (container := _contents(value)):
        return len(container), [_fingerprint(member, depth - 1) for member in _members(container)]
    return None if isinstance(value, list | tuple | dict | set) and not value else id(value)


def _undoers(value: Any, depth: int = _DEPTH) -> Iterator[Callable[[], object]]:
    """Calls that put a value, and what it holds, back as it is now."""
    if isinstance(value, Tensor):
        is_dense = value.layout == torch.strided and value.is_contiguous()
        if is_dense and value.numel() <= _MAX_COPIED_VALUES and not value.requires_grad:
            yield partial(value.data.copy_, value.clone())  # through .data, or that would count as a change
    elif isinstance(value, np.ndarray):
        if value.size <= _MAX_COPIED_VALUES and value.flags.writeable:
            yield partial(np.copyto, value, value.copy())
    elif isinstance(value, random.Random):
        yield partial(value.setstate, value.getstate())
    elif isinstance(value, np.random.RandomState | torch.Generator):
        yield partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    elif isinstance(value, np.random.Generator):
        yield partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif depth and (container := _contents(value)) is not None:
        if type(container) in (list, dict, set, defaultdict, OrderedDict):
            yield partial(_refill, container, copy.copy(container))
        for member in _members(container):
            yield from _undoers(member, depth - 1)


def _refill(container: Any, contents: Any) -> None:
    if len(container) == len(contents) and all(map(operator.is_, _members(container), _members(contents))):
        return
    container.clear()
    if isinstance(container, list):
        container.extend(contents)
    else:
        container.update(contents)
