"""Whether all processes hold the same dataset, as far as can be told without running any of its code."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from accel_train.config.describing import JsonObject
from accel_train.errors import InputError
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.nested import leaves

_ENTRIES = 16  # that are compared of each column
_DEPTH = 3  # of datasets that others wrap
_VALUES = 4096  # that are compared of each array


def refuse_differences(key: str, identity: JsonObject, parts: Iterable[Any], distributed: Distributed) -> None:
    """`parts` are the dataset and all inside it. Every process must call this."""
    columns = [(name, _marks(entries)) for part in parts for name, entries in _columns(part, type(part).__name__)]
    (first_identity, first_columns), *others = distributed.distinct((identity, columns))
    for rank, (own_identity, own_columns) in enumerate(others, 1):
        pairs = zip(first_columns, own_columns, strict=False)
        names = [name for (name, first), (other, own) in pairs if name == other and not _are_alike(first, own)]
        if own_identity != first_identity or names:
            where = "length, order or indices" if own_identity != first_identity else names[0]
            raise InputError(
                f"processes 0 and {rank} hold different {key} (its {where}), as after an unseeded random_split or "
                "shuffle. Each must hold all of the same samples in the same order, as the work is divided for you. "
                "Seed the generators before you build it, and sort file names. An attribute that may differ, such as "
                "a cache, needs a name that starts with an underscore."
            )


def _columns(dataset: Any, name: str, depth: int = _DEPTH) -> Iterator[tuple[str, Any]]:
    """Some entries of each list, array or table that is the dataset, or is a public attribute of its length."""
    if _is_column(dataset):
        yield f"{name} of samples", _some_entries(dataset)
    elif isinstance(dataset, TensorDataset):
        yield f"{name}.tensors", list(map(_some_entries, dataset.tensors))
    for attribute, value in getattr(dataset, "__dict__", {}).items():
        if attribute.startswith("_"):
            continue
        if _is_column(value) and isinstance(dataset, Sized) and len(value) == len(dataset):
            yield f"{name}.{attribute}", _some_entries(value)
        elif depth and isinstance(value, Dataset):
            yield from _columns(value, f"{name}.{attribute}", depth - 1)


def _is_column(value: Any) -> bool:
    if isinstance(value, np.ndarray) or (isinstance(value, Tensor) and _is_dense(value)):
        return value.ndim > 0
    return type(value) in (list, tuple, range) or _library(value) in ("datasets.Dataset", "pandas.DataFrame")


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized)


def _library(value: object) -> str:
    return f"{type(value).__module__.partition('.')[0]}.{type(value).__name__}"


def _some_entries(column: Any) -> list[Any]:
    places = sorted({number * len(column) // _ENTRIES for number in range(_ENTRIES)}) if len(column) else []
    if _library(column) == "datasets.Dataset":
        return column.with_format("arrow")[places].to_pylist()  # as stored, and not decoded or transformed
    if _library(column) == "pandas.DataFrame":
        return column.iloc[places].to_numpy().tolist()
    return [column[place] for place in places]


def _marks(entries: Any) -> list[object]:
    """Something small for each value. Of a path only the last part counts, as machines may keep their files apart."""
    marks: list[object] = []
    for leaf in leaves(entries):
        if isinstance(leaf, str | os.PathLike):
            marks.append(str(leaf).partition("?")[0].rpartition("/")[2][:200])
        elif isinstance(leaf, Tensor) and _is_dense(leaf):
            marks.append(leaf.detach().flatten()[:_VALUES].cpu().to(torch.complex128).abs().mean().item())
        elif isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf" and leaf.size:
            marks.append(float(np.abs(leaf.flat[:_VALUES].astype(np.float64)).mean()))
        elif isinstance(leaf, int | float | np.integer | np.floating):
            marks.append(float(leaf))
    return marks


def _are_alike(first: list[Any], second: list[Any]) -> bool:
    """Machines may round differently."""

    def is_alike(a: object, b: object) -> bool:
        if isinstance(a, float) and isinstance(b, float):
            return math.isclose(a, b, rel_tol=1e-3, abs_tol=1e-6) or (math.isnan(a) and math.isnan(b))
        return a == b

    return len(first) == len(second) and all(map(is_alike, first, second))
