"""From a Task to a run's state: at the start of a run, or from its checkpoint."""

from __future__ import annotations

import dataclasses
import os

from torch import nn

from accel_train.checkpoint.format import Contents
from accel_train.checkpoint.manifest import Manifest
from accel_train.checkpoint.state import restore_module, restore_optimizer
from accel_train.config import changes
from accel_train.errors import InputError
from accel_train.optim.scheduling import ScheduledOptimizer
from accel_train.runtime.graphs import say_uncaptured
from accel_train.runtime.memory import checkpoint_activations, lay_out
from accel_train.runtime.names import named_parameters
from accel_train.runtime.sharding import is_sharded
from accel_train.training import capture
from accel_train.training.job import Job
from accel_train.training.ledger import Ledger
from accel_train.training.nonfinite import Judge
from accel_train.training.phase import AfterUpdate, Phase
from accel_train.training.splitting import choose_micro_batch_size, headline, plan_batches
from accel_train.training.starting import apply_freezing, load_starting_weights
from accel_train.training.state import RunState, Setup
from accel_train.training.weighting import declares_counts
from accel_train.training.wrapping import WrappedTask


def build_state(job: Job, saved: Contents | None) -> RunState:
    """Make the Task ready to train, and say how it will be. Every process must call this."""
    task, processes = job.task, job.processes
    manifest = saved.manifest if saved else Manifest(step=0)
    notes: list[str] = []  # for the user, after the headline

    _check_sharding(job, notes)
    if saved:
        frozen_by_load = manifest.frozen_by_load
    else:
        frozen_by_load = processes.main_first(lambda: load_starting_weights(task, job.config, notes))
    apply_freezing(task, job.config, frozen_by_load)
    _place(job)
    optimizer = _build_optimizer(job)
    setup = _resolve(job, manifest, frozen_by_load)

    changed = changes.check(manifest.settings, setup.settings, setup.config)
    if saved:
        restore_module(saved, task)
    model = WrappedTask(task, job.config.compile, processes)
    if processes.is_sharded:  # the parameters are new objects
        optimizer = _build_optimizer(job)
    if saved:
        _restore_optimizer(job, saved, optimizer, is_unchanged=bool(manifest.settings) and not changed, notes=notes)
    notes += [f"continuing with a change: {change}" for change in changed]
    processes.say("\n".join([headline(job, setup), *notes]))

    max_failures = job.config.max_nonfinite_steps
    judge = Judge(max_failures, min(manifest.sums.failures, max_failures - 1), processes)
    phase, after_update = _build_phase(model, optimizer, judge, setup)
    ledger = Ledger(manifest.sums, job.train_data, declares_counts(task), max_failures, processes)
    return RunState(job, setup, [phase], after_update, ledger, manifest.step)


def _check_sharding(job: Job, notes: list[str]) -> None:
    if any(map(is_sharded, job.task.parameters())):
        raise InputError("this Task is already sharded. Build a new one: the run continues from its checkpoint.")
    if job.processes.is_sharded and job.config.channels_last:
        raise InputError("FSDP cannot shard channels-last weights. Turn channels_last off.")
    if os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true" and not job.processes.is_sharded:
        notes.append("warning: Accelerate shards only across GPUs, so this run is not sharded")


def _place(job: Job) -> None:
    """Put the Task on its device, in training mode, with the config's memory options."""
    task = job.task
    for name, parameter in task.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise InputError(f"{name} is lazy and has no size yet. Call the Task on one batch before training.")
    if not job.processes.is_sharded:  # FSDP moves one shard at a time
        task.to(job.processes.device)
    lay_out(task, job.config.channels_last)
    checkpoint_activations(task, job.config.activation_checkpointing)
    task.train()


def _build_optimizer(job: Job) -> ScheduledOptimizer:
    optimizer = ScheduledOptimizer(job.task, job.config, len(job.train_data), job.processes.device)
    optimizer.schedule(0)
    return optimizer


def _resolve(job: Job, manifest: Manifest, frozen_by_load: list[str]) -> Setup:
    """Settle what the config left open."""
    size = choose_micro_batch_size(job, manifest.settings)
    precision = job.processes.precision
    config = dataclasses.replace(job.config, micro_batch_size=size, precision=precision)
    samples = len(job.train_data)
    trainable = [name for name, parameter in named_parameters(job.task).items() if parameter.requires_grad]
    settings = changes.settings(config, job.task, samples, trainable)
    plan = plan_batches(job, size)
    return Setup(config, settings, plan, config.total_steps(samples), frozen_by_load)


def _restore_optimizer(
    job: Job, saved: Contents, optimizer: ScheduledOptimizer, is_unchanged: bool, notes: list[str]
) -> None:
    manifest, kind = saved.manifest, type(optimizer.inner).__name__
    if manifest.optimizer and manifest.optimizer.kind == kind:
        restore_optimizer(saved, job.task, optimizer.inner, fields=is_unchanged)
    else:
        notes.append(f"warning: the checkpoint holds no state for {kind}: it starts afresh")
    scaler = job.processes.accelerator.scaler
    if scaler is not None and manifest.scaler:
        scaler.load_state_dict(manifest.scaler)


def _build_phase(
    model: WrappedTask, optimizer: ScheduledOptimizer, judge: Judge, setup: Setup
) -> tuple[Phase, AfterUpdate]:
    config, turns = setup.config, len(setup.plan.turns)
    if config.cuda_graph:
        obstacle = capture.obstacle(config, optimizer, model.processes)
        if obstacle is None:
            captured = capture.CapturedPhase(model, optimizer, judge, config, turns)
            return captured, capture.CapturedAfterUpdate(captured)
        if model.processes.is_main:
            say_uncaptured(obstacle)
    phase = Phase(model, optimizer, judge, config, turns)
    return phase, AfterUpdate(phase)
