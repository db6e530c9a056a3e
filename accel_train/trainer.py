"""The Trainer puts the thin modules together: when to step, report, evaluate, save and stop."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import itertools
import math
import os
import time
import weakref
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from accel_train.capture import Captured
from accel_train.checkpoint import format
from accel_train.checkpoint.folder import RunFolder
from accel_train.checkpoint.writer import Writer
from accel_train.config import TrainConfig
from accel_train.console import say, warn
from accel_train.engine import Engine
from accel_train.errors import InputError, require, suggest
from accel_train.evaluation import named_sets
from accel_train.interrupts import Interrupts, leave
from accel_train.ledger import MAX_PENDING_STEPS, TooManyFailures
from accel_train.loading import Loader, check_dataset
from accel_train.pace import Pace, profiling
from accel_train.preparation import compile_backend, tensor_float_32
from accel_train.processes import Processes
from accel_train.runs import Run
from accel_train.task import Task
from accel_train.tracking import Tracking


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
        if config.tensorboard:
            require("tensorboard", "tensorboard")
        self._processes = processes = Processes(accelerator, config.precision)
        self.accelerator = processes.accelerator
        if self.accelerator.gradient_accumulation_steps != 1:
            raise InputError("leave gradient_accumulation_steps at 1: it follows from batch_size and micro_batch_size")
        compile_backend(config, processes)
        self.run_dir = config.run_dir = processes.on_main(lambda: _choose_folder(config.run_dir, task))
        self._engine: Engine | None = None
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
        session = _Session(self).steps()
        try:
            while True:
                with self._processes.active():
                    step = next(session, None)
                if step is None:
                    return
                yield step
        finally:
            with self._processes.active():
                session.close()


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


class _Session:
    """One stretch of training, from taking the run's lock to giving it back."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.processes, self.sets = trainer, trainer._processes, trainer._sets
        self.config = dataclasses.replace(trainer.config, run_dir=trainer.run_dir)
        self.folder = RunFolder(trainer.run_dir)
        self.writer = Writer(self.folder, self.processes.is_main)
        self.tracking: Tracking | None = None
        self.saved_time = time.monotonic()
        self.is_between_steps = True

    def steps(self) -> Iterator[int]:
        processes, config = self.processes, self.config
        with contextlib.ExitStack() as stack:
            processes.on_main(lambda: stack.enter_context(self.folder.claim()))
            stack.enter_context(tensor_float_32(config.tf32, processes.device))
            engine = self._open()
            self.total = engine.optimization.total_steps
            stop = min(self.total, config.stop_after or self.total)
            if engine.steps_done >= stop and engine.steps_done == self.saved_step:
                why = "is finished" if stop == self.total else f"has reached stop_after ({stop})"
                self._say(f"{self.folder.path} {why}, at step {engine.steps_done}: nothing to do")
                self.trainer._engine = engine
                return
            interrupts = stack.enter_context(Interrupts())
            draws = engine.plan.draws(engine.steps_done, stop)
            loader = Loader(self.trainer._data, draws, processes.device, config.workers, config.channels_last)
            stack.enter_context(loader)
            stack.push(self._finish)
            try:
                yield from self._train(loader, stop, interrupts, stack)
            except Exception as error:
                self._rescue(error)
                raise

    def _open(self) -> Engine:
        """Continue from memory if that is at least as far as the folder, and from the newest checkpoint if not."""
        trainer = self.trainer
        path, self.damaged = self.processes.on_main(self.folder.newest_whole)
        saved = format.read(path) if path else None
        manifest = saved.manifest if saved else {}
        self.saved_step: int | None = manifest.get("step")
        engine, trainer._engine = trainer._engine, None
        same = engine is not None and engine.given == self.config and engine.steps_done >= (self.saved_step or 0)
        if engine is None or not same:
            engine = Engine(trainer.task, trainer._data, self.config, self.processes, saved)
        self.engine, self.wandb_id = engine, manifest.get("wandb_id")
        self.is_resumed = saved is not None or engine.steps_done > 0
        self.best = manifest.get("best")
        rule = {"metric": self.config.best_metric, "mode": self.config.best_mode or "min"}
        if self.best and (not rule.items() <= self.best.items() or self.best["step"] not in self.folder.checkpoints()):
            self.best = None
        self._say(engine.headline())
        return engine

    def _train(self, loader: Loader, stop: int, interrupts: Interrupts, stack: contextlib.ExitStack) -> Iterator[int]:
        engine, config, start = self.engine, self.config, self.engine.steps_done
        if self.is_resumed:
            self._say(f"resuming {self.folder.path} from step {start}")
        elif self.folder.metrics_file.exists():
            self._say(f"{self.folder.path} was stopped before its first checkpoint, so it starts from step 0")
        first_scores = engine.evaluator.run(self.sets, True) if config.eval_at_start and not self.is_resumed else None
        turns = len(engine.plan.turns)
        part: Any = Captured(engine.step, turns > 1) if config.cuda_graph else engine.step.part
        self.pace = Pace(loader, self.processes, config.batch_size, start)
        traced = profiling(self.folder.path / "profile", stop - start)
        tick = stack.enter_context(traced) if config.profile and self.processes.is_main else lambda: None
        signal = 0
        for step in range(start + 1, stop + 1):
            self._step(loader, turns, part)
            if step == start + 1:
                self._start(start, first_scores)
            tick()
            is_best = self._report(step)
            try:
                yield step
            except GeneratorExit:
                self._agree(0, leaving=True)
                self._save(wait=True)
                return
            signal, is_late, has_left = self._agree(interrupts.received)
            if signal or has_left or step == stop:
                break
            if is_best or is_late or _due(step, config.save_every) or _due(step, config.keep_every):
                self._save(wait=False)
        self._save(wait=True)
        if engine.steps_done < self.total:
            self._say(f"saved and stopped after step {engine.steps_done}; {self.folder.path} can be continued")
            if signal:
                raise leave(signal)

    def _step(self, loader: Loader, turns: int, part: Any) -> None:
        engine = self.engine
        self.writer.check()
        engine.check_frozen()
        if not engine.task.training:
            engine.task.train()
        engine.optimization.schedule(engine.steps_done)
        self.is_between_steps = False
        engine.ledger.pending.append((engine.steps_done + 1, engine.step.run(loader, turns, part)))
        engine.steps_done += 1
        self.is_between_steps = True

    def _start(self, step: int, first_scores: Any) -> None:
        """The first step has shown that the Task works, so begin to write."""
        engine = self.engine
        engine.ledger.settle()
        if self.processes.is_main:
            for name in self.config.schedules.keys() - {*engine.optimization.fields, *engine.task.scheduled.read}:
                warn(f"schedules.{name} is no field of the optimizer, and the Task's first step did not read it")
            self.folder.tidy(self.damaged)
            self.tracking = Tracking(self.folder, self.config, engine.samples, step, self.wandb_id)
            with self.pace.paused():
                self.tracking.start(engine.resolved_config(), self.is_resumed)
            self.wandb_id = self.tracking.wandb_id
            if first_scores and first_scores.metrics:
                self.tracking.log_evaluation(0, first_scores)

    def _report(self, step: int) -> bool:
        """Log and evaluate, if it is time. Returns whether the weights are the best so far."""
        engine, config, tracking = self.engine, self.config, self.tracking
        if tracking:
            tracking.advance()
        if _due(step, config.log_every) or step == self.total:
            seen = {"epoch": step * config.batch_size / engine.samples, "samples": step * config.batch_size}
            terms = engine.ledger.report()
            values = {
                f"train/{key}": value for key, value in (terms | engine.optimization.values | seen | terms).items()
            }
            values |= {f"perf/{key}": value for key, value in self.pace.report(step).items()}
            if tracking:
                tracking.log(step, values)
        elif len(engine.ledger.pending) >= MAX_PENDING_STEPS:
            engine.ledger.settle()
        if not self.sets or not (_due(step, config.eval_every) or step == self.total):
            return False
        engine.ledger.settle()
        with self.pace.paused():
            evaluation = engine.evaluator.run(self.sets, previews=True)
            if tracking:
                tracking.log_evaluation(step, evaluation)
        return self._note_best(step, evaluation.metrics)

    def _note_best(self, step: int, metrics: dict[str, float]) -> bool:
        metric, mode = self.config.best_metric, self.config.best_mode or "min"
        if metric is None:
            return False
        if metric not in metrics:
            raise InputError(f"best_metric: evaluation gives no {metric!r}. {suggest(metric, metrics)}")
        value, sign = metrics[metric], 1 if mode == "max" else -1
        if math.isnan(value) or (self.best and sign * value <= sign * self.best["value"]):
            return False
        self.best = {"metric": metric, "mode": mode, "step": step, "value": value}
        return True

    def _agree(self, signal: int, leaving: bool = False) -> Any:
        """Whether any process has had a signal, is due a timed save, or has left the loop."""
        minutes = self.config.save_every_minutes
        is_late = minutes is not None and time.monotonic() - self.saved_time >= 60 * minutes
        # A loop may be left by an exception on one process, while the others wait for it somewhere else.
        return self.processes.largest([signal, int(is_late), int(leaving)], timeout_s=60 if leaving else None)

    def _save(self, wait: bool, prune: bool = True) -> None:
        engine, config, best = self.engine, self.config, self.best
        if engine.steps_done != self.saved_step:
            engine.ledger.settle()
            snapshot = self.writer.snapshot(engine.contents(best=best, wandb_id=self.wandb_id))

            def clean_up() -> None:
                self.folder.prune(config.keep if prune else None, config.keep_every, [best and best["step"]])

            self.saved_step, self.saved_time = engine.steps_done, time.monotonic()
            if self.processes.is_main and not wait:
                self.writer.write_in_background(snapshot, clean_up)
            elif self.processes.count > 1 and wait:
                self.processes.on_main(lambda: self.writer.write(snapshot, clean_up))
            elif wait:
                self.writer.write(snapshot, clean_up)
        if wait:
            self.writer.wait()
            self.trainer._engine = engine

    def _rescue(self, error: Exception) -> None:
        """Save the last finished step, where the failure has left it whole and no other process is needed."""
        engine = self.engine
        if isinstance(error, TooManyFailures):
            engine.steps_done, engine.ledger.pending, engine.ledger.failures = error.good_step, [], 0
        elif self.processes.count > 1 or engine.step.is_updating:
            return
        elif not self.is_between_steps:
            if any(name.endswith("_extra_state") for name in engine.task.state_dict()):
                return
            engine.step.abandon()
        if engine.steps_done <= (self.saved_step or 0):
            self.trainer._engine = engine if not isinstance(error, TooManyFailures) else None
            return
        try:
            engine.optimization.schedule(engine.steps_done - 1)
            self.best = self.best if self.best and self.best["step"] <= engine.steps_done else None
            self._save(wait=True, prune=False)
            self._say(f"saved step {engine.steps_done} in {self.folder.path} before stopping")
        except Exception as second:
            if str(second) != str(error):
                warn(f"step {engine.steps_done} could not be saved: {second}")
        if isinstance(error, TooManyFailures):
            self.trainer._engine = None

    def _finish(self, kind: Any, error: Any, traceback: Any) -> None:
        try:
            self.writer.wait()
        finally:
            if self.tracking:
                if self.best:
                    self.tracking.tell_trackers("log_best", self.best)
                    weights = self.folder.checkpoint_dir / format.folder_name(self.best["step"]) / format.MODEL
                    if self.engine.steps_done == self.total:
                        self.tracking.tell_trackers("upload", weights, self.best)
                self.tracking.close(failed=isinstance(error, Exception))

    def _say(self, message: str) -> None:
        if self.processes.is_main:
            say(message)


def _due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
