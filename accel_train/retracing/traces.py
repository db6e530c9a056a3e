"""A few steps of a run, with a fingerprint of each batch and of the state after each, for `check` to compare."""

from __future__ import annotations

import statistics
import time
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from accel_train.checkpoint import format
from accel_train.checkpoint.helpers import find_helpers
from accel_train.config.describing import digest
from accel_train.errors import InputError, RunError, abridged
from accel_train.reporting.pace import peak_memory_bytes
from accel_train.retracing.findings import Finding, Outcome, described
from accel_train.retracing.stepping import stepping
from accel_train.runtime.attributes import generator_states, host_state
from accel_train.runtime.compat import BUFFER_TABLE, EXTRA_STATE
from accel_train.runtime.graphs import WARMUP_CALLS
from accel_train.runtime.names import named_parameters
from accel_train.runtime.nested import leaves
from accel_train.runtime.sharding import unsharded
from accel_train.task import Task
from accel_train.training.best import BestScores
from accel_train.training.capture import CapturedPhase
from accel_train.training.job import Job
from accel_train.training.saving import Saver, contents_of
from accel_train.training.state import RunState
from accel_train.training.step import take_step
from accel_train.training.validation import best_rule, validate_one_batch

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
    changed_attributes: list[str] = field(default_factory=list)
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


def trace(job: Job, saved: format.Contents | None = None, tries_the_rest: bool = False) -> Trace:
    """Every process must call this, and gets the same trace."""
    last_step = STEPS + WARMUP_CALLS * job.config.cuda_graph if saved is None else STEPS
    with stepping(job, saved, last_step) as (state, batches):
        found = Trace(state.setup.plan.micro_batch_size)
        unused = {name: p for name, p in named_parameters(job.task).items() if p.requires_grad}
        attributes: dict[str, object] = {}
        times_s = []
        for batch in batches:
            found.batches[state.step + 1] = job.distributed.gather(fingerprint([data for data, _ in batch]))
            start = time.perf_counter()
            take_step(state, batch)
            state.settle()  # which waits for the device
            times_s.append(time.perf_counter() - start)
            found.states[state.step] = _fingerprints(state)
            if any(tally.failures for tally in state.ledger.tallies().values()):
                found.failed_steps.append(state.step)
            unused = {name: parameter for name, parameter in unused.items() if parameter.grad is None}
            attributes = attributes or _unsaved_state(job.task)  # after a step, so that a cache has been filled
            if tries_the_rest and state.step == SAVED_STEP:
                found.findings.append(_try_saving(state))
        changed = [name for name, now in _unsaved_state(job.task).items() if now != attributes.get(name)]
        figures = statistics.median(times_s[1:]), peak_memory_bytes(job.distributed.device)
        found.step_s, found.peak_bytes = (max(each) for each in zip(*job.distributed.gather(figures), strict=True))
        found.unused, found.changed_attributes = job.distributed.on_main(lambda: (list(unused), changed))
        found.was_captured = any(isinstance(phase, CapturedPhase) and phase.graphs.is_on for phase in state.phases)
        if tries_the_rest:
            found.findings.append(_try_evaluation(state))
        return found


def fingerprint(value: object) -> str:
    """Of the numbers and text in it. Other objects count only by their type, as their addresses differ."""
    return digest([digest(leaf) if isinstance(leaf, PLAIN) else type(leaf).__name__ for leaf in leaves(value)])


def _fingerprints(state: RunState) -> dict[str, str]:
    """Of all that a checkpoint would hold, as the main process has it."""
    contents = contents_of(state)
    found = {"the losses": digest([contents.manifest.sums, contents.manifest.phase_sums])}
    for file, tensors in contents.tensors.items():
        lead = "the average of " if file == format.EMA else ""
        found |= {lead + name: digest(unsharded(tensor)) for name, tensor in tensors.items()}
    return state.distributed.on_main(lambda: found)


def _unsaved_state(task: Task) -> dict[str, object]:
    """The modules' plain attributes, and their buffers outside the state dict."""
    paths, modules = zip(*task.named_modules(), strict=True)
    saved = {*task.state_dict(), *find_helpers(task)}
    state = {name: digest(buffer) for name, buffer in task.named_buffers()} | generator_states(task)
    for attribute, value in host_state(list(modules)).items():
        lead = f"{paths[attribute.module]}.".lstrip(".")
        if attribute.name != BUFFER_TABLE and lead + EXTRA_STATE not in saved:
            state.setdefault(lead + attribute.name, value)
    return {name: value for name, value in state.items() if name not in saved}


def _try_saving(state: RunState) -> Finding:
    start, folder = time.perf_counter(), state.job.folder
    try:
        Saver(state).save_now()
        files = state.distributed.on_main(lambda: format.verify(folder.checkpoint(state.step)).manifest.files)
    except (InputError, RunError) as error:
        return Finding("save", Outcome.FAILED, described(error))
    size, seconds = (
        sum(file.bytes for file in files.values()),
        state.distributed.on_main(lambda: time.perf_counter() - start),
    )
    return Finding("save", Outcome.OK, f"{size / 2**20:,.1f} MiB, written and verified in {seconds:.2f} s")


def _try_evaluation(state: RunState) -> Finding:
    if not state.job.val_sets:
        return Finding("evaluation", Outcome.NOTE, "there is no val_data")
    try:
        rule = best_rule(state)
        evaluation = validate_one_batch(state)
        if evaluation.metrics:  # or else `summarize` has asked for more than one batch, and a warning says so
            BestScores(rule).check_metric(evaluation.metrics)
    except Exception as error:
        if state.distributed.is_sharded:
            raise
        return Finding("evaluation", Outcome.FAILED, described(error))
    found = f"one batch of each set was tried; scores: {len(evaluation.metrics)}, previews: {len(evaluation.previews)}"
    return Finding("evaluation", Outcome.OK if evaluation.metrics else Outcome.NOTE, found)
