"""The pieces that `step.py` puts in order. None reads from the device, where the optimizer is fused."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from accel_train.checkpoint.helpers import find_helpers
from accel_train.config.settings import TrainConfig
from accel_train.data.seeds import seed_all
from accel_train.optim.clipping import clip_gradients
from accel_train.optim.scheduling import ScheduledOptimizer
from accel_train.runtime.collectives import Evenness, refusing_collectives
from accel_train.runtime.gate import call_unless
from accel_train.runtime.guard import BufferGuard
from accel_train.training.nonfinite import Judge
from accel_train.training.readings import MicroBatchReading, Term, Verdict, take_terms
from accel_train.training.weighting import CountedMicroBatch, Counts, Weigher
from accel_train.training.wrapping import WrappedTask

_UNEVEN = (
    "the forward pass or the loss communicates between processes, but they do not all get micro-batches of the same "
    "number and size, so it would hang. Choose a batch_size that is a multiple of processes x micro_batch_size."
)


class Split(NamedTuple):
    """How each step's batch reaches this process."""

    turns: int
    evenness: Evenness
    may_drop_samples: bool


class Phase:
    """One loss, and the optimizer that it drives."""

    def __init__(
        self,
        model: WrappedTask,
        optimizer: ScheduledOptimizer,
        judge: Judge,
        buffers: BufferGuard,
        config: TrainConfig,
        split: Split,
    ) -> None:
        self.model, self.optimizer, self.buffers, self.processes = model, optimizer, buffers, model.processes
        self._judge = judge
        self._weigher = Weigher(optimizer.parameters, config.batch_size, self.processes)
        self._clip_norm = config.clip_norm
        self._split = split
        self._evenness = split.evenness  # until a first forward pass has shown that this does no harm
        self._turns_taken = 0
        self._samples_taken = 0

    def zero_grad(self) -> None:
        """Forget the step before, and note what a skip would have to put back."""
        self._clear_gradients()
        self._turns_taken = self._samples_taken = 0
        self._weigher.reset()
        self._judge.reset()
        self.processes.watchdog.arrive()
        self.model.share_buffers(self.buffers)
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
        self._samples_taken += draw.size
        if self._split.may_drop_samples and self._turns_taken == self._split.turns:
            self._weigher.make_up_for_dropped(self._samples_taken)
        return MicroBatchReading(np.array(draw.indices[: draw.size]), terms)

    def clip(self) -> Tensor:
        """Clip the gradient if the config asks for it, and return its norm from before."""
        if (scaler := self.processes.accelerator.scaler) is not None:
            scaler.unscale_(self.optimizer.inner)
        return clip_gradients(self.optimizer.parameters, self._clip_norm)

    def judge(self, grad_norm: Tensor) -> Verdict[Tensor]:
        """Whether to skip the update. Every process must call this, and gets the same answer."""
        return self._judge.decide(grad_norm, self.buffers.spoiled())

    def update_unless(self, skip: Tensor) -> None:
        """Step the optimizer, or put the buffers back."""
        self.optimizer.step_unless(skip)
        self.buffers.restore_if(skip)
        if (scaler := self.processes.accelerator.scaler) is not None:
            scaler.update()

    def _clear_gradients(self) -> None:
        for parameter in self.optimizer.parameters:
            parameter.grad = None

    def _accumulate(self, data: Any, size: int, counts: Counts | None) -> list[Term]:
        # A sharded model reduces at each turn, or it would have to hold full gradients.
        is_due = self._turns_taken + 1 == self._split.turns or self.processes.is_sharded
        reduces = is_due and self.processes.count > 1
        with self.model.reducing(reduces):
            with refusing_collectives(self._evenness, _UNEVEN):
                losses = self.model.losses(data)
            self._evenness = Evenness.EVEN
            if reduces:
                self.processes.watchdog.arrive()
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
        # What a helper keeps on the host cannot be put back by a flag on the device.
        self._reads_on_host = phase.optimizer.reads_on_host or bool(find_helpers(phase.model.task))

    def find_parameters(self) -> None:
        self._parameters = list(self._phase.model.task.parameters())

    def __bool__(self) -> bool:
        return self._hook is not None

    def run_unless(self, skip: Tensor) -> None:
        phase = self._phase
        if self._hook is None or (self._reads_on_host and skip):
            return
        phase.model.reshard()
        call_unless(skip, self._hook, self._parameters)
        phase.buffers.restore_if(skip)
