"""Keeping a store up to date with a local run folder, from a thread."""

from __future__ import annotations

import contextlib
import io
import json
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import IO, NamedTuple

from accel_train.checkpoint import format
from accel_train.checkpoint.folder import Retention, RunFolder
from accel_train.checkpoint.format import MANIFEST, REPLACED, Vanished, folder_name
from accel_train.checkpoint.pieces import LogSender
from accel_train.checkpoint.remote import FORMER_OWNER, OWNER, RECORDS, RemoteRun, step_of_folder
from accel_train.errors import RunError, say_early
from accel_train.runtime.console import say, warn
from accel_train.runtime.files import WRITING, write_file
from accel_train.runtime.stores import Store

POLL_EVERY_S = 20.0
"""How often the log is uploaded and the owner looked up, while no checkpoint comes."""

MAX_DELAY_S = 30.0
_SAY_AFTER_S = 5.0
_WARN_EVERY_S = 600.0
GIVE_UP_AFTER_S = 600.0
"""How long the last save waits for a store that only fails."""

_OTHER_FOLDERS = ("previews", "evaluations", "tensorboard", "profile")
_SETTLED = ".accel_train.settled"
"""In a local folder: the step before which the store's checkpoints are known to equal the folder's."""


class UploadThread:
    """Uploads in the background, and tries again for as long as the run lasts.

    Requests are numbered, and one round of uploads serves all that came before it began.
    """

    def __init__(self, uploader: Uploader, store: Store, folder: Path) -> None:
        self._uploader, self._store, self._folder = uploader, store, folder
        self._changed = threading.Condition()
        self._asked = self._served = 0
        self._pruning: Pruning | None = None
        self._failure: str | None = None  # of the latest round
        self._failing_since = self._warned = 0.0
        self.fatal: RunError | None = None  # another job has the run, or the store was given up on
        self._is_finishing = self._is_stopped = False
        threading.Thread(target=self._work, name="uploader", daemon=True).start()

    def request(self, pruning: Pruning | None = None) -> None:
        with self._changed:
            self._asked += 1
            self._pruning = pruning or self._pruning
            self._changed.notify_all()

    def wait(self) -> None:
        """Until all that was asked for is in the store."""
        start, has_said = time.monotonic(), False
        with self._changed:
            while self._served < self._asked and self.fatal is None:
                self._changed.wait(0.2)
                now = time.monotonic()
                if now - start > _SAY_AFTER_S and not has_said:
                    say(f"waiting for the upload to {self._store.shown}")
                    has_said = True
                if self._failure and now - max(start, self._failing_since) > GIVE_UP_AFTER_S:
                    self.fatal = RunError(
                        f"could not upload to {self._store.shown} ({self._failure}). The run is safe in "
                        f"{self._folder}, and the same command on this machine uploads it."
                    )
        if self.fatal is not None:
            raise self.fatal

    def finish(self) -> None:
        """`wait`, and leave the log as one file, unless this job has asked for nothing."""
        self._is_finishing = True
        if self._asked:
            self.request()
        self.wait()

    def wait_after(self, error: BaseException) -> None:
        """`finish`, where another error is already on its way to the user."""
        if isinstance(error, Exception) and self._served < self._asked:
            say_early(error)
        try:
            self.finish()
        except RunError as second_error:
            if second_error is not error:
                warn(str(second_error))

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()

    def _work(self) -> None:
        delay_s = 0.0
        while self.fatal is None:
            with self._changed:
                self._changed.wait_for(self._has_work, POLL_EVERY_S)
                self._changed.wait_for(lambda: self._is_stopped, delay_s)
                if self._is_stopped:
                    return
                asked, pruning = self._asked, self._pruning
            if asked:
                has_failed = not self._serve(asked, pruning)
                delay_s = min(2 * delay_s + 0.1, MAX_DELAY_S) if has_failed else 0.0

    def _has_work(self) -> bool:
        return self._is_stopped or self._served < self._asked

    def _serve(self, asked: int, pruning: Pruning | None) -> bool:
        try:
            self._uploader.catch_up(pruning, lambda: self._asked > asked, self._is_finishing)
        except TakenOver as error:
            self.fatal = error
        except Vanished:  # the run has saved again, and pruned what was to be sent
            return False
        except Exception as error:  # each store raises the errors of its own client
            cause = self._store.cause(error)
            now = time.monotonic()
            if self._failure is None:
                self._failing_since = now
            if self._failure is None or now - self._warned > _WARN_EVERY_S:
                self._warned = now
                warn(f"an upload to {self._store.shown} failed, and is tried again ({cause})")
            self._failure = cause
            return False
        else:
            if self._failure is not None:
                say(f"uploads to {self._store.shown} work again")
            self._failure, self._served = None, asked
        with self._changed:
            self._changed.notify_all()
        return True


class TakenOver(RunError):
    """Another job has taken the run over."""


class Pruning(NamedTuple):
    """The rule by which the local folder was last pruned, after the checkpoint of `step`."""

    step: int
    retention: Retention


class _OpenCheckpoint(NamedTuple):
    """A local checkpoint. Its open files stay readable if it is pruned."""

    step: int
    manifest: bytes
    files: dict[str, IO[bytes]]


class Found(NamedTuple):
    """The store as a job found it: who had the run, its newest step or -1, and the steps that were damaged."""

    owner: bytes | None
    step: int
    damaged: Collection[int]


_Manifests = dict[int, bytes | None]
"""Those of the store's whole checkpoints. None if it has not been read, and empty if it is being replaced."""


class Uploader:
    """Brings a store up to date with a local folder, so that the store holds a whole checkpoint at every moment."""

    def __init__(self, local: RunFolder, remote: RemoteRun, token: bytes, found: Found) -> None:
        self._local, self._remote, self._store = local, remote, remote.store
        self._token, self._found = token, found
        self._manifests: _Manifests | None = None  # once the run is ours
        self._log = LogSender(local.metrics_file, self._store, self.check_owner)
        self._settled_file = local.path / _SETTLED
        self._sent: dict[str, tuple[int, int]] = {}  # the size and time of each other file, as it was uploaded

    def check_owner(self) -> None:
        owners = (self._token,) if self._manifests is not None else (self._token, self._found.owner)
        if self._store.read(OWNER) not in owners:
            raise self._taken_over()

    def _taken_over(self) -> TakenOver:
        return TakenOver(
            f"another job has taken {self._store.shown} over, or it was deleted, so this one stops and uploads "
            "nothing more. If that job has ended, the same command goes on from where it did."
        )

    def _checkpoints_as_found(self) -> dict[int, str]:
        """A job whose lease had expired may have woken up, and saved since."""
        whole = self._remote.checkpoints()
        if max(whole, default=-1) > self._found.step:
            raise self._taken_over()
        return whole

    def catch_up(self, pruning: Pruning | None, has_newer: Callable[[], bool], is_last: bool) -> None:
        """The newest checkpoint goes first. Once `has_newer()`, the older ones are left for another time."""
        if self._manifests is None:
            self._manifests = self._take_over()
        self.check_owner()
        steps = list(self._local.checkpoints())
        with contextlib.ExitStack() as stack:
            first = [self._open(step, stack) for step in self._needed_to_resume(steps)]
            for name in RECORDS:
                self._send_file(name)
            self._log.send()  # a checkpoint must not get ahead of its log
            for checkpoint in first:
                self._send_checkpoint(checkpoint, self._manifests)
        if first:
            self._send_file(self._local.saved_marker.name)
            self._prune(pruning, first, self._manifests)
        settled = int(self._settled_file.read_text()) if self._settled_file.exists() else 0
        for step in reversed(steps):
            if has_newer():
                return
            if step >= settled or self._manifests.get(step, b"") == b"":
                with contextlib.ExitStack() as stack:
                    self._send_checkpoint(self._open(step, stack), self._manifests)
        if steps and steps[-1] != settled:  # only the newest one is ever written again
            write_file(self._settled_file, str(steps[-1]))
        for path in (path for folder in _OTHER_FOLDERS for path in sorted((self._local.path / folder).rglob("*"))):
            if path.is_file() and not path.name.startswith(WRITING) and not has_newer():
                self._send_file(path.relative_to(self._local.path).as_posix())
        if is_last:
            self._log.send(whole=True)

    def _take_over(self) -> _Manifests:
        self._checkpoints_as_found()
        self._upload(OWNER, io.BytesIO(self._token))
        (self._local.path / FORMER_OWNER).unlink(missing_ok=True)
        manifests: _Manifests = {}
        for step, folder in self._checkpoints_as_found().items():
            if step in self._found.damaged:  # set aside, as on a disk
                manifest = self._store.read(f"{folder}/{MANIFEST}") or b""
                self._upload(f"{folder}/damaged-{MANIFEST}", io.BytesIO(manifest))
                self._store.delete(f"{folder}/{MANIFEST}")
            else:
                manifests[step] = b"" if REPLACED in folder else None
        return manifests

    def _needed_to_resume(self, steps: list[int]) -> list[int]:
        """The best ones that the newest names, and then the newest."""
        if not steps:
            return []
        with format.noticing_deletion(path := self._local.checkpoint(steps[-1])):
            newest = format.read_manifest(path)
        best = {each.step for each in [newest.best, *newest.former_best] if each}
        return [step for step in steps if step in best or step == steps[-1]]

    def _open(self, step: int, stack: contextlib.ExitStack) -> _OpenCheckpoint:
        with format.noticing_deletion(path := self._local.checkpoint(step)):
            manifest = (path / MANIFEST).read_bytes()
            files: dict[str, IO[bytes]] = {
                name: stack.enter_context((path / name).open("rb")) for name in _files(manifest)
            }
            if _files((path / MANIFEST).read_bytes()) != _files(manifest):
                raise format.Vanished(f"{path} was replaced while it was being opened")
        return _OpenCheckpoint(step, manifest, files)

    def _send_checkpoint(self, checkpoint: _OpenCheckpoint, manifests: _Manifests) -> None:
        step = checkpoint.step
        folder, interim = (f"checkpoints/{lead}{folder_name(step)}" for lead in ("", REPLACED))
        if step in manifests and manifests[step] is None:
            manifests[step] = self._store.read(f"{folder}/{MANIFEST}")
        if (before := manifests.get(step)) == checkpoint.manifest:
            return
        if before and _files(before) == _files(checkpoint.manifest):  # it has only got its scores
            self._upload(f"{folder}/{MANIFEST}", io.BytesIO(checkpoint.manifest))
        else:
            if before:  # its files cannot be overwritten while it may be the only whole one
                self._send_whole(interim, checkpoint)
                manifests[step] = b""
            if before is not None:
                self._delete(folder)
            self._send_whole(folder, checkpoint)
            if before is not None:
                self._delete(interim)
        manifests[step] = checkpoint.manifest

    def _send_whole(self, folder: str, checkpoint: _OpenCheckpoint) -> None:
        for name, file in checkpoint.files.items():
            self._upload(f"{folder}/{name}", file)
        self._upload(f"{folder}/{MANIFEST}", io.BytesIO(checkpoint.manifest))

    def _send_file(self, name: str) -> None:
        path = self._local.path / name
        if not path.exists():
            return
        status = path.stat()
        if self._sent.get(name) != (status.st_size, status.st_mtime_ns):
            self._upload(name, io.BytesIO(path.read_bytes()))  # as it is now, since it may grow
            self._sent[name] = status.st_size, status.st_mtime_ns

    def _prune(self, pruning: Pruning | None, needed: list[_OpenCheckpoint], manifests: _Manifests) -> None:
        """By the local rule, among the checkpoints that the store has. What a kill left half uploaded goes too."""
        expired = set()
        if pruning is not None:
            expired = set(pruning.retention.expired(step for step in manifests if step <= pruning.step))
        expired -= {checkpoint.step for checkpoint in needed}
        for folder in self._remote.folders():
            step = step_of_folder(folder) or 0
            is_torn = step not in manifests and step < needed[-1].step and step not in self._found.damaged
            if step in expired or (is_torn and f"damaged-{MANIFEST}" not in self._store.names(folder)):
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
