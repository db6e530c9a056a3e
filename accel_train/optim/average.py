"""The config's `ema`: a moving average of what a Task trains, kept beside the Task."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from accel_train.errors import InputError
from accel_train.optim.scheduling import Schedules
from accel_train.runtime.compat import Norm, lerp_each
from accel_train.runtime.names import named_parameters, named_tensors, plain_namer
from accel_train.runtime.sharding import local, sharded_like

_STATISTICS = ("running_mean", "running_var")


class Average:
    """Covers the trainable parameters, and the running statistics of the norms that are in training mode.

    Update k, from 1, uses the momentum min(momentum, 1 − 1/k), so the starting weights leave no trace.
    """

    def __init__(self, task: nn.Module, momentum: Schedules, device: torch.device) -> None:
        self._momentum = momentum
        self._parameters = {name: p for name, p in named_parameters(task).items() if p.requires_grad}
        plain = plain_namer(task)
        self._norms = {plain(path): norm for path, norm in task.named_modules() if _moves_its_statistics(norm)}
        self._names = list(self._parameters)
        self._names += [f"{path}.{name}".lstrip(".") for path in self._norms for name in _STATISTICS]
        self._averages = [live.detach().to(_widened(live.dtype), copy=True) for live in self._live()]
        self._local_averages = list(map(local, self._averages))
        self._is_as_trained = all(  # so that an update needs neither casts nor shards
            live.dtype == average.dtype and local(live) is live
            for live, average in zip(self._live(), self._averages, strict=True)
        )
        first_names = dict(zip(self._live(), self._names, strict=True))
        every = named_tensors(task).items()
        self.aliases = {name: first_names[t] for name, t in every if first_names.get(t, name) != name}
        self._updates = torch.zeros((), dtype=torch.int64, device=device)
        self._set_aside: list[Tensor] = []  # the Task's own values, while it holds the average
        for step in (0, momentum.total_steps - 1):
            self._momentum_at(step)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return dict(zip(self._names, self._averages, strict=True))

    @property
    def updates(self) -> int:
        """Which makes the host wait for the device."""
        return int(self._updates)

    @torch.no_grad()
    def update_unless(self, skip: Tensor, step: int) -> None:
        """For the step that follows `step` finished ones. A skip is a weight of zero, so a GPU is not waited for."""
        least_weight = 1 - self._momentum_at(step)
        weight: Tensor | float
        if not skip.is_cpu:
            self._updates += ~skip
            weight = torch.where(skip, 0.0, (1 / self._updates).clamp(min=least_weight))
        elif skip:
            return
        else:  # a CPU is much faster with a number
            weight = max(least_weight, 1 / int(self._updates.add_(1)))
        sources = self._live()
        if not self._is_as_trained:
            sources = [local(live).to(average.dtype) for live, average in zip(sources, self._averages, strict=True)]
        lerp_each(self._local_averages, sources, weight)

    @torch.no_grad()
    def restore(self, saved: Mapping[str, Tensor], updates: int) -> None:
        """A tensor that was not averaged so far starts from its present value."""
        for name, average in self.tensors.items():
            if name in saved:
                average.copy_(sharded_like(saved[name], average))
        self._updates.fill_(updates)

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Let the Task hold the average for a while."""
        try:
            self._swap_in()
            yield
        finally:
            self.swap_out()

    @torch.no_grad()
    def _swap_in(self) -> None:
        self._set_aside = [local(live).clone() for live in self._live()]
        for live, average in zip(self._live(), self._local_averages, strict=True):
            local(live).copy_(average)

    @torch.no_grad()
    def swap_out(self) -> None:
        """Give the Task its own values back, if it does not have them."""
        for live, own in zip(self._live(), self._set_aside, strict=False):
            local(live).copy_(own)
        self._set_aside = []

    def _live(self) -> list[Tensor]:
        """Looked up each time, as a buffer may be replaced."""
        statistics = [getattr(norm, name) for norm in self._norms.values() for name in _STATISTICS]
        return [*self._parameters.values(), *statistics]

    def _momentum_at(self, step: int) -> float:
        momentum = self._momentum.at(step)["ema"]
        if not 0 <= momentum <= 1:
            raise InputError(f"the schedule gives ema = {momentum} at step {step}, but a momentum lies from 0 to 1")
        return momentum


def _moves_its_statistics(module: nn.Module) -> bool:
    return isinstance(module, Norm) and module.training and module.running_mean is not None


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
