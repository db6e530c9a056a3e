"""A remote run for reading: a folder in the cache that fetches what is asked of it."""

from __future__ import annotations

import contextlib
import fcntl
import shutil
from collections.abc import Iterator
from pathlib import Path

from accel_train.checkpoint import format
from accel_train.checkpoint.folder import RunFolder
from accel_train.checkpoint.remote.run import OWNER, RECORDS, RemoteRun


class FetchingFolder(RunFolder):
    """It never writes to the store."""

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
        def fetch() -> None:
            for name in RECORDS:
                if not self._store.download(name, self.path / name):
                    (self.path / name).unlink(missing_ok=True)

        self._store.retrying("read", fetch)

    def checkpoints(self) -> dict[int, Path]:
        """Where each would be, once it has been `fetched`."""
        return {step: self.checkpoint(step) for step in self._store.retrying("read", self._remote.checkpoints)}

    def fetched(self, checkpoint: Path) -> Path:
        """Copies of checkpoints that the store no longer has are deleted."""
        folders = self._store.retrying("read", self._remote.checkpoints)
        if (step := format.step_of(checkpoint)) not in folders:
            raise format.Vanished(f"{self} has no {checkpoint.name}. Give the run's URL instead.")
        with self._alone():
            for earlier, path in super().checkpoints().items():
                if earlier not in folders:
                    shutil.rmtree(path, ignore_errors=True)
            self._store.retrying("read", lambda: self._remote.fetch(folders[step], checkpoint))
        return checkpoint

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """So that the processes of one machine download a checkpoint once."""
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / ".fetching.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
