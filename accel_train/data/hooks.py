"""A dataset's `set_epoch` and `set_step`, called in the process that reads, before the samples that they concern."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from accel_train.data.datasets import OrderedDataset, locate, members, walk
from accel_train.data.seeds import derive_seed, seed_all, undisturbed


def listeners(dataset: object, method: str) -> Iterator[Any]:
    """The outermost datasets that have the method, as those are in charge of what lies inside them."""
    if callable(getattr(dataset, method, None)):
        yield dataset
        return
    for member in members(dataset):
        yield from listeners(member, method)
    if isinstance(dataset, OrderedDataset) and callable(getattr(getattr(dataset, "transform", None), method, None)):
        yield dataset.transform  # type: ignore[attr-defined]


def has_hooks(dataset: object, method: str) -> bool:
    return next(listeners(dataset, method), None) is not None


def shares_hooks(trained_on: object, other: object) -> bool:
    """Whether what training tells its data also reaches a part of the other dataset."""
    told = {id(listener) for method in ("set_epoch", "set_step") for listener in listeners(trained_on, method)}
    return any(id(part) in told or id(getattr(part, "transform", None)) in told for part in walk(other))


def call_seeded(listener: object, method: str, number: int, seed: int) -> None:
    """Call a hook with seeded generators, so that one that shuffles does so alike in every worker and on a resume."""
    with undisturbed(torch.device("cpu")):
        seed_all(derive_seed(seed, method, number))
        getattr(listener, method)(number)


class Hooks:
    """Calls each hook once for each new value."""

    def __init__(self, dataset: object, seed: int) -> None:
        self._dataset, self._seed = dataset, seed
        self._step_listeners = list(listeners(dataset, "set_step"))
        self._step: int | None = None
        self._epochs: dict[int, int] = {}  # as each listener was last told, by its id

    def set_step(self, step: int | None) -> None:
        if step is not None and step != self._step:
            for listener in self._step_listeners:
                call_seeded(listener, "set_step", step, self._seed)
            self._step = step

    def set_epoch(self, index: int, epoch: int) -> bool:
        """Call the hook of the dataset that this sample comes from, if its epoch is new. Returns whether it was."""
        dataset = self._dataset
        while not callable(getattr(dataset, "set_epoch", None)) and (inner := locate(dataset, index)):
            dataset, index = inner.dataset, inner.index
        listener = next(listeners(dataset, "set_epoch"), None)
        if listener is None or self._epochs.get(id(listener)) == epoch:
            return False
        call_seeded(listener, "set_epoch", epoch, self._seed)
        self._epochs[id(listener)] = epoch
        return True
