"""Keeping buffers alike on all processes, as a checkpoint holds only the main one's."""

from __future__ import annotations

from torch import Tensor, nn

from accel_train.config.describing import digest
from accel_train.errors import InputError, abridged
from accel_train.optim.freezing import has_running_statistics
from accel_train.optim.spectral import spectral_norms
from accel_train.runtime.buffers import copy_buffers_from_main, named_buffers
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.names import members, named_tensors, plain_namer, select, transient_buffers


class SharedBuffers:
    """Those of norm layers, and those that `local_patterns` match, follow the main process. All others must agree.

    Every process must call the methods.
    """

    def __init__(self, task: nn.Module, local_patterns: list[str], distributed: Distributed) -> None:
        self._task, self._distributed = task, distributed
        plain = plain_namer(task)
        norms = [
            (plain(path), module) for path, module in task.named_modules(remove_duplicate=False) if _is_norm(module)
        ]
        self._of_norms = {f"{path}.{name}".lstrip(".") for path, norm in norms for name, _ in norm.named_buffers()}
        self._of_norms.update(name for norm in spectral_norms(named_tensors(task)) for name in (norm.u, norm.v))
        self._patterns = local_patterns

    def follow_main(self) -> None:
        """Before a step."""
        handler = self._distributed.accelerator.ddp_handler
        is_wanted = self._distributed.world_size > 1 and (handler is None or handler.broadcast_buffers)
        if is_wanted and (self._of_norms or self._patterns):
            buffers = named_buffers(self._task)
            copy_buffers_from_main((buffers[name] for name in sorted(self._local(buffers))), self._distributed)

    def check(self) -> None:
        """Refuse any other buffer that the processes have filled differently."""
        if self._distributed.world_size == 1:
            return
        buffers = named_buffers(self._task)
        shared = buffers.keys() - self._local(buffers)
        by_rank = self._distributed.distinct(
            {name: (_shape(buffers[name]), digest(buffers[name])) for name in sorted(shared)}
        )
        transient = set().union(*self._distributed.distinct(list(transient_buffers(self._task))))
        apart = []
        for name in sorted(set().union(*by_rank)):
            found = {each.get(name, (None, None)) for each in by_rank}
            is_a_cache = name in transient and len({shape for shape, _ in found}) == len(found)
            if len(found) > 1 and not is_a_cache:  # which has grown to each process's inputs, and is saved for each
                apart.append(name)
        if apart:
            raise InputError(
                f"each process fills the buffers {abridged(apart)} from its own samples, and a checkpoint would hold "
                "only the main one's. Reduce their updates over the processes, with torch.distributed.all_reduce. Or "
                "list them in local_buffers, if it is enough that they follow the main process."
            )

    def _local(self, buffers: dict[str, Tensor]) -> set[str]:
        """With each other name that such a buffer has."""
        named = self._of_norms.intersection(buffers) | select(buffers, self._patterns, "local_buffers", is_strict=False)
        tensors = {buffers[name] for name in named}
        return {name for name, buffer in buffers.items() if buffer in tensors}


def _is_norm(module: nn.Module) -> bool:
    is_own_kind = "norm" in type(module).__name__.lower() and "running_mean" in members(module).buffers
    return is_own_kind or has_running_statistics(module)


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return () if tensor.is_nested else tuple(tensor.shape)
