"""From a Task to a run's state: at the start of a run, or from its checkpoint."""

from __future__ import annotations

import dataclasses
import os

from torch import nn

from accel_train.checkpoint.encoding import decode
from accel_train.checkpoint.format import EXTRA, MODEL, Contents
from accel_train.checkpoint.left_out import check_left_out
from accel_train.checkpoint.manifest import Manifest
from accel_train.checkpoint.modules import materialize
from accel_train.checkpoint.state import restore_checked
from accel_train.config import changes
from accel_train.data.datasets import identity
from accel_train.data.hooks import shares_a_listener
from accel_train.data.reader import ReadOptions
from accel_train.data.sources import DataSource, IndexedSource, Loading
from accel_train.data.streams.source import StreamSource
from accel_train.errors import InputError, abridged
from accel_train.optim.groups import NOTHING_TO_TRAIN
from accel_train.optim.scheduling import Schedules, groups_table
from accel_train.runtime.guard import BufferGuard
from accel_train.runtime.memory import checkpoint_activations, lay_out
from accel_train.runtime.names import named_parameters, named_tensors
from accel_train.runtime.sharding import is_sharded
from accel_train.training.assembling import assemble, restore_machinery
from accel_train.training.frozen import choose_left_out, load_left_out
from accel_train.training.job import Job
from accel_train.training.ledger import MAX_PENDING_STEPS, Ledger
from accel_train.training.splitting import choose_micro_batch_size, headline, plan_batches
from accel_train.training.starting import apply_freezing, load_starting_weights
from accel_train.training.state import RunState, Setup


def build_state(job: Job, saved: Contents | None) -> RunState:
    """Make the Task ready to train, and say how it will be. Every process must call this."""
    task, distributed = job.task, job.distributed
    manifest = saved.manifest if saved else Manifest(step=0)
    notes: list[str] = []  # for the user, after the headline

    _check_sharding(job, notes)
    if saved:
        frozen_by_load = manifest.frozen_by_load
        load_left_out(job, manifest)
        materialize(task, saved.tensors[MODEL])
    else:
        frozen_by_load = distributed.main_first(lambda: load_starting_weights(task, job.config, notes))
    held_norms = _freeze(job, frozen_by_load, manifest, notes)
    if saved:
        distributed.on_main(lambda: check_left_out(saved, task))
    buffers = BufferGuard(task)
    _place(job, buffers)
    setup = _resolve(job, saved, frozen_by_load, held_norms, notes)

    changed = distributed.on_main(lambda: changes.check(manifest.settings, setup.settings, setup.config, task))
    warnings = restore_checked(saved, task) if saved else []
    machinery = assemble(job, setup, buffers, manifest, warnings)
    if saved:
        warnings += restore_machinery(job, saved, machinery, is_unchanged=bool(manifest.settings) and not changed)
    ledger = Ledger({phase.name: manifest.sums_of(phase.name) for phase in machinery.phases}, job)
    state = RunState(job, setup, machinery, ledger, manifest)
    if job.config.optimizers:
        notes.insert(0, groups_table(state.optimizers))
    distributed.say("\n".join([headline(job, setup), *notes, *changed, *(f"warning: {text}" for text in warnings)]))
    return state


def _check_sharding(job: Job, notes: list[str]) -> None:
    if any(map(is_sharded, job.task.parameters())):
        raise InputError("this Task is already sharded. Build a new one: the run continues from its checkpoint.")
    if job.distributed.is_sharded and job.config.channels_last:
        raise InputError("FSDP cannot shard channels-last weights. Turn channels_last off.")
    if os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true" and not job.distributed.is_sharded:
        notes.append("warning: Accelerate shards only across GPUs, so this run is not sharded")


def _freeze(job: Job, frozen_by_load: list[str], manifest: Manifest, notes: list[str]) -> list[str]:
    """Returns the norms that stay in eval mode as the user left them. A run keeps those that it began with."""
    began_with = manifest.held_norms
    by_hand = apply_freezing(job.task, job.config, frozen_by_load, began_with)
    held = by_hand if began_with is None else began_with
    if held:
        notes.append(f"{abridged(held)} stay in eval mode, as they were left, unless update_frozen_statistics is set")
    if moving := [name for name in by_hand if name not in held]:
        notes.append(
            f"warning: {abridged(moving)} are in eval mode, but update their statistics, as when the run began"
        )
    return held


def _place(job: Job, buffers: BufferGuard) -> None:
    """Put the Task on its device, in training mode, with the config's memory options and scheduled values."""
    task, config, device = job.task, job.config, job.distributed.device
    for name, tensor in named_tensors(task).items():
        if isinstance(tensor, nn.Parameter) and nn.parameter.is_lazy(tensor):
            raise InputError(f"{name} is lazy and has no size yet. Call the Task on one batch before training.")
        if tensor.is_meta:
            raise InputError(f"{name} is on the meta device, and has no values. Build it, or name it in load_weights.")
    if not job.distributed.is_sharded:  # FSDP moves one shard at a time
        task.to(device)
    lay_out(task, config.channels_last)
    checkpoint_activations(task, config.activation_checkpointing, buffers)
    task.train()
    task.scheduled.clear()
    task.scheduled.fill(Schedules(config.schedules, config, job.samples).at(0), device)


def _resolve(
    job: Job, saved: Contents | None, frozen_by_load: list[str], held_norms: list[str], notes: list[str]
) -> Setup:
    """Settle what the config left open."""
    trainable = [name for name, parameter in named_parameters(job.task).items() if parameter.requires_grad]
    if not trainable:
        raise InputError(NOTHING_TO_TRAIN)
    manifest = saved.manifest if saved else Manifest(step=0)
    options = ReadOptions(collate=job.collate, seed=job.config.seed, max_unreadable=job.config.max_unreadable_samples)
    size = choose_micro_batch_size(job, manifest.settings, options)
    config = dataclasses.replace(job.config, micro_batch_size=size, precision=job.distributed.precision)
    if manifest.origin and manifest.origin.step == manifest.step and config.allow_changes is not True:
        config = dataclasses.replace(config, allow_changes=[*(config.allow_changes or ()), *manifest.origin.changes])

    plan = plan_batches(job, size)
    source = _build_source(job, Loading(plan, job.distributed, options, config.workers, config.channels_last), saved)
    notes += source.notes + _val_data_notes(job)
    identities = job.distributed.gather({"length": None} if job.samples is None else identity(job.train_data))
    if any(other != identities[0] for other in identities):
        notes.append(
            "warning: the processes have different train_data, as an unseeded random_split gives. Each must have all "
            "of the same samples, or some are never seen and validation samples may be trained on."
        )
    return Setup(
        config,
        changes.settings(config, job.task, identities[0], trainable),
        plan,
        config.total_steps(job.samples),
        frozen_by_load,
        held_norms,
        options,
        source,
        job.distributed.on_main(lambda: choose_left_out(job, manifest, notes)),
        manifest.origin,
    )


def _build_source(job: Job, loading: Loading, saved: Contents | None) -> DataSource:
    config = job.config
    state = decode(saved.manifest.data_state, saved.tensors[EXTRA]) if saved else {}
    if job.samples is not None:
        return IndexedSource(job.train_data, loading, state)
    if config.max_unreadable_samples:
        raise InputError(
            "max_unreadable_samples needs samples by index. Leave unreadable ones out in the stream itself."
        )
    # After too many non-finite steps, the run goes back to a step that may lie as far back as the last report.
    remembered_steps = min(config.log_every, MAX_PENDING_STEPS) + config.max_nonfinite_steps
    step = saved.manifest.step if saved else 0
    source = StreamSource(
        job.train_data, loading, state if "traits" in state else {}, step, config.stream_splits, remembered_steps
    )
    if source.has_lost_its_place:
        change = "the stream splits itself among processes, and their number has changed"
        if not changes.may_change(config, "train_data"):
            raise InputError(f"{change}. Use as many as before, or set allow_changes to go on with its next epoch.")
        source.notes.append(f"warning: {change}, so the rest of its epoch is passed over")
    return source


def _val_data_notes(job: Job) -> list[str]:
    return [
        f"warning: the {name} set shares an object with train_data whose set_epoch or set_step is called, so its "
        "figures depend on how far training is, and on workers. Give it a dataset and a transform of its own."
        for name, dataset in job.val_sets.items()
        if shares_a_listener(job.train_data, dataset)
    ]
