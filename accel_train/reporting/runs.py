"""Runs that have been trained: their history, their checkpoints, and the Task that they hold."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from accel_train.checkpoint import format
from accel_train.checkpoint.folder import RunFolder, find_checkpoint
from accel_train.checkpoint.state import restore_module
from accel_train.config.files import read_config
from accel_train.config.specs import build, is_opaque
from accel_train.errors import InputError, require, suggest
from accel_train.reporting import history
from accel_train.runtime.console import Rows, Tabular, in_notebook
from accel_train.task import Task


class Run(Tabular):
    """A run's folder, as `fit()` returns it and as `Run(path)` opens it later. It reads the folder on each use."""

    def __init__(self, run_dir: str | os.PathLike[str]) -> None:
        self._folder = RunFolder(run_dir)
        self.run_dir = self._folder.path
        if not self._folder.is_run():
            raise InputError(f"{run_dir} is not a run of accel_train. Give the folder that was its run_dir.")

    @property
    def config(self) -> dict[str, Any]:
        """The resolved settings."""
        return read_config(str(self._folder.config_file)) if self._folder.config_file.exists() else {}

    @property
    def history(self) -> list[dict[str, Any]]:
        """One dict for each logged step, ready for `pandas.DataFrame`."""
        steps: dict[int, dict[str, Any]] = {}
        for row in history.read(self._folder.metrics_file):
            steps.setdefault(row["step"], {}).update(row)
        return list(steps.values())

    @property
    def metrics(self) -> dict[str, Any]:
        """The latest value of every key."""
        return {key: value for row in self.history for key, value in row.items()}

    @property
    def step(self) -> int:
        """The step of the newest checkpoint."""
        return max(self._folder.checkpoints(), default=0)

    @property
    def last_checkpoint(self) -> Path | None:
        return self._folder.checkpoints().get(self.step)

    @property
    def best_checkpoint(self) -> Path | None:
        """The checkpoint that the config's `best_metric` chose, if it has one."""
        best = format.read_manifest(last).get("best") if (last := self.last_checkpoint) else None
        return self._folder.checkpoints().get(best["step"]) if best else None

    def plot(self, keys: str | Sequence[str] | None = None) -> Any:
        """Draw these keys against the step, by default the loss and every evaluation. Returns the figure."""
        return plot_runs([self], keys)

    def _table(self) -> tuple[list[str], Rows]:
        scores = [[k, f"{v:.5g}"] for k, v in self.metrics.items() if _is_headline(k) and v is not None]
        return ["run", str(self.run_dir)], [["step", self.step], *scores]


def _is_headline(key: str) -> bool:
    return key == "train/loss" or key.startswith("val/")


def plot_runs(runs: Iterable[Run | str | os.PathLike[str]], keys: str | Sequence[str] | None = None) -> Any:
    """Compare runs in one matplotlib figure, with a panel for each key. A key's baseline is drawn dashed."""
    pyplot = require("matplotlib.pyplot", "notebook")
    opened = [run if isinstance(run, Run) else Run(run) for run in runs]
    histories = [run.history for run in opened]
    known = list(dict.fromkeys(key for rows in histories for row in rows for key in row))
    keys = [keys] if isinstance(keys, str) else keys
    keys = keys or [key for key in known if _is_headline(key) and not key.endswith("_baseline")] or ["train/loss"]
    for key in set(keys) - set(known):
        raise InputError(f"no run has logged {key!r}. {suggest(key, known)}")
    names = [run.run_dir.name for run in opened]
    names = names if len(set(names)) == len(names) else [str(run.run_dir) for run in opened]
    columns = min(len(keys), 3)
    lines = -(-len(keys) // columns)
    figure = pyplot.figure(figsize=(4 * columns, 3 * lines), layout="constrained")
    for position, key in enumerate(keys, 1):
        ax = figure.add_subplot(lines, columns, position, xlabel="step")
        ax.set_title(key, parse_math=False)
        for index, rows in enumerate(histories):
            for name, style in ((key, ".-"), (f"{key}_baseline", "--")):
                if points := [(row["step"], row[name]) for row in rows if row.get(name) is not None]:
                    ax.plot(*zip(*points, strict=True), style, color=f"C{index}", markersize=3)
    if len(opened) > 1:
        handles = [pyplot.Line2D([], [], color=f"C{index}") for index in range(len(opened))]
        for text in figure.axes[0].legend(handles, names).get_texts():
            text.set_parse_math(False)
    if in_notebook():
        pyplot.close(figure)  # or it would show twice
    return figure


def load(path: str | os.PathLike[str], task: Task | None = None, *, best: bool = False) -> Task:
    """The trained Task of a checkpoint, or of a run's newest or `best` one, in eval mode.

    It is rebuilt on the CPU if its class can be imported and its arguments were plain values. Otherwise pass `task`.
    """
    checkpoint = find_checkpoint(path, best)
    contents = format.read(checkpoint)
    task = rebuild_task(contents.manifest.get("task"), checkpoint) if task is None else task
    restore(contents, task)
    return task.eval()


def rebuild_task(spec: Any, checkpoint: Path) -> Task:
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
    restore_module(contents, task)
    device = next(task.parameters(), torch.empty(0)).device
    scheduled = contents.manifest.get("scheduled", {})
    getattr(task, "scheduled", {}).update({n: torch.tensor(value, device=device) for n, value in scheduled.items()})
