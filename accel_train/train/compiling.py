"""torch.compile, set up so that which code a step runs does not depend on where the run was last resumed."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from accel_train.errors import InputError
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.nested import tensors

MAX_STATIC_SHAPES = 3


def _launcher_backend(distributed: Distributed) -> str:
    return distributed.accelerator.state.dynamo_plugin.backend.value.lower()


def compile_backend(wanted: bool | str | None, distributed: Distributed) -> str | None:
    """The backend that we have to compile with. None if nobody asks, or if Accelerate does it in `prepare`."""
    launcher = _launcher_backend(distributed)
    if launcher != "no":
        if wanted not in (None, True, launcher):
            raise InputError(f"the launcher's --dynamo_backend {launcher} contradicts compile: {wanted}")
        return launcher if distributed.is_sharded else None
    if isinstance(wanted, str) and wanted not in torch.compiler.list_backends(()):
        raise InputError(f"compile must be true, false or a backend such as inductor, not {wanted!r}")
    if wanted is True:
        return "inductor"
    return wanted or None


def is_compiled(wanted: bool | str | None, distributed: Distributed) -> bool:
    return bool(wanted) or _launcher_backend(distributed) != "no"


def uncompiled() -> contextlib.AbstractContextManager[object]:
    """Run compiled code as it was written, whoever compiled it."""
    return torch.compiler.set_stance("force_eager")


class InnerGradients(TorchFunctionMode):
    """Notes whether `torch.autograd.grad` is called, which compiled code cannot be differentiated through."""

    def __init__(self) -> None:
        super().__init__()
        self.were_taken = False

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        self.were_taken |= func is torch.autograd.grad
        return func(*args, **(kwargs or {}))


class Compiled:
    """A `function(task, batch)` with its own code for each of the first few batch shapes, and general code for more.

    Left to itself, dynamo goes over to general code for good at the second shape. A step whose last micro-batch is
    smaller would then round differently just after a resume.
    """

    def __init__(self, function: Callable[[Any, Any], Any], backend: str) -> None:
        self._static = torch.compile(_fresh(function), backend=backend, dynamic=False)
        self._general = torch.compile(_fresh(function), backend=backend)
        self._shapes: list[list[torch.Size]] = []

    def __call__(self, task: Any, batch: Any) -> Any:
        shape = [tensor.shape for tensor in tensors(batch)]
        if shape not in self._shapes and len(self._shapes) < MAX_STATIC_SHAPES:
            self._shapes.append(shape)
        return (self._static if shape in self._shapes else self._general)(task, batch)


def _fresh(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy with its own code object. Dynamo counts recompilations by that, and gives up for good after eight."""
    return types.FunctionType(function.__code__.replace(), function.__globals__)
