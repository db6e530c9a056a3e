"""Laying the tensors of a nested value out in one block of bytes, so that they can be sent at once."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from accel_train.runtime.nested import leaves, map_leaves, map_tensors

_ALIGNMENT = 16  # the size of the widest dtype


class _Slot:
    """Stands in for a tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype, self.bytes = tuple(tensor.shape), tensor.dtype, tensor.nbytes
        self.padded_bytes = math.ceil(self.bytes / _ALIGNMENT) * _ALIGNMENT


def outline_of(value: Any) -> Any:
    """The value without the contents of its tensors."""
    return map_tensors(_Slot, value)


def packed_bytes(outline: Any) -> int:
    return sum(leaf.padded_bytes for leaf in leaves(outline) if isinstance(leaf, _Slot))


def laid_out(outline: Any, memory: Tensor) -> Any:
    """The outline with views of `memory`, a uint8 vector, for its tensors."""
    end = 0

    def view(leaf: object) -> object:
        nonlocal end
        if not isinstance(leaf, _Slot):
            return leaf
        start, end = end, end + leaf.padded_bytes
        return memory[start : start + leaf.bytes].view(leaf.dtype).view(leaf.shape)

    return map_leaves(view, outline)
