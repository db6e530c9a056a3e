"""The pieces that `step.py` puts in order.

With a fused optimizer, none reads from the device, except under DDP on a process that leaves a parameter unused.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from accel_train.checkpoint.helpers import find_helpers
from accel_train.config.optimizers import MAIN
from accel_train.config.settings import TrainConfig
from accel_train.data.collating import MicroBatch
from accel_train.data.order import MicroBatchSpec
from accel_train.data.seeds import derive_seed, seed_all
from accel_train.optim.clipping import Clipper
from accel_train.optim.freezing import set_requires_grad
from accel_train.optim.scheduling import ScheduledOptimizer
from accel_train.runtime.collectives import Evenness, refusing_collectives
from accel_train.runtime.gate import Gate
from accel_train.runtime.guard import BufferGuard
from accel_train.task import enter_phase
from accel_train.training.nonfinite import Judge
from accel_train.training.readings import MicroBatchReading, Term, Verdict, take_terms
from accel_train.training.weighting import Counts, Weigher, declares_counts, with_counts
from accel_train.training.wrapping import WrappedTask

UNEVEN = (
    "the forward pass or the loss communicates between processes, but they do not all get micro-batches of the same "
    "number and size, so it would hang. Choose a batch_size that is a multiple of processes x micro_batch_size."
)
_REMEDIES = {
    "ready only once": "With several processes, torch.utils.checkpoint needs use_reentrant=False.",
    "has no attribute 'phase'": "self.phase is set only if an entry of the config's `optimizers` has a `phase`.",
    "double backward": "A loss that calls autograd.grad cannot be compiled. Turn compile off.",
    "a leaf Variable that requires grad": "If this comes of a gradient penalty in compiled code, turn compile off.",
}


class Split(NamedTuple):
    """How each step's batch reaches this process."""

    turns: int
    evenness: Evenness
    may_drop_samples: bool


@dataclass(frozen=True)
class PhaseParts:
    """What a phase is made of. `others` are the parameters that other phases train.

    `outside` is what `task.phase` says between phases, or None in a run where it is not set.
    """

    name: str
    model: WrappedTask
    optimizers: list[ScheduledOptimizer]
    others: list[Tensor]
    outside: str | None
    judge: Judge
    buffers: BufferGuard
    config: TrainConfig
    split: Split


class Phase:
    """One loss, and the optimizers that it drives."""

    def __init__(self, parts: PhaseParts) -> None:
        self.name, self.model, self.optimizers = parts.name, parts.model, parts.optimizers
        self.buffers, self.split, self.distributed = parts.buffers, parts.split, parts.model.distributed
        self.parameters = [parameter for optimizer in self.optimizers for parameter in optimizer.parameters]
        self.has_counts = declares_counts(parts.model.task)
        self._others, self._outside, self._judge = parts.others, parts.outside, parts.judge
        self._weigher = Weigher(self.parameters, parts.config.batch_size, self.distributed)
        self._clipper = Clipper(self.parameters, self.optimizers[0].settings.clip_norm)
        self._evenness = self.split.evenness  # until a first forward pass has shown that this does no harm
        self._due = self.optimizers  # those that take part in the present step
        self._resting: list[Tensor] = []  # trainable parameters that get no gradient for the moment
        self.spec: MicroBatchSpec | None = None  # of the micro-batch that is, or last was, in the networks
        self._turns_taken = 0
        self._samples_taken = 0
        self._shared_poison: Tensor | None = None  # where it has come with the gradients

    def is_due(self, step: int) -> bool:
        return any(optimizer.settings.is_due(step) for optimizer in self.optimizers)

    @contextlib.contextmanager
    def running(self, step: int | None) -> Iterator[None]:
        """Around the passes: only the parameters of the optimizers that are due want gradients. None means all."""
        self._due = [each for each in self.optimizers if step is None or each.settings.is_due(step)]
        idle = (optimizer for optimizer in self.optimizers if optimizer not in self._due)
        self._resting = self._others + [parameter for optimizer in idle for parameter in optimizer.parameters]
        try:
            set_requires_grad(self._resting, False)
            if self._outside is not None:
                enter_phase(self.model.task, self.name)
            yield
        except Exception as error:
            _explain(error, None if self._outside is None else self.name)
            raise
        finally:
            self.leave()

    def leave(self) -> None:
        """Give the Task back as it is between phases. It does no harm to do so twice."""
        set_requires_grad(self._resting, True)
        self._resting = []
        if self._outside is not None:
            enter_phase(self.model.task, self._outside)

    def zero_grad(self) -> None:
        """Forget the step before, and note what a skip would have to put back."""
        self._clear_gradients()
        self._turns_taken = self._samples_taken = 0
        self._weigher.reset()
        self._judge.begin_phase()
        self.distributed.watchdog.arrive()
        self.model.share_buffers(self.buffers)
        self.buffers.remember()

    def backward(self, batch: Iterable[MicroBatch]) -> list[MicroBatchReading]:
        """Leave the whole batch's gradient in the parameters. Every process must call this."""
        readings = self._passes(batch)
        if self.model.reduction is not None:
            self._shared_poison = self.model.reduction.finish(self._own_poison())
        if self.split.may_drop_samples:
            self._weigher.make_up_for_dropped(self._samples_taken)
        return readings

    def clip(self) -> Tensor:
        """Clip the gradient if the config asks for it, and return its norm from before."""
        if (scaler := self.distributed.accelerator.scaler) is not None:
            for optimizer in self._due:
                scaler.unscale_(optimizer.inner)
        return self._clipper.clip()

    def judge(self, grad_norm: Tensor) -> Verdict[Tensor]:
        """Whether to skip the update. Every process must call this, and gets the same answer."""
        poison = self._shared_poison
        if poison is None:
            poison = self.distributed.sum(self._own_poison())
        return self._judge.decide(self.name, grad_norm, poison)

    def update_unless(self, skip: Tensor) -> None:
        """Step the optimizers, or put the buffers back."""
        for optimizer in self._due:
            optimizer.step_unless(skip)
        self.buffers.restore_if(skip)
        if (scaler := self.distributed.accelerator.scaler) is not None:
            scaler.update()

    def _clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def _own_poison(self) -> Tensor:
        return self._judge.own_poison(self.buffers.spoiled())

    def _passes(self, batch: Iterable[MicroBatch]) -> list[MicroBatchReading]:
        if self.has_counts:
            return [self._take_turn(*counted) for counted in with_counts(self.model.task, batch, self.distributed)]
        return [self._take_turn(data, spec, None) for data, spec in batch]

    def _take_turn(self, data: Any, spec: MicroBatchSpec, counts: Counts | None) -> MicroBatchReading:
        """Add one micro-batch's share to the gradient. The process's last turn also averages over the processes."""
        self.spec = spec
        self._seed(spec.forward_seed)
        with naming_samples(spec):
            terms = self._accumulate(data, spec.size, counts)
        self._turns_taken += 1
        self._samples_taken += spec.size
        return MicroBatchReading(np.array(spec.indices[: spec.size]), terms)

    def _seed(self, seed: int) -> None:
        """Each phase has noise of its own."""
        seed_all(seed if self.name == MAIN else derive_seed(seed, "phase", self.name), self.distributed.device)

    def _accumulate(self, data: Any, size: int, counts: Counts | None) -> list[Term]:
        # A sharded model reduces at each turn, or it would have to hold full gradients.
        is_due = self._turns_taken + 1 == self.split.turns or self.distributed.is_sharded
        reduces = is_due and self.distributed.world_size > 1
        with self.model.reducing(reduces):
            with refusing_collectives(self._evenness, UNEVEN):
                losses = self.model.losses(data)
            self._evenness = Evenness.EVEN
            if reduces:
                self.distributed.watchdog.arrive()
            loss = self._weigher.weigh(losses, size, counts, reduces)
            self.model.backward(loss.value, reduces)
        self._judge.note(loss.value)
        return take_terms(losses.terms, loss.assumed_counts, self.distributed.device)


@contextlib.contextmanager
def naming_samples(spec: MicroBatchSpec) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"This happened in the micro-batch of training samples {list(spec.indices)}.")
        raise


def _explain(error: Exception, phase: str | None) -> None:
    if phase is not None:
        error.add_note(f"This happened in the phase {phase!r}, where only its own parameters require gradients.")
    for symptom, remedy in _REMEDIES.items():
        if symptom in str(error):
            error.add_note(remedy)


class AfterUpdate:
    """The Task's `after_update`, if it has one, made to leave no trace in a step in which every phase is skipped."""

    def __init__(self, phases: list[Phase]) -> None:
        self._model, self._buffers = phases[0].model, phases[0].buffers
        self._hook = getattr(self._model.task, "after_update", None)
        self._gate = Gate(list(self._model.task.parameters()))
        # What a helper keeps on the host cannot be put back by a flag on the device.
        self._reads_on_host = bool(find_helpers(self._model.task)) or any(
            optimizer.reads_on_host for phase in phases for optimizer in phase.optimizers
        )

    def find_parameters(self) -> None:
        self._gate = Gate(list(self._model.task.parameters()))

    def __bool__(self) -> bool:
        return self._hook is not None

    def run_unless(self, skip: Tensor) -> None:
        if self._hook is None or (self._reads_on_host and skip):
            return
        self._model.reshard()
        self._gate.call_unless(skip, self._hook)
        self._buffers.restore_if(skip)
