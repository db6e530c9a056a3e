"""Writing a run's state to its folder."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator

from accel_train.checkpoint.encoding import encode
from accel_train.checkpoint.format import EMA, EXTRA, Contents
from accel_train.checkpoint.manifest import SavedAverage, Tally
from accel_train.checkpoint.state import collect
from accel_train.checkpoint.writer import Writer
from accel_train.config.optimizers import MAIN
from accel_train.training.state import RunState, Status

_POLL_EVERY_S = 0.05


def contents_of(state: RunState) -> Contents:
    """All that a checkpoint holds. Its tensors are the live ones. Every process must call this."""
    setup, average, scaler = state.setup, state.average, state.distributed.accelerator.scaler
    state.settle()
    state.model.reshard()
    status = state.status
    if any(optimizer.modes for optimizer in state.optimizers):  # whose average is swapped in for a moment
        state.mark(Status.UPDATING)
    contents = collect(state.task, {each.settings.name: each.inner for each in state.optimizers}, state.step)
    state.mark(status)
    contents.tensors[EMA] = average.tensors if average else {}
    tallies = state.ledger.tallies()
    manifest = dataclasses.replace(
        contents.manifest,
        config=setup.stored_config(),
        settings=setup.settings,
        frozen_by_load=setup.frozen_by_load,
        held_norms=setup.held_norms,
        data_state=encode(setup.source.state_dict(state.step), "$data", contents.tensors[EXTRA]),
        scheduled=dict(state.scheduled),
        phases=[] if list(tallies) == [MAIN] else list(tallies),
        sums=tallies.get(MAIN, Tally()),
        phase_sums={phase: tally for phase, tally in tallies.items() if phase != MAIN},
        ema=SavedAverage(average.updates, average.aliases) if average else None,
        progress=state.patience.saved,
        left_out=setup.left_out,
        origin=setup.origin,
        scaler=None if scaler is None else scaler.state_dict(),
        best=state.best.current,
        former_best=state.best.former,
        wandb_id=state.wandb_id,
        owes_evaluation=state.due.evaluation,
    )
    return dataclasses.replace(contents, manifest=manifest)


class Saver:
    """Every process must call its methods, and the main one writes."""

    def __init__(self, state: RunState) -> None:
        self.state, self.folder, self.distributed = state, state.job.folder, state.distributed
        self.writer = Writer(self.folder, self.distributed.is_main)
        self._held: Contents | None = None  # a copy from before an evaluation, not yet written
        self._saved_time = time.monotonic()

    @property
    def is_overdue(self) -> bool:
        """Whether `save_every_minutes` have passed, by this process's clock."""
        minutes = self.state.config.save_every_minutes
        return minutes is not None and time.monotonic() - self._saved_time >= 60 * minutes

    def save_in_background(self) -> None:
        self._save(prune=True, in_background=True)

    def save_now(self, *, prune: bool = True) -> None:
        """Return once the checkpoint is on the disk, and in the store if the run has one."""
        self._save(prune, in_background=False)
        self._wait_together()
        self.flush()

    def flush(self) -> None:
        with self.distributed.watchdog.patient():
            self.distributed.on_main(self.folder.flush)

    def hold(self) -> None:
        """Before an evaluation: take a copy, which can be written whatever then becomes of the Task."""
        self._held = None if self.state.is_saved else self._snapshot()

    def write_held(self, together: bool = True) -> None:
        """Write that copy, and wait for it. Older checkpoints stay until the one with the scores replaces it."""
        self._start_held()
        if together:
            self._wait_together()
        else:
            self.writer.wait()
        self._note_saved()

    @contextlib.contextmanager
    def writing_held_on(self, poll: Callable[[], int]) -> Iterator[None]:
        """Write that copy as soon as a signal arrives, without waiting for the evaluation to notice."""
        has_ended = threading.Event()

        def watch() -> None:
            while not has_ended.wait(_POLL_EVERY_S):
                if poll():
                    self._start_held()
                    return

        watcher = threading.Thread(target=watch, name="signal watcher", daemon=True)
        watcher.start()
        try:
            yield
        finally:
            has_ended.set()
            watcher.join()

    def _start_held(self) -> None:
        held, self._held = self._held, None
        if held is not None and self.distributed.is_main:
            self.writer.start(held, lambda: None, in_background=True)

    def _snapshot(self) -> Contents:
        with self.state.in_trained_form():
            return self.writer.snapshot(contents_of(self.state))

    def _save(self, prune: bool, in_background: bool) -> None:
        state = self.state
        if state.is_saved:
            return
        snapshot = self._snapshot()
        keep, spare = state.config.keep if prune else None, state.best.steps
        if self.distributed.is_main:
            self.writer.start(snapshot, lambda: self.folder.prune(keep, state.config.keep_every, spare), in_background)
        self._note_saved()

    def _note_saved(self) -> None:
        self.state.note_saved()
        self._saved_time = time.monotonic()

    def _wait_together(self) -> None:
        """All wait, as a launcher kills the rest once one process has exited."""
        with self.distributed.watchdog.patient():
            self.distributed.on_main(self.writer.wait)
