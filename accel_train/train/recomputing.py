"""Activation checkpointing, such that the second forward pass sees what the first saw, and leaves no trace."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from accel_train.errors import InputError
from accel_train.runtime.cells import Cell, Role, find_cells, refill
from accel_train.runtime.names import all_members, blocks, lineage, select
from accel_train.runtime.tensors import copy_of


def checkpoint_activations(task: nn.Module, wanted: bool | list[str]) -> None:
    """Make every block, or the modules that match the patterns, recompute its activations in the backward pass."""
    modules = {name: module for name, module in task.named_modules() if name}
    for module in modules.values():
        if isinstance(earlier := vars(module).get("forward"), _Recomputed):  # from an earlier Trainer
            earlier.remove()
    patterns = blocks(task) if wanted is True else wanted or []
    if wanted and not patterns:
        raise InputError("activation_checkpointing found no list of blocks in the Task. Name modules by pattern.")
    chosen = select(modules, patterns, "activation_checkpointing")
    has_exceptions = any(pattern.startswith("!") for pattern in patterns)
    done: set[str] = set()
    for name, module in modules.items():
        if name not in chosen or isinstance(module, torch.jit.ScriptModule):
            continue
        has_forward = type(module).forward is not nn.Module.forward or "forward" in vars(module)
        is_whole = all(
            f"{name}.{inner}" in chosen for inner, _ in module.named_modules() if f"{name}.{inner}" in modules
        )
        if has_forward and (is_whole or not has_exceptions) and done.isdisjoint(lineage(name)):
            module.forward = _Recomputed(module, [task, *(modules[path] for path in lineage(name)[:-1])])
            done.add(name)


class _Recomputed:
    """Stands in for a module's `forward`. `above` are the modules that lead to it, where its hooks may leave things."""

    def __init__(self, module: nn.Module, above: list[nn.Module]) -> None:
        self._module, self._above, self._own_forward = module, above, vars(module).get("forward")
        self._changing: set[str] | None = None  # which large attributes its first pass has changed

    def remove(self) -> None:
        del self._module.forward
        if self._own_forward is not None:
            self._module.forward = self._own_forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = self._own_forward or functools.partial(type(self._module).forward, self._module)
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if torch.compiler.is_compiling():  # which refuses a side effect in there
            return checkpoint(forward, *args, use_reentrant=False, **kwargs)
        within = {*self._above, *self._module.modules()}
        cells = functools.partial(find_cells, self._above[0], within=within, changing=self._changing)
        then = _AsItWas(self._module, cells)
        contexts = (contextlib.nullcontext(), then)
        outputs = checkpoint(forward, *args, use_reentrant=False, context_fn=lambda: contexts, **kwargs)
        if self._changing is None:
            self._changing = {cell.path for cell in then.cells if cell.has_changed()}
        return outputs


class _AsItWas:
    """Within this, a module has the attributes that it had when this was built, and copies of those buffers.

    Restoring buffers in place would not do, as the backward pass reads what the recomputation has saved.
    """

    def __init__(self, module: nn.Module, find: Callable[[], list[Cell]]) -> None:
        self._find = find
        self.cells = self._attributes()
        self._tables = [own.buffers for own in all_members(module) if own.buffers]
        self._then = [dict(table) for table in self._tables]
        self._values = {buffer: copy_of(buffer) for buffer in module.buffers()}
        self._now: list[Cell] = []

    def __enter__(self) -> None:
        self._now = self._attributes() + [Cell("", table, dict(table), Role.TORCHS) for table in self._tables]
        for cell in self.cells:
            cell.restore()
        copies = {buffer: values.clone() for buffer, values in self._values.items()}
        for table, entries in zip(self._tables, self._then, strict=True):
            refill(table, {name: None if buffer is None else copies[buffer] for name, buffer in entries.items()})

    def __exit__(self, *_: object) -> None:
        for cell in self._now:
            cell.restore()

    def _attributes(self) -> list[Cell]:
        """Without the tables of parameters, which FSDP changes between the passes."""
        return [cell for cell in self._find() if cell.role is not Role.TORCHS]
