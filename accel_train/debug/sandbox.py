"""Taking a run's steps on copies of its Task, with no lock and no log, so that the user's own is never touched."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import nn

from accel_train.checkpoint.folder import RunFolder
from accel_train.checkpoint.format import Contents
from accel_train.checkpoint.opening import folder_to_read
from accel_train.checkpoint.store import RunStore
from accel_train.config.settings import TrainConfig
from accel_train.data.collating import MicroBatch
from accel_train.data.datasets import Collate, IndexedDataset, is_stream
from accel_train.data.seeds import undisturbed
from accel_train.errors import InputError
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.names import named_tensors
from accel_train.runtime.precision import deterministic_kernels, tensor_float_32
from accel_train.runtime.sharding import is_sharded
from accel_train.runtime.snapshot import TaskSnapshot
from accel_train.runtime.tensors import is_dense
from accel_train.task import Task
from accel_train.train.state import TrainState

Batches = Iterator[list[MicroBatch]]
MAX_REMEMBERED_BYTES = 64 * 2**20
_NO_LIMIT = 2**24  # as max_nonfinite_steps, and still exact in float32


@dataclasses.dataclass(frozen=True)
class Sandbox:
    """What a Trainer was given. `new_task(needs_starting_weights)` gives a Task for each use."""

    train_data: Any
    val_sets: dict[str, IndexedDataset]
    config: TrainConfig
    distributed: Distributed
    collate: Collate | None
    location: Path | str  # of the run
    new_task: Callable[[bool], Task]
    lane_size: int = 0  # the stored run's, for a start from step 0

    @property
    def samples(self) -> int | None:
        """In an epoch. A stream does not tell."""
        return None if is_stream(self.train_data) else len(self.train_data)

    def with_config(self, **changes: Any) -> Sandbox:
        return dataclasses.replace(self, config=dataclasses.replace(self.config, **changes))

    def stored_run(self) -> RunFolder:
        """The run's folder, to read from. Every process must call this."""
        folder = folder_to_read(self.location)
        self.distributed.on_main(folder.refresh)
        return folder

    @contextlib.contextmanager
    def scratch_store(self) -> Iterator[RunStore]:
        """For checkpoints that are thrown away. Every process must call this."""
        path = self.distributed.on_main(lambda: tempfile.mkdtemp(prefix="accel-train-"))
        try:
            yield RunStore(RunFolder(path), self.distributed)
        finally:
            if self.distributed.is_main:
                shutil.rmtree(path, ignore_errors=True)

    @contextlib.contextmanager
    def open(self, saved: Contents | None, last_step: int) -> Iterator[tuple[TrainState, Batches]]:
        """The state of a checkpoint or of step 0, and the batches that follow it. Every process must call this."""
        config = dataclasses.replace(self.config, max_nonfinite_steps=_NO_LIMIT)
        task, device = self.new_task(saved is None), self.distributed.device
        with (
            self.distributed.active(),
            tensor_float_32(config.tf32, device),
            deterministic_kernels(config.deterministic),
            undisturbed(device),
        ):
            inputs = self.train_data, self.val_sets, config, self.distributed.fork(), self.collate
            state = TrainState(task, *inputs, saved, suggests_replay=False, lane_size=self.lane_size)
            state.engine.use_training_weights()
            with contextlib.closing(state.data.batches(state.step, last_step)) as batches:
                yield state, map(list, batches)


class TaskCopies:
    """Copies of a Trainer's Task, with the weights that it was built with where that is possible."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._has_trained = False
        self._as_built: TaskSnapshot | None = None

    def note_training(self) -> None:
        """Call this before the Task is trained or restored. If it is small, its state is kept."""
        if self._has_trained:
            return
        self._has_trained, tensors = True, named_tensors(self._task).values()
        if any(tensor.is_meta or is_sharded(tensor) or nn.parameter.is_lazy(tensor) for tensor in tensors):
            return
        if sum(tensor.nbytes for tensor in filter(is_dense, tensors)) <= MAX_REMEMBERED_BYTES:
            self._as_built = TaskSnapshot(self._task, self._task.parameters())

    def new(self, needs_starting_weights: bool) -> Task:
        task = self._task
        if any(map(is_sharded, task.parameters())):
            raise InputError(
                "FSDP has sharded this Task, so it cannot be copied. Build a new Task and Trainer, and call this "
                "before fit(). Or use the command, which builds the Task anew."
            )
        if self._as_built is not None:
            with TaskSnapshot(task, task.parameters()):
                self._as_built.restore()
                return _copy(task)
        if self._has_trained and needs_starting_weights:
            raise InputError(
                "this needs the Task's starting weights, but it has trained. Build a new Task and Trainer, with the "
                "seed that the run's Task was built with, and call this before fit()."
            )
        return _copy(task)


def _copy(task: Task) -> Task:
    try:
        return copy.deepcopy(task)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"the Task cannot be copied ({error}). Use the command, which builds it anew.") from error
