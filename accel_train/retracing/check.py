"""`check`: trying the promises on the user's own Task, data and machine, in a few steps."""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
import tempfile
from collections.abc import Iterator

from accel_train.checkpoint.folder import RunFolder
from accel_train.checkpoint.sharing import read_everywhere
from accel_train.config.settings import TrainConfig
from accel_train.errors import InputError, abridged
from accel_train.retracing.findings import Finding, Findings, Outcome, described
from accel_train.retracing.gradients import check_compiled, check_split
from accel_train.retracing.overlap import check_overlap
from accel_train.retracing.past import NO_LIMIT
from accel_train.retracing.stepping import Template
from accel_train.retracing.traces import SAVED_STEP, Trace, trace
from accel_train.runtime.compiling import is_compiled
from accel_train.runtime.console import without_repeats
from accel_train.training.job import Job

OK, NOTE, FAILED = Outcome


def check(template: Template) -> Findings:
    """Every process must call this, and gets the same findings."""
    with _scratch_folder(template.job) as scratch, without_repeats():
        job = dataclasses.replace(template.job, folder=scratch, config=_with_all_due(template.job))
        return Findings(list(_findings(Template(job, template.new_task))))


@contextlib.contextmanager
def _scratch_folder(job: Job) -> Iterator[RunFolder]:
    path = job.distributed.on_main(lambda: tempfile.mkdtemp(prefix="accel-train-check-"))
    try:
        yield RunFolder(path)
    finally:
        if job.distributed.is_main:
            shutil.rmtree(path, ignore_errors=True)


def _with_all_due(job: Job) -> TrainConfig:
    """So that the first few steps show all that a later one would."""
    optimizers = {name: entry | {"every": 1, "start_step": 0} for name, entry in job.config.optimizers.items()}
    return dataclasses.replace(job.config, optimizers=optimizers, skip_steps=[], max_nonfinite_steps=NO_LIMIT)


def _findings(template: Template) -> Iterator[Finding]:
    job = template.job
    try:
        first = trace(template.fresh(), tries_the_rest=True)
    except Exception as error:
        if job.distributed.world_size > 1:  # the others may be waiting for this one
            raise
        yield Finding("training", FAILED, described(error))
        return
    yield _training(first)
    yield from first.findings
    second = trace(template.fresh())
    yield _same_data(job, first, second)
    if first.batches == second.batches:
        yield _same_bits(job, first, second)
        yield _other_workers(template, first)
    if first.states == second.states:
        yield _resume(template, first)
        yield check_split(template, first.micro_batch_size)
        if is_compiled(job.config.compile, job.distributed):
            yield check_compiled(template)
        if job.config.cuda_graph:
            yield _captured(template, first)
    else:
        yield Finding("resume and gradient", NOTE, "not tried, as they need steps that repeat")
    yield _unused(first)
    if job.val_sets:
        yield job.distributed.on_main(lambda: check_overlap(job))


def _training(first: Trace) -> Finding:
    if first.failed_steps:
        steps = abridged(first.failed_steps)
        return Finding("training", FAILED, f"steps {steps} were non-finite. The warnings above name their samples.")
    figures = f"{first.step_s * 1000:,.1f} ms a step, and {first.peak_bytes / 2**20:,.0f} MiB at the peak"
    return Finding("training", OK, figures)


def _same_data(job: Job, first: Trace, second: Trace) -> Finding:
    if first.batches == second.batches:
        return Finding("same batches", OK, "reading them twice gives the same bits")
    cause = "The dataset reads the clock, keeps a counter or a cache, or makes a generator with no seed"
    remedy = "Draw from the global generators, which are seeded for each sample, and use set_step for a curriculum."
    if job.samples is None:
        cause, remedy = "The stream does not start over, or shuffles with no seed", "Give an iterable that repeats."
    return Finding("same batches", FAILED, f"a second reading differs. {cause}. {remedy}")


def _same_bits(job: Job, first: Trace, second: Trace) -> Finding:
    if (difference := first.first_difference(second)) is None:
        return Finding("same bits", OK, f"{len(first.states)} steps, taken twice")
    causes = "a generator with no seed, the clock, or a counter outside the Task. Draw from the global generators."
    if not job.config.deterministic:
        causes = f"a non-deterministic kernel: set deterministic: true. Or else {causes}"
    return Finding("same bits", FAILED, f"{difference} between two equal runs. The likely cause is {causes}")


def _other_workers(template: Template, first: Trace) -> Finding:
    job = template.job
    if job.samples is None:
        return Finding("workers", NOTE, "not tried, as a stream's order depends on their number")
    workers = 0 if job.config.workers else 2
    try:
        other = trace(template.fresh(workers=workers))
    except Exception as error:
        if job.distributed.world_size > 1:
            raise
        return Finding("workers", FAILED, f"with {workers} workers: {described(error)}")
    if other.batches == first.batches:
        return Finding("workers", OK, f"{job.config.workers} and {workers} give the same batches")
    return Finding(
        "workers",
        FAILED,
        f"{job.config.workers} and {workers} give different batches. The dataset keeps state, shares an open file, or "
        "reads get_worker_info(). Make each sample a function of its index and the global generators.",
    )


def _resume(template: Template, first: Trace) -> Finding:
    job = template.job
    path = job.distributed.on_main(lambda: job.folder.checkpoints().get(SAVED_STEP))
    if path is None:
        return Finding("resume", NOTE, "not tried, as the save failed")
    try:
        resumed = trace(template.fresh(), read_everywhere(path, job.distributed))
    except InputError as error:
        return Finding("resume", FAILED, described(error))
    unsaved = abridged(first.changed_attributes)
    remedy = "Keep such state in a buffer, or in get_extra_state(), or read it from `schedules`."
    if (difference := first.first_difference(resumed)) is not None:
        cause = f"the Task's {unsaved}" if unsaved else "a Python counter, or a buffer with persistent=False"
        if any(first.batches[step] != batch for step, batch in resumed.batches.items()):
            cause, remedy = "a dataset that remembers what it has read", "Make each sample a function of its index."
        return Finding("resume", FAILED, f"{difference} after a resume. No checkpoint holds {cause}. {remedy}")
    if unsaved:
        return Finding("resume", NOTE, f"the same bits so far, but {unsaved} changed, which no checkpoint holds")
    return Finding("resume", OK, f"a fresh Task goes on from step {SAVED_STEP} to the same bits")


def _captured(template: Template, first: Trace) -> Finding:
    if not first.was_captured:
        return Finding("cuda_graph", NOTE, "the step was not captured, for the reason that is given above")
    if (difference := first.first_difference(trace(template.fresh(cuda_graph=False)))) is None:
        return Finding("cuda_graph", OK, "the same bits as without")
    return Finding("cuda_graph", FAILED, f"{difference} from the plain step. Turn cuda_graph off.")


def _unused(first: Trace) -> Finding:
    if not first.unused:
        return Finding("gradients", OK, "every trainable parameter gets one")
    advice = "If they should train, look for a detach, a no_grad or an unused output. If not, freeze them."
    return Finding("gradients", NOTE, f"no gradient reaches {abridged(first.unused)}. {advice}")
