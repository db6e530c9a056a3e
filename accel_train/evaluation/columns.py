"""What `evaluate` returns for each sample: tensors with a row for each, and lists with an object for each."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel_train.errors import InputError
from accel_train.runtime.nested import map_tensors
from accel_train.task import widened

Column = Tensor | list[Any]


def is_per_sample(value: object) -> bool:
    return isinstance(value, list | tuple) or bool(getattr(value, "ndim", 0))


def as_column(name: str, value: Any, size: int) -> Column:
    """A copy that holds no more memory than it shows."""
    if isinstance(value, np.ndarray) and value.dtype.kind not in "biufc":
        value = value.tolist()
    elif isinstance(value, Tensor) and value.is_nested:
        value = value.unbind()
    column = list(value) if isinstance(value, list | tuple) else torch.as_tensor(value)
    if len(column) != size:
        raise InputError(
            f"evaluate() returned {len(column)} rows of {name!r} for {size} samples. "
            "Give one row per sample, or a Mean(total, count)."
        )
    return map_tensors(lambda tensor: widened(tensor.detach()).clone(), column)


def joined(pieces: Sequence[Column], order: Tensor | None) -> Column:
    """Rows whose shape differs from batch to batch become a list. `order` picks the rows, unless they are in order."""
    tensors = [piece for piece in pieces if isinstance(piece, Tensor)]
    if len(tensors) == len(pieces) and len({tensor.shape[1:] for tensor in tensors}) == 1:
        rows = torch.cat(tensors)
        return rows if order is None else rows[order]
    items = [item for piece in pieces for item in piece]
    return items if order is None else [items[position] for position in order.tolist()]


def as_numbers(column: Column) -> Tensor | None:
    """The column as a vector, if it has one number for each sample."""
    if isinstance(column, Tensor):
        return column if column.ndim == 1 and not column.is_complex() else None
    if not all(map(_is_number, column)):
        return None
    return torch.from_numpy(np.array([item.item() if isinstance(item, Tensor) else item for item in column]))


def as_cells(column: Column) -> list[Any] | None:
    """The column as plain numbers or text, if each sample has one of those."""
    if (vector := as_numbers(column)) is not None:
        return vector.tolist()
    is_text = isinstance(column, list) and all(isinstance(item, str) or item is None for item in column)
    return [item if item is None else str(item) for item in column] if is_text else None


def _is_number(item: object) -> bool:
    return isinstance(item, numbers.Real | np.bool_) or (isinstance(item, Tensor) and item.ndim == 0)
