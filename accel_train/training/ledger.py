"""Reading back what the steps left on the device, once per report: the sums for the log, and what went wrong."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from accel_train.data.loader import name_samples
from accel_train.data.order import Draw
from accel_train.errors import InputError, RunError
from accel_train.mean import Sums
from accel_train.runtime.console import warn
from accel_train.runtime.processes import Processes
from accel_train.training.objective import unknown_counts
from accel_train.training.step import Reading

MAX_PENDING_STEPS = 10_000
Values = dict[tuple[str, str, int], float]


class TooManyFailures(RunError):
    """Non-finite steps in a row. Nothing was applied after `good_step`."""

    def __init__(self, message: str, good_step: int = 0) -> None:
        super().__init__(message)
        self.good_step = good_step


class Ledger:
    """Sums the loss terms since the last report. Sums are made step by step, so it never matters when they are read."""

    def __init__(self, processes: Processes, dataset: Any, has_counts: bool, max_failures: int) -> None:
        self.processes, self.dataset, self.has_counts, self.max_failures = processes, dataset, has_counts, max_failures
        self.pending: list[tuple[int, list[tuple[Draw, Reading]]]] = []
        self.sums = Sums()
        self.skipped = 0
        self.failures = 0  # in a row

    def state(self) -> dict[str, Any]:
        sums = {name: [list(part) for part in parts] for name, parts in self.sums.state.items()}
        return {"sums": sums, "skipped": self.skipped, "failures": self.failures}

    def load(self, state: dict[str, Any]) -> None:
        self.pending, self.sums = [], Sums(state.get("sums"))
        self.skipped, self.failures = state.get("skipped", 0), state.get("failures", 0)

    def report(self) -> dict[str, float]:
        """The means since the last report. Every process must call this."""
        self.settle()
        means, self.sums = self.sums.means(empty=0.0), Sums()
        return means | {"skipped_steps": self.skipped}

    def settle(self) -> None:
        """Read the pending steps, in one copy from the device and one exchange between processes."""
        if not self.pending:
            return
        flat = iter(torch.cat([reading.values for _, parts in self.pending for _, reading in parts]).tolist())
        mine = [[(draw.indices, draw.size, _named(r, flat)) for draw, r in parts] for _, parts in self.pending]
        for (step, _), *ranks in zip(self.pending, *self.processes.gather(mine), strict=True):
            micro_batches = [(indices, values) for indices, size, values in itertools.chain(*ranks) if size]
            self._enter(step, micro_batches, outcome=ranks[0][-1][2])
        self.pending = []

    def _enter(self, step: int, micro_batches: list[tuple[list[int], Values]], outcome: Values) -> None:
        self.failures = int(outcome["outcome", "failures", 0])
        self.skipped += int(outcome["outcome", "skipped", 0])
        if self.failures:
            self._fail(step, micro_batches)
            return
        for indices, values in micro_batches:
            for (role, name, part), value in values.items():
                if role == "mean":
                    self.sums.add(name, part, value * len(indices), len(indices))
                elif role == "total":
                    self.sums.add(name, part, value, values["count", name, part])
                elif role == "assumed" and not math.isclose(value, count := values["count", name, part], rel_tol=1e-5):
                    if not self.has_counts:
                        raise unknown_counts(f"Means with different counts ({value:g} and {count:g})")
                    raise InputError(
                        f"at step {step}, counts(batch) gave {value:g} for a Mean whose count in the loss is "
                        f"{count:g}. Return the same counts, in the order in which the loss adds the Means."
                    )
        if not outcome["outcome", "skipped", 0]:
            self.sums.add("grad_norm", 0, outcome["outcome", "grad_norm", 0], 1)

    def _fail(self, step: int, micro_batches: list[tuple[list[int], Values]]) -> None:
        causes = []
        for indices, values in micro_batches:
            terms = {name: v for (role, name, _), v in values.items() if role != "outcome" and not math.isfinite(v)}
            if "loss" in terms:
                named = ", ".join(f"{name} = {value}" for name, value in terms.items())
                causes.append(f"non-finite {named} on samples {name_samples(self.dataset, indices)}")
        if not causes:
            samples = name_samples(self.dataset, (index for indices, _ in micro_batches for index in indices))
            causes = [f"the loss was finite, but a gradient or buffer was non-finite, on samples {samples}"]
        message = f"step {step} was skipped: {'; '.join(causes[:4])}"
        if self.failures >= self.max_failures:
            raise TooManyFailures(
                f"{message}. That makes {self.failures} in a row, so the run stops, with its weights as they were "
                "before. Check those samples, lower the learning rate, or raise max_nonfinite_steps.",
                good_step=step - self.failures,
            )
        if self.processes.is_main:
            warn(message)


def _named(reading: Reading, flat: Iterator[float]) -> Values:
    return {(role, name, part): next(flat) if known is None else known for role, name, part, known in reading.layout}
