"""Batches whose samples share a key, such as an aspect ratio."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from accel_train.config.describing import JsonObject
from accel_train.data.columns import as_codes, chunks, column, digest_column
from accel_train.data.datasets import identity
from accel_train.data.order import Layout, Order, Shuffle
from accel_train.data.seeds import derive_seed
from accel_train.data.shuffling import Shares
from accel_train.data.wrapping import Wrapper
from accel_train.errors import InputError

MAX_BUCKETS = 4096


class Buckets(Wrapper):
    """Makes each step's batch from samples that share a key. So does evaluation, which takes each sample once.

    A bucket comes up in proportion to its size, and walks its own epochs. One that is smaller than a batch repeats its
    samples within that batch.

    Args:
        dataset: anything with `__len__` and `__getitem__`.
        keys: a number, text or tuple for each sample, or the name of the dataset's attribute or column that has them.

    Example:
        >>> import torch, accel_train as at
        >>> pictures = [torch.rand(3, 4, width) for width in [4, 6, 8] * 10]
        >>> by_width = at.Buckets([(x, x) for x in pictures], keys=[x.shape for x in pictures])
        >>> task = at.Supervised(torch.nn.Conv2d(3, 3, 1), torch.nn.functional.mse_loss)
        >>> at.Trainer(task, by_width, at.TrainConfig(epochs=1, batch_size=5)).fit().step
        6
    """

    def __init__(self, dataset: Any, keys: Any) -> None:
        super().__init__(dataset)
        self._codes, counts = as_codes(column(dataset, keys, "keys"), "keys")
        self._bucket_codes = np.flatnonzero(counts)
        self._sizes: list[int] = counts[self._bucket_codes].tolist()
        if len(self._sizes) > MAX_BUCKETS:
            raise InputError(f"keys has {len(self._sizes):,} distinct values. Round them to at most {MAX_BUCKETS:,}.")
        # In place of a list of each bucket's samples: how many of them lie before the end of each stretch.
        self._stretch = max(2048, 16 * len(self._sizes))
        each = (
            np.bincount(self._codes[c].astype(np.int64), minlength=len(counts))
            for c in chunks(len(self), self._stretch)
        )
        self._ends = np.cumsum(np.stack([in_stretch[self._bucket_codes] for in_stretch in each], axis=1), axis=1)

    def _samples(self, bucket: int, ranks: Sequence[int]) -> list[int]:
        """The dataset indices of the bucket's samples with these ranks."""
        ends, code, indices = self._ends[bucket], self._bucket_codes[bucket], []
        found = functools.cache(lambda start: np.flatnonzero(self._codes[start : start + self._stretch] == code))
        for rank, stretch in zip(ranks, np.searchsorted(ends, ranks, side="right").tolist(), strict=True):
            start = stretch * self._stretch
            indices.append(start + int(found(start)[rank - ends[stretch]]))  # counted from the stretch's end
        return indices

    def _order(self, layout: Layout) -> Order:
        return _BucketOrder(self, layout)

    def _evaluation_groups(self) -> list[Sequence[int]]:
        return [np.flatnonzero(self._codes == code).tolist() for code in self._bucket_codes]

    def _stand_in(self, index: int, seed: int) -> int:
        bucket = int(np.searchsorted(self._bucket_codes, self._codes[index]))
        return self._samples(bucket, [seed % self._sizes[bucket]])[0]

    def _identity(self) -> JsonObject:
        return {"keys": digest_column(self._codes, np.int32), "dataset": identity(self.dataset)}


class _BucketOrder(Order):
    def __init__(self, buckets: Buckets, layout: Layout) -> None:
        super().__init__(len(buckets))
        self._buckets, self._batch_size = buckets, layout.batch_size
        self._shares = Shares(buckets._sizes, layout.seed)
        seeds = (derive_seed(layout.seed, "bucket", number) for number in range(len(buckets._sizes)))
        self._shuffles = [Shuffle(size, seed, block=256) for size, seed in zip(buckets._sizes, seeds, strict=True)]

    def indices(self, start: int, stop: int) -> list[int]:
        indices = []
        for step in range(start // self._batch_size, (stop - 1) // self._batch_size + 1):
            bucket, turn = self._shares.taker(step)
            shift = (turn - step) * self._batch_size  # from the run's positions to the bucket's own
            first, last = max(start, step * self._batch_size), min(stop, (step + 1) * self._batch_size)
            indices += self._buckets._samples(bucket, self._shuffles[bucket].indices(first + shift, last + shift))
        return indices
