"""The Trainer, and its loop."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import os
import signal
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accelerate import Accelerator
from torch.optim import Optimizer

from accel_train.checkpoint.opening import folder_to_read, folder_to_write
from accel_train.checkpoint.store import RunStore
from accel_train.config.settings import TrainConfig, changed
from accel_train.data.collating import MicroBatch
from accel_train.data.datasets import IndexedDataset, check_dataset, check_kind, is_stream, named_sets, walk
from accel_train.data.seeds import undisturbed
from accel_train.debug.sandbox import Sandbox, TaskCopies
from accel_train.errors import InputError, require
from accel_train.evaluation.scores import Evaluation
from accel_train.reporting.logged import sort_out
from accel_train.reporting.pace import Pace
from accel_train.reporting.reporter import Reporter, SilentReporter, log_afterwards
from accel_train.reporting.runs import Run
from accel_train.reporting.trackers import Ending
from accel_train.runtime import launcher
from accel_train.runtime.console import in_notebook
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.precision import deterministic_kernels, tensor_float_32
from accel_train.runtime.signals import Interrupted, leave
from accel_train.task import Task
from accel_train.train.compiling import compile_backend
from accel_train.train.first_step import first_step_warnings
from accel_train.train.origins import Lineage
from accel_train.train.saves import Saves
from accel_train.train.state import TrainState

if TYPE_CHECKING:  # what a plain run does not use is imported on demand, as its first step would wait for it
    from accel_train.debug.findings import Findings
    from accel_train.debug.replay import Replay
    from accel_train.debug.tune import Tuning

_Steps = Generator[int, None, None]
_LEAVING_TIMEOUT_S = 60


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
        self._distributed = Distributed(accelerator, config.precision, shards=bool(config.fsdp))
        if is_stream(train_data):
            _refuse_epochs(config)
        else:
            check_dataset(train_data, "train_data", self._distributed)
        self._train_data, self._collate = train_data, collate_fn
        self._val_sets = named_sets(val_data, self._distributed)
        _check_config(config, self._val_sets)
        _let_data_check_itself(train_data, self._val_sets)
        self.accelerator = self._distributed.accelerator
        if self.accelerator.gradient_accumulation_steps != 1:
            raise InputError("leave gradient_accumulation_steps at 1: it follows from batch_size and micro_batch_size")
        compile_backend(config.compile, self._distributed)
        self._lineage = Lineage(task, train_data, config)
        self.run_dir = self._distributed.on_main(self._lineage.choose_folder)
        self.config = dataclasses.replace(config, run_dir=self.run_dir)
        self._store = RunStore(folder_to_write(self.run_dir), self._distributed)
        self._further_arguments: dict[str, Any] = {
            "val_data": val_data,
            "accelerator": accelerator,
            "collate_fn": collate_fn,
        }
        self._copies = TaskCopies(task)
        self._open_loop: weakref.ref[_Steps] | None = None
        self._state: TrainState  # from the first `fit` on
        self._built_with: TrainConfig | None = None  # the config that `_state` was built with
        self._saves: Saves  # from then on too
        self._has_passed_first_step = self._is_writing = False  # of this start
        self._resumed_step: int | None = None
        self._scores_at_start: Evaluation | None = None
        self._signal = 0  # that any process has had
        self._reporter = SilentReporter()
        self._pace: Pace

    def fit(self) -> Run:
        """Train to the end, or to `stop_after`."""
        for _ in self.steps():
            pass
        return Run._in(self._store.folder if self._distributed.is_main else folder_to_read(self.run_dir))

    def steps(self) -> Iterator[int]:
        """Train, yielding the number of finished steps after each. Leaving the loop early saves the run."""
        _close(self._open_loop)
        steps = _with_active(self._distributed, self._loop())
        self._open_loop = weakref.ref(steps)
        atexit.register(_close, self._open_loop)  # while there is still an interpreter to save with
        return steps

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        """The torch optimizers by name, where the top-level one is "main". They stay these objects during a start."""
        if self._built_with is None:
            raise InputError("the optimizers are built when the run starts. Use them within steps(), or after fit().")
        return {optimizer.settings.name: optimizer.inner for optimizer in self._state.engine.optimizers}

    def log(self, values: Mapping[str, Any]) -> None:
        """Add your own values to the current step, under these very keys. Only the main process's are kept.

        Numbers go to metrics.jsonl, and pictures, meshes and text to previews/. Within `steps()` they also go to the
        trackers, and W&B takes its own objects too.
        """
        logged = sort_out(values)
        if not any(logged):
            return
        if isinstance(self._reporter, Reporter):
            self._reporter.log_users(self._state.step, logged)
        elif self._built_with is None:
            raise InputError("log() needs a step to add its values to. Call it within steps(), or after fit().")
        elif self._distributed.is_main:
            if self._saves.step is None:
                raise InputError("log() needs a saved step to add its values to, but this run has none.")
            log_afterwards(self._store.folder, self._state.step, logged)

    def check(self) -> Findings:
        """Try the promises in a few steps, on copies of the Task. Prints a table, which is true if all of them hold."""
        from accel_train.debug.check import check

        findings = check(self._sandbox())
        if not in_notebook():
            self._distributed.say(str(findings))
        return findings

    def tune(self) -> Tuning:
        """Time the speed settings on copies of the Task. Prints a table, whose `best` has the config keys to change."""
        from accel_train.debug.tune import tune

        tuning = tune(self._sandbox())
        if not in_notebook():
            self._distributed.say(str(tuning))
        return tuning

    def replay(self, step: int, *, save_batch: str | os.PathLike[str] | None = None) -> Replay:
        """Take a step of the run in `run_dir` again, on a copy of the Task, and return an account of it."""
        from accel_train.debug.replay import replay

        return replay(self._sandbox(), step, None if save_batch is None else Path(save_batch).expanduser())

    def branch(self, run_dir: str | os.PathLike[str], step: int, **changes: Any) -> Trainer:
        """Make `run_dir` a run that stands at this step of ours. Returns its Trainer, which has a copy of the Task.

        `changes` are the config keys that differ from that step on.
        """
        from accel_train.debug.branch import branch

        config = changed(self.config, {"run_dir": run_dir, "stop_after": None, **changes})
        task = self._copies.new(needs_starting_weights=False)
        trainer = Trainer(task, self._train_data, config, **self._further_arguments)
        branch(self._sandbox(), step, trainer.config)
        return trainer

    def _sandbox(self) -> Sandbox:
        inputs = self._train_data, self._val_sets, self._shown_config(), self._distributed, self._collate
        return Sandbox(*inputs, location=self.run_dir, new_task=self._copies.new)

    def _shown_config(self) -> TrainConfig:
        """Without a URL's secrets."""
        return dataclasses.replace(self.config, run_dir=self._store.folder.shown)

    # The loop

    def _loop(self) -> _Steps:
        with self._holding_the_run(), contextlib.ExitStack() as at_the_end:
            before = self._lineage.fingerprints()
            self._restore_or_start()
            state = self._state
            at_the_end.callback(self._lineage.note_training, before, self._store.folder, state)
            if not self._has_work():
                return
            with self._saving_at_the_end(), contextlib.ExitStack() as stack:
                self._begin()
                if state.owes_evaluation:  # the last start ended within it
                    self._evaluate()
                    yield state.hand_over()
                    if self._should_stop():
                        return
                for batch in stack.enter_context(contextlib.closing(state.data.batches(state.step, state.last_step))):
                    self._take_step(batch)
                    if state.owes_evaluation:
                        self._evaluate()
                    yield state.hand_over()
                    if self._should_stop():
                        return
                    if self._saves.is_due:
                        self._saves.save()

    def _take_step(self, batch: Iterable[MicroBatch]) -> None:
        """Train on a batch, and log if that is due. Until then, the state may not be saved."""
        state, config = self._state, self._state.config
        state.is_intact = False
        try:
            state.take_step(batch)
        except Exception:
            if state.engine.undo_step():
                state.set_schedules_back()
                state.is_intact = True
            raise
        self._saves.note_step()
        if not self._has_passed_first_step:
            self._check_first_step()
        self._pace.note_step()
        self._reporter.advance()
        if state.is_due(config.log_every):
            self._log()
        state.is_intact = True

    def _log(self) -> None:
        row = self._state.report()
        speed = {f"perf/{key}": value for key, value in self._pace.report(self._state.step).items()}
        self._distributed.on_main(lambda: self._reporter.log(self._state.step, row | speed))

    def _evaluate(self) -> None:
        state, distributed = self._state, self._distributed
        with self._pace.paused(), self._saves.around_evaluation():
            evaluation = state.validation.run(distributed.signals.poll)
            distributed.on_main(lambda: self._reporter.log_evaluation(state.step, evaluation))
        is_best = state.record_scores(evaluation.metrics)
        self._saves.note_scores(is_best)
        if state.early_stopping.has_stopped and not state.is_due(state.config.log_every):
            self._log()  # as this is now the last step
        state.is_intact = True
        if is_best and state.best.current:
            self._reporter.log_best(state.best.current)

    def _should_stop(self) -> bool:
        """Whether the run is at its last step, or any process has had a signal or has left its loop."""
        return self._agree_to_stop(is_leaving=False) or self._state.step >= self._state.last_step

    def _agree_to_stop(self, is_leaving: bool) -> bool:
        # A loop may be left by an exception on one process, while the others wait for it somewhere else.
        timeout_s = _LEAVING_TIMEOUT_S if is_leaving else None
        flags = self._saves.is_overdue(), is_leaving, self._store.has_failed(), self._has_edits()
        mine = [self._distributed.signals.poll(), *map(int, flags)]
        self._signal, is_overdue, has_left, has_failed, has_edits = self._distributed.largest(mine, timeout_s)
        if has_edits:
            self._take_up_edits()
        if has_failed:
            self._store.wait()  # which raises on every process
        self._saves.is_due |= bool(is_overdue)
        return bool(self._signal or has_left)

    def _has_edits(self) -> bool:
        """Whether the user's code has changed the parameters since the last step."""
        return self._state.is_intact and self._state.engine.trained.has_changed()

    def _take_up_edits(self) -> None:
        self._state.is_intact = self._saves.is_current = False
        self._state.engine.adapt(self._state.step)
        self._state.is_intact = True

    # Starting

    @contextlib.contextmanager
    def _holding_the_run(self) -> Iterator[None]:
        """Hold the folder's lock, with the config's arithmetic. The caller's settings and generators come back."""
        config, distributed = self.config, self._distributed
        if any(distributed.gather(launcher.has_died() or launcher.died_before_import())):
            distributed.say("the launcher has died, so the run does not start")
            raise leave(signal.SIGTERM)
        if self._store.folder.location != self.run_dir:
            self._store = RunStore(folder_to_write(self.run_dir), distributed)
        with (
            self._store.open(),
            tensor_float_32(config.tf32, distributed.device),
            deterministic_kernels(config.deterministic),
            undisturbed(distributed.device),
        ):
            yield

    def _restore_or_start(self) -> None:
        """Go on from memory if that is at least as far as the folder, and from the newest checkpoint if not."""
        config, saved = self._shown_config(), self._store.latest()
        newest = saved.manifest if saved else None
        least_step = max(1, newest.step if newest else 0)
        if self._built_with == config and self._state.is_intact and self._state.step >= least_step:
            self._distributed.say(self._state.headline())
        else:
            if self._built_with is not None:
                if saved is None and (self._state.step > 0 or not self._state.is_intact):
                    raise InputError(
                        "this Task was left half trained before any checkpoint. Build a new Task and Trainer."
                    )
                for optimizer in self._state.engine.optimizers:  # their memory is needed for the new ones
                    optimizer.inner.state.clear()
                self._state.is_intact = False
                self._distributed.release()
            self._copies.note_training()
            inputs = self._train_data, self._val_sets, config, self._distributed, self._collate
            self._state, self._built_with = TrainState(self.task, *inputs, saved), config
        self._saves = Saves(self._state, self._store, newest)
        self._state.load_scores(newest, self._store.steps())
        if newest is not None and self._saves.is_current:
            self._state.owes_evaluation = newest.owes_evaluation and bool(self._val_sets)
        if any(self._distributed.gather(self._has_edits())):
            self._take_up_edits()

    def _has_work(self) -> bool:
        """Whether there is a step to take, to save or to evaluate. If there is none, say so."""
        state = self._state
        if state.step < state.last_step or not self._saves.is_current or state.owes_evaluation:
            return True
        why, remedy = "is finished" if state.is_finished else f"has reached stop_after ({state.last_step})", ""
        if state.early_stopping.has_stopped:
            why, remedy = "has ended early", ". To go on, raise patience and set allow_changes."
        self._distributed.say(f"{self._store.folder} {why}, at step {state.step}: nothing to do{remedy}")
        state.engine.use_evaluation_weights()
        return False

    def _begin(self) -> None:
        state, config, distributed, folder = self._state, self._state.config, self._distributed, self._store.folder
        self._has_passed_first_step, self._scores_at_start = False, None
        self._resumed_step = state.step if state.step > 0 or self._saves.step is not None else None
        state.engine.use_training_weights()
        if self._resumed_step is not None:
            distributed.say(f"resuming {folder} from step {state.step}")
        elif folder.metrics_file.exists():
            distributed.say(f"{folder} was stopped before its first checkpoint, so it starts from step 0")
        self._is_writing = False
        if distributed.is_main:
            self._reporter = Reporter(folder, state, self._resumed_step, self.accelerator)
        if config.eval_at_start and self._resumed_step is None:
            with self._pace.paused():
                self._scores_at_start = state.validation.run()
        if state.owes_evaluation:
            distributed.on_main(lambda: self._start_writing(owes_evaluation=True))
        if config.profile and distributed.is_main:
            self._pace.profile(folder.path / "profile", state.last_step - state.step)

    def _check_first_step(self) -> None:
        """Nothing is written until a start's first step has passed, so that a mistake leaves the run as it was."""
        state = self._state
        with self._pace.paused():
            contents = state.state_dict()  # which refuses wrong counts, and state that cannot be saved
            for warning in first_step_warnings(state.engine, contents.manifest):
                self._distributed.warn(warning)
            if self._val_sets and not state.validation.has_run and not state.owes_evaluation:
                state.validation.try_early(state.best)
            self._store.reserve(contents)
            self._distributed.on_main(lambda: self._start_writing(owes_evaluation=False))
        self._has_passed_first_step = True

    def _start_writing(self, owes_evaluation: bool) -> None:
        if self._is_writing:
            return
        self._is_writing = True
        self._store.folder.tidy(self._saves.step)
        self._reporter.start_writing(owes_evaluation)
        if self._scores_at_start and self._scores_at_start.metrics:
            self._reporter.log_evaluation(0, self._scores_at_start)

    # Stopping

    @contextlib.contextmanager
    def _saving_at_the_end(self) -> Iterator[None]:
        """However the block ends, save what can be saved. Then pass a signal on, as the run is not finished."""
        state, ending, has_left = self._state, Ending.FAILED, False
        self._signal, self._pace = 0, Pace(state.data, self._distributed, state.config.batch_size, state.step)
        with self._distributed.catching_signals(before_exit=self._store.join):
            try:
                try:
                    yield
                except GeneratorExit:  # the caller has left its loop
                    has_left = self._agree_to_stop(is_leaving=True)
                except Interrupted:
                    self._agree_to_stop(is_leaving=False)
                    if not (state.is_intact and state.step):
                        ending = Ending.PREEMPTED
                        self._distributed.say("stopped within a step, with nothing new to save")
                        raise leave(self._signal) from None
                self._saves.save()
                self._saves.finish()
                is_done = state.is_finished and not state.owes_evaluation
                ending = Ending.PREEMPTED if self._signal and not is_done else Ending.FINISHED
                if not is_done and not has_left:
                    folder = self._store.folder
                    self._distributed.say(f"saved and stopped after step {state.step}; {folder} can be continued")
                    if self._signal:
                        raise leave(self._signal)
            except Exception as error:
                self._saves.save_after(error)
                raise
            finally:
                self._close(ending)

    def _close(self, ending: Ending) -> None:
        state, reporter, best = self._state, self._reporter, self._state.best.current
        self._reporter = SilentReporter()
        try:
            self._pace.close()
            self._store.wait(together=False)
        finally:
            if state.is_intact:
                state.engine.use_evaluation_weights()
            if best:
                reporter.log_best(best)
                if state.is_finished and not state.owes_evaluation:
                    reporter.upload(self._store.folder.checkpoint(best.step), best)
            reporter.close(ending)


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


def _let_data_check_itself(train_data: Any, val_sets: dict[str, IndexedDataset]) -> None:
    """A recipe's dataset may know which samples are the same, but not whether it is trained on or scored."""
    for check_sets in filter(None, {getattr(type(member), "_check_sets", None) for member in walk(train_data)}):
        check_sets(train_data, val_sets)


def _check_config(config: TrainConfig, val_sets: dict[str, IndexedDataset]) -> None:
    if config.best_metric:
        prefixes = tuple(f"{prefix}/" for prefix in val_sets)
        if not prefixes:
            raise InputError(f"best_metric is {config.best_metric}, but there is no val_data to measure it on")
        if not config.best_metric.startswith(prefixes):
            raise InputError(f"best_metric must start with {' or '.join(prefixes)}, not be {config.best_metric!r}")
    if config.tensorboard:
        require("tensorboard", "tensorboard")
