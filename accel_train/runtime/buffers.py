"""Putting a module's buffers back as they were, on the device and with no host read."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from accel_train.runtime.compat import copy_each, own_buffers

Slot = tuple[nn.Module, str]


class BufferGuard:
    """Remembers a module's buffers, packed by dtype so that checking and restoring take a few kernels in all."""

    def __init__(self, module: nn.Module) -> None:
        self._owners = [owner for owner in module.modules() if own_buffers(owner)]
        self._layout: list[tuple[Slot, torch.Size, torch.dtype, torch.device]] = []
        self._packs: list[_Pack] = []

    def __bool__(self) -> bool:
        return bool(self._owners)

    def _slots(self) -> dict[Slot, Tensor]:
        """Looked up afresh, since a forward pass may assign new tensors. Broadcast views cannot be written to."""
        return {
            (owner, name): buffer
            for owner in self._owners
            for name, buffer in own_buffers(owner).items()
            if buffer is not None
            and buffer.layout == torch.strided
            and (buffer.is_contiguous() or 0 not in buffer.stride())
        }

    def buffers(self) -> list[Tensor]:
        return list(self._slots().values())

    @torch.no_grad()
    def remember(self) -> None:
        slots = self._slots()
        if (layout := [(slot, b.shape, b.dtype, b.device) for slot, b in slots.items()]) != self._layout:
            kinds: dict[tuple[torch.dtype, torch.device], dict[Slot, Tensor]] = {}
            for slot, buffer in slots.items():
                kinds.setdefault((buffer.dtype, buffer.device), {})[slot] = buffer
            self._layout, self._packs = layout, [_Pack(members) for members in kinds.values()]
        for pack in self._packs:
            copy_each(pack.before_views, [slots[slot] for slot in pack.slots])

    @torch.no_grad()
    def spoiled(self) -> list[Tensor]:
        """Flags that say whether a value has stopped being finite. Masks that always held an infinity have not."""
        packs = [pack for pack in self._packs if pack.now.is_floating_point() and pack.read()]
        return [(pack.before.isfinite() & ~pack.now.isfinite()).any() for pack in packs]

    @torch.no_grad()
    def restore(self) -> None:
        for pack in self._packs:
            copy_each(pack.read(), pack.before_views)

    @torch.no_grad()
    def restore_if(self, condition: Tensor) -> None:
        for pack in self._packs:
            buffers = pack.read()
            torch.where(condition.to(pack.now.device), pack.before, pack.now, out=pack.now)
            copy_each(buffers, pack.now_views)


class _Pack:
    """Buffers of one dtype, laid end to end: as they were `before`, and as they are `now`."""

    def __init__(self, members: dict[Slot, Tensor]) -> None:
        self.slots, buffers = list(members), list(members.values())
        sizes = [buffer.numel() for buffer in buffers]
        self.before, self.now = (buffers[0].new_empty(sum(sizes)) for _ in range(2))
        self.before_views, self.now_views = (
            [piece.view(buffer.shape) for buffer, piece in zip(buffers, flat.split(sizes), strict=True)]
            for flat in (self.before, self.now)
        )

    def read(self) -> list[Tensor]:
        """Fill `now`, and return the buffers. One that has changed its shape, such as a cache, is left out."""
        buffers = []
        for (owner, name), old in zip(self.slots, self.before_views, strict=True):
            buffer = own_buffers(owner).get(name)
            is_same = buffer is not None and buffer.shape == old.shape and buffer.dtype == old.dtype
            buffers.append(buffer if buffer is not None and is_same else old)
        copy_each(self.now_views, buffers)
        return buffers
