"""The Task's loss as one module, compiled and prepared by Accelerate."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import warnings
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from accelerate import DistributedDataParallelKwargs
from torch import Tensor, nn

from accel_train.errors import InputError
from accel_train.mean import Mean
from accel_train.runtime import compat
from accel_train.runtime.buffers import is_dense, writable
from accel_train.runtime.compiling import Compiled, compile_backend
from accel_train.runtime.guard import BufferGuard, is_large
from accel_train.runtime.processes import Processes
from accel_train.task import Task, loss_terms

T = TypeVar("T")


class Losses(NamedTuple):
    """`totals` holds the total of each part of `terms["loss"]`, as the wrappers returned it, to back-propagate from."""

    totals: list[Tensor]
    terms: dict[str, Mean]


class WrappedTask:
    """Runs the Task through autocast, `torch.compile`, and DDP or FSDP2. The Task itself stays unwrapped."""

    def __init__(self, task: Task, compile: bool | str | None, processes: Processes) -> None:
        self.task, self.processes = task, processes
        self._own_broadcast: list[str] = []  # the buffers that DDP leaves to `share_buffers`
        objective = _Objective(task)
        if backend := compile_backend(compile, processes):
            objective.forward = Compiled(objective.forward, backend)  # type: ignore[method-assign,arg-type]
        if processes.count > 1:
            self._own_broadcast = [name for name, buffer in task.named_buffers() if self._is_ours_to_share(buffer)]
            compat.keep_from_ddp(objective, [f"task.{name}" for name in self._own_broadcast])
        self.module = _shard(objective, processes) if processes.is_sharded else _replicate(objective, processes)
        if getattr(self.module, "broadcast_buffers", True):
            processes.copy_from_main([writable(buffer) for buffer in self._buffers_to_share()])
        else:  # the user's Accelerator says so
            self._own_broadcast = []

    def _is_ours_to_share(self, buffer: Tensor) -> bool:
        """DDP would send a large constant at every step, and cannot take a sparse or a broadcast tensor."""
        return self.processes.is_sharded or not is_dense(buffer) or is_large(buffer) or 0 in buffer.stride()

    def _buffers_to_share(self) -> list[Tensor]:
        return list(filter(is_dense, map(self.task.get_buffer, self._own_broadcast)))

    def share_buffers(self, guard: BufferGuard) -> None:
        """Before a step: give every process the main one's values of those buffers that may have changed."""
        if not self._own_broadcast:
            return
        buffers = self._buffers_to_share()
        may_differ = [int(not guard.is_constant(buffer)) for buffer in buffers]
        if any(map(is_large, buffers)):
            may_differ = list(self.processes.largest(may_differ))
        self.processes.copy_from_main([writable(buffer) for buffer in itertools.compress(buffers, may_differ)])

    def losses(self, batch: Any) -> Losses:
        """The forward pass of training."""
        if self.processes.count > 1:
            totals, terms = compat.call_with_python_warnings(lambda: self.module(batch))
        else:
            totals, terms = self.module(batch)
        return Losses(totals, terms.value)

    def reducing(self, reduces: bool) -> contextlib.AbstractContextManager[None]:
        """Around a forward and backward pass: whether that one averages the gradients over the processes."""
        if reduces or self.processes.count == 1:
            return contextlib.nullcontext()
        return self.processes.accelerator.no_sync(self.module)

    def call(self, method: str, batch: Any) -> Any:
        """Any other method of the Task. A sharded one gathers its weights only inside its wrapper."""
        if not self.processes.is_sharded:
            return getattr(self.task, method)(batch)
        result = self.module(batch, method).value
        self.reshard()
        return result

    def reshard(self) -> None:
        """Put the shards back in place: FSDP leaves full weights behind a forward pass that has no backward pass."""
        if self.processes.is_sharded:
            for module in self.module.modules():
                if hasattr(module, "reshard"):
                    module.reshard()  # type: ignore[operator]


class _Objective(nn.Module):
    """The module that Accelerate prepares. All networks run inside its forward."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task

    def forward(self, batch: Any, method: str | None = None) -> object:
        if method is not None:
            return _Opaque(getattr(self.task, method)(batch))
        terms = loss_terms(self.task, batch)
        totals = [part.total for part in terms["loss"].parts]
        if torch.is_grad_enabled() and not any(total.requires_grad for total in totals):
            if all(part.count is None for part in terms["loss"].parts):
                raise InputError(
                    "the loss depends on no trainable parameter. Look for .detach(), .item(), no_grad or a freeze."
                )
            # An empty mask may well skip the networks, but DDP needs every rank to go through a backward pass.
            anchor = next(parameter for parameter in self.parameters() if parameter.requires_grad)
            totals[0] = totals[0] + 0 * anchor.flatten()[0]
        return totals, _Opaque(terms)


class _Opaque(Generic[T]):
    """Hides a value from DDP, which takes every tensor that a forward pass returns for a term of the loss."""

    def __init__(self, value: T) -> None:
        self.value = value


def _replicate(objective: nn.Module, processes: Processes) -> nn.Module:
    """Prepare for one process or for DDP, which always looks for unused parameters.

    That also stops DDP from rebuilding its buckets after the first step, which would make a resumed run sum in another
    order than an unbroken one. So its advice to turn the search off is not for our users.
    """
    if processes.count > 1:
        warnings.filterwarnings("ignore", "find_unused_parameters=True was specified")
    accelerator = processes.accelerator
    theirs = accelerator.ddp_handler
    ours = dataclasses.replace(theirs or DistributedDataParallelKwargs(), find_unused_parameters=True)
    accelerator.ddp_handler = ours
    try:
        return accelerator.prepare(objective)
    finally:
        accelerator.ddp_handler = theirs


def _shard(objective: nn.Module, processes: Processes) -> nn.Module:
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy

    accelerator = processes.accelerator
    plugin = accelerator.state.fsdp_plugin
    if isinstance(plugin.cpu_offload, CPUOffloadPolicy):
        raise InputError("FSDP's parameter offloading is not supported. Set fsdp_offload_params to false.")
    # Every process starts from the main one's weights, as under DDP.
    for tensor in [*objective.parameters(), *objective.buffers()]:
        if not is_dense(tensor):
            continue
        shared = tensor.detach().to(processes.device)
        processes.copy_from_main([shared])
        tensor.data = shared.to(tensor.device)
    # Accelerate's policy would cast the batch, targets included, to bf16, and reduce in bf16. With none, autocast
    # alone decides, exactly as it does without sharding.
    plugin.mixed_precision_policy = MixedPrecisionPolicy(cast_forward_inputs=False)
    # Accelerate insists on an optimizer. The real one is built afterwards, over the shards.
    try:
        module, stand_in = accelerator.prepare(objective, torch.optim.SGD(objective.parameters(), lr=0))
    except ValueError as error:
        raise InputError(f"FSDP cannot shard this Task: {error} Check the launcher's fsdp_config.") from error
    compat.forget_optimizer(accelerator, stand_in)
    return module
