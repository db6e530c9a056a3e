"""Noticing values that number a micro-batch's own samples, and so would name other samples once they are joined."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from accel_train.runtime.joining import Unjoinable
from accel_train.runtime.nested import leaves

_BEYOND_CHANCE = 24  # rows after each micro-batch's first. Random labels fit each at most half the time


class PositionWatch:
    """Refuses a column that keeps holding each of 0 to n - 1 once, for the n samples of every micro-batch.

    It stops looking, and so waiting for the device, once no column is left that has always done so.
    """

    def __init__(self) -> None:
        self._columns: set[tuple[int, int]] | None = None
        self._rows = 0

    def note(self, values: Sequence[Any], sizes: Sequence[int]) -> None:
        """Takes what `collate` and `predict` have made of the micro-batches that are to be joined."""
        for value, size in zip(values, sizes, strict=True):
            if size > 1 and self._columns != set():
                found = _numbering_columns(value, size)
                self._columns = found if self._columns is None else found & self._columns
                self._rows += size - 1
        if self._columns and self._rows >= _BEYOND_CHANCE:
            raise Unjoinable(
                "collate or predict numbers the samples within each micro-batch, which would name other samples in the "
                "whole batch. Number them in the loss, or if these are class labels choose another micro_batch_size"
            )


def _numbering_columns(value: Any, size: int) -> set[tuple[int, int]]:
    arrays = (leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor | np.ndarray))
    found = set()
    for number, array in enumerate(each for each in arrays if each.ndim in (1, 2) and len(each) == size):
        if isinstance(array, np.ndarray) and array.dtype.kind in "iuf":
            array = torch.from_numpy(array.astype(np.float64))
        if isinstance(array, torch.Tensor) and array.layout == torch.strided and not array.is_complex():
            ordered = array.detach().cpu().float().reshape(size, -1).sort(0).values
            found |= {(number, column) for [column] in (torch.arange(size) == ordered.T).all(1).nonzero().tolist()}
    return found
