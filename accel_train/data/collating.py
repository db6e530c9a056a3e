"""From samples to a micro-batch."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import default_collate

from accel_train.data.datasets import Collate, collate_at, collate_functions, name_samples
from accel_train.data.dropping import DropFinder
from accel_train.data.mix import Mix
from accel_train.data.order import MicroBatchSpec
from accel_train.errors import InputError
from accel_train.runtime.nested import map_tensors


class MicroBatch(NamedTuple):
    """In `draw`, the indices are those of the samples that `data` really holds."""

    data: Any
    spec: MicroBatchSpec

    def copy(self) -> MicroBatch:
        """For a pass that is not the last, as a Task may change its batch."""
        return MicroBatch(map_tensors(Tensor.clone, self.data), self.spec)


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
    def __init__(self, dataset: object, override: Collate | None) -> None:
        check_collates(dataset, override, is_training=False)
        self._dataset, self._is_overridden = dataset, override is not None
        self.functions = [override] if override else collate_functions(dataset)
        self._finders: dict[Collate, DropFinder] = {}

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
            raise failure("collate samples", self._dataset, spec.indices, error) from error
        if may_drop:
            finder = self._finders.setdefault(function, DropFinder(function))
            spec = spec._replace(indices=[spec.indices[position] for position in finder.kept(given, data)])
        return MicroBatch(data, spec)
