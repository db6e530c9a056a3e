"""What is checked after the first step of each start, so that nothing that can be known then is found out later."""

from __future__ import annotations

from accel_train.checkpoint.manifest import Manifest
from accel_train.errors import InputError
from accel_train.runtime.nested import tensors
from accel_train.runtime.sharding import is_sharded
from accel_train.train.compiling import is_compiled
from accel_train.train.engine import Engine


def first_step_warnings(engine: Engine, saved: Manifest) -> list[str]:
    """`saved` is what a checkpoint would say now."""
    warnings = []
    for optimizer in engine.optimizers if engine.distributed.is_sharded else ():
        # A checkpoint holds full tensors, and only one of its parameter's shape can be sharded again.
        state = saved.every_optimizer[optimizer.settings.name]
        has_other_shapes = any(
            tensor.numel() > 1 and (tensor.shape != parameter.shape or not is_sharded(tensor))
            for parameter in optimizer.parameters
            for tensor in tensors(optimizer.inner.state.get(parameter))
        )
        if has_other_shapes or state.other_entries or state.other_state:
            raise InputError(
                f"{state.kind} keeps state that is not laid out like the parameters, which cannot be restored under "
                "FSDP. Choose another optimizer, or launch with DDP."
            )
    if not is_compiled(engine.config.compile, engine.distributed):  # compiled reads leave no trace
        used = engine.task.scheduled.read.union(*(optimizer.fields for optimizer in engine.optimizers))
        warnings += [
            f"schedules.{name} is no field of the optimizer, and the Task's first step did not read it"
            for name in sorted(engine.config.schedules.keys() - used)
        ]
    return warnings
