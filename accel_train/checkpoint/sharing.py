"""Reading one checkpoint on every process, also where the machines have no file system in common."""

from __future__ import annotations

import functools
import hashlib
import shutil
import tempfile
import uuid
from pathlib import Path

import torch
import torch.distributed as dist

from accel_train.checkpoint import format
from accel_train.checkpoint.format import MANIFEST, Contents
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.files import naming_failure

_CHUNK_BYTES = 64 * 2**20


def read_everywhere(path: Path, distributed: Distributed) -> Contents:
    """A checkpoint that the main process has verified. Every process must call this."""
    if distributed.world_size == 1:
        return format.read(path)
    has_it = has_same(path, distributed)
    if all(distributed.gather(has_it)):
        return format.read(path)
    copy = Path(tempfile.gettempdir(), distributed.on_main(lambda: f"accel-train-{uuid.uuid4().hex}"))
    is_receiver = not has_it and _is_first_to_make(copy)  # one for each machine
    try:
        for name, size in distributed.on_main(lambda: _sizes(path)).items():
            _send(path / name, copy / name if is_receiver else None, size, distributed)
        distributed.gather(None)
        contents = format.read(path) if has_it else format.read(copy).map_shards()
        distributed.gather(None)
    finally:
        if is_receiver:
            shutil.rmtree(copy)  # whose tensors stay mapped
    contents.path = path
    return contents


def _sizes(path: Path) -> dict[str, int]:
    return {file.name: file.stat().st_size for file in sorted(path.iterdir()) if not file.name.startswith(".")}


def has_same(path: Path, distributed: Distributed) -> bool:
    """Whether this process sees the checkpoint that the main one does. Every process must call this."""
    return distributed.on_main(lambda: _outline(path)) == _outline(path)


def _outline(path: Path) -> bytes | None:
    """A checkpoint gets its name only once it is whole, so its manifest stands for it."""
    return hashlib.sha256((path / MANIFEST).read_bytes()).digest() if (path / MANIFEST).is_file() else None


def _is_first_to_make(folder: Path) -> bool:
    try:
        folder.mkdir(mode=0o700)
    except FileExistsError:
        return False
    return True


def _send(source: Path, target: Path | None, size: int, distributed: Distributed) -> None:
    for start in range(0, size, _CHUNK_BYTES):
        chunk = torch.empty(min(_CHUNK_BYTES, size - start), dtype=torch.uint8, device="cpu")
        if distributed.is_main:
            with source.open("rb") as file:
                file.seek(start)
                file.readinto(chunk.numpy().data)
        dist.broadcast(chunk, 0, group=distributed.host_group)
        distributed.together(functools.partial(_append, target, chunk))


def _append(target: Path | None, chunk: torch.Tensor) -> None:
    if target is not None:
        with naming_failure(target), target.open("ab") as file:
            file.write(chunk.numpy().data)
