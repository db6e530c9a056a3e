"""Reading back what the steps left on the device, once per report: the sums for the log, and what went wrong."""

from __future__ import annotations

import math

from accel_train.checkpoint.manifest import Tally
from accel_train.data.datasets import IndexedDataset, name_samples
from accel_train.errors import InputError, RunError
from accel_train.mean import Sums
from accel_train.runtime.processes import Processes
from accel_train.training.readings import MicroBatchReading, PhaseReading, Term, Verdict, read_back
from accel_train.training.weighting import unknown_counts

MAX_PENDING_STEPS = 10_000


class TooManyFailures(RunError):
    """Non-finite steps in a row. Nothing was applied after `good_step`."""

    def __init__(self, message: str, good_step: int = 0) -> None:
        super().__init__(message)
        self.good_step = good_step


class Ledger:
    """Sums the loss terms since the last report. Sums are made step by step, so it never matters when they are read."""

    def __init__(
        self, saved: Tally, dataset: IndexedDataset, has_counts: bool, max_failures: int, processes: Processes
    ) -> None:
        self.dataset, self.has_counts, self.max_failures, self.processes = dataset, has_counts, max_failures, processes
        self._sums = Sums(saved.sums)
        self._skipped = saved.skipped
        self._failures_in_a_row = saved.failures
        self._pending: dict[int, list[PhaseReading]] = {}

    @property
    def is_full(self) -> bool:
        return len(self._pending) >= MAX_PENDING_STEPS

    def add(self, step: int, readings: list[PhaseReading]) -> None:
        self._pending[step] = readings

    def tally(self) -> Tally:
        """What a checkpoint keeps, as of the last `settle`."""
        return Tally(self._sums.as_json(), self._skipped, self._failures_in_a_row)

    def report(self) -> dict[str, float]:
        """The means since the last report. Every process must call this."""
        self.settle()
        means, self._sums = self._sums.means(empty=0.0), Sums()
        return means | {"skipped_steps": self._skipped}

    def settle(self) -> None:
        """Read the pending steps, in one copy from the device and one exchange. Every process must call this."""
        if not self._pending:
            return
        by_rank = self.processes.gather(read_back(list(self._pending.values())))
        for step, *phases_by_rank in zip(self._pending, *by_rank, strict=True):
            for ranks in zip(*phases_by_rank, strict=True):
                self._enter(step, ranks)
        self._pending = {}

    def drop_failures(self) -> None:
        """Forget the steps that `TooManyFailures` was raised for, and those after them."""
        self._pending = {}
        self._failures_in_a_row = 0

    def _enter(self, step: int, ranks: tuple[PhaseReading[float], ...]) -> None:
        verdict: Verdict[float] = ranks[0].verdict  # all ranks have the same
        micro_batches = [reading for rank in ranks for reading in rank.micro_batches if len(reading.samples)]
        self._failures_in_a_row = int(verdict.failures_in_a_row)
        self._skipped += int(verdict.skip)
        if self._failures_in_a_row:
            self._fail(step, micro_batches)
            return
        for samples, terms in micro_batches:
            for term in terms:
                self._check_count(step, term)
                if term.count is None:
                    self._sums.add(term.name, term.position, term.total * len(samples), len(samples))
                else:
                    self._sums.add(term.name, term.position, term.total, term.count)
        if not verdict.skip:
            self._sums.add("grad_norm", 0, verdict.grad_norm, 1)

    def _check_count(self, step: int, term: Term[float]) -> None:
        assumed, count = term.assumed_count, term.count
        if assumed is None or count is None or math.isclose(assumed, count, rel_tol=1e-5):
            return
        if not self.has_counts:
            raise unknown_counts(f"Means with different counts ({assumed:g} and {count:g})")
        raise InputError(
            f"at step {step}, counts(batch) gave {assumed:g} for a Mean whose count in the loss is "
            f"{count:g}. Return the same counts, in the order in which the loss adds the Means."
        )

    def _fail(self, step: int, micro_batches: list[MicroBatchReading[float]]) -> None:
        message = f"step {step} was skipped: {'; '.join(self._causes(micro_batches)[:4])}"
        if self._failures_in_a_row >= self.max_failures:
            raise TooManyFailures(
                f"{message}. That makes {self._failures_in_a_row} in a row, so the run stops, with its weights as they "
                "were before. Check those samples, lower the learning rate, or raise max_nonfinite_steps.",
                good_step=step - self._failures_in_a_row,
            )
        self.processes.warn(message)

    def _causes(self, micro_batches: list[MicroBatchReading[float]]) -> list[str]:
        causes = []
        for samples, terms in micro_batches:
            nonfinite = {
                term.name: number
                for term in terms
                for number in (term.total, term.count, term.assumed_count)
                if number is not None and not math.isfinite(number)
            }
            if "loss" in nonfinite:
                named = ", ".join(f"{name} = {value}" for name, value in nonfinite.items())
                causes.append(f"non-finite {named} on samples {name_samples(self.dataset, samples.tolist())}")
        if causes:
            return causes
        every = name_samples(self.dataset, (index for samples, _ in micro_batches for index in samples.tolist()))
        return [f"the loss was finite, but a gradient or buffer was non-finite, on samples {every}"]
