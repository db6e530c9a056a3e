"""The Task's loss as one module, which the Accelerator prepares: autocast, `torch.compile`, and DDP or FSDP2."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from accelerate import DistributedDataParallelKwargs
from torch import Tensor, nn

from accel_train.errors import InputError
from accel_train.mean import Mean
from accel_train.optim.freezing import requiring_grad
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.nested import graph_nodes
from accel_train.task import Task, call_method, has_batch_loss, loss_terms, outputs_of
from accel_train.train.compiling import Compiled, compile_backend, is_compiled
from accel_train.train.fsdp import reshard, with_full_weights

T = TypeVar("T")


class Losses(NamedTuple):
    """`totals` holds the total of each part of `terms["loss"]`, as the wrappers returned it, to back-propagate from."""

    totals: list[Tensor]
    terms: dict[str, Mean]


Compute = Callable[[Task, Any], Any]
Finish = Callable[[Any], Losses]
"""Runs inside the wrappers, on the loss terms, or where the Objective `splits_loss` on the outputs of `predict`."""


def require_gradient(terms: dict[str, Mean]) -> Losses:
    """Refuse a loss that trains nothing. An empty mask may well skip the networks, so a Mean with a count passes."""
    parts = terms["loss"].parts
    if torch.is_grad_enabled() and all(part.count is None and not part.total.requires_grad for part in parts):
        raise InputError(
            "the loss depends on no trainable parameter. Look for .detach(), .item(), no_grad or a freeze."
        )
    return Losses([part.total for part in parts], terms)


class Objective:
    """Runs the Task inside the prepared module. The Task itself stays unwrapped.

    It reduces the gradients of those parameters that require one while it is built. Every process must build it.
    """

    def __init__(self, task: Task, compile: bool | str | None, distributed: Distributed, is_split: bool) -> None:
        self.task, self.distributed = task, distributed
        self.splits_loss = is_split or has_batch_loss(task)  # whether `predict` and the loss are called apart
        self._is_launcher_compiling = is_compiled(None, distributed) and not distributed.is_sharded
        is_replicated = distributed.world_size > 1 and not distributed.is_sharded
        function = outputs_of if self.splits_loss else loss_terms
        self._sparse_tables = sparse_tables(task) if is_replicated else []
        inner = _TaskModule(task, function, compile_backend(compile, distributed), is_replicated)
        with requiring_grad(self._sparse_tables, False):  # DDP cannot reduce their gradients over NCCL
            self.module = inner if distributed.is_sharded else _replicate(inner, distributed)

    def forward(self, data: Any, finish: Finish | None = None, predict: Compute | None = None) -> Losses:
        """The forward pass of training. `predict` replaces the Task's own, uncompiled."""
        if self._is_launcher_compiling:
            finish, predict = (each and torch.compiler.disable(each) for each in (finish, predict))
        totals, terms = self._run(data, finish or require_gradient, predict)
        return Losses(totals, terms.value)

    def backward(self, loss: Tensor, *, is_scaled: bool = False) -> None:
        """Within `accelerator.accumulate`. `is_scaled` says that the loss already has the Accelerator's factors."""
        accelerator = self.distributed.accelerator
        reduces = self.distributed.world_size > 1 and accelerator.sync_gradients
        if reduces:
            self.distributed.watchdog.arrive()
        try:
            loss.backward() if is_scaled else accelerator.backward(loss)
        except RuntimeError as error:
            if reduces:
                error.add_note("With several processes, torch.utils.checkpoint needs use_reentrant=False.")
            raise
        if reduces and self._sparse_tables:
            _average_sparse_gradients(self._sparse_tables, self.distributed)

    def call(self, method: str | Compute, batch: Any) -> Any:
        """Any other method or function of the Task. A sharded one gathers its weights only inside its wrapper."""
        if not self.distributed.is_sharded:
            return call_method(self.task, method, batch)
        result = self._run(batch, method=method).value
        self.reshard()
        return result

    def reshard(self) -> None:
        reshard(self.task)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if not self.distributed.is_sharded:
            return self.module(*args, **kwargs)
        with self.distributed.accelerator.autocast():
            return with_full_weights(self.task, lambda: self.module(*args, **kwargs))


class _TaskModule(nn.Module):
    """Only a prepared module's `forward` gets autocast and reduces gradients, so all networks run inside this one."""

    def __init__(self, task: Task, function: Compute, backend: str | None, is_replicated: bool) -> None:
        super().__init__()
        self.task = task
        sparse = set(sparse_tables(task))
        self._reduced = [p for p in task.parameters() if p.requires_grad and p not in sparse] if is_replicated else []
        self._outsiders = [p for p in task.parameters() if not p.requires_grad] if self._reduced else []
        self._has_sparse = bool(sparse and self._reduced)
        self._compute = Compiled(function, backend) if backend else function

    def forward(
        self,
        batch: Any,
        finish: Finish = require_gradient,
        compute: Compute | None = None,
        method: str | Compute | None = None,
    ) -> object:
        if method is not None:
            return _Opaque(call_method(self.task, method, batch))
        totals, terms = finish((compute or self._compute)(self.task, batch))
        if totals and torch.is_grad_enabled() and (anchor := self._anchor(totals)) is not None:
            totals = [totals[0] + 0 * anchor.flatten()[:1].sum(), *totals[1:]]
        return totals, _Opaque(terms)

    def _anchor(self, totals: list[Tensor]) -> Tensor | None:
        """DDP needs the backward pass of every process to reach one of its parameters. This is one to add for that."""
        if any(parameter.requires_grad for parameter in self._outsiders):  # just unfrozen, so the pass is done again
            return self._reduced[0].requires_grad_(True)
        if self._has_sparse:
            reached = {getattr(node, "variable", None) for node in graph_nodes(totals)}
            is_needed = reached.isdisjoint(self._reduced)
        else:
            is_needed = not any(total.requires_grad for total in totals)
        return next(p for p in [*self._reduced, *self.parameters()] if p.requires_grad) if is_needed else None


class _Opaque(Generic[T]):
    """Hides a value from DDP and FSDP, which take each tensor that is returned for a loss."""

    def __init__(self, value: T) -> None:
        self.value = value


def _replicate(module: nn.Module, distributed: Distributed) -> nn.Module:
    """Prepare for one process or for DDP.

    Finding unused parameters lets a Task branch. It also stops DDP from laying its buckets out anew after the first
    step, which would make a resumed run sum in another order than an unbroken one. The buffers are ours to broadcast:
    DDP would do so within the first forward pass, after a snapshot of them, and only for those that it began with.
    """
    accelerator = distributed.accelerator
    if not any(parameter.requires_grad for parameter in module.parameters()):  # all its gradients are sparse
        distributed.copy_from_main(list(module.parameters()))
        return accelerator.prepare_model(module, evaluation_mode=True)
    theirs = accelerator.ddp_handler
    accelerator.ddp_handler = dataclasses.replace(
        theirs or DistributedDataParallelKwargs(), find_unused_parameters=True, broadcast_buffers=False
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".broadcast_buffers. is deprecated")  # Accelerate has no other field
            return accelerator.prepare(module)
    finally:
        accelerator.ddp_handler = theirs


def sparse_tables(module: nn.Module) -> list[Tensor]:
    """The trained parameters whose gradients are sparse."""
    tables = (table for table in module.modules() if isinstance(table, nn.Embedding | nn.EmbeddingBag))
    return list({table.weight: None for table in tables if table.sparse and table.weight.requires_grad})


def _average_sparse_gradients(tables: list[Tensor], distributed: Distributed) -> None:
    """Each process gathers the rows of all, as dense tensors. A table that none has used keeps no gradient."""
    gradients = [each.coalesce() if each is not None and each.is_sparse else each for each in (t.grad for t in tables)]
    mine = [
        () if each is None else (each.indices(), each.values()) if each.is_sparse else (each,) for each in gradients
    ]
    for table, shares in zip(tables, zip(*distributed.gather_tensors(mine), strict=True), strict=True):
        parts = [share[0] for share in shares if len(share) == 1]  # as where the table is also used as a matrix
        if rows := [share for share in shares if len(share) == 2]:
            indices, values = torch.cat([each for each, _ in rows], 1), torch.cat([each for _, each in rows])
            parts.append(torch.sparse_coo_tensor(indices, values, table.shape, check_invariants=False).coalesce())
        table.grad = sum(parts[1:], parts[0]) / distributed.world_size if parts else None
