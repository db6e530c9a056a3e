"""A run's steps with no session around them: no lock, no log, and no save unless one is asked for."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from accel_train.checkpoint.format import Contents
from accel_train.checkpoint.opening import folder_to_read
from accel_train.data.collating import MicroBatch
from accel_train.runtime.compat import forgetting_models
from accel_train.task import Task
from accel_train.training.building import build_state
from accel_train.training.job import Job
from accel_train.training.phase_trial import tried
from accel_train.training.state import RunState

Batches = Iterator[list[MicroBatch]]


@dataclass(frozen=True)
class Template:
    """A job that can be done many times over. `new_task(needs_starting_weights)` gives a Task for each time."""

    job: Job
    new_task: Callable[[bool], Task]

    def reading(self) -> Template:
        """The same, with a folder from which the stored run can be read."""
        folder = folder_to_read(self.job.folder.location)
        self.job.distributed.on_main(folder.refresh)
        return Template(dataclasses.replace(self.job, folder=folder), self.new_task)

    def fresh(self, needs_starting_weights: bool = True, **changes: Any) -> Job:
        config = dataclasses.replace(self.job.config, **changes)
        return dataclasses.replace(
            self.job, task=self.new_task(needs_starting_weights), config=config, is_retraced=True
        )


@contextlib.contextmanager
def stepping(job: Job, saved: Contents | None, last_step: int) -> Iterator[tuple[RunState, Batches]]:
    """The state of a checkpoint or of step 0, and the batches that follow it. Every process must call this."""
    distributed = job.distributed
    with distributed.active(), job.arithmetic(), forgetting_models(distributed.accelerator):
        state = build_state(job, saved)
        state.pass_trial()
        with state.setup.source.open(state.step, last_step) as feed:
            state.take_up_task()
            yield state, map(list, tried(state, feed.batches(len(state.setup.plan.turns))))
