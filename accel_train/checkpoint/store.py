"""RunStore: a run's checkpoints, as the processes that train it see them."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from accel_train.checkpoint.folder import RunFolder
from accel_train.checkpoint.format import Contents
from accel_train.checkpoint.sharing import read_everywhere
from accel_train.checkpoint.writer import Writer
from accel_train.errors import InputError
from accel_train.runtime.distributed import Distributed


class Retention(NamedTuple):
    """Which checkpoints stay: the newest `keep` (None for all), multiples of `keep_every`, and the steps in `spare`."""

    keep: int | None = None
    keep_every: int | None = None
    spare: Collection[int] = ()


class RunStore:
    """Locks, saves, finds, prunes and uploads. The main process writes. Every process must call the methods."""

    def __init__(self, folder: RunFolder, distributed: Distributed) -> None:
        self.folder, self._distributed = folder, distributed
        self._writer = Writer(folder, distributed.is_main)

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        """Hold the run's lock. A save that is under way ends before the lock is given up."""
        with contextlib.ExitStack() as stack:
            self._distributed.on_main(lambda: stack.enter_context(self.folder.claim()))
            stack.callback(self.join)
            yield

    def latest(self) -> Contents | None:
        """The newest whole checkpoint. None if the run has never saved."""
        path = self._distributed.on_main(self._newest_path)
        return self.read(path) if path else None

    def read(self, path: Path) -> Contents:
        """A checkpoint that the main process has verified, also where machines share no file system."""
        return read_everywhere(path, self._distributed)

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, oldest first."""
        return self._distributed.on_main(lambda: list(self.folder.checkpoints()))

    def reserve(self, contents: Contents) -> None:
        """Allocate host memory for such contents in the background, so that the first save is no slower than others."""
        self._writer.prepare(contents)

    def stage(self, contents: Contents) -> Contents:
        """A copy in host memory, which training cannot change. It waits for the save before it."""
        return self._writer.snapshot(contents)

    def commit(self, staged: Contents, retention: Retention) -> None:
        """Start to write a staged copy, and then to prune and upload. Any thread of one process alone may call this."""
        if self._distributed.is_main:
            self._writer.start(staged, lambda: self.folder.prune(*retention), in_background=True)

    def save(self, contents: Contents, retention: Retention) -> None:
        """Stage and commit. The checkpoint is on the disk once `wait` has returned."""
        self.commit(self.stage(contents), retention)

    def wait(self, *, together: bool = True) -> None:
        """Wait for the last save, and raise its error. All wait, as a launcher kills the rest when one exits."""
        if not together:
            self._writer.wait()
            return
        with self._distributed.watchdog.patient():
            self._distributed.on_main(self._writer.wait)

    def flush(self) -> None:
        """Wait until all that is on the disk has been uploaded, if the run is at a URL."""
        with self._distributed.watchdog.patient():
            self._distributed.on_main(self.folder.flush)

    def check(self) -> None:
        """On this process alone: raise the error of a save or an upload that has failed in the background."""
        self._writer.check()

    def join(self) -> None:
        """On this process alone: wait for the last save to end, however it does."""
        self._writer.join()

    def _newest_path(self) -> Path | None:
        folder = self.folder
        if newest := folder.newest_whole():
            return newest.path
        is_link_broken = folder.checkpoint_dir.is_symlink() and not folder.checkpoint_dir.exists()
        if folder.metrics_file.exists() and (folder.saved_marker.exists() or is_link_broken):
            raise InputError(
                f"{folder} has saved before, but its checkpoints are missing from {folder.checkpoint_dir}. "
                "Mount or restore them. To start again, delete the run or choose another run_dir."
            )
        return None
