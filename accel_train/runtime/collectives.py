"""Failing by name where the user's code would wait for a process that is not coming."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Sequence
from typing import NoReturn

from accel_train.errors import InputError
from accel_train.runtime.compat import collectives_replaced


class Evenness(enum.Enum):
    """How alike the processes' forward passes are."""

    EVEN = enum.auto()
    UNEVEN_SIZES = enum.auto()
    """All take part, so they can reduce, but they cannot gather."""
    UNEVEN_TURNS = enum.auto()
    """Some take no part."""

    @classmethod
    def of(cls, sizes: Sequence[int], count: int) -> Evenness:
        """For batches of these sizes, dealt in turn to `count` processes."""
        if len(sizes) % count:
            return cls.UNEVEN_TURNS
        return cls.EVEN if len(set(sizes[-count:])) == 1 else cls.UNEVEN_SIZES


def refusing_collectives(evenness: Evenness, message: str) -> contextlib.AbstractContextManager[None]:
    """Raise an InputError in place of any exchange between processes that could not succeed."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise InputError(message)

    if evenness is Evenness.EVEN:
        return contextlib.nullcontext()
    return collectives_replaced(refuse, only_gathers=evenness is Evenness.UNEVEN_SIZES)
