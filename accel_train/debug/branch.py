"""`branch`: a new run that stands at a step of an old one."""

from __future__ import annotations

import dataclasses
import shutil

from accel_train.checkpoint import format
from accel_train.checkpoint.folder import RunFolder
from accel_train.checkpoint.manifest import Origin
from accel_train.checkpoint.opening import folder_to_read, folder_to_write
from accel_train.checkpoint.pieces import copy_log
from accel_train.checkpoint.store import Retention, RunStore
from accel_train.config.describing import JsonObject, describe
from accel_train.config.files import dump_config
from accel_train.config.settings import TrainConfig
from accel_train.data.clock import Clock
from accel_train.debug.retrace import ROUNDING, Retracer, StoredRun
from accel_train.debug.sandbox import Sandbox
from accel_train.errors import InputError
from accel_train.reporting import history
from accel_train.runtime.files import naming_failure, write_file

_OTHER_RUN = 1e-2  # a relative difference in the first reported loss that rounding does not explain


def branch(sandbox: Sandbox, step: int, config: TrainConfig) -> None:
    """Make `config.run_dir` a run at this step of the sandbox's, to go on with `config`. All processes call this."""
    stored, distributed = StoredRun(sandbox), sandbox.distributed
    old, new = stored.folder, folder_to_write(str(config.run_dir))
    staging = RunFolder(new.path.with_name(f".branching-{new.path.name}"))
    saved, store = stored.checkpoint_before(step, at_most=step), RunStore(staging, distributed)
    distributed.on_main(lambda: _check_is_free(new))
    if Clock(config, sandbox.samples, stored.layout).total_steps < step:
        raise InputError(f"the branch would end before step {step}. Its steps count from the start of the old run.")
    try:
        distributed.on_main(lambda: _copy_checkpoints(old, staging, saved))
        is_in_doubt = saved is None and sandbox.config.task is None  # whether the starting weights are the run's
        for leg in stored.legs(saved, step):
            with leg.sandbox.with_config(allow_changes=True).open(saved, leg.stop) as (state, batches):
                retracer = Retracer(state, batches, old, keeps_scores=bool(sandbox.config.best_metric))
                _arrive(retracer, store, saved, min(step, leg.stop))
                is_in_doubt &= not retracer.comparisons
                if is_in_doubt and step <= leg.stop:
                    _prove_the_start(retracer, leg.stop)
                before = state.stored_config() | {"max_nonfinite_steps": sandbox.config.max_nonfinite_steps}
            if leg.stop < step:
                saved = store.read(staging.checkpoint(leg.stop))
        changes = _changes(leg.sandbox.config, config)
        origin = Origin(str(old), step, sorted(changes.keys() - {"run_dir"}))
        distributed.on_main(lambda: _publish(old, staging, new, before, changes, origin))
    finally:
        if distributed.is_main:
            shutil.rmtree(staging.path, ignore_errors=True)


def _check_is_free(new: RunFolder) -> None:
    existing = folder_to_read(new.location)
    is_empty_folder = existing.location == existing.path and existing.path.is_dir() and not any(existing.path.iterdir())
    if existing.exists() and not is_empty_folder:
        raise InputError(f"{new} exists and is not empty. Choose a new folder for the branch.")


def _copy_checkpoints(old: RunFolder, staging: RunFolder, saved: format.Contents | None) -> None:
    """The one to start from, and the best before it if the old run still has that."""
    shutil.rmtree(staging.path, ignore_errors=True)
    with naming_failure(staging.path):
        staging.checkpoint_dir.mkdir(parents=True)
    if saved is None:
        return
    steps = {saved.manifest.step, *([saved.manifest.best.step] if saved.manifest.best else [])}
    for step, path in old.checkpoints().items():
        if step in steps:
            source = old.fetched(path)
            with naming_failure(staging.checkpoint(step)):
                shutil.copytree(source, staging.checkpoint(step))


def _arrive(retracer: Retracer, store: RunStore, saved: format.Contents | None, step: int) -> None:
    state = retracer.state

    def save() -> None:
        store.save(state.state_dict(), Retention())
        store.wait()

    state.load_scores(saved.manifest if saved else None, store.steps())
    retracer.catch_up()  # with an evaluation that the checkpoint owes
    for _ in retracer.steps_up_to(step):
        _refuse_other_run(retracer)
        if state.best.current and state.best.current.step == state.step < step:
            save()
    retracer.repeat_edits()
    save()
    if retracer.comparisons:
        lead = "warning: " if retracer.comparisons[-1].difference > ROUNDING else ""
        state.engine.distributed.say(f"{lead}{retracer.comparisons[-1]}")


def _prove_the_start(retracer: Retracer, last_step: int) -> None:
    """Go on to the first report."""
    for _ in retracer.steps_up_to(min((step for step in retracer.logged if step <= last_step), default=0)):
        _refuse_other_run(retracer)
    if not retracer.comparisons:
        raise InputError(
            "no report shows whether this Task was built with the old run's starting weights. "
            "Branch from a step that has a checkpoint."
        )


def _refuse_other_run(retracer: Retracer) -> None:
    if retracer.comparisons and retracer.comparisons[0].difference > _OTHER_RUN:
        raise InputError(
            f"these are not the old run's steps: {retracer.comparisons[0]}. Its code, data or settings have "
            "changed, or the Task was built from another seed. Branch from a step that has a checkpoint."
        )


def _changes(old: TrainConfig, config: TrainConfig) -> JsonObject:
    names = [field.name for field in dataclasses.fields(config) if field.name not in ("stop_after", "allow_changes")]
    before, after = ({name: describe(getattr(each, name)) for name in names} for each in (old, config))
    return {name: value for name, value in after.items() if value != before[name]}


def _publish(
    old: RunFolder, staging: RunFolder, new: RunFolder, before: JsonObject, changes: JsonObject, origin: Origin
) -> None:
    """The folder gets its name only when all of it is there."""
    newest = format.read_manifest(staging.checkpoint(origin.step))
    staging.prune(keep=1, spare=[newest.best.step] if newest.best else [])
    staging.finish_deleting()
    for path in staging.checkpoints().values():
        manifest = format.read_manifest(path)
        entries: JsonObject = {"config": before | {"run_dir": str(new)}, "origin": origin, "wandb_id": None}
        format.replace_manifest(path, dataclasses.replace(manifest, **entries))
    if old.metrics_file.exists():
        copy_log(old.metrics_file, staging.metrics_file)
        history.cut_after(staging.metrics_file, origin.step)
    write_file(staging.config_file, dump_config(before | changes | {"run_dir": str(new)}))
    staging.note_saved(origin.step)
    new.adopt(staging.path)
