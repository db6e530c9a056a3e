"""Staging: the copy of the state in host memory, from which a checkpoint is written while training goes on."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from accel_train.runtime.console import warn

Key = TypeVar("Key", bound=Hashable)
TensorsByFile = dict[str, dict[str, Tensor]]
_MAX_BLOCK_BYTES = 2**28
_ALIGNMENT = 64


class StagingBuffers:
    """Host memory for one copy of the state, which each save uses again."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, str], Tensor] = {}

    def reservation(self, tensors: TensorsByFile) -> Callable[[], None]:
        """A function that allocates the buffers for such tensors. It holds none of them, so any thread may call it."""
        specs = _specs_of(tensors)

        def reserve() -> None:
            try:
                self._buffers = allocate(specs)
            except RuntimeError as error:
                warn(f"there is no host memory for a copy of the state ({error}). The first save will try again.")
            for buffer in self._buffers.values():
                buffer.zero_()  # the system hands memory over only when it is first written to

        return reserve

    @torch.no_grad()
    def copy(self, tensors: TensorsByFile, *, compare: bool) -> tuple[TensorsByFile, bool]:
        """The copies, and if asked to `compare`, whether they equal the previous ones."""
        is_unchanged = self._fit(_specs_of(tensors)) and compare
        copies: TensorsByFile = {file: {} for file in tensors}
        gpus = set()
        for file in tensors:
            for name, tensor in tensors[file].items():
                buffer = copies[file][name] = self._buffers[file, name]
                is_unchanged = is_unchanged and torch.equal(buffer, tensor.cpu())
                if not is_unchanged:
                    buffer.copy_(tensor, non_blocking=tensor.is_cuda)
                if tensor.is_cuda:
                    gpus.add(tensor.device)
        for gpu in gpus:
            torch.cuda.synchronize(gpu)
        return copies, is_unchanged

    def _fit(self, specs: dict[tuple[str, str], BufferSpec]) -> bool:
        """Have exactly these buffers. Returns whether that was so already."""
        count_before = len(self._buffers)
        self._buffers = {key: self._buffers[key] for key, spec in specs.items() if spec.matches(self._buffers.get(key))}
        missing = {key: spec for key, spec in specs.items() if key not in self._buffers}
        self._buffers |= allocate(missing)
        return not missing and count_before == len(specs)


def _specs_of(tensors: TensorsByFile) -> dict[tuple[str, str], BufferSpec]:
    return {(file, name): BufferSpec.of(tensor) for file in tensors for name, tensor in tensors[file].items()}


class BufferSpec(NamedTuple):
    """The form of a tensor's copy. That of a GPU's tensor is pinned."""

    shape: torch.Size
    dtype: torch.dtype
    is_pinned: bool

    @classmethod
    def of(cls, tensor: Tensor) -> BufferSpec:
        return cls(tensor.shape, tensor.dtype, tensor.is_cuda)

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    def matches(self, buffer: Tensor | None) -> bool:
        return buffer is not None and buffer.shape == self.shape and buffer.dtype == self.dtype


@dataclass
class _Block:
    memory: Tensor
    used: int = 0

    def has_room_for(self, spec: BufferSpec) -> bool:
        return self.used + spec.nbytes <= len(self.memory)

    def take(self, spec: BufferSpec) -> Tensor:
        start = self.used
        self.used += _aligned(spec.nbytes)
        return self.memory[start : start + spec.nbytes].view(spec.dtype).view(spec.shape)


def allocate(specs: Mapping[Key, BufferSpec]) -> dict[Key, Tensor]:
    """A contiguous buffer for each spec, packed first-fit into a few blocks whose sizes are powers of two.

    torch rounds each request for pinned memory up to a power of two, which would waste 60% on a ViT-B's tensors.
    """
    buffers = {
        key: torch.empty(spec.shape, dtype=spec.dtype, device="cpu") for key, spec in specs.items() if not spec.nbytes
    }
    for is_pinned in (False, True):
        own = {key: spec for key, spec in specs.items() if spec.nbytes and spec.is_pinned == is_pinned}
        left = sum(_aligned(spec.nbytes) for spec in own.values())
        blocks: list[_Block] = []
        for key, spec in sorted(own.items(), key=lambda item: -item[1].nbytes):
            block = next((block for block in blocks if block.has_room_for(spec)), None)
            if block is None:
                block = _Block(
                    torch.empty(_block_bytes(spec, left), dtype=torch.uint8, device="cpu", pin_memory=is_pinned)
                )
                blocks.append(block)
            buffers[key] = block.take(spec)
            left -= _aligned(spec.nbytes)
    return buffers


def _block_bytes(spec: BufferSpec, left: int) -> int:
    """A power of two that holds this buffer, and that what is `left` to place can otherwise fill."""
    return max(2 ** math.ceil(math.log2(spec.nbytes)), min(_MAX_BLOCK_BYTES, 2 ** math.floor(math.log2(left))))


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
