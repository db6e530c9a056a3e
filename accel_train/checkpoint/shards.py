"""The tensors of a checkpoint that FSDP has sharded. Each process of one group has a file with its rows of them all.

The files have the layout of torch's distributed checkpoints in safetensors, so `HuggingFaceStorageReader` opens them.
torch's writer is not used: it first turns a whole shard into bytes, and has the main process plan for every rank.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from accel_train.checkpoint import format
from accel_train.checkpoint.folder import retrying
from accel_train.checkpoint.format import MODEL, Contents, shard_name
from accel_train.checkpoint.manifest import FileRecord, SavedShards
from accel_train.checkpoint.opening import open_checkpoint
from accel_train.runtime.sharding import from_rows, is_by_rows, is_sharded, local, own_rows, rows_of, unsharded

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

OWN = "shard"
"""Among staged tensors, stands for the name of this process's file."""


class Share(NamedTuple):
    """Which file a process writes. `number` is None in a group that only holds another copy."""

    number: int | None
    saved: SavedShards


def key_of(file: str, name: str) -> str:
    """A tensor's name within a shard's file. Those of the model keep theirs."""
    return name if file == MODEL else f"{file.removesuffix('.safetensors')}:{name}"


def split(
    tensors: Mapping[str, Mapping[str, Tensor]], is_main: bool
) -> tuple[dict[str, dict[str, Tensor]], Share | None]:
    """What this process has to write, by file. Every process must call this."""
    mesh = next((each.device_mesh for file in tensors.values() for each in file.values() if is_by_rows(each)), None)
    mine: dict[str, dict[str, Tensor]] = {file: {} for file in [*tensors, *[OWN] * (mesh is not None)]}
    shapes: dict[str, dict[str, list[int]]] = {}
    *copy, number = (None if mesh is None else mesh.get_coordinate()) or [0]
    for file, named in tensors.items():
        for name, tensor in named.items():
            if is_by_rows(tensor) and tensor.device_mesh == mesh:
                shapes.setdefault(file, {})[name] = list(tensor.shape)
                mine[OWN] |= {} if any(copy) else {key_of(file, name): local(tensor)}
            elif is_main or is_sharded(tensor):
                full = unsharded(tensor)
                mine[file] |= {name: full} if is_main else {}
    if mesh is None:
        return mine, None
    return mine, Share(None if any(copy) else number, SavedShards(mesh.size(mesh.ndim - 1), shapes))


def write(folder: Path, tensors: dict[str, Tensor], number: int, saved: SavedShards) -> FileRecord:
    offsets = {
        key_of(file, name): {"saved_offsets": [rows_of(shape[0], number, saved.count).start] + [0] * (len(shape) - 1)}
        for file, shapes in saved.shapes.items()
        for name, shape in shapes.items()
    }
    metadata = {"DCP_SHARDING_INFO": json.dumps(offsets), "DCP_VERSION": "1.0"}
    return format.write_tensors(folder / shard_name(number, saved.count), tensors, metadata)


def with_shards(contents: Contents, files: Collection[str], mesh: DeviceMesh | None = None) -> Contents:
    """With the sharded tensors of these files: whole, or sharded among a mesh, for which only own rows are read."""
    if (saved := contents.manifest.shards) is None:
        return contents
    opened = functools.cache(contents.open_shard)

    def read(key: str, shape: list[int]) -> Tensor:
        wanted = range(shape[0]) if mesh is None else own_rows(shape[0], mesh)
        size = max(1, len(rows_of(shape[0], 0, saved.count)))
        numbers = range(wanted.start // size, (wanted.stop - 1) // size + 1) if wanted else [0]
        pieces = [
            opened(n)[key][max(0, wanted.start - n * size) : wanted.stop - n * size][: len(wanted)] for n in numbers
        ]
        rows = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        return rows if mesh is None else from_rows(rows, shape, mesh)

    tensors = dict(contents.tensors)
    with format.noticing_deletion(contents.path):
        for file in saved.shapes.keys() & files:
            tensors[file] = tensors[file] | {n: read(key_of(file, n), shape) for n, shape in saved.shapes[file].items()}
    return dataclasses.replace(contents, tensors=tensors)


def open_tensors(
    path: str | os.PathLike[str], files: Collection[str], mesh: DeviceMesh | None = None, *, best: bool = False
) -> Contents:
    """`open_checkpoint`, and then `with_shards`."""
    return retrying(lambda: with_shards(open_checkpoint(path, best), files, mesh))
