"""Saving without stopping: copy the state into reused host buffers, then check, write and hash it on a thread."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from accel_train.checkpoint import format
from accel_train.checkpoint.folder import RunFolder
from accel_train.checkpoint.format import EMA, MODEL, OPTIMIZER, Contents
from accel_train.checkpoint.left_out import without_unchanged
from accel_train.checkpoint.manifest import Manifest
from accel_train.checkpoint.slabs import Need, carve
from accel_train.errors import RunError, abridged
from accel_train.runtime.console import warn
from accel_train.runtime.sharding import unsharded


class Writer:
    """Holds one copy of the state at most: a save waits for the one before it."""

    def __init__(self, folder: RunFolder, is_main: bool) -> None:
        self.folder, self.is_main = folder, is_main
        self._buffers: dict[tuple[str, str], Tensor] = {}
        self._written: Manifest | None = None  # of the checkpoint whose tensors the buffers still hold
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def prepare(self, contents: Contents) -> None:
        """Make the buffers for such contents on a thread, so that the first save takes no longer than the others."""
        needs = _needs(contents)

        def allocate() -> None:
            try:
                self._buffers = carve(needs)
            except RuntimeError as error:
                warn(f"there is no host memory for a copy of the state ({error}). The first save will try again.")
            for buffer in self._buffers.values():
                buffer.zero_()  # the system hands memory over only when it is first written to

        if self.is_main:
            self.run(allocate, in_background=True)

    @torch.no_grad()
    def snapshot(self, contents: Contents) -> Contents:
        """A copy that training cannot change. With a sharded model, every process must call this.

        If this very state has just been written, the copy's manifest lists those files, and they are not written again.
        """
        self.wait()
        written, self._written = self._written, None
        has_same_form = self._fit_buffers(_needs(contents) if self.is_main else {})
        is_unchanged = has_same_form and written is not None and written.step == contents.manifest.step
        copies: dict[str, dict[str, Tensor]] = {file: {} for file in contents.tensors}
        devices = set()
        for file, tensors in contents.tensors.items():
            for name, tensor in tensors.items():
                tensor = unsharded(tensor)
                if not self.is_main:
                    continue
                buffer = copies[file][name] = self._buffers[file, name]
                is_unchanged = is_unchanged and torch.equal(buffer, tensor.cpu())
                if not is_unchanged:
                    buffer.copy_(tensor, non_blocking=tensor.is_cuda)
                devices.add(tensor.device)
        for device in devices:
            if device.type == "cuda":
                torch.cuda.synchronize(device)
        manifest = dataclasses.replace(contents.manifest, files={})
        if written and is_unchanged:
            manifest = dataclasses.replace(manifest, files=written.files, left_out=written.left_out)
        return Contents(manifest, copies, contents.frozen)

    def _fit_buffers(self, needs: dict[tuple[str, str], Need]) -> bool:
        """Returns whether they did fit already."""
        count_before = len(self._buffers)
        self._buffers = {
            key: self._buffers[key] for key, need in needs.items() if need.is_met_by(self._buffers.get(key))
        }
        missing = {key: need for key, need in needs.items() if key not in self._buffers}
        self._buffers |= carve(missing)
        return not missing and count_before == len(needs)

    def turn_to(self, folder: RunFolder) -> None:
        """Write to another folder from now on, through the same buffers."""
        self.wait()
        self.folder, self._written = folder, None

    def write(self, snapshot: Contents, then: Callable[[], None]) -> None:
        """Write a snapshot, and call `then` only once it is safe on the disk.

        Its manifest's `left_out` names the tensors that are not written if they still have those hashes.
        """
        step = snapshot.manifest.step
        if not snapshot.manifest.files:
            _refuse_nonfinite(snapshot)
        if self.folder.metrics_file.exists():
            format.fsync(self.folder.metrics_file)  # a checkpoint must not get ahead of its log
        if snapshot.manifest.files:
            format.replace_manifest(self.folder.checkpoint(step), snapshot.manifest)
        else:
            self._written = format.write(self.folder.checkpoint(step), without_unchanged(snapshot))
        self.folder.note_saved(step)
        then()

    def start(self, snapshot: Contents, then: Callable[[], None], in_background: bool) -> None:
        self.run(lambda: self.write(snapshot, then), in_background)

    def run(self, function: Callable[[], None], in_background: bool) -> None:
        """Call a function that uses the buffers, with any error kept for `check` and `wait` to raise."""

        def work() -> None:
            try:
                function()
            except Exception as error:
                self._error = error

        self.join()
        if in_background:
            self._thread = threading.Thread(target=work, name="checkpoint writer")
            self._thread.start()
        else:
            work()

    def check(self) -> None:
        """Raise the background write's error if it has failed, or the folder's."""
        self._raise_own_error()
        self.folder.check()

    def _raise_own_error(self) -> None:
        if self._error is not None:
            error, self._error = self._error, None
            raise error

    def join(self) -> None:
        """Wait for the background write to end, however it does."""
        if (thread := self._thread) is not None and thread.ident is not None:
            thread.join()

    def wait(self) -> None:
        self.join()
        self._raise_own_error()


def _needs(contents: Contents) -> dict[tuple[str, str], Need]:
    return {(file, name): Need.of(t) for file, tensors in contents.tensors.items() for name, t in tensors.items()}


def _refuse_nonfinite(snapshot: Contents) -> None:
    weights = {name: snapshot.tensors[MODEL].get(name) for name in snapshot.manifest.parameters}
    averages = {f"the average of {name}": t for name, t in snapshot.tensors.get(EMA, {}).items() if name in weights}
    checked = weights | snapshot.tensors[OPTIMIZER] | averages
    if broken := [name for name, tensor in checked.items() if not _is_sound(tensor, name in snapshot.frozen)]:
        raise RunError(
            f"step {snapshot.manifest.step} was not saved, because {abridged(broken)} hold non-finite values. "
            "Earlier checkpoints are intact. Try a lower learning rate."
        )


def _is_sound(tensor: Tensor | None, may_be_infinite: bool) -> bool:
    if tensor is None or not tensor.is_floating_point() or tensor.element_size() == 1 or not tensor.numel():
        return True
    extremes = torch.stack(tensor.aminmax())  # one pass, and no temporary of its size
    return bool(~extremes.isnan().any() if may_be_infinite else extremes.isfinite().all())
