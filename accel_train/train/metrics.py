"""What a step reports. Its numbers stay on the device until a MetricBuffer reads those of many steps at once."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor

from accel_train.checkpoint.manifest import Tally
from accel_train.config.optimizers import MAIN
from accel_train.data.datasets import name_samples
from accel_train.data.order import MicroBatchSpec
from accel_train.errors import InputError, RunError
from accel_train.mean import Mean, Sums
from accel_train.runtime.distributed import Distributed

Number = TypeVar("Number")  # Tensor | float as it was taken, and float once it has been read back

_GRAD_NORM = "grad_norm"
_USERS_GRAD_NORM = "$grad_norm"  # how a loss term of that name is summed


class Term(NamedTuple, Generic[Number]):
    """One part of one loss term. Without a count, `total` is a mean over the micro-batch's samples."""

    name: str
    position: int
    total: Number
    count: Number | None  # type: ignore[assignment]
    assumed_count: Number | None  # what the gradient was divided by, where that was not read from this part
    in_batch: Number | None = None  # the whole batch's value, where it is no mean of the micro-batches'


class MicroBatchResult(NamedTuple, Generic[Number]):
    """The loss terms of one forward pass, and the dataset indices of its samples: none, if it was padding."""

    samples: list[int]
    terms: list[Term[Number]]

    @classmethod
    def of(cls, spec: MicroBatchSpec, terms: list[Term]) -> MicroBatchResult:
        return cls(list(spec.indices[: spec.size]), terms)


class SkipDecision(NamedTuple, Generic[Number]):
    """Whether an update is skipped. A skip that is no failure is fp16 finding its loss scale."""

    grad_norm: Number
    skip: Number
    failures_in_a_row: Number


class PhaseResult(NamedTuple, Generic[Number]):
    """One phase of one step, on one process."""

    phase: str
    micro_batches: list[MicroBatchResult[Number]]
    decision: SkipDecision[Number]


def take_terms(
    terms: dict[str, Mean], assumed_counts: dict[int, Tensor | float], device: torch.device
) -> list[Term[Tensor | float]]:
    """Copies of the terms' numbers, which later writes cannot change."""

    def copy(number: Tensor | float) -> Tensor | float:
        if not isinstance(number, Tensor) or number.device.type != device.type:
            return float(number)
        return number.detach().to(torch.promote_types(number.dtype, torch.float32), copy=True)

    taken = []
    for name, term in terms.items():
        for position, (total, count) in enumerate(term.parts):
            is_assumed = name == "loss" and position in assumed_counts
            assumed_count = copy(assumed_counts[position]) if is_assumed else None
            taken.append(Term(name, position, copy(total), None if count is None else copy(count), assumed_count))
    return taken


def read_back(results: list[PhaseResult]) -> list[PhaseResult[float]]:
    """The same results with plain numbers, for one wait on the device."""
    records = [
        record for each in results for record in (each.decision, *(t for m in each.micro_batches for t in m.terms))
    ]
    on_device = [value for record in records for value in record if isinstance(value, Tensor)]
    numbers = iter(torch.stack(on_device).tolist() if on_device else ())

    def read(record: Any) -> Any:
        return record._make([next(numbers) if isinstance(value, Tensor) else value for value in record])

    plain = []
    for phase, micro_batches, decision in results:
        decision = read(decision)
        micro_batches = [MicroBatchResult(samples, list(map(read, terms))) for samples, terms in micro_batches]
        plain.append(PhaseResult(phase, micro_batches, decision))
    return plain


def add_terms(sums: Sums, micro_batches: Iterable[MicroBatchResult[float]], own_values: bool = False) -> None:
    """Add the terms of those micro-batches that were not padding: as the whole batch has them, or their own."""
    for samples, terms in micro_batches:
        for name, position, total, count, _, in_batch in terms if samples else ():
            total = total if in_batch is None or own_values else in_batch
            weighted = (total * len(samples), len(samples)) if count is None else (total, count)
            sums.add(_USERS_GRAD_NORM if name == _GRAD_NORM else str(name), position, *weighted)


def summed_terms(
    results: list[PhaseResult[float]], distributed: Distributed
) -> list[list[tuple[str, int, float, float]]]:
    """For each result, the name, position, total and count of each part over all processes. All must call this."""
    parts = []
    for result in results:
        add_terms(sums := Sums(), result.micro_batches)
        parts.append({(name, n): pair for name, pairs in sums.as_json().items() for n, pair in enumerate(pairs)})
    if distributed.world_size > 1 and results:
        own_keys = list(dict.fromkeys(key for each in parts for key in each))
        keys = list(dict.fromkeys(key for share in distributed.distinct(own_keys) for key in share))
        table = [[[*each[key], 1] if key in each else [0, 0, 0] for key in keys] for each in parts]
        totals = distributed.total_on_host(torch.tensor(table, dtype=torch.float64, device="cpu")).tolist()
        parts = [{key: pair for key, (*pair, is_there) in zip(keys, row, strict=True) if is_there} for row in totals]
    return [[(*key, total, count) for key, (total, count) in each.items()] for each in parts]


def _check_counts(step: int, result: PhaseResult[float]) -> None:
    counted = () if result.decision.failures_in_a_row else (each for each in result.micro_batches if each.samples)
    for _, _, _, count, assumed, _ in (term for each in counted for term in each.terms):
        if assumed is not None and count is not None and not math.isclose(assumed, count, rel_tol=1e-5):
            raise InputError(
                f"at step {step}, counts(batch) gave {assumed:g} for a Mean whose count in the loss is "
                f"{count:g}. Return the same counts, in the order in which the loss adds the Means."
            )


def term_means(sums: Sums) -> dict[str, float]:
    """The mean of each of the Task's loss terms."""
    means = sums.means(empty=0.0)
    return {_GRAD_NORM if name == _USERS_GRAD_NORM else name: means[name] for name in means if name != _GRAD_NORM}


class TooManyFailures(RunError):
    """Non-finite steps in a row. Nothing was applied after `good_step`."""

    def __init__(self, message: str, good_step: int = 0) -> None:
        super().__init__(message)
        self.good_step = good_step


class MetricBuffer:
    """Sums each phase's loss terms since the last report, and tells the user of skipped steps.

    Sums are made step by step, so it never matters when they are read. `dataset` names samples, and
    `advice(step)` is added to the warning about a skipped step.
    """

    def __init__(
        self,
        phases: list[str],
        distributed: Distributed,
        dataset: Any,
        max_failures: int,
        advice: Callable[[int], str],
    ) -> None:
        self._distributed, self._dataset = distributed, dataset
        self._max_failures, self._advice = max_failures, advice
        self.tallies = {phase: Tally() for phase in phases}  # as of the last `flush`
        self._pending: dict[int, list[PhaseResult]] = {}

    def __len__(self) -> int:
        """The number of steps that have yet to be read."""
        return len(self._pending)

    def add(self, step: int, results: list[PhaseResult]) -> None:
        self._pending[step] = results

    def flush(self) -> None:
        """Read the pending steps, in one copy from the device. Every process must call this."""
        pending = self._pending
        if not pending:
            return
        steps = [step for step, results in pending.items() for _ in results]
        mine = read_back([result for results in pending.values() for result in results])
        self._distributed.each(lambda: list(map(_check_counts, steps, mine)))
        tallies, fatal = dict(self.tallies), None
        sums = {phase: Sums(tally.sums) for phase, tally in tallies.items()}
        for step, (phase, own, decision), terms in zip(steps, mine, summed_terms(mine, self._distributed), strict=True):
            if fatal and step > fatal[1]:
                break
            failures = int(decision.failures_in_a_row)  # all processes have the same decision
            tallies[phase] = Tally({}, tallies[phase].skipped + int(decision.skip), failures)
            if failures:
                micro_batches = [each for share in self._distributed.gather(own) for each in share if each.samples]
                message = self._report_failure(step, phase, failures, micro_batches)
                fatal = (message, step) if message else fatal
                continue
            for part in terms:
                sums[phase].add(*part)
            if not decision.skip:
                sums[phase].add(_GRAD_NORM, 0, decision.grad_norm, 1)
        tallies = {phase: dataclasses.replace(tally, sums=sums[phase].as_json()) for phase, tally in tallies.items()}
        self.tallies, self._pending = tallies, {}
        if fatal:
            self._give_up(*fatal)

    def report(self, phase: str) -> tuple[dict[str, float], dict[str, float]]:
        """The means since `reset`, as of the last `flush`: of the Task's loss terms, and of our own figures."""
        tally = self.tallies[phase]
        sums = Sums(tally.sums)
        ours = {name: mean for name, mean in sums.means(empty=0.0).items() if name == _GRAD_NORM}
        return term_means(sums), ours | {"skipped_steps": tally.skipped}

    def reset(self) -> None:
        """Begin the sums of the next report."""
        self.tallies = {phase: dataclasses.replace(tally, sums={}) for phase, tally in self.tallies.items()}

    def state_dict(self) -> dict[str, Any]:
        """Every process must call this."""
        self.flush()
        others = {phase: tally for phase, tally in self.tallies.items() if phase != MAIN}
        phases = list(self.tallies) if others else []
        return {"phases": phases, "sums": self.tallies.get(MAIN, Tally()), "phase_sums": others}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved = {MAIN: state["sums"], **state["phase_sums"]}
        self.tallies = {phase: saved.get(phase, Tally()) for phase in self.tallies}

    def _give_up(self, message: str, step: int) -> NoReturn:
        """The run goes back over the steps in which every phase failed."""
        good_step = step - min(tally.failures for tally in self.tallies.values())
        self.tallies = {phase: dataclasses.replace(tally, failures=0) for phase, tally in self.tallies.items()}
        raise TooManyFailures(message, good_step)

    def _report_failure(
        self, step: int, phase: str, in_a_row: int, micro_batches: list[MicroBatchResult[float]]
    ) -> str | None:
        """Warn of a skipped step, or return the error message if it is one too many."""
        is_only_phase = len(self.tallies) == 1
        what = f"step {step}" if is_only_phase else f"the phase {phase} of step {step}"
        message = f"{what} was skipped: {'; '.join(self._causes(micro_batches)[:4])}."
        if in_a_row < self._max_failures:
            self._distributed.warn(f"{message} {self._advice(step)}".rstrip())
            return None
        return (
            f"{message} That makes {in_a_row} in a row, so the run stops, with "
            + ("its" if is_only_phase else "that phase's")
            + " weights as they were before. "
            + "Check those samples, lower the learning rate, or raise max_nonfinite_steps."
            + (f" {self._advice(step - in_a_row + 1)}" if step > 1 else "")  # or else no run has been written
        )

    def _causes(self, micro_batches: list[MicroBatchResult[float]]) -> list[str]:
        causes = []
        for samples, terms in micro_batches:
            nonfinite = {
                term.name: number
                for term in terms
                for number in (term.total, term.count, term.assumed_count)
                if number is not None and not math.isfinite(number) and not math.isfinite(term.in_batch or math.nan)
            }
            if "loss" in nonfinite:
                named = ", ".join(f"{name} = {value}" for name, value in nonfinite.items())
                causes.append(f"non-finite {named} on samples {name_samples(self._dataset, samples)}")
        every = name_samples(self._dataset, (index for samples, _ in micro_batches for index in samples))
        return causes or [f"the loss was finite, but a gradient or buffer was non-finite, on samples {every}"]
