"""`cuda_graph`: the step's pieces, each replayed as a CUDA graph with the same results, or one line on why not."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from accel_train.checkpoint.helpers import find_helpers
from accel_train.runtime.attributes import host_state
from accel_train.runtime.graphs import BACKENDS, Graphs, signature
from accel_train.task import has_batch_loss
from accel_train.training.phase import AfterUpdate, Phase, PhaseParts
from accel_train.training.readings import Term, Verdict
from accel_train.training.rehearsal import rehearse
from accel_train.training.weighting import Counts

MAX_SHAPES = 32
MAX_RESTARTS = 8


def obstacle(parts: PhaseParts) -> str | None:
    """Why this run cannot be captured, whatever its batches."""
    config, model, optimizer = parts.config, parts.model, parts.optimizers[0]
    distributed = model.distributed
    if distributed.device.type not in BACKENDS:
        return f"the device is {distributed.device.type}, not CUDA"
    if distributed.world_size > 1:
        return "only single-process runs are captured"
    if distributed.accelerator.scaler is not None:
        return "fp16's loss scaling is not captured; use bf16"
    if config.optimizers:
        return "only runs with one optimizer are captured"
    if has_batch_loss(model.task):
        return "the two passes of batch_loss are not captured"
    if optimizer.reads_on_host:
        return "only fused Adam and AdamW are captured"
    if optimizer.changing_constants:
        return f"a graph would freeze the schedule of {', '.join(optimizer.changing_constants)}"
    if config.activation_checkpointing:
        return "activation checkpointing reads the generator's state on the host"
    if helpers := find_helpers(model.task):
        return f"{next(iter(helpers))} keeps state on the host"
    return None


class CapturedPhase(Phase):
    """The graphs meet in the gradients, which therefore stay in place from step to step."""

    def __init__(self, parts: PhaseParts) -> None:
        super().__init__(parts)
        [self._optimizer] = parts.optimizers
        self.graphs = Graphs(self.distributed.device, while_recording=self._optimizer.capturable)
        self._modules = list(self.model.task.modules())
        self._host_state = host_state(self._modules)
        self._restarts = 0
        self._shapes: set[str] = set()
        self._used: set[Tensor] | None = None  # the parameters that get a gradient, once a batch has shown them

    def zero_grad(self) -> None:
        if self.graphs.is_on:
            self._notice_changes()
        super().zero_grad()

    def clip(self) -> Tensor:
        return self.graphs.call(super().clip)

    def judge(self, grad_norm: Tensor) -> Verdict[Tensor]:
        return self.graphs.call(super().judge, grad_norm)

    def update_unless(self, skip: Tensor) -> None:
        self.graphs.call(super().update_unless, skip)

    def _clear_gradients(self) -> None:
        if self.graphs.is_on and self._used is not None:
            self._optimizer.inner.zero_grad(set_to_none=False)
        else:
            super()._clear_gradients()

    def _accumulate(self, data: Any, size: int, counts: Counts | None) -> list[Term]:
        if self.graphs.is_on and (reason := self._admit(data)):
            self.graphs.give_up(reason)
            if self._turns_taken == 0:
                self._clear_gradients()
        return self.graphs.call(super()._accumulate, data, size, counts)

    def _admit(self, data: Any) -> str | None:
        """Rehearse a batch of a new shape. Returns why it cannot be captured, if it cannot."""
        shape = signature(data)
        if shape in self._shapes:
            return None
        if len(self._shapes) == MAX_SHAPES:
            return f"batches came in more than {MAX_SHAPES} shapes"
        self._shapes.add(shape)
        rehearsal = rehearse(self.model.task, self.distributed, data)
        if rehearsal.obstacle:
            return rehearsal.obstacle
        # A gradient that stays in place is zero, not None, for a parameter that goes unused, and it would decay.
        if self._used not in (None, rehearsal.used):
            return "batches of different shapes use different parameters"
        self._used = rehearsal.used
        return None

    def _notice_changes(self) -> None:
        """A graph holds on to what Python attributes were when it was recorded, so start again if one has changed."""
        before, self._host_state = self._host_state, host_state(self._modules)
        if before == self._host_state or not self._shapes:
            return
        self._restarts += 1
        self._shapes.clear()
        self._used = None
        self.graphs.forget()
        if self._restarts > MAX_RESTARTS:
            self.graphs.give_up("the Task's Python attributes keep changing; use `schedules` for such values")


class CapturedAfterUpdate(AfterUpdate):
    def __init__(self, phase: CapturedPhase) -> None:
        super().__init__([phase])
        self._graphs = phase.graphs

    def run_unless(self, skip: Tensor) -> None:
        if self:
            self._graphs.call(super().run_unless, skip)
