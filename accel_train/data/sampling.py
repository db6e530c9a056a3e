"""`Weighted` and `Buckets`: other sampling orders for one dataset, from values with one entry for each sample."""

from __future__ import annotations

import array
import functools
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from accel_train.config.describing import JsonObject
from accel_train.data.datasets import Located, OrderedDataset, check_dataset, identity, members, stage
from accel_train.data.order import Blockwise, Layout, Order, Shuffle, WeightedRoundRobin, hashed, scramble
from accel_train.data.seeds import derive_seed
from accel_train.errors import InputError, suggest

CHUNK = 2**20
_MAX_DIRECT_CODE = 2**16
MAX_BUCKETS = 4096
_GROUP = 128  # samples. A draw picks a group by its total, and then looks inside it.


class _Resampled(OrderedDataset):
    """A dataset with the samples of `dataset` under the same indices, and an order of its own."""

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


class Weighted(_Resampled):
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
        self._weights = None if weights is None else _as_weights(_column(dataset, weights, "weights"), "weights")
        self._classes = None if classes is None else _as_codes(_column(dataset, classes, "classes"), "classes")
        self._class_factors = self._find_class_factors()
        totals = []
        for chunk in _chunks(len(self)):
            chances = self._chances(chunk)
            totals.append(np.add.reduceat(chances, np.arange(0, len(chances), _GROUP)))
        self._group_ends = np.cumsum(np.concatenate(totals))

    def _find_class_factors(self) -> np.ndarray:
        if self._classes is None:
            return np.empty(0)
        codes, totals = self._classes
        if (weights := self._weights) is not None:
            each = (np.bincount(codes[c].astype(np.int64), weights[c], len(totals)) for c in _chunks(len(self)))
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
        return _WeightedOrder(self, layout.seed)

    def _replacement(self, index: int, seed: int) -> int:
        return int(self._pick(scramble(np.array([seed], dtype=np.uint64)))[0])

    def _identity(self) -> JsonObject:
        weights = None if self._weights is None else _digest_column(self._weights, np.float64)
        classes = None if self._classes is None else _digest_column(self._classes.codes, np.int32)
        return {"weights": weights, "classes": classes, "dataset": identity(self.dataset)}


class _WeightedOrder(Order):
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


class Buckets(_Resampled):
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
        self._codes, counts = _as_codes(_column(dataset, keys, "keys"), "keys")
        self._bucket_codes = np.flatnonzero(counts)
        self._sizes: list[int] = counts[self._bucket_codes].tolist()
        if len(self._sizes) > MAX_BUCKETS:
            raise InputError(f"keys has {len(self._sizes):,} distinct values. Round them to at most {MAX_BUCKETS:,}.")
        # In place of a list of each bucket's samples: how many of them lie before the end of each stretch.
        self._stretch = max(2048, 16 * len(self._sizes))
        each = (
            np.bincount(self._codes[c].astype(np.int64), minlength=len(counts))
            for c in _chunks(len(self), self._stretch)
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

    def _replacement(self, index: int, seed: int) -> int:
        bucket = int(np.searchsorted(self._bucket_codes, self._codes[index]))
        return self._samples(bucket, [seed % self._sizes[bucket]])[0]

    def _identity(self) -> JsonObject:
        return {"keys": _digest_column(self._codes, np.int32), "dataset": identity(self.dataset)}


class _BucketOrder(Order):
    def __init__(self, buckets: Buckets, layout: Layout) -> None:
        super().__init__(len(buckets))
        self._buckets, self._layout = buckets, layout
        self._shares = WeightedRoundRobin(buckets._sizes, layout.seed)
        seeds = (derive_seed(layout.seed, "bucket", number) for number in range(len(buckets._sizes)))
        self._shuffles = [Shuffle(size, seed, block=256) for size, seed in zip(buckets._sizes, seeds, strict=True)]
        self._counts = functools.cache(self._shares.counts)

    def indices(self, start: int, stop: int) -> list[int]:
        indices = []
        for step, first, last in self._layout.split(start, stop):
            bucket, draw = self._shares.source_of(step)
            before = self._layout_of(bucket).position(draw)
            indices += self._buckets._samples(bucket, self._shuffles[bucket].indices(before + first, before + last))
        return indices

    def _layout_of(self, bucket: int) -> Layout:
        return self._layout.of_part(lambda steps: self._counts(steps)[bucket])


class Codes(NamedTuple):
    """A small whole number for each sample, equal where their values are, and how many samples have each number."""

    codes: np.ndarray
    counts: np.ndarray


def _column(dataset: Any, values: Any, key: str) -> Any:
    """The values themselves, or those of the dataset's attribute or column of that name. An array is not copied."""
    if isinstance(values, str):
        values = _named(dataset, values, key)
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    elif hasattr(values, "__array__"):
        values = np.asarray(values)
    if isinstance(values, Mapping) or not hasattr(values, "__len__"):
        raise InputError(f"{key} must have one entry for each sample, or name such an attribute or column")
    if len(values) != len(dataset):
        raise InputError(f"{key} has {len(values):,} entries for {len(dataset):,} samples. Give one for each.")
    return values


def _named(dataset: Any, name: str, key: str) -> Any:
    columns = list(getattr(dataset, "column_names", None) or ())
    if name in columns:
        as_stored = dataset.with_format(None) if hasattr(dataset, "with_format") else dataset  # with no transform
        return as_stored[name][:]  # Hugging Face's datasets, and Shards
    if hasattr(dataset, name):
        values = getattr(dataset, name)
        return values() if callable(values) else values
    if isinstance(dataset, Subset):
        values = _column(dataset.dataset, name, key)
        return (
            values[np.asarray(dataset.indices)]
            if isinstance(values, np.ndarray)
            else [values[i] for i in dataset.indices]
        )
    if isinstance(dataset, ConcatDataset):
        members = [_column(member, name, key) for member in dataset.datasets]
        if all(isinstance(values, np.ndarray) for values in members):
            return np.concatenate(members)
        return [value for values in members for value in values]
    if isinstance(dataset, list | tuple) and dataset and isinstance(dataset[0], Mapping):
        columns = list(map(str, dataset[0]))
        if name in columns:
            return [sample[name] for sample in dataset]
    known = columns + [attribute for attribute in getattr(dataset, "__dict__", {}) if not attribute.startswith("_")]
    raise InputError(f"{key}: {type(dataset).__name__} has no attribute or column {name!r}. {suggest(name, known)}")


def _chunks(length: int, size: int = CHUNK) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, length, size))


def _as_weights(values: Any, key: str) -> np.ndarray:
    try:
        weights = np.asarray(values)
        weights = weights if weights.dtype.kind in "biuf" else weights.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{key} must be numbers ({error})") from error
    if weights.ndim != 1:
        raise InputError(f"{key} must be one number for each sample, not an array of shape {weights.shape}")
    if not 0 <= weights.min() <= weights.max() < np.inf or weights.max() == 0:
        raise InputError(
            f"{key} must be finite, 0 or more and not all 0, but go from {weights.min()} to {weights.max()}"
        )
    return weights


def _as_codes(values: Any, key: str) -> Codes:
    """Small whole numbers stand for themselves. Other values are numbered as they first appear."""
    if isinstance(values, list | tuple | range) and isinstance(values[0], int | np.integer):
        values = np.asarray(values)
    is_array = isinstance(values, np.ndarray) and values.dtype != object
    if (
        is_array
        and values.ndim == 1
        and values.dtype.kind in "biu"
        and 0 <= values.min() <= values.max() < _MAX_DIRECT_CODE
    ):
        codes = values.view(np.uint8) if values.dtype == bool else values
    else:
        codes = _numbered_in_chunks(values, key) if is_array else _numbered(values, {}, key)
    size = int(codes.max()) + 1
    counts = sum(np.bincount(codes[chunk].astype(np.int64), minlength=size) for chunk in _chunks(len(codes)))
    return Codes(codes, np.asarray(counts))


def _numbered(values: Any, numbers: dict[object, int], key: str) -> np.ndarray:
    codes = array.array("i")
    for value in values:
        value = value.tolist() if hasattr(value, "tolist") else value
        value = tuple(value) if isinstance(value, list) else value
        if value is None or value != value:
            raise InputError(f"{key} has no value for some samples ({value}). Give those a value of their own.")
        codes.append(numbers.setdefault(value, len(numbers)))
    return np.asarray(codes)


def _numbered_in_chunks(values: np.ndarray, key: str) -> np.ndarray:
    numbers: dict[object, int] = {}
    codes = np.empty(len(values), np.uint8)
    for chunk in _chunks(len(values)):
        axis = 0 if values.ndim > 1 else None
        distinct, firsts, inverse = np.unique(values[chunk], return_index=True, return_inverse=True, axis=axis)
        by_appearance = np.argsort(firsts)
        own = np.empty(len(distinct), np.int64)
        own[by_appearance] = _numbered(distinct[by_appearance], numbers, key)
        codes = codes.astype(np.promote_types(codes.dtype, np.min_scalar_type(len(numbers))), copy=False)
        codes[chunk] = own[inverse.reshape(-1)]
    return codes


def _digest_column(values: np.ndarray, dtype: type) -> str:
    """The same for the same numbers, whether they came as a list, an array or a tensor."""
    hasher = hashlib.sha256()
    for chunk in _chunks(len(values)):
        hasher.update(np.ascontiguousarray(values[chunk], dtype=dtype).data)
    return hasher.hexdigest()[:16]
