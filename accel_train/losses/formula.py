"""A loss as a function of sums over samples, which can be evaluated again on the sums of a whole batch."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

Value = Tensor | float


class Sum:
    """One micro-batch's part of a sum over samples. A count that follows from shapes is a Python number.

    `name` is the source line that took it, and how often that line had taken one before.
    """

    def __init__(self, name: tuple[str, int], value: Value, is_selection: bool = False) -> None:
        self.name, self.value, self.shape = name, value, _SUM
        self.is_selection = is_selection  # whether it is a count that depends on the samples' values


class Operation:
    """`function(*args, **kwargs)`, where some arguments are formulas and the rest are the same for all samples."""

    def __init__(
        self, kind: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None
    ) -> None:
        self.kind = kind  # "add", "scale", "divide", "clamp" or "other"
        self.function, self.args, self.kwargs = function, args, kwargs or {}
        self.formulas = [each for each in self.inputs if isinstance(each, Formula)]
        self.shape: Shape = _shape_of(self)

    @property
    def inputs(self) -> list[Any]:
        return flatten([*self.args, *self.kwargs.values()])


Formula = Sum | Operation


class Unproved(NamedTuple):
    """Marks a value in which samples may have met. `reason` names the source line."""

    reason: str
    is_from_predict: bool = False  # whether tracing `predict` too could prove it


def flatten(values: Any) -> list[Any]:
    """What an operator's arguments hold, through lists, tuples and slices."""
    found = []
    for value in values:
        if isinstance(value, slice):
            found += [value.start, value.stop]
        elif isinstance(value, list | tuple):
            found += flatten(value)
        else:
            found.append(value)
    return found


def quotient(total: Formula, count: Formula) -> Operation:
    return Operation("divide", operator.truediv, (total, count))


def evaluate(formula: Any, given: Mapping[Formula, Value]) -> Any:
    """The formula's value, with these values for some of its nodes and the micro-batch's own for all other sums."""
    known: dict[Formula, Any] = dict(given)

    def value_of(node: Any) -> Any:
        if type(node) in (list, tuple):
            return type(node)(map(value_of, node))
        if isinstance(node, Operation) and node not in known:
            known[node] = node.function(*value_of(node.args), **{key: value_of(x) for key, x in node.kwargs.items()})
        return known.get(node, getattr(node, "value", None)) if isinstance(node, Formula) else node

    for node in nodes(formula):  # inputs first, so that a long chain needs no deep recursion
        value_of(node)
    return value_of(formula)


def nodes(formula: Any) -> list[Formula]:
    """All that a formula is made of, each once and after its inputs."""
    ordered: dict[Formula, None] = {}
    pending = [(formula, False)] if isinstance(formula, Formula) else []
    while pending:
        node, is_expanded = pending.pop()
        if is_expanded or isinstance(node, Sum):
            ordered[node] = None
        elif node not in ordered:
            pending += [(node, True), *((each, False) for each in reversed(node.formulas))]
    return list(ordered)


def sums(formula: Any) -> list[Sum]:
    return [node for node in nodes(formula) if isinstance(node, Sum)]


def signature(formula: Any) -> list[object]:
    """Equal for two micro-batches only if they computed the same function of sums that can be added."""

    def describe(value: Any) -> object:
        return (
            positions[value] if isinstance(value, Formula) else "tensor" if isinstance(value, Tensor) else repr(value)
        )

    positions = {node: position for position, node in enumerate(nodes(formula))}
    return [
        (node.name, tuple(getattr(node.value, "shape", ())))
        if isinstance(node, Sum)
        else (node.kind, *map(describe, node.inputs))
        for node in positions
    ]


@dataclass(frozen=True)
class Shape:
    """How a formula depends on its sums.

    Attributes:
        degree: the power of the batch size that it grows with: 1 for a sum and 0 for a mean. None if it has none.
        denominators: if it is a weighted sum of quotients, or of bare sums, what each is divided by: None for a bare
            sum. Otherwise this is None.
        has_constant: whether something is added that is no sum, and `has_penalty` whether that has a gradient.
    """

    degree: int | None
    denominators: frozenset[Formula | None] | None
    has_constant: bool = False
    has_penalty: bool = False

    @property
    def is_sum(self) -> bool:
        return self.denominators == {None} and not self.has_constant


_SUM = Shape(1, frozenset([None]))


def _shape_of(node: Operation) -> Shape:
    inputs = [each.shape for each in node.formulas]
    first, degrees = inputs[0], {each.degree for each in inputs}
    degree = degrees.pop() if len(degrees) == 1 else None
    if node.kind == "add":
        operands = flatten(node.args[:1] if isinstance(node.args[0], list | tuple) else node.args[:2])
        constants = [each for each in operands if isinstance(each, Tensor) or (isinstance(each, int | float) and each)]
        is_linear = all(each.denominators is not None for each in inputs)
        return Shape(
            degree,
            frozenset().union(*(each.denominators or () for each in inputs)) if is_linear else None,
            bool(constants) or any(each.has_constant for each in inputs),
            any(map(_has_gradient, constants)) or any(each.has_penalty for each in inputs),
        )
    if node.kind == "scale" and len(inputs) == 1:
        is_learned = first.has_constant and any(map(_has_gradient, node.inputs))
        return Shape(first.degree, first.denominators, first.has_constant, first.has_penalty or is_learned)
    if node.kind == "scale":
        return Shape(None if None in (every := [each.degree for each in inputs]) else sum(every), None)  # type: ignore[arg-type]
    if node.kind == "divide":  # by a formula
        top = first if len(inputs) == 2 else Shape(0, None)
        degree = None if top.degree is None or inputs[-1].degree is None else top.degree - inputs[-1].degree
        is_count = not any(map(_has_gradient, _values(node.args[1])))
        return Shape(degree, frozenset([node.args[1]]) if top.is_sum and is_count else None)
    return Shape(degree if degree == 0 or node.kind == "clamp" else None, None)


def _values(formula: Formula) -> Iterator[Any]:
    for node in nodes(formula):
        yield from [node.value] if isinstance(node, Sum) else node.inputs


def _has_gradient(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()
