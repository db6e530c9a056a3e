"""Replaying `Step.part` as CUDA graphs: one for each recurring shape, or one line on why not."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel_train.runtime.console import say
from accel_train.runtime.nested import map_leaves, map_tensors, tensors
from accel_train.training.objective import Counts
from accel_train.training.rehearsal import host_state, noting_waits, rehearse
from accel_train.training.step import Reading, Step

WARMUP_CALLS = 3
MAX_GRAPHS = 12
MAX_SHAPES = 32


class CudaGraphs:
    """All that capture needs from CUDA. Graphs share one memory pool, as they never run at once."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)
        self.pool: Any = None

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        main = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(main)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            main.wait_stream(self.stream)

    def record(self, function: Callable[[], Reading]) -> tuple[Callable[[], None], Reading]:
        """Record a call without running it. Returns how to run it, and where its result will be."""
        graph = torch.cuda.CUDAGraph()
        # The outer block brings the stream back even if capture fails. The loader's thread may go on pinning memory.
        with self.warming_up(), torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
            result = function()
        self.pool = graph.pool()
        return graph.replay, result


BACKENDS: dict[str, Callable[[torch.device], Any]] = {"cuda": CudaGraphs}


class _Graph(NamedTuple):
    inputs: list[Tensor]
    replay: Callable[[], None]
    result: Reading


def obstacle(step: Step) -> str | None:
    """Why these settings cannot be captured, whatever the Task."""
    if step.device.type not in BACKENDS:
        return f"the device is {step.device.type}, not CUDA"
    if step.processes.count > 1:
        return "only single-process runs are captured"
    if step.accelerator.scaler is not None:
        return "fp16's loss scaling is not captured; use bf16"
    if not step.optimization.is_fused:
        return "only fused Adam and AdamW are captured"
    if step.optimization.changing_constants:
        return f"a graph would freeze the schedule of {', '.join(step.optimization.changing_constants)}"
    if step.config.activation_checkpointing:
        return "activation checkpointing reads the generator's state on the host"
    return None


class Captured:
    """Stands in for `Step.part`, with the same results."""

    def __init__(self, step: Step, accumulates: bool) -> None:
        self.step, self.accumulates = step, accumulates
        self.graphs: dict[Any, _Graph] = {}
        self.calls: Counter[Any] = Counter()
        self.shapes: set[str] = set()
        self.is_on = True
        self._used: set[Tensor] | None = None
        self._restarts = 0
        if reason := obstacle(step):
            self._give_up(reason)
            return
        self.backend = BACKENDS[step.device.type](step.device)
        self._modules = list(step.task.modules())
        self._host_state: Any = None
        step.keep_gradients = accumulates
        step.optimization.optimizer.zero_grad()

    def __call__(self, data: Any, counts: Counts | None, size: int, first: bool, last: bool) -> Reading:
        key = self._admit(data, counts, size, first, last) if self.is_on else None
        if key is None:
            return self.step.part(data, counts, size, first, last)
        if key not in self.graphs and self.calls[key] >= WARMUP_CALLS and len(self.graphs) < MAX_GRAPHS:
            self._record(key, data, counts, size, first, last)
        if key not in self.graphs:
            return self._warm_up(key, data, counts, size, first, last)
        graph = self.graphs[key]
        for static, fresh in zip(graph.inputs, tensors((data, counts)), strict=True):
            static.copy_(fresh)
        graph.replay()
        return Reading(graph.result.layout, graph.result.values.clone())

    def _warm_up(self, key: Any, *arguments: Any) -> Reading:
        """An ordinary call. The last before capture is watched, as a backward pass too can wait for the device."""
        self.calls[key] += 1
        waits: list[str] = []
        watch = noting_waits(self.step.device, waits) if self.calls[key] == WARMUP_CALLS else contextlib.nullcontext()
        with self.backend.warming_up(), watch:
            reading = self.step.part(*arguments)
        if waits:
            self._give_up(f"the step waits for the device at {waits[0]}")
        return reading

    def _admit(self, data: Any, counts: Counts | None, size: int, first: bool, last: bool) -> Any:
        """The key of this call's graph, or None if it must run uncaptured."""
        if first:
            self._notice_changes()
        shape = repr(map_leaves(_signature, data))
        if self.is_on and shape not in self.shapes:
            if len(self.shapes) >= MAX_SHAPES:
                if self.accumulates or not self.graphs:
                    self._give_up(f"batches came in more than {MAX_SHAPES} shapes")
                return None
            self.shapes.add(shape)
            reason, used = rehearse(self.step, data)
            # Gradients that stay in place are zero, not None, for a parameter that goes unused, and it would decay.
            if not reason and self.accumulates and self._used not in (None, used):
                reason = "batches of different shapes use different parameters"
            self._used = used
            if reason:
                self._give_up(reason)
        return (shape, size, first, last) if self.is_on else None

    def _notice_changes(self) -> None:
        """A graph holds on to what Python attributes were when it was recorded, so start again if one has changed."""
        before, self._host_state = self._host_state, host_state(self._modules)
        if before is not None and before != self._host_state:
            self._restarts += 1
            self._forget()
            if self._restarts > 8:
                self._give_up("the Task's Python attributes keep changing; use `schedules` for such values")

    def _record(self, key: Any, data: Any, counts: Counts | None, *position: Any) -> None:
        static = map_tensors(torch.clone, (data, counts))
        inputs = tensors(static)  # now, as a Task may replace entries of its batch
        groups = self.step.optimization.optimizer.param_groups
        for group in groups:  # the fused kernel is the same either way, but torch insists, and warns if left on
            group["capturable"] = True
        try:
            self.graphs[key] = _Graph(inputs, *self.backend.record(lambda: self.step.part(*static, *position)))
        except RuntimeError as error:  # nothing has run, so the uncaptured call does it all, or fails in its own right
            self._give_up(f"capture failed: {str(error).strip().splitlines()[0]}")
        finally:
            for group in groups:
                group["capturable"] = False

    def _forget(self) -> None:
        self.graphs.clear()
        self.calls.clear()
        self.shapes.clear()
        self._used = None
        self.backend = BACKENDS[self.step.device.type](self.step.device)  # a pool ends with its last graph
        self.step.optimization.optimizer.zero_grad()

    def _give_up(self, reason: str) -> None:
        if self.step.processes.is_main:
            say(f"cuda_graph: running uncaptured, because {reason}")
        self.is_on = self.step.keep_gradients = False
        self.graphs.clear()


def _signature(leaf: Any) -> Any:
    """All that a graph fixes about a leaf. Text does not count: the rehearsal shows that the Task never looks at it."""
    if isinstance(leaf, Tensor):
        return tuple(leaf.shape), leaf.stride(), leaf.dtype
    return "" if isinstance(leaf, str) else leaf if leaf is None or isinstance(leaf, int | float) else type(leaf)
