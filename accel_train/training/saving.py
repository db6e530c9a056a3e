"""Writing a run's state to its folder."""

from __future__ import annotations

import dataclasses
import time

from accel_train.checkpoint import format
from accel_train.checkpoint.format import Contents
from accel_train.checkpoint.state import collect
from accel_train.checkpoint.writer import Writer
from accel_train.training.state import RunState


def contents_of(state: RunState) -> Contents:
    """All that a checkpoint holds. Its tensors are the live ones. Every process must call this."""
    phase, scaler = state.main_phase, state.processes.accelerator.scaler
    state.ledger.settle()
    phase.model.reshard()
    contents = collect(state.task, phase.optimizer.inner, state.step)
    manifest = dataclasses.replace(
        contents.manifest,
        config=state.setup.stored_config(),
        settings=state.setup.settings,
        frozen_by_load=state.setup.frozen_by_load,
        scheduled={name: phase.optimizer.values[name] for name in state.config.schedules},
        sums=state.ledger.tally(),
        scaler=None if scaler is None else scaler.state_dict(),
        best=state.best,
        wandb_id=state.wandb_id,
        owes_evaluation=state.owes_evaluation,
    )
    return dataclasses.replace(contents, manifest=manifest)


class Saver:
    """Saves each step at most once. Every process must call its methods, and the main one writes."""

    def __init__(self, state: RunState) -> None:
        self.state, self.folder, self.processes = state, state.job.folder, state.processes
        self.writer = Writer(self.folder, self.processes.is_main)
        self._saved_time = time.monotonic()

    @property
    def is_overdue(self) -> bool:
        """Whether `save_every_minutes` have passed, by this process's clock."""
        minutes = self.state.config.save_every_minutes
        return minutes is not None and time.monotonic() - self._saved_time >= 60 * minutes

    def save_in_background(self) -> None:
        self._start(self.state.config.keep, in_background=True)

    def save_now(self, *, prune: bool = True) -> None:
        """Return once the checkpoint is on the disk. All wait, as a launcher kills the rest once one has exited."""
        self._start(self.state.config.keep if prune else None, in_background=False)
        self.processes.on_main(self.writer.wait)

    def note_best(self) -> None:
        """Record in the newest checkpoint that its weights have since proved the best."""
        checkpoint = self.folder.checkpoint(self.state.step)

        def amend() -> None:
            manifest = dataclasses.replace(format.read_manifest(checkpoint), best=self.state.best)
            format.replace_manifest(checkpoint, manifest)

        self.processes.on_main(amend)

    def _start(self, keep: int | None, in_background: bool) -> None:
        state = self.state
        if state.step == state.saved_step:
            return
        snapshot = self.writer.snapshot(contents_of(state))
        spare = [state.best.step] if state.best else []
        state.note_saved()
        self._saved_time = time.monotonic()
        if self.processes.is_main:
            self.writer.start(snapshot, lambda: self.folder.prune(keep, state.config.keep_every, spare), in_background)
