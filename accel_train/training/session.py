"""All that surrounds the loop, from one start of a run to its stop: the lock, signals, reports and saves."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterable, Iterator

from accel_train.data.collating import MicroBatch
from accel_train.data.loader import DevicePrefetcher
from accel_train.evaluation.scores import Evaluation
from accel_train.reporting import history
from accel_train.reporting.pace import Pace, Profiler
from accel_train.reporting.reporter import Reporter, SilentReporter
from accel_train.reporting.trackers import Ending
from accel_train.runtime import launcher
from accel_train.runtime.attributes import generator_states
from accel_train.runtime.signals import Signals, leave
from accel_train.training.first_step import check_first_step
from accel_train.training.job import Job
from accel_train.training.phase_trial import tried
from accel_train.training.recovery import rescue
from accel_train.training.rows import training_row
from accel_train.training.saving import Saver
from accel_train.training.state import USABLE, RunState, Status, Stop
from accel_train.training.validation import Interrupted, validate

_LEAVING_TIMEOUT_S = 60


@contextlib.contextmanager
def claim_run(job: Job) -> Iterator[None]:
    """Hold the folder's lock, with the config's arithmetic."""
    if any(job.distributed.gather(launcher.has_died() or launcher.died_before_import())):
        job.distributed.say("the launcher has died, so the run does not start")
        raise leave(signal.SIGTERM)
    with contextlib.ExitStack() as stack:
        job.distributed.on_main(lambda: stack.enter_context(job.folder.claim()))
        stack.enter_context(job.arithmetic())
        yield


def has_work(state: RunState) -> bool:
    """Whether there is a step to take, to save or to evaluate. If there is none, say so."""
    setup = state.setup
    has_steps_left = state.step < setup.last_step and not state.is_finished
    if has_steps_left or not state.is_saved or state.due.evaluation:
        return True
    why = "is finished" if setup.last_step == setup.total_steps else f"has reached stop_after ({setup.last_step})"
    remedy = ""
    if state.patience.has_stopped:
        why, remedy = "has ended early", ". To go on, raise patience and set allow_changes."
    state.distributed.say(f"{state.job.folder} {why}, at step {state.step}: nothing to do{remedy}")
    state.hand_back_task()
    return False


@contextlib.contextmanager
def open_session(state: RunState) -> Iterator[Session]:
    """However the block ends, save what can be saved."""
    setup, distributed = state.setup, state.distributed
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(Signals())
        feed = stack.enter_context(setup.source.open(state.step, setup.last_step))
        session = Session(state, signals, feed)
        stack.enter_context(distributed.watchdog.obeying(signals.poll_from_thread, session.saver.writer.join))
        stack.push(session.close)
        try:
            session.begin()
            with contextlib.suppress(GeneratorExit):  # the caller has left its loop
                yield session
            session.end()
        except Exception as error:
            rescue(state, session.saver, error, session.log_again)
            raise


class Session:
    """Every process has one, and calls the same methods. Nothing is written until the first step has passed."""

    def __init__(self, state: RunState, signals: Signals, feed: DevicePrefetcher) -> None:
        self.state, self.distributed, self.folder = state, state.distributed, state.job.folder
        self.saver = Saver(state)
        self._signals = signals
        self._batches = tried(state, feed.batches(len(state.setup.plan.turns)))
        self._signal = 0  # that any process has had
        self._resumed_step = state.step if state.step > 0 or state.saved_step is not None else None
        self._scores_at_start: Evaluation | None = None
        self._has_evaluated = False
        self._generators_at_start = generator_states(state.task)
        self._reporter = SilentReporter()
        self._pace = Pace(feed, self.distributed, state.config.batch_size, state.step)
        self._profiler = Profiler(self.folder.path / "profile", state.setup.last_step - state.step)

    def begin(self) -> None:
        state = self.state
        state.take_up_task()
        if self._resumed_step is not None:
            self.distributed.say(f"resuming {self.folder} from step {state.step}")
        elif self.folder.metrics_file.exists():
            self.distributed.say(f"{self.folder} was stopped before its first checkpoint, so it starts from step 0")
        if state.config.eval_at_start and self._resumed_step is None:
            with self._pace.paused():
                self._scores_at_start = validate(state, poll=lambda: 0)
            self._has_evaluated = True
        if state.due.evaluation:
            self._start_writing(owes_evaluation=True)
        else:
            self._stop_at_last_step()
        if state.config.profile and self.distributed.is_main:
            self._profiler.start()

    def next_batch(self) -> Iterable[MicroBatch]:
        """This process's micro-batches for the coming step."""
        self.saver.writer.check()
        return next(self._batches)

    def note_step(self) -> None:
        state = self.state
        if state.status is Status.ON_TRIAL:
            with self._pace.paused():
                try_evaluation = not self._has_evaluated and not state.due.evaluation
                contents = check_first_step(state, self._generators_at_start, try_evaluation)
                self.saver.writer.prepare(contents)
            self._start_writing(owes_evaluation=False)
            state.pass_trial()
        if state.ledger.is_full:
            state.settle()
        self._profiler.step()
        self._reporter.advance()

    def log(self) -> None:
        state = self.state
        state.settle()
        speed = {f"perf/{key}": value for key, value in self._pace.report(state.step).items()}
        self._reporter.log(state.step, training_row(state) | speed)
        state.note_logged()

    def log_users(self, values: dict[str, float]) -> None:
        self._reporter.log_users(self.state.step, values)

    def log_again(self) -> None:
        """After a failure, which may have come before or after the row was written."""
        if self.distributed.on_main(lambda: history.last_step(self.folder.metrics_file)) == self.state.step:
            self.state.note_logged()
        else:
            self.log()

    def evaluate(self) -> None:
        """A save that is due is on the disk first. Without one, a signal or a failure still finds a copy to write."""
        state, saver = self.state, self.saver
        with self._pace.paused():
            saver.hold()
            state.mark(Status.EVALUATING)
            if self._is_save_due():
                saver.write_held()
            try:
                with saver.writing_held_on(self._signals.poll_from_thread):
                    evaluation = validate(state, self._signals.poll)
            except Interrupted:
                saver.write_held()
                saver.flush()
                self._agree(is_leaving=False)
                self._say_stopped()
                raise leave(self._signal) from None
            self.distributed.on_main(lambda: self._reporter.log_evaluation(state.step, evaluation))
        state.note_scores(evaluation.metrics)
        state.mark(Status.READY)
        self._has_evaluated = True
        if state.due.log:
            self.log()
        if state.best.current and state.best.current.step == state.step:
            self._reporter.log_best(state.best.current)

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
        if not has_left and not state.is_finished:
            self._say_stopped()
            if state.stop is Stop.SIGNAL:
                raise leave(self._signal)

    def close(self, kind: object, error: BaseException | None, traceback: object) -> None:
        state, best = self.state, self.state.best.current
        try:
            self._profiler.stop()
            self.saver.writer.wait()
        finally:
            if state.status in USABLE:
                state.hand_back_task()
            if best:
                self._reporter.log_best(best)
                if state.is_finished and not state.due.evaluation:
                    self._reporter.upload(self.folder.checkpoint(best.step), best)
            self._reporter.close(self._ending(error))

    def _ending(self, error: BaseException | None) -> Ending:
        if isinstance(error, Exception):
            return Ending.FAILED
        is_cut_short = bool(self._signal) and (not self.state.is_finished or self.state.due.evaluation)
        return Ending.PREEMPTED if is_cut_short else Ending.FINISHED

    def _is_save_due(self) -> bool:
        return self.state.due.save or any(self.distributed.largest([int(self.saver.is_overdue)]))

    def _say_stopped(self) -> None:
        self.distributed.say(f"saved and stopped after step {self.state.step}; {self.folder} can be continued")

    def _stop_at_last_step(self) -> None:
        state = self.state
        if state.is_finished:
            state.stop_for(Stop.FINISHED)
        elif state.step >= state.setup.last_step and state.stop is None:
            state.stop_for(Stop.STOP_AFTER)

    def _agree(self, is_leaving: bool) -> None:
        # A loop may be left by an exception on one process, while the others wait for it somewhere else.
        timeout_s = _LEAVING_TIMEOUT_S if is_leaving else None
        mine = [self._signals.poll(), int(self.saver.is_overdue), int(is_leaving)]
        self._signal, is_overdue, has_left = self.distributed.largest(mine, timeout_s)
        if is_overdue:
            self.state.ask_for_save()
        if self._signal:
            self.state.stop_for(Stop.SIGNAL)
        elif has_left:
            self.state.stop_for(Stop.LOOP_WAS_LEFT)

    def _start_writing(self, owes_evaluation: bool) -> None:
        state = self.state
        if not self.distributed.is_main or isinstance(self._reporter, Reporter):
            return
        self.folder.tidy(state.saved_step)
        with self._pace.paused():
            self._reporter = Reporter(
                self.folder,
                state.config,
                state.setup.stored_config(),
                samples=state.job.samples,
                resumed_step=self._resumed_step,
                owes_evaluation=owes_evaluation,
                wandb_id=state.wandb_id,
                accelerator=self.distributed.accelerator,
            )
        state.note_wandb_id(self._reporter.wandb_id)
        if self._scores_at_start and self._scores_at_start.metrics:
            self._reporter.log_evaluation(0, self._scores_at_start)
