"""The forward and backward passes that add one batch's gradient up, micro-batch by micro-batch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from accel_train.config.optimizers import MAIN
from accel_train.data.collating import MicroBatch
from accel_train.data.order import MicroBatchSpec, Plan
from accel_train.data.seeds import derive_seed, seed_all
from accel_train.runtime.collectives import Evenness, refusing_collectives
from accel_train.runtime.snapshot import TaskSnapshot
from accel_train.train.metrics import MicroBatchResult, Term, take_terms
from accel_train.train.objective import Objective
from accel_train.train.weighting import Counts, LossWeighter, declares_counts, with_counts

_UNEVEN = (
    "the forward pass or the loss communicates between processes, but they do not all get micro-batches of the same "
    "number and size, so it would hang. Choose a batch_size that is a multiple of processes x micro_batch_size."
)


class Accumulation:
    """For one phase's loss, in which samples do not meet. `parameters` are those that the phase trains."""

    def __init__(
        self, phase: str, objective: Objective, parameters: list[Tensor], plan: Plan, may_drop_samples: bool
    ) -> None:
        self.objective, self.parameters, self.distributed = objective, parameters, objective.distributed
        self.spec: MicroBatchSpec | None = None  # of the micro-batch that is, or last was, in the networks
        self._phase, self._may_drop_samples = phase, may_drop_samples
        self._weighter = LossWeighter(parameters, plan, self.distributed)
        self._evenness = Evenness.EVEN  # until a first forward pass has shown that it does not matter
        if not self.distributed.is_sharded:
            sizes = [len(plan.layout.offsets(number)) for number in range(plan.micro_batches)]
            padding = sizes[:1] * (self.distributed.world_size - len(sizes))
            self._evenness = Evenness.of(sizes + padding, self.distributed.world_size)

    def run(self, batch: Iterable[MicroBatch], before: TaskSnapshot) -> tuple[list[MicroBatchResult], Tensor]:
        """Leave the whole batch's gradient in the parameters. Every process must call this, within `accumulating`.

        `before` is a snapshot of the buffers as they are now. Returns each micro-batch's terms, and the sum of what
        this process has back-propagated.
        """
        task, accelerator = self.objective.task, self.distributed.accelerator
        self._clear_gradients()
        self._weighter.reset()
        counted = with_counts(task, batch, self.distributed) if declares_counts(task) else ((b, None) for b in batch)
        results, losses = [], []
        for (data, spec), counts in counted:
            with self._entering(spec), accelerator.accumulate(self.objective.module):
                terms, loss = self._forward_and_backward(data, spec.size, counts)
            results.append(MicroBatchResult.of(spec, terms))
            losses.append(loss)
        if self._may_drop_samples:
            self._weighter.make_up_for_dropped(sum(len(result.samples) for result in results))
        return results, sum(losses[1:], losses[0])

    def _clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def _forward_and_backward(self, data: Any, size: int, counts: Counts | None) -> tuple[list[Term], Tensor]:
        distributed = self.distributed
        with refusing_collectives(self._evenness, _UNEVEN, in_training=True):
            losses = self.objective.forward(data)
        self._evenness = Evenness.EVEN
        reduces = distributed.world_size > 1 and (distributed.accelerator.sync_gradients or distributed.is_sharded)
        if reduces:
            distributed.watchdog.arrive()
        loss = self._weighter.weigh(losses, size, counts, reduces)
        self.objective.backward(loss.value)
        return take_terms(losses.terms, loss.assumed_counts, distributed.device), loss.value.detach()

    @contextlib.contextmanager
    def _entering(self, spec: MicroBatchSpec) -> Iterator[None]:
        """Seed the noise of a micro-batch, and name its samples in any error."""
        self.spec = spec
        self._seed(spec.forward_seed)
        try:
            yield
        except Exception as error:
            error.add_note(f"This happened in the micro-batch of training samples {list(spec.indices)}.")
            raise

    def _seed(self, seed: int) -> None:
        """Each phase has noise of its own."""
        seed_all(seed if self._phase == MAIN else derive_seed(seed, "phase", self._phase), self.distributed.device)
