"""What a step reports. Its numbers stay on the device until `read_back` fetches those of many steps at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from accel_train.mean import Mean

Number = TypeVar("Number")  # Tensor | float as it was taken, and float once it has been read back


class Term(NamedTuple, Generic[Number]):
    """One part of one loss term. Without a count, `total` is a mean over the micro-batch's samples."""

    name: str
    position: int
    total: Number
    count: Number | None  # type: ignore[assignment]
    assumed_count: Number | None  # what the gradient was divided by, where that was not read from this part


class MicroBatchReading(NamedTuple, Generic[Number]):
    """The loss terms of one forward pass, and the dataset indices of its samples: none, if it was padding."""

    samples: np.ndarray
    terms: list[Term[Number]]


class Verdict(NamedTuple, Generic[Number]):
    """Whether an update is skipped. A skip that is no failure is fp16 finding its loss scale."""

    grad_norm: Number
    skip: Number
    failures_in_a_row: Number


class PhaseReading(NamedTuple, Generic[Number]):
    """One phase of one step, on one process."""

    phase: str
    micro_batches: list[MicroBatchReading[Number]]
    verdict: Verdict[Number]


def weighed(term: Term[float], samples: int) -> tuple[float, float]:
    """A term's total and count, in a micro-batch of so many samples."""
    return (term.total * samples, samples) if term.count is None else (term.total, term.count)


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


def read_back(steps: list[list[PhaseReading]]) -> list[list[PhaseReading[float]]]:
    """The same readings with plain numbers, for one wait on the device."""
    on_device: list[Tensor] = []
    _map_numbers(on_device.append, steps)
    numbers = iter(torch.stack(on_device).tolist() if on_device else ())
    return _map_numbers(lambda _: next(numbers), steps)


def _map_numbers(function: Callable[[Tensor], object], steps: list[list[PhaseReading]]) -> list[list[PhaseReading]]:
    """What `map_tensors` would do, spelt out because that costs a small model a twentieth of its step."""

    def number(value: object) -> object:
        return function(value) if isinstance(value, Tensor) else value

    def micro_batch(reading: MicroBatchReading) -> MicroBatchReading:
        terms = [
            Term(t.name, t.position, number(t.total), number(t.count), number(t.assumed_count)) for t in reading.terms
        ]
        return MicroBatchReading(reading.samples, terms)

    def phase(reading: PhaseReading) -> PhaseReading:
        micro_batches = list(map(micro_batch, reading.micro_batches))
        return PhaseReading(reading.phase, micro_batches, Verdict(*map(number, reading.verdict)))

    return [list(map(phase, phases)) for phases in steps]
