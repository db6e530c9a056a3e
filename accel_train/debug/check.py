"""`check`: trying the promises on the user's own Task, data and machine, in a few steps."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from accel_train.checkpoint.store import RunStore
from accel_train.debug.findings import Finding, Findings, Outcome, described
from accel_train.debug.gradients import check_compiled, check_split
from accel_train.debug.overlap import check_overlap
from accel_train.debug.sandbox import Sandbox
from accel_train.debug.traces import SAVED_STEP, Trace, trace
from accel_train.errors import InputError, abridged
from accel_train.runtime.console import without_repeats
from accel_train.train.compiling import is_compiled

OK, NOTE, FAILED = Outcome


def check(sandbox: Sandbox) -> Findings:
    """Every process must call this, and gets the same findings."""
    # So that the first few steps show all that a later one would.
    optimizers = {name: entry | {"every": 1, "start_step": 0} for name, entry in sandbox.config.optimizers.items()}
    settings: dict[str, Any] = {"skip_steps": [], "unfreeze": dict.fromkeys(sandbox.config.unfreeze, 0)}
    with sandbox.scratch_store() as store, without_repeats():
        return Findings(list(_findings(sandbox.with_config(optimizers=optimizers, **settings), store)))


def _findings(sandbox: Sandbox, store: RunStore) -> Iterator[Finding]:
    try:
        first = trace(sandbox, store=store)
    except Exception as error:
        if sandbox.distributed.world_size > 1:  # the others may be waiting for this one
            raise
        yield Finding("training", FAILED, described(error))
        return
    yield _training(first)
    yield from first.findings
    second = trace(sandbox)
    yield _same_data(sandbox, first, second)
    if first.batches == second.batches:
        yield _same_bits(sandbox, first, second)
        yield _other_workers(sandbox, first)
    if first.states == second.states:
        yield _resume(sandbox, store, first)
        yield check_split(sandbox, first.micro_batch_size)
        if is_compiled(sandbox.config.compile, sandbox.distributed):
            yield check_compiled(sandbox)
        if sandbox.config.cuda_graph:
            yield _captured(sandbox, first)
    else:
        yield Finding("resume and gradient", NOTE, "not tried, as they need steps that repeat")
    yield _unused(first)
    if sandbox.val_sets:
        yield sandbox.distributed.on_main(lambda: check_overlap(sandbox))


def _training(first: Trace) -> Finding:
    if first.failed_steps:
        steps = abridged(first.failed_steps)
        return Finding("training", FAILED, f"steps {steps} were non-finite. The warnings above name their samples.")
    figures = f"{first.step_s * 1000:,.1f} ms a step, and {first.peak_bytes / 2**20:,.0f} MiB at the peak"
    return Finding("training", OK, figures)


def _same_data(sandbox: Sandbox, first: Trace, second: Trace) -> Finding:
    if first.batches == second.batches:
        return Finding("same batches", OK, "reading them twice gives the same bits")
    cause = "The dataset reads the clock, keeps a counter or a cache, or makes a generator with no seed"
    remedy = "Draw from the global generators, which are seeded for each sample, and use set_step for a curriculum."
    if sandbox.samples is None:
        cause, remedy = "The stream does not start over, or shuffles with no seed", "Give an iterable that repeats."
    return Finding("same batches", FAILED, f"a second reading differs. {cause}. {remedy}")


def _same_bits(sandbox: Sandbox, first: Trace, second: Trace) -> Finding:
    if (difference := first.first_difference(second)) is None:
        return Finding("same bits", OK, f"{len(first.states)} steps, taken twice")
    causes = "a generator with no seed, the clock, or a counter outside the Task. Draw from the global generators."
    if not sandbox.config.deterministic:
        causes = f"a non-deterministic kernel: set deterministic: true. Or else {causes}"
    return Finding("same bits", FAILED, f"{difference} between two equal runs. The likely cause is {causes}")


def _other_workers(sandbox: Sandbox, first: Trace) -> Finding:
    if sandbox.samples is None:
        return Finding("workers", NOTE, "not tried, as a stream's order depends on their number")
    workers = 0 if sandbox.config.workers else 2
    try:
        other = trace(sandbox.with_config(workers=workers))
    except Exception as error:
        if sandbox.distributed.world_size > 1:
            raise
        return Finding("workers", FAILED, f"with {workers} workers: {described(error)}")
    if other.batches == first.batches:
        return Finding("workers", OK, f"{sandbox.config.workers} and {workers} give the same batches")
    return Finding(
        "workers",
        FAILED,
        f"{sandbox.config.workers} and {workers} give different batches. The dataset keeps state, "
        "shares an open file, or reads get_worker_info(). Make each sample a function of its index and the global "
        "generators.",
    )


def _resume(sandbox: Sandbox, store: RunStore, first: Trace) -> Finding:
    path = sandbox.distributed.on_main(lambda: store.folder.checkpoints().get(SAVED_STEP))
    if path is None:
        return Finding("resume", NOTE, "not tried, as the save failed")
    try:
        resumed = trace(sandbox, store.read(path))
    except InputError as error:
        return Finding("resume", FAILED, described(error))
    if (difference := first.first_difference(resumed)) is not None:
        cause, remedy = "state outside the Task, as in a global or a closure", "Make it an attribute of the Task."
        if any(first.batches[step] != batch for step, batch in resumed.batches.items()):
            cause, remedy = "a dataset that remembers what it has read", "Make each sample a function of its index."
        return Finding("resume", FAILED, f"{difference} after a resume. No checkpoint holds {cause}. {remedy}")
    return Finding("resume", OK, f"a fresh Task goes on from step {SAVED_STEP} to the same bits")


def _captured(sandbox: Sandbox, first: Trace) -> Finding:
    if not first.was_captured:
        return Finding("cuda_graph", NOTE, "the step was not captured, for the reason that is given above")
    if (difference := first.first_difference(trace(sandbox.with_config(cuda_graph=False)))) is None:
        return Finding("cuda_graph", OK, "the same bits as without")
    return Finding("cuda_graph", FAILED, f"{difference} from the plain step. Turn cuda_graph off.")


def _unused(first: Trace) -> Finding:
    if not first.unused:
        return Finding("gradients", OK, "every trainable parameter gets one")
    advice = "If they should train, look for a detach, a no_grad or an unused output. If not, freeze them."
    return Finding("gradients", NOTE, f"no gradient reaches {abridged(first.unused)}. {advice}")
