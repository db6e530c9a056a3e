"""What training has changed in a Task outside its state dict: plain attributes, and buffers that are not persistent.

A checkpoint holds the differences from the Task as it was built, and so none of its settings.
"""

from __future__ import annotations

import contextlib
import inspect
import io
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from accel_train.checkpoint.modules import has_extra_state, set_buffer
from accel_train.checkpoint.outline import Outline
from accel_train.checkpoint.values import Unsavable, Values
from accel_train.errors import InputError
from accel_train.optim.ema import REMAINDERS
from accel_train.runtime.cells import (
    ABSENT,
    ATOMS,
    Cell,
    Cells,
    Role,
    attribute_tables,
    find_cells,
    is_inside,
    is_plain_key,
    put,
    state_of,
)
from accel_train.runtime.names import MODULE_BOOKKEEPING, named_tensors, transient_buffers
from accel_train.runtime.tensors import copy_of, is_dense, is_equal

_REMEDY = "Let the module that holds it define get_extra_state() and set_extra_state(state)."
_OF_OPTIONS = ("forward", "train", "_compiled_call_impl")  # methods that checkpointing, freezing and compiling replace


class Change(NamedTuple):
    """The object at `path` has other contents, or its entry `key` has another value or is gone. In plain values."""

    name: str
    action: str  # "fill", "set", "delete" or "buffer"
    path: str
    key: Any = None
    value: Any = None


class _Guard(NamedTuple):
    """A flag that was raised in the step that made something which no checkpoint holds: hooks, or else `made`."""

    flag: str
    made: Any = None


class AsBuilt:
    """A Task as it was before it first trained or was loaded into. The Task keeps this, and so does a copy of it."""

    def __init__(self, task: nn.Module) -> None:
        self._cells = [cell for cell in find_cells(task) if cell.role is not Role.TORCHS]
        self._buffers = {name: _copy(buffer) for name, buffer in transient_buffers(task).items()}
        self.outline = Outline.of(task)
        self._before_step: list[Cell] = []
        self._trained: set[str] = set()  # what training or loading has changed, as against the user afterwards
        self._ignored: set[str] = set()
        self._guards: list[_Guard] = []

    def __getstate__(self) -> dict[str, Any]:
        """A copy of an object has a table of its own, which is not the copy of its table."""
        cells = [cell if cell.role is Role.VALUE else cell._replace(held=type(cell.held)) for cell in self._cells]
        guards = [guard for guard in self._guards if guard.made is None]
        return vars(self) | {"_cells": cells, "_before_step": [], "_guards": guards}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for number, cell in enumerate(self._cells):
            if cell.role is Role.ATTRIBUTES:
                [table] = (table for table in attribute_tables(cell.owner) if type(table) is cell.held)
                self._cells[number] = cell._replace(held=table)

    @classmethod
    def of(cls, task: nn.Module) -> AsBuilt:
        """The Task's own, which is taken now if it has none."""
        if "_as_built" not in vars(task):
            vars(task)["_as_built"] = cls(task)
        found: AsBuilt = vars(task)["_as_built"]
        return found

    @classmethod
    def if_known(cls, module: nn.Module) -> AsBuilt:
        """For any module. If no Trainer has seen it, only what `ema_update` has added is known to be new."""
        if "_as_built" in vars(module):
            return cls.of(module)
        built = cls(nn.Module())
        tables = [cell for cell in find_cells(module, changing=()) if cell.role is Role.ATTRIBUTES]
        built._cells = [cell for cell in tables if cell.then.pop(REMAINDERS, None) is not None]
        built.outline = Outline.of(module)
        built._buffers = transient_buffers(module)  # the very tensors, which therefore never differ
        return built

    @contextlib.contextmanager
    def ignoring(self, task: nn.Module) -> Iterator[None]:
        """What the block sets on the Task, as a wrapper does, is never saved."""
        before = find_cells(task, changing=())
        yield
        self._ignored.update(cell.path_of(key) for cell, key in before.changed_entries())

    def note_step(self, task: nn.Module, before: Cells) -> None:
        """Learn from a step, given the cells from before it, which flags say that some set-up has been done.

        Where no checkpoint can hold the result of that set-up, it leaves the flag out too, so that it is done again.
        """
        self._before_step, changed = before, before.changed_entries()
        self._trained.update(cell.path_of(key) for cell, key in changed)
        flags = [(cell, key) for cell, key in changed if cell.role is Role.ATTRIBUTES and cell.held.get(key) is True]
        if not flags:
            return
        values = Values(task, _objects(task, self._cells))
        for cell, key in changed:
            if cell.role is Role.TORCHS and isinstance(key, int):  # a hook, whose flag may be in a module above
                above = [flag for flag in flags if flag[0].path == "" or _is_within(cell.path, [flag[0].path])]
                nearest = max((owner.path for owner, _ in above), key=len, default=None)
                self._guards += [_Guard(owner.path_of(name)) for owner, name in above if owner.path == nearest]
            elif cell.role is Role.ATTRIBUTES and not _is_savable(made := cell.held.get(key), values):
                self._guards += [_Guard(cell.path_of(name), made) for owner, name in flags if owner is cell]

    def changes(self, task: nn.Module, saved_apart: Collection[object] = ()) -> list[Change]:
        """All that differs by now. Refuses state that cannot be saved. `saved_apart` are objects to leave out."""
        self._follow(now := find_cells(task, changing=()))
        values = Values(task, _objects(task, self._cells))
        apart = [cell.path for cell in self._cells if any(cell.owner is other for other in saved_apart)]
        owners = [cell for cell in now if isinstance(cell.owner, nn.Module) and has_extra_state(cell.owner)]
        self_saving = {cell.path_of(key) for cell in owners for key in cell.then} | set(apart)
        lasting = {id(value) for value in _objects(task, self._before_step).values()}
        guards = {guard.flag for guard in self._guards if guard.made is None or id(guard.made) in lasting}
        _refuse_iterators(_objects(task, now), self_saving)

        found = []
        for cell, key in self._differences():
            name = cell.path if key is ABSENT else cell.path_of(key)
            if name in self._ignored or name in guards or _is_within(cell.path, apart):
                continue
            try:
                found.append(_change(name, cell, key, values))
            except Unsavable as error:
                [value] = error.args
                if id(value) in lasting and not _is_within(name, self_saving) and self._is_state(name, cell, key):
                    raise InputError(
                        f"training changes the Task's {name}, but no checkpoint can hold a {type(value).__name__}. "
                        f"Build it in the constructor, and keep what changes in tensors and plain values. Or: {_REMEDY}"
                    ) from None
        buffers = transient_buffers(task)
        for name in self._buffers | buffers:
            if not is_equal(self._buffers.get(name), buffer := buffers.get(name)):
                found.append(Change(name, "buffer", name, value=values.plain(None if buffer is None else buffer.data)))
        self._trained.update(change.name for change in found)
        return found

    def constants(self, changes: Sequence[Change]) -> dict[str, list[float]]:
        """A few values of each float tensor that is still as it was built, to tell if a new Task has the same."""
        tensors = {cell.path: cell.then for cell in self._cells if isinstance(cell.held, Tensor)} | self._buffers
        changed = [change.name for change in changes]
        return {
            name: tensor.flatten()[:: max(1, tensor.numel() // 4)].double().nan_to_num().tolist()
            for name, tensor in tensors.items()
            if tensor is not None and is_dense(tensor) and tensor.is_floating_point() and not tensor.is_meta
            if not _is_within(name, changed)
        }

    def apply(self, task: nn.Module, changes: Sequence[Change]) -> list[str]:
        """Undo earlier training, and make these changes. Returns the names of those that have no place in this Task."""
        self.undo_training(task)
        if not changes:
            return []
        cells = {cell.path: cell for cell in find_cells(task) if cell.role is not Role.TORCHS}
        values, unplaced = Values(task, _objects(task, list(cells.values()))), []
        for change in changes:
            try:
                _apply(change, task, cells, values)
            except LookupError:
                unplaced.append(change.name)
        self._trained.update(change.name for change in changes)
        return unplaced

    def undo_training(self, task: nn.Module) -> None:
        """Put back what training or loading has changed, and leave what the user has set since."""
        self._follow(find_cells(task, changing=()))
        self._before_step = []
        undone = self._trained - {guard.flag for guard in self._guards if guard.made is None}  # as hooks stay
        for cell, key in self._differences():
            if key is ABSENT and cell.path in undone:
                cell.restore()
            elif key is not ABSENT and cell.path_of(key) in undone:
                _set_entry(cell, key, cell.then.get(key, ABSENT))
        for name in self._trained & transient_buffers(task).keys():
            set_buffer(task, name, self._buffers.get(name), persistent=False)

    def _follow(self, now: list[Cell]) -> None:
        """A module that has taken another's place is compared with that one, and a new one with itself from now on."""
        modules = {
            cell.path: cell for cell in now if cell.role is Role.ATTRIBUTES and isinstance(cell.owner, nn.Module)
        }
        for number, cell in enumerate(self._cells):
            if cell.role is Role.ATTRIBUTES and (present := modules.pop(cell.path, None)):
                self._cells[number] = present._replace(then=cell.then) if present.owner is not cell.owner else cell
        added = [path for path in modules if path and path not in self.outline.modules]
        self._cells += [cell for cell in now if cell.role is not Role.TORCHS and _is_within(cell.path, added)]

    def _differences(self) -> list[tuple[Cell, Any]]:
        """Each cell that has other contents, with ABSENT for a key, and each entry that has another value."""
        filled = [(cell, ABSENT) for cell in self._cells if not cell.is_table and cell.has_changed()]
        entries = Cells(self._cells).changed_entries()
        return filled + [(cell, key) for cell, key in entries if cell.role is Role.VALUE or _is_users(cell, key)]

    def _is_state(self, name: str, cell: Cell, key: Any) -> bool:
        """Of an object that has outlasted a step. One that only fills a gap, and stays as it is, is a cache."""
        has_replaced = key is not ABSENT and type(cell.then.get(key)) not in ATOMS
        inner = (each for each in self._before_step if key is not ABSENT and _is_within(each.path, [name]))
        return has_replaced or any(each.has_changed() for each in inner)


def _is_users(cell: Cell, key: object) -> bool:
    return not isinstance(cell.owner, nn.Module) or not (key in MODULE_BOOKKEEPING or key in _OF_OPTIONS)


def _change(name: str, cell: Cell, key: Any, values: Values) -> Change:
    if key is ABSENT:
        is_collection = isinstance(cell.held, list | set | deque)
        return Change(
            name, "fill", cell.path, value=values.plain([*cell.held]) if is_collection else state_of(cell.held)
        )
    if key not in cell.held:
        return Change(name, "delete", cell.path, values.plain(key))
    change = Change(name, "set", cell.path, values.plain(key), values.plain(cell.held[key]))
    values.place(name, cell.held[key])
    return change


def _apply(change: Change, task: nn.Module, cells: dict[str, Cell], values: Values) -> None:
    if change.action == "buffer":
        set_buffer(task, change.path, values.rebuilt(change.value), persistent=False)
        return
    cell = cells[change.path]
    if cell.is_table == (change.action == "fill"):
        raise LookupError(change.path)
    if change.action == "fill":
        put(cell.held, values.rebuilt(change.value) if isinstance(cell.held, list | set | deque) else change.value)
    else:
        value = values.rebuilt(change.value) if change.action == "set" else ABSENT
        _set_entry(cell, values.rebuilt(change.key), value)
        values.place(change.name, value)


def _set_entry(cell: Cell, key: Any, value: Any) -> None:
    if value is ABSENT:
        cell.held.pop(key, None)
    elif cell.role is Role.VALUE:
        cell.held[key] = value
    else:
        object.__setattr__(cell.owner, key, value)


def _objects(task: nn.Module, cells: list[Cell]) -> dict[str, Any]:
    """All that the cells held, and the Task's parameters and buffers, by path."""
    found: dict[str, Any] = dict(named_tensors(task))
    for cell in cells:
        if cell.role is Role.TORCHS:
            continue
        found.setdefault(cell.path, cell.held if cell.role is Role.VALUE else cell.owner)
        members = cell.then.items() if cell.is_table else enumerate(cell.then) if type(cell.then) is list else ()
        for key, member in members:
            is_a_value = type(member) in ATOMS or type(member) is tuple
            if not is_a_value and is_plain_key(key) and (cell.role is Role.VALUE or _is_users(cell, key)):
                found.setdefault(cell.path_of(key), member)
    return found


def _refuse_iterators(objects: dict[str, Any], self_saving: Collection[str]) -> None:
    for path, value in objects.items():
        if not isinstance(value, Iterator) or isinstance(value, io.IOBase) or is_inside(type(value)):
            continue
        is_idle = inspect.isgenerator(value) and inspect.getgeneratorstate(value) != inspect.GEN_SUSPENDED
        if not is_idle and not _is_within(path, self_saving):
            raise InputError(
                f"the Task's {path} is an iterator, and no checkpoint can hold how far it has come. Count in a number, "
                f"and put data into train_data. Or: {_REMEDY}"
            )


def _is_savable(value: Any, values: Values) -> bool:
    try:
        values.plain(value)
    except Unsavable:
        return False
    return True


def _is_within(path: str, outer: Collection[str]) -> bool:
    return any(path == each or path.startswith((f"{each}.", f"{each}[")) for each in outer)


def _copy(buffer: Tensor | None) -> Tensor | None:
    return buffer if buffer is None or buffer.is_meta else copy_of(buffer, on_host=True)
