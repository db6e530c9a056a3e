"""The Task's loss as one module, compiled and prepared by Accelerate."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from accelerate import DDPCommunicationHookType, DistributedDataParallelKwargs
from torch import Tensor, nn

from accel_train.errors import InputError, abridged
from accel_train.mean import Mean
from accel_train.runtime import compat
from accel_train.runtime.buffers import is_dense, writable
from accel_train.runtime.compiling import Compiled, compile_backend, is_compiled, uncompiled
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.guard import BufferGuard, is_large
from accel_train.task import Task, has_batch_loss, loss_terms, outputs_of
from accel_train.training.reducing import Carrier, Reduction, copy_sparse_gradients

T = TypeVar("T")


class Losses(NamedTuple):
    """`totals` holds the total of each part of `terms["loss"]`, as the wrappers returned it, to back-propagate from."""

    totals: list[Tensor]
    terms: dict[str, Mean]


Finish = Callable[[Any], Losses]
"""Takes the outputs of `predict`, inside the wrappers."""


class WrappedTask:
    """Runs the Task through autocast, `torch.compile`, and DDP or FSDP2. The Task itself stays unwrapped.

    It reduces the gradients of those parameters that require one while it is built.
    """

    def __init__(self, task: Task, compile: bool | str | None, distributed: Distributed) -> None:
        self.task, self.distributed = task, distributed
        self._own_broadcast: list[str] = []  # the buffers that DDP leaves to `share_buffers`
        self._may_compile = True
        self._has_two_passes = has_batch_loss(task)
        self._is_launcher_compiling = is_compiled(None, distributed)
        backend = compile_backend(compile, distributed)
        objective: nn.Module = _Predictor(task, backend) if self._has_two_passes else _Objective(task, backend)
        carrier = Carrier(objective) if _can_carry_notes(distributed) else None
        if distributed.world_size > 1:
            self._own_broadcast = [name for name, buffer in task.named_buffers() if self._is_ours_to_share(buffer)]
            prefix = "task" if carrier is None else "inner.task"
            compat.keep_from_ddp(carrier or objective, [f"{prefix}.{name}" for name in self._own_broadcast])
        self.module = (_shard if distributed.is_sharded else _replicate)(carrier or objective, distributed)
        with uncompiled() if self._is_launcher_compiling else contextlib.nullcontext():
            self.reduction = None if carrier is None else Reduction(carrier, self.module)
        if getattr(self.module, "broadcast_buffers", True):
            distributed.copy_from_main([writable(buffer) for buffer in self._buffers_to_share()])
        else:  # the user's Accelerator says so
            self._own_broadcast = []

    def _is_ours_to_share(self, buffer: Tensor) -> bool:
        """DDP would send a large constant at every step, and cannot take a sparse or a broadcast tensor.

        It also sends within the first forward pass, which is too late to note what a second pass must start from.
        """
        if self.distributed.is_sharded or self._has_two_passes:
            return True
        return not is_dense(buffer) or is_large(buffer) or 0 in buffer.stride()

    def _buffers_to_share(self) -> list[Tensor]:
        return list(filter(is_dense, map(self.task.get_buffer, self._own_broadcast)))

    def share_buffers(self, guard: BufferGuard) -> None:
        """Before a step: give every process the main one's values of those buffers that may have changed."""
        if not self._own_broadcast:
            return
        buffers = self._buffers_to_share()
        may_differ = [int(not guard.is_constant(buffer)) for buffer in buffers]
        if any(map(is_large, buffers)):
            may_differ = list(self.distributed.largest(may_differ))
        self.distributed.copy_from_main([writable(buffer) for buffer in itertools.compress(buffers, may_differ)])

    def losses(self, batch: Any) -> Losses:
        """The forward pass of training."""
        return self._forward(batch)

    def predict_and(self, batch: Any, finish: Finish) -> Losses:
        """The forward pass of a Task with a `batch_loss`."""
        return self._forward(batch, torch.compiler.disable(finish) if self._is_launcher_compiling else finish)

    def stop_compiling(self) -> None:
        self._may_compile = False

    def _forward(self, *arguments: object) -> Losses:
        with contextlib.nullcontext() if self._may_compile else uncompiled():
            totals, terms = self.module(*arguments)
        return Losses(totals, terms.value)

    def reducing(self, reduces: bool) -> contextlib.AbstractContextManager[None]:
        """Around a forward and backward pass: whether that one averages the gradients over the processes."""
        if reduces or self.distributed.world_size == 1:
            return contextlib.nullcontext()
        return self.distributed.accelerator.no_sync(self.module)

    def backward(self, loss: Tensor, reduces: bool, is_scaled: bool = False) -> None:
        """Within `reducing`. `is_scaled` says that the loss has fp16's scale in it already."""
        with self.reduction.last_pass(loss) if reduces and self.reduction else contextlib.nullcontext():
            if is_scaled:
                loss.backward()
            else:
                self.distributed.accelerator.backward(loss)

    def call(self, method: str, batch: Any) -> Any:
        """Any other method of the Task. A sharded one gathers its weights only inside its wrapper."""
        if not self.distributed.is_sharded:
            return getattr(self.task, method)(batch)
        result = self.module(batch, method).value
        self.reshard()
        return result

    def reshard(self) -> None:
        """Put the shards back in place: FSDP leaves full weights behind a forward pass that has no backward pass."""
        if self.distributed.is_sharded:
            for module in self.module.modules():
                if hasattr(module, "reshard"):
                    module.reshard()  # type: ignore[operator]


class _Objective(nn.Module):
    """The module that Accelerate prepares. All networks run inside its forward."""

    def __init__(self, task: Task, backend: str | None) -> None:
        super().__init__()
        self.task = task
        if backend:
            self.forward = Compiled(self.forward, backend)  # type: ignore[method-assign,arg-type]

    def forward(self, batch: Any, method: str | None = None) -> object:
        if method is not None:
            return _Opaque(getattr(self.task, method)(batch))
        terms = loss_terms(self.task, batch)
        require_gradient(terms["loss"])
        return _anchored([part.total for part in terms["loss"].parts], self), _Opaque(terms)


class _Predictor(nn.Module):
    """The same for a Task with a `batch_loss`, of which only `predict` is compiled."""

    def __init__(self, task: Task, backend: str | None) -> None:
        super().__init__()
        self.task = task
        if backend:
            self._predict = Compiled(self._predict, backend)  # type: ignore[method-assign,arg-type]

    def forward(self, batch: Any, finish: Finish) -> object:
        totals, terms = finish(self._predict(batch))
        return _anchored(totals, self), _Opaque(terms)

    def _predict(self, batch: Any) -> Any:
        return outputs_of(self.task, batch)


def require_gradient(loss: Mean) -> None:
    """An empty mask may well skip the networks, so a Mean with a count passes."""
    if torch.is_grad_enabled() and all(part.count is None and not part.total.requires_grad for part in loss.parts):
        raise InputError(
            "the loss depends on no trainable parameter. Look for .detach(), .item(), no_grad or a freeze."
        )


def _anchored(totals: list[Tensor], module: nn.Module) -> list[Tensor]:
    """DDP needs every rank to go through a backward pass, also one whose loss has no gradient."""
    if not totals or not torch.is_grad_enabled() or any(total.requires_grad for total in totals):
        return totals
    anchor = next(parameter for parameter in module.parameters() if parameter.requires_grad)
    return [totals[0] + 0 * anchor.flatten()[0], *totals[1:]]


class _Opaque(Generic[T]):
    """Hides a value from FSDP and from a DDP that searches the graph: they take each returned tensor for a loss."""

    def __init__(self, value: T) -> None:
        self.value = value


def _can_carry_notes(distributed: Distributed) -> bool:
    """Under DDP, unless the user's Accelerator sets it up to search the graph, to record it, or to compress."""
    theirs = distributed.accelerator.ddp_handler or DistributedDataParallelKwargs()
    is_special = theirs.find_unused_parameters or theirs.static_graph or theirs.comm_hook != DDPCommunicationHookType.NO
    return distributed.world_size > 1 and not distributed.is_sharded and not is_special


def _replicate(objective: nn.Module, distributed: Distributed) -> nn.Module:
    """Prepare for one process or for DDP.

    Without a Carrier, DDP has to look for unused parameters itself. That also stops it from rebuilding its buckets
    after the first step, which would make a resumed run sum in another order than an unbroken one.
    """
    accelerator, searches = distributed.accelerator, not isinstance(objective, Carrier)
    theirs = accelerator.ddp_handler
    ours = dataclasses.replace(theirs or DistributedDataParallelKwargs(), find_unused_parameters=searches)
    accelerator.ddp_handler = ours
    try:
        module = accelerator.prepare(objective)
    finally:
        accelerator.ddp_handler = theirs
    if distributed.world_size > 1:
        copy_sparse_gradients(module)
    return module


def _shard(objective: nn.Module, distributed: Distributed) -> nn.Module:
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy

    accelerator = distributed.accelerator
    plugin = accelerator.state.fsdp_plugin
    if isinstance(plugin.cpu_offload, CPUOffloadPolicy):
        raise InputError("FSDP's parameter offloading is not supported. Set fsdp_offload_params to false.")
    # Every process starts from the main one's weights, as under DDP.
    for tensor in [*objective.parameters(), *objective.buffers()]:
        if not is_dense(tensor):
            continue
        shared = tensor.detach().to(distributed.device)
        distributed.copy_from_main([shared])
        tensor.data = shared.to(tensor.device)
    # Accelerate's policy would cast the batch, targets included, to bf16, and reduce in bf16. With none, autocast
    # alone decides, exactly as it does without sharding.
    plugin.mixed_precision_policy = MixedPrecisionPolicy(cast_forward_inputs=False)
    # Accelerate insists on an optimizer. The real one is built afterwards, over the shards.
    try:
        with _without_absent_blocks(plugin, objective, distributed):
            module, stand_in = accelerator.prepare(objective, torch.optim.SGD(objective.parameters(), lr=0))
    except ValueError as error:
        raise InputError(f"FSDP cannot shard this Task: {error} Check the launcher's fsdp_config.") from error
    compat.forget_optimizer(accelerator, stand_in)
    return module


@contextlib.contextmanager
def _without_absent_blocks(plugin: Any, objective: nn.Module, distributed: Distributed) -> Iterator[None]:
    """So that one launcher config can name the blocks of several models. Accelerate refuses a name that it misses."""
    present = {type(module).__name__ for module in objective.modules()}
    named = plugin.transformer_cls_names_to_wrap or []
    found = [name for name in named if name in present]
    if found and len(found) < len(named):
        distributed.say(f"FSDP: the Task has no {abridged(name for name in named if name not in present)} to wrap")
        plugin.transformer_cls_names_to_wrap = found
    try:
        yield
    finally:
        plugin.transformer_cls_names_to_wrap = named or None
