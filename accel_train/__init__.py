"""A small, exact training toolkit on HuggingFace Accelerate."""

import importlib
from typing import TYPE_CHECKING, Any

from accel_train.runtime import launcher as _launcher  # noqa: F401 (it notes the parent process while that lives)

__version__ = "0.3.0"

if TYPE_CHECKING:
    from accel_train.checkpoint.plain import load_checkpoint, save_checkpoint, wait_for_checkpoint
    from accel_train.checkpoint.tasks import load
    from accel_train.checkpoint.weights import load_weights
    from accel_train.config.settings import TrainConfig
    from accel_train.data.mix import Mix
    from accel_train.data.plain import batches
    from accel_train.data.sampling import Buckets, Weighted
    from accel_train.data.shards.dataset import Shards
    from accel_train.errors import InputError, RunError
    from accel_train.evaluation.standalone import evaluate, predict
    from accel_train.mean import Mean
    from accel_train.mesh import Mesh
    from accel_train.occupancy.evaluate import evaluate_occupancy
    from accel_train.occupancy.extraction import extract_mesh
    from accel_train.occupancy.iou import occupancy_scores
    from accel_train.occupancy.surfaces import surface_scores
    from accel_train.optim.ema import ema_update
    from accel_train.optim.freezing import freeze
    from accel_train.optim.groups import parameter_groups
    from accel_train.reporting.runs import Run, plot_runs
    from accel_train.runtime.restarts import restart_handlers
    from accel_train.schedules import (
        Constant,
        Cosine,
        Exponential,
        Linear,
        MultiStep,
        OneCycle,
        Schedule,
        apply_schedules,
    )
    from accel_train.task import Supervised, Task
    from accel_train.trainer import Trainer

__all__ = [
    "Buckets",
    "Constant",
    "Cosine",
    "Exponential",
    "InputError",
    "Linear",
    "Mean",
    "Mesh",
    "Mix",
    "MultiStep",
    "OneCycle",
    "Run",
    "RunError",
    "Schedule",
    "Shards",
    "Supervised",
    "Task",
    "TrainConfig",
    "Trainer",
    "Weighted",
    "apply_schedules",
    "batches",
    "ema_update",
    "evaluate",
    "evaluate_occupancy",
    "extract_mesh",
    "freeze",
    "load",
    "load_checkpoint",
    "load_weights",
    "occupancy_scores",
    "parameter_groups",
    "plot_runs",
    "predict",
    "restart_handlers",
    "save_checkpoint",
    "surface_scores",
    "wait_for_checkpoint",
]

# Names are imported on first use, so that `accel-train --help` does not wait for torch.
_HOMES = {
    "checkpoint.plain": ["load_checkpoint", "save_checkpoint", "wait_for_checkpoint"],
    "checkpoint.tasks": ["load"],
    "checkpoint.weights": ["load_weights"],
    "config.settings": ["TrainConfig"],
    "data.mix": ["Mix"],
    "data.plain": ["batches"],
    "data.shards.dataset": ["Shards"],
    "data.sampling": ["Buckets", "Weighted"],
    "errors": ["InputError", "RunError"],
    "evaluation.standalone": ["evaluate", "predict"],
    "mean": ["Mean"],
    "mesh": ["Mesh"],
    "occupancy.evaluate": ["evaluate_occupancy"],
    "occupancy.extraction": ["extract_mesh"],
    "occupancy.iou": ["occupancy_scores"],
    "occupancy.surfaces": ["surface_scores"],
    "optim.ema": ["ema_update"],
    "optim.freezing": ["freeze"],
    "optim.groups": ["parameter_groups"],
    "reporting.runs": ["Run", "plot_runs"],
    "runtime.restarts": ["restart_handlers"],
    "schedules": [
        "Constant",
        "Cosine",
        "Exponential",
        "Linear",
        "MultiStep",
        "OneCycle",
        "Schedule",
        "apply_schedules",
    ],
    "task": ["Supervised", "Task"],
    "trainer": ["Trainer"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"accel_train.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'accel_train' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
