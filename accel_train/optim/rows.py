"""Keeping some rows of a Task's tensors and appending others, with all that belongs to each row."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from accel_train.errors import InputError, abridged, suggest
from accel_train.optim.wrappers import layers
from accel_train.runtime.names import Patterns, all_members, named_tensors, select
from accel_train.runtime.sharding import is_sharded

# What a new row gets of an optimizer's state, by the keys that torch and the usual libraries use.
_ZEROS = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_avg_var", "exp_inf", "momentum_buffer", "momentum"}
_ZEROS |= {"square_avg", "grad_avg", "acc_delta", "sum", "row_var", "variance", "grad_sum_sq", "s"}
_ITS_VALUES = {"z", "ax", "x0", "slow_params", "slow_buffer", "old_p"}
_ACROSS_ROWS = {"col_var"}


class RowEdit(NamedTuple):
    """Of one tensor. `kept` holds the indices of the rows that stay."""

    name: str
    old: Tensor
    kept: Tensor
    appended: Tensor

    def moved(self, rows: Tensor, *, with_values: bool) -> Tensor:
        """Anything that has a row for each of the tensor's. The new rows are zeros, or the appended values."""
        fresh = self.appended if with_values else rows.new_zeros(len(self.appended), *rows.shape[1:])
        result = rows.new_empty(len(self.kept) + len(fresh), *rows.shape[1:])
        torch.index_select(rows.detach(), 0, self.kept, out=result[: len(self.kept)])
        result[len(self.kept) :] = fresh
        return result


Follower = Callable[[list[RowEdit]], None]
_followers: weakref.WeakKeyDictionary[nn.Module, weakref.WeakMethod[Follower]] = weakref.WeakKeyDictionary()


def follow_edits(task: nn.Module, follower: Follower) -> None:
    """Have this method make the Task's edits, through `apply_edits`, for as long as its object lives."""
    _followers[task] = weakref.WeakMethod(follower)


@torch.no_grad()
def edit_rows(task: nn.Module, names: Patterns, keep: Any, append: Mapping[str, Tensor] | None) -> None:
    """See `Task.edit_rows`."""
    every = named_tensors(task)
    selected = select(every, names, "edit_rows")
    chosen = {name: tensor for name, tensor in every.items() if name in selected}
    for name in (append or {}).keys() - chosen.keys():
        raise InputError(f"edit_rows: append has {name!r}, which is not among the names. {suggest(name, chosen)}")
    if any(map(is_sharded, chosen.values())):
        raise InputError("edit_rows cannot resize what FSDP has sharded. Launch with DDP.")
    if len(counts := {tensor.shape[:1] for tensor in chosen.values()}) > 1 or () in counts:
        shapes = abridged(f"{name} {list(tensor.shape)}" for name, tensor in chosen.items())
        raise InputError(f"edit_rows needs tensors with one number of rows, not {shapes}. Edit them apart.")
    given = {chosen[name]: torch.as_tensor(rows) for name, rows in (append or {}).items()}
    if len(added := {rows.shape[:1] for rows in given.values()}) > 1 or () in added:
        raise InputError("edit_rows: give every name in append the same number of rows")
    kept, edits = _indices(keep, next(iter(counts), (0,))[0]), []
    for old, name in {tensor: name for name, tensor in reversed(chosen.items())}.items():
        if given and old not in given and isinstance(old, nn.Parameter):
            raise InputError(f"edit_rows: append has no rows for {name}. Only a buffer may be left out, to get zeros.")
        rows = given.get(old, old.new_zeros(next(iter(added), (0,))[0], *old.shape[1:]))
        if rows.shape[1:] != old.shape[1:]:
            raise InputError(f"edit_rows: {name} has rows of {list(old.shape[1:])}, not of {list(rows.shape[1:])}")
        edits.append(RowEdit(name, old, kept.to(old.device), rows.to(old)))
    if follower := _followers.get(task, lambda: None)():
        follower(edits)
    else:
        apply_edits(task, edits, [])


def apply_edits(task: nn.Module, edits: list[RowEdit], optimizers: Iterable[Optimizer]) -> dict[Tensor, Tensor]:
    """Put new tensors in the place of the old, in the Task and in the optimizers. Returns them by the old ones."""
    every = [layer for optimizer in optimizers for layer in layers(optimizer)]
    moving = [layer for layer in every if not isinstance(layer, torch.optim.LBFGS)]
    states = [  # first, as these may be refused
        (layer.state, edit.old, _moved_state(layer, edit))
        for layer in moving
        for edit in edits
        if edit.old in layer.state
    ]
    new = {edit.old: _moved_tensor(edit) for edit in edits}
    for state, old, moved in states:
        state.pop(old, None)
        state[new[old]] = moved
    for group in (group for layer in every for group in layer.param_groups):
        group["params"][:] = [new.get(parameter, parameter) for parameter in group["params"]]
    for table in (table for own in all_members(task) for table in own[:2]):
        for name, tensor in list(table.items()):
            if tensor in new:
                table[name] = new[tensor]
    return new


def _indices(keep: Any, count: int) -> Tensor:
    if keep is None:
        return torch.arange(count)
    keep = torch.as_tensor(keep)
    if keep.dtype == torch.bool and keep.shape == (count,):
        return keep.nonzero()[:, 0]
    is_index = keep.ndim == 1 and keep.dtype != torch.bool and not (keep.is_floating_point() and len(keep))
    if not is_index or bool(((keep < -count) | (keep >= count)).any()):
        raise InputError(
            f"edit_rows: keep must be a boolean mask of the {count:,} rows, or a vector of their indices, and not "
            f"these {list(keep.shape)} values of {keep.dtype}"
        )
    return keep.long() % max(count, 1)


def _moved_tensor(edit: RowEdit) -> Tensor:
    """A new object, as autograd remembers the shape of a parameter for as long as any graph has it."""
    values, old = edit.moved(edit.old, with_values=True), edit.old
    if not isinstance(old, nn.Parameter):
        return values
    parameter = nn.Parameter(values, old.requires_grad)
    vars(parameter).update(vars(old))
    if old.grad is not None and not old.grad.is_sparse:
        parameter.grad = edit.moved(old.grad, with_values=False)
    return parameter


def _moved_state(optimizer: Optimizer, edit: RowEdit) -> dict[str, Any]:
    state = dict(optimizer.state[edit.old])
    for key, value in state.items():
        if not isinstance(value, Tensor) or value.ndim == 0 or key in _ACROSS_ROWS:
            continue
        has_rows = value.ndim == edit.old.ndim and len(value) == len(edit.old) and not value.is_sparse
        if not has_rows or (len(edit.appended) and key not in _ZEROS | _ITS_VALUES):
            raise InputError(
                f"edit_rows cannot tell how {type(optimizer).__name__}'s {key!r} follows the rows of {edit.name}. "
                "Train those tensors with Adam, or replace them and their state in trainer.optimizers yourself."
            )
        state[key] = edit.moved(value, with_values=key in _ITS_VALUES)
    return state
