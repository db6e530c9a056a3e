"""Building the optimizers that a config describes, each over the parameters that it claims."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from accel_train.checkpoint.encoding import decode
from accel_train.config.describing import JsonObject, is_spec
from accel_train.config.optimizers import MAIN, OptimizerSettings
from accel_train.config.settings import TrainConfig, every_optimizer
from accel_train.config.specs import check_arguments, import_class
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
    own_fields: Mapping[str, JsonObject] = {}  # of those that the user has put into a group


def claims_by_phase(module: nn.Module, config: TrainConfig, placed: JsonObject | None = None) -> dict[str, list[Claim]]:
    """Each trainable parameter is claimed once. Phases come in the order in which they run.

    `placed` gives the optimizer and the encoded fields of each parameter that the user has put into one.
    """
    phases: dict[str, list[Claim]] = {MAIN: []}
    for claim in _claims(module, config, placed or {}):
        phases.setdefault(claim.settings.phase, []).append(claim)
    for phase, claims in phases.items():
        if len({claim.settings.clip_norm for claim in claims}) > 1:
            limits = ", ".join(f"{claim.settings.key('clip_norm')} is {claim.settings.clip_norm}" for claim in claims)
            raise InputError(f"the phase {phase} is clipped as a whole, but {limits}. Give them one value.")
    return {phase: claims for phase, claims in phases.items() if claims}


def _claims(module: nn.Module, config: TrainConfig, placed: JsonObject) -> list[Claim]:
    """The top-level optimizer takes what is left, and is left out if nothing is."""
    top, *entries = every_optimizer(config)
    every = named_parameters(module, aliases=True)
    trainable = {parameter: name for name, parameter in named_parameters(module).items() if parameter.requires_grad}
    fields = {name: decode(place["fields"], {}) for name, place in placed.items()}
    claims: list[Claim] = []
    for entry in entries:
        key = entry.key("parameters")
        for pattern in (pattern for pattern in entry.parameters if not pattern.startswith("!")):
            if not any(every[name] in trainable for name in select(every, pattern, key)):
                raise InputError(
                    f"{key}: all that {pattern!r} matches is frozen. Name it in unfreeze, or drop it here."
                )
        names = {trainable[every[name]] for name in select(every, entry.parameters, key) if every[name] in trainable}
        names -= placed.keys()
        names |= {name for name in placed.keys() & trainable.values() if placed[name]["optimizer"] == entry.name}
        for earlier in claims:
            if twice := sorted(names & earlier.names):
                raise InputError(
                    f"both {earlier.settings.key('parameters')} and {key} claim {abridged(twice)}. "
                    "A parameter has one optimizer: narrow one of the patterns."
                )
        claims.append(Claim(entry, frozenset(names), fields))
    rest = frozenset(trainable.values()).difference(*(claim.names for claim in claims))
    return [Claim(top, rest, fields), *claims] if rest else claims


def build_optimizer(module: nn.Module, config: TrainConfig, claim: Claim) -> Optimizer:
    """An optimizer over the claimed part of the module's groups: fused, if it is an Adam and nothing says otherwise."""
    settings, groups = claim.settings, _groups(module, config, claim)
    build, arguments = settings.optimizer, {}
    if is_spec(build):
        key, given = settings.key("optimizer"), build["init_args"]
        build = import_class(build["class_path"], key, Optimizer)
        arguments = check_arguments(build, given, key, supplied=["params"])
    if isinstance(build, type) and issubclass(build, torch.optim.LBFGS):
        groups = _as_one_group(groups, settings)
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
    claimed: list[dict[str, Any]] = []
    for group in groups:
        del group["weight_decay"]  # set at each step, and only if the optimizer has such a field
        parts: dict[str, dict[str, Any]] = {}
        for parameter, name in zip(group["params"], group["param_names"], strict=True):
            if name in claim.names:
                own = claim.own_fields.get(name, {})
                part = parts.setdefault(repr(own), group | own | {"params": [], "param_names": []})
                part["params"].append(parameter)
                part["param_names"].append(name)
        claimed += parts.values()
    return ParameterGroups(claimed)


def _as_one_group(groups: ParameterGroups, settings: OptimizerSettings) -> ParameterGroups:
    if len({group["lr_scale"] for group in groups}) > 1:
        raise InputError(
            f"{settings.key('optimizer')}: LBFGS has one learning rate. Leave out lr_scales and layer_decay."
        )
    members = {key: [each for group in groups for each in group[key]] for key in ("params", "param_names")}
    return ParameterGroups([groups[0] | members])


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
