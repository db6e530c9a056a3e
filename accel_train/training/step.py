"""One step. This is its only definition: CUDA graph capture wraps the pieces that it calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from accel_train.data.collating import MicroBatch
from accel_train.training.phase import Phase
from accel_train.training.readings import PhaseReading
from accel_train.training.state import RunState


def take_step(
    state: RunState, batch: Iterable[MicroBatch], look: Callable[[Phase], None] | None = None
) -> list[PhaseReading]:
    """Turn this process's micro-batches into new weights. `look` sees the gradients. Every process must call this."""
    phases = state.due_phases()
    if len(phases) != 1 or phases[0].has_counts:  # or else each is loaded only when its turn comes
        batch = list(batch)
    state.begin_step()
    readings = []
    for phase in phases:
        with phase.running(state.step):
            phase.zero_grad()
            state.begin_passes()
            losses = phase.backward(batch if phase is phases[-1] else map(MicroBatch.copy, batch))
        if look is not None:
            look(phase)
        grad_norm = phase.clip()
        state.begin_update()
        verdict = phase.judge(grad_norm)
        phase.update_unless(verdict.skip)
        readings.append(PhaseReading(phase.name, losses, verdict))
    state.follow_updates(readings)
    state.end_step(readings)
    return readings
