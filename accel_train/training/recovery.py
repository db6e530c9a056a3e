"""Where a run goes on from, and what can be saved when it fails."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path

from accel_train.checkpoint.folder import RunFolder
from accel_train.checkpoint.manifest import Manifest
from accel_train.checkpoint.sharing import read_everywhere
from accel_train.config.describing import describe
from accel_train.config.files import read_config
from accel_train.config.settings import TrainConfig
from accel_train.errors import InputError
from accel_train.reporting import history
from accel_train.runtime.console import warn
from accel_train.training.best import BestScores
from accel_train.training.building import build_state
from accel_train.training.job import Job
from accel_train.training.ledger import TooManyFailures
from accel_train.training.saving import Saver
from accel_train.training.splitting import headline
from accel_train.training.state import USABLE, RunState, Status
from accel_train.training.validation import best_rule


def restore_or_start(job: Job, earlier: RunState | None) -> RunState:
    """Go on from memory if that is at least as far as the folder, and from the newest checkpoint if not.

    `earlier` is what the Trainer's previous `fit()` left. Every process must call this.
    """
    path = job.distributed.on_main(lambda: _newest_checkpoint(job))
    saved = read_everywhere(path, job.distributed) if path else None
    newest = saved.manifest if saved else None
    if earlier is not None and _can_go_on(earlier, job, newest):
        state = earlier
        job.distributed.say(headline(job, state.setup))
    else:
        if earlier is not None and (earlier.step > 0 or earlier.status not in USABLE):
            if saved is None:
                raise InputError("this Task was left half trained before any checkpoint. Build a new Task and Trainer.")
            earlier.spoil()
        state = build_state(job, saved)
    state.start_from(newest, _best_scores(state, newest))
    return state


def _newest_checkpoint(job: Job) -> Path | None:
    folder = job.folder
    if newest := folder.newest_whole():
        return newest.path
    logged = history.last_step(folder.metrics_file)
    if logged is not None and _has_saved_before(folder, logged):
        raise InputError(
            f"{folder.metrics_file} goes up to step {logged}, but the run's checkpoints are missing from "
            f"{folder.checkpoint_dir}. Mount or restore them. To start again, delete the run or choose another run_dir."
        )
    return None


def _has_saved_before(folder: RunFolder, logged_step: int) -> bool:
    """As against a run that was killed before its first checkpoint. Release 0.1 left no marker, but its log tells."""
    if folder.saved_marker.exists() or (folder.checkpoint_dir.is_symlink() and not folder.checkpoint_dir.exists()):
        return True
    save_every = read_config(str(folder.config_file)).get("save_every") if folder.config_file.exists() else None
    return isinstance(save_every, int) and logged_step > 2 * save_every  # the second save waits for the first


def _best_scores(state: RunState, newest: Manifest | None) -> BestScores:
    rule, earlier = best_rule(state), newest.best if newest else None
    if newest and earlier and earlier.data is None and _names_other_val_data(state.config, newest):
        newest = dataclasses.replace(newest, best=dataclasses.replace(earlier, data="unknown"))
    scores = BestScores(rule, newest, state.distributed.on_main(lambda: list(state.job.folder.checkpoints())))
    if newest and newest.best in scores.former and earlier:
        state.distributed.warn(
            f"best_metric, best_mode or val_data has changed, so {earlier.metric} {earlier.value:.4g} of step "
            f"{earlier.step} no longer counts as the best. Its checkpoint is kept."
        )
    return scores


def _names_other_val_data(config: TrainConfig, manifest: Manifest) -> bool:
    """For a best score that was stored with no fingerprint of its data."""
    stored, given = manifest.config.get("val_data"), describe(config.val_data)
    return bool(stored and given) and stored != given


def _can_go_on(earlier: RunState, job: Job, newest: Manifest | None) -> bool:
    is_far_enough = earlier.step >= max(1, newest.step if newest else 0)
    return earlier.status in USABLE and earlier.job.config == job.config and is_far_enough


def rescue(state: RunState, saver: Saver, error: Exception, log: Callable[[], None]) -> None:
    """Save the last finished step, if the failure has left it in memory and all processes are here to help.

    `log` makes up for a report that the failure came just before.
    """
    distributed = state.distributed
    try:
        if isinstance(error, TooManyFailures):  # every process has read the same verdicts
            state.rewind(error.good_step)
            _save(state, saver, log)
            state.spoil()  # the device still skips every update
        elif state.status is Status.EVALUATING:  # a failure of which all processes share, unless they shard
            saver.write_held(together=not distributed.is_sharded)
            if not distributed.is_sharded:
                saver.flush()
            _say_saved(state)
        elif distributed.world_size == 1 and state.undo_step():
            _save(state, saver, log)
        else:
            state.spoil()
    except Exception as second_error:
        if str(second_error) != str(error):
            warn(f"step {state.step} could not be saved: {second_error}")
        if isinstance(error, TooManyFailures):
            state.spoil()


def _save(state: RunState, saver: Saver, log: Callable[[], None]) -> None:
    state.mark(Status.ON_TRIAL)  # until the ledger has found nothing wrong
    state.settle()
    state.mark(Status.READY)
    if state.due.log:
        log()
    if state.step > (state.saved_step or 0) or (state.step == state.saved_step and not state.is_saved):
        saver.save_now(prune=False)  # these may not be weights to go on from, so older ones stay
        _say_saved(state)


def _say_saved(state: RunState) -> None:
    state.distributed.say(f"saved step {state.step} in {state.job.folder} before stopping")
