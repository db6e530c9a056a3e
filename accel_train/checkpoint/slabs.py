"""Host memory for a copy of the state, carved from a few slabs.

torch rounds each request for pinned memory up to a power of two, which would waste 60% on a ViT-B's tensors. So only
powers of two are asked for, and the tensors are packed into them.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

Key = TypeVar("Key", bound=Hashable)
SLAB_BYTES = 2**28
_ALIGNMENT = 64


class Need(NamedTuple):
    """What a tensor's copy has to be like."""

    shape: torch.Size
    dtype: torch.dtype
    is_pinned: bool

    @classmethod
    def of(cls, tensor: Tensor) -> Need:
        return cls(tensor.shape, tensor.dtype, tensor.is_cuda)

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    def is_met_by(self, buffer: Tensor | None) -> bool:
        return buffer is not None and buffer.shape == self.shape and buffer.dtype == self.dtype


@dataclass
class _Slab:
    memory: Tensor
    used: int = 0

    def has_room_for(self, need: Need) -> bool:
        return self.used + need.nbytes <= len(self.memory)

    def take(self, need: Need) -> Tensor:
        start = self.used
        self.used += _aligned(need.nbytes)
        return self.memory[start : start + need.nbytes].view(need.dtype).view(need.shape)


def carve(needs: Mapping[Key, Need]) -> dict[Key, Tensor]:
    """A contiguous buffer for each need. The largest go first, each into the first slab that has room."""
    buffers = {
        key: torch.empty(need.shape, dtype=need.dtype, device="cpu") for key, need in needs.items() if not need.nbytes
    }
    for is_pinned in (False, True):
        own = {key: need for key, need in needs.items() if need.nbytes and need.is_pinned == is_pinned}
        left = sum(_aligned(need.nbytes) for need in own.values())
        slabs: list[_Slab] = []
        for key, need in sorted(own.items(), key=lambda item: -item[1].nbytes):
            slab = next((slab for slab in slabs if slab.has_room_for(need)), None)
            if slab is None:
                slab = _Slab(
                    torch.empty(_slab_bytes(need, left), dtype=torch.uint8, device="cpu", pin_memory=is_pinned)
                )
                slabs.append(slab)
            buffers[key] = slab.take(need)
            left -= _aligned(need.nbytes)
    return buffers


def _slab_bytes(need: Need, left: int) -> int:
    """A power of two that holds this need, and that what is `left` to place can otherwise fill."""
    return max(2 ** math.ceil(math.log2(need.nbytes)), min(SLAB_BYTES, 2 ** math.floor(math.log2(left))))


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
