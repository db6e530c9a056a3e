"""Copies of a Trainer's Task, so that steps can be taken again without touching the user's own."""

from __future__ import annotations

import copy
from typing import Any

from torch import Tensor

from accel_train.checkpoint.modules import copy_into
from accel_train.errors import InputError
from accel_train.runtime.names import plain_state
from accel_train.runtime.nested import map_tensors, tensors
from accel_train.task import Task

MAX_REMEMBERED_BYTES = 64 * 2**20


class TaskCopies:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._has_trained = False
        self._as_built: dict[str, Any] | None = None

    def note_training(self) -> None:
        """Call this before the Task is trained or restored. A small one's starting weights are kept."""
        if self._has_trained:
            return
        self._has_trained, state = True, plain_state(self._task)
        is_plain = all(type(tensor) is Tensor and not tensor.is_meta for tensor in tensors(state))
        if (
            is_plain
            and sum(tensor.numel() * tensor.element_size() for tensor in tensors(state)) <= MAX_REMEMBERED_BYTES
        ):
            self._as_built = map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), state)

    def new(self, needs_starting_weights: bool) -> Task:
        try:
            task = copy.deepcopy(self._task)
        except (TypeError, RuntimeError) as error:
            raise InputError(f"the Task cannot be copied ({error}). Use the command, which builds it anew.") from error
        if self._as_built is not None and _forms(self._as_built) == _forms(plain_state(task)):
            copy_into(task, self._as_built)
        elif self._has_trained and needs_starting_weights:
            raise InputError(
                "this needs the Task's starting weights, but it has trained. Build a new Task and Trainer, with the "
                "seed that the run's Task was built with, and call this before fit()."
            )
        return task


def _forms(state: dict[str, Any]) -> dict[str, object]:
    return {name: getattr(value, "shape", None) for name, value in state.items()}
