"""The random generators that reading a sample may draw from: the global ones, and any that the dataset holds."""

from __future__ import annotations

import functools
import logging
import random
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice
from typing import TypeVar

import numpy as np
import torch

from accel_train.data.seeds import TORCHS_OWN, derive_seed, seed_numpy, seed_python
from accel_train.runtime.compat import default_generator_replaced

T = TypeVar("T")

# How far a dataset's attributes are searched.
_MAX_DEPTH = 12
_MAX_MEMBERS = 256
_MAX_OBJECTS = 20_000
_NOT_SEARCHED = (str, bytes, int, float, type, types.ModuleType, torch.Tensor, np.ndarray, logging.Logger)
_WATCH_SEED = derive_seed("watch")


class Generator:
    """Any library's generator, as something that can be seeded, and watched for whether it was used."""

    def __init__(self, seed: Callable[[int], object], draw: Callable[[], float]) -> None:
        self.seed, self._draw = seed, draw
        self._watched_seed: int | None = None
        self._first_value = 0.0  # that this seed gives

    def watch(self, seed: int) -> None:
        """Seed it, so that `was_used` can tell."""
        if seed != self._watched_seed:
            self.seed(seed)
            self._watched_seed, self._first_value = seed, self._draw()
        self.seed(seed)

    def was_used(self) -> bool:
        return self._draw() != self._first_value


PYTHON = Generator(seed_python, random.random)
NUMPY = Generator(seed_numpy, np.random.random)
TORCH = Generator(TORCHS_OWN.manual_seed, lambda: torch.rand((), dtype=torch.float64, device="cpu").item())


class _Decoy(torch.Generator):
    """Shows a use of torch's generator that would leave no trace in it, as by `initial_seed()` or `fork_rng()`.

    Its methods are the real one's, so that whatever a dataset seeds and then keeps is right.
    """

    was_asked = False

    def __getattribute__(self, name: str) -> object:
        _Decoy.was_asked = True
        return getattr(TORCHS_OWN, name)


_DECOY = _Decoy()
_DECOYS_NUMBERS = Generator(
    functools.partial(torch.Generator.manual_seed, _DECOY),
    lambda: torch.rand((), dtype=torch.float64, device="cpu", generator=_DECOY).item(),
)


def watching(function: Callable[[], T], generators: Iterable[Generator], seed: int) -> tuple[T, set[Generator]]:
    """Seed these generators and call the function. Returns its result, and those that it drew from."""
    generators = list(generators)
    for generator in generators:
        generator.watch(seed)
    result = function()
    return result, {generator for generator in generators if generator.was_used()}


def trying_without(function: Callable[[], T], generators: Collection[Generator]) -> tuple[T, set[Generator]]:
    """Call a function that may not need these generators. Its result counts only if it has used none of them."""
    if TORCH not in generators:
        return watching(function, generators, _WATCH_SEED)
    _Decoy.was_asked = False
    with default_generator_replaced(_DECOY):
        result, used = watching(function, [*generators, _DECOYS_NUMBERS], _WATCH_SEED)
    if _Decoy.was_asked or _DECOYS_NUMBERS in used:
        return result, (used | {TORCH}) - {_DECOYS_NUMBERS}
    return result, used


def held_by(*roots: object) -> dict[str, Generator]:
    """The generators in a dataset's attributes, transforms, closures and globals, by the path that leads to each."""
    found = {}
    seen = {id(random.random.__self__), id(np.random.random.__self__), id(TORCHS_OWN), id(_DECOY)}  # type: ignore[attr-defined]
    pending = deque((str(number), root, 0) for number, root in enumerate(roots))
    while pending and len(seen) < _MAX_OBJECTS:
        path, value, depth = pending.popleft()
        if id(value) in seen or isinstance(value, _NOT_SEARCHED):
            continue
        seen.add(id(value))
        if generator := _as_generator(value, derive_seed("generator", path)):
            found[path] = generator
        elif depth < _MAX_DEPTH:
            pending.extend((f"{path}.{name}", member, depth + 1) for name, member in _members(value))
    return found


def _as_generator(value: object, salt: int) -> Generator | None:
    """The salt keeps two generators from giving the same numbers."""
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return Generator(lambda seed: setattr(bits, "state", type(bits)(seed ^ salt).state), value.random)
    if isinstance(value, np.random.RandomState):
        return Generator(lambda seed: value.seed((seed ^ salt) >> 32), value.random)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return Generator(lambda seed: value.seed(seed ^ salt), value.random)
    if isinstance(value, torch.Generator):
        draw = functools.partial(torch.rand, (), dtype=torch.float64, generator=value, device=value.device)
        return Generator(lambda seed: value.manual_seed(seed ^ salt), lambda: draw().item())
    return None


def _members(value: object) -> Iterator[tuple[object, object]]:
    if isinstance(value, dict):
        for position, (key, item) in enumerate(islice(value.items(), _MAX_MEMBERS)):
            yield key if isinstance(key, str) else position, item
    elif isinstance(value, list | tuple):
        yield from enumerate(islice(value, _MAX_MEMBERS))
    elif isinstance(value, functools.partial):
        yield from {"func": value.func, "args": value.args, "keywords": value.keywords}.items()
    elif isinstance(value, types.MethodType):
        yield from {"self": value.__self__, "func": value.__func__}.items()
    elif isinstance(value, types.BuiltinMethodType):
        yield "self", value.__self__
    elif isinstance(value, types.FunctionType):
        yield from _named_by(value).items()
    if type(value).__dictoffset__:  # asking any other object for its attributes could run its __getattr__
        yield from vars(value).items()
    for name in ("__getitem__", "__call__"):
        if isinstance(method := getattr(type(value), name, None), types.FunctionType):
            yield name, method


def _named_by(function: types.FunctionType) -> dict[str, object]:
    """What a function closes over, and the globals that it names, other than further functions."""
    code, scope = function.__code__, function.__globals__
    named = {
        name: scope[name] for name in code.co_names if name in scope and not isinstance(scope[name], types.FunctionType)
    }
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            named[name] = cell.cell_contents
        except ValueError:  # the name has no value yet
            continue
    return named
