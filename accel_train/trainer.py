"""The Trainer, and its loop."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import os
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from accel_train.checkpoint.opening import folder_to_read, folder_to_write
from accel_train.config.settings import TrainConfig, changed
from accel_train.data.datasets import IndexedDataset, check_dataset, check_kind, is_stream, named_sets
from accel_train.errors import InputError, require
from accel_train.reporting import history
from accel_train.reporting.runs import Run
from accel_train.retracing.branch import branch
from accel_train.retracing.check import check
from accel_train.retracing.copies import TaskCopies
from accel_train.retracing.findings import Findings
from accel_train.retracing.replay import Replay, replay
from accel_train.retracing.stepping import Template
from accel_train.runtime.compiling import compile_backend
from accel_train.runtime.console import in_notebook
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.stores import is_url
from accel_train.task import Task
from accel_train.training.job import Job
from accel_train.training.recovery import restore_or_start
from accel_train.training.session import Session, claim_run, has_work, open_session
from accel_train.training.state import RunState
from accel_train.training.step import take_step

_Steps = Generator[int, None, None]


class Trainer:
    """Trains a Task, or continues the run that is in `config.run_dir`.

    With several processes, each builds the same Trainer and calls the same methods.

    Args:
        task: what to train.
        train_data: anything with `__len__` and `__getitem__`, or any other iterable of samples.
        config: how to train. The Trainer keeps a copy.
        val_data: a dataset to evaluate on, or a dict of them by name.
        accelerator: your own, with its accumulation left at 1. Default: one that is built from the config.
        collate_fn: makes a batch from a list of samples, in training and evaluation, in place of a dataset's `collate`.

    Example:
        >>> import torch, accel_train as at
        >>> pairs = [(x, 2 * x) for x in torch.linspace(-1, 1, 32)[:, None]]
        >>> task = at.Supervised(torch.nn.Linear(1, 1), torch.nn.functional.mse_loss)
        >>> trainer = at.Trainer(task, pairs, at.TrainConfig(run_dir="runs/double", steps=200, lr=0.1))
        >>> trainer.fit().step
        200
        >>> round(task.model.weight.item(), 2)
        2.0
    """

    def __init__(
        self,
        task: Task,
        train_data: Any,
        config: TrainConfig,
        *,
        val_data: Any = None,
        accelerator: Accelerator | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        if not isinstance(task, Task):
            raise InputError(f"{type(task).__name__} is not a Task. Subclass Task, or use Supervised(model, loss_fn).")
        self.task = task
        check_kind(train_data, "train_data")
        config = dataclasses.replace(config)  # checks it again, in case a field was assigned to
        self._distributed = Distributed(accelerator, config.precision)
        if is_stream(train_data):
            _refuse_epochs(config)
        else:
            check_dataset(train_data, "train_data", self._distributed)
        self._train_data, self._collate = train_data, collate_fn
        self._val_sets = named_sets(val_data, self._distributed)
        _check_config(config, self._val_sets)
        self.accelerator = self._distributed.accelerator
        if self.accelerator.gradient_accumulation_steps != 1:
            raise InputError("leave gradient_accumulation_steps at 1: it follows from batch_size and micro_batch_size")
        compile_backend(config.compile, self._distributed)
        self.run_dir = self._distributed.on_main(lambda: _choose_folder(config.run_dir, task))
        self._folder = folder_to_write(self.run_dir)
        self.config = dataclasses.replace(config, run_dir=self.run_dir)
        self._further_arguments: dict[str, Any] = {
            "val_data": val_data,
            "accelerator": accelerator,
            "collate_fn": collate_fn,
        }
        self._copies = TaskCopies(task)
        self._state: RunState | None = None
        self._session: Session | None = None
        self._open_loop: weakref.ref[_Steps] | None = None

    def fit(self) -> Run:
        """Train to the end, or to `stop_after`."""
        for _ in self.steps():
            pass
        return Run._in(self._folder if self._distributed.is_main else folder_to_read(self.run_dir))

    def steps(self) -> Iterator[int]:
        """Train, yielding the number of finished steps after each. Leaving the loop early saves the run."""
        _close(self._open_loop)
        steps = _with_active(self._distributed, self._loop())
        self._open_loop = weakref.ref(steps)
        atexit.register(_close, self._open_loop)  # while there is still an interpreter to save with
        return steps

    def log(self, values: Mapping[str, Any]) -> None:
        """Add your own numbers to the current step's row, under these very keys. Only the main process's are kept.

        Within `steps()` they also go to the trackers. After it they go to metrics.jsonl alone.
        """
        numbers = history.as_numbers(values)
        if not numbers:
            return
        if self._session is not None:
            self._session.log_users(numbers)
        elif self._state is None or self._state.saved_step is None:
            raise InputError("log() needs a step to add its numbers to. Call it within steps(), or after fit().")
        elif self._distributed.is_main:
            with self._folder.claim():
                history.append(self._folder.metrics_file, {"step": self._state.step, **numbers})
                self._folder.flush()

    def check(self) -> Findings:
        """Try the promises in a few steps, on copies of the Task. Prints a table, which is true if all of them hold."""
        findings = check(self._template())
        if not in_notebook():
            self._distributed.say(str(findings))
        return findings

    def replay(self, step: int, *, save_batch: str | os.PathLike[str] | None = None) -> Replay:
        """Take a step of the run in `run_dir` again, on a copy of the Task, and return an account of it."""
        return replay(self._template(), step, None if save_batch is None else Path(save_batch).expanduser())

    def branch(self, run_dir: str | os.PathLike[str], step: int, **changes: Any) -> Trainer:
        """Make `run_dir` a run that stands at this step of ours. Returns its Trainer, which has a copy of the Task.

        `changes` are the config keys that differ from that step on.
        """
        config = changed(self.config, {"run_dir": run_dir, "stop_after": None, **changes})
        task = self._copies.new(needs_starting_weights=False)
        trainer = Trainer(task, self._train_data, config, **self._further_arguments)
        branch(self._template(), step, trainer.config)
        return trainer

    def _template(self) -> Template:
        return Template(self._job(), self._copies.new)

    @contextlib.contextmanager
    def _open_session(self, state: RunState) -> Iterator[Session]:
        try:
            with open_session(state) as self._session:
                yield self._session
        finally:
            self._session = None

    def _job(self) -> Job:
        folder = self._folder if self._folder.location == self.run_dir else folder_to_write(self.run_dir)
        config = dataclasses.replace(self.config, run_dir=folder.shown)  # which leaves a URL's secrets out
        return Job(self.task, self._train_data, self._val_sets, config, self._distributed, folder, self._collate)

    def _loop(self) -> _Steps:
        job = self._job()
        self._copies.note_training()
        with claim_run(job):
            state = self._state = restore_or_start(job, self._state)
            if not has_work(state):
                return
            with self._open_session(state) as session:  # saves at the end, also after a signal or a failure
                while state.stop is None:
                    if not state.due.evaluation:  # or the last start ended within it
                        take_step(state, session.next_batch())
                        session.note_step()
                    if state.due.log:
                        session.log()
                    if state.due.evaluation:
                        session.evaluate()  # which first writes a checkpoint that is due
                    yield state.step
                    if not session.should_stop() and state.due.save:
                        session.saver.save_in_background()


def _with_active(distributed: Distributed, steps: _Steps) -> _Steps:
    """The same steps, with our Accelerator's state in place while they run and not while the caller's code does."""
    try:
        while True:
            with distributed.active():
                step = next(steps, None)
            if step is None:
                return
            yield step
    finally:
        with distributed.active():
            steps.close()


def _close(loop: weakref.ref[_Steps] | None) -> None:
    if loop is not None and (steps := loop()) is not None:
        steps.close()


def _refuse_epochs(config: TrainConfig) -> None:
    config.total_steps(None)
    for key in ("eval_every", "save_every"):
        if getattr(config, f"{key}_epochs"):
            raise InputError(f"train_data is only iterable, so the length of an epoch is unknown. Give {key} instead.")


def _check_config(config: TrainConfig, val_sets: dict[str, IndexedDataset]) -> None:
    if config.best_metric:
        prefixes = tuple(f"{prefix}/" for prefix in val_sets)
        if not prefixes:
            raise InputError(f"best_metric is {config.best_metric}, but there is no val_data to measure it on")
        if not config.best_metric.startswith(prefixes):
            raise InputError(f"best_metric must start with {' or '.join(prefixes)}, not be {config.best_metric!r}")
    if config.tensorboard:
        require("tensorboard", "tensorboard")


def _choose_folder(run_dir: Path | str | None, task: Task) -> Path | str:
    """The config's folder, or a fresh one under runs/. Each trial of a W&B sweep gets one of its own."""
    sweep, trial = os.environ.get("WANDB_SWEEP_ID"), os.environ.get("WANDB_RUN_ID")
    if is_url(run_dir):
        url = run_dir.rstrip("/")
        return f"{url}-{sweep}/{trial}" if sweep and trial and not url.endswith(f"/{trial}") else url
    stem = Path(run_dir or Path("runs", type(task).__name__.lower())).absolute()
    if sweep and trial:
        return stem if stem.name == trial else stem.with_name(f"{stem.name}-{sweep}") / trial
    if run_dir:
        return stem
    while True:
        fresh = Path(f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}")
        if not fresh.exists():
            return fresh
