"""One step. This is its only definition: CUDA graph capture wraps the pieces that it calls."""

from __future__ import annotations

from collections.abc import Iterable

from accel_train.data.collating import MicroBatch
from accel_train.training.readings import PhaseReading
from accel_train.training.state import RunState
from accel_train.training.weighting import CountedMicroBatch, declares_counts, with_counts


def take_step(state: RunState, batch: Iterable[MicroBatch]) -> None:
    """Turn this process's micro-batches into new weights. Every process must call this."""
    micro_batches = _counted(state, batch)
    state.begin_step()
    readings = []
    for phase in state.phases:
        phase.zero_grad()
        state.begin_passes()
        losses = [phase.backward(micro_batch) for micro_batch in micro_batches]
        grad_norm = phase.clip()
        state.begin_update()
        verdict = phase.judge(grad_norm)
        phase.update_unless(verdict.skip)
        readings.append(PhaseReading(losses, verdict))
    state.after_update.run_unless(verdict.skip)
    state.end_step(readings)


def _counted(state: RunState, batch: Iterable[MicroBatch]) -> Iterable[CountedMicroBatch]:
    """The micro-batches, each loaded only when its turn comes, unless they are needed more than once."""
    if declares_counts(state.task):
        return with_counts(state.task, batch, state.processes)
    micro_batches = (CountedMicroBatch(data, draw, None) for data, draw in batch)
    return micro_batches if len(state.phases) == 1 else list(micro_batches)
