"""Tensors and models that FSDP2 has split among the processes. Each function also takes ones that it has not."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor


def is_sharded(tensor: Tensor) -> TypeGuard[DTensor]:
    """Whether this is a DTensor, asked without the cost of importing that class."""
    return hasattr(tensor, "full_tensor")


def is_by_rows(tensor: Tensor) -> TypeGuard[DTensor]:
    """Whether it is sharded as FSDP does: along its first axis, among the last dimension of its mesh."""
    return is_sharded(tensor) and list(tensor.placements) == _placements(tensor.device_mesh)


def mesh_of(module: nn.Module) -> DeviceMesh | None:
    """The processes that its parameters are sharded among."""
    return next((parameter.device_mesh for parameter in module.parameters() if is_by_rows(parameter)), None)


def local(tensor: Tensor) -> Tensor:
    """This process's shard, to be changed in place."""
    if not is_sharded(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def unsharded(tensor: Tensor) -> Tensor:
    """The full tensor. If it is sharded, every process must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def rows_of(length: int, number: int, count: int) -> range:
    """Those that one of `count` shards has."""
    size = -(-length // count)
    return range(length)[number * size : (number + 1) * size]


def own_rows(length: int, mesh: DeviceMesh) -> range:
    return rows_of(length, mesh.get_local_rank(mesh.ndim - 1), mesh.size(mesh.ndim - 1))


def from_rows(rows: Tensor, shape: Sequence[int], mesh: DeviceMesh) -> Tensor:
    """The sharded tensor of which these are this process's rows."""
    from torch.distributed.tensor import DTensor

    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(rows, mesh, _placements(mesh), shape=torch.Size(shape), stride=stride)


def sharded_like(value: Tensor, model: Tensor) -> Tensor:
    """A tensor, sharded as `model` is. Of a full one, only this process's rows are read."""
    if not is_sharded(model) or is_sharded(value):
        return value if is_sharded(model) else unsharded(value)
    if is_by_rows(model):
        rows = own_rows(len(value), model.device_mesh)
        return from_rows(value[rows.start : rows.stop].contiguous(), value.shape, model.device_mesh)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value.to(model.device), model.device_mesh, model.placements, src_data_rank=None)


def _placements(mesh: DeviceMesh) -> list:
    from torch.distributed.tensor import Replicate, Shard

    return [*[Replicate()] * (mesh.ndim - 1), Shard(0)]
