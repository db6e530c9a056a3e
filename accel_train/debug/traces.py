"""A few steps of a run, with a fingerprint of each batch and of the state after each, for `check` to compare."""

from __future__ import annotations

import statistics
import time
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from accel_train.checkpoint import format
from accel_train.checkpoint.store import Retention, RunStore
from accel_train.config.describing import digest
from accel_train.debug.findings import Finding, Outcome, described
from accel_train.debug.sandbox import Sandbox
from accel_train.errors import InputError, RunError, abridged
from accel_train.reporting.pace import peak_memory_bytes
from accel_train.runtime.names import named_parameters
from accel_train.runtime.nested import leaves
from accel_train.runtime.sharding import unsharded
from accel_train.train.cuda_graph import WARMUP_CALLS, is_captured
from accel_train.train.model_selection import BestScores
from accel_train.train.state import TrainState

SAVED_STEP = 2
STEPS = 4
PLAIN = Tensor | np.ndarray | np.generic | int | float | str | bytes


@dataclass
class Trace:
    """`batches` and `states` go by step. `findings` tells of the save and the evaluation, where they were tried."""

    micro_batch_size: int
    batches: dict[int, list[str]] = field(default_factory=dict)
    states: dict[int, dict[str, str]] = field(default_factory=dict)
    failed_steps: list[int] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    step_s: float = 0.0
    peak_bytes: int = 0
    was_captured: bool = False
    findings: list[Finding] = field(default_factory=list)

    def first_difference(self, other: Trace) -> str | None:
        """Among the steps that the other has taken."""
        for step, theirs in other.states.items():
            ours = self.states[step]
            if names := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
                return f"{abridged(names, 2)} differ at step {step}"
        return None


def trace(sandbox: Sandbox, saved: format.Contents | None = None, store: RunStore | None = None) -> Trace:
    """With a `store`, a save and an evaluation are tried too. Every process must call this, and gets the same trace."""
    distributed = sandbox.distributed
    last_step = STEPS + WARMUP_CALLS * sandbox.config.cuda_graph if saved is None else STEPS
    with sandbox.open(saved, last_step) as (state, batches):
        task, found = state.engine.task, Trace(state.data.plan.micro_batch_size)
        unused = {name: p for name, p in named_parameters(task).items() if p.requires_grad}
        times_s = []
        for batch in batches:
            found.batches[state.step + 1] = distributed.gather(fingerprint([data for data, _ in batch]))
            start = time.perf_counter()
            state.take_step(batch)
            state.metrics.flush()  # which waits for the device
            times_s.append(time.perf_counter() - start)
            found.states[state.step] = _fingerprints(state)
            if any(tally.failures for tally in state.metrics.tallies.values()):
                found.failed_steps.append(state.step)
            now = named_parameters(task)
            unused = {name: now[name] for name in unused if name in now and now[name].grad is None}
            if store is not None and state.step == SAVED_STEP:
                found.findings.append(_try_saving(state, store))
        figures = statistics.median(times_s[1:]), peak_memory_bytes(distributed.device)
        found.step_s, found.peak_bytes = (max(each) for each in zip(*distributed.gather(figures), strict=True))
        found.unused = distributed.on_main(lambda: list(unused))
        found.was_captured = is_captured(state.engine.phases[0].accumulation)
        if store is not None:
            found.findings.append(_try_evaluation(state))
        return found


def fingerprint(value: object) -> str:
    """Of the numbers and text in it. Other objects count only by their type, as their addresses differ."""
    return digest([digest(leaf) if isinstance(leaf, PLAIN) else type(leaf).__name__ for leaf in leaves(value)])


def _fingerprints(state: TrainState) -> dict[str, str]:
    """Of all that a checkpoint would hold, as the main process has it."""
    contents = state.state_dict()
    found = {"the losses": digest([contents.manifest.sums, contents.manifest.phase_sums])}
    for file, tensors in contents.tensors.items():
        lead = "the average of " if file == format.EMA else ""
        found |= {lead + name: digest(unsharded(tensor)) for name, tensor in tensors.items()}
    return state.engine.distributed.on_main(lambda: found)


def _try_saving(state: TrainState, store: RunStore) -> Finding:
    start, distributed = time.perf_counter(), state.engine.distributed
    try:
        store.save(state.state_dict(), Retention())
        store.wait()
        files = distributed.on_main(lambda: format.verify(store.folder.checkpoint(state.step)).manifest.files)
    except (InputError, RunError) as error:
        return Finding("save", Outcome.FAILED, described(error))
    size, seconds = sum(file.bytes for file in files.values()), distributed.on_main(lambda: time.perf_counter() - start)
    return Finding("save", Outcome.OK, f"{size / 2**20:,.1f} MiB, written and verified in {seconds:.2f} s")


def _try_evaluation(state: TrainState) -> Finding:
    if not state.validation.sets:
        return Finding("evaluation", Outcome.NOTE, "there is no val_data")
    try:
        rule = state.validation.best_rule()
        evaluation = state.validation.run_one_batch()
        if evaluation.metrics:  # or else `summarize` has asked for more than one batch, and a warning says so
            BestScores(rule).check_metric(evaluation.metrics)
    except Exception as error:
        if state.engine.distributed.is_sharded:
            raise
        return Finding("evaluation", Outcome.FAILED, described(error))
    found = f"one batch of each set was tried; scores: {len(evaluation.metrics)}, previews: {len(evaluation.previews)}"
    return Finding("evaluation", Outcome.OK if evaluation.metrics else Outcome.NOTE, found)
