"""Where a run's numbers and pictures go: the progress bar, metrics.jsonl, previews/ and any trackers."""

from __future__ import annotations

import functools
import importlib.util
import itertools
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accelerate import Accelerator
from tqdm import tqdm

from accel_train.checkpoint.folder import RunFolder
from accel_train.checkpoint.format import folder_name
from accel_train.checkpoint.manifest import Best
from accel_train.checkpoint.pieces import join_pieces
from accel_train.config.files import dump_config
from accel_train.errors import InputError, abridged
from accel_train.evaluation.scores import Evaluation
from accel_train.evaluation.tables import csv_name, without_details, write_csv
from accel_train.reporting import history
from accel_train.reporting.history import Row
from accel_train.reporting.logged import Logged
from accel_train.reporting.previews import write_previews
from accel_train.reporting.trackers import AcceleratorTrackers, Ending, TensorBoard, Tracker
from accel_train.reporting.wandb_run import Wandb
from accel_train.runtime.console import in_notebook, is_terminal, printable, say, warn, warn_once
from accel_train.runtime.files import write_file

if TYPE_CHECKING:
    from IPython.display import DisplayHandle

    from accel_train.train.state import TrainState

_HIDDEN_IF_ZERO = r"train/(.+/)?skipped_steps|train/.+/weight_decay"
_BAR = "{n}/{total} |{bar:12}| {elapsed}<{remaining}{postfix}"


class SilentReporter:
    """The Reporter of every process but the main one, and of that one between starts."""

    def start_writing(self, owes_evaluation: bool) -> None:
        """The start has shown that it can train."""

    def advance(self) -> None:
        """A step is done."""

    def log(self, step: int, values: dict[str, float]) -> None:
        """A row of training's numbers."""

    def log_evaluation(self, step: int, evaluation: Evaluation) -> None:
        """An evaluation's numbers, previews and tables."""

    def log_users(self, step: int, logged: Logged) -> None:
        """The caller's own values."""

    def log_best(self, best: Best) -> None:
        """The best score so far."""

    def upload(self, checkpoint: Path, best: Best) -> None:
        """The best weights of a finished run."""

    def close(self, ending: Ending) -> None:
        """The run has stopped."""


class Reporter(SilentReporter):
    """Building one opens W&B's run, which the Task may use from its first step on. The folder stays as it is."""

    def __init__(
        self, folder: RunFolder, state: TrainState, resumed_step: int | None, accelerator: Accelerator
    ) -> None:
        self.folder, self.clock, self.total_steps = folder, state.clock, state.total_steps
        self._state, self._resumed_step, self._accelerator = state, resumed_step, accelerator
        self._first_step = 0 if resumed_step is None else resumed_step + 1
        self._trackers: dict[str, Tracker] = {}
        self._reported: set[str] = set()
        self._own_keys = {"train/loss"}
        self._displayed: dict[str, DisplayHandle] = {}
        self._bar: tqdm | None = None
        if state.config.wandb:
            self._open("W&B", lambda: Wandb(state.config, folder, state.described(), state.wandb_id, self._first_step))

    def start_writing(self, owes_evaluation: bool) -> None:
        """Write config.yaml, and cut metrics.jsonl back to the resumed step, or to nothing if there is none."""
        folder, state = self.folder, self._state
        write_file(folder.config_file, dump_config(state.stored_config()))
        join_pieces(folder.metrics_file)
        if self._resumed_step is None and folder.metrics_file.exists():
            os.replace(folder.metrics_file, folder.path / "metrics-before-restart.jsonl")
        history.cut_after(folder.metrics_file, self._first_step - 1, with_its_scores=owes_evaluation)
        if wandb := self._wandb:
            state.wandb_id = wandb.note_id()
            self._try("W&B", "log", lambda: wandb.catch_up(self._axes))
        if state.config.tensorboard:
            self._open("TensorBoard", lambda: TensorBoard(folder.path, self._first_step))
        if self._accelerator.trackers:
            self._trackers["the Accelerator's tracker"] = AcceleratorTrackers(self._accelerator, wandb and wandb.run)
        folder.upload()
        self._bar = _progress_bar(self._resumed_step or 0, self.total_steps)

    @property
    def _wandb(self) -> Wandb | None:
        return next((tracker for tracker in self._trackers.values() if isinstance(tracker, Wandb)), None)

    def advance(self) -> None:
        if self._bar is not None:
            self._bar.update()
        self._call_trackers("log", lambda tracker: tracker.advance())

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
        self._show(step, folder_name(step), evaluation.previews)
        self._call_trackers("log tables", lambda tracker: tracker.log_tables(self._axes(step), evaluation))

    def log_users(self, step: int, logged: Logged) -> None:
        if taken := sorted(self._own_keys.intersection(itertools.chain(*logged))):
            raise InputError(f"log(): the run itself logs {abridged(taken)}. Choose another key.")
        if logged.numbers:
            self._append(step, logged.numbers)
        self._show(step, _users_lead(step), logged.media)
        if logged.for_wandb and (wandb := self._wandb):
            self._try("W&B", "log media", lambda: wandb.log_media(self._axes(step), logged.for_wandb, {}))
        else:
            _tell_of_dropped(logged)

    def _show(self, step: int, lead: str, media: Mapping[str, Any]) -> None:
        files = write_previews(self.folder.path / "previews", lead, media)
        if files:
            self._call_trackers("log media", lambda tracker: tracker.log_media(self._axes(step), media, files))
        for name, path in files.items():
            if path.suffix == ".png" and in_notebook():
                self._display(name, path)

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
        for name, tracker in self._trackers.items():
            self._try(name, action, functools.partial(call, tracker))

    def _try(self, name: str, action: str, call: Callable[[], None]) -> None:
        """A tracker's failure is reported once, and never ends training."""
        try:
            call()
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


def log_afterwards(folder: RunFolder, step: int, logged: Logged) -> None:
    """Add the caller's values to a run that has stopped."""
    with folder.claim():
        join_pieces(folder.metrics_file)
        if logged.numbers:
            history.append(folder.metrics_file, {"step": step, **logged.numbers})
        write_previews(folder.path / "previews", _users_lead(step), logged.media)
        folder.flush()
    _tell_of_dropped(logged)


def _users_lead(step: int) -> str:
    return f"{folder_name(step)}-log"


def _tell_of_dropped(logged: Logged) -> None:
    if logged.for_wandb:
        warn_once(f"log(): {abridged(logged.for_wandb)} is W&B's own, and is not kept while the Trainer has no W&B run")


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
