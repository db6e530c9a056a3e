"""One optimizer update. This is its only definition: CUDA graph capture wraps `Step.part`."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from accel_train.config.settings import TrainConfig
from accel_train.data.loader import MicroBatch
from accel_train.data.order import Draw
from accel_train.data.seeds import seed_all
from accel_train.mean import Mean
from accel_train.optim.scheduling import Optimization
from accel_train.runtime.buffers import BufferGuard, call_unless
from accel_train.runtime.names import is_sharded
from accel_train.runtime.processes import Processes
from accel_train.task import Task
from accel_train.training.objective import Counts, Weigher, declared_counts


class Reading(NamedTuple):
    """What a micro-batch reported, left on the device. `layout` names each value, and holds those known to the host."""

    layout: tuple[tuple[str, str, int, float | None], ...]  # (role, name, part, value)
    values: Tensor


class Step:
    """Everything from a step's micro-batches to new weights, with no host read where the optimizer is fused."""

    def __init__(
        self, task: Task, model: nn.Module, optimization: Optimization, processes: Processes, config: TrainConfig
    ) -> None:
        self.task, self.model, self.optimization, self.processes = task, model, optimization, processes
        self.accelerator, self.device, self.config = processes.accelerator, processes.device, config
        self.parameters = optimization.parameters
        self.all_parameters = list(task.parameters())
        self.weigher = Weigher(processes, config.batch_size)
        self.guard = BufferGuard(task)
        self.keep_gradients = False  # zero them in place, for graphs that accumulate into the same memory
        self._is_updating = False  # whether an exception may have left the weights half changed
        self._has_begun = False
        self.failures = torch.zeros((), device=self.device)  # in a row
        self._poison = torch.zeros((), device=self.device)  # NaN once any loss of this step is not finite
        self.has_counts = inspect.isroutine(getattr(task, "counts", None))  # it is a likely name for a buffer too
        self._after_update = getattr(task, "after_update", None)

    def run(
        self, batches: Iterator[MicroBatch], turns: int, part: Callable[..., Reading]
    ) -> list[tuple[Draw, Reading]]:
        """Take this rank's micro-batches through `part`, which is `self.part` or a wrapper around it."""
        self._has_begun = False
        mine: Iterable[MicroBatch] = islice(batches, turns)
        counts: list[Any] = [None] * turns
        if self.has_counts:
            mine = list(mine)
            declared = [declared_counts(self.task, batch.data, self.device) for batch in mine]
            local = [here * bool(batch.draw.size) for batch, (_, here) in zip(mine, declared, strict=True)]
            whole = self.processes.sum(torch.stack(local).sum(0))
            counts = [Counts(names, here, whole) for names, here in declared]
        readings = []
        for turn, (data, draw) in enumerate(mine):
            seed_all(draw.forward_seed, self.device)
            self._has_begun = True
            try:
                readings.append((draw, part(data, counts[turn], draw.size, turn == 0, turn == turns - 1)))
            except Exception as error:
                error.add_note(f"This happened in the micro-batch of training samples {list(draw.indices)}.")
                if "ready only once" in str(error):
                    error.add_note("With several processes, torch.utils.checkpoint needs use_reentrant=False.")
                raise
        return readings

    def part(self, data: Any, counts: Counts | None, size: int, first: bool, last: bool) -> Reading:
        """One micro-batch. The first also begins the step, and the last also ends it."""
        if first:
            self._begin()
        # A sharded model reduces each time, or it would have to hold whole gradients.
        reduce = last or self.processes.is_sharded
        with contextlib.nullcontext() if reduce else self.accelerator.no_sync(self.model):
            totals, terms = self.model(data)
            loss, assumed = self.weigher.weigh(totals, terms.value, size, counts, first, last, self.parameters)
            self.accelerator.backward(loss)
        entries = _entries(terms.value, assumed)
        if first:
            self._poison.copy_(loss.detach() * 0)
        else:
            self._poison.add_(loss.detach() * 0)
        if last:
            entries += [("outcome", name, 0, value) for name, value in self._update().items()]
        return _reading(entries, self.device)

    def abandon(self) -> bool:
        """Undo a step that raised an exception, and return whether that could be done."""
        if not self._has_begun:
            return True
        if self._is_updating or any(name.endswith("_extra_state") for name in self.task.state_dict()):
            return False
        self.guard.restore()
        return True

    def _begin(self) -> None:
        if self.keep_gradients:
            self.optimization.optimizer.zero_grad(set_to_none=False)
        else:
            for parameter in self.parameters:
                parameter.grad = None
        if self.processes.is_sharded:  # DDP does this itself
            self.processes.copy_from_main(self.guard.buffers())
        if self.guard:
            self.guard.remember()

    def _update(self) -> dict[str, Tensor]:
        scaler = self.accelerator.scaler
        for spoiled in self.guard.spoiled() if self.guard else ():
            self._poison.masked_fill_(spoiled.to(self.device), torch.nan)
        poison = self.processes.sum(self._poison)
        if scaler is not None:
            scaler.unscale_(self.optimization.optimizer)
        norm = self._clip()
        # After too many failures nothing is applied any more, until the host looks and stops the run.
        halted = self.failures >= self.config.max_nonfinite_steps
        skip = failed = (norm * 0 + poison).isnan() | halted
        if scaler is not None:  # an overflow of the scaled gradients alone is how fp16 finds its scale
            failed = skip & (poison.isnan() | halted | (scaler.scale(torch.ones_like(poison)) <= 1))
        self._is_updating = True
        self.optimization.update_unless(skip)
        if self._after_update is not None and (self.optimization.is_fused or not skip):
            reshard(self.model, self.processes)
            call_unless(skip, self._after_update, self.all_parameters)
        if self.guard:
            self.guard.restore_if(skip)
        if scaler is not None:
            scaler.update()
        self.failures.add_(1).mul_(failed)
        self._is_updating = False
        return {"grad_norm": norm, "skipped": skip, "failures": self.failures}

    def _clip(self) -> Tensor:
        """Clip the gradient if the config asks for it, and return its norm from before."""
        limit = self.config.clip_norm
        if limit is None:
            gradients = [
                p.grad.coalesce().values() if p.grad.is_sparse else p.grad
                for p in self.parameters
                if p.grad is not None
            ]
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        elif self.accelerator.scaler is not None:  # Accelerate would unscale again, for any optimizer that it knows
            norm = nn.utils.clip_grad_norm_(self.parameters, limit)
        else:
            norm = self.accelerator.clip_grad_norm_(self.parameters, limit)
        return (norm.full_tensor() if is_sharded(norm) else norm).float()


def reshard(model: nn.Module, processes: Processes) -> None:
    """Put the shards back in place: FSDP leaves whole weights behind a forward pass that has no backward pass."""
    for module in model.modules() if processes.is_sharded else ():
        if hasattr(module, "reshard"):
            module.reshard()  # type: ignore[operator]


def _entries(terms: dict[str, Mean], assumed: list[Any]) -> list[tuple[str, str, int, Any]]:
    entries: list[tuple[str, str, int, Any]] = []
    for name, term in terms.items():
        for index, (total, count) in enumerate(term.parts):
            entries.append(("mean" if count is None else "total", name, index, total))
            if count is not None:
                entries.append(("count", name, index, count))
    counted = [index for index, part in enumerate(terms["loss"].parts) if part.count is not None]
    return entries + [("assumed", "loss", index, count) for index, count in zip(counted, assumed, strict=False)]


def _reading(entries: list[tuple[str, str, int, Any]], device: torch.device) -> Reading:
    layout: list[tuple[str, str, int, float | None]] = []
    values = []
    for role, name, index, value in entries:
        if isinstance(value, Tensor) and value.device.type == device.type:
            values.append(value.detach().float() if value.element_size() == 2 else value.detach())
            layout.append((role, name, index, None))
        else:
            layout.append((role, name, index, float(value)))
    return Reading(tuple(layout), torch.stack(values))
