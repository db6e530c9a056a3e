"""Replaying calls as CUDA graphs: one graph for each function and each recurring form of its arguments."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from accel_train.errors import RunError
from accel_train.runtime.console import say
from accel_train.runtime.host_reads import noting_waits
from accel_train.runtime.nested import map_leaves, map_tensors, tensors

T = TypeVar("T")
WARMUP_CALLS = 3
MAX_GRAPHS = 12  # for each function


class CudaGraphs:
    """All that capture needs from CUDA. Graphs share one memory pool, as they never run at once."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)
        self.pool: Any = None  # an opaque handle

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        main = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(main)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            main.wait_stream(self.stream)

    def record(self, function: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Record a call without running it. Returns how to run it, and where its result will be."""
        graph = torch.cuda.CUDAGraph()
        # The outer block brings the stream back even if capture fails. The loader's thread may go on pinning memory.
        with self.warming_up(), torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
            result = function()
        self.pool = graph.pool()
        return graph.replay, result


BACKENDS = {"cuda": CudaGraphs}


class _Call(NamedTuple):
    function: str
    signature: str


class _Graph(NamedTuple):
    inputs: list[Tensor]
    replay: Callable[[], None]
    result: Any


class Graphs:
    """Makes calls as usual at first, and replays them once they have recurred.

    A function must do the same work on the same memory whenever its arguments have the same `signature`.
    """

    def __init__(self, device: torch.device, while_recording: Callable[[], contextlib.AbstractContextManager]) -> None:
        self.device = device
        self._while_recording = while_recording
        self.is_on = True
        self._backend = BACKENDS[device.type](device)
        self._graphs: dict[_Call, _Graph] = {}
        self._ordinary_calls: Counter[_Call] = Counter()

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        """What `function(*arguments)` returns, with the same effects."""
        if not self.is_on:
            return function(*arguments)
        key = _Call(function.__name__, signature(arguments))
        if key not in self._graphs and self._ordinary_calls[key] >= WARMUP_CALLS and self._has_room_for(key):
            self._record(key, function, arguments)
        if key not in self._graphs:
            return self._warm_up(key, function, arguments)
        graph = self._graphs[key]
        for static, fresh in zip(graph.inputs, tensors(arguments), strict=True):
            static.copy_(fresh)
        graph.replay()
        return map_tensors(torch.clone, graph.result)

    def forget(self) -> None:
        """Drop every graph, so that calls are warmed up and recorded again."""
        self._graphs.clear()
        self._ordinary_calls.clear()
        self._backend = BACKENDS[self.device.type](self.device)  # a pool ends with its last graph

    def give_up(self, reason: str) -> None:
        """Make every call as usual from now on, and say why."""
        say_uncaptured(reason)
        self.is_on = False
        self._graphs.clear()

    def _has_room_for(self, key: _Call) -> bool:
        return sum(other.function == key.function for other in self._graphs) < MAX_GRAPHS

    def _warm_up(self, key: _Call, function: Callable[..., T], arguments: tuple[object, ...]) -> T:
        """An ordinary call. The last before capture is watched, as a backward pass too can wait for the device."""
        self._ordinary_calls[key] += 1
        waits: list[str] = []
        is_watched = self._ordinary_calls[key] == WARMUP_CALLS
        with self._backend.warming_up(), noting_waits(self.device, waits) if is_watched else contextlib.nullcontext():
            result = function(*arguments)
        if waits:
            self.give_up(f"the step waits for the device at {waits[0]}")
        return result

    def _record(self, key: _Call, function: Callable[..., object], arguments: tuple[object, ...]) -> None:
        static = map_tensors(torch.clone, arguments)
        inputs = tensors(static)  # now, as a Task may replace entries of its batch
        try:
            with self._while_recording():
                replay, result = self._backend.record(lambda: function(*static))
        except RuntimeError as error:  # nothing has run, so the uncaptured call does it all, or fails in its own right
            _check_generator(self.device, error)
            self.give_up(f"capture failed: {str(error).strip().splitlines()[0]}")
        else:
            self._graphs[key] = _Graph(inputs, replay, result)


def _check_generator(device: torch.device, cause: RuntimeError) -> None:
    """A failed capture can leave CUDA's generator believing that it is still being captured."""
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            torch.rand((), device=device)
    except RuntimeError as error:
        raise RunError(
            f"cuda_graph: capture failed ({cause}), and the device's random generator no longer works. "
            "Turn cuda_graph off, and run the same command again."
        ) from error


def say_uncaptured(reason: str) -> None:
    say(f"cuda_graph: running uncaptured, because {reason}")


def signature(value: object) -> str:
    """All that a graph fixes about a value. Text does not count, so a captured function must not look at it."""

    def of_leaf(leaf: object) -> object:
        if isinstance(leaf, Tensor):
            return tuple(leaf.shape), leaf.stride(), leaf.dtype
        if leaf is None or isinstance(leaf, int | float):
            return leaf
        return type(leaf)

    return repr(map_leaves(of_leaf, value))
