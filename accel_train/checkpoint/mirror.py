"""A run at an fsspec URL, as a job writes it: a local folder that is first brought up to date from the store."""

from __future__ import annotations

import contextlib
import io
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from accel_train.checkpoint import format
from accel_train.checkpoint.folder import LOCK, Retention, RunFolder, retrying
from accel_train.checkpoint.lease import LEASE, Lease
from accel_train.checkpoint.remote import FORMER_OWNER, OWNER, RemoteRun
from accel_train.checkpoint.upload import Found, Pruning, Uploader, UploadThread
from accel_train.errors import InputError, RunError
from accel_train.runtime.console import say, warn
from accel_train.runtime.files import write_file

_UNUSABLE = -2  # as the step of a local folder: below that of any store, even an empty one


class MirroredFolder(RunFolder):
    """A folder in the cache that is uploaded. A job that is refused before its first `upload` changes nothing."""

    def __init__(self, url: str) -> None:
        self._remote = RemoteRun(url)
        self._store = self._remote.store
        super().__init__(self._remote.local_path("written"))
        self.location, self.shown = self._store.url, self._store.shown
        self._uploads: UploadThread | None = None
        self._is_ahead = False  # whether the folder may hold what an earlier job had no time to upload

    @contextlib.contextmanager
    def claim(self, checkpoints_only: bool = False) -> Iterator[None]:
        """Download the run, unless the folder is as far as the store. Leaving the block waits for the uploads."""
        self._check_store(checkpoints_only)
        with super().claim(), self._leased():
            self._uploads = uploads = UploadThread(self._attach(), self._store, self.path)
            try:
                if self._is_ahead:
                    uploads.request()
                yield
            except BaseException as error:
                if not isinstance(error, KeyboardInterrupt):
                    uploads.wait_after(error)
                raise
            else:
                uploads.finish()
            finally:
                self._uploads = None
                uploads.stop()

    @contextlib.contextmanager
    def _leased(self) -> Iterator[None]:
        """The last job that leased the store from this folder is dead, as its lock on the folder has ended."""
        lease, note = Lease(self._store), self.path.with_name(LEASE)
        with lease.held(dead_token=note.read_bytes() if note.exists() else None):
            write_file(note, lease.token)
            yield

    def is_run(self) -> bool:
        """Whatever lies in this folder of the cache is ours."""
        return True

    def upload(self, retention: Retention | None = None) -> None:
        if self._uploads is not None:
            pruning = Pruning(max(self.checkpoints()), retention) if retention and retention.keep else None
            self._uploads.request(pruning)

    def failure(self) -> RunError | None:
        return self._uploads.fatal if self._uploads else None

    def flush(self) -> None:
        if self._uploads is not None:
            self._uploads.request()
            self._uploads.wait()

    def adopt(self, finished: Path) -> None:
        with self.claim():
            for entry in finished.iterdir():
                os.replace(entry, self.path / entry.name)
            self.flush()

    def _check_store(self, checkpoints_only: bool) -> None:
        store, probe = self._store, f".accel_train.probe-{uuid.uuid4().hex}"
        names = [name for name in store.retrying("read", store.names) if not name.startswith(".")]
        is_ours = store.retrying("read", lambda: store.read(OWNER) is not None or bool(self._remote.checkpoints()))
        in_the_way = [name for name in names if name == "checkpoints" or not checkpoints_only]
        if not is_ours and store.retrying("read", lambda: any(map(store.has_files, in_the_way))):
            raise InputError(f"{self} exists and is not a run of accel_train. Choose another run_dir.")
        store.retrying("write to", lambda: store.upload(probe, io.BytesIO(b"")))
        store.retrying("delete from", lambda: store.delete(probe))

    def _attach(self) -> Uploader:
        """The local folder counts only if its job was the last to have the run."""
        store, token_file, former_file = self._store, self.path / OWNER, self.path / FORMER_OWNER
        owner = store.retrying("read", lambda: store.read(OWNER))
        remote_step = max(store.retrying("read", self._remote.checkpoints), default=-1)
        last_owners = [file.read_bytes() for file in (token_file, former_file) if token_file.exists() and file.exists()]
        local_step = self._newest_usable_step() if (owner or b"") in last_owners else _UNUSABLE
        damaged: list[int] = []
        if local_step < remote_step:
            self._set_aside_contents()
            damaged = store.retrying("read", lambda: retrying(self._download))
            write_file(former_file, owner or b"")
            write_file(token_file, uuid.uuid4().hex)
        token = token_file.read_bytes()
        self._is_ahead = token == owner or local_step > remote_step
        return Uploader(self, self._remote, token, Found(owner, remote_step, damaged))

    def _newest_usable_step(self) -> int:
        """-1 if there is no checkpoint."""
        if not (checkpoints := self.checkpoints()):
            return -1
        try:
            return format.verify(checkpoints[max(checkpoints)]).manifest.step
        except format.Damaged as error:
            warn(f"{error}, so the run is fetched from {self}")
            return _UNUSABLE

    def _set_aside_contents(self) -> None:
        """They may hold steps that were never uploaded, so the last such folder is kept."""
        entries = [entry for entry in self.path.iterdir() if entry.name not in (LOCK, LEASE)]
        if self.checkpoints():
            shutil.rmtree(aside := self.path.parent.with_name("superseded"), ignore_errors=True)
            aside.mkdir()
            for entry in entries:
                os.rename(entry, aside / entry.name)
        for entry in entries:
            if entry.is_dir():
                shutil.rmtree(entry)
            entry.unlink(missing_ok=True)

    def _download(self) -> list[int]:
        """The newest whole checkpoint, the best ones that it names, and the records. Returns the damaged steps."""
        folders, damaged = self._remote.checkpoints(), []
        if not folders and self._store.read(self.saved_marker.name) is not None:
            raise InputError(f"{self} has saved, but its checkpoints are missing. Restore them, or delete the run.")
        for step in reversed(folders):
            say(f"fetching step {step} from {self}")
            self._remote.fetch(folders[step], self.checkpoint(step))
            try:
                manifest = format.verify(self.checkpoint(step)).manifest
            except format.Damaged as error:
                warn(str(error).replace(str(self.path), self.shown))
                shutil.rmtree(self.checkpoint(step))
                damaged.append(step)
                continue
            for best in {each.step for each in [manifest.best, *manifest.former_best] if each} & folders.keys():
                self._remote.fetch(folders[best], self.checkpoint(best))
            self._remote.fetch_records(self.path)
            return damaged
        if folders:
            raise format.Damaged(f"every checkpoint in {self} is damaged. Restore one, or choose another run_dir.")
        self._store.download("wandb-id", self.path / "wandb-id")
        return damaged
