"""A sharded save, as the writing threads of all processes carry it out together.

The main one names a folder, each writes its file there and reports its checksum, and the main one commits. A process
that cannot see that folder, as on a machine with its own disk, sends its file to the main one.
"""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import functools
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from accel_train.checkpoint import shards
from accel_train.checkpoint.format import MODEL, Contents, shard_name
from accel_train.checkpoint.manifest import FileRecord
from accel_train.checkpoint.shards import OWN, Share
from accel_train.config.describing import digest
from accel_train.errors import RunError
from accel_train.runtime.distributed import for_others
from accel_train.runtime.files import fsync

_CHUNK_BYTES = 16 * 2**20
_MEETING_TIMEOUT = datetime.timedelta(seconds=60)


@functools.lru_cache(maxsize=1)
def _group(world: object) -> dist.ProcessGroup:
    """The threads' own, as training goes on using the others."""
    return dist.new_group(backend="gloo", timeout=datetime.timedelta(hours=24))


class ShardedSave:
    """Every process builds one at the same point. Then the main one's thread leads, and the others' follow.

    `check` raises if this process's staged tensors may not be saved.
    """

    def __init__(self, staged: Contents, share: Share, check: Callable[[Contents], None]) -> None:
        self._staged, self._share, self._check = staged, share, check
        self._group, self._has_begun = _group(dist.group.WORLD), False

    @contextlib.contextmanager
    def leading(self) -> Iterator[None]:
        """However the block ends, the others do not go on waiting."""
        self._meet()
        try:
            yield
        finally:
            if not self._has_begun:
                self._from_main(None)

    def write(self, folder: Path) -> tuple[Contents, dict[str, FileRecord]]:
        """Within `leading`: fill a folder with the shards. Returns what is left to write, and their records."""
        (token := folder / f".{uuid.uuid4().hex}").touch()
        self._has_begun = True
        self._from_main(token)
        staged, reports = self._take_part(folder, is_shared=True)
        token.unlink()
        failures = [report for report in reports if isinstance(report, Exception)]
        records = {}
        for rank, report in enumerate(reports):
            if isinstance(report, tuple):
                name, records[name], is_shared = report
                failures += [] if is_shared else self._receive(folder / name, records[name].bytes, rank)
        if failures:
            raise failures[0]
        return staged, records

    def follow(self) -> None:
        self._meet()
        if (token := self._from_main(None)) is None:
            return
        if token.exists():
            self._take_part(token.parent, is_shared=True)
            return
        with tempfile.TemporaryDirectory(prefix="accel-train-") as own:
            _, [report] = self._take_part(Path(own), is_shared=False)
            if isinstance(report, tuple):
                with Path(own, report[0]).open("rb") as file:
                    while chunk := bytearray(file.read(_CHUNK_BYTES)):
                        dist.send(torch.frombuffer(chunk, dtype=torch.uint8), 0, self._group)

    def _meet(self) -> None:
        """After an error in an evaluation, only those processes come that have had it."""
        try:
            dist.barrier(self._group, async_op=True).wait(_MEETING_TIMEOUT)
        except RuntimeError as error:
            raise RunError("not every process has come to save its shard. Earlier checkpoints are intact.") from error

    def _take_part(self, folder: Path, is_shared: bool) -> tuple[Contents, list[Any]]:
        """The reports are every process's on the main one, and its own on any other."""
        staged, number = self._without_unchanged(), self._share.number
        report: Any = None
        try:
            self._check(staged)
            if number is not None and (saved := staged.manifest.shards):
                record = shards.write(folder, staged.tensors[OWN], number, saved)
                report = shard_name(number, saved.count), record, is_shared
        except Exception as error:
            report = error if dist.get_rank() == 0 else for_others(error, dist.get_rank())
        reports = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
        dist.gather_object(report, reports, 0, self._group)
        whole = {file: named for file, named in staged.tensors.items() if file != OWN}
        return dataclasses.replace(staged, tensors=whole), reports or [report]

    def _without_unchanged(self) -> Contents:
        """A sharded tensor is left out if its rows are on every process what they were at the start."""
        staged, saved = self._staged, self._share.saved
        own, shapes = staged.tensors[OWN], saved.shapes.get(MODEL, {})
        names = sorted(staged.manifest.left_out.keys() & shapes.keys())
        changed = torch.tensor([name in own and digest(own[name]) != staged.first_rows.get(name) for name in names])
        if names:
            dist.all_reduce(changed := changed.int(), dist.ReduceOp.MAX, self._group)
        gone = {name for name, has_changed in zip(names, changed.tolist(), strict=True) if not has_changed}
        kept = saved.shapes | {MODEL: {name: shape for name, shape in shapes.items() if name not in gone}}
        left_out = {
            name: known for name, known in staged.manifest.left_out.items() if name in gone or name not in shapes
        }
        manifest = dataclasses.replace(
            staged.manifest, shards=dataclasses.replace(saved, shapes=kept), left_out=left_out
        )
        tensors = staged.tensors | {OWN: {key: rows for key, rows in own.items() if key not in gone}}
        return dataclasses.replace(staged, manifest=manifest, tensors=tensors)

    def _receive(self, path: Path, size: int, rank: int) -> list[OSError]:
        """All of it is taken even if it cannot be written, or its sender would wait for ever."""
        failures: list[OSError] = []
        for start in range(0, size, _CHUNK_BYTES):
            dist.recv(chunk := torch.empty(min(_CHUNK_BYTES, size - start), dtype=torch.uint8), rank, self._group)
            try:
                with path.open("ab") as file:
                    file.write(chunk.numpy().data)
                if start + _CHUNK_BYTES >= size:
                    fsync(path)
            except OSError as error:
                failures.append(error)
        return failures

    def _from_main(self, value: Any) -> Any:
        dist.broadcast_object_list(box := [value], 0, self._group)
        return box[0]
