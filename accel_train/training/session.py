"""One stretch of training, under the run's lock: when to report, evaluate, save and stop."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Generator, Iterator
from typing import Any

from accel_train.checkpoint import format
from accel_train.checkpoint.folder import RunFolder
from accel_train.checkpoint.writer import Writer
from accel_train.config.settings import TrainConfig
from accel_train.data.loader import Loader
from accel_train.data.seeds import undisturbed
from accel_train.errors import InputError, suggest
from accel_train.reporting import history
from accel_train.reporting.pace import Pace, profiling
from accel_train.reporting.reporter import Tracking
from accel_train.runtime.compiling import is_compiled
from accel_train.runtime.console import say, warn
from accel_train.runtime.processes import Processes
from accel_train.runtime.signals import Interrupts, leave
from accel_train.task import Task
from accel_train.training.capture import Captured
from accel_train.training.ledger import MAX_PENDING_STEPS, TooManyFailures
from accel_train.training.preparation import tensor_float_32
from accel_train.training.state import Engine


class Session:
    """Runs on every process. `earlier` is the engine of the Trainer's previous `fit()`, if that left its state whole.

    If it did not, the Task's weights are no longer those to start from: it `is_spoilt`.
    """

    def __init__(
        self,
        task: Task,
        data: Any,
        sets: dict[str, Any],
        config: TrainConfig,
        processes: Processes,
        earlier: Engine | None,
        is_spoilt: bool,
    ) -> None:
        self.task, self.data, self.sets, self.config, self.processes = task, data, sets, config, processes
        self.earlier, self.is_spoilt = earlier, is_spoilt
        self.folder = RunFolder(config.run_dir or "")
        self.writer = Writer(self.folder, self.processes.is_main)
        self.tracking: Tracking | None = None
        self.saved_time = time.monotonic()
        self.is_in_step = self.is_whole = False

    def steps(self) -> Generator[int, None, None]:
        processes, config = self.processes, self.config
        with contextlib.ExitStack() as stack:
            processes.on_main(lambda: stack.enter_context(self.folder.claim()))
            stack.enter_context(tensor_float_32(config.tf32, processes.device))
            stack.enter_context(undisturbed(processes.device))
            engine = self._open()
            self.total = engine.optimization.total_steps
            stop = min(self.total, config.stop_after or self.total)
            if engine.steps_done >= stop and engine.steps_done == self.saved_step and not self.owes_evaluation:
                why = "is finished" if stop == self.total else f"has reached stop_after ({stop})"
                self._say(f"{self.folder.path} {why}, at step {engine.steps_done}: nothing to do")
                self.is_whole = True
                return
            interrupts = stack.enter_context(Interrupts())
            draws = engine.plan.draws(engine.steps_done, stop)
            loader = Loader(self.data, draws, processes.device, config.workers, config.channels_last)
            stack.enter_context(loader)
            stack.push(self._finish)
            try:
                yield from self._train(loader, stop, interrupts, stack)
            except Exception as error:
                self._rescue(error)
                raise

    def _open(self) -> Engine:
        """Continue from memory if that is at least as far as the folder, and from the newest checkpoint if not."""
        path, self.damaged = self.processes.on_main(self.folder.newest_whole)
        saved = format.read(path) if path else None
        manifest = saved.manifest if saved else {}
        if self.is_spoilt and saved is None:
            raise InputError("this Task was left half trained before any checkpoint. Build a new Task and Trainer.")
        self.saved_step: int | None = manifest.get("step")
        engine, self.earlier = self.earlier, None
        same = engine is not None and engine.given == self.config and engine.steps_done >= (self.saved_step or 0)
        if engine is None or not same:
            engine = Engine(self.task, self.data, self.config, self.processes, saved)
        self.engine, self.wandb_id = engine, manifest.get("wandb_id")
        self.is_resumed = saved is not None or engine.steps_done > 0
        self.best = manifest.get("best")
        rule = {"metric": self.config.best_metric, "mode": self.config.best_mode or "min"}
        if self.best and (not rule.items() <= self.best.items() or self.best["step"] not in self.folder.checkpoints()):
            self.best = None
        self.owes_evaluation = (
            bool(self.sets) and manifest.get("owes_evaluation") and self.processes.on_main(self._is_unscored)
        )
        self._say("\n".join([engine.headline(), *engine.notes]))
        engine.notes.clear()
        return engine

    def _is_unscored(self) -> bool:
        """Whether an evaluation that failed just before the checkpoint was saved has yet to be made up for."""
        rows = (row for row in history.read(self.folder.metrics_file) if row["step"] == self.engine.steps_done)
        return not any(key.startswith("val/") for row in rows for key in row)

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
        if self.owes_evaluation:
            self._start(start, None)
            if self._evaluate(start) and start == self.saved_step:
                self.processes.on_main(lambda: format.amend(self.folder.checkpoints()[start], best=self.best))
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
            signal, is_late, has_left = self._agree(interrupts.poll())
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
        self.is_in_step = self.is_spoilt = True
        engine.ledger.pending.append((engine.steps_done + 1, engine.step.run(loader, turns, part)))
        engine.steps_done += 1
        self.is_in_step = False

    def _start(self, step: int, first_scores: Any) -> None:
        """The first step has shown that the Task works, so begin to write."""
        engine = self.engine
        engine.ledger.settle()
        engine.contents()  # state that cannot be saved is refused now, not at the first save
        if self.processes.is_main and self.tracking is None:
            unread = self.config.schedules.keys() - {*engine.optimization.fields, *engine.task.scheduled.read}
            for name in () if is_compiled(self.config, self.processes) else unread:  # compiled reads leave no trace
                warn(f"schedules.{name} is no field of the optimizer, and the Task's first step did not read it")
            self.folder.tidy(self.damaged)
            self.tracking = Tracking(self.folder, self.config, engine.samples, step, self.wandb_id)
            with self.pace.paused():
                self.tracking.start(engine.resolved_config(), self.is_resumed, self.processes.accelerator)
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
        return bool(self.sets) and (_due(step, config.eval_every) or step == self.total) and self._evaluate(step)

    def _evaluate(self, step: int) -> bool:
        self.engine.ledger.settle()
        self.owes_evaluation = True
        with self.pace.paused():
            evaluation = self.engine.evaluator.run(self.sets, previews=True)
            self.processes.on_main(lambda: self.tracking.log_evaluation(step, evaluation) if self.tracking else None)
        is_best = self._note_best(step, evaluation.metrics)
        self.owes_evaluation = False
        return is_best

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
        if self.tracking:
            self.tracking.tell_trackers("log_best", self.best)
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
            snapshot = self.writer.snapshot(
                engine.contents(best=best, wandb_id=self.wandb_id, owes_evaluation=self.owes_evaluation)
            )

            def clean_up() -> None:
                self.folder.prune(config.keep if prune else None, config.keep_every, [best and best["step"]])

            self.saved_step, self.saved_time = engine.steps_done, time.monotonic()
            if self.processes.is_main:
                self.writer.start(snapshot, clean_up, in_background=not wait)
        if wait:
            self.processes.on_main(self.writer.wait)  # a launcher kills the rest once one process has exited
            self.is_whole = True

    def _rescue(self, error: Exception) -> None:
        """Save the last finished step, where the failure has left it whole and all processes are here."""
        engine, has_halted = self.engine, isinstance(error, TooManyFailures)
        if isinstance(error, TooManyFailures):
            engine.steps_done, engine.ledger.pending, engine.ledger.failures = error.good_step, [], 0
        elif self.processes.count > 1:
            if self.processes.is_sharded or not self.owes_evaluation:  # only that fails on all processes together
                return
        elif self.is_in_step and not engine.step.abandon():
            return
        if self.tracking is None and self.processes.count == 1:  # the first step showed that the Task cannot train
            self.is_whole = self.is_in_step
            return
        try:
            engine.ledger.settle()
            self.is_whole = True
            if engine.steps_done > (self.saved_step or 0):
                engine.optimization.schedule(engine.steps_done - 1)
                self.best = self.best if self.best and self.best["step"] <= engine.steps_done else None
                self._save(wait=True, prune=False)  # these may not be weights to go on from, so older ones stay
                self._say(f"saved step {engine.steps_done} in {self.folder.path} before stopping")
        except Exception as second:
            if str(second) != str(error):
                warn(f"step {engine.steps_done} could not be saved: {second}")
        self.is_whole &= not has_halted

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
