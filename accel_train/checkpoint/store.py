"""RunStore: locking a run, and saving, finding, pruning and uploading its checkpoints."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from accel_train.checkpoint import format, shards
from accel_train.checkpoint.folder import Retention, RunFolder
from accel_train.checkpoint.format import EMA, MODEL, OPTIMIZER, REPLACED, Contents
from accel_train.checkpoint.left_out import without_unchanged
from accel_train.checkpoint.manifest import Manifest
from accel_train.checkpoint.peers import ShardedSave
from accel_train.checkpoint.shards import OWN, key_of
from accel_train.checkpoint.sharing import has_same, read_everywhere
from accel_train.checkpoint.staging import StagingBuffers
from accel_train.errors import InputError, RunError, abridged
from accel_train.runtime.console import warn
from accel_train.runtime.files import WRITING, fsync, naming_failure, write_failure

if TYPE_CHECKING:
    from accel_train.runtime.distributed import Distributed

T = TypeVar("T")


class RunStore:
    """The main process writes, one save at a time and on a thread, and any other its shard. All call the methods.

    Args:
        folder: where the run is.
        distributed: lets all processes share each result and error. Without it, as in somebody's own loop, they
            exchange nothing, and torch's rank 0 is the main one.
        buffers: those of an earlier store that has ended its work, to use again.
    """

    def __init__(
        self, folder: RunFolder, distributed: Distributed | None = None, buffers: StagingBuffers | None = None
    ) -> None:
        self.folder, self._distributed = folder, distributed
        self._is_main = distributed.is_main if distributed else _torch_rank() == 0
        self.buffers = buffers or StagingBuffers()
        self._written: Manifest | None = None  # of the checkpoint whose tensors the buffers still hold
        self._staged_step: int | None = None
        self._sharded: ShardedSave | None = None  # of what was last staged
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        """Hold the run's lock. A save that is under way ends before the lock is given up."""
        with contextlib.ExitStack() as stack:
            self._on_main(lambda: stack.enter_context(self.folder.claim()))
            stack.callback(self.join)
            yield

    # Saving

    def save(self, contents: Contents, retention: Retention) -> None:
        """Stage and commit. The checkpoint is on the disk once `wait` has returned."""
        self.commit(self.stage(contents), retention)

    def stage(self, contents: Contents) -> Contents:
        """A copy in host memory, which training cannot change. It waits for the save before it.

        If these very tensors have just been written for this step, the copy's manifest lists their files.
        """
        self.wait()
        written, self._written = self._written, None
        same_step = written if written and written.step == contents.manifest.step else None
        mine, share = shards.split(contents.tensors, self._is_main)
        may_be_unchanged = same_step is not None or (share is not None and self._staged_step == contents.manifest.step)
        copies, is_unchanged = self.buffers.copy(mine, compare=may_be_unchanged)
        if share is not None:
            is_unchanged = self._distributed is not None and not any(self._distributed.largest([not is_unchanged]))
        manifest = dataclasses.replace(contents.manifest, files={})
        if same_step and is_unchanged:
            entries = {key: getattr(same_step, key) for key in ("files", "left_out", "shards")}
            manifest = dataclasses.replace(manifest, **entries)
        staged = dataclasses.replace(contents, manifest=manifest, tensors=copies)
        self._sharded = share and ShardedSave(staged, share, _refuse_nonfinite)
        self._staged_step = manifest.step
        return staged

    def commit(self, staged: Contents, retention: Retention) -> None:
        """Start to write a staged copy, and then to prune and upload. Without shards, one process may call it alone."""
        self._start(self._with_the_others(lambda: self._commit(staged, retention)))

    def _with_the_others(self, commit: Callable[[], None]) -> Callable[[], None]:
        """This process's part in the main one's commit of what was last staged."""
        if (sharded := self._sharded) is None:
            return commit if self._is_main else lambda: None
        return sharded.leading()(commit) if self._is_main else sharded.follow

    def _commit(self, staged: Contents, retention: Retention) -> None:
        """In this order, a kill at any moment leaves a whole checkpoint, and a log that goes at least as far."""
        folder, step = self.folder, staged.manifest.step
        if folder.metrics_file.exists():
            with naming_failure(folder.metrics_file):
                fsync(folder.metrics_file)
        if staged.manifest.files:  # they are on the disk already, as when a step has been evaluated since its save
            format.replace_manifest(folder.checkpoint(step), staged.manifest)
        else:
            self._written = _write_atomically(folder.checkpoint(step), staged, self._sharded)
        folder.note_saved(step)
        folder.prune(*retention)
        folder.upload(retention)

    def append(self, contents: Contents, retention: Retention, *, background: bool) -> None:
        """`save` without `open`: lock the folder for this save alone, and refuse any step but a later one."""
        staged = self.stage(contents)

        def commit_locked() -> None:
            with self.folder.claim(checkpoints_only=True):
                self._make_way_for(staged.manifest.step)
                self._commit(staged, retention)

        if background:
            self._start(self._with_the_others(commit_locked))
        else:
            self._with_the_others(commit_locked)()

    def _make_way_for(self, step: int) -> None:
        """Refuse to save before a whole checkpoint. Damaged ones that stand in the way are set aside."""
        folder = self.folder
        newest = max(folder.checkpoints(), default=None)
        if newest is not None and newest >= step and (whole := folder.newest_whole()):
            newest = whole.manifest.step
        folder.tidy(newest)
        if newest is not None and newest >= step:
            raise InputError(f"{folder} already holds step {newest}. Save a later step, or use another folder.")

    def reserve(self, contents: Contents) -> None:
        """Allocate host memory for such contents in the background, so that the first save is no slower than others."""
        self._start(self.buffers.reservation(shards.split(contents.tensors, self._is_main)[0]))

    # Waiting

    def wait(self, *, together: bool = True) -> None:
        """Wait for the last save, and raise its error. All wait, as a launcher kills the rest when one exits."""
        if together:
            self._wait_for_main(lambda: self.wait(together=False))
            self.wait(together=False)  # whose part is done once the main one's is
        else:
            self.join()
            self._raise_error()

    def flush(self) -> None:
        """Wait until all that is on the disk has been uploaded, if the run is at a URL."""
        self._wait_for_main(self.folder.flush)

    def has_failed(self) -> bool:
        """On this process alone: whether a save or an upload has failed in the background, so that `wait` raises."""
        return self._error is not None or self.folder.failure() is not None

    def join(self) -> None:
        """On this process alone: wait for the last save to end, however it does."""
        if (thread := self._thread) is not None and thread.ident is not None:  # another thread may be starting it
            thread.join()

    # Reading

    def latest(self) -> Contents | None:
        """The newest whole checkpoint. None if the run has never saved."""
        damaged: list[Path] = []
        while path := self._on_main(lambda: self._newest_path(damaged)):
            contents = self.read(path)
            if not (problem := self._damage_in_shards(contents)):
                return contents
            self._on_main(lambda: warn(problem))
            damaged.append(path)
        return None

    def _damage_in_shards(self, contents: Contents) -> str | None:
        """The processes share out the hashing, if they all see the files."""
        distributed, saved = self._distributed, contents.manifest.shards
        if saved is None:
            return None
        numbers, problem = range(saved.count if self._is_main else 0), None
        if distributed and all(distributed.gather(has_same(contents.path, distributed))):
            numbers = range(distributed.rank, saved.count, distributed.world_size)
        try:
            for name in (format.shard_name(number, saved.count) for number in numbers):
                format.check_file(contents.path, name, contents.manifest.files[name])
        except format.Damaged as error:
            problem = str(error)
        return next(filter(None, distributed.gather(problem) if distributed else [problem]), None)

    def read(self, path: Path) -> Contents:
        """A checkpoint that the main process has verified, also where machines share no file system."""
        return read_everywhere(path, self._distributed) if self._distributed else format.read(path)

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, oldest first."""
        return self._on_main(lambda: list(self.folder.checkpoints()))

    def _newest_path(self, damaged: list[Path]) -> Path | None:
        folder = self.folder
        if newest := folder.newest_whole(damaged):
            return newest.path
        is_link_broken = folder.checkpoint_dir.is_symlink() and not folder.checkpoint_dir.exists()
        if folder.metrics_file.exists() and (folder.saved_marker.exists() or is_link_broken):
            raise InputError(
                f"{folder} has saved before, but its checkpoints are missing from {folder.checkpoint_dir}. "
                "Mount or restore them. To start again, delete the run or choose another run_dir."
            )
        return None

    # The thread, and the other processes

    def _start(self, work: Callable[[], None]) -> None:
        """Run this on this process's thread, after what runs there now. `wait` raises its error."""

        def run() -> None:
            try:
                work()
            except Exception as error:
                self._error = error

        self.join()
        self._thread = threading.Thread(target=run, name="checkpoint writer")
        self._thread.start()

    def _raise_error(self) -> None:
        if self._error is not None:
            error, self._error = self._error, None
            raise error
        if failure := self.folder.failure():
            raise failure

    def _on_main(self, function: Callable[[], T]) -> T:
        return self._distributed.on_main(function) if self._distributed else function()

    def _wait_for_main(self, wait: Callable[[], None]) -> None:
        """A slow disk or store is not a hang."""
        with self._distributed.watchdog.patient() if self._distributed else contextlib.nullcontext():
            self._on_main(wait)


def _refuse_nonfinite(staged: Contents) -> None:
    def of(file: str) -> dict[str, Tensor]:
        own, shapes = staged.tensors.get(OWN, {}), staged.manifest.shards.shapes if staged.manifest.shards else {}
        return staged.tensors.get(file, {}) | {n: own[key_of(file, n)] for n in shapes.get(file, ()) if own}

    parameters = set(staged.manifest.parameters)
    averages = {f"the average of {name}": tensor for name, tensor in of(EMA).items() if name in parameters}
    checked = {name: tensor for name, tensor in of(MODEL).items() if name in parameters} | of(OPTIMIZER) | averages
    if broken := [name for name, tensor in checked.items() if not _is_finite(tensor, name in staged.frozen)]:
        raise RunError(
            f"step {staged.manifest.step} was not saved, because {abridged(broken)} hold non-finite values. "
            "Earlier checkpoints are intact. Try a lower learning rate."
        )


def _is_finite(tensor: Tensor | None, may_be_infinite: bool) -> bool:
    if tensor is None or not tensor.is_floating_point() or tensor.element_size() == 1 or not tensor.numel():
        return True
    extremes = torch.stack(tensor.aminmax())  # one pass, and no temporary of its size
    return bool(~extremes.isnan().any() if may_be_infinite else extremes.isfinite().all())


def _write_atomically(target: Path, staged: Contents, sharded: ShardedSave | None) -> Manifest:
    """Write and sync a checkpoint beside `target`, and then rename it. One that is there already is moved aside."""
    temporary = target.with_name(WRITING + target.name)
    try:
        shutil.rmtree(temporary, ignore_errors=True)
        records = None
        if sharded is None:
            _refuse_nonfinite(staged)
        else:
            temporary.mkdir(parents=True)
            staged, records = sharded.write(temporary)
        manifest = format.write(temporary, without_unchanged(staged), records)
        if target.exists():
            os.rename(target, target.with_name(REPLACED + target.name))  # after a kill, `claim` puts it back
        os.rename(temporary, target)
        fsync(target.parent)
    except OSError as error:
        raise write_failure(target, error, "Earlier checkpoints are intact.") from error
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
    return manifest


def _torch_rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
