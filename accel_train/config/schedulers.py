"""Telling someone who brings a torch `LRScheduler` what to write in its place."""

import functools
from collections.abc import Mapping

from torch.optim import lr_scheduler

from accel_train.errors import InputError

_EQUIVALENTS = {
    "ConstantLR": "MultiStep(start, milestones, factor)",
    "CosineAnnealingLR": "Cosine(start, end)",
    "LinearLR": "Linear(start, end), or for a warm-up Constant(value, warmup_steps=...)",
    "MultiStepLR": "MultiStep(start, milestones, factor), with milestones as fractions of the run",
    "OneCycleLR": "OneCycle(peak)",
    "ReduceLROnPlateau": "a number with the config's plateau: {patience, factor}",
    "SequentialLR": "a schedule with a warm-up, such as Cosine(start, end, warmup_steps=...)",
    "StepLR": "MultiStep(start, milestones, factor), with milestones as fractions of the run",
}
_OTHERWISE = "a function of (step, total_steps) or a subclass of Schedule, if Cosine, Linear or MultiStep will not do"


def refuse_torch_scheduler(value: object, key: str) -> None:
    """As an instance, a class, a `partial` or a name in a config file."""
    value = value.func if isinstance(value, functools.partial) else value
    value = value.get("class_path") if isinstance(value, Mapping) else value
    if isinstance(value, str):
        value = getattr(lr_scheduler, value.removeprefix(f"{lr_scheduler.__name__}."), None)
    kind = value if isinstance(value, type) else type(value)
    if issubclass(kind, lr_scheduler.LRScheduler):
        raise InputError(
            f"{key} is torch's {kind.__name__}, but a schedule here is a function of the step, with no optimizer. "
            f"Use {_EQUIVALENTS.get(kind.__name__, _OTHERWISE)}."
        )
