"""Sizes and scalars that have left torch as Python numbers, and keep their formula through arithmetic."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from accel_train.losses.formula import Formula, Operation, Unproved

if TYPE_CHECKING:
    from accel_train.losses.tracing import Trace


class MarkedNumber:
    """A Python number that has a mark. A size that no sample's values decide may be compared, as in an assertion."""

    trace: Trace
    mark: Formula | Unproved
    is_size: bool

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        return type(plain := _plain(self)), (plain,)


class _Int(MarkedNumber, int):
    pass


class _Float(MarkedNumber, float):
    pass


def _plain(value: Any) -> Any:
    return (
        int.__int__(value)
        if isinstance(value, _Int)
        else float.__float__(value)
        if isinstance(value, _Float)
        else value
    )


def marked_number(value: Any, trace: Trace, mark: Formula | Unproved, is_size: bool) -> Any:
    number = (_Int if isinstance(value, int) else _Float)(value)
    number.trace, number.mark, number.is_size = trace, mark, is_size
    return number


def _arithmetic(function: Callable[[Any, Any], Any], kind: str, is_reflected: bool) -> Callable[..., Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        pair = (other, self) if is_reflected else (self, other)
        marks = tuple(each.mark if isinstance(each, MarkedNumber) else each for each in pair)
        own_kind = "scale" if kind == "divide" and not isinstance(pair[1], MarkedNumber) else kind
        mark = next((each for each in marks if isinstance(each, Unproved)), None) or Operation(
            own_kind, function, marks
        )
        is_size = all(each.is_size for each in pair if isinstance(each, MarkedNumber))
        return marked_number(function(*map(_plain, pair)), self.trace, mark, is_size)

    return method


def _reading(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, *others: Any) -> Any:
        if not self.is_size:
            self.trace.note_read("a value")
        elif function in (int, float):
            self.trace.note_length(_plain(self))
        return function(_plain(self), *map(_plain, others))

    return method


for _class in (_Int, _Float):
    for _name, _kind in {"add": "add", "sub": "add", "mul": "scale", "truediv": "divide", "pow": "other"}.items():
        setattr(_class, f"__{_name}__", _arithmetic(getattr(operator, _name), _kind, is_reflected=False))
        setattr(_class, f"__r{_name}__", _arithmetic(getattr(operator, _name), _kind, is_reflected=True))
    for _name in ("eq", "ne", "lt", "le", "gt", "ge", "floordiv", "mod"):
        setattr(_class, f"__{_name}__", _reading(getattr(operator, _name)))
    for _function in (bool, int, float):
        setattr(_class, f"__{_function.__name__}__", _reading(_function))
