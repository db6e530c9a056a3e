"""Finding where a step's first non-finite value appears: in the batch, or in a module's forward or backward pass."""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from accel_train.data.collating import MicroBatch
from accel_train.data.order import MicroBatchSpec
from accel_train.losses.tracing import untraced
from accel_train.mean import Mean
from accel_train.runtime.names import plain_namer
from accel_train.runtime.nested import leaves
from accel_train.runtime.sharding import local
from accel_train.train.state import TrainState

BATCH, PREDICT, LOSS = "batch", "predict", "loss"
FORWARD, BACKWARD = "forward", "backward"


class Severity(enum.IntEnum):
    """An infinity may be no more than a mask."""

    NONE = 0
    INFINITY = 1
    NAN = 2


@dataclass(frozen=True)
class Occurrence:
    """`place` is a module's name, BATCH, or for the Task's own code PREDICT or LOSS.

    `samples` are those whose rows are non-finite, or the whole micro-batch where rows cannot be told apart.
    """

    place: str
    direction: str | None
    severity: Severity
    severity_before: Severity  # of what the place was given
    micro_batch: tuple[int, ...]
    samples: tuple[int, ...]


def in_batch(micro_batch: MicroBatch) -> Occurrence | None:
    return _occurrence(BATCH, None, _tensors(micro_batch.data), Severity.NONE, micro_batch.spec)


def cause_among(occurrences: list[Occurrence], failed: Set[int]) -> Occurrence | None:
    """`failed` holds the samples of the micro-batches whose loss was non-finite. Without any, a gradient was."""
    if failed:
        forward = [each for each in occurrences if each.direction == FORWARD and failed >= set(each.micro_batch)]
        cause = _cause_in_one_pass([each for each in forward if each.micro_batch == forward[0].micro_batch])
    else:
        cause = next((each for each in occurrences if each.direction == BACKWARD), None)
    if cause is None or cause.place not in (PREDICT, LOSS):
        return cause
    # The Task's own code has most likely passed on what the batch held.
    return next((each for each in occurrences if (each.place, each.micro_batch) == (BATCH, cause.micro_batch)), cause)


def _cause_in_one_pass(occurrences: list[Occurrence]) -> Occurrence | None:
    """The first NaN, unless it was made from an infinity. Then, and without a NaN, the latest infinity."""
    infinity = None
    for occurrence in occurrences:
        if occurrence.severity is Severity.NAN:
            return infinity if infinity and occurrence.severity_before is Severity.INFINITY else occurrence
        infinity = occurrence
    return infinity


class NonFiniteTracer:
    """Notes each place that makes its values worse than it got them, in the order of time."""

    def __init__(self, state: TrainState) -> None:
        self.occurrences: list[Occurrence] = []
        self._state = state
        self._inside: list[str] = []  # the calls that are running, outermost first
        self._pass_start = 0  # how many occurrences there were when `predict` was last called
        self._claimed: set[Node] = set()  # the nodes of the graph whose place is known

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        task = self._state.engine.task
        plain = plain_namer(task)
        with contextlib.ExitStack() as stack:
            for path, module in task.named_modules():
                if path and not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(self._around(module, "forward", plain(path)))
            stack.enter_context(self._around(task, "predict", PREDICT))
            stack.enter_context(self._around(task, "loss", LOSS))
            yield
        self._claimed.clear()

    @contextlib.contextmanager
    def _around(self, owner: object, method: str, place: str) -> Iterator[None]:
        own, original = vars(owner).get(method), getattr(owner, method)
        vars(owner)[method] = functools.partial(self._call, place, original)
        try:
            yield
        finally:
            del vars(owner)[method]
            if own is not None:
                vars(owner)[method] = own

    def _call(self, place: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._inside:
            given = _tensors((args, kwargs))
            self._claim(self._inside[-1], given)
            self._note_if_new(self._inside[-1], given, Severity.NONE, since=self._pass_start)
        elif place == PREDICT:  # the batch is looked at apart, as a NaN in it may stand for a missing label
            given, self._pass_start = [], len(self.occurrences)
            self._claimed.clear()
        else:
            given = _tensors(args[:1])
        severity_before, since = _severity(given), len(self.occurrences)
        self._inside.append(place)
        try:
            result = function(*args, **kwargs)
        finally:
            self._inside.pop()
        self._note_if_new(place, _tensors(result), severity_before, since)
        self._claim(place, _tensors(result))
        return result

    @untraced()
    def _note_if_new(self, place: str, tensors: list[Tensor], severity_before: Severity, since: int) -> None:
        """Unless it came in like that, or a occurrence from position `since` on explains it."""
        occurrence = _occurrence(place, FORWARD, tensors, severity_before, self._spec())
        if occurrence and occurrence.severity > max(
            [severity_before, *(each.severity for each in self.occurrences[since:])]
        ):
            self.occurrences.append(occurrence)

    @untraced()
    def _claim(self, place: str, tensors: list[Tensor]) -> None:
        """The nodes that lead to these tensors, and that no module inside has made, are this place's."""
        spec = self._spec()

        def look(gradients: object, _: object) -> None:
            if occurrence := _occurrence(place, BACKWARD, _tensors(gradients), Severity.NONE, spec):
                self.occurrences.append(occurrence)

        pending = [tensor.grad_fn for tensor in tensors]
        while pending:
            node = pending.pop()
            if node is None or node in self._claimed or hasattr(node, "variable"):  # a parameter's outlives the step
                continue
            self._claimed.add(node)
            node.register_hook(look)
            pending += [following for following, _ in node.next_functions]

    def _spec(self) -> MicroBatchSpec | None:
        name = getattr(self._state.engine.task, "phase", None)
        return next(
            (phase for phase in self._state.engine.phases if phase.name == name), self._state.engine.phases[0]
        ).accumulation.spec


@untraced()
def _tensors(value: object) -> list[Tensor]:
    found = [[part.total for part in leaf.parts] if isinstance(leaf, Mean) else [leaf] for leaf in leaves(value)]
    every = (leaf for group in found for leaf in group if isinstance(leaf, Tensor))
    return [tensor for tensor in every if tensor.is_floating_point() and tensor.layout == torch.strided]


@untraced()
def _severity(tensors: list[Tensor]) -> Severity:
    values = [local(tensor.detach()) for tensor in tensors]
    if any(tensor.isnan().any() for tensor in values):
        return Severity.NAN
    return Severity.INFINITY if any(tensor.isinf().any() for tensor in values) else Severity.NONE


def _occurrence(
    place: str, direction: str | None, tensors: list[Tensor], severity_before: Severity, spec: MicroBatchSpec | None
) -> Occurrence | None:
    if spec is None or spec.is_padding or (severity := _severity(tensors)) is Severity.NONE:
        return None
    indices, rows = tuple(spec.indices), set()
    for tensor in tensors:
        flags = local(tensor.detach()).isnan() if severity is Severity.NAN else local(tensor.detach()).isinf()
        if flags.shape[:1] == (len(indices),):
            rows.update(flags.reshape(len(indices), -1).any(1).nonzero()[:, 0].tolist())
    samples = tuple(indices[row] for row in sorted(rows)) or indices
    return Occurrence(place, direction, severity, severity_before, indices, samples)
