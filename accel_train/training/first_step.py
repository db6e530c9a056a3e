"""What is checked after the first step of each start, so that nothing that can be known then is found out later."""

from __future__ import annotations

from accel_train.checkpoint.format import Contents
from accel_train.checkpoint.manifest import SavedOptimizer
from accel_train.errors import abridged
from accel_train.optim.scheduling import ScheduledOptimizer
from accel_train.runtime.attributes import generator_states
from accel_train.runtime.compiling import is_compiled
from accel_train.runtime.nested import tensors
from accel_train.runtime.sharding import is_sharded
from accel_train.training.saving import contents_of
from accel_train.training.state import RunState
from accel_train.training.validation import try_validation


def check_first_step(state: RunState, generators_before: dict[str, object], try_evaluation: bool) -> Contents:
    """Returns what a checkpoint would hold. Every process must call this.

    `generators_before` is the Task's `generator_states` from before the step.
    """
    with state.in_trained_form():
        contents = contents_of(state)  # which refuses wrong counts, and state that cannot be saved
    for optimizer in state.optimizers if state.distributed.is_sharded else ():
        _warn_of_unshardable_state(state, optimizer, contents.manifest.every_optimizer[optimizer.settings.name])
    _warn_of_unread_schedules(state)
    _warn_of_own_generators(state, generators_before)
    if try_evaluation and state.job.val_sets:
        try_validation(state)
    return contents


def _warn_of_unshardable_state(state: RunState, optimizer: ScheduledOptimizer, saved: SavedOptimizer) -> None:
    """A checkpoint holds full tensors, and only one of its parameter's shape can be sharded again."""
    has_other_shapes = any(
        is_sharded(tensor) and tensor.shape != parameter.shape
        for parameter in optimizer.parameters
        for tensor in tensors(optimizer.inner.state.get(parameter))
    )
    if has_other_shapes or saved.other_entries or saved.other_state:
        state.distributed.warn(
            f"{saved.kind} keeps state that is not laid out like the parameters, which may not resume under FSDP. "
            "Try a resume now."
        )


def _warn_of_own_generators(state: RunState, before: dict[str, object]) -> None:
    if used := [name for name, now in generator_states(state.task).items() if now != before.get(name)]:
        state.distributed.warn(
            f"the Task draws from its own generator {abridged(used)}, which no checkpoint holds. Unless it is seeded "
            "afresh for each batch, a resumed run will differ: draw from the global generators instead."
        )


def _warn_of_unread_schedules(state: RunState) -> None:
    if is_compiled(state.config.compile, state.distributed):  # compiled reads leave no trace
        return
    used = state.task.scheduled.read.union(*(optimizer.fields for optimizer in state.optimizers))
    for name in sorted(state.config.schedules.keys() - used):
        state.distributed.warn(
            f"schedules.{name} is no field of the optimizer, and the Task's first step did not read it"
        )
