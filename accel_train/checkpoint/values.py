"""Whatever a Task's attribute may hold, as plain values and tensors and back, with no pickle.

No class is imported for this. An object is built again only if the Task has one of its class, or if that is defined
beside one of the Task's modules, and then without running its constructor.
"""

from __future__ import annotations

import enum
import random
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from accel_train.runtime.cells import GENERATORS, attribute_tables, is_inside, put, state_of
from accel_train.runtime.sharding import is_sharded
from accel_train.runtime.tensors import has_same_form

_BARE = frozenset({type(None), bool, int, float, str, torch.dtype})
_SEQUENCES = (list, tuple, set, frozenset, torch.Size, bytes)
_MAPPINGS = (dict, OrderedDict, Counter, defaultdict)
_BIT_GENERATORS = (np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64)
_ALWAYS_KNOWN = (
    *(*_SEQUENCES, *_MAPPINGS, *_BIT_GENERATORS),
    *(int, float, types.SimpleNamespace, torch.quasirandom.SobolEngine),
)
_MANY = 100  # a longer list of like tensors is stored as one


class Unsavable(Exception):
    """Its argument is the value that has no plain form."""


class Values:
    """Converts for one Task.

    Args:
        task: gives the device, and the classes that may be built.
        objects: what the Task was built with, by path. Such an object is stored as its path.
    """

    def __init__(self, task: nn.Module, objects: dict[str, Any]) -> None:
        self._objects = objects
        self._paths = {id(value): path for path, value in reversed(objects.items())}
        self._kinds = {kind.__qualname__: kind for kind in (*_known_classes(task, objects.values()), *_ALWAYS_KNOWN)}
        self._device = next(task.parameters(), torch.empty(0)).device

    def place(self, path: str, value: Any) -> None:
        """Note where a new object is, so that it is stored once if the Task holds it twice."""
        if type(value) not in _BARE and id(value) not in self._paths:
            self._objects[f"new {path}"], self._paths[id(value)] = value, f"new {path}"

    def plain(self, value: Any, within: tuple[int, ...] = ()) -> Any:
        """Raises `Unsavable`."""
        kind, name = type(value), type(value).__qualname__
        if kind in _BARE:
            return value
        if id(value) in self._paths:
            return {"at": self._paths[id(value)]}
        if id(value) in within:
            raise Unsavable(value)

        def each(values: Iterable[Any]) -> list[Any]:
            return [self.plain(member, (*within, id(value))) for member in values]

        if isinstance(value, Tensor) and not value.is_meta and not is_sharded(value):
            learns = value.requires_grad and value.is_leaf
            return {"tensor": value.detach(), "is_on_device": not value.is_cpu, "requires_grad": learns}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            return {"array": np.asarray(value), "is_number": isinstance(value, np.generic)}
        if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
            is_on_device = isinstance(value, torch.Generator) and value.device.type != "cpu"
            return {"generator": name, "state": state_of(value), "is_on_device": is_on_device}
        if kind is complex:
            return {"complex": [value.real, value.imag]}
        if kind is torch.device:
            return {"is_on_device": value.type != "cpu"}
        if kind is deque:
            return {"deque": each(value), "maxlen": value.maxlen}
        if kind is list and len(value) > _MANY and all(_is_row(member, value[0]) for member in value):
            return {"rows": self.plain(torch.stack(value).detach())}
        if self._kinds.get(name) is not kind:
            raise Unsavable(value)
        if isinstance(value, enum.Enum):
            return {"class": name, "member": value.name}
        if kind in _SEQUENCES or _is_named_tuple(kind):
            return {"class": name, "items": each(value)}
        if kind in _MAPPINGS and (factory := getattr(value, "default_factory", None)) in (None, *_ALWAYS_KNOWN):
            return {"class": name, "pairs": each([*zip(*value.items(), strict=True)]), "factory": _name_of(factory)}
        if not _is_plain_class(kind):
            raise Unsavable(value)
        attributes = {key: member for table in attribute_tables(value) for key, member in table.items()}
        return {"class": name, "attributes": dict(zip(attributes, each(attributes.values()), strict=True))}

    def rebuilt(self, plain: Any) -> Any:
        """The inverse of `plain`. Raises LookupError for a path or a class that this Task does not have."""
        if not isinstance(plain, Mapping):
            return plain
        device = self._device if plain.get("is_on_device") else torch.device("cpu")
        match plain:
            case {"at": path}:
                return self._objects[path]
            case {"tensor": tensor, "requires_grad": learns}:
                return tensor.to(device).requires_grad_(True) if learns else tensor.to(device)
            case {"array": array, "is_number": is_number}:
                return array[()] if is_number else array
            case {"generator": name, "state": state}:
                put(generator := self._new_generator(name, state, device), state)
                return generator
            case {"complex": parts}:
                return complex(*parts)
            case {"deque": items, "maxlen": maxlen}:
                return deque(map(self.rebuilt, items), maxlen)
            case {"rows": rows}:
                return list(self.rebuilt(rows))
            case {"class": name}:
                return self._new_object(self._kinds[name], plain)
        return device

    def _new_generator(self, name: str, state: Any, device: torch.device) -> Any:
        if not isinstance(state, Mapping):
            return torch.Generator(device) if isinstance(state, Tensor) else random.Random()
        bits = {kind.__name__: kind for kind in _BIT_GENERATORS}[state["bit_generator"]]()
        wrappers: dict[str, Any] = {"Generator": np.random.Generator, "RandomState": np.random.RandomState}
        return wrappers[name](bits) if name in wrappers else bits

    def _new_object(self, kind: Any, plain: Mapping[str, Any]) -> Any:
        match plain:
            case {"member": name} if issubclass(kind, enum.Enum):
                return kind[name]
            case {"items": items} if kind in _SEQUENCES or _is_named_tuple(kind):
                return getattr(kind, "_make", kind)(list(map(self.rebuilt, items)))
            case {"pairs": columns, "factory": factory} if kind in _MAPPINGS:
                table = kind(self._kinds[factory]) if factory else kind()
                for key, member in zip(*map(self.rebuilt, columns), strict=True):
                    table[key] = member
                return table
            case {"attributes": attributes} if _is_plain_class(kind):
                value = kind.__new__(kind)
                for key, member in attributes.items():
                    object.__setattr__(value, key, self.rebuilt(member))
                return value
        raise LookupError(kind.__qualname__)


def _known_classes(task: nn.Module, objects: Iterable[Any]) -> list[type]:
    known = list(dict.fromkeys(map(type, objects)))
    for source in dict.fromkeys(type(module).__module__ for module in task.modules()):
        if not source.startswith("torch.") and source in sys.modules:
            classes = [value for value in vars(sys.modules[source]).values() if isinstance(value, type)]
            known += [c for c in classes if c.__module__ == source or issubclass(c, enum.Enum) or _is_named_tuple(c)]
    return known


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_make")


def _is_plain_class(kind: Any) -> bool:
    """Whether its attributes are all that an object of it holds."""
    is_python = kind.__new__ is object.__new__ or kind is types.SimpleNamespace
    return is_python and is_inside(kind) and not issubclass(kind, nn.Module)


def _is_row(value: object, first: Any) -> bool:
    return type(value) is Tensor and has_same_form(value, first)


def _name_of(kind: type | None) -> str | None:
    return None if kind is None else kind.__qualname__
