"""A run's state: all that a checkpoint holds, and how far it can be relied on."""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from accel_train.checkpoint.helpers import find_helpers
from accel_train.checkpoint.manifest import Manifest, Origin
from accel_train.config.describing import JsonObject, describe
from accel_train.config.settings import TrainConfig
from accel_train.data.order import Plan
from accel_train.data.reader import ReadOptions
from accel_train.data.seeds import derive_seed, seed_all
from accel_train.data.sources import DataSource
from accel_train.errors import RunError, abridged
from accel_train.optim.average import Average
from accel_train.optim.scheduling import Schedules
from accel_train.runtime.compat import EXTRA_STATE
from accel_train.runtime.console import warn
from accel_train.training.best import BestScores
from accel_train.training.due import Due, due_after
from accel_train.training.form import Form, FormChanged
from accel_train.training.job import Job
from accel_train.training.ledger import Ledger
from accel_train.training.nonfinite import Judge
from accel_train.training.patience import Patience
from accel_train.training.phase import AfterUpdate, Phase
from accel_train.training.readings import PhaseReading


class Status(enum.Enum):
    """What the weights in memory are worth, should the run fail now."""

    READY = enum.auto()
    """They are those of `step`, and can be saved or trained on."""
    EVALUATING = enum.auto()
    """As READY, but for what evaluation has swapped out. The Saver holds a copy."""
    IN_STEP = enum.auto()
    """Forward and backward passes have changed only buffers, which can be put back."""
    UPDATING = enum.auto()
    """They are somewhere between two steps."""
    ON_TRIAL = enum.auto()
    """They are those of a first step that has yet to pass its checks."""
    SPOILT = enum.auto()
    """Only a checkpoint can replace them."""


USABLE = (Status.READY, Status.EVALUATING)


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
    held_norms: list[str]  # those that the user left in eval mode
    read_options: ReadOptions
    source: DataSource
    left_out: dict[str, str]  # the hashes of the tensors that checkpoints leave out, unless they change
    origin: Origin | None

    @property
    def last_step(self) -> int:
        """Where this start of the run stops."""
        return min(self.total_steps, self.config.stop_after or self.total_steps)

    def stored_config(self) -> JsonObject:
        """Enough to repeat the run. Where to stop and what may change were said of one start only."""
        config = describe(self.config)
        return config | {"stop_after": None, "allow_changes": False, "task": config["task"] or self.settings["task"]}


@dataclass(frozen=True)
class Machinery:
    """All that takes a step. `phases` are in the order in which they run."""

    phases: list[Phase]
    judge: Judge
    after_update: AfterUpdate
    average: Average | None


class RunState:
    """Every process has one. Only its own methods change it."""

    def __init__(self, job: Job, setup: Setup, machinery: Machinery, ledger: Ledger, saved: Manifest) -> None:
        self.job, self.setup = job, setup
        self.task, self.distributed, self.config = job.task, job.distributed, setup.config
        self.phases, self.average, self.ledger = machinery.phases, machinery.average, ledger
        self.optimizers = [optimizer for phase in self.phases for optimizer in phase.optimizers]
        self.model, self.buffers = self.phases[0].model, self.phases[0].buffers  # for all but training
        self.patience = Patience(setup.config, saved.progress)
        self.step = saved.step  # the number of finished steps
        self.saved_step: int | None = None  # that of the newest checkpoint
        self.is_saved = False  # whether that checkpoint holds all of the present state
        self.due = Due()
        self.best = BestScores()
        self.wandb_id: str | None = None
        self.status = Status.READY
        self.stop: Stop | None = None
        self._has_passed_trial = False
        self._samples, self._skipped_steps = job.samples, frozenset(setup.config.skip_steps)
        self._judge, self._after_update = machinery.judge, machinery.after_update
        self._may_draw_in_update = bool(self._after_update) or any(each.reads_on_host for each in self.optimizers)
        self._form = Form(job.task)
        self._schedules = Schedules(setup.config.schedules, setup.config, job.samples)
        self.scheduled: dict[str, float] = {}  # the config's `schedules`, as last set
        self._schedule(max(self.step - 1, 0))

    @property
    def is_finished(self) -> bool:
        """Whether it is at its last step, or has ended early."""
        return self.step >= self.setup.total_steps or self.patience.has_stopped

    def mark(self, status: Status) -> None:
        self.status = status

    # Steps

    def due_phases(self) -> list[Phase]:
        """Those that the coming step runs."""
        if self.step + 1 in self._skipped_steps:
            return []
        return [phase for phase in self.phases if phase.is_due(self.step)]

    def begin_step(self) -> None:
        if not self._form.is_unchanged():
            self._take_new_form()
        if not self.task.training:
            self.task.train()
        self._schedule(self.step)
        self._judge.begin_step()

    def begin_passes(self) -> None:
        if self.status is Status.READY:  # once an earlier phase has updated, the step can no longer be undone
            self.status = Status.IN_STEP

    def begin_update(self) -> None:
        self._form.check_shapes()
        self.status = Status.UPDATING
        if self.distributed.world_size > 1 and self._may_draw_in_update:
            # Each process's generators stand where its last micro-batch left them, and the weights must not part.
            seed_all(derive_seed(self.config.seed, "update", self.step), self.distributed.device)

    def follow_updates(self, readings: list[PhaseReading]) -> None:
        """`after_update` and the average, unless no phase has updated."""
        self.status = Status.UPDATING
        if not readings:
            return
        skip = functools.reduce(torch.logical_and, (reading.verdict.skip for reading in readings))
        self._after_update.run_unless(skip)
        if self.average is not None:
            self.average.update_unless(skip, self.step)

    def end_step(self, readings: list[PhaseReading]) -> None:
        self.ledger.add(self.step + 1, readings)
        self.step += 1
        self.is_saved = False
        self.due = due_after(self.step, self.config, self.setup.total_steps, self._samples, bool(self.job.val_sets))
        self.status = Status.READY if self._has_passed_trial else Status.ON_TRIAL

    def pass_trial(self) -> None:
        self._has_passed_trial = True
        self.status = Status.READY

    def undo_step(self) -> bool:
        """Go back to READY from a step that raised an exception, if it can be undone. Returns whether it is READY."""
        for phase in self.phases:
            phase.leave()
        if self.status is Status.IN_STEP and not self._has_host_state():
            self.buffers.restore()
            self.status = Status.READY
        if self.status is Status.READY:
            self._schedule(max(self.step - 1, 0))
        return self.status is Status.READY

    def rewind(self, good_step: int) -> None:
        """Go back to the last step that was applied, from the skipped ones after it."""
        self.step, self.is_saved = good_step, good_step == self.saved_step
        self._schedule(max(good_step - 1, 0))
        self.best.forget_after(good_step)
        self.patience.forget_after(good_step)
        self.due = Due()
        self.status = Status.READY

    def spoil(self) -> None:
        """Give the state up, and free the optimizers' memory for the one that replaces it."""
        self.status = Status.SPOILT
        for optimizer in self.optimizers:
            optimizer.release()

    def _schedule(self, step: int) -> None:
        for optimizer in self.optimizers:
            optimizer.schedule(step, self.patience.lr_factor(step))
        if self.config.schedules:
            self.scheduled = self._schedules.at(step)
            self.task.scheduled.write(self.scheduled)

    def _has_host_state(self) -> bool:
        return bool(find_helpers(self.task)) or any(name.endswith(EXTRA_STATE) for name in self.task.state_dict())

    # The Task's form

    def _take_new_form(self) -> None:
        if changed := self._form.check():
            self.distributed.warn(
                f"the frozen {abridged(changed)} came, went or changed in size during the run. "
                "To resume, the Task must be built in the form that the checkpoint has."
            )
        self._form = Form(self.task)
        self.buffers.find_modules()
        self._after_update.find_parameters()

    @contextlib.contextmanager
    def in_trained_form(self) -> Iterator[None]:
        """For saving. A change to what trains is left out, so that the checkpoint resumes; a next step refuses it."""
        with contextlib.ExitStack() as stack:
            try:
                if not self._form.is_unchanged():
                    self._take_new_form()
            except FormChanged:
                stack.enter_context(self._form.as_it_was())
            yield

    # Reports

    def settle(self) -> None:
        """Read back what the steps so far have left on the device. Every process must call this."""
        skipped = self.ledger.skipped
        self.ledger.settle()
        if self.ledger.skipped == skipped:
            return
        missed = set(self.buffers.missed_writes())
        for name, buffer in self.task.named_buffers():
            if buffer not in missed:
                continue
            cause = f"{name} was taken for a constant, until it was written through .data, so a skipped step changed it"
            if buffer.isnan().any():
                self.spoil()
                raise RunError(f"{cause}. Write to it under torch.no_grad() instead, and run the same command again.")
            warn(f"{cause}. It is guarded from now on.")

    def note_logged(self) -> None:
        self.ledger.begin_report()
        self.due = self.due._replace(log=False)

    def note_scores(self, metrics: dict[str, float]) -> None:
        """Note the evaluation of `step`. A checkpoint that was written before it has to be brought up to date."""
        best_before, score = self.best.current, self.best.score(self.step, metrics)
        is_best = self.best.note(score)
        if news := self.patience.note(self.step, score, best_before, is_last=self.step >= self.setup.total_steps):
            self.distributed.say(news)
        self.is_saved = False
        has_stopped = self.patience.has_stopped  # which makes this the last step, with its row in the log
        self.due = Due(
            log=has_stopped and self.step % self.config.log_every != 0,
            save=self.due.save or is_best or has_stopped or self.saved_step == self.step,
        )

    @contextlib.contextmanager
    def with_averaged_weights(self) -> Iterator[None]:
        """For evaluation, where an optimizer has modes."""
        with contextlib.ExitStack() as stack:
            for optimizer in self.optimizers:
                stack.enter_context(optimizer.modes.averaged())
            yield

    def take_up_task(self) -> None:
        """Give the Task the weights that train."""
        if self.average is not None:
            self.average.swap_out()
        for optimizer in self.optimizers:
            optimizer.modes.to_training()

    def hand_back_task(self) -> None:
        """Leave the Task with the weights that were scored and saved."""
        if self.average is not None:
            self.average.swap_out()
        for optimizer in self.optimizers:
            optimizer.modes.to_average()

    # The run's folder

    def start_from(self, newest: Manifest | None, best: BestScores) -> None:
        """Take up what the folder's newest checkpoint says of the run's past."""
        self.saved_step = newest.step if newest else None
        self.wandb_id = newest.wandb_id if newest else None
        self.best = best
        self.is_saved = self.saved_step == self.step
        if newest is not None and self.is_saved:
            self.due = Due(evaluation=newest.owes_evaluation and bool(self.job.val_sets))
        self.status, self.stop, self._has_passed_trial = Status.READY, None, False

    def ask_for_save(self) -> None:
        self.due = self.due._replace(save=True)

    def note_saved(self) -> None:
        self.saved_step, self.is_saved = self.step, True

    def note_wandb_id(self, wandb_id: str | None) -> None:
        self.wandb_id = wandb_id

    def stop_for(self, reason: Stop) -> None:
        self.stop = reason
