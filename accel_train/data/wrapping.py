"""The base of the orders that are laid over one dataset."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from accel_train.data.datasets import Located, OrderedDataset, check_dataset, members, stage
from accel_train.errors import InputError


class Wrapper(OrderedDataset):
    """It has the samples of `dataset`, under the same indices."""

    def __init__(self, dataset: Any) -> None:
        kind = type(self).__name__
        self.dataset = check_dataset(dataset, f"the dataset of {kind}")
        if isinstance(dataset, OrderedDataset) and members(dataset):
            raise InputError(
                f"{kind} would undo the order of the {type(dataset).__name__} inside it. Put it around a plain "
                "dataset, and combine the results with Mix."
            )

    def __len__(self) -> int:
        return len(self.dataset)

    def _members(self) -> Sequence[Any]:
        return [self.dataset]

    def _locate(self, index: int) -> Located:
        return Located(self.dataset, index)

    def _stage(self, indices: Sequence[int], ahead: Sequence[int]) -> None:
        stage(self.dataset, indices, ahead)
