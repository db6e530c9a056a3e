"""Means that stay exact however their samples are split over micro-batches and processes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from accel_train.errors import InputError

_NUMPY = (np.generic, np.ndarray)  # torch.compile cannot trace their union


class Part(NamedTuple):
    """One quotient of a `Mean`. Without a count, `total` is already a mean over the micro-batch's samples."""

    total: Tensor
    count: Tensor | float | None  # type: ignore[assignment]


class Mean:
    """`total / count`, left undivided so that the division can use the count of the whole batch.

    Means can be scaled, and added to each other and to plain scalars. A Mean is the user's word on how a term is
    pooled, so the code that computed it is not traced.

    Args:
        total: a scalar, such as the error summed over the valid pixels.
        count: a scalar without a gradient, such as the number of valid pixels. It may be zero.

    In `evaluate`, `total` may be a vector with one entry for each class, and `count` then a scalar or such a vector.

    Example:
        >>> import torch, accel_train as at
        >>> error, valid = torch.tensor([1.0, 3.0, 9.0]), torch.tensor([True, True, False])
        >>> at.Mean((error * valid).sum(), valid.sum()).value
        tensor(2.)
    """

    __array_ufunc__ = None  # so that NumPy leaves `np.float32(2) * mean` to us

    def __init__(self, total: Tensor | float, count: Tensor | float) -> None:
        total = _scalar_or_vector(total, "a Mean's total")
        if isinstance(count, Tensor) or (isinstance(count, _NUMPY) and count.size > 1):
            count = _scalar_or_vector(count, "a Mean's count")
            if count.ndim and count.shape != total.shape:
                raise InputError(
                    f"a Mean's count must be a scalar, or have its total's shape {list(total.shape)}, but has shape "
                    f"{list(count.shape)}. Reduce it with .sum()."
                )
        elif isinstance(count, _NUMPY):
            count = count.item()
        if isinstance(count, Tensor) and count.requires_grad:
            raise InputError("a Mean's count gets no gradient, but this one has one. If that is meant, .detach() it.")
        self.parts: tuple[Part, ...] = (Part(total, count),)

    @classmethod
    def _of(cls, parts: tuple[Part, ...]) -> Mean:
        mean = object.__new__(cls)
        mean.parts = parts
        return mean

    @property
    def value(self) -> Tensor:
        """The mean over this micro-batch alone. A term with a count of zero adds zero."""
        terms = [total if count is None else total * reciprocal(count) for total, count in self.parts]
        return sum(terms[1:], terms[0])

    def __add__(self, other: Mean | Tensor | float) -> Mean:
        if isinstance(other, int | float) and other == 0:  # where sum() starts
            return self
        parts = list(self.parts)
        for new in as_mean(other, "a term added to a Mean").parts:
            for index, old in enumerate(parts):
                # Only identity counts as equal: counts that happen to agree now may differ in the next micro-batch.
                if old.count is new.count and not isinstance(new.count, int | float):
                    parts[index] = Part(old.total + new.total, old.count)
                    break
            else:
                parts.append(new)
        return Mean._of(tuple(parts))

    __radd__ = __add__

    def __mul__(self, factor: Tensor | float) -> Mean:
        if isinstance(factor, Mean):
            raise InputError("Means cannot be multiplied: the product would depend on how the batch is split")
        check = _scalar_or_vector if self.parts[0].total.ndim else _scalar
        return Mean._of(tuple(Part(check(total * factor, "a scaled Mean"), count) for total, count in self.parts))

    __rmul__ = __mul__

    def __truediv__(self, divisor: Tensor | float) -> Mean:
        return self.__mul__(1 / divisor)

    def __neg__(self) -> Mean:
        return self * -1

    def __sub__(self, other: Mean | Tensor | float) -> Mean:
        return self.__add__(-other)

    def __rsub__(self, other: Tensor | float) -> Mean:
        return -self + other

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        """Arithmetic with a tensor arrives here. Python would find the operators alone, but torch.compile would not."""
        if len(args) == 2 and not kwargs:
            left, right = args
            if func in (Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__iadd__, Tensor.__radd__):
                return as_mean(left, "a term added to a Mean").__add__(right)
            if func in (Tensor.sub, Tensor.sub_, Tensor.__sub__, Tensor.__isub__):
                return as_mean(left, "a term added to a Mean").__sub__(right)
            if func is Tensor.__rsub__:
                return as_mean(right, "a term added to a Mean").__sub__(left)
            if func in (Tensor.mul, Tensor.__mul__, Tensor.__rmul__):
                return left.__mul__(right) if isinstance(left, Mean) else right.__mul__(left)
            if func in (Tensor.__rtruediv__, Tensor.__rdiv__) and not isinstance(left, Mean):
                return right.__truediv__(left)
            if func in (Tensor.div, Tensor.__truediv__) and not isinstance(right, Mean):
                return left.__truediv__(right)
        raise InputError("a Mean can only be scaled and added. Apply other functions to its total, term by term.")

    def __repr__(self) -> str:
        return " + ".join(f"Mean({total}, {count})" for total, count in self.parts)


def reciprocal(count: Tensor | float) -> Tensor | float:
    """1 / count, and 0 for an empty count."""
    if isinstance(count, Tensor):
        return torch.where(count == 0, 0.0, 1 / count)
    return 1 / count if count else 0.0


def on_device(value: Tensor | float, device: torch.device) -> Tensor:
    """A float32 scalar, made without a copy from the host."""
    if isinstance(value, Tensor) and value.device.type == device.type:
        return value.detach().reshape(()).float()
    return torch.full((), float(value), device=device)


def _scalar(value: Any, name: str) -> Tensor:
    if isinstance(value, _NUMPY) and value.size == 1:
        value = value.item()
    if isinstance(value, int | float):
        return torch.tensor(float(value))
    if not isinstance(value, Tensor) or value.numel() != 1:
        got = f"has shape {list(value.shape)}" if isinstance(value, Tensor) else f"is a {type(value).__name__}"
        raise InputError(f"{name} must be a scalar, but {got}. Reduce it with .mean(), or use Mean(total, count).")
    return value.reshape(()) if value.ndim else value


def _scalar_or_vector(value: Any, name: str) -> Tensor:
    if isinstance(value, np.ndarray) and value.size > 1:
        value = torch.as_tensor(value)
    is_vector = isinstance(value, Tensor) and value.ndim == 1 and len(value) > 1
    return value if is_vector else _scalar(value, name)


def as_scalar_mean(value: Any, name: str) -> Mean:
    """`as_mean`, for where a vector has no meaning."""
    mean = as_mean(value, name)
    for part in mean.parts:
        if part.total.ndim:
            raise InputError(
                f"{name} must be a scalar, but its total has shape {list(part.total.shape)}. Reduce it with .sum(). "
                "Only evaluate() may return a Mean for each class."
            )
    return mean


def as_mean(value: Any, name: str) -> Mean:
    """A Mean as it is, and a plain scalar as a mean over the micro-batch's samples."""
    return value if isinstance(value, Mean) else Mean._of((Part(_scalar(value, name), None),))


@dataclass
class _Sum:
    total: float = 0.0
    count: float = 0.0


class Sums:
    """The running total and count of each part of some Means, by name, in float64 on the host."""

    def __init__(self, saved: Mapping[str, list[list[float]]] | None = None) -> None:
        self._sums = {name: [_Sum(*pair) for pair in pairs] for name, pairs in (saved or {}).items()}

    def add(self, name: str, position: int, total: float, count: float) -> None:
        sums = self._sums.setdefault(name, [])
        while len(sums) <= position:
            sums.append(_Sum())
        sums[position].total += total
        sums[position].count += count

    def has_counted(self, name: str) -> bool:
        return any(each.count for each in self._sums[name])

    def means(self, empty: float = math.nan) -> dict[str, float]:
        """Each name's mean, or `empty` where nothing was counted."""
        quotients = {name: [s.total / s.count for s in sums if s.count] for name, sums in self._sums.items()}
        return {name: sum(terms) if terms else empty for name, terms in quotients.items()}

    def as_json(self) -> dict[str, list[list[float]]]:
        """What the constructor takes."""
        return {name: [[s.total, s.count] for s in sums] for name, sums in self._sums.items()}
