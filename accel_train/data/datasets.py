"""What a dataset must offer, and what it may. Each function here sees through Subsets and our own datasets."""

from __future__ import annotations

import bisect
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset, default_collate

from accel_train.config.describing import JsonObject, describe, digest
from accel_train.data.agreement import refuse_differences
from accel_train.data.order import Layout, Order, Shuffle
from accel_train.errors import InputError, abridged
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.stores import is_url, shown

Collate = Callable[[list[Any]], Any]
MAX_LANES = 32
_MIN_LANE_SIZE = 4  # so that each lane's part of a batch has room for a mixture


class IndexedDataset(Protocol):
    """A map-style dataset. docs/data.md lists the further methods that it may have."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class BadFile(InputError):
    """A fault of a file or a store, and not of one sample, so that the sample may not be replaced by another."""


class Located(NamedTuple):
    """A sample as the dataset inside another knows it, and what the outer one calls that dataset."""

    dataset: Any
    index: int  # type: ignore[assignment]
    name: str = ""


class OrderedDataset(Dataset):
    """The base of the datasets that bring their own order. An index names a sample, whatever its place in the order."""

    _nests_datasets = True  # so a config's nested specs are stored with their defaults and absolute paths

    def __len__(self) -> int:
        """The samples in an epoch."""
        raise NotImplementedError

    def __getitem__(self, index: int) -> Any:
        inner = self._locate(range(self._count())[index])
        assert inner is not None
        return inner.dataset[inner.index]

    def _order(self, layout: Layout) -> Order:
        raise NotImplementedError

    def _identity(self) -> JsonObject:
        """All that decides the order, for a resume to compare."""
        raise NotImplementedError

    def _versions(self) -> dict[str, str]:
        """Further facts about its files. A resume compares those whose key it finds again."""
        return {}

    def _members(self) -> Sequence[Any]:
        """The datasets that it reads from."""
        raise NotImplementedError

    def _locate(self, index: int) -> Located | None:
        """None if it reads its samples itself."""
        raise NotImplementedError

    def _count(self) -> int:
        """The number of distinct samples."""
        return len(self)

    def _evaluation_groups(self) -> list[Sequence[int]]:
        """Every sample once, in groups that no batch of an evaluation may mix."""
        return [range(self._count())]

    def _replacement(self, index: int, seed: int) -> int:
        """A sample that could have been drawn in place of one that is unreadable."""
        return seed % self._count()

    def _max_lanes(self) -> int:
        """In how many places at once it may be read."""
        return MAX_LANES

    def _prepare(self, distributed: Distributed) -> None:
        """Do slow work once, shared among the processes. Every process calls this."""

    def _stage(self, indices: Sequence[int], ahead: Sequence[int]) -> None:
        """Fetch these samples, all at once, and begin to fetch the neighbourhood of those `ahead`."""


def is_stream(dataset: object) -> bool:
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return isinstance(dataset, IterableDataset) or (isinstance(dataset, Iterable) and not is_indexed)


def check_kind(dataset: object, key: str) -> None:
    """Refuse what is no dataset at all. `key` names it in errors."""
    if isinstance(dataset, DataLoader):
        raise InputError(f"{key} is a DataLoader. Pass its .dataset: batches are made from the seed and the step.")
    if isinstance(dataset, Mapping):
        name = "train" if "train" in dataset else next(iter(dataset), "train")
        raise InputError(
            f"{key} is a {type(dataset).__name__} with the keys {abridged(dataset) or 'none'}, and not one dataset. "
            f"Pick one, such as data[{name!r}], or combine several datasets with Mix(data)."
        )
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, str | bytes) or not (is_indexed or is_stream(dataset)):
        raise InputError(
            f"{key} is a {type(dataset).__name__}. A dataset has __len__ and __getitem__, or else __iter__. "
            "For tar or Parquet files, use Shards(urls)."
        )


def check_indexed(dataset: Any, key: str) -> IndexedDataset:
    check_kind(dataset, key)
    if is_stream(dataset):
        raise InputError(
            f"{key} ({type(dataset).__name__}) is only iterable, and here samples are needed by index. "
            "Use list(stream) if they fit in memory, or Shards for tar and Parquet files."
        )
    return dataset


def check_dataset(dataset: Any, key: str, distributed: Distributed | None = None) -> IndexedDataset:
    """The dataset, ready to be read by index. With `distributed`, every process must call this."""
    check_indexed(dataset, key)
    if distributed is not None:
        for member in walk(dataset):
            if isinstance(member, OrderedDataset):
                member._prepare(distributed)
        if distributed.world_size > 1:
            refuse_differences(key, identity(dataset), walk(dataset), distributed)
    if len(dataset) == 0:
        raise InputError(f"{key} is empty. Check its folder or split.")
    return dataset


def named_sets(val_data: Any, distributed: Distributed) -> dict[str, IndexedDataset]:
    """Evaluation sets by the prefix of their keys."""
    if val_data is None:
        return {}
    if isinstance(val_data, Mapping):
        return {f"val/{name}": check_dataset(one, f"val_data.{name}", distributed) for name, one in val_data.items()}
    return {"val": check_dataset(val_data, "val_data", distributed)}


def members(dataset: object) -> Sequence[Any]:
    if isinstance(dataset, OrderedDataset):
        return dataset._members()
    if isinstance(dataset, Subset):
        return [dataset.dataset]
    return dataset.datasets if isinstance(dataset, ConcatDataset) else []


def walk(dataset: object) -> Iterator[Any]:
    """The dataset, and all inside it."""
    yield dataset
    for member in members(dataset):
        yield from walk(member)


def locate(dataset: object, index: int) -> Located | None:
    """The same sample one level further in, or None if this dataset reads it itself."""
    if isinstance(dataset, OrderedDataset):
        return dataset._locate(index)
    if isinstance(dataset, Subset):
        return Located(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, ConcatDataset):
        member = bisect.bisect_right(dataset.cumulative_sizes, index)
        start = dataset.cumulative_sizes[member - 1] if member else 0
        return Located(dataset.datasets[member], index - start)
    return None


def order_of(dataset: IndexedDataset, layout: Layout) -> Order:
    if not isinstance(dataset, OrderedDataset):
        return Shuffle(len(dataset), layout.seed)
    return dataset._order(with_lanes(dataset, layout))


def with_lanes(dataset: object, layout: Layout) -> Layout:
    """Unless a stored run has chosen them, they follow from the data and the batch size alone."""
    if layout.lane_size:
        return layout
    lanes = min((part._max_lanes() for part in walk(dataset) if isinstance(part, OrderedDataset)), default=MAX_LANES)
    return layout._replace(lane_size=max(_MIN_LANE_SIZE, math.ceil(layout.first_batch_size / lanes)))


def count_of(dataset: IndexedDataset) -> int:
    """The number of distinct samples, which for a Mix need not be its length."""
    return dataset._count() if isinstance(dataset, OrderedDataset) else len(dataset)


def evaluation_groups(dataset: IndexedDataset) -> list[Sequence[int]]:
    return dataset._evaluation_groups() if isinstance(dataset, OrderedDataset) else [range(len(dataset))]


def replacement(dataset: IndexedDataset, index: int, seed: int) -> int:
    return dataset._replacement(index, seed) if isinstance(dataset, OrderedDataset) else seed % len(dataset)


def stage(dataset: object, indices: Sequence[int], ahead: Sequence[int]) -> None:
    if isinstance(dataset, OrderedDataset):
        dataset._stage(indices, ahead)
    elif isinstance(dataset, Subset) and isinstance(dataset.dataset, OrderedDataset):
        dataset.dataset._stage([int(dataset.indices[index]) for index in indices], [])


def sample_name(dataset: object, index: int) -> str:
    """What the dataset calls a sample, after the name of its source if it has one. It may be ""."""
    if hasattr(dataset, "sample_name") and not isinstance(dataset, Subset):
        return str(dataset.sample_name(index))
    inner = locate(dataset, index)
    if inner is None:
        return ""
    name = sample_name(inner.dataset, inner.index)
    return f"{inner.name}: {name or inner.index}" if inner.name else name


def name_samples(dataset: object, indices: Iterable[int], limit: int = 64) -> str:
    indices = list(indices)
    named = [f"{index} ({name})" if (name := sample_name(dataset, index)) else index for index in indices[:limit]]
    return abridged([*named, *indices[limit:]], limit)


def identity(dataset: IndexedDataset) -> JsonObject:
    """What can be told of a dataset without reading a sample: its length, its order, and what its Subsets choose."""
    facts: JsonObject = {"length": len(dataset)}
    if chosen := _chosen_indices(dataset):
        facts["indices"] = digest(chosen)
    if isinstance(dataset, OrderedDataset):
        facts["order"] = {"kind": type(dataset).__name__} | dataset._identity()
    elif inside := [member._identity() for member in walk(dataset) if isinstance(member, OrderedDataset)]:
        facts["inside"] = digest(inside)
    return facts


def describe_dataset(dataset: Any) -> JsonObject:
    """For people: its class, length and public settings, and those of the datasets inside it. It may be published."""
    facts: JsonObject = {"class": type(dataset).__name__, "length": None if is_stream(dataset) else len(dataset)}
    for name, value in getattr(dataset, "__dict__", {}).items():
        is_secret = isinstance(value, str) and re.search("token|key|secret|passw|auth|credential", name.lower())
        if isinstance(value, int | float | str | os.PathLike) and not (name.startswith("_") or is_secret):
            facts.setdefault(name, shown(value) if is_url(value) else describe(value))
    inside = {str(number): describe_dataset(member) for number, member in enumerate(members(dataset))}
    return facts | ({"datasets": inside} if inside else {})


def versions(dataset: object) -> dict[str, str]:
    """Of the files that it reads. Each key ends in a colon and the file's name."""
    parts = (part for part in walk(dataset) if isinstance(part, OrderedDataset))
    return {f"{number}-{key}": value for number, part in enumerate(parts) for key, value in part._versions().items()}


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
        if cls is OrderedDataset:
            return any(map(reads_batches, members(dataset)))
        if "__getitem__" in vars(cls):
            return False
    return False


def read_batch(dataset: Any, indices: list[int]) -> Any:
    """What `__getitems__` gives. Our own datasets pass the call on to each of theirs that takes it."""
    if not reads_batches(dataset):
        return [dataset[index] for index in indices]
    if not isinstance(dataset, OrderedDataset) or hasattr(dataset, "__getitems__"):
        return dataset.__getitems__(indices)
    located = [inner for index in indices if (inner := dataset._locate(index))]
    by_member = {}
    for member in {id(inner.dataset): inner.dataset for inner in located}.values():
        own = [inner.index for inner in located if inner.dataset is member]
        samples = read_batch(member, own)
        if len(own) == len(indices):
            return samples
        is_list = isinstance(samples, list) and len(samples) == len(own)
        by_member[id(member)] = iter(samples if is_list else [member[index] for index in own])
    return [next(by_member[id(inner.dataset)]) for inner in located]


def collate_functions(dataset: object) -> list[Collate]:
    """The distinct ones that a dataset's samples ask for."""
    if (own := getattr(dataset, "collate", None)) or not members(dataset):
        return [own or default_collate]
    functions = [function for member in members(dataset) for function in collate_functions(member)]
    return list({getattr(function, "__func__", function): function for function in reversed(functions)}.values())


def collate_at(dataset: object, index: int) -> Collate:
    if own := getattr(dataset, "collate", None):
        return own
    inner = locate(dataset, index)
    return default_collate if inner is None else collate_at(inner.dataset, inner.index)
