"""A run at an fsspec URL, and reading one."""

from __future__ import annotations

import hashlib
import shutil
import tempfile
from pathlib import Path

import filelock

from accel_train.checkpoint import format
from accel_train.checkpoint.folder import RunFolder
from accel_train.checkpoint.format import MANIFEST, REPLACED, Damaged, step_of
from accel_train.checkpoint.pieces import LOG, download_log
from accel_train.runtime.cache import cache_folder
from accel_train.runtime.files import WRITING, naming_failure, write_file
from accel_train.runtime.stores import Store

OWNER = ".accel_train.owner"
"""Holds the token of the one job that may write."""

FORMER_OWNER = ".accel_train.former-owner"
"""In a local folder whose job has yet to take the run over: whose it was when it was fetched."""

RECORDS = ("config.yaml", "wandb-id")
"""What a run needs besides its checkpoints and its log."""


class RemoteRun:
    """A run in a store. It is laid out as on a disk, and a checkpoint counts once its manifest is there."""

    def __init__(self, url: str) -> None:
        self.store = Store(url)

    def local_path(self, use: str) -> Path:
        """A folder in the cache, with the run's own name."""
        shown = self.store.shown
        name = shown.rpartition("/")[2].lstrip(".") or "run"
        return cache_folder("runs") / hashlib.sha256(shown.encode()).hexdigest()[:16] / use / name

    def folders(self) -> list[str]:
        """The folders of checkpoints, with a manifest or without."""
        names = self.store.names("checkpoints")
        return [f"checkpoints/{name}" for name in names if step_of_folder(name) is not None]

    def checkpoints(self) -> dict[int, str]:
        """The folder of each one that has its manifest, oldest first. A `REPLACED` one counts until the other does."""
        found = {step_of_folder(name): f"checkpoints/{name}" for name in self.store.holding("checkpoints", MANIFEST)}
        return {step: found[step] for step in sorted(step for step in found if step is not None)}

    def fetch_records(self, target: Path) -> None:
        """Make the config and the log in a folder those of the store."""
        for name in RECORDS:
            if not self.store.download(name, target / name):
                (target / name).unlink(missing_ok=True)
        download_log(self.store, target / LOG)

    def fetch(self, folder: str, target: Path) -> None:
        """Download a checkpoint unless `target` holds that very one. The files are verified by whoever opens them."""
        manifest = self.store.read(f"{folder}/{MANIFEST}")
        if manifest is None:
            raise format.Vanished(f"{self.store.shown}/{folder} was deleted while it was being read")
        if _holds(target, manifest):
            return
        staging = target.with_name(WRITING + target.name)  # the caller holds a lock on the folder
        try:
            shutil.rmtree(staging, ignore_errors=True)
            write_file(staging / MANIFEST, manifest)
            for name in _files_of(staging):
                is_there = self.store.download(f"{folder}/{name}", staging / name)
                if not is_there and self.store.read(f"{folder}/{MANIFEST}") != manifest:
                    raise format.Vanished(f"{self.store.shown}/{folder} was deleted while it was being read")
            shutil.rmtree(target, ignore_errors=True)
            staging.rename(target)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def step_of_folder(folder: str) -> int | None:
    return step_of(Path(folder.rpartition("/")[2].removeprefix(REPLACED)))


def _files_of(checkpoint: Path) -> dict[str, int]:
    """With their sizes. A damaged manifest names none, and is found out when the checkpoint is opened."""
    try:
        return {name: record.bytes for name, record in format.read_manifest(checkpoint).files.items()}
    except Damaged:
        return {}


def _holds(checkpoint: Path, manifest: bytes) -> bool:
    if not (checkpoint / MANIFEST).is_file() or (checkpoint / MANIFEST).read_bytes() != manifest:
        return False
    files = {checkpoint / name: size for name, size in _files_of(checkpoint).items()}
    return all(path.is_file() and path.stat().st_size == size for path, size in files.items())


class FetchingFolder(RunFolder):
    """A folder in the cache that downloads what is asked of it. It never writes to the store."""

    def __init__(self, url: str) -> None:
        self._remote = RemoteRun(url)
        self._store = self._remote.store
        super().__init__(self._remote.local_path("read"))
        self.location, self.shown = self._store.url, self._store.shown

    def exists(self) -> bool:
        return bool(self._store.retrying("read", self._store.names))

    def is_run(self) -> bool:
        return OWNER in self._store.retrying("read", self._store.names) or bool(self.checkpoints())

    def refresh(self) -> None:
        self._store.retrying("read", lambda: self._remote.fetch_records(self.path))

    def checkpoints(self) -> dict[int, Path]:
        """Where each would be, once it has been `fetched`."""
        return {step: self.checkpoint(step) for step in self._store.retrying("read", self._remote.checkpoints)}

    def fetched(self, checkpoint: Path) -> Path:
        """Copies of checkpoints that the store no longer has are deleted."""
        folders = self._store.retrying("read", self._remote.checkpoints)
        if (step := format.step_of(checkpoint)) not in folders:
            raise format.Vanished(f"{self} has no {checkpoint.name}. Give the run's URL instead.")
        with naming_failure(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.path / ".fetching.lock"):  # so that the processes of a machine download it once
            for earlier, path in super().checkpoints().items():
                if earlier not in folders:
                    shutil.rmtree(path, ignore_errors=True)
            self._store.retrying("read", lambda: self._remote.fetch(folders[step], checkpoint))
        return checkpoint

    def manifest(self, checkpoint: Path) -> format.Manifest:
        """Without a download of its tensors."""

        def fetch(copy: Path) -> format.Manifest:
            folders, step = self._remote.checkpoints(), format.step_of(checkpoint)
            if step not in folders or not self._store.download(f"{folders[step]}/{MANIFEST}", copy / MANIFEST):
                raise format.Vanished(f"{self} no longer has {checkpoint.name}")
            return format.read_manifest(copy)

        with tempfile.TemporaryDirectory() as copy:
            return self._store.retrying("read", lambda: fetch(Path(copy)))
