"""Putting together what takes a step: a wrapper for each phase, its optimizers, and the average."""

from __future__ import annotations

import inspect

from torch import Tensor

from accel_train.checkpoint.format import EMA, EXTRA, OPTIMIZER, Contents
from accel_train.checkpoint.manifest import Manifest
from accel_train.checkpoint.optimizers import Fields, restore_optimizer
from accel_train.config.optimizers import MAIN
from accel_train.errors import InputError, abridged
from accel_train.optim.average import Average
from accel_train.optim.building import build_optimizer, doubts_about
from accel_train.optim.claims import Claim, claims_by_phase
from accel_train.optim.freezing import set_requires_grad
from accel_train.optim.scheduling import ScheduledOptimizer, Schedules
from accel_train.runtime.graphs import say_uncaptured
from accel_train.runtime.guard import BufferGuard
from accel_train.runtime.names import named_parameters
from accel_train.task import Task, enter_phase, has_batch_loss
from accel_train.training import capture
from accel_train.training.batch_loss import BatchLossPhase
from accel_train.training.job import Job
from accel_train.training.nonfinite import Judge
from accel_train.training.phase import AfterUpdate, Phase, PhaseParts
from accel_train.training.splitting import split_of
from accel_train.training.state import Machinery, Setup
from accel_train.training.wrapping import WrappedTask


def assemble(job: Job, setup: Setup, buffers: BufferGuard, saved: Manifest, warnings: list[str]) -> Machinery:
    """The Task must have its weights. Every process must call this."""
    task, config, distributed = job.task, setup.config, job.distributed
    claims = claims_by_phase(task, config)
    outside = None if list(claims) == [MAIN] else next(iter(claims))
    if distributed.is_sharded:
        _check_shardable(task, claims)
    if outside is not None:
        _take_phase_attribute(task, outside)
    judge = Judge(config.max_nonfinite_steps, {phase: saved.sums_of(phase).failures for phase in claims}, distributed)
    every_parts = []
    for phase, own in claims.items():
        others = _trained_elsewhere(task, own)
        model = _wrap(job, others)
        # Only now, as an optimizer may copy the weights, and FSDP has made new parameters.
        optimizers = [_build_optimizer(job, claim, warnings) for claim in own]
        every_parts.append(
            PhaseParts(phase, model, optimizers, others, outside, judge, buffers, config, split_of(job, setup))
        )
    average = None
    if config.ema is not None:
        average = Average(task, Schedules({"ema": config.ema}, config, job.samples), distributed.device)
    if config.cuda_graph:
        if (obstacle := capture.obstacle(every_parts[0])) is None:
            captured = capture.CapturedPhase(every_parts[0])
            return Machinery([captured], judge, capture.CapturedAfterUpdate(captured), average)
        if distributed.is_main:
            say_uncaptured(obstacle)
    phases = [BatchLossPhase(parts) if has_batch_loss(task) else Phase(parts) for parts in every_parts]
    return Machinery(phases, judge, AfterUpdate(phases), average)


def restore_machinery(job: Job, saved: Contents, machinery: Machinery, is_unchanged: bool) -> list[str]:
    """Returns warnings for the user."""
    manifest, scaler, warnings = saved.manifest, job.distributed.accelerator.scaler, []
    if scaler is not None and manifest.scaler:
        scaler.load_state_dict(manifest.scaler)
    fields = Fields.ALL_BUT_SCALES if is_unchanged else Fields.STATE
    tensors, states = saved.tensors[OPTIMIZER] | saved.tensors[EXTRA], manifest.every_optimizer
    for optimizer in (each for phase in machinery.phases for each in phase.optimizers):
        if (state := states.pop(optimizer.settings.name, None)) is None:
            warnings.append(f"the checkpoint holds no state for {type(optimizer.inner).__name__}: it starts afresh")
        else:
            warnings += restore_optimizer(state, tensors, job.task, optimizer.inner, fields)
    if states:
        warnings.append(f"the saved state of the optimizers {abridged(states)} is dropped, as they no longer train")
    if machinery.average is not None and manifest.ema is not None:
        machinery.average.restore(saved.tensors[EMA], manifest.ema.updates)
    return warnings


def _check_shardable(task: Task, claims: dict[str, list[Claim]]) -> None:
    if len(claims) > 1 or not all(claim.settings.is_always_due for own in claims.values() for claim in own):
        raise InputError("FSDP cannot run several phases, or an optimizer with every or start_step. Launch with DDP.")
    if has_batch_loss(task):
        raise InputError("FSDP cannot run the two passes of batch_loss. Launch with DDP.")


def _take_phase_attribute(task: Task, name: str) -> None:
    is_member = "phase" not in vars(task) and hasattr(task, "phase")
    if is_member and not isinstance(inspect.getattr_static(task, "phase", None), str):
        raise InputError("a run with phases sets the Task's `phase`, but this Task has one of its own. Rename that.")
    enter_phase(task, name)


def _trained_elsewhere(task: Task, own: list[Claim]) -> list[Tensor]:
    names = frozenset().union(*(claim.names for claim in own))
    return [p for name, p in named_parameters(task).items() if p.requires_grad and name not in names]


def _wrap(job: Job, others: list[Tensor]) -> WrappedTask:
    """So that a phase reduces only its own gradients."""
    try:
        set_requires_grad(others, False)
        return WrappedTask(job.task, job.config.compile, job.distributed)
    finally:
        set_requires_grad(others, True)


def _build_optimizer(job: Job, claim: Claim, warnings: list[str]) -> ScheduledOptimizer:
    inner = build_optimizer(job.task, job.config, claim)
    warnings += doubts_about(inner, job.task, claim)
    return ScheduledOptimizer(inner, claim.settings, job.config, job.samples, job.distributed.device)
