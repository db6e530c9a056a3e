"""One reader's way through one epoch of a stream, in a form that a checkpoint can hold."""

from __future__ import annotations

import copy
import inspect
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from accel_train.config.describing import digest
from accel_train.data.hooks import call_seeded
from accel_train.data.seeds import derive_seed, seed_all
from accel_train.runtime.nested import leaves


class Mark(NamedTuple):
    """Where a reader stood after `at` samples, with the last one's digest.

    `state` is the stream's own, if that is used. It is from before the last sample, so that a resume can check it.
    """

    at: int = 0
    state: Any = None
    last: str | None = None


class Lap(NamedTuple):
    """One epoch, as one reader is to read it. Readers with the same `name` get the same noise."""

    seed: int
    epoch: int
    name: tuple[int, ...]
    uses_state: bool


def has_state(stream: object) -> bool:
    """litdata's `state_dict` wants to be told of its own loader, and so cannot be used."""
    if not all(callable(getattr(stream, name, None)) for name in ("state_dict", "load_state_dict")):
        return False
    parameters = inspect.signature(stream.state_dict).parameters.values()  # type: ignore[attr-defined]
    return all(p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)


def comes_from(library: str, stream: object) -> bool:
    return any(cls.__module__.partition(".")[0] == library for cls in type(stream).__mro__)


def digest_sample(sample: object) -> str:
    def of_leaf(leaf: object) -> object:
        if isinstance(leaf, torch.Tensor | np.ndarray):
            return digest(leaf)
        if isinstance(leaf, bytes):
            return digest(np.frombuffer(leaf, np.uint8))
        if hasattr(leaf, "__array_interface__"):  # a picture
            return digest(np.asarray(leaf))
        if leaf is None or isinstance(leaf, str | int | float):
            return leaf
        return [of_leaf(inner) for inner in leaves(getattr(leaf, "__dict__", {})) if not hasattr(inner, "__dict__")]

    return digest([of_leaf(leaf) for leaf in leaves(sample)])


class Cursor:
    """Starts at `mark`: from the stream's state if it has one there, and otherwise by reading forward."""

    def __init__(self, stream: Iterable[Any], lap: Lap, mark: Mark) -> None:
        self._stream, self._lap = stream, lap
        self.mark = mark
        self._taken = 0
        if callable(getattr(stream, "set_epoch", None)):
            call_seeded(stream, "set_epoch", lap.epoch, lap.seed)
        if mark.state is not None:
            stream.load_state_dict(copy.deepcopy(mark.state))  # type: ignore[attr-defined]
            self._taken = mark.at - 1
        self._seed(as_first=True)
        self._samples = itertools.chain(stream)  # which, unlike some streams' own iterators, stays ended
        self.has_found_its_place = mark.at == 0 or self._read_forward(mark)
        if mark.state is not None and comes_from("datasets", stream):
            stream.load_state_dict(None)  # type: ignore[attr-defined]  # or a later run of it would begin here too

    def take(self, count: int) -> list[Any]:
        """Fewer, once the epoch has ended."""
        samples = self._take(count - 1)
        if len(samples) != count - 1:
            return samples
        state = None
        if self._lap.uses_state and self._taken > 0:
            state = copy.deepcopy(self._stream.state_dict())  # type: ignore[attr-defined]
        last = self._take(1)
        if last:
            self.mark = Mark(self._taken, state, digest_sample(last[0]))
        return samples + last

    def _take(self, count: int) -> list[Any]:
        samples = []
        for _ in range(count):
            self._seed(as_first=self._taken == 0)
            try:
                samples.append(next(self._samples))
            except StopIteration:
                break
            self._taken += 1
        return samples

    def _seed(self, as_first: bool) -> None:
        """All readers begin alike, as a stream may shuffle its files and then take its own share of them."""
        lap = self._lap
        seed_all(derive_seed(lap.seed, "stream", lap.epoch, None if as_first else (lap.name, self._taken)))

    def _read_forward(self, mark: Mark) -> bool:
        last: list[Any] = []
        while self._taken < mark.at and (last := self._take(1)):
            pass
        return bool(last) and digest_sample(last[0]) == mark.last
