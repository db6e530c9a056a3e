"""The config's `load_weights` and `freeze`: where a Task's weights start from, and which of them train."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from accel_train.checkpoint.weights import load_weights
from accel_train.config.settings import TrainConfig, weight_sources
from accel_train.optim.freezing import (
    freeze,
    freeze_names,
    hold_in_eval,
    is_held_in_eval,
    norms_frozen_by_hand,
    release_from_eval,
)
from accel_train.task import Task


class _Frozen(NamedTuple):
    parameters: list[nn.Parameter]
    norms: list[nn.Module]
    by_hand: list[nn.Module]


_frozen_by_config: WeakKeyDictionary[Task, _Frozen] = WeakKeyDictionary()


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
        for parameter in earlier.parameters:
            parameter.requires_grad_(True)
        for norm in earlier.norms:
            release_from_eval(norm)
            norm.train(task.training)
        for norm in earlier.by_hand:
            release_from_eval(norm)
    by_hand = [] if config.update_frozen_statistics else norms_frozen_by_hand(task)
    trainable = [parameter for parameter in task.parameters() if parameter.requires_grad]
    free = [module for module in task.modules() if module is not task and not is_held_in_eval(module)]

    patterns = config.freeze
    if _freezes_all_loaded(task, config):
        patterns = [pattern for pattern in patterns if pattern != "checkpoint"]
    freeze(task, patterns, update_statistics=config.update_frozen_statistics)
    freeze_names(task, set(loaded), config.update_frozen_statistics)

    parameters = [parameter for parameter in trainable if not parameter.requires_grad]
    norms = list(filter(is_held_in_eval, free))
    modules = dict(task.named_modules(remove_duplicate=False))
    by_hand = [name for name in by_hand if not is_held_in_eval(modules[name])]
    held = [modules[name] for name in (by_hand if held_norms is None else held_norms) if name in modules]
    for norm in held:
        hold_in_eval(norm)
    _frozen_by_config[task] = _Frozen(parameters, norms, held)
    return by_hand


def _freezes_all_loaded(task: Task, config: TrainConfig) -> bool:
    """With `load_weights`, every Task has the preset "checkpoint", unless it uses that name itself."""
    is_taken = "checkpoint" in task.freeze_presets or "checkpoint" in dict(task.named_children())
    return "checkpoint" in config.freeze and bool(config.load_weights) and not is_taken
