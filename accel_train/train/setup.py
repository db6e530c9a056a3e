"""Making a Task ready to train: its starting weights, what is frozen, and its device."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from accel_train.checkpoint.format import MODEL, Contents
from accel_train.checkpoint.left_out import check_left_out, differing
from accel_train.checkpoint.manifest import Manifest
from accel_train.checkpoint.modules import materialize
from accel_train.checkpoint.weights import load_weights
from accel_train.config.settings import TrainConfig, weight_sources
from accel_train.errors import InputError, abridged
from accel_train.optim.freezing import (
    freeze,
    freeze_names,
    hold_in_eval,
    is_held_in_eval,
    norms_frozen_by_hand,
    release_from_eval,
    stage_of_each,
    stages,
    thaw_norms,
)
from accel_train.optim.groups import NOTHING_TO_TRAIN
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.names import named_parameters, named_tensors
from accel_train.runtime.sharding import is_sharded, mesh_of
from accel_train.task import Task
from accel_train.train.deferred import initialize
from accel_train.train.fsdp import shard
from accel_train.train.leaving_out import choose_left_out, has_chosen, on_main_unless_sharded
from accel_train.train.memory import lay_out
from accel_train.train.recomputing import checkpoint_activations


class Frozen(NamedTuple):
    """What a run keeps frozen from its first start on, by name. These are entries of its checkpoints."""

    frozen_by_load: list[str]
    held_norms: list[str]  # those that the user left in eval mode
    left_out: dict[str, str]  # the hashes of the tensors that checkpoints leave out, unless they change
    task_seed: int | None  # from which a new Task has those tensors


def prepare_task(
    task: Task, config: TrainConfig, distributed: Distributed, saved: Contents | None, notes: list[str]
) -> Frozen:
    """Do all but restore the checkpoint, and add what the user should know to `notes`. Every process must call this."""
    if any(map(is_sharded, task.parameters())):
        raise InputError("this Task is already sharded. Build a new one: the run continues from its checkpoint.")
    manifest = saved.manifest if saved else Manifest(step=0)
    checkpoint_activations(task, config.activation_checkpointing)
    is_deferred = distributed.is_sharded and all(parameter.is_meta for parameter in task.parameters())
    if is_deferred:
        shard(task, config, distributed, notes)
        is_new_choice = not config.save_frozen and not has_chosen(manifest)
        initialize(task, config, distributed, manifest.left_out if saved and not is_new_choice else None)
    if saved:
        frozen_by_load = manifest.frozen_by_load
        _load_left_out(task, config, distributed, manifest)
        materialize(task, {*saved.tensors[MODEL], *(manifest.shards.shapes.get(MODEL, ()) if manifest.shards else ())})
        on_main_unless_sharded(task, distributed, lambda: check_left_out(saved, task))
    else:
        frozen_by_load = distributed.main_first(lambda: load_starting_weights(task, config, notes))
    by_hand = apply_freezing(task, config, frozen_by_load, manifest.held_norms)
    _switch_back(task, manifest)
    held = by_hand if manifest.held_norms is None else manifest.held_norms
    if held:
        notes.append(f"{abridged(held)} stay in eval mode, as they were left, unless update_frozen_statistics is set")
    if moving := abridged(name for name in by_hand if name not in held):
        notes.append(f"warning: {moving} are in eval mode, but update their statistics, as when the run began")
    if not any(parameter.requires_grad for parameter in task.parameters()):
        raise InputError(NOTHING_TO_TRAIN)
    _place(task, config, distributed)
    left_out, seed = choose_left_out(task, config, distributed, manifest, notes)
    if distributed.is_sharded and not is_deferred:
        shard(task, config, distributed, notes)
    return Frozen(frozen_by_load, held, left_out, seed)


def _switch_back(task: Task, saved: Manifest) -> None:
    """A Task that has been through the run is compared with it as it began. The checkpoint then switches them again."""
    for name, parameter in named_parameters(task).items():
        if name in saved.edits.switches and "trainable" in saved.settings:
            parameter.requires_grad_(name in saved.settings["trainable"])


def _load_left_out(task: Task, config: TrainConfig, distributed: Distributed, saved: Manifest) -> None:
    """On a resume, apply `load_weights` again if checkpoints are to lack its tensors. Every process must call this."""
    if not config.load_weights:
        return
    is_new_choice = not config.save_frozen and not has_chosen(saved)
    if is_new_choice or on_main_unless_sharded(task, distributed, lambda: differing(saved.left_out, task)):
        distributed.main_first(lambda: load_starting_weights(task, config, []))


def _place(task: Task, config: TrainConfig, distributed: Distributed) -> None:
    """Put the Task on its device, in training mode, with the config's memory options."""
    for name, tensor in named_tensors(task).items():
        if isinstance(tensor, nn.Parameter) and nn.parameter.is_lazy(tensor):
            raise InputError(f"{name} is lazy and has no size yet. Call the Task on one batch before training.")
        if tensor.is_meta:
            raise InputError(f"{name} is on the meta device, and has no values. Build it, or name it in load_weights.")
    if not distributed.is_sharded:  # FSDP moves one shard at a time
        task.to(distributed.device)
    if mesh_of(task) is None:
        lay_out(task, config.channels_last)
    task.train()


# The config's `load_weights` and `freeze`


class _FrozenByConfig(NamedTuple):
    parameters: set[str]
    norms: list[nn.Module]
    by_hand: list[nn.Module]


_frozen_by_config: WeakKeyDictionary[Task, _FrozenByConfig] = WeakKeyDictionary()


def load_starting_weights(task: Task, config: TrainConfig, notes: list[str]) -> list[str]:
    """Apply the config's `load_weights`, add its reports to `notes`, and return the names that are to be frozen."""
    to_freeze = []
    for source in weight_sources(config):
        report = load_weights(task, **vars(dataclasses.replace(source, freeze=False)))
        if source.freeze or _freezes_all_loaded(task, config):
            to_freeze += report.loaded
        notes.append(f"{'loaded' if source.copy else 'matched'} weights from {source.path}:\n{report}")
    return to_freeze


def apply_freezing(
    task: Task, config: TrainConfig, loaded: list[str], held_norms: list[str] | None = None
) -> list[str]:
    """Freeze what the config asks for, after undoing what an earlier config did to this Task, as in a notebook.

    Norms that the user has put in eval mode stay there: `held_norms`, if the run has begun. Returns those that look so.
    """
    if earlier := _frozen_by_config.pop(task, None):
        for name, parameter in named_parameters(task).items():
            if name in earlier.parameters:
                parameter.requires_grad_(True)
        for norm in earlier.norms:
            release_from_eval(norm)
            norm.train(task.training)
        for norm in earlier.by_hand:
            release_from_eval(norm)
    by_hand = [] if config.update_frozen_statistics else norms_frozen_by_hand(task)
    trainable = {name: parameter for name, parameter in named_parameters(task).items() if parameter.requires_grad}
    free = [module for module in task.modules() if module is not task and not is_held_in_eval(module)]

    patterns, first_steps = config.freeze, stage_of_each(task, config.unfreeze)
    if _freezes_all_loaded(task, config):
        patterns = [pattern for pattern in patterns if pattern != "checkpoint"]
    freeze(task, patterns, update_statistics=config.update_frozen_statistics)
    freeze_names(task, {*loaded, *stages(task, config.unfreeze)}, config.update_frozen_statistics)
    for name, parameter in named_parameters(task).items():
        if first_steps.get(name) == 0:
            parameter.requires_grad_(True)
    thaw_norms(task)

    parameters = {name for name, parameter in trainable.items() if not parameter.requires_grad}
    norms = list(filter(is_held_in_eval, free))
    modules = dict(task.named_modules(remove_duplicate=False))
    by_hand = [name for name in by_hand if not is_held_in_eval(modules[name])]
    held = [modules[name] for name in (by_hand if held_norms is None else held_norms) if name in modules]
    for norm in held:
        hold_in_eval(norm)
    _frozen_by_config[task] = _FrozenByConfig(parameters, norms, held)
    return by_hand


def _freezes_all_loaded(task: Task, config: TrainConfig) -> bool:
    """With `load_weights`, every Task has the preset "checkpoint", unless it uses that name itself."""
    is_taken = "checkpoint" in task.freeze_presets or "checkpoint" in dict(task.named_children())
    return "checkpoint" in config.freeze and bool(config.load_weights) and not is_taken
