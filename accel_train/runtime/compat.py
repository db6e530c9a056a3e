"""Every private or undocumented name of torch and Accelerate that we rely on, each with its reason.

`tests/test_compat.py` pins each of them, and checks that no other file uses one. Look here first when a new release of
either library breaks a test.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState, PartialState
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

T = TypeVar("T")

# Modules

Norm = _NormBase
"""The one base class of BatchNorm, SyncBatchNorm and InstanceNorm: the layers that keep running statistics."""

COMPILED_CHILD = "_orig_mod"
WRAPPER_SEGMENTS = (COMPILED_CHILD, "_checkpoint_wrapped_module")
"""What `torch.compile` and torch's checkpoint wrapper put into tensor names. Checkpoints store names without them."""

EXTRA_STATE = "_extra_state"
"""How the name of `get_extra_state()`'s entry in a state dict ends."""

BUFFER_TABLE = "_buffers"
MODULE_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
"""The attributes that torch keeps on every module, as against those that its author set."""


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's live table of buffers. `named_buffers` is too slow for every step, and cannot put one back."""
    return module._buffers


def write_count(tensor: Tensor) -> int:
    """A number that grows with each in-place write, other than through `.data`. Reading it never waits for a device."""
    return tensor._version


# One kernel launch for a list of tensors. torch's own optimizers are built on these, and there is no public form.


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def multiply_each(tensors: list[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def lerp_each(targets: list[Tensor], sources: list[Tensor], weight: Tensor | float) -> None:
    weights: Any = [weight] * len(targets) if isinstance(weight, Tensor) else weight
    torch._foreach_lerp_(targets, sources, weights)


# Operators

OperatorMode = TorchDispatchMode
"""Sees every operator that runs while it is entered. torch documents it, but under a private path."""

Operator = torch._ops.OpOverload
READ_SCALAR = torch.ops.aten._local_scalar_dense.default
"""What `.item()` and every test of a tensor come down to."""

LERP_EACH_BY_NUMBER = torch.ops.aten._foreach_lerp_.Scalar
LERP_EACH_BY_TENSORS = torch.ops.aten._foreach_lerp_.List


def written_arguments(operator: Operator, args: Sequence[object], kwargs: dict[str, object]) -> list[object]:
    """The arguments that an operator writes to, which only its schema tells."""
    if not operator._schema.is_mutable:
        return []
    return [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(operator._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


# Optimizers


def fused_step_unless(optimizer: Optimizer, skip: Tensor) -> None:
    """Step a fused optimizer, whose kernel reads the flag on the device. This is how a GradScaler hands it over."""
    vars(optimizer).update(found_inf=skip.float(), grad_scale=None)
    try:
        optimizer.step()
    finally:
        del vars(optimizer)["found_inf"], vars(optimizer)["grad_scale"]


# Loading


def kill_workers(iterator: Any) -> None:
    """End the workers of a DataLoader's iterator now. torch leaves that to the garbage collector."""
    iterator._shutdown_workers()
    for worker in iterator._workers:
        worker.kill()  # one that is stuck in a sample ignores SIGTERM, and would hold up the exit


# Warnings


def call_with_python_warnings(function: Callable[[], T]) -> T:
    """Call a function so that Python's warning filters apply to what torch's C++ code warns of in it.

    DDP's own bindings print such warnings directly. They go through Python only below one of torch's tensor methods,
    and `apply_` is the one that calls back.
    """
    results: list[T] = []

    def call(element: float) -> float:
        results.append(function())
        return element

    torch.zeros(1, device="cpu").apply_(call)
    return results[0]


# Accelerate


def forget_optimizer(accelerator: Accelerator, optimizer: Optimizer) -> None:
    """Undo `prepare` for one optimizer. The public `free_memory` would drop the user's own objects too."""
    accelerator._optimizers.remove(optimizer)


class SeparateState:
    """A state for one Accelerator alone.

    Accelerate keeps one state per interpreter, and refuses to change its precision. This one is swapped in only while
    we work, so that Trainers and the user's own Accelerators never disturb each other.
    """

    def __init__(self) -> None:
        self._states: dict[Any, dict[str, object]] = {AcceleratorState: {}, GradientState: {}, PartialState: {}}

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        outside = {cls: cls._shared_state for cls in self._states}
        for cls, state in self._states.items():
            cls._shared_state = state
        try:
            yield
        finally:
            for cls, state in outside.items():
                cls._shared_state = state

    def share_ranks(self) -> None:
        """Let the script's own `PartialState()` know its rank, unless it has a state already."""
        if not PartialState._shared_state:
            PartialState._shared_state.update(self._states[PartialState])
