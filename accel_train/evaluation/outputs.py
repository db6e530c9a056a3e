"""Joining the outputs of `predict` over many batches, and writing them to files."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel_train.checkpoint.format import write_tensors
from accel_train.errors import InputError
from accel_train.evaluation.passes import Result, dataset_order
from accel_train.evaluation.tables import joined
from accel_train.runtime.console import warn_once
from accel_train.runtime.files import write_file, writing
from accel_train.runtime.joining import join
from accel_train.runtime.nested import map_leaves, tensors

_BARE_NAME = "output"
_PLAIN = Tensor | np.generic | int | float | str | list | tuple | dict | None


class _PerSample(list[Any]):
    """One entry for each sample, as against a list that is part of the outputs' structure."""


def is_ambiguous(result: Result[Any]) -> bool:
    """Whether a list or an axis may be as long as this batch only by chance, as a feature pyramid's levels may."""
    size = len(result.samples)

    def holds_such(value: Any) -> bool:
        if isinstance(value, Tensor):
            return not value.is_nested and list(value.shape).count(size) > 1
        is_such = isinstance(value, list | tuple) and len(value) == size and bool(tensors(value))
        return is_such or any(map(holds_such, _members(value).values()))

    return holds_such(result.value)


def join_outputs(results: Sequence[Result[Any]], probe: Result[Any] | None) -> Any:
    """The outputs of one batch that held all these samples, in dataset order.

    `probe` is a batch of another size, which is only looked at to tell the samples from the structure.
    """
    return map_leaves(_as_plain_list, _join_all(results, probe, dataset_order(results)), _is_per_sample)


def write_outputs(
    stem: Path, results: Sequence[Result[Any]], probe: Result[Any] | None = None, *, in_dataset_order: bool = True
) -> None:
    """Tensors go into `stem`.safetensors. The samples' indices, and all else, go into `stem`.json."""
    samples = [index for result in results for index in result.samples]
    if in_dataset_order:
        samples.sort()
        entries = list(_flattened(_join_all(results, probe, dataset_order(results)), "", samples))
    else:  # in which a sample may come twice, so each goes by its position
        entries = list(_flattened(_join_all(results, probe, None), "", list(range(len(samples)))))
    named = dict(entries)
    if len(named) < len(entries):
        raise InputError("two of predict()'s outputs would get the same name in a file. Use keys without a dot.")
    in_tensors = {name: _own_memory(value) for name, value in named.items() if isinstance(value, Tensor)}
    others = {name: value for name, value in named.items() if name not in in_tensors}
    with writing(stem.with_suffix(".safetensors")) as staging:
        write_tensors(staging, in_tensors)
        write_file(stem.with_suffix(".json"), json.dumps({"samples": samples, "outputs": others}, default=_as_json))


def _join_all(results: Sequence[Result[Any]], probe: Result[Any] | None, order: Tensor | None) -> Any:
    every = [*results, probe] if probe else results
    joiner = _Joiner([len(result.samples) for result in every], len(results), order)
    return joiner.join([result.value for result in every], "")


@dataclasses.dataclass(frozen=True)
class _Joiner:
    """Only the first `count` batches are joined."""

    sizes: list[int]
    count: int
    order: Tensor | None

    def join(self, values: list[Any], path: str) -> Any:
        """`values` holds what each batch has at one place in its outputs."""
        values = [_as_torch(value) for value in values]
        if self._have_rows(values):
            column = joined(values[: self.count], self.order)
            return column if isinstance(column, Tensor) else _PerSample(column)
        members = [_members(value) for value in values]
        if any(each.keys() != members[0].keys() for each in members):
            raise InputError(f"predict()'s {path or _BARE_NAME} must have the same entries in every batch")
        if members[0]:
            inner = (self.join([each[key] for each in members], _below(path, key)) for key in members[0])
            return map_leaves(lambda _: next(inner), values[0], lambda value: value is not values[0])
        if any(isinstance(value, Tensor) and value.ndim for value in values):
            return self._join_further_in(values, path)
        if not isinstance(values[0], _PLAIN):
            return _leave_out(path, f"is a {type(values[0]).__name__}, which cannot be joined")
        try:
            return join(values[: self.count], self.sizes[: self.count])
        except InputError:
            return _leave_out(path, "differs from batch to batch, but not from sample to sample")

    def _join_further_in(self, values: list[Any], path: str) -> Tensor | None:
        """For a tensor whose first axis is not the samples, such as [iterations, samples, ...]."""
        shapes = [getattr(value, "shape", ()) for value in values]
        wanted = [(size,) for size in self.sizes]
        axes = [axis for axis in range(len(shapes[0])) if [shape[axis : axis + 1] for shape in shapes] == wanted]
        if len(axes) == 1:
            column = joined([value.movedim(axes[0], 0) for value in values[: self.count]], self.order)
            if isinstance(column, Tensor):
                return column.movedim(0, axes[0])
        return _leave_out(path, "has no axis that is plainly the samples'")

    def _have_rows(self, values: list[Any]) -> bool:
        pairs = list(zip(values, self.sizes, strict=True))
        if all(isinstance(value, Tensor) for value in values):
            return all(value.ndim and len(value) == size for value, size in pairs)
        if not all(isinstance(value, list | tuple) and len(value) == size for value, size in pairs):
            return False
        if len(set(self.sizes)) > 1 or not tensors(values):
            return True
        # With no batch of another size to go by, what looks like batches is taken for structure.
        is_batched = all(t.ndim == 0 or len(t) == self.sizes[0] for t in tensors(values))
        return not (isinstance(values[0], tuple) or (is_batched and any(t.ndim for t in tensors(values))))


def _leave_out(path: str, why: str) -> Any:
    remedy = "Return tensors with the samples on the first axis, or lists with one entry for each sample."
    if not path:
        raise InputError(f"predict()'s {_BARE_NAME} {why}. {remedy}")
    warn_once(f"predict()'s {path} {why}, and is left out. {remedy}")
    return None


def _members(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {}


def _flattened(value: Any, path: str, samples: list[int]) -> Iterator[tuple[str, Any]]:
    """Tensors by their dotted names. Where each sample has its own, the sample's index is part of the name."""
    if isinstance(value, _PerSample) and tensors(value):
        members: Mapping[Any, Any] = dict(zip(samples, value, strict=True))
        path = path or _BARE_NAME
    else:
        members = {} if isinstance(value, _PerSample) else _members(value)
    if not members:
        yield path or _BARE_NAME, _as_torch(value)
    for key, member in members.items():
        yield from _flattened(member, _below(path, key), samples)


def _below(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def _as_torch(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy()) if value.dtype.kind in "biufc" else value.tolist()
    return list(value.unbind()) if isinstance(value, Tensor) and value.is_nested else value


def _is_per_sample(value: object) -> bool:
    return isinstance(value, _PerSample)


def _as_plain_list(value: object) -> object:
    return list(value) if isinstance(value, _PerSample) else value


def _own_memory(tensor: Tensor) -> Tensor:
    """safetensors refuses views."""
    is_whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
    return tensor if is_whole else tensor.clone(memory_format=torch.contiguous_format)


def _as_json(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise InputError(
        f"predict() returned a {type(value).__name__}, which no file can hold. Use tensors or plain values."
    )
