"""The Task's loss as one module, which the Accelerator prepares: autocast, `torch.compile`, and DDP or FSDP2."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from accelerate import DistributedDataParallelKwargs
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from accel_train.errors import InputError, abridged
from accel_train.mean import Mean
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.nested import map_tensors
from accel_train.runtime.tensors import is_dense
from accel_train.task import Task, call_method, has_batch_loss, loss_terms, outputs_of
from accel_train.train.compiling import Compiled, compile_backend, is_compiled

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
        self._is_launcher_compiling = is_compiled(None, distributed)
        is_replicated = distributed.world_size > 1 and not distributed.is_sharded
        function = outputs_of if self.splits_loss else loss_terms
        inner = _TaskModule(task, function, compile_backend(compile, distributed), is_replicated)
        self.module = (_shard if distributed.is_sharded else _replicate)(inner, distributed)
        self._sparse_tables = sparse_tables(task) if distributed.world_size > 1 else []
        for table in self._sparse_tables:
            # DDP divides a sparse gradient in place, but its values may be the memory of a dense one that is in use.
            get_gradient_edge(table).node.register_prehook(lambda gradients: map_tensors(Tensor.clone, gradients))

    def forward(self, data: Any, finish: Finish | None = None, predict: Compute | None = None) -> Losses:
        """The forward pass of training. `predict` replaces the Task's own, uncompiled."""
        if self._is_launcher_compiling:
            finish, predict = (each and torch.compiler.disable(each) for each in (finish, predict))
        totals, terms = self.module(data, finish or require_gradient, predict)
        return Losses(totals, terms.value)

    def backward(self, loss: Tensor, *, is_scaled: bool = False) -> None:
        """Within `accelerator.accumulate`. `is_scaled` says that the loss already has the Accelerator's factors."""
        accelerator = self.distributed.accelerator
        reduces = self.distributed.world_size > 1 and accelerator.sync_gradients
        if reduces:
            self.distributed.watchdog.arrive()
        try:
            with _with_sparse_gradients(self._sparse_tables) if reduces else contextlib.nullcontext():
                loss.backward() if is_scaled else accelerator.backward(loss)
        except RuntimeError as error:
            if reduces:
                error.add_note("With several processes, torch.utils.checkpoint needs use_reentrant=False.")
            raise

    def call(self, method: str | Compute, batch: Any) -> Any:
        """Any other method or function of the Task. A sharded one gathers its weights only inside its wrapper."""
        if not self.distributed.is_sharded:
            return call_method(self.task, method, batch)
        result = self.module(batch, method=method).value
        self.reshard()
        return result

    def reshard(self) -> None:
        """Put the shards back in place: FSDP leaves full weights behind a forward pass that has no backward pass."""
        if self.distributed.is_sharded:
            for module in self.module.modules():
                if hasattr(module, "reshard"):
                    module.reshard()  # type: ignore[operator]


class _TaskModule(nn.Module):
    """Only a prepared module's `forward` gets autocast and reduces gradients, so all networks run inside this one."""

    def __init__(self, task: Task, function: Compute, backend: str | None, is_replicated: bool) -> None:
        super().__init__()
        self.task = task
        self._reduced = [p for p in task.parameters() if p.requires_grad] if is_replicated else []
        self._outsiders = [p for p in task.parameters() if not p.requires_grad] if is_replicated else []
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
        if totals and torch.is_grad_enabled() and not any(total.requires_grad for total in totals):
            # DDP needs every process to go through a backward pass, also one whose loss has no gradient.
            anchor = next(parameter for parameter in self.parameters() if parameter.requires_grad)
            totals = [totals[0] + 0 * anchor.flatten()[:1].sum(), *totals[1:]]
        elif totals and any(parameter.requires_grad for parameter in self._outsiders):
            # The pass has unfrozen a parameter, and will be done again. It may have used none that DDP waits for.
            totals = [totals[0] + 0 * self._reduced[0].requires_grad_(True).flatten()[:1].sum(), *totals[1:]]
        return totals, _Opaque(terms)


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


@contextlib.contextmanager
def _with_sparse_gradients(tables: list[Tensor]) -> Iterator[None]:
    """DDP cannot leave a sparse table unused, so give it an empty gradient, and take that away if it stays empty."""
    for table in tables:
        if table.grad is None:
            no_rows = torch.empty(1, 0, dtype=torch.int64, device=table.device)
            table.grad = torch.sparse_coo_tensor(
                no_rows, table.detach()[:0].clone(), table.shape, check_invariants=False
            )
    yield
    for table in tables:
        if table.grad is not None and not table.grad.coalesce().values().numel():
            table.grad = None


def _shard(module: nn.Module, distributed: Distributed) -> nn.Module:
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy

    accelerator = distributed.accelerator
    plugin = accelerator.state.fsdp_plugin
    if isinstance(plugin.cpu_offload, CPUOffloadPolicy):
        raise InputError("FSDP's parameter offloading is not supported. Set fsdp_offload_params to false.")
    # Every process starts from the main one's weights, as under DDP.
    for tensor in filter(is_dense, module.parameters()):
        shared = tensor.detach().to(distributed.device)
        distributed.copy_from_main([shared])
        tensor.data = shared.to(tensor.device)
    # Accelerate's policy would cast the batch, targets included, to bf16, and reduce in bf16. With none, autocast
    # alone decides, exactly as it does without sharding.
    plugin.mixed_precision_policy = MixedPrecisionPolicy(cast_forward_inputs=False)
    try:
        with _without_absent_blocks(plugin, module, distributed):
            return accelerator.prepare(module)
    except ValueError as error:
        raise InputError(f"FSDP cannot shard this Task: {error} Check the launcher's fsdp_config.") from error


@contextlib.contextmanager
def _without_absent_blocks(plugin: Any, module: nn.Module, distributed: Distributed) -> Iterator[None]:
    """So that one launcher config can name the blocks of several models. Accelerate refuses a name that it misses."""
    present = {type(child).__name__ for child in module.modules()}
    named = plugin.transformer_cls_names_to_wrap or []
    found = [name for name in named if name in present]
    if found and len(found) < len(named):
        distributed.say(f"FSDP: the Task has no {abridged(name for name in named if name not in present)} to wrap")
        plugin.transformer_cls_names_to_wrap = found
    try:
        yield
    finally:
        plugin.transformer_cls_names_to_wrap = named or None
