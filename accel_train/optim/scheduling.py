"""An optimizer with its scheduled values, and an update that a device flag can call off."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from accel_train.config.optimizers import MAIN, OptimizerSettings
from accel_train.config.settings import TrainConfig
from accel_train.data.clock import Clock
from accel_train.errors import InputError
from accel_train.optim.groups import COLUMNS, summary_of
from accel_train.optim.state import MEMBERS, carry_over
from accel_train.optim.wrappers import Modes, defaults_of, parameters_of
from accel_train.runtime.console import text_table
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.names import named_parameters
from accel_train.runtime.nested import tensors
from accel_train.schedules import Schedule, ScheduleLike, apply_schedules, is_optimizer_field, value_at


class Schedules:
    """Named schedules over a run, with lengths in epochs resolved. A new batch size makes none of them jump."""

    def __init__(self, given: Mapping[str, ScheduleLike], config: TrainConfig, clock: Clock) -> None:
        self.total_steps = clock.total_steps
        self._each = {}
        for name, schedule in given.items():
            if clock.samples is None and getattr(schedule, "warmup_epochs", None) is not None:
                raise InputError(f"train_data is only iterable, so {name} needs its warm-up in steps or as a fraction")
            self._each[name] = (_by_samples if config.epochs else _by_steps)(schedule, config, clock)

    def at(self, step: int) -> dict[str, float]:
        """The values for the update that follows `step` finished ones."""
        return {name: value(step) for name, value in self._each.items()}


def _by_samples(schedule: ScheduleLike, config: TrainConfig, clock: Clock) -> Callable[[int], float]:
    """In a run of `epochs`, a schedule's steps are those of the first batch size."""
    size = clock.layout.first_batch_size
    total_steps = dataclasses.replace(config, batch_size=size).total_steps(clock.samples)
    schedule = _in_steps(schedule, clock)
    return lambda step: value_at(schedule, clock.layout.position(step) / size, total_steps)


def _by_steps(schedule: ScheduleLike, config: TrainConfig, clock: Clock) -> Callable[[int], float]:
    """In a run of `steps`, only a warm-up in epochs goes by the samples."""
    layout, samples = clock.layout, (getattr(schedule, "warmup_epochs", None) or 0) * (clock.samples or 0)
    if not (samples and layout.earlier and isinstance(schedule, Schedule)):
        resolved = _in_steps(schedule, clock)
        return lambda step: value_at(resolved, step, clock.total_steps)
    steps = layout.steps_for(samples)
    resolved = schedule.in_steps(steps * (clock.samples or 0) / samples)
    return lambda step: value_at(
        resolved, steps * layout.position(step) / samples if step < steps else step, clock.total_steps
    )


def _in_steps(schedule: ScheduleLike, clock: Clock) -> ScheduleLike:
    if isinstance(schedule, Schedule) and clock.samples is not None:
        return schedule.in_steps(clock.samples / clock.layout.first_batch_size)
    return schedule


class ScheduledOptimizer:
    """A freshly built optimizer, with its schedules for those fields that it has."""

    def __init__(
        self,
        inner: Optimizer,
        settings: OptimizerSettings,
        config: TrainConfig,
        clock: Clock,
        distributed: Distributed,
    ) -> None:
        self.inner, self.settings, accelerator = inner, settings, distributed.accelerator
        self.parameters = parameters_of(inner)
        self.modes = Modes(inner)
        # Only a fused kernel can read on the device whether to skip a step. A subclass may do more than call it.
        is_adam = isinstance(inner, Adam) and inspect.unwrap(type(inner).step) is inspect.unwrap(Adam.step)
        self.reads_on_host = not (is_adam and all(group["fused"] for group in inner.param_groups))
        prepared = accelerator.prepare_optimizer(inner, device_placement=False)
        # The prepared step passes a closure, which some optimizers do not take. In fp16 it would also move the loss
        # scale after each optimizer of a phase, and skip only for gradients, so there the Engine moves the scale.
        arguments = list(inspect.signature(inner.step).parameters.values())
        self._stepped = prepared if arguments and accelerator.scaler is None else inner
        needs_closure = any(
            each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD for each in arguments
        )
        self.takes_closure = settings.closure or needs_closure
        if self.takes_closure and not arguments:
            raise InputError(f"{settings.key('closure')} is set, but {type(inner).__name__}'s step takes none")
        if self.takes_closure and accelerator.scaler is not None:
            raise InputError("fp16's loss scaling does not work with an optimizer that takes a closure. Use bf16.")
        self.values: dict[str, float] = {}  # of lr, weight_decay and its scheduled fields, as last set
        self._lr_factor = config.batch_size / (config.lr_reference_batch_size or config.batch_size)

        given = {"lr": settings.lr, "weight_decay": settings.weight_decay, **settings.schedules}
        self.fields = [name for name in given if is_optimizer_field(inner, name)]
        self._check_fields(config.optimizers.get(settings.name, {}).get("schedules", {}))
        self._schedules = Schedules({name: given[name] for name in ("lr", "weight_decay", *self.fields)}, config, clock)
        self.schedule(0)  # which also turns the groups' own values into scales

    def _check_fields(self, own_schedules: Iterable[str]) -> None:
        """Those that it inherits may be meant for the Task, or for another optimizer."""
        kind, key = type(self.inner).__name__, self.settings.key
        if "weight_decay" not in self.fields and self.settings.weight_decay != 0:
            remedy = "Leave weight_decay at 0" if self.settings.name == MAIN else f"Set {key('weight_decay')} to 0"
            raise InputError(f"{kind} has no weight decay. {remedy}.")
        for name in own_schedules:
            if name not in self.fields:
                raise InputError(
                    f"{key('schedules')}: {kind} has no field {name!r}. The Task's values go in the top-level one."
                )

    def schedule(self, step: int, plateau_factor: float = 1.0) -> None:
        """Set every scheduled value for the update that follows `step` finished ones, or for its first."""
        self.values = self._schedules.at(max(step, self.settings.start_step))
        self.values["lr"] *= self._lr_factor * plateau_factor
        self.has_started = step >= self.settings.start_step
        self._apply(self.inner, step)

    def _apply(self, optimizer: Optimizer, step: int) -> None:
        values = {name: self.values[name] for name in self.fields}
        apply_schedules(optimizer, step, self._schedules.total_steps, **values)

    @torch.no_grad()
    def step_unless(self, skip: Tensor) -> None:
        """Update the parameters, unless this boolean scalar is true."""
        if self.reads_on_host:
            if not skip:
                self._stepped.step()
            return
        vars(self.inner).update(found_inf=skip.float(), grad_scale=None)  # as a GradScaler hands the flag over
        try:
            self._stepped.step()
        finally:
            del vars(self.inner)["found_inf"], vars(self.inner)["grad_scale"]

    def own_fields(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """What the user has given a group, with its rate and decay as shares of the scheduled ones."""
        defaults = defaults_of(self.inner)
        plain = {key: value for key, value in group.items() if key not in MEMBERS and not tensors(value)}
        own = {key: value for key, value in plain.items() if key not in defaults or value != defaults[key]}
        for name in ("lr", "weight_decay"):
            if (value := own.pop(name, None)) is not None and f"{name}_scale" not in own:
                if not self.values[name] and value:
                    raise InputError(
                        f"a new group has {name} {value}, but {self.settings.key(name)} is 0 now, so that is no share "
                        f"of it. Give the group an {name}_scale instead."
                    )
                own[f"{name}_scale"] = value / (self.values[name] or 1.0)
        return own

    def renew(self, fresh: Optimizer, known: Collection[Tensor], resized: Collection[Tensor]) -> None:
        """Become this freshly built optimizer, with the old state. It stays the object that users may hold."""
        self._apply(fresh, 0)
        carry_over(self.inner, fresh, known, resized)
        vars(self.inner).update({name: value for name, value in vars(fresh).items() if not name.endswith("_hooks")})
        self.parameters, self.modes = parameters_of(self.inner), Modes(self.inner)
        self._apply(self.inner, 1)


def groups_table(optimizers: Iterable[ScheduledOptimizer], task: nn.Module) -> str:
    """Each optimizer's groups, with the weight decay of the first step."""
    rows, names = [], {parameter: name for name, parameter in named_parameters(task).items()}
    for optimizer in optimizers:
        settings = optimizer.settings
        for group in optimizer.inner.param_groups:
            decay = optimizer.values["weight_decay"] * group.get("weight_decay_scale", 0.0)
            own = [names.get(parameter, "?") for parameter in group["params"]]
            cells = summary_of({"lr_scale": 1.0} | group | {"weight_decay": decay, "param_names": own})
            rows.append([settings.name, type(optimizer.inner).__name__, settings.phase, *cells])
    return text_table(["optimizer", "class", "phase", *COLUMNS], rows)
