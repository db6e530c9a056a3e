"""A run's state: all that a checkpoint holds, and how far it can be relied on."""

from __future__ import annotations

import enum
import math
from collections.abc import Container
from dataclasses import dataclass

from accel_train.checkpoint.manifest import Best, Manifest
from accel_train.config.describing import JsonObject, describe
from accel_train.config.settings import TrainConfig
from accel_train.data.order import Plan
from accel_train.errors import InputError, abridged, suggest
from accel_train.runtime.compat import EXTRA_STATE
from accel_train.runtime.names import named_parameters
from accel_train.training.job import Job
from accel_train.training.ledger import Ledger
from accel_train.training.phase import AfterUpdate, Phase
from accel_train.training.readings import PhaseReading


class Status(enum.Enum):
    """What the weights in memory are worth, should the run fail now."""

    READY = enum.auto()
    """They are those of `step`, and can be saved or trained on."""
    EVALUATING = enum.auto()
    """As READY, and a failure now is one that all processes share."""
    IN_STEP = enum.auto()
    """Forward and backward passes have changed only buffers, which can be put back."""
    UPDATING = enum.auto()
    """They are somewhere between two steps."""
    ON_TRIAL = enum.auto()
    """They are those of a first step that has yet to pass its checks."""
    SPOILT = enum.auto()
    """Only a checkpoint can replace them."""


class Stop(enum.Enum):
    """Why the loop ended."""

    FINISHED = enum.auto()
    STOP_AFTER = enum.auto()
    SIGNAL = enum.auto()
    LOOP_WAS_LEFT = enum.auto()


@dataclass(frozen=True)
class Setup:
    """What stays the same from step to step. In `config`, the precision and the micro-batch size are resolved."""

    config: TrainConfig
    settings: JsonObject  # what a resume is compared with
    plan: Plan
    total_steps: int
    frozen_by_load: list[str]

    @property
    def last_step(self) -> int:
        """Where this start of the run stops."""
        return min(self.total_steps, self.config.stop_after or self.total_steps)

    def stored_config(self) -> JsonObject:
        """Enough to repeat the run. Where to stop and what may change were said of one start only."""
        config = describe(self.config)
        return config | {"stop_after": None, "allow_changes": False, "task": config["task"] or self.settings["task"]}


class RunState:
    """Every process has one. Only its own methods change it."""

    def __init__(
        self, job: Job, setup: Setup, phases: list[Phase], after_update: AfterUpdate, ledger: Ledger, step: int
    ) -> None:
        self.job, self.setup = job, setup
        self.task, self.processes, self.config = job.task, job.processes, setup.config
        self.phases, self.after_update, self.ledger = phases, after_update, ledger
        self.step = step  # the number of finished steps
        self.saved_step: int | None = None  # that of the newest checkpoint
        self.best: Best | None = None
        self.owes_evaluation = False  # of `step`
        self.wandb_id: str | None = None
        self.status = Status.READY
        self.stop: Stop | None = None
        self._parameters = named_parameters(job.task)
        self._is_trainable = [parameter.requires_grad for parameter in self._parameters.values()]
        self._schedule(max(step - 1, 0))

    @property
    def main_phase(self) -> Phase:
        return self.phases[0]

    def mark(self, status: Status) -> None:
        self.status = status

    # Steps

    def begin_step(self) -> None:
        self._check_frozen()
        if not self.task.training:
            self.task.train()
        self._schedule(self.step)

    def begin_passes(self) -> None:
        if self.status is Status.READY:  # once an earlier phase has updated, the step can no longer be undone
            self.status = Status.IN_STEP

    def begin_update(self) -> None:
        self.status = Status.UPDATING

    def end_step(self, readings: list[PhaseReading]) -> None:
        self.ledger.add(self.step + 1, readings)
        self.step += 1
        self.status = Status.READY

    def undo_step(self) -> None:
        """Go back to READY from a step that raised an exception, if the step can be undone."""
        if self.status is Status.IN_STEP and not any(name.endswith(EXTRA_STATE) for name in self.task.state_dict()):
            self.main_phase.buffers.restore()
            self.status = Status.READY
        if self.status is Status.READY:
            self._schedule(max(self.step - 1, 0))

    def rewind(self, good_step: int) -> None:
        """Go back to the last step that was applied, from the skipped ones after it."""
        self.step = good_step
        self.ledger.drop_failures()
        self._schedule(max(good_step - 1, 0))
        if self.best and self.best.step > good_step:
            self.best = None
        self.status = Status.READY

    def spoil(self) -> None:
        """Give the state up, and free the optimizers' memory for the one that replaces it."""
        self.status = Status.SPOILT
        for phase in self.phases:
            phase.optimizer.release()

    def _schedule(self, step: int) -> None:
        for phase in self.phases:
            phase.optimizer.schedule(step)

    def _check_frozen(self) -> None:
        """Neither DDP nor the optimizer would notice a change."""
        now = [parameter.requires_grad for parameter in self._parameters.values()]
        if now != self._is_trainable:
            changed = [name for name, a, b in zip(self._parameters, now, self._is_trainable, strict=True) if a != b]
            raise InputError(
                f"{abridged(sorted(changed))} were frozen or unfrozen during the run, but what is frozen is fixed for "
                "a run. Start the next stage as a new run, with load_weights."
            )

    # Evaluations

    def begin_evaluation(self) -> None:
        self.owes_evaluation = True
        self.status = Status.EVALUATING

    def end_evaluation(self, metrics: dict[str, float]) -> None:
        """Note the scores of `step`, which may be the best so far."""
        metric, mode = self.config.best_metric, self.config.best_mode or "min"
        if metric is not None:
            if metric not in metrics:
                raise InputError(f"best_metric: evaluation gives no {metric!r}. {suggest(metric, metrics)}")
            candidate = Best(metric, mode, self.step, metrics[metric])
            if not math.isnan(candidate.value) and (self.best is None or candidate.beats(self.best)):
                self.best = candidate
        self.owes_evaluation = False
        self.status = Status.READY

    @property
    def is_best(self) -> bool:
        """Whether the weights in memory have the best score so far."""
        return self.best is not None and self.best.step == self.step

    # The run's folder

    def start_from(self, newest: Manifest | None, kept_steps: Container[int], owes_evaluation: bool) -> None:
        """Take up what the folder's newest checkpoint says of the run's past."""
        self.saved_step = newest.step if newest else None
        self.wandb_id = newest.wandb_id if newest else None
        self.owes_evaluation = owes_evaluation
        self.status, self.stop = Status.READY, None
        best = newest.best if newest else None
        rule = self.config.best_metric, self.config.best_mode or "min"
        still_counts = best is not None and (best.metric, best.mode) == rule and best.step in kept_steps
        self.best = best if still_counts else None

    def note_saved(self) -> None:
        self.saved_step = self.step

    def note_wandb_id(self, wandb_id: str | None) -> None:
        self.wandb_id = wandb_id

    def stop_for(self, reason: Stop) -> None:
        self.stop = reason
