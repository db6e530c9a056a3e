"""Exponential moving averages of weights: `ema_update` for a Task's own, and `Average` for the config's `ema`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import cast

import torch
from torch import Tensor, nn

from accel_train.errors import InputError, abridged
from accel_train.optim.freezing import has_running_statistics, will_thaw
from accel_train.optim.rows import RowEdit
from accel_train.optim.scheduling import Schedules
from accel_train.optim.spectral import spectral_norms
from accel_train.runtime.foreach import lerp_each
from accel_train.runtime.joined import refuse_unjoined
from accel_train.runtime.names import named_parameters, named_tensors, plain_namer
from accel_train.runtime.sharding import local, sharded_like
from accel_train.runtime.tensors import is_dense, is_storable, overwrite

_STATISTICS = ("running_mean", "running_var")
REMAINDERS = "_ema_remainders"
"""The attribute in which `ema_update` keeps what a 16-bit average has lost to rounding. Checkpoints hold it."""


@torch.no_grad()
def ema_update(target: nn.Module, source: nn.Module, momentum: float | Tensor, *, buffers: bool = True) -> None:
    """target ← momentum · target + (1 − momentum) · source, by name, with no host read.

    Args:
        target: the average, which is changed in place.
        source: a module with the same tensors.
        momentum: from 0 to 1, as a number or a device scalar.
        buffers: also average float buffers, and copy other buffers.

    Example:
        >>> import torch, accel_train as at
        >>> average, net = torch.nn.PReLU(init=0.0), torch.nn.PReLU(init=1.0)
        >>> at.ema_update(average, net, momentum=0.75)
        >>> average.weight.item()
        0.25
    """
    refuse_unjoined()
    targets, sources = named_tensors(target, buffers=buffers), named_tensors(source, buffers=buffers)
    if targets.keys() != sources.keys():
        odd = [name for name in targets | sources if name not in targets or name not in sources]
        raise InputError(f"ema_update needs two modules with the same tensors, but only one has {abridged(odd)}")
    if not isinstance(momentum, Tensor) and not 0 <= momentum <= 1:
        raise InputError(f"ema_update's momentum must lie between 0 and 1, not {momentum}")
    weight, averages, learned = 1.0 - momentum, [], []
    for name in {id(tensor): name for name, tensor in targets.items()}.values():  # a tied tensor moves once
        old, new = local(targets[name]), sources[name]
        if not is_dense(old) or not (old.is_floating_point() or old.is_complex()) or old.element_size() == 1:
            overwrite(old, local(new))
        elif old.element_size() == 2:
            _lerp_finely(old, local(new), weight, vars(target).setdefault(REMAINDERS, {}), name)
        elif new.requires_grad:
            averages.append(old)
            learned.append(_shard_as(new, old.dtype))
        else:
            old.copy_(_between(old, _shard_as(new, old.dtype), weight))
    if learned:
        lerp_each(averages, learned, weight)
    for norm in spectral_norms(targets):
        for name, vector in norm.vectors(targets[norm.weight], sources, start=targets[norm.u]).items():
            targets[name].copy_(vector)


def _shard_as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return local(tensor) if tensor.dtype == dtype else local(tensor).to(dtype)


def _between(old: Tensor, new: Tensor, weight: Tensor | float) -> Tensor:
    """A mask may hold infinities, and between two of those lies NaN."""
    return torch.where(old == new, old, old.lerp(new, weight))


def _lerp_finely(old: Tensor, new: Tensor, weight: Tensor | float, remainders: dict[str, Tensor], name: str) -> None:
    """16 bits would round a small update away. So the average is in float32: `old`, plus what rounding has left out."""
    if name not in remainders or remainders[name].shape != old.shape:
        remainders[name] = torch.zeros_like(old, dtype=torch.float32)
    remainder = remainders[name] = remainders[name].to(old.device)
    exact = _between(old + remainder, new.float(), weight)
    remainder.copy_((exact - old.copy_(exact)).nan_to_num_(0.0, 0.0, 0.0))


class Average:
    """Covers the trainable parameters, and the running statistics of the norms that update them or will.

    Update k, from 1, uses the momentum min(momentum, 1 − 1/k), so the starting weights leave no trace.
    """

    def __init__(self, task: nn.Module, momentum: Schedules, device: torch.device) -> None:
        self._task, self._momentum = task, momentum
        self._parameters = {name: p for name, p in named_parameters(task).items() if p.requires_grad}
        plain = plain_namer(task)
        self._norms = {plain(path): norm for path, norm in task.named_modules() if _moves_its_statistics(norm)}
        self._names = list(self._parameters)
        self._names += [f"{path}.{name}".lstrip(".") for path in self._norms for name in _STATISTICS]
        self._averages = [live.detach().to(_widened(live.dtype), copy=True) for live in self._live()]
        self._local_averages = list(map(local, self._averages))
        if odd := [name for name, average in self.tensors.items() if not is_storable(average)]:
            raise InputError(f"safetensors cannot hold an average of {abridged(odd)}. Turn ema off, or use complex64.")
        first_names = dict(zip(self._live(), self._names, strict=True))
        every = named_tensors(task).items()
        self.aliases = {name: first_names[t] for name, t in every if first_names.get(t, name) != name}
        self._updates = torch.zeros((), dtype=torch.int64, device=device)
        self._set_aside: dict[Tensor, Tensor] = {}  # the Task's own values, while it holds the average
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
        sources = [_shard_as(live, average.dtype) for live, average in zip(self._live(), self._averages, strict=True)]
        lerp_each(self._local_averages, sources, weight)

    def take_over(self, earlier: Average) -> None:
        """Keep its averages of all but the parameters that have been replaced."""
        replaced = {name for name, p in earlier._parameters.items() if self._parameters.get(name) is not p}
        self.restore({name: each for name, each in earlier.tensors.items() if name not in replaced}, earlier.updates)

    def move_rows(self, edits: list[RowEdit], new: Mapping[Tensor, Tensor]) -> None:
        """After `apply_edits`. The average of a new row is its value."""
        for edit in edits:
            if (name := self.aliases.get(edit.name, edit.name)) not in self._names:
                continue
            number = self._names.index(name)
            self._averages[number] = self._local_averages[number] = edit.moved(self._averages[number], with_values=True)
            if name in self._parameters:
                self._parameters[name] = cast(nn.Parameter, new[edit.old])

    @torch.no_grad()
    def restore(self, saved: Mapping[str, Tensor], updates: int) -> None:
        """A tensor that was not averaged so far, or that has changed its shape, starts from its present value."""
        for name, average in self.tensors.items():
            if name in saved and saved[name].shape == average.shape:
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
        live, averages = named_tensors(self._task), self.tensors
        averages |= averaged_vectors(averages, live)
        self._set_aside = {live[name]: local(live[name]).clone() for name in averages}
        for name, average in averages.items():
            local(live[name]).copy_(local(average))

    @torch.no_grad()
    def swap_out(self) -> None:
        """Give the Task its own values back, if it does not have them."""
        for live, own in self._set_aside.items():
            local(live).copy_(own)
        self._set_aside = {}

    def _live(self) -> list[Tensor]:
        """Looked up each time, as a buffer may be replaced."""
        statistics = [getattr(norm, name) for norm in self._norms.values() for name in _STATISTICS]
        return [*self._parameters.values(), *statistics]

    def _momentum_at(self, step: int) -> float:
        momentum = self._momentum.at(step)["ema"]
        if not 0 <= momentum <= 1:
            raise InputError(f"the schedule gives ema = {momentum} at step {step}, but a momentum lies from 0 to 1")
        return momentum


def averaged_vectors(averages: Mapping[str, Tensor], trained: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Spectral norm's vectors for those weights that have an average, by name."""
    norms = (norm for norm in spectral_norms(trained) if norm.weight in averages)
    return {name: vector for norm in norms for name, vector in norm.vectors(averages[norm.weight], trained).items()}


def _moves_its_statistics(module: nn.Module) -> bool:
    if not has_running_statistics(module) or module.running_mean is None:
        return False
    return module.training or will_thaw(module)


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
