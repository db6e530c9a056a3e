"""Getting the trained Task back from a checkpoint."""

from __future__ import annotations

import os
from pathlib import Path

import torch

from accel_train.checkpoint import format
from accel_train.checkpoint.folder import open_checkpoint
from accel_train.checkpoint.state import restore_module
from accel_train.config.describing import JsonObject, is_opaque
from accel_train.config.specs import build
from accel_train.errors import InputError
from accel_train.runtime.console import warn
from accel_train.task import Task


def load(path: str | os.PathLike[str], task: Task | None = None, *, best: bool = False) -> Task:
    """The trained Task of a checkpoint, or of a run's newest or `best` one, in eval mode.

    Args:
        path: a run's folder, or one of its checkpoints.
        task: a Task to fill. Without one it is rebuilt on the CPU, which takes an importable class and plain arguments.
        best: take the checkpoint that `best_metric` chose.

    Example:
        >>> import torch, accel_train as at
        >>> def new_task():
        ...     return at.Supervised(torch.nn.Linear(2, 1), torch.nn.functional.mse_loss)
        >>> trained, pairs = new_task(), [(torch.ones(2), torch.ones(1))]
        >>> run = at.Trainer(trained, pairs, at.TrainConfig(steps=5)).fit()
        >>> torch.equal(at.load(run.run_dir, new_task()).model.weight, trained.model.weight.cpu())
        True
    """
    contents = open_checkpoint(path, best)
    task = rebuild_task(contents.manifest.task, contents.path) if task is None else task
    restore(contents, task)
    return task.eval()


def rebuild_task(spec: JsonObject | None, checkpoint: Path) -> Task:
    if not spec or is_opaque(spec) or "<locals>" in spec["class_path"]:
        raise InputError(
            f"{checkpoint} does not say how to build its Task: that takes an importable class and plain arguments. "
            "Build it yourself, with load(path, task=...) in Python or --config FILE on the command line."
        )
    try:
        return build(spec, "task", Task, trusted=False)
    except InputError as error:
        hint = " Or pass the Task in: load(path, task=...)." if "cannot import" in str(error) else ""
        raise InputError(f"{error}{hint}") from error


def restore(contents: format.Contents, task: Task) -> None:
    """Load a Task's state, and the scheduled values that it last saw."""
    for warning in restore_module(contents, task):
        warn(warning)
    if isinstance(task, Task):
        task.scheduled.fill(contents.manifest.scheduled, next(task.parameters(), torch.empty(0)).device)
