"""What is checked after the first step of each start, so that nothing that can be known then is found out later."""

from __future__ import annotations

from accel_train.checkpoint.manifest import SavedOptimizer
from accel_train.runtime.compiling import is_compiled
from accel_train.runtime.nested import tensors
from accel_train.runtime.sharding import is_sharded
from accel_train.training.saving import contents_of
from accel_train.training.state import RunState
from accel_train.training.validation import try_validation


def check_first_step(state: RunState, try_evaluation: bool) -> None:
    """Every process must call this."""
    with state.in_trained_form():
        contents = contents_of(state)  # which refuses wrong counts, and state that cannot be saved
    if state.processes.is_sharded and contents.manifest.optimizer is not None:
        _warn_of_unshardable_state(state, contents.manifest.optimizer)
    _warn_of_unread_schedules(state)
    if try_evaluation and state.job.val_sets:
        try_validation(state)


def _warn_of_unshardable_state(state: RunState, saved: SavedOptimizer) -> None:
    """A checkpoint holds full tensors, and only one of its parameter's shape can be sharded again."""
    optimizer = state.main_phase.optimizer
    has_other_shapes = any(
        is_sharded(tensor) and tensor.shape != parameter.shape
        for parameter in optimizer.parameters
        for tensor in tensors(optimizer.inner.state.get(parameter))
    )
    if has_other_shapes or saved.other_entries or saved.other_state:
        state.processes.warn(
            f"{saved.kind} keeps state that is not laid out like the parameters, which may not resume under FSDP. "
            "Try a resume now."
        )


def _warn_of_unread_schedules(state: RunState) -> None:
    if is_compiled(state.config.compile, state.processes):  # compiled reads leave no trace
        return
    used = {*state.main_phase.optimizer.fields, *state.task.scheduled.read}
    for name in sorted(state.config.schedules.keys() - used):
        state.processes.warn(
            f"schedules.{name} is no field of the optimizer, and the Task's first step did not read it"
        )
