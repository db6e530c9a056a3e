"""Runs that have been trained: their history and checkpoints, and plots that compare them."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from accel_train.checkpoint.folder import RunFolder, retrying
from accel_train.checkpoint.manifest import Manifest, Origin
from accel_train.checkpoint.opening import folder_to_read
from accel_train.config.describing import JsonObject
from accel_train.config.files import read_config
from accel_train.errors import InputError, require, suggest
from accel_train.evaluation.tables import without_details
from accel_train.reporting import history
from accel_train.reporting.history import Row
from accel_train.runtime.console import Rows, Tabular, in_notebook

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MARKERS = 2000  # at most, on one curve


class Run(Tabular):
    """A run's folder, as `fit()` returns it and as `Run(path)` opens it later. It reads the folder on each use.

    Args:
        run_dir: the folder that the run was trained in, or its URL.

    Example:
        >>> import torch, accel_train as at
        >>> task = at.Supervised(torch.nn.Linear(2, 1), torch.nn.functional.mse_loss)
        >>> pairs = [(torch.ones(2), torch.ones(1))]
        >>> _ = at.Trainer(task, pairs, at.TrainConfig(run_dir="runs/first", steps=20, log_every=10)).fit()
        >>> [row["step"] for row in at.Run("runs/first").history]
        [10, 20]
    """

    def __init__(self, run_dir: str | os.PathLike[str]) -> None:
        self._folder = folder_to_read(run_dir)
        if not self._folder.is_run():
            raise InputError(f"{self._folder} is not a run of accel_train. Give the folder that was its run_dir.")
        self.run_dir = self._folder.location

    @classmethod
    def _in(cls, folder: RunFolder) -> Run:
        """With no look at the folder, which the machine of a process other than the main one may not have."""
        run = cls.__new__(cls)
        run._folder, run.run_dir = folder, folder.location
        return run

    def __fspath__(self) -> str:
        """So that a Run goes wherever a run's folder does."""
        return str(self.run_dir)

    @property
    def config(self) -> JsonObject:
        """The resolved settings."""
        self._folder.refresh()
        return read_config(str(self._folder.config_file)) if self._folder.config_file.exists() else {}

    @property
    def history(self) -> list[Row]:
        """One dict for each logged step, ready for `pandas.DataFrame`."""
        self._folder.refresh()
        steps: dict[int, Row] = {}
        for row in history.read(self._folder.metrics_file):
            steps.setdefault(row["step"], {}).update(row)
        return list(steps.values())

    @property
    def metrics(self) -> Row:
        """The latest value of every key."""
        self._folder.refresh()
        return history.latest(self._folder.metrics_file)

    @property
    def step(self) -> int:
        """The step of the newest checkpoint."""
        return max(self._folder.checkpoints(), default=0)

    @property
    def last_checkpoint(self) -> Path | None:
        return next(map(self._folder.fetched, reversed(self._folder.checkpoints().values())), None)

    @property
    def best_checkpoint(self) -> Path | None:
        """The checkpoint that the config's `best_metric` chose, if it has one."""
        return retrying(self._find_best)

    def _find_best(self) -> Path | None:
        checkpoints = self._folder.checkpoints()
        best = self._newest(checkpoints).best
        return self._folder.fetched(checkpoints[best.step]) if best and best.step in checkpoints else None

    @property
    def origin(self) -> Origin | None:
        """The `run` and the `step` that this one was branched from, or at which it took over that run's Task."""
        return retrying(lambda: self._newest(self._folder.checkpoints()).origin)

    def _newest(self, checkpoints: dict[int, Path]) -> Manifest:
        return self._folder.manifest(checkpoints[max(checkpoints)]) if checkpoints else Manifest(step=0)

    def plot(self, keys: str | Sequence[str] | None = None) -> Figure:
        """Draw these keys against the step, by default the loss and every evaluation. Returns the figure."""
        return plot_runs([self], keys)

    def _curves(self, is_wanted: Callable[[str], bool]) -> dict[str, np.ndarray]:
        self._folder.refresh()
        return history.curves(self._folder.metrics_file, is_wanted)

    def _table(self) -> tuple[list[str], Rows]:
        self._folder.refresh()
        step, rows = self.step, history.latest_rows(self._folder.metrics_file)
        scores = [
            [key, f"{row[key]:.5g}" + ("" if row["step"] == step else f" at step {row['step']}")]
            for key, row in without_details(rows).items()
            if _is_headline(key) and row[key] is not None
        ]
        return ["run", str(self._folder)], [["step", step], *map(list, origin_row(self.origin).items()), *scores]


def origin_row(origin: Origin | None) -> dict[str, str]:
    if origin is None:
        return {}
    return {"branched from" if origin.is_branch else "started from": f"step {origin.step} of {origin.run}"}


def _is_headline(key: str) -> bool:
    return key == "train/loss" or key.startswith("val/")


def plot_runs(runs: Iterable[Run | str | os.PathLike[str]], keys: str | Sequence[str] | None = None) -> Figure:
    """Compare runs in one matplotlib figure, with a panel for each key. A key's baseline is drawn dashed.

    Args:
        runs: Runs, or their folders.
        keys: logged keys, such as "val/iou". Default: the loss and every evaluation.

    Example:
        >>> import torch, accel_train as at
        >>> task = at.Supervised(torch.nn.Linear(2, 1), torch.nn.functional.mse_loss)
        >>> pairs = [(torch.ones(2), torch.ones(1))]
        >>> runs = [at.Trainer(task, pairs, at.TrainConfig(steps=5, lr=lr)).fit() for lr in (0.1, 0.01)]
        >>> at.plot_runs(runs, "train/loss").savefig("losses.png")
    """
    pyplot = require("matplotlib.pyplot", "notebook")
    opened = [run if isinstance(run, Run) else Run(run) for run in runs]
    keys = [keys] if isinstance(keys, str) else keys
    asked = {name for key in keys or () for name in (key, f"{key}_baseline")}
    curves = [run._curves(asked.__contains__ if asked else _is_headline) for run in opened]
    found = dict.fromkeys(key for each in curves for key in each)
    keys = keys or [key for key in without_details(found) if not key.endswith("_baseline")] or ["train/loss"]
    for key in set(keys) - set(found):
        raise InputError(f"no run has logged {key!r}. {suggest(key, [name for run in opened for name in run.metrics])}")
    names = [run._folder.path.name for run in opened]
    names = names if len(set(names)) == len(names) else [str(run._folder) for run in opened]
    origins = [run.origin for run in opened]
    names = [
        f"{name}\nfrom step {o.step} of {Path(o.run).name}" if o else name
        for name, o in zip(names, origins, strict=True)
    ]
    columns = min(len(keys), 3)
    lines = math.ceil(len(keys) / columns)
    figure = pyplot.figure(figsize=(4 * columns, 3 * lines), layout="constrained")
    for position, key in enumerate(keys, 1):
        ax = figure.add_subplot(lines, columns, position, xlabel="step")
        ax.set_title(key, parse_math=False)
        for index, each in enumerate(curves):
            for name, style in ((key, ".-"), (f"{key}_baseline", "--")):
                if name in each and (points := each[name][:, ~np.isnan(each[name][1])]).size:
                    ax.plot(*points, style, color=f"C{index}", markersize=3, markevery=points.shape[1] // _MARKERS + 1)
    if len(opened) > 1 or any(origins):
        handles = [pyplot.Line2D([], [], color=f"C{index}") for index in range(len(opened))]
        for text in figure.axes[0].legend(handles, names).get_texts():
            text.set_parse_math(False)
    if in_notebook():
        pyplot.close(figure)  # or it would show twice
    return figure
