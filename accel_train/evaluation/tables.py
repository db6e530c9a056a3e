"""Per-sample results as columns, and as tables by sample and by group for the terminal, CSV files and trackers."""

from __future__ import annotations

import csv
import numbers
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel_train.data.datasets import IndexedDataset, sample_name
from accel_train.errors import InputError
from accel_train.runtime.console import text_table
from accel_train.runtime.files import writing
from accel_train.runtime.nested import map_tensors
from accel_train.task import widened

MAX_GROUPS = 50_000
_MAX_PRINTED_GROUPS = 60
Column = Tensor | list[Any]
"""A tensor with a row for each sample, or a list with an object for each."""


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


@dataclass(frozen=True)
class SampleTable:
    """The columns that have one number or text for each sample. `left_out` names all else that `evaluate` gave."""

    dataset: IndexedDataset
    samples: list[int]
    columns: dict[str, Column]
    left_out: list[str]

    @property
    def header(self) -> list[str]:
        return ["index", "sample", *self.columns]

    def rows(self) -> Iterator[list[object]]:
        cells = zip(*(as_cells(column) or () for column in self.columns.values()), strict=True)
        for index, row in zip(self.samples, cells, strict=True):
            yield [index, sample_name(self.dataset, index), *row]


@dataclass(frozen=True)
class GroupTable:
    """The mean of each score within each group of samples. `by` names the column that gives the groups."""

    by: str
    groups: list[str]
    sizes: Tensor
    means: dict[str, Tensor]

    @classmethod
    def of(cls, by: str, labels: Column, columns: Mapping[str, Column]) -> GroupTable:
        cells = as_cells(labels)
        if cells is None or any(isinstance(cell, float) and not cell.is_integer() for cell in cells):
            raise InputError(f"group_by: {by!r} must hold one text or whole number for each sample")
        groups = sorted(set(cells), key=lambda cell: (cell is None, cell))
        if len(groups) > MAX_GROUPS:
            raise InputError(f"group_by: {by!r} has {len(groups):,} values, over the limit of {MAX_GROUPS:,}")
        scores = {key: as_numbers(column) for key, column in columns.items() if key != by}
        numbers = {group: number for number, group in enumerate(groups)}
        members = torch.tensor([numbers[cell] for cell in cells])
        sizes = members.bincount()
        means = {key: members.bincount(each.double()) / sizes for key, each in scores.items() if each is not None}
        if not means:
            raise InputError("group_by needs a score for each sample. Define evaluate(), and return one row for each.")
        return cls(by, list(map(str, groups)), sizes, means)

    def metrics(self) -> dict[str, float]:
        """For each score, its mean over the groups, and then its value in each."""
        metrics = {}
        for key, means in self.means.items():
            metrics[f"{key}_by_{self.by}"] = means.mean().item()
            names = (f"{key}_by_{self.by}/{group}" for group in self.groups)
            metrics.update(zip(names, means.tolist(), strict=True))
        return metrics

    @property
    def header(self) -> list[str]:
        return [self.by, "samples", *self.means]

    def rows(self) -> Iterator[list[object]]:
        """Each group, and then the two means."""
        means, total = torch.stack(list(self.means.values()), dim=1), int(self.sizes.sum())
        for group, size, row in zip(self.groups, self.sizes.tolist(), means.tolist(), strict=True):
            yield [group, size, *row]
        yield ["mean over samples", total, *(self.sizes.double() @ means / total).tolist()]
        yield ["mean over groups", total, *means.mean(0).tolist()]

    def __str__(self) -> str:
        rows = [[f"{cell:.4g}" if isinstance(cell, float) else cell for cell in row] for row in self.rows()]
        if (hidden := len(self.groups) - _MAX_PRINTED_GROUPS) > 0:
            rows[_MAX_PRINTED_GROUPS:-2] = [[f"and {hidden:,} more", *[""] * (len(self.header) - 1)]]
        return text_table(self.header, rows)


def write_csv(path: Path, table: SampleTable | GroupTable) -> None:
    def as_text(cell: Any) -> object:  # a spreadsheet would run a name that looks like a formula
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell

    with writing(path) as staging, staging.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        writer.writerow(map(as_text, table.header))
        writer.writerows(map(as_text, row) for row in table.rows())


def csv_name(checkpoint: str, prefix: str, table: SampleTable | GroupTable) -> str:
    by = f"-by-{table.by}" if isinstance(table, GroupTable) else ""
    return f"{checkpoint}-{prefix}{by}.csv".replace("/", "-")


def without_details(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Without the value of each class or group, where there is also their mean, and without a matrix's entries."""

    def is_detail(key: str) -> bool:
        if re.search(r"/[0-9]+/[0-9]+(_ema)?$", key):
            return True
        return any(key[:end] in metrics for end, letter in enumerate(key) if letter == "/")

    return {key: value for key, value in metrics.items() if not is_detail(key)}
