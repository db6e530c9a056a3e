"""Failing by name where the user's code would wait for a process that is not coming."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Sequence
from typing import Any

from torch.overrides import TorchFunctionMode

# A private path, though torch documents the class. Nothing public sees a barrier, with which torchmetrics begins.
from torch.utils._python_dispatch import TorchDispatchMode

from accel_train.errors import InputError

_GATHERS = ("gather", "all_to_all", "alltoall")


class Evenness(enum.Enum):
    """How alike the processes' forward passes are."""

    EVEN = enum.auto()
    UNEVEN_SIZES = enum.auto()
    """All take part, so they can reduce, but they cannot gather."""
    UNEVEN_COUNTS = enum.auto()
    """Some take no part."""

    @classmethod
    def of(cls, sizes: Sequence[int], count: int) -> Evenness:
        """For batches of these sizes, dealt in turn to `count` processes."""
        if len(sizes) % count:
            return cls.UNEVEN_COUNTS
        return cls.EVEN if len(set(sizes[-count:])) == 1 else cls.UNEVEN_SIZES


def refusing_collectives(
    evenness: Evenness, message: str, *, in_training: bool = False
) -> contextlib.AbstractContextManager[object]:
    """Raise an InputError in place of any exchange between processes that could not succeed.

    Watching operators makes torch round a few of them differently, which would part a resumed run from an unbroken one.
    So `in_training`, only the Python calls of `torch.distributed` that take tensors are watched.
    """
    if evenness is Evenness.EVEN:
        return contextlib.nullcontext()

    def check(name: str) -> None:
        if evenness is Evenness.UNEVEN_COUNTS or any(word in name for word in _GATHERS):
            raise InputError(message)

    return _CollectiveCalls(check) if in_training else _CollectiveOperators(check)


class _CollectiveCalls(TorchFunctionMode):
    def __init__(self, check: Callable[[str], None]) -> None:
        super().__init__()
        self._check = check

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if getattr(func, "__module__", None) == "torch.distributed.distributed_c10d":
            self._check(func.__name__)
        return func(*args, **(kwargs or {}))


class _CollectiveOperators(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, check: Callable[[str], None]) -> None:
        super().__init__()
        self._check = check

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if "c10d" in func.namespace:
            self._check(func.__name__)
        return func(*args, **(kwargs or {}))

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or else compiled code would run as it was written
