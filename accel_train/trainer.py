"""The Trainer puts the thin modules together."""

from __future__ import annotations

import atexit
import dataclasses
import itertools
import os
import time
import weakref
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from accel_train.config.settings import TrainConfig
from accel_train.data.loader import check_dataset
from accel_train.errors import InputError, require
from accel_train.evaluation.scores import named_sets
from accel_train.reporting.runs import Run
from accel_train.runtime.compiling import compile_backend
from accel_train.runtime.processes import Processes
from accel_train.task import Task
from accel_train.training.session import Session
from accel_train.training.state import Engine


class Trainer:
    """Trains a Task on a map-style dataset, or continues the run in `config.run_dir`.

    `val_data` is a dataset or a dict of named ones. With several processes, each builds the same Trainer and calls
    the same methods.
    """

    def __init__(
        self,
        task: Task,
        train_data: Any,
        config: TrainConfig,
        *,
        val_data: Any = None,
        accelerator: Accelerator | None = None,
    ) -> None:
        if not isinstance(task, Task):
            raise InputError(f"{type(task).__name__} is not a Task. Subclass Task, or use Supervised(model, loss_fn).")
        check_dataset(train_data, "train_data")
        self.task, self._data, self._sets = task, train_data, named_sets(val_data)
        self.config = config = dataclasses.replace(config)
        if config.best_metric and not self._sets:
            raise InputError(f"best_metric is {config.best_metric}, but there is no val_data to measure it on")
        if config.best_metric and not config.best_metric.startswith(prefixes := tuple(f"{p}/" for p in self._sets)):
            raise InputError(f"best_metric must start with {' or '.join(prefixes)}, not be {config.best_metric!r}")
        if config.tensorboard:
            require("tensorboard", "tensorboard")
        self._processes = processes = Processes(accelerator, config.precision)
        self.accelerator = processes.accelerator
        if self.accelerator.gradient_accumulation_steps != 1:
            raise InputError("leave gradient_accumulation_steps at 1: it follows from batch_size and micro_batch_size")
        compile_backend(config, processes)
        self.run_dir = config.run_dir = processes.on_main(lambda: _choose_folder(config.run_dir, task))
        self._engine: Engine | None = None
        self._is_spoilt = False
        self._live: Any = lambda: None

    def fit(self) -> Run:
        """Train to the end, or to `stop_after`."""
        for _ in self.steps():
            pass
        return Run(self.run_dir)

    def steps(self) -> Iterator[int]:
        """Train, yielding the number of finished steps after each. Leaving the loop early saves the run."""
        _close(self._live)
        steps = self._steps()
        self._live = weakref.ref(steps)
        atexit.register(_close, self._live)  # while there is still an interpreter to save with
        return steps

    def _steps(self) -> Generator[int, None, None]:
        config = dataclasses.replace(self.config, run_dir=self.run_dir)
        inputs = self.task, self._data, self._sets, config, self._processes
        self._session = session = Session(*inputs, self._engine, self._is_spoilt)
        self._engine, steps = None, session.steps()
        try:
            while True:
                with self._processes.active():
                    step = next(steps, None)
                if step is None:
                    return
                yield step
        finally:
            del self._session  # and with it the writer's copy of the state
            try:
                with self._processes.active():
                    steps.close()
            finally:
                self._engine = session.engine if session.is_whole else None
                self._is_spoilt = session.is_spoilt and not session.is_whole


def _close(reference: Any) -> None:
    if (steps := reference()) is not None:
        steps.close()


def _choose_folder(run_dir: Path | str | None, task: Task) -> Path:
    stem = Path(run_dir or Path("runs", type(task).__name__.lower())).absolute()
    if (sweep := os.environ.get("WANDB_SWEEP_ID")) and (trial := os.environ.get("WANDB_RUN_ID")):
        return stem if stem.name == trial else stem.with_name(f"{stem.name}-{sweep}") / trial
    if run_dir:
        return stem
    names = (Path(f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}") for _ in itertools.count())
    return next(path for path in names if not path.exists())
