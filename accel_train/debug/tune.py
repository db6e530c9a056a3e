"""`tune`: finding the speed settings that pay on this Task, data and machine."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import yaml

from accel_train.data.clock import Clock
from accel_train.debug.findings import described
from accel_train.debug.sandbox import Sandbox
from accel_train.debug.timing import Timing, losses_with_other_noise, time_steps
from accel_train.errors import InputError, RunError
from accel_train.runtime.console import Rows, Tabular, without_repeats
from accel_train.runtime.cores import usable_cores
from accel_train.runtime.distributed import Distributed
from accel_train.train.compiling import is_compiled

Settings = dict[str, Any]
MIN_GAIN = 1.05  # less is lost in the noise of a few seconds
_ROUNDING, _LOW_PRECISION_ROUNDING = 0.01, 0.05  # relative, on the losses of a few steps
_NOISE_MARGIN = 3


class Trial(NamedTuple):
    """One change to the best settings so far. `timing` is None if it could not run."""

    change: Settings
    timing: Timing | None
    outcome: str


@dataclass(repr=False)
class Tuning(Tabular):
    """`best` has the config keys to change, and `gain` is the speed-up of what was kept, when timed again."""

    batch_size: int
    change_numbers: set[str]
    trials: list[Trial] = field(default_factory=list)
    best: Settings = field(default_factory=dict)
    gain: float = 1.0

    def _table(self) -> tuple[list[str], Rows]:
        rows = []
        for change, timing, outcome in self.trials:
            figures = [f"{self.batch_size / timing.step_s:,.1f}", f"{timing.peak_bytes / 2**20:,.0f}"] if timing else []
            numbers = "change" if change.keys() & self.change_numbers else "same"
            rows.append([_line(change) or "as given", *(figures or ["", ""]), numbers, outcome])
        return ["setting", "samples/s", "peak MiB", "numbers", "outcome"], rows

    def _footer(self) -> str:
        if not self.best:
            again = f"Timed again, what was kept is {self.gain:.2f} times as fast. " if self.gain != 1 else ""
            return f"{again}No change pays in this run. Keep the config as it is."
        remarks = dict.fromkeys(self.change_numbers, "  # changes the numbers")
        lines = [_line({key: value}) + remarks.get(key, "") for key, value in self.best.items()]
        return "\n".join([f"These lines make the steps {self.gain:.2f} times as fast:", *lines])


def tune(sandbox: Sandbox) -> Tuning:
    """Every process must call this, and gets the same result."""
    config = sandbox.config
    if isinstance(sandbox.train_data, Iterator):
        raise InputError("tune would use up train_data, which can be read only once. Give one that starts over.")
    # So that the first steps cost what the later ones will.
    optimizers = {name: entry | {"start_step": 0} for name, entry in config.optimizers.items()}
    sandbox = sandbox.with_config(optimizers=optimizers, skip_steps=[], unfreeze=dict.fromkeys(config.unfreeze, 0))
    with without_repeats():
        sandbox.distributed.say("timing the config as it is")
        given = time_steps(sandbox)
        if not np.isfinite(given.losses).all():
            raise RunError("the first steps are not finite, so there is nothing to compare with. Run `check` for why.")
        sandbox = sandbox.with_config(micro_batch_size=given.micro_batch_size)
        noise = _distance(given.losses, losses_with_other_noise(sandbox))
        return Search(sandbox, given, noise, lambda changes, s: time_steps(_changed(sandbox, changes), s)).run()


@dataclass
class Search:
    """Changes one setting at a time, and keeps each change that pays.

    `noise` is how far the given losses move with other random numbers, and `measure(changes, to_beat_s)` times steps.
    """

    sandbox: Sandbox
    given: Timing
    noise: float
    measure: Callable[[Settings, float], Timing]

    def run(self) -> Tuning:
        change_numbers = {"precision", "channels_last", "micro_batch_size", "compile"}
        change_numbers |= {"workers"} if self.sandbox.samples is None else set()
        self._tuning = tuning = Tuning(self.sandbox.config.batch_size, change_numbers, [Trial({}, self.given, "")])
        self._fastest = self.given
        for change in self._changes():
            self.sandbox.distributed.say(f"timing {_line(change)}")
            tuning.trials.append(self._try(change))
        if tuning.best:  # the winner of several noisy trials has been lucky, so both are timed afresh
            self.sandbox.distributed.say("timing the best settings and the given ones again")
            tuning.gain = self.measure({}, math.inf).step_s / self.measure(tuning.best, math.inf).step_s
        if tuning.gain < MIN_GAIN:
            tuning.best = {}
        return tuning

    def _changes(self) -> Iterator[Settings]:
        """Each is tried before the next is chosen."""
        config, distributed = self.sandbox.config, self.sandbox.distributed
        if config.workers:
            yield {"workers": 0}
        yield from self._more_workers()
        with_workers = self._fastest
        if distributed.precision != "bf16":
            yield {"precision": "bf16"}
        if self.given.has_images:
            yield {"channels_last": not config.channels_last}
        share, size = math.ceil(config.batch_size / distributed.world_size), self.given.micro_batch_size
        for factor in (2, 0.5):
            while (other := min(math.ceil(self._fastest.micro_batch_size * factor), share)) != size:
                yield {"micro_batch_size": (size := other)}
            if (size := self._fastest.micro_batch_size) != self.given.micro_batch_size:
                break
        yield {"compile": not is_compiled(config.compile, distributed)}
        if distributed.device.type == "cuda":
            yield {"cuda_graph": not config.cuda_graph}
        if self._fastest is not with_workers:  # faster steps need their data sooner
            yield from self._more_workers()

    def _more_workers(self) -> Iterator[Settings]:
        """More each time, while the steps wait for data and that helps."""
        cores = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        cores = max(1, min(self.sandbox.distributed.gather(cores)))
        tried = 0
        while self._waits_for_data():
            workers = self._tuning.best.get("workers", self.sandbox.config.workers)
            if (more := min(2 * workers or 2, cores)) <= max(workers, tried):
                return
            yield {"workers": (tried := more)}

    def _waits_for_data(self) -> bool:
        return self._fastest.step_s > MIN_GAIN * (self._fastest.step_s - self._fastest.wait_s)

    def _try(self, change: Settings) -> Trial:
        before, settings = self._fastest, self._tuning.best | change
        try:
            timing = self.measure(settings, before.step_s)
        except Exception as error:
            if self.sandbox.distributed.world_size > 1 and not isinstance(error, InputError):  # the others may wait
                error.add_note(f"tune was trying {_line(change)}. On one process it goes on past a setting that fails.")
                raise
            return Trial(change, None, f"rejected: {described(error)}")
        is_low_precision = settings.get("precision", self.sandbox.distributed.precision) != "fp32"
        allowed = (_LOW_PRECISION_ROUNDING if is_low_precision else _ROUNDING) + _NOISE_MARGIN * self.noise
        if not (distance := _distance(self.given.losses, timing.losses)) <= allowed:
            why = f"is off by {distance:.1%}, and {allowed:.1%} is allowed" if distance > 0 else "is not finite"
            cause = " (BatchNorm would do that)" if "micro_batch_size" in change else ""
            return Trial(change, timing, f"rejected: the loss {why}{cause}")
        if change.get("cuda_graph") and not timing.was_captured:
            return Trial(change, timing, "rejected: the step was not captured, for the reason that is given above")
        outcome = f"{before.step_s / timing.step_s:.2f} times as fast"
        if before.step_s < MIN_GAIN * timing.step_s:
            return Trial(change, timing, f"not kept: {outcome}")
        if change.get("compile"):
            cost_s = max(0.0, timing.warm_up_s - before.warm_up_s)
            steps = round(cost_s / (before.step_s - timing.step_s))
            outcome += f"; {cost_s:.0f} s to compile, paid back after {steps:,} steps ({steps * before.step_s:,.0f} s)"
            if steps >= Clock(self.sandbox.config, self.sandbox.samples).total_steps:
                return Trial(change, timing, f"not kept: {outcome}, and the run is shorter")
        self._fastest, self._tuning.best = timing, settings
        return Trial(change, timing, f"kept: {outcome}")


def _changed(sandbox: Sandbox, changes: Settings) -> Sandbox:
    sandbox = sandbox.with_config(**changes)
    if "precision" not in changes:
        return sandbox
    if not sandbox.distributed.has_built_accelerator:
        raise InputError("your own Accelerator decides the precision. Build it with mixed_precision='bf16' to compare.")
    distributed = Distributed(precision=changes["precision"], shards=bool(sandbox.config.fsdp))
    return dataclasses.replace(sandbox, distributed=distributed)


def _distance(given: list[list[float]], other: list[list[float]]) -> float:
    """Between the steps that both have taken, relative to the given losses."""
    ours = np.array(given[: len(other)])
    return float(np.linalg.norm(ours - other)) / max(float(np.linalg.norm(ours)), 1e-30)


def _line(change: Settings) -> str:
    return yaml.safe_dump(change).strip() if change else ""
