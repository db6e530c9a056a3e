"""When a run is saved: whether a save is due, and whether the state in memory is fit for one."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Iterator

from accel_train.checkpoint.format import Contents
from accel_train.checkpoint.manifest import Manifest
from accel_train.checkpoint.store import Retention, RunStore
from accel_train.errors import say_early
from accel_train.runtime.console import warn
from accel_train.runtime.signals import Interrupted
from accel_train.runtime.stores import is_url
from accel_train.train.metrics import TooManyFailures
from accel_train.train.state import TrainState


class Saves:
    """Those of one start, which has found `newest` in the store. Every process has one, and calls the same methods."""

    def __init__(self, state: TrainState, store: RunStore, newest: Manifest | None) -> None:
        self._state, self._store, self._distributed = state, store, state.engine.distributed
        self.step = newest.step if newest else None  # of the newest checkpoint
        self.is_current = self.step == state.step  # whether that checkpoint holds all of the present state
        self.is_due = False
        self._retention = Retention(state.config.keep, state.config.keep_every).after(newest)
        self._time = time.monotonic()

    def note_step(self) -> None:
        state, config = self._state, self._state.config
        self.is_current = False
        self.is_due = (
            state.is_due(config.save_every, config.save_every_epochs)
            or state.is_due(config.keep_every)
            or state.step == config.stop_after
        )

    def note_scores(self, is_best: bool) -> None:
        """A checkpoint from before the evaluation has to be brought up to date."""
        self.is_current = False
        self.is_due |= is_best or self.step == self._state.step

    def is_overdue(self) -> bool:
        """Whether `save_every_minutes` have passed, by this process's clock."""
        minutes = self._state.config.save_every_minutes
        return minutes is not None and time.monotonic() - self._time >= 60 * minutes

    def save(self, *, prune: bool = True) -> None:
        """Copy the state, and write it in the background."""
        if not self.is_current:
            retention = self._retention._replace(spare=self._state.best.steps) if prune else Retention()
            self._store.save(self._contents(), retention)
            self._note_saved()
        self.is_due = False

    def finish(self, together: bool = True) -> None:
        """Return once the last save is on the disk, and in the store if the run has one."""
        self._store.wait(together=together)
        self._note_saved()
        if together:
            self._store.flush()

    @contextlib.contextmanager
    def around_evaluation(self) -> Iterator[None]:
        """A save that is due is on the disk first. Without one, a signal or a failure still finds a copy to write."""
        state, store, distributed = self._state, self._store, self._distributed
        staged = [] if self.is_current else [store.stage(self._contents())]

        def commit() -> None:
            while staged:  # older checkpoints stay until the one with the scores replaces this
                store.commit(staged.pop(), Retention())

        state.is_intact = False
        try:
            if self.is_due or any(distributed.largest([int(self.is_overdue())])):
                commit()
                store.wait()
                self._note_saved()
            # A sharded save needs every process, and a sharded evaluation goes on to its end.
            with distributed.signals.calling_on_signal((lambda: None) if distributed.is_sharded else commit):
                yield
        except Exception as error:  # all processes share a failure here, unless they shard
            with self._telling_of_a_second_failure(error):
                commit()
                self.finish(together=not distributed.is_sharded)
                state.engine.use_training_weights()
                state.is_intact = True
                if not isinstance(error, Interrupted):
                    self._say_saved()
            raise

    def save_after(self, error: Exception) -> None:
        """Save the last finished step, if the failure has left it in memory and all processes are here to help."""
        state, has_given_up = self._state, isinstance(error, TooManyFailures)
        with self._telling_of_a_second_failure(error):
            if isinstance(error, TooManyFailures):  # every process has read the same decisions
                state.rewind(error.good_step)
                self.is_current = state.step == self.step
            elif self._distributed.world_size > 1:
                state.is_intact &= self.is_current
            try:
                if (has_given_up or state.is_intact) and not self.is_current and state.step >= (self.step or 1):
                    state.is_intact = False  # until the steps that have yet to be read have shown nothing wrong
                    self.save(prune=False)  # these may not be weights to go on from, so older ones stay
                    self.finish()
                    self._say_saved()
            finally:
                state.is_intact &= not has_given_up  # the device still skips every update

    def _contents(self) -> Contents:
        state = self._state
        state.metrics.flush()
        state.is_intact = False  # a schedule-free optimizer's average is swapped in for a moment
        contents = state.state_dict()
        state.is_intact = True
        kept = list(map(list, self._retention.earlier))
        if state.is_finished:  # this is a result, which stays if the run is made longer
            kept.append([state.step, 1, state.step])
        contents.manifest = dataclasses.replace(contents.manifest, kept=kept)
        return contents

    def _note_saved(self) -> None:
        self.step, self.is_current, self._time = self._state.step, True, time.monotonic()

    def _say_saved(self) -> None:
        self._distributed.say(f"saved step {self._state.step} in {self._store.folder} before stopping")

    @contextlib.contextmanager
    def _telling_of_a_second_failure(self, first: Exception) -> Iterator[None]:
        """So that the failure which the user sees is the first, and is seen before any wait for an upload."""
        if (is_url(self._store.folder.location) or self._state.config.wandb) and not isinstance(first, Interrupted):
            say_early(first)
        try:
            yield
        except Exception as second:
            if isinstance(first, Interrupted):
                raise
            if str(second) != str(first):
                warn(f"step {self._state.step} could not be saved: {second}")
