"""Building the optimizer that a config describes."""

from __future__ import annotations

import inspect
from collections.abc import Mapping

import torch
from torch import nn
from torch.optim import Optimizer

from accel_train.config.describing import is_spec
from accel_train.config.settings import TrainConfig
from accel_train.config.specs import import_class
from accel_train.errors import InputError, abridged
from accel_train.optim.groups import ParameterGroups, parameter_groups
from accel_train.optim.wrappers import defaults_of, parameters_of
from accel_train.runtime.names import named_parameters

_CAN_FUSE = {"cpu", "cuda", "xpu"}
_SET_BY_CONFIG = ("lr", "weight_decay")


def build_optimizer(module: nn.Module, config: TrainConfig) -> Optimizer:
    """The config's optimizer over the module's groups: fused, if it is an Adam and nothing says otherwise."""
    groups = _groups(module, config)
    build, arguments = config.optimizer, {}
    if is_spec(build):
        arguments = dict(build["init_args"])
        build = import_class(build["class_path"], "optimizer", Optimizer)
    if build is torch.optim.LBFGS:
        raise InputError("LBFGS evaluates the loss several times a step. Use it in your own loop.")
    is_adam = build in (torch.optim.Adam, torch.optim.AdamW)
    if is_adam and _can_fuse(groups) and not arguments.keys() & {"fused", "foreach"}:
        arguments["fused"] = True
    _refuse_overruled(arguments, config)
    if isinstance(build, type) and "lr" in inspect.signature(build).parameters:
        is_constant = isinstance(config.lr, float) and config.lr > 0
        arguments.setdefault("lr", config.lr if is_constant else 1e-3)
    try:
        optimizer = build(list(groups), **arguments)
    except ValueError as error:
        raise InputError(f"optimizer: {error}") from error
    if not isinstance(build, type):
        _refuse_overruled(_chosen_by_function(optimizer, config), config)
    return optimizer


def doubts_about(optimizer: Optimizer, module: nn.Module, config: TrainConfig) -> list[str]:
    """Warnings about an optimizer that made groups of its own, just after it was built."""
    doubts = []
    held = set(parameters_of(optimizer))
    if left_out := [name for name, p in named_parameters(module).items() if p.requires_grad and p not in held]:
        doubts.append(f"the optimizer does not hold {abridged(left_out)}, which will not train. Freeze or add them.")
    for key in _SET_BY_CONFIG:
        wanted, default = getattr(config, key), defaults_of(optimizer).get(key)
        values = {float(group[key]) for group in optimizer.param_groups if group.get(key)}
        has_own = bool(values - {default})
        reference = default if default in values else max(values, default=None)
        if has_own and not callable(wanted) and reference != wanted:
            doubts.append(
                f"the optimizer's groups have their own {key} ({abridged(sorted(values))}). They keep their ratio, but "
                f"{reference} becomes the config's {key}, {wanted}. Set {key} to {reference} to keep them as they are."
            )
    return doubts


def _groups(module: nn.Module, config: TrainConfig) -> ParameterGroups:
    groups = parameter_groups(
        module,
        no_decay=config.no_decay,
        layer_decay=config.layer_decay,
        lr_scales=config.lr_scales,
        weight_decay_scales=config.weight_decay_scales,
    )
    for group in groups:
        del group["weight_decay"]  # set at each step, and only if the optimizer has such a field
    return groups


def _can_fuse(groups: ParameterGroups) -> bool:
    parameters = (parameter for group in groups for parameter in group["params"])
    return all(parameter.device.type in _CAN_FUSE and parameter.is_floating_point() for parameter in parameters)


def _chosen_by_function(optimizer: Optimizer, config: TrainConfig) -> dict[str, object]:
    """What a user's function set other than by default. Beside a schedule, a number is only a placeholder."""
    usual = {name: parameter.default for name, parameter in inspect.signature(type(optimizer)).parameters.items()}
    return {
        key: value
        for key, value in getattr(optimizer, "defaults", {}).items()
        if key in _SET_BY_CONFIG and value != usual.get(key) and not callable(getattr(config, key))
    }


def _refuse_overruled(arguments: Mapping[str, object], config: TrainConfig) -> None:
    for key in _SET_BY_CONFIG:
        if key in arguments and arguments[key] != getattr(config, key):
            raise InputError(f"optimizer.{key} would be overruled by the config's own {key}. Set it there instead.")
