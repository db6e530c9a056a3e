"""Where a run goes on from, and what can be saved when it fails."""

from __future__ import annotations

from accel_train.checkpoint import format
from accel_train.checkpoint.manifest import Manifest
from accel_train.errors import InputError
from accel_train.reporting import history
from accel_train.runtime.console import warn
from accel_train.training.building import build_state
from accel_train.training.job import Job
from accel_train.training.ledger import TooManyFailures
from accel_train.training.saving import Saver
from accel_train.training.splitting import headline
from accel_train.training.state import RunState, Status

_USABLE = (Status.READY, Status.EVALUATING)


def restore_or_start(job: Job, earlier: RunState | None) -> RunState:
    """Go on from memory if that is at least as far as the folder, and from the newest checkpoint if not.

    `earlier` is what the Trainer's previous `fit()` left. Every process must call this.
    """
    path = job.processes.on_main(job.folder.newest_whole)
    saved = format.read(path) if path else None
    newest = saved.manifest if saved else None
    if earlier is not None and _can_go_on(earlier, job, newest):
        state = earlier
        job.processes.say(headline(job, state.setup))
    else:
        if earlier is not None and (earlier.step > 0 or earlier.status not in _USABLE):
            if saved is None:
                raise InputError("this Task was left half trained before any checkpoint. Build a new Task and Trainer.")
            earlier.spoil()
        state = build_state(job, saved)
    owes_evaluation = bool(job.val_sets and newest and newest.owes_evaluation)
    if owes_evaluation:
        owes_evaluation = job.processes.on_main(lambda: not _has_scores(job, state.step))
    state.start_from(newest, job.folder.checkpoints(), owes_evaluation)
    return state


def _can_go_on(earlier: RunState, job: Job, newest: Manifest | None) -> bool:
    is_far_enough = earlier.step >= max(1, newest.step if newest else 0)
    return earlier.status in _USABLE and earlier.job.config == job.config and is_far_enough


def _has_scores(job: Job, step: int) -> bool:
    rows = (row for row in history.read(job.folder.metrics_file) if row["step"] == step)
    return any(key.startswith("val/") for row in rows for key in row)


def rescue(state: RunState, saver: Saver, error: Exception) -> None:
    """Save the last finished step, if the failure has left it in memory and all processes are here to help."""
    processes = state.processes
    if isinstance(error, TooManyFailures):  # every process has read the same verdicts
        state.rewind(error.good_step)
        _save(state, saver, error)
        state.spoil()  # the device still skips every update
        return
    if processes.count == 1:
        state.undo_step()
        can_save = state.status in _USABLE
    else:
        can_save = state.status is Status.EVALUATING and not processes.is_sharded
    if can_save:
        _save(state, saver, error)
    else:
        state.spoil()


def _save(state: RunState, saver: Saver, first_error: Exception) -> None:
    state.mark(Status.ON_TRIAL)
    try:
        state.ledger.settle()
        state.mark(Status.READY)
        if state.step > (state.saved_step or 0):
            saver.save_now(prune=False)  # these may not be weights to go on from, so older ones stay
            state.processes.say(f"saved step {state.step} in {state.job.folder.path} before stopping")
    except Exception as error:
        if str(error) != str(first_error):
            warn(f"step {state.step} could not be saved: {error}")
