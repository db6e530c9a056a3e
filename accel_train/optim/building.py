"""Building the optimizers that a config describes, each over the parameters that it claims."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from accel_train.config.describing import is_spec
from accel_train.config.optimizers import MAIN, OptimizerSettings
from accel_train.config.settings import TrainConfig, every_optimizer
from accel_train.config.specs import import_class
from accel_train.errors import InputError, abridged
from accel_train.optim.groups import ParameterGroups, parameter_groups
from accel_train.optim.wrappers import defaults_of, parameters_of
from accel_train.runtime.names import named_parameters, select

_CAN_FUSE = {"cpu", "cuda", "xpu"}
_SET_BY_CONFIG = ("lr", "weight_decay")


class Claim(NamedTuple):
    """An optimizer, and the names of its parameters. Names outlast sharding, which makes new parameters."""

    settings: OptimizerSettings
    names: frozenset[str]


def claims_by_phase(module: nn.Module, config: TrainConfig) -> dict[str, list[Claim]]:
    """Each trainable parameter is claimed once. Phases come in the order in which they run."""
    phases: dict[str, list[Claim]] = {MAIN: []}
    for claim in _claims(module, config):
        phases.setdefault(claim.settings.phase, []).append(claim)
    for phase, claims in phases.items():
        if len({claim.settings.clip_norm for claim in claims}) > 1:
            limits = ", ".join(f"{claim.settings.key('clip_norm')} is {claim.settings.clip_norm}" for claim in claims)
            raise InputError(f"the phase {phase} is clipped as a whole, but {limits}. Give them one value.")
    return {phase: claims for phase, claims in phases.items() if claims}


def _claims(module: nn.Module, config: TrainConfig) -> list[Claim]:
    """The top-level optimizer takes what is left, and is left out if nothing is."""
    top, *entries = every_optimizer(config)
    every = named_parameters(module, aliases=True)
    trainable = {parameter: name for name, parameter in named_parameters(module).items() if parameter.requires_grad}
    claims: list[Claim] = []
    for entry in entries:
        key, names = entry.key("parameters"), set()
        for pattern in entry.parameters:
            found = {trainable[every[name]] for name in select(every, pattern, key) if every[name] in trainable}
            if not found:
                raise InputError(f"{key}: all that {pattern!r} matches is frozen. Unfreeze it, or drop the pattern.")
            names |= found
        for earlier in claims:
            if twice := sorted(names & earlier.names):
                raise InputError(
                    f"both {earlier.settings.key('parameters')} and {key} claim {abridged(twice)}. "
                    "A parameter has one optimizer: narrow one of the patterns."
                )
        claims.append(Claim(entry, frozenset(names)))
    rest = frozenset(trainable.values()).difference(*(claim.names for claim in claims))
    return [Claim(top, rest), *claims] if rest else claims


def build_optimizer(module: nn.Module, config: TrainConfig, claim: Claim) -> Optimizer:
    """An optimizer over the claimed part of the module's groups: fused, if it is an Adam and nothing says otherwise."""
    settings, groups = claim.settings, _groups(module, config, claim)
    build, arguments = settings.optimizer, {}
    if is_spec(build):
        arguments = dict(build["init_args"])
        build = import_class(build["class_path"], settings.key("optimizer"), Optimizer)
    if build is torch.optim.LBFGS:
        raise InputError("LBFGS evaluates the loss several times a step. Use it in your own loop.")
    is_adam = build in (torch.optim.Adam, torch.optim.AdamW)
    if is_adam and _can_fuse(groups) and not arguments.keys() & {"fused", "foreach"}:
        arguments["fused"] = True
    _refuse_overruled(arguments, settings)
    if isinstance(build, type) and "lr" in inspect.signature(build).parameters:
        is_constant = isinstance(settings.lr, float) and settings.lr > 0
        arguments.setdefault("lr", settings.lr if is_constant else 1e-3)
    try:
        optimizer = build(list(groups), **arguments)
    except ValueError as error:
        remedy = ". Give it the matrices alone, in an entry of `optimizers`." if build is torch.optim.Muon else ""
        raise InputError(f"{settings.key('optimizer')}: {error}{remedy}") from error
    if not isinstance(build, type):
        _refuse_overruled(_chosen_by_function(optimizer, settings), settings)
    return optimizer


def check_groups(optimizer: Optimizer, module: nn.Module, claim: Claim, is_new_run: bool) -> list[str]:
    """Warnings about an optimizer that made groups of its own, just after it was built."""
    warnings = []
    held, parameters = set(parameters_of(optimizer)), named_parameters(module)
    if left_out := [name for name, p in parameters.items() if name in claim.names and p not in held]:
        warnings.append(f"the optimizer does not hold {abridged(left_out)}, which will not train. Freeze or add them.")
    if taken := [name for name, p in parameters.items() if name not in claim.names and p in held and p.requires_grad]:
        raise InputError(
            f"{claim.settings.key('optimizer')} holds {abridged(taken)}, which another optimizer has claimed. "
            "Build it from the groups that it is given."
        )
    for field in _SET_BY_CONFIG:
        wanted, default = getattr(claim.settings, field), defaults_of(optimizer).get(field)
        values = {float(group[field]) for group in optimizer.param_groups if group.get(field)}
        has_own = bool(values - {default})
        reference = default if default in values else max(values, default=None)
        if has_own and not callable(wanted) and reference != wanted:
            key = claim.settings.key(field)
            message = (
                f"the optimizer's groups have their own {field} ({abridged(sorted(values))}). They keep their ratio, "
                f"but {reference} becomes the config's {key}, {wanted}. Set {key} to {reference} to keep them as they "
                "are."
            )
            if is_new_run and wanted == getattr(TrainConfig, field):  # which nobody has asked for
                raise InputError(message)
            warnings.append(message)
    return warnings


def _groups(module: nn.Module, config: TrainConfig, claim: Claim) -> ParameterGroups:
    groups = parameter_groups(
        module,
        no_decay=config.no_decay,
        layer_decay=config.layer_decay,
        layers=config.layers,
        lr_scales=config.lr_scales,
        weight_decay_scales=config.weight_decay_scales,
    )
    for group in groups:
        del group["weight_decay"]  # set at each step, and only if the optimizer has such a field
        is_claimed = [name in claim.names for name in group["param_names"]]
        for members in ("params", "param_names"):
            group[members] = list(itertools.compress(group[members], is_claimed))
    return ParameterGroups(group for group in groups if group["params"])


def _can_fuse(groups: ParameterGroups) -> bool:
    parameters = (parameter for group in groups for parameter in group["params"])
    return all(parameter.device.type in _CAN_FUSE and parameter.is_floating_point() for parameter in parameters)


def _chosen_by_function(optimizer: Optimizer, settings: OptimizerSettings) -> dict[str, object]:
    """What a user's function set other than by default. Beside a schedule, a number is only a placeholder."""
    usual = {name: parameter.default for name, parameter in inspect.signature(type(optimizer)).parameters.items()}
    return {
        key: value
        for key, value in getattr(optimizer, "defaults", {}).items()
        if key in _SET_BY_CONFIG and value != usual.get(key) and not callable(getattr(settings, key))
    }


def _refuse_overruled(arguments: Mapping[str, object], settings: OptimizerSettings) -> None:
    for field in _SET_BY_CONFIG:
        if field in arguments and arguments[field] != getattr(settings, field):
            given, own = f"{settings.key('optimizer')}.{field}", settings.key(field)
            raise InputError(f"{given} would be overruled by the config's own {own}. Set it there instead.")
