"""Copies of a Trainer's Task, so that steps can be taken again without touching the user's own."""

from __future__ import annotations

import copy

import torch
from torch import Tensor

from accel_train.checkpoint.helpers import find_helpers
from accel_train.checkpoint.modules import has_extra_state
from accel_train.errors import InputError
from accel_train.runtime.buffers import is_dense, writable
from accel_train.runtime.names import named_tensors
from accel_train.runtime.sharding import is_sharded
from accel_train.task import Task

MAX_REMEMBERED_BYTES = 64 * 2**20


class TaskCopies:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._has_trained = False
        self._as_built: dict[str, Tensor] | None = None

    def note_training(self) -> None:
        """Call this before the Task is trained or restored. If its state is a few plain tensors, they are kept."""
        if self._has_trained:
            return
        self._has_trained, tensors = True, named_tensors(self._task)
        has_host_state = find_helpers(self._task) or any(map(has_extra_state, self._task.modules()))
        if has_host_state or not all(map(_is_plain, tensors.values())):
            return
        if sum(tensor.nbytes for tensor in tensors.values()) <= MAX_REMEMBERED_BYTES:
            self._as_built = {name: writable(tensor).to("cpu", copy=True) for name, tensor in tensors.items()}

    def new(self, needs_starting_weights: bool) -> Task:
        if any(map(is_sharded, self._task.parameters())):
            raise InputError(
                "FSDP has sharded this Task, so it cannot be copied. Build a new Task and Trainer, and call this "
                "before fit(). Or use the command, which builds the Task anew."
            )
        try:
            task = copy.deepcopy(self._task)
        except (TypeError, RuntimeError) as error:
            raise InputError(f"the Task cannot be copied ({error}). Use the command, which builds it anew.") from error
        if self._has_trained and not self._set_back(task) and needs_starting_weights:
            raise InputError(
                "this needs the Task's starting weights, but it has trained. Build a new Task and Trainer, with the "
                "seed that the run's Task was built with, and call this before fit()."
            )
        return task

    def _set_back(self, task: Task) -> bool:
        """Returns whether it could."""
        memory = {name: writable(tensor) for name, tensor in named_tensors(task).items() if _is_plain(tensor)}
        if self._as_built is None or _shapes(memory) != _shapes(self._as_built):
            return False
        for name, values in self._as_built.items():
            memory[name].copy_(values)
        return True


def _is_plain(tensor: Tensor) -> bool:
    return is_dense(tensor) and not (tensor.is_meta or is_sharded(tensor))


def _shapes(tensors: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}
