"""All that surrounds the loop, from one start of a run to its stop: the lock, signals, reports and saves."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from accel_train.checkpoint.format import MODEL
from accel_train.data.loader import Loader
from accel_train.data.reader import MicroBatch
from accel_train.data.seeds import undisturbed
from accel_train.evaluation.passes import Pass
from accel_train.evaluation.scores import Evaluation, Evaluator
from accel_train.reporting.pace import Pace, Profiler
from accel_train.reporting.reporter import Reporter, SilentReporter
from accel_train.runtime.compiling import is_compiled
from accel_train.runtime.precision import tensor_float_32
from accel_train.runtime.signals import Signals, leave
from accel_train.training.job import Job
from accel_train.training.recovery import rescue
from accel_train.training.saving import Saver, contents_of
from accel_train.training.state import RunState, Status, Stop

_LEAVING_TIMEOUT_S = 60


@contextlib.contextmanager
def claim_run(job: Job) -> Iterator[None]:
    """Hold the folder's lock and set TF32. The caller's generators and settings are put back afterwards."""
    with contextlib.ExitStack() as stack:
        job.processes.on_main(lambda: stack.enter_context(job.folder.claim()))
        stack.enter_context(tensor_float_32(job.config.tf32, job.processes.device))
        stack.enter_context(undisturbed(job.processes.device))
        yield


def has_work(state: RunState) -> bool:
    """Whether there is a step to take, to save or to evaluate. If there is none, say so."""
    setup = state.setup
    if state.step < setup.last_step or state.step != state.saved_step or state.owes_evaluation:
        return True
    why = "is finished" if setup.last_step == setup.total_steps else f"has reached stop_after ({setup.last_step})"
    state.processes.say(f"{state.job.folder.path} {why}, at step {state.step}: nothing to do")
    return False


@contextlib.contextmanager
def open_session(state: RunState) -> Iterator[Session]:
    """However the block ends, save what can be saved."""
    config = state.config
    draws = state.setup.plan.draws(state.step, state.setup.last_step)
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(Signals())
        loader = Loader(state.job.train_data, draws, state.processes.device, config.workers, config.channels_last)
        session = Session(state, signals, stack.enter_context(loader))
        stack.push(session.close)
        try:
            session.begin()
            with contextlib.suppress(GeneratorExit):  # the caller has left its loop
                yield session
            session.end()
        except Exception as error:
            rescue(state, session.saver, error)
            raise


class Session:
    """Every process has one, and calls the same methods. Nothing is written until the first step has passed."""

    def __init__(self, state: RunState, signals: Signals, loader: Loader) -> None:
        self.state, self.processes, self.folder = state, state.processes, state.job.folder
        self.saver = Saver(state)
        self.is_save_overdue = False  # on any process
        self._signals, self._loader = signals, loader
        self._signal = 0  # that any process has had
        self._first_step = state.step + 1
        self._is_resumed = state.step > 0 or state.saved_step is not None
        self._evaluator = _evaluator(state)
        self._scores_at_start: Evaluation | None = None
        self._reporter = SilentReporter()
        self._pace = Pace(loader, self.processes, state.config.batch_size, state.step)
        self._profiler = Profiler(self.folder.path / "profile", state.setup.last_step - state.step)

    def begin(self) -> None:
        state = self.state
        if self._is_resumed:
            self.processes.say(f"resuming {self.folder.path} from step {state.step}")
        elif self.folder.metrics_file.exists():
            self.processes.say(f"{self.folder.path} was stopped before its first checkpoint, so it starts from step 0")
        if state.config.eval_at_start and not self._is_resumed:
            with self._pace.paused():
                self._scores_at_start = self._evaluator.run(state.job.val_sets, previews=True)
        if state.owes_evaluation:
            self._start_writing()
            self.evaluate()
            if state.is_best and state.step == state.saved_step:
                self.saver.note_best()
        if state.config.profile and self.processes.is_main:
            self._profiler.start()
        self._stop_at_last_step()

    def batches(self) -> Iterator[Iterable[MicroBatch]]:
        """This process's micro-batches, step by step."""
        for batch in self._loader.batches(len(self.state.setup.plan.turns)):
            self.saver.writer.check()
            yield batch

    def note_step(self) -> None:
        if self.state.step == self._first_step:
            self._check_first_step()
            self._start_writing()
        if self.state.ledger.is_full:
            self.state.ledger.settle()
        self._profiler.step()
        self._reporter.advance()

    def log(self) -> None:
        state = self.state
        terms = state.ledger.report()
        samples = state.step * state.config.batch_size
        ours = state.main_phase.optimizer.values | {"epoch": samples / len(state.job.train_data), "samples": samples}
        values = terms | {key: value for key, value in ours.items() if key not in terms}
        row = {f"train/{key}": value for key, value in values.items()}
        row |= {f"perf/{key}": value for key, value in self._pace.report(state.step).items()}
        self._reporter.log(state.step, row)

    def evaluate(self) -> None:
        state = self.state
        state.ledger.settle()
        state.begin_evaluation()
        with self._pace.paused():
            evaluation = self._evaluator.run(state.job.val_sets, previews=True)
            self.processes.on_main(lambda: self._reporter.log_evaluation(state.step, evaluation))
        state.end_evaluation(evaluation.metrics)
        if state.best and state.is_best:
            self._reporter.log_best(state.best)

    def should_stop(self) -> bool:
        """Whether the run is at its last step, or any process has had a signal or has left its loop."""
        self._agree(is_leaving=False)
        self._stop_at_last_step()
        return self.state.stop is not None

    def end(self) -> None:
        """Save, and pass a signal on, so that the code after `fit()` does not take the run for finished."""
        state = self.state
        has_left = state.stop is None
        if has_left:
            self._agree(is_leaving=True)
        self.saver.save_now()
        if not has_left and state.step < state.setup.total_steps:
            self.processes.say(f"saved and stopped after step {state.step}; {self.folder.path} can be continued")
            if state.stop is Stop.SIGNAL:
                raise leave(self._signal)

    def close(self, kind: object, error: BaseException | None, traceback: object) -> None:
        state = self.state
        try:
            self._profiler.stop()
            self.saver.writer.wait()
        finally:
            if state.best:
                self._reporter.log_best(state.best)
                if state.step == state.setup.total_steps:
                    self._reporter.upload(self.folder.checkpoint(state.best.step) / MODEL, state.best)
            self._reporter.close(failed=isinstance(error, Exception))

    def _stop_at_last_step(self) -> None:
        state = self.state
        if state.step >= state.setup.total_steps:
            state.stop_for(Stop.FINISHED)
        elif state.step >= state.setup.last_step and state.stop is None:
            state.stop_for(Stop.STOP_AFTER)

    def _agree(self, is_leaving: bool) -> None:
        # A loop may be left by an exception on one process, while the others wait for it somewhere else.
        timeout_s = _LEAVING_TIMEOUT_S if is_leaving else None
        mine = [self._signals.poll(), int(self.saver.is_overdue), int(is_leaving)]
        self._signal, is_overdue, has_left = self.processes.largest(mine, timeout_s)
        self.is_save_overdue = bool(is_overdue)
        if self._signal:
            self.state.stop_for(Stop.SIGNAL)
        elif has_left:
            self.state.stop_for(Stop.LOOP_WAS_LEFT)

    def _check_first_step(self) -> None:
        state = self.state
        state.mark(Status.ON_TRIAL)
        contents_of(state)  # wrong counts, and state that cannot be saved, are refused now and not at the first save
        state.mark(Status.READY)
        if is_compiled(state.config.compile, self.processes):  # compiled reads leave no trace
            return
        used = {*state.main_phase.optimizer.fields, *state.task.scheduled.read}
        for name in sorted(state.config.schedules.keys() - used):
            self.processes.warn(
                f"schedules.{name} is no field of the optimizer, and the Task's first step did not read it"
            )

    def _start_writing(self) -> None:
        state = self.state
        if not self.processes.is_main or isinstance(self._reporter, Reporter):
            return
        self.folder.tidy(state.saved_step)
        with self._pace.paused():
            self._reporter = Reporter(
                self.folder,
                state.config,
                state.setup.stored_config(),
                samples=len(state.job.train_data),
                resumed_step=self._first_step - 1 if self._is_resumed else None,
                wandb_id=state.wandb_id,
                accelerator=self.processes.accelerator,
            )
        state.note_wandb_id(self._reporter.wandb_id)
        if self._scores_at_start and self._scores_at_start.metrics:
            self._reporter.log_evaluation(0, self._scores_at_start)


def _evaluator(state: RunState) -> Evaluator:
    config = state.config
    size = config.eval_batch_size or state.setup.plan.micro_batch_size
    one_pass = Pass(state.processes, size, config.workers, config.channels_last)
    return Evaluator(state.task, one_pass, state.main_phase.model.call)
