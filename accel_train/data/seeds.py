"""Seeds that follow from the run's seed, and the generators that take them: the global ones, and a dataset's own.

Checkpoints hold no generator state, so every number here is part of the checkpoint format.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

# How far a dataset's attributes are searched.
_MAX_DEPTH = 12
_MAX_MEMBERS = 256
_MAX_OBJECTS = 20_000
_NOT_SEARCHED = (str, bytes, int, float, type, types.ModuleType, torch.Tensor, np.ndarray, logging.Logger)


def derive_seed(*keys: object) -> int:
    """A 64-bit hash, so that neighbouring seeds, steps and purposes share no stream."""
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=8).digest(), "little")


def seed_all(seed: int, device: torch.device | None = None) -> None:
    """Seed Python, NumPy and torch, on the host and on `device`."""
    random.seed(seed)
    np.random.seed(seed >> 32)  # torch takes the low half, and would make the same stream of the same bits
    torch.default_generator.manual_seed(seed)  # torch.manual_seed, which visits every backend, is far slower
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextlib.contextmanager
def undisturbed(device: torch.device) -> Iterator[None]:
    """Leave every generator as it was found."""
    python, numpy = random.getstate(), np.random.get_state()
    accelerator: dict[str, Any] = (
        {"devices": []} if device.type == "cpu" else {"devices": [device], "device_type": device.type}
    )
    try:
        with torch.random.fork_rng(**accelerator):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


class Generator(NamedTuple):
    """Any library's generator. `draw` gives its next number."""

    seed: Callable[[int], object]
    draw: Callable[[], float]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


def find_generators(*roots: object) -> dict[str, Generator]:
    """The generators in a dataset's attributes, transforms, closures and globals, by the path that leads to each.

    A path is part of its generator's seed, and so of the checkpoint format.
    """
    found = {}
    seen = {id(random.random.__self__), id(np.random.random.__self__), id(torch.default_generator)}  # type: ignore[attr-defined]
    pending = deque((str(number), root, 0) for number, root in enumerate(roots))
    helpers: deque[tuple[str, object, int]] = deque()  # last, so that they give no generator another path
    while (pending or helpers) and len(seen) < _MAX_OBJECTS:
        path, value, depth = (pending or helpers).popleft()
        if id(value) in seen or isinstance(value, _NOT_SEARCHED):
            continue
        seen.add(id(value))
        if generator := _as_generator(value, derive_seed("generator", path)):
            found[path] = generator
        elif depth < _MAX_DEPTH:
            pending.extend((f"{path}.{name}", member, depth + 1) for name, member in _members(value))
            helpers.extend((f"{path}.{name}", member, depth + 1) for name, member in _helpers(value))
    return found


def generator_states(root: object) -> dict[str, Any]:
    """Where the generators that an object holds stand, by path."""
    return {path: generator.get_state() for path, generator in find_generators(root).items()}


def restore_generators(root: object, states: dict[str, Any]) -> None:
    for path, generator in find_generators(root).items() if states else ():
        if path in states:
            generator.set_state(states[path])


def _as_generator(value: object, salt: int) -> Generator | None:
    """The salt keeps two generators from giving the same numbers."""
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        put = functools.partial(setattr, bits, "state")
        return Generator(lambda seed: put(type(bits)(seed ^ salt).state), value.random, lambda: bits.state, put)
    if isinstance(value, np.random.RandomState):
        return Generator(lambda seed: value.seed((seed ^ salt) >> 32), value.random, value.get_state, value.set_state)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return Generator(lambda seed: value.seed(seed ^ salt), value.random, value.getstate, value.setstate)
    if isinstance(value, torch.Generator):
        draw = functools.partial(torch.rand, (), dtype=torch.float64, generator=value, device=value.device)
        return Generator(
            lambda seed: value.manual_seed(seed ^ salt), lambda: draw().item(), value.get_state, value.set_state
        )
    return None


def _helpers(value: object) -> Iterator[tuple[str, object]]:
    """In the user's own code: an object's methods and class attributes, and what a function names in any module."""
    if isinstance(value, types.FunctionType) and _is_users(value.__module__):
        names, scope = _names(value.__code__), value.__globals__
        named = {name: scope[name] for name in names if name in scope}
        modules = (each for each in named.values() if isinstance(each, types.ModuleType) and _is_users(each.__name__))
        yield from named.items()
        yield from ((name, vars(module)[name]) for module in modules for name in names if name in vars(module))
    for cls in type(value).__mro__:
        if _is_users(cls.__module__):
            own = ((name, member) for name, member in vars(cls).items() if name != "__init__")
            yield from (
                (name, each.__func__ if isinstance(each, staticmethod | classmethod) else each) for name, each in own
            )


def _names(code: types.CodeType) -> list[str]:
    inner = (name for each in code.co_consts if isinstance(each, types.CodeType) for name in _names(each))
    return [*code.co_names, *inner]


@functools.cache
def _is_users(module: str) -> bool:
    """As against Python's, an installed library's or ours, whose global generators serve other ends."""
    file = getattr(sys.modules.get(module), "__file__", None)
    if file is None or module.partition(".")[0] in {"accel_train", *sys.stdlib_module_names}:
        return module == "__main__"
    return not {"site-packages", "dist-packages"}.intersection(Path(file).parts)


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
