"""Reading back what the steps left on the device, once per report: the sums for the log, and what went wrong."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from accel_train.checkpoint.manifest import Tally
from accel_train.data.datasets import name_samples
from accel_train.errors import InputError, RunError
from accel_train.mean import Sums
from accel_train.runtime.processes import Processes
from accel_train.training.readings import MicroBatchReading, PhaseReading, Term, Verdict, read_back
from accel_train.training.weighting import unknown_counts

MAX_PENDING_STEPS = 10_000
_GRAD_NORM = "grad_norm"
_USERS_GRAD_NORM = "$grad_norm"  # how a loss term of that name is summed


class TooManyFailures(RunError):
    """Non-finite steps in a row. Nothing was applied after `good_step`."""

    def __init__(self, message: str, good_step: int = 0) -> None:
        super().__init__(message)
        self.good_step = good_step


@dataclass
class _Books:
    sums: Sums
    skipped: int
    failures_in_a_row: int
    pending: dict[int, list[PhaseReading]] = field(default_factory=dict)


class Report(NamedTuple):
    """The means since the last report: of the Task's loss terms, and of our own figures."""

    terms: dict[str, float]
    ours: dict[str, float]


class Ledger:
    """Sums the loss terms since the last report. Sums are made step by step, so it never matters when they are read."""

    def __init__(
        self, saved: Tally, dataset: object, has_counts: bool, max_failures: int, processes: Processes
    ) -> None:
        self.dataset, self.has_counts, self.max_failures, self.processes = dataset, has_counts, max_failures, processes
        # Replaced in one assignment, so that an exception at any line counts no step twice.
        self._books = _Books(Sums(saved.sums), saved.skipped, saved.failures)

    @property
    def is_full(self) -> bool:
        return len(self._books.pending) >= MAX_PENDING_STEPS

    @property
    def skipped(self) -> int:
        return self._books.skipped

    def add(self, step: int, readings: list[PhaseReading]) -> None:
        self._books.pending[step] = readings

    def tally(self) -> Tally:
        """What a checkpoint keeps, as of the last `settle`."""
        return Tally(self._books.sums.as_json(), self._books.skipped, self._books.failures_in_a_row)

    def report(self) -> Report:
        """As of the last `settle`."""
        terms = self._books.sums.means(empty=0.0)
        ours = {_GRAD_NORM: terms.pop(_GRAD_NORM)} if _GRAD_NORM in terms else {}
        if _USERS_GRAD_NORM in terms:
            terms[_GRAD_NORM] = terms.pop(_USERS_GRAD_NORM)
        return Report(terms, ours | {"skipped_steps": self._books.skipped})

    def begin_report(self) -> None:
        self._books = dataclasses.replace(self._books, sums=Sums())

    def settle(self) -> None:
        """Read the pending steps, in one copy from the device and one exchange. Every process must call this."""
        pending = self._books.pending
        if not pending:
            return
        by_rank = self.processes.gather(read_back(list(pending.values())))
        books = dataclasses.replace(self._books, sums=Sums(self._books.sums.as_json()), pending={})
        try:
            for step, *phases_by_rank in zip(pending, *by_rank, strict=True):
                for ranks in zip(*phases_by_rank, strict=True):
                    self._enter(books, step, ranks)
        except TooManyFailures:  # the run goes back to the step before them
            self._books = dataclasses.replace(books, failures_in_a_row=0)
            raise
        self._books = books

    def _enter(self, books: _Books, step: int, ranks: tuple[PhaseReading[float], ...]) -> None:
        verdict: Verdict[float] = ranks[0].verdict  # all ranks have the same
        micro_batches = [reading for rank in ranks for reading in rank.micro_batches if len(reading.samples)]
        books.failures_in_a_row = int(verdict.failures_in_a_row)
        books.skipped += int(verdict.skip)
        if books.failures_in_a_row:
            self._fail(step, books.failures_in_a_row, micro_batches)
            return
        for samples, terms in micro_batches:
            for term in terms:
                self._check_count(step, term)
                name = _USERS_GRAD_NORM if term.name == _GRAD_NORM else str(term.name)
                if term.count is None:
                    books.sums.add(name, term.position, term.total * len(samples), len(samples))
                else:
                    books.sums.add(name, term.position, term.total, term.count)
        if not verdict.skip:
            books.sums.add(_GRAD_NORM, 0, verdict.grad_norm, 1)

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

    def _fail(self, step: int, in_a_row: int, micro_batches: list[MicroBatchReading[float]]) -> None:
        message = f"step {step} was skipped: {'; '.join(self._causes(micro_batches)[:4])}"
        if in_a_row >= self.max_failures:
            raise TooManyFailures(
                f"{message}. That makes {in_a_row} in a row, so the run stops, with its weights as they "
                "were before. Check those samples, lower the learning rate, or raise max_nonfinite_steps.",
                good_step=step - in_a_row,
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
