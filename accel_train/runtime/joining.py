"""Joining what several micro-batches hold into what the whole batch would have held."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from accel_train.errors import InputError
from accel_train.runtime.nested import leaves, map_leaves

_PLAIN = Tensor | np.ndarray | np.generic | int | float | str | bytes | None


class Unjoinable(InputError):
    """Something differs between micro-batches in a way that no whole batch could."""


class _LeftOut:
    """Stands for what could not be joined, so that only a use of it is an error."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def _refuse(self, *_: object) -> NoReturn:
        raise Unjoinable(self.reason)

    __getitem__ = __len__ = __bool__ = __float__ = __index__ = __neg__ = __invert__ = __lt__ = __gt__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __pow__ = _refuse
    __eq__ = __ne__ = __le__ = __ge__ = __and__ = __or__ = __matmul__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # as pickle and torch ask for
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        raise Unjoinable(next(leaf.reason for leaf in leaves([args, kwargs]) if isinstance(leaf, cls)))


def portable(value: Any) -> Any:
    """Without the objects that could be neither joined nor sent to another process."""

    def kept(leaf: object) -> object:
        return leaf if isinstance(leaf, _PLAIN) else _LeftOut(f"it uses a {type(leaf).__name__}, which has no rows")

    return map_leaves(kept, value)


def is_sample_list(value: object, size: int) -> bool:
    """Whether this is a list with one entry for each sample, as against a list of batched tensors."""
    if not isinstance(value, list | tuple) or len(value) != size or hasattr(value, "_fields"):
        return False
    tensors = [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]
    return not tensors or any(
        tensor.ndim and len(tensor) != size for tensor in tensors if size > 1 or 1 not in tensor.shape
    )


def join(values: Sequence[Any], sizes: Sequence[int], strict: bool = True) -> Any:
    """Rows and lists of samples are put end to end, and a scalar tensor becomes its mean over the samples.

    If `strict`, every tensor must have its samples on its first axis. If not, another axis may hold them, and what
    cannot be joined raises only once it is used.
    """
    try:
        return _joined(values, sizes, strict)
    except Unjoinable as error:
        if strict:
            raise
        return _LeftOut(str(error))


def _joined(values: Sequence[Any], sizes: Sequence[int], strict: bool) -> Any:
    first = values[0]
    if isinstance(first, _LeftOut):
        return first
    if isinstance(first, Tensor | np.ndarray):
        return _joined_arrays(values, sizes, strict)
    pairs = list(zip(values, sizes, strict=True))
    has_one_each = all(isinstance(value, list | tuple) and len(value) == size for value, size in pairs)
    if has_one_each and (len(set(sizes)) > 1 or any(is_sample_list(value, size) for value, size in pairs)):
        return [item for value in values for item in value]
    children = [_children(value) for value in values]
    if any(type(value) is not type(first) for value in values) or len(set(map(len, children))) > 1:
        raise Unjoinable("micro-batches must have the same structure, so that they can be joined")
    if children[0] and children[0][0] is first:
        if any(value != first for value in values[1:]):
            raise Unjoinable(
                f"a value of type {type(first).__name__} that differs between micro-batches cannot be joined. Use a "
                "tensor, or a list with one value for each sample"
            )
        return first
    joined = (join(group, sizes, strict) for group in zip(*children, strict=True))
    return map_leaves(lambda _: next(joined), first, lambda value: value is not first)


def _children(value: Any) -> list[Any]:
    """What a container holds directly. Anything else is its own only child."""
    found: list[Any] = []
    map_leaves(found.append, value, lambda each: each is not value)
    return found


def _joined_arrays(values: Sequence[Any], sizes: Sequence[int], strict: bool) -> Any:
    first, shapes = values[0], [tuple(getattr(value, "shape", ())) for value in values]
    if not any(shapes):
        if isinstance(first, np.ndarray):
            return first
        if not first.is_floating_point():
            raise Unjoinable("an integer scalar cannot be joined. Give one for each sample")
        # Written so that a value that all share, such as a temperature, comes back exactly.
        return first + sum((value - first) * (size / sum(sizes)) for value, size in zip(values, sizes, strict=True))
    pairs = list(zip(shapes, sizes, strict=True))
    axes = [axis for axis in range(1 if strict else first.ndim) if all(s[axis : axis + 1] == (n,) for s, n in pairs)]
    if not axes:
        shape, size = next((pair for pair in pairs if pair[0][:1] != pair[1:]), pairs[0])
        raise Unjoinable(
            f"a tensor of shape {list(shape)} for {size} samples cannot be joined with other micro-batches'. "
            "Each tensor must be a scalar, or have one row for each sample: return several views as a tuple"
        )
    if len(rows := {shape[: axes[0]] + shape[axes[0] + 1 :] for shape in shapes}) > 1:
        raise Unjoinable(
            f"rows of the shapes {sorted(rows)} in one place cannot be joined. Pad or pool them to one size, and leave "
            "out what compares samples, such as logits"
        )
    return np.concatenate(values, axes[0]) if isinstance(first, np.ndarray) else torch.cat(list(values), axes[0])
