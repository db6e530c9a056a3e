"""Giving every process the main one's buffers."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor, nn

from accel_train.runtime.distributed import Distributed
from accel_train.runtime.names import named_tensors
from accel_train.runtime.tensors import as_bytes, is_dense, overwrite, writable


def take_main_buffers(module: nn.Module, distributed: Distributed) -> None:
    """Of every buffer that has one shape on all processes."""
    if distributed.world_size > 1:
        mine = {name: buffer for name, buffer in named_buffers(module).items() if is_dense(buffer)}
        by_rank = distributed.distinct({name: buffer.shape for name, buffer in mine.items()})
        shared = [name for name, shape in by_rank[0].items() if all(each.get(name) == shape for each in by_rank)]
        copy_buffers_from_main((mine[name] for name in shared), distributed)


def copy_buffers_from_main(buffers: Iterable[Tensor], distributed: Distributed) -> None:
    """As bytes, since the backends lack many dtypes."""
    memories = [writable(buffer) for buffer in dict.fromkeys(buffers) if is_dense(buffer)]
    flat = list(map(as_bytes, memories))
    distributed.copy_from_main(flat)
    for memory, values in zip(memories, flat, strict=True):
        if memory.data_ptr() != values.data_ptr():
            overwrite(memory, values.view(memory.dtype).view(memory.shape))


def named_buffers(module: nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in named_tensors(module).items() if not isinstance(each, nn.Parameter)}
