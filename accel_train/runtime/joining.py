"""Joining what `predict` returned for several micro-batches into what it would have returned for all at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from accel_train.errors import InputError
from accel_train.runtime.nested import map_leaves, tensors

_SHAPE_RULE = "Each tensor must be a scalar, or have one row for each sample"


class Piece(NamedTuple):
    """The leaves of one micro-batch's outputs. A list with one plain value for each sample is one leaf."""

    size: int
    leaves: list[Any]

    @classmethod
    def of(cls, outputs: Any, size: int) -> Piece:
        piece = cls(size, [])
        map_leaves(piece.leaves.append, outputs, piece.is_column)
        for leaf in piece.leaves:
            if isinstance(leaf, Tensor | np.ndarray) and leaf.ndim and len(leaf) != size:
                raise InputError(
                    f"predict() returned a tensor of shape {list(leaf.shape)} for {size} samples, which cannot be "
                    f"joined with other micro-batches'. {_SHAPE_RULE}: return several views as a tuple."
                )
        return piece

    def is_column(self, value: object) -> bool:
        return isinstance(value, list | tuple) and len(value) == self.size and not tensors(value)

    def refill(self, outputs: Any, leaves: Sequence[Any]) -> Any:
        """The outputs that this piece was made of, with other leaves."""
        remaining = iter(leaves)
        return map_leaves(lambda _: next(remaining), outputs, self.is_column)


def join(pieces: Sequence[Piece]) -> list[Any]:
    """Rows and lists are put end to end, and a scalar tensor becomes its mean over the samples."""
    if len({len(piece.leaves) for piece in pieces}) > 1:
        raise InputError("predict() must return the same structure for every micro-batch, so that they can be joined")
    sizes = [piece.size for piece in pieces]
    return [_joined(values, sizes) for values in zip(*(piece.leaves for piece in pieces), strict=True)]


def _joined(values: Sequence[Any], sizes: list[int]) -> Any:
    first = values[0]
    if isinstance(first, list | tuple):
        return [item for value in values for item in value]
    if not isinstance(first, Tensor | np.ndarray):
        if any(type(value) is not type(first) or value != first for value in values[1:]):
            raise InputError(
                f"predict() returned a {type(first).__name__} that differs between micro-batches, so they cannot be "
                "joined. Return a tensor, or a list with one value for each sample."
            )
        return first
    shapes = {getattr(value, "shape", None) and tuple(value.shape[1:]) for value in values}
    if len(shapes) > 1:
        raise InputError(
            f"predict() returned rows of the shapes {sorted(shapes, key=str)} in one place, which cannot be joined. "
            "Pad or pool them to one size, and leave out what compares samples, such as logits."
        )
    if isinstance(first, np.ndarray):
        return np.concatenate(values) if first.ndim else first
    if first.ndim:
        return torch.cat(list(values))
    if not first.is_floating_point():
        raise InputError("predict() returned an integer scalar, which cannot be joined. Give one for each sample.")
    # Written so that a value that all share, such as a temperature, comes back exactly.
    return first + sum((value - first) * (size / sum(sizes)) for value, size in zip(values, sizes, strict=True))
