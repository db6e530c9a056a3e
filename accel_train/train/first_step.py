"""What is checked after the first step of each start, so that nothing that can be known then is found out later."""

from __future__ import annotations

from accel_train.checkpoint.manifest import Manifest
from accel_train.errors import abridged
from accel_train.runtime.nested import tensors
from accel_train.runtime.sharding import is_sharded
from accel_train.train.compiling import is_compiled
from accel_train.train.engine import Engine


def first_step_warnings(engine: Engine, saved: Manifest, used_generators: list[str] | None = None) -> list[str]:
    """`saved` is what a checkpoint would say now, and `used_generators` names the Task's own that the step moved."""
    warnings = []
    for optimizer in engine.optimizers if engine.distributed.is_sharded else ():
        # A checkpoint holds full tensors, and only one of its parameter's shape can be sharded again.
        state = saved.every_optimizer[optimizer.settings.name]
        has_other_shapes = any(
            is_sharded(tensor) and tensor.shape != parameter.shape
            for parameter in optimizer.parameters
            for tensor in tensors(optimizer.inner.state.get(parameter))
        )
        if has_other_shapes or state.other_entries or state.other_state:
            warnings.append(
                f"{state.kind} keeps state that is not laid out like the parameters, which may not resume under FSDP. "
                "Try a resume now."
            )
    if not is_compiled(engine.config.compile, engine.distributed):  # compiled reads leave no trace
        used = engine.task.scheduled.read.union(*(optimizer.fields for optimizer in engine.optimizers))
        warnings += [
            f"schedules.{name} is no field of the optimizer, and the Task's first step did not read it"
            for name in sorted(engine.config.schedules.keys() - used)
        ]
    if used_generators:
        warnings.append(
            f"the Task draws from its own generator {abridged(used_generators)}, which no checkpoint holds. Unless it "
            "is seeded afresh for each batch, a resumed run will differ: draw from the global generators instead."
        )
    return warnings
