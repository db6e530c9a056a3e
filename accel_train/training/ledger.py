"""Reading back what the steps left on the device, once per report: the sums for the log, and what went wrong."""

from __future__ import annotations

import dataclasses
import math
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from accel_train.checkpoint.manifest import Tally
from accel_train.data.datasets import name_samples
from accel_train.errors import InputError, RunError
from accel_train.mean import Sums
from accel_train.training.job import Job
from accel_train.training.readings import MicroBatchReading, PhaseReading, Term, Verdict, read_back, weighed
from accel_train.training.weighting import declares_counts, unknown_counts

MAX_PENDING_STEPS = 10_000
_GRAD_NORM = "grad_norm"
_USERS_GRAD_NORM = "$grad_norm"  # how a loss term of that name is summed


class TooManyFailures(RunError):
    """Non-finite steps in a row. Nothing was applied after `good_step`."""

    def __init__(self, message: str, good_step: int = 0) -> None:
        super().__init__(message)
        self.good_step = good_step


@dataclass
class _Account:
    """One phase's."""

    sums: Sums
    skipped: int
    failures_in_a_row: int
    last_straw: str = ""  # what to tell the user, once there have been too many failures

    @classmethod
    def of(cls, tally: Tally) -> _Account:
        return cls(Sums(tally.sums), tally.skipped, tally.failures)

    def tally(self) -> Tally:
        return Tally(self.sums.as_json(), self.skipped, self.failures_in_a_row)


class _Books(NamedTuple):
    accounts: dict[str, _Account]
    pending: dict[int, list[PhaseReading]]


class Report(NamedTuple):
    """The means since the last report: of the Task's loss terms, and of our own figures."""

    terms: dict[str, float]
    ours: dict[str, float]


class Ledger:
    """Sums the loss terms since the last report. Sums are made step by step, so it never matters when they are read."""

    def __init__(self, saved: Mapping[str, Tally], job: Job) -> None:
        """`saved` has an entry for each phase."""
        self.dataset, self.has_counts, self.distributed = job.train_data, declares_counts(job.task), job.distributed
        self.max_failures = job.config.max_nonfinite_steps
        self._job = job
        # Replaced in one assignment, so that an exception at any line counts no step twice.
        self._books = _Books({phase: _Account.of(tally) for phase, tally in saved.items()}, {})

    @property
    def is_full(self) -> bool:
        return len(self._books.pending) >= MAX_PENDING_STEPS

    @property
    def skipped(self) -> int:
        return sum(account.skipped for account in self._books.accounts.values())

    def add(self, step: int, readings: list[PhaseReading]) -> None:
        self._books.pending[step] = readings

    def tallies(self) -> dict[str, Tally]:
        """What a checkpoint keeps of each phase, as of the last `settle`."""
        return {phase: account.tally() for phase, account in self._books.accounts.items()}

    def report(self, phase: str) -> Report:
        """As of the last `settle`."""
        account = self._books.accounts[phase]
        terms = account.sums.means(empty=0.0)
        ours = {_GRAD_NORM: terms.pop(_GRAD_NORM)} if _GRAD_NORM in terms else {}
        if _USERS_GRAD_NORM in terms:
            terms[_GRAD_NORM] = terms.pop(_USERS_GRAD_NORM)
        return Report(terms, ours | {"skipped_steps": account.skipped})

    def begin_report(self) -> None:
        accounts = {phase: dataclasses.replace(account, sums=Sums()) for phase, account in self._books.accounts.items()}
        self._books = _Books(accounts, self._books.pending)

    def settle(self) -> None:
        """Read the pending steps, in one copy from the device and one exchange. Every process must call this."""
        pending = self._books.pending
        if not pending:
            return
        by_rank = self.distributed.gather_small(read_back(list(pending.values())))
        accounts = {phase: _Account.of(tally) for phase, tally in self.tallies().items()}
        for step, *phases_by_rank in zip(pending, *by_rank, strict=True):
            for ranks in zip(*phases_by_rank, strict=True):
                account = accounts[ranks[0].phase]
                self._enter(account, step, ranks)
                if account.failures_in_a_row:
                    self._note_failure(account, step, ranks)
            if any(account.last_straw for account in accounts.values()):
                self._give_up(accounts, step)
        self._books = _Books(accounts, {})

    def _give_up(self, accounts: dict[str, _Account], step: int) -> NoReturn:
        """The run goes back over the steps in which every phase failed."""
        good_step = step - min(account.failures_in_a_row for account in accounts.values())
        message = next(account.last_straw for account in accounts.values() if account.last_straw)
        fresh = {phase: _Account(account.sums, account.skipped, 0) for phase, account in accounts.items()}
        self._books = _Books(fresh, {})
        raise TooManyFailures(message, good_step)

    def _enter(self, account: _Account, step: int, ranks: tuple[PhaseReading[float], ...]) -> None:
        verdict: Verdict[float] = ranks[0].verdict  # all ranks have the same
        account.failures_in_a_row = int(verdict.failures_in_a_row)
        account.skipped += int(verdict.skip)
        if account.failures_in_a_row:
            return
        for samples, terms in _with_samples(ranks):
            for term in terms:
                self._check_count(step, term)
                name = _USERS_GRAD_NORM if term.name == _GRAD_NORM else str(term.name)
                account.sums.add(name, term.position, *weighed(term, len(samples)))
        if not verdict.skip:
            account.sums.add(_GRAD_NORM, 0, verdict.grad_norm, 1)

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

    def _note_failure(self, account: _Account, step: int, ranks: tuple[PhaseReading[float], ...]) -> None:
        phase, in_a_row = ranks[0].phase, account.failures_in_a_row
        is_only_phase = len(self._books.accounts) == 1
        what = f"step {step}" if is_only_phase else f"the phase {phase} of step {step}"
        message = f"{what} was skipped: {'; '.join(self._causes(_with_samples(ranks))[:4])}"
        if in_a_row < self.max_failures:
            self.distributed.warn(message if self._job.is_retraced else f"{message}. {self._how_to_replay(step)}")
            return
        whose = "its" if is_only_phase else "that phase's"
        account.last_straw = (
            f"{message}. That makes {in_a_row} in a row, so the run stops, with {whose} weights as they "
            "were before. Check those samples, lower the learning rate, or raise max_nonfinite_steps."
        )
        if step > 1:  # or else no run has been written
            account.last_straw += f" {self._how_to_replay(step - in_a_row + 1)}"

    def _how_to_replay(self, step: int) -> str:
        command = f"accel-train replay {shlex.quote(str(self._job.config.run_dir))} --step {step}"
        if self._job.config.train_data is None:  # it was built in Python
            return f"To see why, call trainer.replay({step}), or with --config FILE run: {command}"
        return f"To see why, run: {command}"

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


def _with_samples(ranks: tuple[PhaseReading[float], ...]) -> list[MicroBatchReading[float]]:
    return [reading for rank in ranks for reading in rank.micro_batches if len(reading.samples)]
