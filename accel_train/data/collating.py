"""From samples to a micro-batch."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from accel_train.data.datasets import Collate, collate_at, collate_functions, name_samples
from accel_train.data.mix import Mix
from accel_train.data.order import MicroBatchSpec
from accel_train.data.seeds import derive_seed
from accel_train.errors import InputError
from accel_train.runtime.nested import leaves, map_tensors, tensors


class MicroBatch(NamedTuple):
    """In `spec`, the indices are those of the samples that `data` really holds."""

    data: Any
    spec: MicroBatchSpec

    def copy(self) -> MicroBatch:
        """For a pass that is not the last, as a Task may change its batch."""
        return MicroBatch(map_tensors(Tensor.clone, self.data), self.spec)

    def with_other_noise(self) -> MicroBatch:
        """The same samples, for a forward pass with other dropout and the like."""
        return MicroBatch(self.data, self.spec._replace(forward_seed=derive_seed(self.spec.forward_seed)))


def failure(action: str, dataset: object, indices: Iterable[int], error: Exception) -> Exception:
    start = f"could not {action} {name_samples(dataset, indices)}"
    if isinstance(error, InputError):
        return InputError(f"{start}: {error}")
    return RuntimeError(f"{start}: {type(error).__name__}: {error}")


def has_own_collate(dataset: object, override: Collate | None) -> bool:
    return ([override] if override else collate_functions(dataset)) != [default_collate]


def check_collates(dataset: object, override: Collate | None, is_training: bool) -> None:
    """Samples that may meet in a batch must agree on how. A Mix is evaluated source by source."""
    if override or getattr(dataset, "collate", None):
        return
    if isinstance(dataset, Mix) and (dataset.same_source or not is_training):
        for source in dataset.datasets.values():
            check_collates(source, None, is_training)
    elif len(collate_functions(dataset)) > 1:
        remedy = "Pass collate_fn to the Trainer" + (", or set same_source." if isinstance(dataset, Mix) else ".")
        raise InputError(f"the datasets in a {type(dataset).__name__} collate differently. {remedy}")


class Collator:
    """Calls the right `collate` once for each micro-batch, and notes which samples it kept."""

    def __init__(self, dataset: object, override: Collate | None) -> None:
        check_collates(dataset, override, is_training=False)
        self._dataset, self._is_overridden = dataset, override is not None
        self.functions = [override] if override else collate_functions(dataset)

    def function_for(self, spec: MicroBatchSpec) -> Collate:
        """Sources that share a `collate` method may still have settings of their own for it."""
        is_by_source = len(self.functions) > 1 or (isinstance(self._dataset, Mix) and not self._is_overridden)
        return collate_at(self._dataset, spec.indices[0]) if is_by_source else self.functions[0]

    def collate(self, samples: Any, spec: MicroBatchSpec) -> MicroBatch:
        """If every sample is dropped, the result has no indices."""
        function = self.function_for(spec)
        may_drop = function is not default_collate and isinstance(samples, list) and len(samples) == len(spec.indices)
        given = list(samples) if may_drop else []  # it may take them out of the list
        try:
            data = function(samples)
        except Exception as error:
            if may_drop and all(sample is None for sample in given):
                return MicroBatch(None, spec._replace(indices=[]))
            failed = failure("collate samples", self._dataset, spec.indices, error)
            if function is default_collate:
                failed.add_note("For samples that cannot be stacked, give the dataset a collate(samples) method.")
            raise failed from error
        if may_drop:
            spec = spec._replace(indices=[spec.indices[position] for position in _kept_positions(given, data)])
        return MicroBatch(data, spec)


def _kept_positions(samples: list[Any], batch: Any) -> list[int]:
    """Which samples are in a batch. A `collate` may leave out those that are None, or any others.

    A batch with fewer rows than samples may also be packed, or have time as its first axis. So a sample that is not
    None counts as dropped only if the rows are those of the other samples.
    """
    rows = _count_rows(batch)
    if rows == 0:
        return []
    present = [position for position, sample in enumerate(samples) if sample is not None or rows == len(samples)]
    if rows is None or rows >= len(present):
        return present
    arrays = {position: _largest_array(samples[position]) for position in present}
    for stacked in (tensor for tensor in tensors(batch) if tensor.ndim and tensor.layout == torch.strided):
        kept: list[int] = []
        for position, array in arrays.items():
            if array is not None and len(kept) < rows and _is_padded_copy(stacked[len(kept)], array):
                kept.append(position)
        if len(kept) == rows:
            return kept
    return present


def _count_rows(batch: Any) -> int | None:
    """The length of the first axis, if all of a batch's tensors agree on it."""
    if all(leaf is None for leaf in leaves(batch)):
        return 0
    lengths = {len(tensor) for tensor in tensors(batch) if tensor.ndim}
    return lengths.pop() if len(lengths) == 1 else None


def _largest_array(sample: Any) -> Tensor | None:
    """That is its input. A label or a mask may be the same in many samples."""
    arrays = [
        torch.from_numpy(leaf.astype(np.float64)) if isinstance(leaf, np.ndarray) else leaf
        for leaf in leaves(sample)
        if isinstance(leaf, Tensor) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf")
    ]
    return max((array for array in arrays if array.layout == torch.strided), key=Tensor.numel, default=None)


def _is_padded_copy(row: Tensor, array: Tensor) -> bool:
    """Whether a row is this array, followed along any axis by one value at most."""
    corner = tuple(map(slice, array.shape))
    if row.ndim != array.ndim or row[corner].shape != array.shape:
        return False
    if not torch.allclose(row[corner], array.to(row), rtol=0, atol=0, equal_nan=True):
        return False
    is_padding = torch.ones_like(row, dtype=torch.bool)
    is_padding[corner] = False
    padding = row[is_padding]
    return bool((padding == padding[:1]).all())
