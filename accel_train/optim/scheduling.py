"""The optimizer that a config describes, its scheduled values, and an update that a device flag can call off."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, Optimizer

from accel_train.config.settings import TrainConfig
from accel_train.config.specs import import_class, is_spec
from accel_train.errors import InputError
from accel_train.optim.groups import parameter_groups
from accel_train.runtime.names import local
from accel_train.schedules import Constant, Schedule, ScheduleLike, apply_schedules, is_optimizer_field, value_at
from accel_train.task import Task

# Where scheduled values live in device memory, for CUDA graphs to read. Uncaptured steps do the same, to round alike.
DEVICE_SCALARS = {"cuda"}
_FUSED = {"cpu", "cuda", "xpu"}


def build_optimizer(task: Task, config: TrainConfig) -> Optimizer:
    """The config's optimizer over the Task's groups: fused, if it is an Adam and the config does not say otherwise."""
    groups = parameter_groups(
        task,
        no_decay=config.no_decay,
        layer_decay=config.layer_decay,
        lr_scales=config.lr_scales,
        weight_decay_scales=config.weight_decay_scales,
    )
    for group in groups:
        del group["weight_decay"]  # set at each step, and only if the optimizer has such a field
    cls, arguments = config.optimizer, {}
    if is_spec(cls):
        cls, arguments = import_class(cls["class_path"], "optimizer", Optimizer), dict(cls["init_args"])
    if cls is torch.optim.LBFGS:
        raise InputError("LBFGS evaluates the loss several times a step. Use it in your own loop.")
    can_fuse = all(p.device.type in _FUSED and p.is_floating_point() for group in groups for p in group["params"])
    if cls in (torch.optim.Adam, torch.optim.AdamW) and can_fuse and not arguments.keys() & {"fused", "foreach"}:
        arguments["fused"] = True
    _refuse_overruled(arguments, config)
    if isinstance(cls, type) and "lr" in inspect.signature(cls).parameters:
        arguments.setdefault("lr", config.lr if isinstance(config.lr, float) and config.lr else 1e-3)
    try:
        optimizer = cls(list(groups), **arguments)
    except ValueError as error:
        raise InputError(f"optimizer: {error}") from error
    if not isinstance(cls, type):  # a function may have set these too, unless the config's is a schedule
        usual = {name: p.default for name, p in inspect.signature(type(optimizer)).parameters.items()}
        chosen = {key: value for key, value in optimizer.defaults.items() if key in ("lr", "weight_decay")}
        _refuse_overruled(
            {k: v for k, v in chosen.items() if v != usual.get(k) and not callable(getattr(config, k))}, config
        )
    return optimizer


def _refuse_overruled(arguments: dict[str, Any], config: TrainConfig) -> None:
    for key in arguments.keys() & {"lr", "weight_decay"}:
        if arguments[key] != getattr(config, key):
            raise InputError(f"optimizer.{key} would be overruled by the config's own {key}. Set it there instead.")


class Optimization:
    def __init__(self, task: Task, config: TrainConfig, samples: int, device: torch.device) -> None:
        self.task, self.total_steps = task, config.total_steps(samples)
        self.optimizer = optimizer = build_optimizer(task, config)
        self.parameters: list[Tensor] = [p for group in optimizer.param_groups for p in group["params"]]
        self.is_fused = isinstance(optimizer, Adam) and all(group["fused"] for group in optimizer.param_groups)
        self._lr_factor = config.batch_size / (config.lr_reference_batch_size or config.batch_size)

        given = {"lr": config.lr, "weight_decay": config.weight_decay, **config.schedules}
        per_epoch = samples / config.batch_size
        self._schedules = {name: s.in_steps(per_epoch) if isinstance(s, Schedule) else s for name, s in given.items()}
        self.fields = [name for name in given if is_optimizer_field(optimizer, name)]
        if "weight_decay" not in self.fields and config.weight_decay != 0:
            raise InputError(f"{type(optimizer).__name__} has no weight decay. Leave weight_decay at 0.")
        task.scheduled.clear()
        task.scheduled.update({name: torch.zeros((), device=device) for name in config.schedules})
        self._scalars = dict(task.scheduled.items())

        # A fused kernel takes its learning rate from the device, but its other fields as constants.
        self.changing_constants = [name for name in self.fields if name != "lr" and _varies(given[name])]
        self._decays: list[Tensor] = []
        if self.is_fused and device.type in DEVICE_SCALARS:
            for group in optimizer.param_groups:
                group["lr"] = torch.zeros((), device=device)
            if "weight_decay" in self.changing_constants and optimizer.defaults.get("decoupled_weight_decay"):
                self.changing_constants.remove("weight_decay")
                self._decays = [torch.zeros((), device=device) for _ in optimizer.param_groups]
        self.values: dict[str, float] = {}

    def schedule(self, step: int) -> None:
        """Set every scheduled value for the update that follows `step` finished ones."""
        self.values = values = {name: value_at(s, step, self.total_steps) for name, s in self._schedules.items()}
        values["lr"] *= self._lr_factor
        apply_schedules(self.optimizer, step, self.total_steps, **{name: values[name] for name in self.fields})
        for name, scalar in self._scalars.items():
            scalar.fill_(values[name])
        for decay, group in zip(self._decays, self.optimizer.param_groups, strict=False):
            decay.fill_(values["lr"] * group["lr_scale"] * group["weight_decay"])
            group["weight_decay"] = 0.0

    @torch.no_grad()
    def update_unless(self, skip: Tensor) -> None:
        """Step the optimizer. A fused one reads the flag on the device; for any other the host has to."""
        if not self.is_fused:
            if not skip:
                self.optimizer.step()
            return
        for decay, group in zip(self._decays, self.optimizer.param_groups, strict=False):
            if group["weight_decay_scale"] and (used := [local(p) for p in group["params"] if p.grad is not None]):
                torch._foreach_mul_(used, torch.where(skip, 1.0, 1 - decay))
        vars(self.optimizer).update(found_inf=skip.float(), grad_scale=None)  # as a GradScaler hands them over
        self.optimizer.step()
        del self.optimizer.found_inf, self.optimizer.grad_scale  # type: ignore[attr-defined]


def _varies(schedule: ScheduleLike) -> bool:
    return callable(schedule) and not (isinstance(schedule, Constant) and schedule == Constant(schedule.value))
