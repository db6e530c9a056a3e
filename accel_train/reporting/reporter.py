"""Where a run's numbers and pictures go: the progress bar, metrics.jsonl, previews/ and any trackers."""

from __future__ import annotations

import importlib.util
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from accelerate import Accelerator
from tqdm import tqdm

from accel_train.checkpoint.folder import RunFolder
from accel_train.checkpoint.format import folder_name
from accel_train.checkpoint.manifest import Best
from accel_train.config.describing import JsonObject
from accel_train.config.files import dump_config
from accel_train.config.settings import TrainConfig, WandbOptions
from accel_train.data.clock import Clock
from accel_train.errors import InputError, abridged
from accel_train.evaluation.scores import Evaluation
from accel_train.evaluation.tables import csv_name, without_details, write_csv
from accel_train.reporting import history
from accel_train.reporting.history import Row
from accel_train.reporting.previews import write_previews
from accel_train.reporting.trackers import AcceleratorTrackers, Ending, TensorBoard, Tracker, Wandb, wandb_run_id
from accel_train.runtime.console import in_notebook, is_terminal, printable, say, warn
from accel_train.runtime.files import write_file

if TYPE_CHECKING:
    from IPython.display import DisplayHandle

_HIDDEN_IF_ZERO = r"train/(.+/)?skipped_steps|train/.+/weight_decay"
_BAR = "{n}/{total} |{bar:12}| {elapsed}<{remaining}{postfix}"


class SilentReporter:
    """The Reporter of every process but the main one, and of that one until its first step has passed."""

    wandb_id: str | None = None

    def advance(self) -> None:
        """A step is done."""

    def log(self, step: int, values: dict[str, float]) -> None:
        """A row of training's numbers."""

    def log_evaluation(self, step: int, evaluation: Evaluation) -> None:
        """An evaluation's numbers, previews and tables."""

    def log_users(self, step: int, values: dict[str, float]) -> None:
        """The caller's own numbers."""

    def log_best(self, best: Best) -> None:
        """The best score so far."""

    def upload(self, checkpoint: Path, best: Best) -> None:
        """The best weights of a finished run."""

    def close(self, ending: Ending) -> None:
        """The run has stopped."""


class Reporter(SilentReporter):
    """Building one writes config.yaml, and cuts metrics.jsonl back to `resumed_step`, or to nothing if that is None."""

    def __init__(
        self,
        folder: RunFolder,
        config: TrainConfig,
        stored_config: JsonObject,
        *,
        clock: Clock,
        resumed_step: int | None,
        owes_evaluation: bool,
        wandb_id: str | None,
        accelerator: Accelerator,
    ) -> None:
        self.folder, self.clock, self.total_steps = folder, clock, clock.total_steps
        self.wandb_id = wandb_id
        self._trackers: dict[str, Tracker] = {}
        self._reported: set[str] = set()
        self._own_keys = {"train/loss"}
        self._displayed: dict[str, DisplayHandle] = {}

        first_new_step = 0 if resumed_step is None else resumed_step + 1
        write_file(folder.config_file, dump_config(stored_config))
        if resumed_step is None and folder.metrics_file.exists():
            os.replace(folder.metrics_file, folder.path / "metrics-before-restart.jsonl")
        history.cut_after(folder.metrics_file, first_new_step - 1, with_its_scores=owes_evaluation)
        if config.wandb:
            run_id = self.wandb_id = wandb_run_id(folder.path, wandb_id)
            self._open("W&B", lambda: Wandb(_wandb_options(config), folder.path, run_id, stored_config))
        if config.tensorboard:
            self._open("TensorBoard", lambda: TensorBoard(folder.path, first_new_step))
        if accelerator.trackers:
            self._trackers["the Accelerator's tracker"] = AcceleratorTrackers(accelerator)
        folder.upload()
        self._bar = _progress_bar(resumed_step or 0, self.total_steps)

    def advance(self) -> None:
        if self._bar is not None:
            self._bar.update()

    def log(self, step: int, values: dict[str, float]) -> None:
        self._record(step, values)
        if self._bar is None:
            say(f"step {step}/{self.total_steps}  {_as_text(values)}")
        else:
            self._bar.set_postfix_str(_as_text(values))

    def log_evaluation(self, step: int, evaluation: Evaluation) -> None:
        self._record(step, evaluation.metrics)
        say(f"step {step}/{self.total_steps}  {_as_text(without_details(evaluation.metrics))}")
        for prefix, groups in evaluation.groups.items():
            say(f"{prefix}\n{groups}")
            write_csv(self.folder.path / "evaluations" / csv_name(folder_name(step), prefix, groups), groups)
        files = write_previews(self.folder.path / "previews", folder_name(step), evaluation.previews)
        self._call_trackers("log media", lambda tracker: tracker.log_media(self._axes(step), evaluation, files))
        for name, path in files.items():
            if path.suffix == ".png" and in_notebook():
                self._display(name, path)

    def log_users(self, step: int, values: dict[str, float]) -> None:
        if taken := sorted(values.keys() & self._own_keys):
            raise InputError(f"log(): the run itself logs {abridged(taken)}. Choose another key.")
        self._append(step, values)

    def log_best(self, best: Best) -> None:
        self._call_trackers("log best", lambda tracker: tracker.log_best(best))

    def upload(self, checkpoint: Path, best: Best) -> None:
        self._call_trackers("upload", lambda tracker: tracker.upload(checkpoint, best))

    def close(self, ending: Ending) -> None:
        if self._bar is not None:
            self._bar.close()
        self._call_trackers("finish", lambda tracker: tracker.finish(ending))

    def _record(self, step: int, values: dict[str, float]) -> None:
        self._own_keys.update(values)
        self._append(step, values)

    def _append(self, step: int, values: dict[str, float]) -> None:
        history.append(self.folder.metrics_file, {"step": step, **values})
        self._call_trackers("log", lambda tracker: tracker.log(self._axes(step) | values))

    def _axes(self, step: int) -> Row:
        return {"step": step, **self.clock.axes(step)}

    def _open(self, name: str, build: Callable[[], Tracker]) -> None:
        try:
            self._trackers[name] = build()
        except Exception as error:
            warn(f"{name} could not start, and training goes on without it: {type(error).__name__}: {error}")

    def _call_trackers(self, action: str, call: Callable[[Tracker], None]) -> None:
        """A tracker's failure is reported once, and never ends training."""
        for name, tracker in self._trackers.items():
            try:
                call(tracker)
            except Exception as error:
                message = f"{name} failed to {action}: {type(error).__name__}: {error}"
                if message not in self._reported:
                    warn(message)
                self._reported.add(message)

    def _display(self, name: str, path: Path) -> None:
        """Show a picture in the notebook, in place of its last one."""
        from IPython.display import Image, display

        if self._displayed.get(name):
            self._displayed[name].update(Image(str(path)))
        else:
            self._displayed[name] = display(Image(str(path)), display_id=True)


def _wandb_options(config: TrainConfig) -> WandbOptions:
    if isinstance(config.wandb, WandbOptions):
        return config.wandb
    return WandbOptions(project=config.wandb if isinstance(config.wandb, str) else None)


def _progress_bar(step: int, total_steps: int) -> tqdm | None:
    """None where the output goes to a file."""
    if in_notebook() and importlib.util.find_spec("ipywidgets"):
        from tqdm.notebook import tqdm as widget

        return widget(total=total_steps, initial=step, unit="step")
    if in_notebook() or is_terminal():
        return tqdm(total=total_steps, initial=step, bar_format=_BAR, dynamic_ncols=True)
    return None


def _as_text(values: dict[str, float]) -> str:
    shown = {key: value for key, value in values.items() if value != 0 or not re.fullmatch(_HIDDEN_IF_ZERO, key)}
    shown.pop("train/samples", None)
    return printable("  ".join(f"{re.sub('^(train|perf)/', '', key)} {value:.4g}" for key, value in shown.items()))
