"""A run's folder: its paths, its lock, and the checkpoints that it holds."""

from __future__ import annotations

import contextlib
import gc
import itertools
import os
import shutil
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import filelock

from accel_train.checkpoint.format import (
    MANIFEST,
    REPLACED,
    Contents,
    Damaged,
    Vanished,
    folder_name,
    noticing_deletion,
    read_manifest,
    step_of,
    verify,
)
from accel_train.checkpoint.lease import Lease
from accel_train.checkpoint.manifest import Manifest
from accel_train.errors import InputError, RunError
from accel_train.runtime.console import warn, warn_once
from accel_train.runtime.files import WRITING, fsync, naming_failure
from accel_train.runtime.stores import Store

T = TypeVar("T")

LOCK = ".accel_train.lock"
_HAS_SAVED = ".accel_train.saved"
_MAX_ATTEMPTS = 100
_CLUTTER = {".DS_Store", ".gitkeep", ".ipynb_checkpoints", "wandb"}  # W&B starts before a first step


class Retention(NamedTuple):
    """Which checkpoints stay: the newest `keep` (None for all), multiples of `keep_every`, and the steps in `spare`.

    So do those that an `earlier` start would have kept. Each is given as [its last step, keep, keep_every].
    """

    keep: int | None = None
    keep_every: int | None = None
    spare: Collection[int] = ()
    earlier: Sequence[Sequence[Any]] = ()

    def expired(self, steps: Iterable[int]) -> list[int]:
        """Those of these steps whose checkpoints go."""
        steps = sorted(steps)
        older = set(steps[: -self.keep] if self.keep else []) - set(self.spare)
        older -= {step for step in older if self.keep_every and step % self.keep_every == 0}
        for last_step, keep, keep_every in self.earlier:
            older -= {step for step in steps if step <= last_step} - set(Retention(keep, keep_every).expired(steps))
        return sorted(older)

    def after(self, resumed: Manifest | None) -> Retention:
        """With the rules of the starts that led to this checkpoint, where they are not the same."""
        if resumed is None or "keep" not in resumed.config:
            return self
        starts = [*resumed.kept, [resumed.step, resumed.config["keep"], resumed.config.get("keep_every")]]
        last_steps = {(keep, keep_every): step for step, keep, keep_every in starts}
        last_steps.pop((self.keep, self.keep_every), None)
        return self._replace(earlier=[[step, *rule] for rule, step in last_steps.items()])


class RunFolder:
    """The paths of a run, and what may be done to them. Building one touches nothing.

    `location` opens the run again, and `shown` names it to the user. Both are its path, unless it stands for a URL.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self.location: Path | str = self.path
        self.shown = str(self.path)
        self.checkpoint_dir = self.path / "checkpoints"
        self.config_file = self.path / "config.yaml"
        self.metrics_file = self.path / "metrics.jsonl"
        self.saved_marker = self.path / _HAS_SAVED  # outside checkpoints/, which may be on another disk
        self._lease: Lease | None = None  # where the file system has no locks
        self._deleting: threading.Thread | None = None

    def __str__(self) -> str:
        return self.shown

    # These do nothing, unless the folder stands for a URL

    def refresh(self) -> None:
        """Bring the config and the log up to date, for reading."""

    def fetched(self, checkpoint: Path) -> Path:
        """One of `checkpoints`, with its files in place."""
        return checkpoint

    def manifest(self, checkpoint: Path) -> Manifest:
        """That of one of `checkpoints`."""
        with noticing_deletion(checkpoint):
            return read_manifest(self.fetched(checkpoint))

    def upload(self, retention: Retention | None = None) -> None:
        """Start to upload what has been written, and then to prune the store."""

    def flush(self) -> None:
        """Wait until all that was written is where the run lives."""

    # The folder itself

    def failure(self) -> RunError | None:
        """Why the run may no longer be written to."""
        is_lost = self._lease is not None and self._lease.is_lost
        return RunError(f"another job has taken {self} over, so this one stops and saves no more.") if is_lost else None

    def exists(self) -> bool:
        return self.path.exists()

    def checkpoint(self, step: int) -> Path:
        """Where the checkpoint of this step is, or would be."""
        return self.checkpoint_dir / folder_name(step)

    def checkpoints(self) -> dict[int, Path]:
        """By step, oldest first, whole or not. One that was moved aside counts until its replacement is there."""
        if not self.checkpoint_dir.is_dir():
            return {}
        with os.scandir(self.checkpoint_dir) as entries:  # one look, as a live run may prune before a second
            names = sorted(entry.name for entry in entries if entry.is_dir())  # a name with a dot gives way
        found = {step_of(Path(name.removeprefix(REPLACED))): self.checkpoint_dir / name for name in names}
        return {step: found[step] for step in sorted(step for step in found if step is not None)}

    def set_aside(self) -> list[Path]:
        return sorted(self.checkpoint_dir.glob("damaged-*"))

    def is_run(self) -> bool:
        return (self.path / LOCK).exists() or any((p / MANIFEST).exists() for p in self.checkpoints().values())

    @contextlib.contextmanager
    def claim(self, checkpoints_only: bool = False) -> Iterator[None]:
        """Become the folder's only writer. If the block fails before there is a run, what was created goes again.

        A writer of `checkpoints_only` may share the folder with the files of the user's own loop.
        """
        was_run = self.is_run()
        if checkpoints_only:
            holds_files = bool(self.checkpoints())
        else:
            holds_files = self.path.is_dir() and any(entry.name not in _CLUTTER for entry in self.path.iterdir())
        if not was_run and (holds_files or self.path.is_file()):
            raise InputError(f"{self.path} exists and is not a run of accel_train. Choose another run_dir.")
        created = [path for path in (self.path, *self.path.parents) if not path.exists()]
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / LOCK).touch()
        except OSError as error:
            raise InputError(f"cannot write to {self.path} ({error.strerror}). Choose another run_dir.") from error
        with self._locked():
            self._put_back_replaced()
            try:
                yield
            except Exception:
                if not was_run and not self.config_file.exists() and not self.checkpoints():
                    self._remove_traces(created)
                raise
            finally:
                self.finish_deleting()

    def _locked(self) -> contextlib.AbstractContextManager[object]:
        """An flock, which ends with its process. filelock closes it in forked children, such as loader workers."""
        lock = filelock.FileLock(self.path / LOCK, thread_local=False, fallback_to_soft=False, preserve_lock_file=True)
        try:
            with contextlib.suppress(filelock.Timeout):
                return lock.acquire(blocking=False)
            gc.collect()  # in a notebook, the holder may be a loop that was abandoned
            return lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"{self.path} is locked: another run is already using it. Stop that one (killing a launcher can "
                "leave its workers running), or choose another run_dir."
            ) from None
        except OSError:  # as Lustre gives, unless it is mounted with flock
            self._lease = Lease(Store(str(self.path)))
            return self._lease.held()

    def _put_back_replaced(self) -> None:
        """A kill may have come between taking a checkpoint away and putting its replacement there."""
        for path in self.checkpoint_dir.glob(f"{REPLACED}step-*"):
            if not (home := path.with_name(path.name.removeprefix(REPLACED))).exists():
                os.rename(path, home)

    def _remove_traces(self, created: list[Path]) -> None:
        (self.path / LOCK).unlink(missing_ok=True)
        for folder in (self.checkpoint_dir, *created):
            if folder.is_dir() and not any(folder.iterdir()):
                folder.rmdir()

    def newest_whole(self, known_damaged: Collection[Path] | None = None) -> Contents | None:
        """The newest checkpoint that is not damaged. None only if the run never saved.

        A caller that gives those that it knows to be damaged checks the hashes of shards itself.
        """
        listed = self.checkpoints()
        for path in (path for path in reversed(listed.values()) if path not in (known_damaged or ())):
            try:
                return verify(self.fetched(path), hashes_shards=known_damaged is None)
            except Damaged as error:
                warn(str(error))
        if not listed and self.checkpoints():
            raise Vanished(f"{self.checkpoint_dir} changed while it was being read. Try again.")
        if listed or self.set_aside():
            raise Damaged(
                f"every checkpoint in {self.checkpoint_dir} is damaged. Restore one from a backup, "
                "or choose another run_dir to start again."
            )
        return None

    def tidy(self, newest_whole: int | None) -> None:
        """Set aside the damaged checkpoints after this step, and clear what a kill left half written or deleted."""
        for step, path in self.checkpoints().items():
            if newest_whole is None or step <= newest_whole:
                continue
            suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
            names = (path.with_name(f"damaged-{path.name}{suffix}") for suffix in suffixes)
            aside = next(name for name in names if not name.exists())
            os.rename(path, aside)
            warn(f"set {path.name} aside as {aside}")
        for kind in (WRITING, ".deleting-", REPLACED):
            for path in self.checkpoint_dir.glob(f"{kind}step-*"):
                _delete(path)

    def prune(
        self,
        keep: int | None,
        keep_every: int | None = None,
        spare: Collection[int] = (),
        earlier: Sequence[Sequence[Any]] = (),
    ) -> None:
        """Take away the checkpoints that such a `Retention` lets go. A thread deletes them, beside the next save."""
        self.finish_deleting()
        checkpoints, taken = self.checkpoints(), []
        for step in Retention(keep, keep_every, spare, earlier).expired(checkpoints):
            path = checkpoints[step]
            hidden = path.with_name(f".deleting-{path.name}")
            try:
                os.rename(path, hidden)  # first, so that nothing half deleted ever looks like a checkpoint
                fsync(self.checkpoint_dir)
            except OSError as error:
                warn_once(f"could not delete the old checkpoint {path}: {error}")
            else:
                taken.append(hidden)
        (deleting := threading.Thread(target=lambda: list(map(_delete, taken)), name="deleting checkpoints")).start()
        self._deleting = deleting

    def finish_deleting(self) -> None:
        """Wait until the files of pruned checkpoints are gone."""
        if self._deleting is not None:
            self._deleting.join()

    def note_saved(self, step: int) -> None:
        """Call this once the checkpoint of a step is on the disk."""
        if (replaced := self.checkpoint(step).with_name(REPLACED + folder_name(step))).exists():
            _delete(replaced)
        if not self.saved_marker.exists():
            with naming_failure(self.saved_marker):
                self.saved_marker.touch()

    def adopt(self, finished: Path) -> None:
        """Move a finished run here from a folder beside this one. This one must be empty or absent."""
        os.replace(finished, self.path)


def _delete(path: Path) -> None:
    """Of a checkpoint that was moved elsewhere and linked back, only the link goes."""
    try:
        if path.is_symlink():
            path.unlink()
        else:
            shutil.rmtree(path)
    except OSError as error:
        warn_once(f"could not delete {path}, which is no longer needed: {error}")


def retrying(read: Callable[[], T]) -> T:
    """Read from a run again if it is live, and has pruned a checkpoint meanwhile."""
    import tenacity

    has_vanished = tenacity.retry_if_exception_type(Vanished)
    return tenacity.Retrying(retry=has_vanished, stop=tenacity.stop_after_attempt(_MAX_ATTEMPTS), reraise=True)(read)
