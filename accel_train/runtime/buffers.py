"""Making a skipped step leave no trace, on the device and with no host read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from accel_train.runtime.names import is_sharded, local
from accel_train.runtime.nested import leaves

Slot = tuple[nn.Module, str]


class BufferGuard:
    """Remembers a module's buffers, packed by dtype so that checking and restoring take a few kernels in all."""

    def __init__(self, module: nn.Module) -> None:
        self._owners = [part for part in module.modules() if part._buffers]
        self._layout: list[tuple[Any, ...]] = []
        self._packs: list[_Pack] = []

    def __bool__(self) -> bool:
        return bool(self._owners)

    def _slots(self) -> dict[Slot, Tensor]:
        """Looked up afresh, since a forward pass may assign new tensors. Broadcast views cannot be written to."""
        return {
            (owner, name): buffer
            for owner in self._owners
            for name, buffer in owner._buffers.items()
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
            kinds: dict[Any, dict[Slot, Tensor]] = {}
            for slot, buffer in slots.items():
                kinds.setdefault((buffer.dtype, buffer.device), {})[slot] = buffer
            self._layout, self._packs = layout, [_Pack(members) for members in kinds.values()]
        for pack in self._packs:
            torch._foreach_copy_(pack.before_views, [slots[slot] for slot in pack.slots])

    @torch.no_grad()
    def spoiled(self) -> list[Tensor]:
        """Flags that say whether a value has stopped being finite. Masks that always held an infinity have not."""
        packs = [pack for pack in self._packs if pack.now.is_floating_point() and pack.read()]
        return [(pack.before.isfinite() & ~pack.now.isfinite()).any() for pack in packs]

    @torch.no_grad()
    def restore(self) -> None:
        for pack in self._packs:
            torch._foreach_copy_(pack.read(), pack.before_views)

    @torch.no_grad()
    def restore_if(self, condition: Tensor) -> None:
        for pack in self._packs:
            buffers = pack.read()
            torch.where(condition.to(pack.now.device), pack.before, pack.now, out=pack.now)
            torch._foreach_copy_(buffers, pack.now_views)


class _Pack:
    """Buffers of one dtype, laid end to end: as they were `before`, and as they are `now`."""

    def __init__(self, members: dict[Slot, Tensor]) -> None:
        self.slots, buffers = list(members), list(members.values())
        sizes = [buffer.numel() for buffer in buffers]
        self.before, self.now = (buffers[0].new_empty(sum(sizes)) for _ in range(2))
        self.before_views, self.now_views = (
            [part.view(buffer.shape) for buffer, part in zip(buffers, flat.split(sizes), strict=True)]
            for flat in (self.before, self.now)
        )

    def read(self) -> list[Tensor]:
        """Fill `now`, and return the buffers. One that has changed its shape, such as a cache, is left out."""
        buffers = []
        for (owner, name), old in zip(self.slots, self.before_views, strict=True):
            buffer = owner._buffers.get(name)
            is_same = buffer is not None and buffer.shape == old.shape and buffer.dtype == old.dtype
            buffers.append(buffer if buffer is not None and is_same else old)
        torch._foreach_copy_(self.now_views, buffers)
        return buffers


class _Gate(TorchDispatchMode):
    """Undoes writes to the given storages where `skip` is true."""

    def __init__(self, storages: set[int], skip: Tensor) -> None:
        super().__init__()
        self.storages, self.skip = storages, skip

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        lerp = torch.ops.aten._foreach_lerp_
        if func in (lerp.List, lerp.Scalar):  # an EMA: a weight of zero does it, with no copy of the model
            weights = args[2] if func is lerp.List else [args[2]] * len(args[0])
            gated = {id(w): torch.where(self.skip, 0.0, w) for w in {id(w): w for w in weights}.values()}
            for target, source, weight in zip(args[0], args[1], weights, strict=True):
                local(target).lerp_(local(source), local(gated[id(weight)]))
            return None
        written = []
        if func._schema.is_mutable:
            for position, argument in enumerate(func._schema.arguments):
                if argument.alias_info is not None and argument.alias_info.is_write:
                    written += leaves(args[position] if position < len(args) else kwargs.get(argument.name))
        guarded = [local(t) for t in written if t is not None and _storage(t) in self.storages]
        before = [tensor.clone() for tensor in guarded]
        result = func(*args, **kwargs)
        for tensor, old in zip(guarded, before, strict=True):
            tensor.copy_(torch.where(self.skip, old, tensor))
        return result


def _storage(tensor: Tensor) -> int:
    return local(tensor).untyped_storage().data_ptr()


@torch.no_grad()
def call_unless(skip: Tensor, function: Callable[[], object], parameters: list[nn.Parameter]) -> None:
    """Call a function so that it changes none of these parameters if the device flag `skip` is true."""
    homes = [parameter.data for parameter in parameters]
    with _Gate({_storage(home) for home in homes}, skip):
        function()
    for parameter, home in zip(parameters, homes, strict=True):
        if not is_sharded(parameter) and parameter.data_ptr() != home.data_ptr():  # `parameter.data = ...`
            parameter.data = home.copy_(torch.where(skip, home, parameter))
