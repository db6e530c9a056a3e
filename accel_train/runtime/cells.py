"""Finding the mutable objects that modules hold as plain attributes, at any depth, each with a copy of its contents."""

from __future__ import annotations

import enum
import functools
import inspect
import itertools
import operator
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Collection, Container, Iterable, Iterator, MutableMapping
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from accel_train.runtime.names import MODULE_BOOKKEEPING, forward_hooks, members, wrapped_by
from accel_train.runtime.sharding import is_sharded
from accel_train.runtime.tensors import copy_of, is_dense, is_equal, overwrite

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size})
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)
SET_BY_THE_TRAINER = frozenset({"sample_indices", "init_args", "scheduled", "_as_built"})
MAX_BYTES = 2**30  # a larger tensor or array is taken for data, which does not change
ABSENT: Any = object()

_NOT_SEARCHED = MODULE_BOOKKEEPING | SET_BY_THE_TRAINER | {"forward", "train"}
_VALUES = operator.methodcaller("values")
_LARGE_BYTES, _LARGE_LENGTH = 2**20, 1000
_SEEDED = {id(random.random.__self__), id(np.random.random.__self__), id(torch.default_generator)}  # type: ignore[attr-defined]
# Objects of these packages stand for something outside the model, such as a file, a log, a dataset or the Trainer.
_OUTSIDE = (sys.stdlib_module_names - {"abc", "argparse", "builtins", "collections", "types", "typing"}) | {
    *(f"accel_train.{part}" for part in ("trainer", "train", "debug", "reporting", "runtime", "data")),
    *("torch.utils", "torch.distributed", "torch.optim", "torch.cuda", "torch._dynamo", "torch._inductor", "torch._C"),
    *("accelerate", "wandb", "mlflow", "comet_ml", "clearml", "tensorboard", "tensorboardX"),
    *("tqdm", "rich", "matplotlib", "IPython", "ipywidgets", "loguru", "unittest"),
    *("fsspec", "botocore", "datasets", "pandas", "h5py", "omegaconf"),
}


class Role(enum.Enum):
    VALUE = enum.auto()
    """A tensor, an array, a random generator, or a list, set or dict."""
    ATTRIBUTES = enum.auto()
    """The table of a module's or another object's attributes."""
    TORCHS = enum.auto()
    """One of the tables that torch keeps for a module."""


class Cell(NamedTuple):
    """An object that can change in place, and what it held `then`. `owner` is the object whose table it is."""

    path: str
    held: Any
    then: Any
    role: Role = Role.VALUE
    owner: Any = None

    def path_of(self, key: object) -> str:
        """The name of one of its entries."""
        return _member_path(self.path, key) if self.role is Role.VALUE else _attribute_path(self.path, key)

    def changed_keys(self) -> list[Any]:
        """Of a table: the entries that are new, gone or others."""
        held, then = self.held, self.then
        if holds(held, then):
            return []
        now = dict(held)
        keys = (key for key in then | now if not _is_same(then.get(key, ABSENT), now.get(key, ABSENT)))
        return [key for key in keys if self.role is Role.VALUE or key not in SET_BY_THE_TRAINER]

    def has_changed(self) -> bool:
        """For a tensor, this waits for its device."""
        if self.is_table:
            return bool(self.changed_keys())
        if isinstance(self.held, list | deque):
            return len(self.held) != len(self.then) or not all(map(_is_same, self.held, self.then))
        return not is_equal(self.then, state_of(self.held))

    def restore(self) -> None:
        if self.is_table:
            if not holds(self.held, self.then):
                refill(self.held, self.then)
        elif self.is_on_device or self.has_changed():
            put(self.held, self.then)

    @property
    def is_on_device(self) -> bool:
        return isinstance(self.held, Tensor) and not self.held.is_cpu

    @property
    def is_table(self) -> bool:
        return self.role is not Role.VALUE or isinstance(self.held, dict)


class Cells(list[Cell]):
    """All that one search has found. Most steps change no table, which this can tell without a Python loop."""

    @functools.cached_property
    def _flattened(self) -> tuple[list[Any], list[int], list[Any], list[Cell]]:
        tables = self._tables
        entries = [value for cell in tables for value in cell.then.values()]
        others = [cell for cell in self if not cell.is_table]
        return [cell.held for cell in tables], [len(cell.then) for cell in tables], entries, others

    @property
    def others(self) -> list[Cell]:
        """Those that are no tables."""
        return self._flattened[3]

    def has_same_tables(self) -> bool:
        tables, lengths, entries, _ = self._flattened
        now = itertools.chain.from_iterable(map(_VALUES, filter(len, tables)))
        return list(map(len, tables)) == lengths and all(map(operator.is_, now, entries))

    def changed_entries(self) -> list[tuple[Cell, Any]]:
        """Each key of a table whose entry is new, gone or another."""
        tables = () if self.has_same_tables() else (cell for cell in self if cell.is_table)
        return [(cell, key) for cell in tables for key in cell.changed_keys()]

    def again(self) -> Cells | None:
        """What the same search would find now, if only the contents of tensors, arrays and generators can differ."""
        containers = (cell for cell in self.others if isinstance(cell.held, list | set | deque))
        if not self.has_same_tables() or any(cell.has_changed() for cell in containers):
            return None
        if all(isinstance(cell.held, list | set | deque) for cell in self.others):
            return self
        others = [cell._replace(then=_contents(cell.held)) for cell in self.others]
        found = Cells([*self._tables, *others])
        found._flattened, found._tables = (*self._flattened[:3], others), self._tables
        return found

    @functools.cached_property
    def _tables(self) -> list[Cell]:
        return [cell for cell in self if cell.is_table]


def _contents(held: Any) -> Any:
    """A copy of those of anything but a table."""
    if isinstance(held, Tensor):
        return copy_of(held)
    if isinstance(held, list | deque):
        return list(held)
    return held.copy() if isinstance(held, np.ndarray | set) else state_of(held)


def state_of(held: Any) -> Any:
    """A generator's state, or any other object itself."""
    if isinstance(held, torch.Generator):
        return held.get_state()
    if isinstance(held, random.Random):
        return held.getstate()
    if isinstance(held, np.random.RandomState):
        return held.get_state(legacy=False)
    if isinstance(held, np.random.Generator | np.random.BitGenerator):
        return _bits(held).state
    return held


def put(held: Any, contents: Any) -> None:
    """Give a tensor, array, generator, list or set other contents."""
    if isinstance(held, Tensor):
        overwrite(held, contents)
    elif isinstance(held, np.ndarray):
        np.copyto(held, contents)
    elif isinstance(held, torch.Generator | np.random.RandomState):
        held.set_state(contents)
    elif isinstance(held, random.Random):
        held.setstate(contents)
    elif isinstance(held, GENERATORS):
        _bits(held).state = contents
    else:
        held.clear()
        (held.update if isinstance(held, set) else held.extend)(contents)


def _bits(generator: Any) -> Any:
    return getattr(generator, "bit_generator", generator)


def holds(table: Any, entries: dict[Any, Any]) -> bool:
    """Whether a table has these very entries."""
    if len(table) != len(entries):
        return False
    return not entries or (all(map(operator.is_, table.values(), entries.values())) and [*table.keys()] == [*entries])


def refill(table: Any, entries: dict[Any, Any]) -> None:
    """Make a table hold these entries. A scripted module's table is no dict, and its keys are fixed.

    The table is never emptied, as an exception could then leave a module without its attributes.
    """
    for key in [key for key in table.keys() if key not in entries]:  # noqa: SIM118
        del table[key]
    for key, value in entries.items():
        if key not in table or table[key] is not value:
            table[key] = value
    if list(table.keys()) != list(entries):
        for key in entries:
            table[key] = table.pop(key)


@functools.cache
def is_inside(kind: type) -> bool:
    """Whether objects of this type can hold a model's state."""
    if issubclass(kind, enum.Enum | type) or (kind.__module__ in ("builtins", "typing") and kind is not object):
        return False
    packages = (base.__module__.split(".") for base in kind.__mro__)
    return not any(parts[0] in _OUTSIDE or ".".join(parts[:2]) in _OUTSIDE for parts in packages)


def attribute_tables(value: object) -> list[MutableMapping[str, Any]]:
    """Where an object keeps its attributes. Asking for them by name could run its `__getattr__`."""
    kind: type = type(value)
    return [*([vars(value)] if kind.__dictoffset__ else ()), *([_Slots(value)] if _slots(kind) else ())]


def find_cells(
    root: nn.Module, *, within: Container[nn.Module] | None = None, changing: Collection[str] | None = None
) -> Cells:
    """The cells of a module and of all below it, by plain names. The values of parameters and buffers are not cells.

    Args:
        root: the module.
        within: if given, only these modules are searched.
        changing: if given, a large object is passed over unless one of these paths lies within it.
    """
    modules, seen = [("", root)], {id(root)}
    for path, module in modules:
        inner = wrapped_by(module)
        for name, child in members(module).modules.items():
            if child is not None and id(child) not in seen and (within is None or child in within):
                seen.add(id(child))
                modules.append((path if child is inner else f"{path}.{name}" if path else name, child))
    search = _Search([module for _, module in modules], changing)
    for path, module in modules:
        if wrapped_by(module) is None:
            search.add_module(path, module)
    return search.finish()


class _Search:
    def __init__(self, modules: list[nn.Module], changing: Collection[str] | None) -> None:
        self._modules, self._changing = modules, changing
        self._cells = Cells()
        self._seen: dict[int, object] = dict.fromkeys([*_SEEDED, *map(id, modules)])
        self._pending: deque[tuple[str, Any]] = deque()

    def add_module(self, path: str, module: nn.Module) -> None:
        table, (parameters, _, children) = vars(module), members(module)
        self._cells.append(Cell(path, table, table.copy(), Role.ATTRIBUTES, module))
        for own in (parameters, children, *forward_hooks(module)):
            self._cells.append(Cell(path, own, dict(own), Role.TORCHS, module))
        for name, value in table.items():
            # Names with two underscores are a library's own, such as FSDP's state.
            if name not in _NOT_SEARCHED and type(value) not in ATOMS and not name.startswith("__"):
                self._pending.append((_attribute_path(path, name), value))

    def finish(self) -> Cells:
        while self._pending:
            path, value = self._pending.popleft()
            if id(value) not in self._seen and (self._changing is None or self._is_wanted(path, value)):
                self._seen[id(value)] = value
                self._add(path, value)
        return self._cells

    def _is_wanted(self, path: str, value: Any) -> bool:
        if isinstance(value, Tensor | np.ndarray):
            is_large = _bytes(value) > _LARGE_BYTES
        else:  # a module that its owner hides from torch is a whole network
            is_large = isinstance(value, nn.Module) or (
                isinstance(value, dict | list | tuple | set | deque) and len(value) > _LARGE_LENGTH
            )
        return not is_large or any(changed.startswith(path) for changed in self._changing or ())

    def _add(self, path: str, value: Any) -> None:
        if isinstance(value, Tensor):
            if self._is_own(value):
                on_host = self._changing is None and _bytes(value) > _LARGE_BYTES
                self._cells.append(Cell(path, value, copy_of(value, on_host=on_host)))
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and value.nbytes <= MAX_BYTES and not value.dtype.hasobject:
                self._cells.append(Cell(path, value, _contents(value)))
        elif isinstance(value, GENERATORS):
            if not isinstance(value, random.SystemRandom):
                self._cells.append(Cell(path, value, state_of(value)))
        elif isinstance(value, dict):
            self._cells.append(Cell(path, value, entries := dict(value)))
            self._follow(path, entries.values(), entries, _member_path)
        elif isinstance(value, set):
            self._cells.append(Cell(path, value, value.copy()))
        elif isinstance(value, list | deque | tuple):
            if not isinstance(value, tuple):
                self._cells.append(Cell(path, value, list(value)))
            self._follow(path, value, range(len(value)), _member_path)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            self._pending.append((f"{path}.__self__", value.__self__))
        elif isinstance(value, functools.partial):
            self._pending.append((path, (value.func, value.args, *value.keywords.values())))
        elif is_inside(cast(type, type(value))):
            for table in attribute_tables(value):
                self._cells.append(Cell(path, table, entries := dict(table), Role.ATTRIBUTES, value))
                self._follow(path, entries.values(), entries, _attribute_path)

    def _follow(self, path: str, values: Collection[Any], keys: Iterable[Any], name: Callable[..., str]) -> None:
        if not ATOMS.issuperset(map(type, values)):
            for position, (key, value) in enumerate(zip(keys, values, strict=True)):
                if type(value) not in ATOMS:
                    self._pending.append((name(path, key if is_plain_key(key) else f"#{position}"), value))

    def _is_own(self, tensor: Tensor) -> bool:
        """Whether its values can change, and are not those of a parameter, a buffer or a graph."""
        if tensor.grad_fn or tensor.is_meta or is_sharded(tensor) or nn.parameter.is_lazy(tensor):
            return False
        return not tensor.is_inference() and _bytes(tensor) <= MAX_BYTES and _memory(tensor) not in self._registered

    @functools.cached_property
    def _registered(self) -> set[int]:
        tables = (table for module in self._modules for table in members(module)[:2])
        return {_memory(tensor) for table in tables for tensor in table.values() if tensor is not None}


def is_plain_key(key: object) -> bool:
    return type(key) in ATOMS or isinstance(key, enum.Enum) or (type(key) is tuple and all(map(is_plain_key, key)))


def _memory(tensor: Tensor) -> int:
    has_memory = type(tensor) in (Tensor, nn.Parameter) and is_dense(tensor) and tensor.numel()
    return tensor.untyped_storage().data_ptr() if has_memory else id(tensor)


def _bytes(value: Tensor | np.ndarray) -> int:
    return value.nbytes if isinstance(value, np.ndarray) or is_dense(value) else 0


def _attribute_path(path: str, name: object) -> str:
    return f"{path}.{name}" if path else str(name)


def _member_path(path: str, key: object) -> str:
    return f"{path}[{key!r}]"


def _is_same(a: object, b: object) -> bool:
    """Mutable objects are the same only if they are identical. Their contents are compared apart."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return (type(a) in ATOMS or isinstance(a, np.generic)) and bool(a == b)


@functools.cache
def _slots(kind: type) -> dict[str, Any]:
    tables = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return {name: slot for table in tables for name, slot in table.items() if inspect.ismemberdescriptor(slot)}


class _Slots(MutableMapping[str, Any]):
    """The attributes of an object whose class has `__slots__`."""

    def __init__(self, owner: object) -> None:
        kind: type = type(owner)
        self._owner, self._slots = owner, _slots(kind)

    def __getitem__(self, name: str) -> Any:
        try:
            return self._slots[name].__get__(self._owner)
        except AttributeError:
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        self._slots[name].__set__(self._owner, value)

    def __delitem__(self, name: str) -> None:
        self._slots[name].__delete__(self._owner)

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._slots if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)
