"""From the Means of `evaluate`, and from what `summarize` returns, to one number for each key."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from accel_train.errors import InputError
from accel_train.mean import Mean, Sums, as_mean, on_device

MAX_ENTRIES = 100_000


class Quotient(NamedTuple):
    """One part of a Mean. `total_and_count` is [2], or [2, classes]."""

    name: str
    position: int
    total_and_count: Tensor


def quotients_of(name: str, value: object, size: int, device: torch.device) -> list[Quotient]:
    """A plain scalar is a mean over the batch's `size` samples."""
    quotients = []
    for position, (total, count) in enumerate(as_mean(value, f"evaluate()'s {name!r}").parts):
        if count is None:
            total, count = total.float() * size, size
        pair = [
            each.detach().to(device).float() if _is_vector(each) else on_device(each, device) for each in (total, count)
        ]
        quotients.append(Quotient(name, position, torch.stack(torch.broadcast_tensors(*pair))))
    return quotients


def means_of(quotients: Iterable[Quotient]) -> dict[str, float]:
    sums = Sums()
    shapes: dict[str, torch.Size] = {}
    for name, position, pair in quotients:
        if shapes.setdefault(name, pair.shape[1:]) != pair.shape[1:]:
            raise InputError(
                f"evaluate()'s Mean {name!r} has another length in each batch. A vector has one entry for each class: "
                "use bincount's minlength, or reduce it with .sum()."
            )
        if pair.ndim == 1:
            sums.add(name, position, *pair.tolist())
        for number, (total, count) in enumerate(pair.T.tolist() if pair.ndim == 2 else ()):
            sums.add(f"{name}/{number}", position, total, count)
    means, scores = sums.means(), {}
    for name, shape in shapes.items():
        if not shape:
            scores[name] = means[name]
            continue
        keys = [f"{name}/{number}" for number in range(shape[0])]
        scores |= _by_class(name, [means[key] for key in keys], [sums.has_counted(key) for key in keys])
    return scores


def summary_numbers(summary: Any) -> dict[str, float]:
    if not isinstance(summary, Mapping):
        raise InputError(f"summarize() must return a dict of numbers, not a {type(summary).__name__}")
    numbers: dict[str, float] = {}
    for key, value in summary.items():
        try:
            numbers |= _numbers_in(key, value.value if isinstance(value, Mean) else value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"summarize() must return a dict of numbers, vectors or matrices, but {key!r} is none ({error})"
            ) from error
    return numbers


def _numbers_in(key: str, value: Any) -> dict[str, float]:
    """A vector is taken by class, with NaN for a class that never came up. A matrix and a dict go by their entries."""
    if isinstance(value, Mapping):
        return {f"{key}/{inner}": number for inner, number in summary_numbers(value).items()}
    shape = getattr(value, "shape", ())
    if math.prod(shape) == 1 or len(shape) > 2:
        return {key: float(value)}
    if math.prod(shape) > MAX_ENTRIES:
        raise ValueError(f"it has over {MAX_ENTRIES:,} entries: save it yourself")
    if len(shape) == 2:
        return {f"{key}/{i}/{j}": float(entry) for i, row in enumerate(value.tolist()) for j, entry in enumerate(row)}
    each = list(map(float, value.tolist()))
    return _by_class(key, each, [not math.isnan(number) for number in each])


def _is_vector(value: object) -> TypeGuard[Tensor]:
    return getattr(value, "ndim", 0) == 1


def _by_class(name: str, values: list[float], came_up: list[bool]) -> dict[str, float]:
    """The mean over the classes that came up, and then the value of each class."""
    present = list(itertools.compress(values, came_up))
    mean = sum(present) / len(present) if present else math.nan
    return {name: mean} | {f"{name}/{number}": value for number, value in enumerate(values)}
