"""What a dataset must offer, and what it may: names for its samples, and its own collation."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, cast

import numpy as np
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, default_collate

from accel_train.config.describing import JsonObject, digest
from accel_train.errors import InputError, abridged


class IndexedDataset(Protocol):
    """A map-style dataset. It may also have `collate(samples)` and `sample_name(index)`."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


def check_dataset(dataset: Any, key: str) -> IndexedDataset:
    """The dataset, unless it cannot be read by index. `key` names it in errors."""
    if isinstance(dataset, DataLoader):
        raise InputError(f"{key} is a DataLoader. Pass its .dataset: batches are made from the seed and the step.")
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, IterableDataset | Mapping | str) or not indexed:
        raise InputError(
            f"{key} ({type(dataset).__name__}) is iterable at most, and an iterable dataset cannot be resumed exactly. "
            "Use a map-style dataset, with __len__ and __getitem__."
        )
    if len(dataset) == 0:
        raise InputError(f"{key} is empty. Check its folder or split.")
    return dataset


def named_sets(val_data: Any) -> dict[str, IndexedDataset]:
    """Evaluation sets by the prefix of their keys."""
    if val_data is None:
        return {}
    if isinstance(val_data, Mapping):
        return {f"val/{name}": check_dataset(dataset, f"val_data.{name}") for name, dataset in val_data.items()}
    return {"val": check_dataset(val_data, "val_data")}


def sample_name(dataset: object, index: int) -> str:
    """What the dataset calls a sample, or "" if it has no `sample_name`."""
    if isinstance(dataset, Subset):
        return sample_name(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, ConcatDataset) and not hasattr(dataset, "sample_name"):
        member = bisect.bisect_right(dataset.cumulative_sizes, index)
        start = dataset.cumulative_sizes[member - 1] if member else 0
        return sample_name(dataset.datasets[member], index - start)
    return str(dataset.sample_name(index)) if hasattr(dataset, "sample_name") else ""


def name_samples(dataset: object, indices: Iterable[int], limit: int = 64) -> str:
    return abridged((f"{i} ({name})" if (name := sample_name(dataset, i)) else i for i in indices), limit)


def identity(dataset: IndexedDataset) -> JsonObject:
    """What can be told of a dataset without reading a sample: its length, and which samples its Subsets choose."""
    chosen = _chosen_indices(dataset)
    return {"length": len(dataset)} | ({"indices": digest(chosen)} if chosen else {})


def _chosen_indices(dataset: object) -> list[str]:
    if isinstance(dataset, Subset):
        indices = dataset.indices
        is_range = isinstance(indices, range) and len(indices) > 10**7  # too long to spell out
        return [digest(indices if is_range else np.asarray(indices, dtype=np.int64)), *_chosen_indices(dataset.dataset)]
    if isinstance(dataset, ConcatDataset):
        return [chosen for member in dataset.datasets for chosen in _chosen_indices(member)]
    wrapped = getattr(dataset, "__dict__", {}).values()  # as by a class that adds a transform to a split
    return [chosen for inner in wrapped if isinstance(inner, Subset) for chosen in _chosen_indices(inner)]


def reads_batches(dataset: object) -> bool:
    """Whether it has a `__getitems__` that was written with its `__getitem__` in mind, and not inherited past it."""
    for cls in type(dataset).__mro__:
        if vars(cls).get("__getitems__"):
            return cls is not Subset or reads_batches(cast(Subset, dataset).dataset)
        if "__getitem__" in vars(cls):
            return False
    return False


def collate_function(dataset: object) -> Callable[[list[Any]], Any]:
    if isinstance(dataset, Subset) and not hasattr(dataset, "collate"):
        return collate_function(dataset.dataset)
    if isinstance(dataset, ConcatDataset) and not hasattr(dataset, "collate"):
        functions = [collate_function(member) for member in dataset.datasets]
        if len({getattr(function, "__func__", function) for function in functions}) > 1:
            raise InputError("the datasets in a ConcatDataset collate differently. Set .collate on it.")
        return functions[0]
    return getattr(dataset, "collate", None) or default_collate
