"""Where a run's numbers and pictures go: the progress bar, metrics.jsonl, previews/ and any trackers."""

from __future__ import annotations

import importlib.util
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from tqdm import tqdm

from accel_train.checkpoint.folder import RunFolder
from accel_train.config.files import dump_config
from accel_train.config.settings import TrainConfig, WandbOptions
from accel_train.evaluation.scores import Evaluation
from accel_train.reporting import history
from accel_train.reporting.previews import Mesh, write_obj, write_png
from accel_train.reporting.trackers import TensorBoard, UsersOwn, Wandb, wandb_run_id
from accel_train.runtime.console import in_notebook, say, warn

_BAR = "{n}/{total} |{bar:12}| {elapsed}<{remaining}{postfix}"


class Tracking:
    """The main process's output. Nothing is written before `start`, so refused input leaves no folder behind."""

    def __init__(self, folder: RunFolder, config: TrainConfig, samples: int, step: int, wandb_id: str | None) -> None:
        self.folder, self.config, self.samples, self.first_step, self.wandb_id = folder, config, samples, step, wandb_id
        self.total_steps = config.total_steps(samples)
        self._trackers: dict[str, Any] = {}
        self._reported: set[str] = set()
        self._bar: Any = None
        self._inline: dict[str, Any] = {}

    def start(self, resolved: dict[str, Any], is_resumed: bool, accelerator: Accelerator) -> None:
        config, folder = self.config, self.folder
        folder.write_text(folder.config_file, dump_config(resolved))
        history.cut_after(folder.metrics_file, self.first_step if is_resumed else -1)
        if config.wandb:
            project = config.wandb if isinstance(config.wandb, str) else None
            options = config.wandb if isinstance(config.wandb, WandbOptions) else WandbOptions(project)
            run_id = self.wandb_id = wandb_run_id(folder.path, self.wandb_id)
            self._open("W&B", lambda: Wandb(options, folder.path, run_id, resolved))
        if config.tensorboard:
            self._open("TensorBoard", lambda: TensorBoard(folder.path, self.first_step + is_resumed))
        if accelerator.trackers:
            self._trackers["the Accelerator's tracker"] = UsersOwn(accelerator)
        bar: Any = tqdm
        if in_notebook() and importlib.util.find_spec("ipywidgets"):
            bar = importlib.import_module("tqdm.notebook").tqdm
        if in_notebook() or sys.stderr.isatty():
            style = {"bar_format": _BAR, "dynamic_ncols": True} if bar is tqdm else {"unit": "step"}
            self._bar = bar(total=self.total_steps, initial=self.first_step, **style)

    def _open(self, name: str, build: Callable[[], Any]) -> None:
        try:
            self._trackers[name] = build()
        except Exception as error:
            warn(f"{name} could not start, and training goes on without it: {type(error).__name__}: {error}")

    def tell_trackers(self, method: str, *args: Any) -> None:
        """A tracker's failure is reported, and never ends training."""
        for name, tracker in self._trackers.items():
            try:
                getattr(tracker, method, lambda *_: None)(*args)
            except Exception as error:
                message = f"{name} failed to {method.replace('_', ' ')}: {type(error).__name__}: {error}"
                if message not in self._reported:
                    warn(message)
                self._reported.add(message)

    def advance(self) -> None:
        if self._bar is not None:
            self._bar.update()

    def _axes(self, step: int) -> dict[str, Any]:
        samples = step * self.config.batch_size
        return {"step": step, "epoch": samples / self.samples, "samples": samples}

    def log(self, step: int, values: dict[str, float], is_evaluation: bool = False) -> None:
        history.append(self.folder.metrics_file, {"step": step, **values})
        self.tell_trackers("log", self._axes(step) | values)
        shown = {
            key: value
            for key, value in values.items()
            if key != "train/samples" and (value or key != "train/skipped_steps")
        }
        text = "  ".join(f"{re.sub('^(train|perf)/', '', key)} {value:.4g}" for key, value in shown.items())
        if self._bar is None or is_evaluation:
            say(f"step {step}/{self.total_steps}  {text}")
        else:
            self._bar.set_postfix_str(text)

    def log_evaluation(self, step: int, evaluation: Evaluation) -> None:
        self.log(step, evaluation.metrics, is_evaluation=True)
        files = {name: self._write_preview(step, name, item) for name, item in evaluation.previews.items()}
        self.tell_trackers("log_media", self._axes(step), evaluation, files)
        if in_notebook():
            from IPython.display import Image, display

            for name, picture in ((name, Image(str(path))) for name, path in files.items() if path.suffix == ".png"):
                if self._inline.get(name):
                    self._inline[name].update(picture)
                else:
                    self._inline[name] = display(picture, display_id=True)

    def _write_preview(self, step: int, name: str, item: Any) -> Path:
        stem = re.sub(r"[^\w.-]+", "-", name.removeprefix("val/"))
        path = self.folder.path / "previews" / f"step-{step:08d}-{stem}.{'obj' if isinstance(item, Mesh) else 'png'}"
        path.parent.mkdir(exist_ok=True)
        (write_obj if isinstance(item, Mesh) else write_png)(path, item)
        return path

    def close(self, failed: bool) -> None:
        if self._bar is not None:
            self._bar.close()
        self.tell_trackers("finish", failed)
