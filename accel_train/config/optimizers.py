"""The settings of one optimizer: the config's top-level one, or an entry of `optimizers`."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.optim import Optimizer

from accel_train.config.describing import class_path
from accel_train.config.specs import check_arguments, import_class, split_spec
from accel_train.errors import InputError
from accel_train.schedules import ScheduleLike

MAIN = "main"
"""The name of the top-level optimizer, and of the phase that it belongs to."""

INHERITED = ("optimizer", "lr", "weight_decay", "schedules", "clip_norm")
_MAY_BE_ZERO = ("lr", "weight_decay", "start_step")


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    """The defaults of the `INHERITED` fields only say that an entry may leave them out."""

    name: str
    parameters: list[str]
    phase: str = MAIN
    every: int = 1
    start_step: int = 0
    closure: bool = False
    optimizer: Any = None
    lr: ScheduleLike = 0.0
    weight_decay: ScheduleLike = 0.0
    schedules: dict[str, ScheduleLike] = field(default_factory=dict)
    clip_norm: float | None = None

    def key(self, name: str) -> str:
        """How the config spells one of these fields."""
        return name if self.name == MAIN else f"optimizers.{self.name}.{name}"

    def is_due(self, step: int) -> bool:
        """Whether it takes part in the step that follows `step` finished ones."""
        return step >= self.start_step and (step - self.start_step) % self.every == 0


def checked_entry(name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """An entry of `optimizers`, converted, with only the keys that it was given."""
    key = f"optimizers.{name}"
    entry = dict(given)
    spec = {"optimizer": optimizer_spec(entry.pop("optimizer"), f"{key}.optimizer")} if "optimizer" in entry else {}
    entry = check_arguments(OptimizerSettings, entry, key, supplied=["name"]) | spec
    if name == MAIN:
        raise InputError(f"{key}: {MAIN} is the name of the top-level optimizer. Choose another.")
    for word in (name, entry.get("phase", MAIN)):
        if not re.fullmatch(r"[\w-]+", word):
            raise InputError(f"{key}: {word!r} goes into logged keys, so use only letters, digits, _ and -")
    if not entry["parameters"]:
        raise InputError(f"{key}.parameters is empty. List the patterns of the parameters that it trains.")
    for own, value in entry.items():
        if type(value) in (int, float) and not (0 < value < math.inf or (value == 0 and own in _MAY_BE_ZERO)):
            wanted = "0 or more" if own in _MAY_BE_ZERO else "positive"
            raise InputError(f"{key}.{own} must be {wanted} and finite, not {value}")
    for own in entry.get("schedules", {}).keys() & {"lr", "weight_decay"}:
        raise InputError(f"{key}.schedules.{own} has a key of its own: set {key}.{own}")
    return entry


def optimizer_spec(optimizer: Any, key: str) -> Any:
    """The optimizer as a checked spec where it can be one, and otherwise as the function that was given."""
    if isinstance(optimizer, Optimizer):
        raise InputError(f"{key} must be a class or functools.partial, not an instance: the Trainer builds it")
    if isinstance(optimizer, str | Mapping):
        path, given = split_spec(optimizer, key)
        cls = import_class(path, key, Optimizer)
    elif isinstance(optimizer, functools.partial) and not optimizer.args:
        cls, given = optimizer.func, optimizer.keywords
    elif callable(optimizer):
        cls, given = optimizer, {}
    else:
        raise InputError(f"{key} must be a name such as SGD, or {{class_path, init_args}}, not {optimizer!r}")
    if callable(optimizer) and not (isinstance(cls, type) and cls.__module__.startswith("torch.")):
        return optimizer
    arguments = check_arguments(cls, given, key, supplied=["params"])
    named = {name: class_path(value) for name, value in arguments.items() if isinstance(value, type)}  # to be stored
    return {"class_path": class_path(cls), "init_args": arguments | named}
