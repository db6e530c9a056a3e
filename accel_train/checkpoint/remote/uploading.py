"""Bringing a store up to date with a run's local folder, so that it holds a whole checkpoint at every moment."""

from __future__ import annotations

import contextlib
import io
import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import IO

from accel_train.checkpoint import format
from accel_train.checkpoint.folder import RunFolder
from accel_train.checkpoint.format import MANIFEST, REPLACED, folder_name
from accel_train.checkpoint.remote.run import FORMER_OWNER, OWNER, RECORDS, RemoteRun, step_of_folder
from accel_train.errors import RunError

_OTHER_FOLDERS = ("previews", "evaluations", "tensorboard", "profile")


class Replaced(RunError):
    """Another job has taken the run over."""


@dataclass(frozen=True)
class Retention:
    """The arguments of the local folder's latest `prune`, which came after the checkpoint of `step`."""

    step: int
    keep: int
    keep_every: int | None
    spare: Collection[int]


@dataclass(frozen=True)
class _Opened:
    """A local checkpoint. Its open files stay readable if it is pruned."""

    step: int
    manifest: bytes
    files: dict[str, IO[bytes]]


class Uploader:
    """`former_owner` is who had the run when this job read it. `damaged` names steps that it could not use."""

    def __init__(
        self, local: RunFolder, remote: RemoteRun, token: bytes, former_owner: bytes | None, damaged: Collection[int]
    ) -> None:
        self._local, self._remote, self._store = local, remote, remote.store
        self._token, self._former_owner, self._damaged = token, former_owner, damaged
        self._manifests: dict[int, bytes] | None = None  # of the store's whole checkpoints, once the run is ours
        self._sent: dict[str, tuple[int, int]] = {}  # the size and time of each other file, as it was uploaded

    def check_owner(self) -> None:
        owners = (self._token,) if self._manifests is not None else (self._token, self._former_owner)
        if self._store.read(OWNER) not in owners:
            raise Replaced(
                f"another job has taken {self._store.shown} over, or it was deleted, so this one stops and uploads "
                "nothing more. If that job has ended, the same command goes on from where it did."
            )

    def catch_up(self, retention: Retention | None, has_newer: Callable[[], bool]) -> None:
        """The newest checkpoint goes first. Once `has_newer()`, the older ones are left for another time."""
        if self._manifests is None:
            self._manifests = self._take_over()
        self.check_owner()
        steps = list(self._local.checkpoints())
        if max(steps, default=0) < max(self._manifests, default=0):
            return  # the job before this one went on for a while, and its log belongs with its checkpoint
        with contextlib.ExitStack() as stack:
            first = [self._open(step, stack) for step in self._needed_to_resume(steps)]
            for name in RECORDS:  # a checkpoint must not get ahead of its log
                self._send_file(name)
            for checkpoint in first:
                self._send_checkpoint(checkpoint, self._manifests)
        if first:
            self._send_file(self._local.saved_marker.name)
            self._prune(retention, first, self._manifests)
        for step in reversed(steps):
            if has_newer():
                return
            with contextlib.ExitStack() as stack:
                self._send_checkpoint(self._open(step, stack), self._manifests)
        for path in (path for folder in _OTHER_FOLDERS for path in sorted((self._local.path / folder).rglob("*"))):
            if path.is_file() and not has_newer():
                self._send_file(path.relative_to(self._local.path).as_posix())

    def _take_over(self) -> dict[int, bytes]:
        self._upload(OWNER, io.BytesIO(self._token))
        (self._local.path / FORMER_OWNER).unlink(missing_ok=True)
        manifests = {}
        whole = self._remote.checkpoints()
        for step, folder in whole.items():
            manifest = self._store.read(f"{folder}/{MANIFEST}") or b""
            if step in self._damaged:  # set aside, as on a disk
                self._upload(f"{folder}/damaged-{MANIFEST}", io.BytesIO(manifest))
                self._store.delete(f"{folder}/{MANIFEST}")
            elif manifest:
                manifests[step] = b"" if REPLACED in folder else manifest
        return manifests

    def _needed_to_resume(self, steps: list[int]) -> list[int]:
        """The best ones that the newest names, and then the newest."""
        if not steps:
            return []
        with format.noticing_deletion(path := self._local.checkpoint(steps[-1])):
            newest = format.read_manifest(path)
        best = {each.step for each in [newest.best, *newest.former_best] if each}
        return [step for step in steps if step in best or step == steps[-1]]

    def _open(self, step: int, stack: contextlib.ExitStack) -> _Opened:
        with format.noticing_deletion(path := self._local.checkpoint(step)):
            manifest = (path / MANIFEST).read_bytes()
            files: dict[str, IO[bytes]] = {
                name: stack.enter_context((path / name).open("rb")) for name in _files(manifest)
            }
            if _files((path / MANIFEST).read_bytes()) != _files(manifest):
                raise format.Vanished(f"{path} was replaced while it was being opened")
        return _Opened(step, manifest, files)

    def _send_checkpoint(self, checkpoint: _Opened, manifests: dict[int, bytes]) -> None:
        step, before = checkpoint.step, manifests.get(checkpoint.step)
        folder, stand_in = (f"checkpoints/{lead}{folder_name(step)}" for lead in ("", REPLACED))
        if before == checkpoint.manifest:
            return
        if before and _files(before) == _files(checkpoint.manifest):  # it has only got its scores
            self._upload(f"{folder}/{MANIFEST}", io.BytesIO(checkpoint.manifest))
        else:
            if before:  # its files cannot be overwritten while it may be the only whole one
                self._send_whole(stand_in, checkpoint)
                manifests[step] = b""
            if before is not None:
                self._delete(folder)
            self._send_whole(folder, checkpoint)
            if before is not None:
                self._delete(stand_in)
        manifests[step] = checkpoint.manifest

    def _send_whole(self, folder: str, checkpoint: _Opened) -> None:
        for name, file in checkpoint.files.items():
            self._upload(f"{folder}/{name}", file)
        self._upload(f"{folder}/{MANIFEST}", io.BytesIO(checkpoint.manifest))

    def _send_file(self, name: str) -> None:
        path = self._local.path / name
        if not path.exists():
            return
        status = path.stat()
        if self._sent.get(name) != (status.st_size, status.st_mtime_ns):
            self._upload(name, io.BytesIO(path.read_bytes()))  # as it is now, since a log grows
            self._sent[name] = status.st_size, status.st_mtime_ns

    def _prune(self, retention: Retention | None, needed: list[_Opened], manifests: dict[int, bytes]) -> None:
        """By the local rule, among the checkpoints that the store has. What a kill left half uploaded goes too."""
        doomed = set()
        if retention is not None:
            older = [step for step in sorted(manifests) if step <= retention.step][: -retention.keep]
            every = retention.keep_every
            doomed = {step for step in older if step not in retention.spare and not (every and step % every == 0)}
        doomed -= {checkpoint.step for checkpoint in needed}
        for folder in self._remote.folders():
            step = step_of_folder(folder) or 0
            is_torn = step not in manifests and step < needed[-1].step and step not in self._damaged
            if step in doomed or (is_torn and f"damaged-{MANIFEST}" not in self._store.names(folder)):
                manifests.pop(step, None)
                self._delete(folder)

    def _delete(self, folder: str) -> None:
        self.check_owner()
        self._store.delete(f"{folder}/{MANIFEST}")  # first, so that nothing half deleted ever counts
        self._store.delete_folder(folder)

    def _upload(self, name: str, source: IO[bytes]) -> None:
        self._store.upload(name, source, may_go_on=self.check_owner)


def _files(manifest: bytes) -> dict[str, object]:
    return json.loads(manifest)["files"]
