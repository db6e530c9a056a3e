"""Schedules: values as pure functions of the step, so that a checkpoint needs no scheduler state."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Self

from accel_train.errors import InputError, require, suggest
from accel_train.runtime.joined import refuse_unjoined

if TYPE_CHECKING:
    from torch.optim import Optimizer

BETAS = ("beta1", "beta2")
_SCALED = ("lr", "weight_decay")


class Schedule:
    """Maps `(step, total_steps)` to a float. `step` counts finished updates, so the first update is step 0.

    Example:
        >>> import accel_train as at
        >>> class Halving(at.Schedule):
        ...     def __call__(self, step, total_steps):
        ...         return 0.5 ** (4 * step // total_steps)
        >>> [Halving()(step, 100) for step in (0, 25, 99)]
        [1.0, 0.5, 0.125]
    """

    def __call__(self, step: int, total_steps: int) -> float:
        raise NotImplementedError

    def in_steps(self, steps_per_epoch: float) -> Self:
        """This schedule with lengths in epochs turned into steps. The Trainer calls it for you."""
        return self

    def plot(self, total_steps: int, ax: Any = None) -> Any:
        """Draw the schedule, and return the matplotlib axes."""
        ax = ax or require("matplotlib.pyplot", "notebook").subplots()[1]
        steps = sorted({round(i * (total_steps - 1) / 1000) for i in range(1001)})
        ax.plot(steps, [self(step, total_steps) for step in steps], label=type(self).__name__)
        ax.set_xlabel("step")
        return ax


ScheduleLike = float | Schedule | Callable[[int, int], float]


def _is_finite(value: object) -> bool:
    return not isinstance(value, bool) and isinstance(value, int | float) and math.isfinite(value)


def _blend(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class _WarmedUp(Schedule):
    """The length of a warm-up, in one of three units."""

    _: KW_ONLY
    warmup_steps: float | None = None
    warmup_epochs: float | None = None
    warmup_fraction: float | None = None

    def __post_init__(self) -> None:
        given = {key: value for key, value in vars(self).items() if value is not None}
        for key, value in given.items():
            if not all(map(_is_finite, value if key == "milestones" else [value])):
                raise InputError(f"{type(self).__name__}'s {key} must be a finite number, not {value!r}")
        lengths = {key: given[key] for key in ("warmup_steps", "warmup_epochs", "warmup_fraction") if key in given}
        if len(lengths) > 1:
            raise InputError(f"give the warm-up once, not as {' and '.join(lengths)}")
        if any(value < 0 for value in lengths.values()) or (self.warmup_fraction or 0) > 1:
            raise InputError(f"a warm-up cannot be negative, nor its fraction above 1: got {lengths}")
        if given.get("stretch", 1) <= 0:
            raise InputError(f"stretch must be positive, not {given['stretch']}")
        if not 0 < given.get("decay_fraction", 1) <= 1:
            raise InputError(f"decay_fraction must be above 0 and at most 1, not {given['decay_fraction']}")

    def in_steps(self, steps_per_epoch: float) -> Self:
        if self.warmup_epochs is None:
            return self
        return dataclasses.replace(self, warmup_epochs=None, warmup_steps=self.warmup_epochs * steps_per_epoch)

    def _warmup(self, total_steps: int, default_fraction: float = 0.0) -> float:
        if self.warmup_epochs is not None:
            raise InputError("warmup_epochs needs the length of an epoch: use schedule.in_steps(steps_per_epoch)")
        if self.warmup_steps is not None:
            return self.warmup_steps
        return (default_fraction if self.warmup_fraction is None else self.warmup_fraction) * total_steps


@dataclass(frozen=True)
class Constant(_WarmedUp):
    """One value throughout, after an optional linear warm-up.

    Args:
        value: what the warm-up leads to.
        warmup_start: what it starts from.
        warmup_steps, warmup_epochs, warmup_fraction: the length of the warm-up, in one of these units.

    Example:
        >>> import accel_train as at
        >>> [at.Constant(1.0, warmup_steps=4)(step, 100) for step in (0, 2, 4, 99)]
        [0.0, 0.5, 1.0, 1.0]
    """

    value: float
    _: KW_ONLY
    warmup_start: float = 0.0

    def __call__(self, step: int, total_steps: int) -> float:
        step, warmup = min(step, total_steps), self._warmup(total_steps)
        return self.warmup_start + (self.value - self.warmup_start) * step / warmup if step < warmup else self.value


@dataclass(frozen=True)
class _Ramp(_WarmedUp):
    start: float
    end: float = 0.0
    _: KW_ONLY
    warmup_start: float = 0.0
    offset: int = 0
    stretch: float = 1.0
    decay_fraction: float | None = None

    def __call__(self, step: int, total_steps: int) -> float:
        step, warmup = min(step + self.offset, total_steps), self._warmup(total_steps)
        if step < warmup:
            return self.warmup_start + (self.start - self.warmup_start) * step / warmup
        length = self.stretch * total_steps
        first = warmup if self.decay_fraction is None else max(warmup, (1 - self.decay_fraction) * length)
        return self.start if step < first else self._along(step - first, first, length)

    def _along(self, elapsed: float, first: float, length: float) -> float:
        """The value `elapsed` steps into a ramp that runs from step `first` to step `length`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Linear(_Ramp):
    """An optional linear warm-up, then a straight line.

    Args:
        start: the value after the warm-up.
        end: the value at `total_steps`, which may lie above `start`.
        warmup_start: what the warm-up starts from.
        warmup_steps, warmup_epochs, warmup_fraction: the length of the warm-up, in one of these units.
        offset: added to the step.
        stretch: multiplies the length. With 1.25, the run ends 80% of the way along.
        decay_fraction: stay at `start` until this last part of the run.

    Example:
        >>> import accel_train as at
        >>> [at.Linear(1.0, 0.5)(step, 100) for step in (0, 50, 100)]
        [1.0, 0.75, 0.5]
    """

    def _along(self, elapsed: float, first: float, length: float) -> float:
        return self.start + (self.end - self.start) * min(1.0, elapsed / max(length - first, 1e-9))


@dataclass(frozen=True)
class Cosine(_Ramp):
    """An optional linear warm-up, then half a cosine.

    Args:
        start: the value after the warm-up.
        end: the value at `total_steps`, which may lie above `start`.
        warmup_start: what the warm-up starts from.
        warmup_steps, warmup_epochs, warmup_fraction: the length of the warm-up, in one of these units.
        offset: added to the step. I-JEPA counts from 1.
        stretch: multiplies the length, which is then rounded down, as I-JEPA's `ipe_scale` does.
        decay_fraction: stay at `start` until this last part of the run.

    Example:
        >>> import accel_train as at
        >>> [at.Cosine(1.0, warmup_steps=20)(step, 100) for step in (10, 20, 60, 100)]
        [0.5, 1.0, 0.5, 0.0]
    """

    def _along(self, elapsed: float, first: float, length: float) -> float:
        return _blend(self.start, self.end, min(1.0, elapsed / max(math.floor(length) - first, 1e-9)))


@dataclass(frozen=True)
class Exponential(_Ramp):
    """An optional linear warm-up, then a value that changes by the same factor at each step.

    Args:
        start: the value after the warm-up.
        end: the value at `total_steps`, which may lie above `start`. Both must be positive.
        warmup_start: what the warm-up starts from.
        warmup_steps, warmup_epochs, warmup_fraction: the length of the warm-up, in one of these units.
        offset: added to the step.
        stretch: multiplies the length. With 0.5, the value reaches `end` half-way through the run, and stays there.
        decay_fraction: stay at `start` until this last part of the run.

    Example:
        >>> import accel_train as at
        >>> [at.Exponential(1.0, 0.25)(step, 100) for step in (0, 50, 100)]
        [1.0, 0.5, 0.25]
    """

    end: float = dataclasses.field()  # which takes away the default of 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.start, self.end) <= 0:
            raise InputError(
                f"Exponential needs a start and an end above 0, not {self.start} and {self.end}. "
                "Linear and Cosine can reach 0."
            )

    def _along(self, elapsed: float, first: float, length: float) -> float:
        progress = min(1.0, elapsed / max(length - first, 1e-9))
        return self.start ** (1 - progress) * self.end**progress


@dataclass(frozen=True)
class MultiStep(_WarmedUp):
    """An optional linear warm-up, then a value that is multiplied by `factor` at each milestone.

    Args:
        start: the value before the first milestone.
        milestones: fractions of the run.
        factor: what each milestone multiplies the value by.
        warmup_start: what the warm-up starts from.
        warmup_steps, warmup_epochs, warmup_fraction: the length of the warm-up, in one of these units.

    Example:
        >>> import accel_train as at
        >>> [at.MultiStep(1.0, [0.5, 0.75], factor=0.5)(step, 100) for step in (49, 50, 75)]
        [1.0, 0.5, 0.25]
    """

    start: float
    milestones: Sequence[float]
    factor: float = 0.1
    _: KW_ONLY
    warmup_start: float = 0.0

    def __post_init__(self) -> None:
        milestones = tuple(self.milestones) if isinstance(self.milestones, Iterable) else (self.milestones,)
        object.__setattr__(self, "milestones", milestones)
        super().__post_init__()
        if not all(0 < milestone <= 1 for milestone in milestones):
            raise InputError(
                f"milestones are fractions of the run, not {list(milestones)}. Divide each by the run's length."
            )
        if self.factor < 0:
            raise InputError(f"factor must be 0 or more, not {self.factor}")

    def __call__(self, step: int, total_steps: int) -> float:
        step, warmup = min(step, total_steps), self._warmup(total_steps)
        passed = sum(step >= round(milestone * total_steps, 6) for milestone in self.milestones)
        value = self.start * self.factor**passed
        return self.warmup_start + (value - self.warmup_start) * step / warmup if step < warmup else value


@dataclass(frozen=True)
class OneCycle(_WarmedUp):
    """Half a cosine from `start` to `peak`, and another to `end` at the last step (Smith and Topin, 2017).

    The defaults are those of torch's OneCycleLR. Its β₁ is `OneCycle(0.85, start=0.95, end=0.95)`.

    Args:
        peak: the value at the end of the warm-up.
        start: the first value. Default: peak / 25.
        end: the last value. Default: peak / 250,000.
        warmup_steps, warmup_epochs, warmup_fraction: the length of the rise. Default: 30% of the run.

    Example:
        >>> import accel_train as at
        >>> [round(at.OneCycle(1.0)(step, 100), 4) for step in (0, 29, 99)]
        [0.04, 1.0, 0.0]
    """

    peak: float
    _: KW_ONLY
    start: float | None = None
    end: float | None = None

    def __call__(self, step: int, total_steps: int) -> float:
        last = total_steps - 1
        step, turn = min(step, last), self._warmup(total_steps, 0.3) - 1
        if step <= turn:
            start = self.peak / 25 if self.start is None else self.start
            return _blend(start, self.peak, step / turn if turn else 1.0)
        return _blend(self.peak, self.peak / 250_000 if self.end is None else self.end, (step - turn) / (last - turn))


def value_at(schedule: ScheduleLike, step: float, total_steps: int) -> float:
    """The value of a schedule, a function or a plain number. Only our own schedules are asked between two steps."""
    if isinstance(schedule, _WarmedUp) and step != int(step):
        return float(schedule(step, total_steps))  # type: ignore[arg-type]
    return float(schedule(int(step), total_steps) if callable(schedule) else schedule)


def is_optimizer_field(optimizer: Optimizer, name: str) -> bool:
    """Whether a schedule of this name has a place in the optimizer's groups."""
    group = optimizer.param_groups[0]
    if name in BETAS:
        return "betas" in group
    return name in group and not isinstance(group[name], tuple | list)


def apply_schedules(optimizer: Optimizer, step: int, total_steps: int, **schedules: ScheduleLike) -> dict[str, float]:
    """Set optimizer fields (`lr`, `weight_decay`, `beta1`, `momentum`, ...) for the coming update, and return them.

    Each group multiplies `lr` by its `lr_scale` and `weight_decay` by its `weight_decay_scale`. Groups that were given
    values of their own keep the ratio between them, so one that starts without decay stays at 0.

    Args:
        optimizer: any torch optimizer, prepared by Accelerate or not.
        step: the number of finished updates.
        total_steps: the length of the run.
        schedules: a number, a Schedule or a function of `(step, total_steps)` for each field.

    Example:
        >>> import torch, accel_train as at
        >>> optimizer = torch.optim.AdamW(at.parameter_groups(torch.nn.Linear(4, 2), lr_scales={"bias": 0.5}))
        >>> at.apply_schedules(optimizer, 50, 100, lr=at.Linear(0.2))
        {'lr': 0.1}
        >>> [group["lr"] for group in optimizer.param_groups]
        [0.1, 0.05]
    """
    refuse_unjoined()
    values = {name: value_at(schedule, step, total_steps) for name, schedule in schedules.items()}
    for name in values:
        if not is_optimizer_field(optimizer, name):
            fields = [*(key for key in optimizer.param_groups[0] if key != "params"), *BETAS]
            raise InputError(f"the optimizer has no field {name!r} to schedule. {suggest(name, fields)}")
        if not 0 <= values[name] < (1 if name in BETAS else math.inf):
            raise InputError(f"the schedule gives {name} = {values[name]} at step {step}, which is out of its range")
    for name in values.keys() & _SCALED:
        _keep_ratios(optimizer, name, is_start=step == 0)
    for group in optimizer.param_groups:
        for name, value in values.items():
            _set_field(group, name, value * group[f"{name}_scale"] if name in _SCALED else value)
    return values


def _keep_ratios(optimizer: Optimizer, name: str, is_start: bool) -> None:
    """Turn the values that groups were built with into scales, before a schedule overwrites them.

    The scale is 1 for the groups that have the optimizer's default, or else for those with the largest value.
    """
    groups, key = optimizer.param_groups, f"{name}_scale"
    all_have_scales = all(key in group for group in groups)
    if all_have_scales and not (is_start and name == "lr" and _has_own_rates(groups)):
        return
    # A tensor among numbers is a place for a CUDA graph to read from, and None leaves the value to the optimizer.
    has_numbers = any(isinstance(group[name], int | float) for group in groups)
    is_own = [isinstance(g[name], int | float) if has_numbers else g[name] is not None for g in groups]
    own = [float(group[name]) for group in itertools.compress(groups, is_own)]
    default = getattr(optimizer, "defaults", {}).get(name)
    reference = float(default) if default and float(default) in own else max(own, default=0.0)
    for group, has_value in zip(groups, is_own, strict=True):
        if not has_value:
            ratio = 1.0
        elif reference:
            ratio = float(group[name]) / reference
        else:  # no group has decay, or all start at a rate of 0
            ratio = 1.0 if name == "lr" else 0.0
        if all_have_scales:
            group[key] *= ratio
        else:
            group.setdefault(key, ratio)


def _has_own_rates(groups: list[dict[str, Any]]) -> bool:
    """As against one rate that each group's `lr_scale` has been applied to."""
    rates = [float(group["lr"] or 0) / group["lr_scale"] for group in groups if group["lr_scale"]]
    return not all(math.isclose(rate, rates[0], rel_tol=1e-5) for rate in rates)


def _set_field(group: dict[str, Any], name: str, value: float) -> None:
    if name in BETAS:
        betas = list(group["betas"])  # some optimizers have three
        betas[BETAS.index(name)] = value
        group["betas"] = tuple(betas)
    elif hasattr(group[name], "fill_"):  # a CUDA graph keeps reading this very tensor
        group[name].fill_(value)
    else:
        group[name] = value
