"""`cuda_graph`: each micro-batch's forward and backward pass replayed as a CUDA graph, or one line on why not.

The update stays outside the graphs. It is a few launches for the whole model, which the host makes while the graph
runs, and so it is the same update, with the same bits, for any optimizer and schedule.
"""

from __future__ import annotations

import contextlib
import random
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from accel_train.checkpoint.helpers import find_helpers
from accel_train.config.settings import TrainConfig
from accel_train.data.collating import MicroBatch
from accel_train.data.order import Plan
from accel_train.errors import RunError
from accel_train.losses.routes import Choice, Route
from accel_train.runtime.console import say
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.foreach import zero_each
from accel_train.runtime.nested import leaves, map_leaves, map_tensors, tensors
from accel_train.runtime.snapshot import TaskSnapshot
from accel_train.task import GLOBAL_STEP, Task, has_batch_loss
from accel_train.train.accumulation import Accumulation, PassResult
from accel_train.train.metrics import MicroBatchResult
from accel_train.train.objective import Objective, sparse_tables
from accel_train.train.weighting import Counts

T = TypeVar("T")
Arguments = tuple[Any, tuple[int, int], Counts | None]
Passes = Callable[[Any, tuple[int, int], Counts | None], PassResult]

WARMUP_CALLS = 3
MAX_GRAPHS = 12
MAX_SHAPES = 32
MAX_RESTARTS = 8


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

    @contextlib.contextmanager
    def noting_waits(self, found: list[str]) -> Iterator[None]:
        """List the source lines at which the host waits for the device. torch reports them as warnings."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("ignore")
            warnings.filterwarnings("always", ".*called a synchronizing")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        found += [f"{warning.filename}:{warning.lineno}" for warning in caught]

    def record(self, function: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Record a call without running it. Returns how to run it, and where its result will be."""
        graph = torch.cuda.CUDAGraph()
        # The outer block brings the stream back even if capture fails. The loader's thread may go on pinning memory.
        with self.warming_up(), torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
            result = function()
        self.pool = graph.pool()
        return graph.replay, result


BACKENDS = {"cuda": CudaGraphs}


def is_possible(task: Task, config: TrainConfig, distributed: Distributed) -> bool:
    """Whether this run can be captured, whatever its batches. If not, the user is told why."""
    obstacles = {
        f"the device is {distributed.device.type}, not CUDA": distributed.device.type not in BACKENDS,
        "only single-process runs are captured": distributed.world_size > 1,
        "fp16's loss scaling is not captured; use bf16": distributed.accelerator.scaler is not None,
        "only runs with one optimizer are captured": config.optimizers,
        "sparse gradients cannot stay in place": sparse_tables(task),
        "the two passes of batch_loss are not captured": has_batch_loss(task),
        "activation checkpointing reads the generator's state on the host": config.activation_checkpointing,
    } | {f"{name} keeps state on the host": True for name in find_helpers(task)}
    reason = next((reason for reason, holds in obstacles.items() if holds), None)
    if reason and distributed.is_main:
        _say_uncaptured(reason)
    return reason is None


class _Graph(NamedTuple):
    inputs: list[Tensor]
    replay: Callable[[], None]
    result: PassResult


class CapturedAccumulation(Accumulation):
    """Runs each shape of micro-batch as usual a few times, watches the last of those, and then records and replays it.

    The graphs meet in the gradients, which therefore stay in the same memory from step to step.
    """

    def __init__(
        self, phase: str, objective: Objective, parameters: list[Tensor], plan: Plan, has_own_collate: bool
    ) -> None:
        super().__init__(phase, objective, parameters, plan, has_own_collate)
        self.is_on = True
        self._backend = BACKENDS[self.distributed.device.type](self.distributed.device)
        self._gradients = {parameter: torch.zeros_like(parameter) for parameter in parameters}
        self._graphs: dict[str, _Graph] = {}
        self._ordinary_calls: Counter[str] = Counter()
        self._used_by_shape: dict[str, set[Tensor]] = {}
        self._used: set[Tensor] = set()  # the parameters that have had a gradient in this step
        self._recorded_with: TaskSnapshot | None = None
        self._restarts = 0

    def run(self, batch: Iterable[MicroBatch]) -> tuple[list[MicroBatchResult], Tensor]:
        self._forget_stale_graphs()
        if not self.is_on:
            self._gradients = {}
            return super().run(batch)
        self._used = set()
        results = super().run(batch)
        for parameter in self._gradients.keys() - self._used:  # with a gradient of zeros it would decay
            parameter.grad = None
        return results

    def clear_gradients(self) -> None:
        if self.is_on and self.choice and self.choice.route >= Route.SUMS:
            self._give_up("the loss takes two passes")
        if not self.is_on:
            super().clear_gradients()
            return
        for parameter, gradient in self._gradients.items():
            parameter.grad = gradient
        zero_each(list(self._gradients.values()))

    def _forward_and_backward(self, data: Any, sizes: tuple[int, int], counts: Counts | None) -> PassResult:
        arguments, passes = (data, sizes, counts), super()._forward_and_backward
        if not self._gradients:
            return passes(*arguments)
        route, traces_predict, _ = self.choice or Choice()
        is_last = route is Route.ONE_COUNT and self.distributed.accelerator.sync_gradients  # which divides by the count
        shape = _signature([arguments, route, traces_predict, is_last])
        if shape in self._graphs:
            used = self._used_by_shape[shape]
            result = self._call(shape, passes, arguments)
        else:
            with _noting_gradients(self.parameters) as used:
                result = self._call(shape, passes, arguments)
            self._used_by_shape[shape] = used
        self._used |= used
        return result

    def _call(self, shape: str, passes: Passes, arguments: Arguments) -> PassResult:
        """What `passes(*arguments)` returns, with the same effects."""
        if self.is_on and shape not in self._ordinary_calls and len(self._ordinary_calls) == MAX_SHAPES:
            self._give_up(f"batches came in more than {MAX_SHAPES} shapes")
        is_warm = self._ordinary_calls[shape] >= WARMUP_CALLS
        if self.is_on and is_warm and shape not in self._graphs and len(self._graphs) < MAX_GRAPHS:
            self._record(shape, passes, arguments)
        if not self.is_on:
            return passes(*arguments)
        if shape not in self._graphs:
            self._ordinary_calls[shape] += 1
            with self._backend.warming_up():
                is_last = self._ordinary_calls[shape] == WARMUP_CALLS
                return self._watch(passes, arguments) if is_last else passes(*arguments)
        graph = self._graphs[shape]
        for static, fresh in zip(graph.inputs, tensors(arguments), strict=True):
            static.copy_(fresh)
        graph.replay()
        return map_tensors(torch.clone, graph.result)

    def _watch(self, passes: Passes, arguments: Arguments) -> PassResult:
        """An ordinary call, watched for anything that a graph would freeze or could not hold."""
        device, (data, sizes, counts) = self.distributed.device, arguments
        waits: list[str] = []
        looks: list[str] = []
        text = _watched_text(looks)
        odd = [type(leaf).__name__ for leaf in leaves(data) if not isinstance(leaf, Tensor | str | int | float | None)]
        before, generators = TaskSnapshot(self.objective.task), _host_generators(device)
        (read := self.objective.task.scheduled.read).discard(GLOBAL_STEP)
        with self._backend.noting_waits(waits):
            result = passes(map_leaves(lambda leaf: text(leaf) if isinstance(leaf, str) else leaf, data), sizes, counts)
        drawn = [name for name, state in _host_generators(device).items() if state != generators[name]]
        obstacles = [
            *(f"the batch holds a {kind}, which a graph cannot be fed" for kind in odd),
            *(f"the Task reads a value on the host ({place})" for place in waits),
            *(f"the Task draws from {name} generator in its forward pass" for name in drawn),
            *(f"the Task changes its attribute {name!r} in its forward pass" for name in before.changed_attributes()),
            *["the Task assigns a new buffer in its forward pass"] * (not before.has_same_buffers()),
            *["the Task reads global_step in its forward pass; use `schedules`"] * (GLOBAL_STEP in read),
            *["the Task looks at the text in its batch"] * bool(looks),
        ]
        if obstacles:
            self._give_up(obstacles[0])
        elif self._recorded_with is None:
            self._recorded_with = before
        return result

    def _record(self, shape: str, passes: Passes, arguments: Arguments) -> None:
        static = map_tensors(torch.clone, arguments)
        inputs = tensors(static)  # now, as a Task may replace entries of its batch
        try:
            replay, result = self._backend.record(lambda: passes(*static))
        except RuntimeError as error:  # nothing has run, so the uncaptured call does it all, or fails in its own right
            _check_generator(self.distributed.device, error)
            self._give_up(f"capture failed: {str(error).strip().splitlines()[0]}")
        else:
            self._graphs[shape] = _Graph(inputs, replay, result)

    def _forget_stale_graphs(self) -> None:
        """A graph holds on to what Python attributes were when it was recorded, so start again if one has changed."""
        then = self._recorded_with
        if not self.is_on or then is None or (then.has_same_buffers() and not then.changed_attributes()):
            return
        self._graphs, self._ordinary_calls, self._recorded_with = {}, Counter(), None
        self._backend = BACKENDS[self.distributed.device.type](self.distributed.device)  # a pool ends with its graphs
        self._restarts += 1
        if self._restarts > MAX_RESTARTS:
            self._give_up("the Task's Python attributes keep changing; use `schedules` for such values")

    def _give_up(self, reason: str) -> None:
        _say_uncaptured(reason)
        self.is_on, self._graphs = False, {}


def _say_uncaptured(reason: str) -> None:
    say(f"cuda_graph: running uncaptured, because {reason}")


@contextlib.contextmanager
def _noting_gradients(parameters: list[Tensor]) -> Iterator[set[Tensor]]:
    """The parameters that get a gradient within the block."""
    used: set[Tensor] = set()
    with contextlib.ExitStack() as hooks:
        for parameter in parameters:
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(used.add))
        yield used


def _signature(value: object) -> str:
    """All that a graph fixes about a value. Text does not count, so a captured function must not look at it."""

    def of_leaf(leaf: object) -> object:
        if isinstance(leaf, Tensor):
            return tuple(leaf.shape), leaf.stride(), leaf.dtype
        return leaf if leaf is None or isinstance(leaf, int | float) else type(leaf)

    return repr(map_leaves(of_leaf, value))


def _watched_text(looks: list[str]) -> type[str]:
    """A kind of str that notes when it is compared, hashed or taken apart."""

    def noting(name: str) -> Callable[..., Any]:
        def method(self: str, *args: Any, **kwargs: Any) -> Any:
            looks.append(name)
            return getattr(str, name)(self, *args, **kwargs)

        return method

    special = ("eq", "ne", "lt", "gt", "hash", "contains", "getitem", "iter", "len", "add", "format", "str")
    names = [f"__{name}__" for name in special] + [name for name in vars(str) if not name.startswith("_")]
    return type("text", (str,), {name: noting(name) for name in names})


def _host_generators(device: torch.device) -> dict[str, object]:
    """The states of the generators that live on the host, which a graph does not advance."""
    _, numpy_key, *numpy_position = np.random.get_state()
    return {
        "Python's": random.getstate(),
        "NumPy's": (np.asarray(numpy_key).tobytes(), numpy_position),
        "torch's CPU": None if device.type == "cpu" else torch.get_rng_state().tolist(),
    }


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


def is_captured(accumulation: Accumulation) -> bool:
    return isinstance(accumulation, CapturedAccumulation) and accumulation.is_on
