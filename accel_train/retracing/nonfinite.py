"""Finding where a step's first non-finite value appears: in the batch, or in a module's forward or backward pass."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from accel_train.data.collating import MicroBatch
from accel_train.data.order import Draw
from accel_train.mean import Mean
from accel_train.runtime.names import plain_namer
from accel_train.runtime.nested import leaves
from accel_train.runtime.sharding import local
from accel_train.training.state import RunState

BATCH, PREDICT, LOSS = "batch", "predict", "loss"


@dataclass(frozen=True)
class Sighting:
    """`place` is a module's name, BATCH, or for the Task's own code PREDICT or LOSS.

    `samples` are those whose rows are non-finite, or the whole micro-batch where rows cannot be told apart.
    """

    place: str
    direction: str | None
    micro_batch: tuple[int, ...]
    samples: tuple[int, ...]


def in_batch(micro_batch: MicroBatch) -> Sighting | None:
    return _sighting(BATCH, None, micro_batch.data, micro_batch.draw)


class Lookout:
    """Notes each value that becomes non-finite in a module that was given finite ones, in the order of time."""

    def __init__(self, state: RunState) -> None:
        self.sightings: list[Sighting] = []
        self._state = state
        self._inside: list[str] = []  # the calls that are running, outermost first
        self._claimed: set[Node] = set()  # the nodes of the graph whose place is known

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        task = self._state.task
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
        if self._inside and self._inside[-1] != place:
            self._claim(self._inside[-1], (args, kwargs))
        # The loss is given the batch, in which a NaN may stand for a missing label.
        given = _tensors(args[:1] if place == LOSS else () if place == PREDICT else (args, kwargs))
        was_sound = not any(tensor.isnan().any() for tensor in given)
        if not was_sound and self._inside:
            self._note(self._inside[-1], "forward", given)
        had_infinities = any(tensor.isinf().any() for tensor in given)
        self._inside.append(place)
        try:
            result = function(*args, **kwargs)
        finally:
            self._inside.pop()
        if was_sound and not had_infinities:
            self._note(place, "forward", result)
        elif was_sound:
            self._note(self._inside[-1] if self._inside else PREDICT, "forward", result)
        self._claim(place, result)
        return result

    def _claim(self, place: str, value: object) -> None:
        """The nodes that lead to these tensors, and that no module inside has made, are this place's."""
        draw = self._draw()
        pending = [tensor.grad_fn for tensor in _tensors(value)]
        while pending:
            node = pending.pop()
            if node is None or node in self._claimed:
                continue
            self._claimed.add(node)
            node.register_hook(lambda grads, _: self._note(place, "backward", grads, draw))
            pending += [following for following, _ in node.next_functions]

    def _note(self, place: str, direction: str, value: object, draw: Draw | None = None) -> None:
        draw = draw or self._draw()
        if draw is not None and (sighting := _sighting(place, direction, value, draw)):
            self.sightings.append(sighting)

    def _draw(self) -> Draw | None:
        name = getattr(self._state.task, "phase", None)
        return next((phase for phase in self._state.phases if phase.name == name), self._state.phases[0]).draw


def _tensors(value: object) -> list[Tensor]:
    found = [[part.total for part in leaf.parts] if isinstance(leaf, Mean) else [leaf] for leaf in leaves(value)]
    every = (leaf for group in found for leaf in group if isinstance(leaf, Tensor))
    return [tensor for tensor in every if tensor.is_floating_point() and tensor.layout == torch.strided]


def _sighting(place: str, direction: str | None, value: object, draw: Draw) -> Sighting | None:
    with torch.no_grad():
        flags = [flag for tensor in _tensors(value) if (flag := ~local(tensor).isfinite()).any()]
    if not flags or draw.is_padding:
        return None
    indices, rows = tuple(draw.indices), set()
    for flag in flags:
        if flag.shape[:1] == (len(indices),):
            rows.update(flag.reshape(len(indices), -1).any(1).nonzero()[:, 0].tolist())
    return Sighting(place, direction, indices, tuple(indices[row] for row in sorted(rows)) or indices)
