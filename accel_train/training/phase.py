"""The pieces that `step.py` puts in order. None reads from the device, where the optimizer is fused."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor

from accel_train.config.settings import TrainConfig
from accel_train.data.seeds import seed_all
from accel_train.optim.clipping import clip_gradients
from accel_train.optim.scheduling import ScheduledOptimizer
from accel_train.runtime.buffers import BufferGuard
from accel_train.runtime.gate import call_unless
from accel_train.training.nonfinite import Judge
from accel_train.training.readings import MicroBatchReading, Term, Verdict, take_terms
from accel_train.training.weighting import CountedMicroBatch, Counts, Weigher
from accel_train.training.wrapping import WrappedTask


class Phase:
    """One loss, and the optimizer that it drives. Each step has `turns` micro-batches on this process."""

    def __init__(
        self, model: WrappedTask, optimizer: ScheduledOptimizer, judge: Judge, config: TrainConfig, turns: int
    ) -> None:
        self.model, self.optimizer, self.processes = model, optimizer, model.processes
        self.buffers = BufferGuard(model.task)
        self._judge = judge
        self._weigher = Weigher(optimizer.parameters, config.batch_size, self.processes)
        self._clip_norm = config.clip_norm
        self._turns = turns
        self._turns_taken = 0

    def zero_grad(self) -> None:
        """Forget the step before, and note what a skip would have to put back."""
        self._clear_gradients()
        self._turns_taken = 0
        self._weigher.reset()
        self._judge.reset()
        if self.processes.is_sharded:  # DDP does this itself
            self.processes.copy_from_main(self.buffers.buffers())
        if self.buffers:
            self.buffers.remember()

    def backward(self, micro_batch: CountedMicroBatch) -> MicroBatchReading:
        """Add one micro-batch's share to the gradient. The process's last turn also averages over the processes."""
        data, draw, counts = micro_batch
        seed_all(draw.forward_seed, self.processes.device)
        try:
            terms = self._accumulate(data, draw.size, counts)
        except Exception as error:
            error.add_note(f"This happened in the micro-batch of training samples {list(draw.indices)}.")
            if "ready only once" in str(error):
                error.add_note("With several processes, torch.utils.checkpoint needs use_reentrant=False.")
            raise
        self._turns_taken += 1
        return MicroBatchReading(np.array(draw.indices[: draw.size]), terms)

    def clip(self) -> Tensor:
        """Clip the gradient if the config asks for it, and return its norm from before."""
        if (scaler := self.processes.accelerator.scaler) is not None:
            scaler.unscale_(self.optimizer.inner)
        return clip_gradients(self.optimizer.parameters, self._clip_norm)

    def judge(self, grad_norm: Tensor) -> Verdict[Tensor]:
        """Whether to skip the update. Every process must call this, and gets the same answer."""
        return self._judge.decide(grad_norm, self.buffers.spoiled() if self.buffers else [])

    def update_unless(self, skip: Tensor) -> None:
        """Step the optimizer, or put the buffers back."""
        self.optimizer.step_unless(skip)
        if self.buffers:
            self.buffers.restore_if(skip)
        if (scaler := self.processes.accelerator.scaler) is not None:
            scaler.update()

    def _clear_gradients(self) -> None:
        for parameter in self.optimizer.parameters:
            parameter.grad = None

    def _accumulate(self, data: Any, size: int, counts: Counts | None) -> list[Term]:
        # A sharded model reduces at each turn, or it would have to hold full gradients.
        is_due = self._turns_taken + 1 == self._turns or self.processes.is_sharded
        reduces = is_due and self.processes.count > 1
        with self.model.reducing(reduces):
            losses = self.model.losses(data)
            loss = self._weigher.weigh(losses, size, counts, reduces)
            self.processes.accelerator.backward(loss.value)
        self._judge.note(loss.value)
        return take_terms(losses.terms, loss.assumed_counts, self.processes.device)


class AfterUpdate:
    """The Task's `after_update`, if it has one, made to leave no trace in a step that is skipped like `phase`."""

    def __init__(self, phase: Phase) -> None:
        self._phase = phase
        self._hook = getattr(phase.model.task, "after_update", None)
        self._parameters = list(phase.model.task.parameters())

    def __bool__(self) -> bool:
        return self._hook is not None

    def run_unless(self, skip: Tensor) -> None:
        phase = self._phase
        if self._hook is None or (phase.optimizer.reads_on_host and skip):
            return
        phase.model.reshard()
        call_unless(skip, self._hook, self._parameters)
        if phase.buffers:
            phase.buffers.restore_if(skip)
