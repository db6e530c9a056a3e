"""Going back to a step of a stored run: from the checkpoint before it, and checked against its log."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator
from pathlib import Path
from typing import NamedTuple

from accel_train.checkpoint import format
from accel_train.checkpoint.folder import RunFolder
from accel_train.checkpoint.manifest import Manifest
from accel_train.checkpoint.store import RunStore
from accel_train.config.optimizers import MAIN
from accel_train.data.clock import Clock
from accel_train.data.order import Layout, Stretch
from accel_train.debug.sandbox import Batches, Sandbox
from accel_train.errors import InputError
from accel_train.reporting import history
from accel_train.runtime.console import warn, warn_once, with_progress
from accel_train.train.state import TrainState

ROUNDING = 1e-4


class Comparison(NamedTuple):
    """The mean loss of the steps up to a report: as it is now, and as the log has it."""

    step: int
    loss: float
    logged: float

    @property
    def difference(self) -> float:
        return abs(self.loss - self.logged) / max(abs(self.logged), abs(self.loss), 1e-30)

    def __str__(self) -> str:
        if self.loss == self.logged:
            return f"the mean loss reported at step {self.step} matches the log exactly"
        how = "matches the log to rounding" if self.difference <= ROUNDING else "does NOT match the log"
        return f"the mean loss reported at step {self.step} {how}: {self.loss:.7g} now, and {self.logged:.7g} then"


class Leg(NamedTuple):
    """The steps after `start` and up to `stop`, with a sandbox that has the batch sizes which they had."""

    sandbox: Sandbox
    start: int
    stop: int


class StoredRun:
    """The sandbox's run, to read from. Every process must build one, and call its methods."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.folder = folder = sandbox.stored_run()
        state, config = sandbox.distributed.on_main(lambda: _newest(folder).data_state), sandbox.config
        self._sandbox = dataclasses.replace(sandbox, lane_size=state.get("lane_size", 0))
        stretches = [Stretch(*stretch) for stretch in state.get("stretches", ())]
        if stretches and stretches[-1].batch_size == config.batch_size:
            latest = stretches.pop()
            if stretches and not isinstance(config.micro_batch_size, int):  # an earlier checkpoint would give another
                self._sandbox = self._sandbox.with_config(micro_batch_size=latest.micro_batch_size)
        self.layout = Layout(config.seed, config.batch_size, config.batch_size, tuple(stretches))
        self.total_steps = Clock(config, sandbox.samples, self.layout).total_steps

    def checkpoint_before(self, step: int, at_most: int) -> format.Contents | None:
        """On the way to `step`: the newest whole checkpoint up to `at_most`, if any."""
        distributed = self._sandbox.distributed
        path = distributed.on_main(lambda: self._find(step, at_most))
        return RunStore(self.folder, distributed).read(path) if path else None

    def legs(self, saved: format.Contents | None, step: int) -> list[Leg]:
        """Those that lead from a checkpoint, or from the beginning, to a step. The last has that step."""
        legs, start = [], 0
        for steps, size, micro_size in self.layout.earlier:
            sandbox = self._sandbox.with_config(batch_size=size, micro_batch_size=micro_size)
            legs.append(Leg(sandbox, start, start := start + steps))
        legs.append(Leg(self._sandbox, start, self.total_steps))
        first = min(saved.manifest.step if saved else 0, step - 1)
        return [leg for leg in legs if leg.stop > first and leg.start < step]

    def _find(self, step: int, at_most: int) -> Path | None:
        folder = self.folder
        checkpoints = folder.checkpoints()
        reached = max([history.last_step(folder.metrics_file) or 0, *checkpoints])
        if not 1 <= step <= min(reached + self._sandbox.config.log_every, self.total_steps):  # a kill may hide some
            raise InputError(f"{folder} has reached step {reached}. Give a step from 1 to that, not {step}.")
        for earlier in sorted((each for each in checkpoints if each <= at_most), reverse=True):
            try:
                return format.verify(folder.fetched(checkpoints[earlier])).path
            except (format.Damaged, format.Vanished) as error:
                warn(f"{error}, so an earlier step is the start")
        if checkpoints:
            _refuse_other_beginning(folder, format.read_manifest(folder.fetched(checkpoints[max(checkpoints)])), step)
        return None


def _newest(folder: RunFolder) -> Manifest:
    if not folder.is_run():
        raise InputError(f"{folder} is not a run of accel_train. Give the folder that was its run_dir.")
    for _, path in sorted(folder.checkpoints().items(), reverse=True):
        try:
            return format.read_manifest(folder.fetched(path))
        except (format.Damaged, format.Vanished) as error:
            warn_once(f"{error}, so an earlier checkpoint tells how the run went")
    return Manifest(step=0)


def _refuse_other_beginning(folder: RunFolder, newest: Manifest, step: int) -> None:
    """A run that began with another's state and settings cannot be taken again from step 0."""
    if (origin := newest.origin) and origin.is_branch and (origin.changes or step <= origin.step):
        raise InputError(
            f"{folder} keeps no checkpoint before step {step}, and was branched from step {origin.step} of "
            f"{origin.run}. Use that run, or branch it again with keep: null."
        )


class Retracer:
    """Takes the run's steps again, and compares each report with the log. Every process must call the methods."""

    def __init__(self, state: TrainState, batches: Batches, log: RunFolder, keeps_scores: bool) -> None:
        self.state, self.batches = state, batches
        self._first_step = state.step
        self.comparisons: list[Comparison] = []
        self._keeps_scores = keeps_scores or state.config.plateau is not None  # which decides the learning rate
        first = state.engine.phases[0].name
        self._key = "train/loss" if first == MAIN else f"train/{first}/loss"
        self.logged = state.engine.distributed.on_main(lambda: _logged(log, self._key, after=state.step))
        self._edits = state.engine.distributed.on_main(lambda: _newest(log).edits.by_loop)

    def steps_up_to(self, step: int) -> Generator[int, None, None]:
        """Yields the number of finished steps after each."""

        def steps() -> Generator[int, None, None]:
            while self.state.step < step:
                self.repeat_edits()
                self.state.take_step(next(self.batches))
                self.catch_up()
                yield self.state.step

        if self.state.step >= step or not self.state.engine.distributed.is_main:
            return steps()
        return with_progress(steps(), step - self.state.step, f"taking steps {self.state.step + 1} to {step} again")

    def repeat_edits(self) -> None:
        """Make the changes to the parameters that the user's loop made between this step and the next."""
        engine, step = self.state.engine, self.state.step
        for _, switches in [edit for edit in self._edits[len(engine.trained.edits.by_loop) :] if edit[0] == step]:
            if switches is None:
                raise InputError(
                    f"the run's own loop changed the parameters after step {step}, which cannot be done again here. "
                    "Choose a step after a later checkpoint. Changes in the Task's after_update can always be repeated."
                )
            engine.trained.switch(switches)
            engine.adapt(step)

    def catch_up(self) -> None:
        """What the run did between this step and the next."""
        state = self.state
        if state.step in self.logged or (state.step > self._first_step and state.is_due(state.config.log_every)):
            loss = state.report().get(self._key)
            if loss is not None and state.step in self.logged:
                self.comparisons.append(Comparison(state.step, loss, self.logged[state.step]))
        if state.owes_evaluation and self._keeps_scores:
            state.record_scores(state.validation.run().metrics)


def _logged(folder: RunFolder, key: str, after: int) -> dict[int, float]:
    rows = history.read(folder.metrics_file, containing=key.encode())
    return {row["step"]: row[key] for row in rows if row["step"] > after and row.get(key) is not None}
