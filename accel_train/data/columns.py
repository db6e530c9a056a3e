"""Values with one entry for each sample, such as weights and classes. A large array is used as it is, with no copy."""

from __future__ import annotations

import array
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from accel_train.errors import InputError, suggest

CHUNK = 2**20
_MAX_DIRECT_CODE = 2**16


class Codes(NamedTuple):
    """A small whole number for each sample, equal where their values are, and how many samples have each number."""

    codes: np.ndarray
    counts: np.ndarray


def column(dataset: Any, values: Any, key: str) -> Any:
    """The values themselves, or those of the dataset's attribute or column of that name."""
    if isinstance(values, str):
        values = _named(dataset, values, key)
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    elif hasattr(values, "__array__"):
        values = np.asarray(values)
    if isinstance(values, Mapping) or not hasattr(values, "__len__"):
        raise InputError(f"{key} must have one entry for each sample, or name such an attribute or column")
    if len(values) != len(dataset):
        raise InputError(f"{key} has {len(values):,} entries for {len(dataset):,} samples. Give one for each.")
    return values


def _named(dataset: Any, name: str, key: str) -> Any:
    columns = list(getattr(dataset, "column_names", None) or ())
    if name in columns:
        as_stored = dataset.with_format(None) if hasattr(dataset, "with_format") else dataset  # with no transform
        return as_stored[name][:]  # Hugging Face's datasets, and Shards
    if hasattr(dataset, name):
        values = getattr(dataset, name)
        return values() if callable(values) else values
    if isinstance(dataset, Subset):
        values = column(dataset.dataset, name, key)
        return (
            values[np.asarray(dataset.indices)]
            if isinstance(values, np.ndarray)
            else [values[i] for i in dataset.indices]
        )
    if isinstance(dataset, ConcatDataset):
        members = [column(member, name, key) for member in dataset.datasets]
        if all(isinstance(values, np.ndarray) for values in members):
            return np.concatenate(members)
        return [value for values in members for value in values]
    if isinstance(dataset, list | tuple) and dataset and isinstance(dataset[0], Mapping):
        columns = list(map(str, dataset[0]))
        if name in columns:
            return [sample[name] for sample in dataset]
    known = columns + [attribute for attribute in getattr(dataset, "__dict__", {}) if not attribute.startswith("_")]
    raise InputError(f"{key}: {type(dataset).__name__} has no attribute or column {name!r}. {suggest(name, known)}")


def chunks(length: int, size: int = CHUNK) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, length, size))


def as_weights(values: Any, key: str) -> np.ndarray:
    try:
        weights = np.asarray(values)
        weights = weights if weights.dtype.kind in "biuf" else weights.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{key} must be numbers ({error})") from error
    if weights.ndim != 1:
        raise InputError(f"{key} must be one number for each sample, not an array of shape {weights.shape}")
    if not 0 <= weights.min() <= weights.max() < np.inf or weights.max() == 0:
        raise InputError(
            f"{key} must be finite, 0 or more and not all 0, but go from {weights.min()} to {weights.max()}"
        )
    return weights


def as_codes(values: Any, key: str) -> Codes:
    """Small whole numbers stand for themselves. Other values are numbered as they first appear."""
    if isinstance(values, list | tuple | range) and isinstance(values[0], int | np.integer):
        values = np.asarray(values)
    is_array = isinstance(values, np.ndarray) and values.dtype != object
    if (
        is_array
        and values.ndim == 1
        and values.dtype.kind in "biu"
        and 0 <= values.min() <= values.max() < _MAX_DIRECT_CODE
    ):
        codes = values.view(np.uint8) if values.dtype == bool else values
    else:
        codes = _numbered_in_chunks(values, key) if is_array else _numbered(values, {}, key)
    size = int(codes.max()) + 1
    counts = sum(np.bincount(codes[chunk].astype(np.int64), minlength=size) for chunk in chunks(len(codes)))
    return Codes(codes, np.asarray(counts))


def _numbered(values: Any, numbers: dict[object, int], key: str) -> np.ndarray:
    codes = array.array("i")
    for value in values:
        value = value.tolist() if hasattr(value, "tolist") else value
        value = tuple(value) if isinstance(value, list) else value
        if value is None or value != value:
            raise InputError(f"{key} has no value for some samples ({value}). Give those a value of their own.")
        codes.append(numbers.setdefault(value, len(numbers)))
    return np.asarray(codes)


def _numbered_in_chunks(values: np.ndarray, key: str) -> np.ndarray:
    numbers: dict[object, int] = {}
    codes = np.empty(len(values), np.uint8)
    for chunk in chunks(len(values)):
        axis = 0 if values.ndim > 1 else None
        distinct, firsts, inverse = np.unique(values[chunk], return_index=True, return_inverse=True, axis=axis)
        by_appearance = np.argsort(firsts)
        own = np.empty(len(distinct), np.int64)
        own[by_appearance] = _numbered(distinct[by_appearance], numbers, key)
        codes = codes.astype(np.promote_types(codes.dtype, np.min_scalar_type(len(numbers))), copy=False)
        codes[chunk] = own[inverse.reshape(-1)]
    return codes


def digest_column(values: np.ndarray, dtype: type) -> str:
    """The same for the same numbers, whether they came as a list, an array or a tensor."""
    hasher = hashlib.sha256()
    for chunk in chunks(len(values)):
        hasher.update(np.ascontiguousarray(values[chunk], dtype=dtype).data)
    return hasher.hexdigest()[:16]
