"""Optimizers that wrap another, such as Lookahead, and those with a train and an eval mode, as schedule-free has."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol, cast

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor
from torch.optim import Optimizer


def unprepared(optimizer: Optimizer) -> Optimizer:
    """The user's optimizer, inside Accelerate's wrapper if it has one."""
    return unprepared(optimizer.optimizer) if isinstance(optimizer, AcceleratedOptimizer) else optimizer


def layers(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer, and each one that it wraps, from the outside in."""
    found = [optimizer]
    for layer in found:
        found += [value for value in vars(layer).values() if _is_optimizer(value) and value not in found]
    return found


def _is_optimizer(value: object) -> bool:
    """Some wrappers, such as schedule-free's, only behave like one."""
    return isinstance(value, Optimizer) or all(hasattr(type(value), name) for name in ("step", "param_groups"))


def defaults_of(optimizer: Optimizer) -> dict[str, Any]:
    """Those of the outermost layer that has any."""
    return next((layer.defaults for layer in layers(optimizer) if hasattr(layer, "defaults")), {})


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class _HasModes(Protocol):
    def train(self) -> object: ...

    def eval(self) -> object: ...


class Modes:
    """Switches between the weights that train and their average, with no rounding on the way back.

    For an optimizer without modes it does nothing.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        switches = (layer for layer in layers(optimizer) if hasattr(layer, "train") and hasattr(layer, "eval"))
        self._switch = cast(_HasModes | None, next(switches, None))
        self._training_weights: list[Tensor] = []  # while the parameters hold the average

    def __bool__(self) -> bool:
        return self._switch is not None

    @property
    def is_training(self) -> bool:
        """As far as the optimizer tells."""
        in_groups = self._optimizer.param_groups[0].get("train_mode", True)
        return bool(self) and getattr(self._switch, "train_mode", in_groups)

    @torch.no_grad()
    def to_average(self) -> None:
        if self._switch is None or self._training_weights:
            return
        if any(layer.state for layer in layers(self._optimizer)):  # before its first update, there is no average
            self._training_weights = [parameter.clone() for parameter in parameters_of(self._optimizer)]
            self._switch.eval()

    @torch.no_grad()
    def to_training(self) -> None:
        if self._switch is not None:
            self._switch.train()
            for parameter, weights in zip(parameters_of(self._optimizer), self._training_weights, strict=False):
                parameter.copy_(weights)
            self._training_weights = []

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        self.to_average()
        try:
            yield
        finally:
            self.to_training()
