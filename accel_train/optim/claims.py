"""Which optimizer trains which parameter, and in which phase."""

from __future__ import annotations

from typing import NamedTuple

from torch import nn

from accel_train.config.optimizers import MAIN, OptimizerSettings
from accel_train.config.settings import TrainConfig, every_optimizer
from accel_train.errors import InputError, abridged
from accel_train.runtime.names import named_parameters, select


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
