"""Samples drawn with replacement, by weight."""

from __future__ import annotations

from typing import Any

import numpy as np

from accel_train.config.describing import JsonObject
from accel_train.data.columns import as_codes, as_weights, chunks, column, digest_column
from accel_train.data.datasets import identity
from accel_train.data.order import Blockwise, Layout, Order
from accel_train.data.shuffling import hashed, scramble
from accel_train.data.wrapping import Wrapper
from accel_train.errors import InputError

_GROUP = 128  # samples. A draw picks a group by its total, and then looks inside it.


class Weighted(Wrapper):
    """Draws samples with replacement, by weight. An epoch is `len(dataset)` draws, and evaluation takes each once.

    Args:
        dataset: anything with `__len__` and `__getitem__`.
        weights: a number of 0 or more for each sample, or the name of the dataset's attribute or column that has them.
        classes: a label for each sample, or such a name. Each class then comes up equally often, and `weights`, if
            given, apply within a class.

    Example:
        >>> import torch, accel_train as at
        >>> labels = torch.tensor([0] * 95 + [1] * 5)
        >>> balanced = at.Weighted(torch.utils.data.TensorDataset(torch.randn(100, 4), labels), classes=labels)
        >>> task = at.Supervised(torch.nn.Linear(4, 2), torch.nn.functional.cross_entropy)
        >>> at.Trainer(task, balanced, at.TrainConfig(epochs=2, batch_size=20)).fit().step
        10
    """

    def __init__(self, dataset: Any, weights: Any = None, *, classes: Any = None) -> None:
        super().__init__(dataset)
        if weights is None and classes is None:
            raise InputError("Weighted needs weights or classes, with one entry for each sample")
        self._weights = None if weights is None else as_weights(column(dataset, weights, "weights"), "weights")
        self._classes = None if classes is None else as_codes(column(dataset, classes, "classes"), "classes")
        self._class_factors = self._find_class_factors()
        totals = []
        for chunk in chunks(len(self)):
            chances = self._chances(chunk)
            totals.append(np.add.reduceat(chances, np.arange(0, len(chances), _GROUP)))
        self._group_ends = np.cumsum(np.concatenate(totals))

    def _find_class_factors(self) -> np.ndarray:
        if self._classes is None:
            return np.empty(0)
        codes, totals = self._classes
        if (weights := self._weights) is not None:
            each = (np.bincount(codes[c].astype(np.int64), weights[c], len(totals)) for c in chunks(len(self)))
            totals = sum(each, np.zeros(len(totals)))
        return np.divide(1.0, totals, out=np.zeros(len(totals)), where=totals > 0)

    def _chances(self, samples: slice | np.ndarray) -> np.ndarray:
        """In float64, and not yet divided by their sum."""
        if self._classes is None:
            assert self._weights is not None
            return self._weights[samples].astype(np.float64)
        factors = self._class_factors[self._classes.codes[samples]]
        return factors if self._weights is None else factors * self._weights[samples]

    def _pick(self, random_bits: np.ndarray) -> np.ndarray:
        groups = _first_above(self._group_ends, _uniform(random_bits) * self._group_ends[-1])
        candidates = groups[:, None] * _GROUP + np.arange(_GROUP)
        chances = self._chances(np.minimum(candidates, len(self) - 1)) * (candidates < len(self))
        ends = np.cumsum(chances, axis=1)
        targets = np.minimum(_uniform(scramble(random_bits)) * ends[:, -1], np.nextafter(ends[:, -1], 0))
        return groups * _GROUP + (ends <= targets[:, None]).sum(axis=1)

    def _order(self, layout: Layout) -> Order:
        return _Draws(self, layout.seed)

    def _stand_in(self, index: int, seed: int) -> int:
        return int(self._pick(scramble(np.array([seed], dtype=np.uint64)))[0])

    def _identity(self) -> JsonObject:
        weights = None if self._weights is None else digest_column(self._weights, np.float64)
        classes = None if self._classes is None else digest_column(self._classes.codes, np.int32)
        return {"weights": weights, "classes": classes, "dataset": identity(self.dataset)}


class _Draws(Order):
    def __init__(self, weighted: Weighted, seed: int) -> None:
        super().__init__(len(weighted))
        self._indices = Blockwise[int](lambda positions: weighted._pick(hashed(positions, seed, "weighted")), 2048)

    def indices(self, start: int, stop: int) -> list[int]:
        return self._indices(start, stop)


def _uniform(random_bits: np.ndarray) -> np.ndarray:
    return (random_bits >> np.uint64(11)) / 2.0**53


def _first_above(ends: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """A target that was rounded up to the total still falls on something with weight."""
    return np.searchsorted(ends, np.minimum(targets, np.nextafter(ends[-1], 0)), side="right")
