"""Finding out which samples a `collate` has dropped, as those that pass over unreadable files do."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from accel_train.runtime.nested import leaves, tensors


class DropFinder:
    """A batch with fewer rows than samples may also be packed, or have time as its first axis. So each sample is
    then collated alone, and it counts as dropped only if the numbers agree.
    """

    def __init__(self, collate: Callable[[list[Any]], Any]) -> None:
        self._collate = collate
        self._has_other_rows = False  # whether this collate's rows have proved to be no samples

    def kept(self, samples: list[Any], batch: Any) -> list[int]:
        """The positions of the samples that are in the batch."""
        every, rows = list(range(len(samples))), _rows(batch)
        if rows == len(samples):
            return every
        present = [position for position in every if samples[position] is not None]
        if rows is None or rows == len(present):
            return present
        if rows > len(samples) or self._has_other_rows:
            return present
        alone = [position for position in present if self.is_kept_alone(samples[position])]
        self._has_other_rows = alone == present
        return alone if len(alone) == rows else present

    def is_kept_alone(self, sample: Any) -> bool:
        try:
            return _rows(self._collate([copy.deepcopy(sample)])) != 0
        except (IndexError, ValueError, RuntimeError, TypeError):  # as collating nothing does
            return False


def _rows(batch: Any) -> int | None:
    """The length of the first axis, if all of a batch's tensors agree on it."""
    if all(leaf is None for leaf in leaves(batch)):
        return 0
    lengths = {len(tensor) for tensor in tensors(batch) if tensor.ndim}
    return lengths.pop() if len(lengths) == 1 else None
