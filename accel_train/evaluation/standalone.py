"""`evaluate` and `predict`: a pass over a dataset with no Trainer."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from accel_train.data.seeds import undisturbed
from accel_train.evaluation.loaded_task import LoadedTask, open_task
from accel_train.evaluation.prediction import check_is_free, predict_all, predict_into
from accel_train.evaluation.scores import Evaluation, Evaluator, Scoring
from accel_train.task import Task

_Collate = Callable[[list[Any]], Any]


def evaluate(
    task_or_run: Task | str | os.PathLike[str],
    data: Any = None,
    *,
    batch_size: int | None = None,
    best: bool = False,
    ema: bool = False,
    group_by: str | None = None,
    precision: str | None = None,
    workers: int = 0,
    collate_fn: _Collate | None = None,
    accelerator: Accelerator | None = None,
) -> dict[str, float]:
    """Score a Task on each sample once, and return what `accel-train eval --json` prints. Every process must call this.

    Args:
        task_or_run: a Task, which is left as it was; or a Run, a run's folder or a checkpoint.
        data: a dataset, or a dict of them by name. Default: the run's `val_data`.
        batch_size: samples per forward pass. Default: the run's, or 32.
        best, ema: take the run's best checkpoint, and its average.
        group_by: a column of `evaluate`, or an entry of the batch, whose groups are scored too. Default: the run's.
        precision: fp32, bf16 or fp16. Default: the run's, or the launcher's.
        workers: loader processes.
        collate_fn: makes a batch from a list of samples, in place of the dataset's `collate`.
        accelerator: gives the device, precision and processes. Default: one that is built for the call.

    Example:
        >>> import torch, accel_train as at
        >>> task = at.Supervised(torch.nn.Identity(), torch.nn.functional.l1_loss)
        >>> at.evaluate(task, [(1.0, 1.0), (2.0, 3.0), (4.0, 6.0)], batch_size=2)
        {'val/loss': 1.0}
    """
    options = {"eval_batch_size": batch_size, "group_by": group_by, "precision": precision, "workers": workers}
    with undisturbed(torch.device("cpu")):
        loaded = open_task(task_or_run, best, ema, options, accelerator)
        return with_step(loaded, score(loaded, data, collate_fn).metrics)


def predict(
    task_or_run: Task | str | os.PathLike[str],
    data: Any = None,
    *,
    batch_size: int | None = None,
    out: str | os.PathLike[str] | None = None,
    best: bool = False,
    ema: bool = False,
    precision: str | None = None,
    workers: int = 0,
    collate_fn: _Collate | None = None,
    accelerator: Accelerator | None = None,
) -> Any:
    """What the Task's `predict` gives for each sample, in dataset order on the CPU. Every process must call this.

    Args:
        task_or_run: a Task, which is left as it was; or a Run, a run's folder or a checkpoint.
        data: a dataset, or a dict of them by name, for which a dict is returned. Default: the run's `val_data`.
        batch_size: samples per forward pass. Default: the run's, or 32.
        out: a new or empty folder. The outputs then go there in bounded memory, and the files' paths are returned.
        best, ema: take the run's best checkpoint, and its average.
        precision, workers, collate_fn, accelerator: as for `evaluate`.

    Example:
        >>> import torch, accel_train as at
        >>> task = at.Supervised(torch.nn.ReLU(), torch.nn.functional.l1_loss)
        >>> at.predict(task, [(x, x) for x in torch.tensor([-1.0, 2.0, 3.0])], batch_size=2)
        tensor([0., 2., 3.])
    """
    options = {"eval_batch_size": batch_size, "precision": precision, "workers": workers}
    with undisturbed(torch.device("cpu")):
        return apply(open_task(task_or_run, best, ema, options, accelerator), data, collate_fn, out)


def score(loaded: LoadedTask, data: Any = None, collate: _Collate | None = None) -> Evaluation:
    sets = loaded.sets(data)
    with loaded.on_device():
        return Evaluator(loaded.task, loaded.one_pass("scoring", collate), Scoring.of(loaded.config)).run(sets)


def with_step(loaded: LoadedTask, metrics: dict[str, float]) -> dict[str, float]:
    return metrics if loaded.checkpoint is None else {"step": loaded.checkpoint.manifest.step, **metrics}


def apply(loaded: LoadedTask, data: Any, collate: _Collate | None, out: str | os.PathLike[str] | None) -> Any:
    """Each of several sets gets a folder inside `out`."""
    folder = None if out is None else Path(out).expanduser()
    if folder is not None:
        loaded.distributed.on_main(lambda: check_is_free(folder))
    sets = {prefix.partition("/")[2]: dataset for prefix, dataset in loaded.sets(data).items()}
    task, one_pass = loaded.task, loaded.one_pass("predicting", collate)
    with loaded.on_device():
        results = {
            name: predict_into(folder / name, task, one_pass, dataset)
            if folder
            else predict_all(task, one_pass, dataset)
            for name, dataset in sets.items()
        }
    return results.get("", results)
