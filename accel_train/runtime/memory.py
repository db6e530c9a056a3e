"""Memory: activation checkpointing, the layout of weights, and the largest size that fits."""

from __future__ import annotations

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from accel_train.errors import InputError
from accel_train.runtime.buffers import BuffersOfThen
from accel_train.runtime.guard import BufferGuard
from accel_train.runtime.names import blocks, lineage, select

# Kept beside the modules and not in them, so that they can still be copied and pickled.
_guards: weakref.WeakKeyDictionary[nn.Module, weakref.ref[BufferGuard]] = weakref.WeakKeyDictionary()


def lay_out(module: nn.Module, channels_last: bool) -> None:
    """Make the parameters dense in memory, since a fused optimizer would write into the gaps of a slice."""
    for parameter in module.parameters():
        if parameter.ndim == 4 and (channels_last or parameter.is_contiguous(memory_format=torch.channels_last)):
            parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
        elif parameter.requires_grad:
            parameter.data = parameter.data.contiguous()


def largest_that_fits(attempt: Callable[[int], None], at_most: int) -> int:
    """The largest size for which `attempt(size)` does not run out of memory, or 0."""
    low, high = 0, at_most
    size = high
    while low < high:
        try:
            attempt(size)
        except torch.OutOfMemoryError:
            high = size - 1
        else:
            low = size
        size = (low + high + 1) // 2
        gc.collect()
        torch.cuda.empty_cache()
    return low


def checkpoint_activations(task: nn.Module, wanted: bool | list[str], guard: BufferGuard) -> None:
    """Make every block, or the modules that match the patterns, recompute its activations in the backward pass."""
    modules = {name: module for name, module in task.named_modules() if name}
    for module in modules.values():  # from an earlier Trainer
        if getattr(vars(module).get("forward"), "func", None) is _recomputed:
            del module.forward
    patterns = blocks(task) if wanted is True else wanted or []
    if wanted and not patterns:
        raise InputError("activation_checkpointing found no list of blocks in the Task. Name modules by pattern.")
    chosen = select(modules, patterns, "activation_checkpointing")
    done: set[str] = set()
    for name, module in modules.items():
        if name not in chosen or isinstance(module, torch.jit.ScriptModule):
            continue
        if type(module).forward is not nn.Module.forward and done.isdisjoint(lineage(name)):
            module.forward = functools.partial(_recomputed, module)
            _guards[module] = weakref.ref(guard)
            done.add(name)


def _recomputed(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    forward = functools.partial(type(module).forward, module)
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if torch.compiler.is_compiling():
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)
    # Recomputing must see the buffers that this pass sees, and must not update BatchNorm's statistics again.
    guard = _guards[module]() if module in _guards else None
    contexts = (contextlib.nullcontext(), BuffersOfThen(module, guard.constant_value if guard else lambda _: None))
    return checkpoint(forward, *args, use_reentrant=False, context_fn=lambda: contexts, **kwargs)
