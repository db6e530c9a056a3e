"""The config's `load_weights` and `freeze`: where a Task's weights start from, and which of them train."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from accel_train.checkpoint.weights import load_weights
from accel_train.config.settings import TrainConfig, WeightSource
from accel_train.optim.freezing import freeze, freeze_names, is_held_in_eval, release_from_eval
from accel_train.task import Task


class _Frozen(NamedTuple):
    parameters: list[nn.Parameter]
    norms: list[nn.Module]


_frozen_by_config: WeakKeyDictionary[Task, _Frozen] = WeakKeyDictionary()


def load_starting_weights(task: Task, config: TrainConfig, notes: list[str]) -> list[str]:
    """Apply the config's `load_weights`, add its reports to `notes`, and return the names that are to be frozen."""
    sources = config.load_weights if isinstance(config.load_weights, list) else [config.load_weights]
    to_freeze = []
    for entry in filter(None, sources):
        source = entry if isinstance(entry, WeightSource) else WeightSource(entry)
        report = load_weights(task, **vars(dataclasses.replace(source, freeze=False)))
        if source.freeze or _freezes_all_loaded(task, config):
            to_freeze += report.loaded
        notes.append(f"{'loaded' if source.copy else 'matched'} weights from {source.path}:\n{report}")
    return to_freeze


def apply_freezing(task: Task, config: TrainConfig, loaded: list[str]) -> None:
    """Freeze what the config asks for, after undoing what an earlier config did to this Task, as in a notebook."""
    if earlier := _frozen_by_config.pop(task, None):
        for parameter in earlier.parameters:
            parameter.requires_grad_(True)
        for norm in earlier.norms:
            release_from_eval(norm)
    trainable = [parameter for parameter in task.parameters() if parameter.requires_grad]
    free = [module for module in task.modules() if module is not task and not is_held_in_eval(module)]

    patterns = config.freeze
    if _freezes_all_loaded(task, config):
        patterns = [pattern for pattern in patterns if pattern != "checkpoint"]
    freeze(task, patterns, update_statistics=config.update_frozen_statistics)
    freeze_names(task, set(loaded), config.update_frozen_statistics)

    parameters = [parameter for parameter in trainable if not parameter.requires_grad]
    _frozen_by_config[task] = _Frozen(parameters, list(filter(is_held_in_eval, free)))


def _freezes_all_loaded(task: Task, config: TrainConfig) -> bool:
    """With `load_weights`, every Task has the preset "checkpoint", unless it uses that name itself."""
    is_taken = "checkpoint" in task.freeze_presets or "checkpoint" in dict(task.named_children())
    return "checkpoint" in config.freeze and bool(config.load_weights) and not is_taken
