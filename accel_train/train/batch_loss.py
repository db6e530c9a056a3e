"""`batch_loss`: the gradient of a loss in which all samples meet, in the memory of one micro-batch.

The method is gradient caching (Gao et al., 2021). Each micro-batch goes through the networks, and only its outputs are
kept. The loss on all outputs gives each of them a gradient. Then each micro-batch goes through the networks again, with
the same noise and buffers, to carry that gradient to the weights. A process's last micro-batch needs no second pass.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel_train.data.collating import MicroBatch
from accel_train.data.order import MicroBatchSpec, Plan, in_batch_order
from accel_train.data.seeds import derive_seed
from accel_train.mean import as_mean
from accel_train.runtime.collectives import Evenness, refusing_collectives
from accel_train.runtime.console import warn_once
from accel_train.runtime.joining import Piece, join
from accel_train.runtime.nested import graph_nodes, tensors
from accel_train.runtime.snapshot import TaskSnapshot
from accel_train.task import terms_of
from accel_train.train.accumulation import Accumulation
from accel_train.train.metrics import MicroBatchResult, take_terms
from accel_train.train.objective import Finish, Losses, Objective, require_gradient

_MAX_RELATIVE_DRIFT = 0.02  # between the two passes, which leaves room for non-deterministic kernels in bf16
_COMMUNICATES = (
    "predict() communicates between processes, but they do not all get micro-batches of the same number and size, so "
    "it would hang. batch_loss already gets the outputs of all processes, so leave any gathering out."
)


class _Share(NamedTuple):
    """A micro-batch's outputs, and the dataset indices of the samples that count: none, if it is padding."""

    samples: list[int]
    piece: Piece


class GradientCaching(Accumulation):
    """Every process computes the same loss on all outputs, and back-propagates into its own."""

    def __init__(
        self, phase: str, objective: Objective, parameters: list[Tensor], plan: Plan, may_drop_samples: bool
    ) -> None:
        super().__init__(phase, objective, parameters, plan, may_drop_samples)
        self._run_seed = plan.seed
        self._samples: list[int] = []  # of the latest batch
        self._is_first_step = True  # of this start, in which the Task is watched

    def run(self, batch: Iterable[MicroBatch], before: TaskSnapshot) -> tuple[list[MicroBatchResult], Tensor]:
        *earlier, last = batch
        self._clear_gradients()
        frozen_before = self._frozen_sums() if self._is_first_step and earlier else []
        kept = [self._keep_outputs(micro_batch.copy()) for micro_batch in earlier]
        losses = self._backward_from_loss(last, kept)
        terms = take_terms(losses.terms, {}, self.distributed.device)
        if earlier:
            with TaskSnapshot(self.objective.task, attributes=False):
                before.restore()
                for micro_batch, share in zip(earlier, kept, strict=True):
                    self._carry_back(micro_batch, share.piece)
        if frozen_before and repr(frozen_before) != repr(self._frozen_sums()):  # in which NaN equals itself
            warn_once(
                "predict() or batch_loss() writes to a frozen parameter, and predict() runs twice for most "
                "micro-batches. Update a momentum encoder in after_update(), and keep a codebook in a buffer."
            )
        self._is_first_step = False
        return [MicroBatchResult(self._samples if self.distributed.is_main else [], terms)], losses.totals[0].detach()

    def _frozen_sums(self) -> list[float]:
        frozen = (parameter for parameter in self.objective.task.parameters() if not parameter.requires_grad)
        return [parameter.detach().sum(dtype=torch.float64).item() for parameter in frozen]

    def _forward(self, micro_batch: MicroBatch, finish: Finish) -> Losses:
        def after_predict(outputs: Any) -> Losses:
            around_predict.close()
            self._evenness = Evenness.EVEN
            return finish(outputs)

        with self._entering(micro_batch.spec), contextlib.ExitStack() as around_predict:
            around_predict.enter_context(refusing_collectives(self._evenness, _COMMUNICATES, in_training=True))
            return self.objective.forward(micro_batch.data, after_predict)

    def _keep_outputs(self, micro_batch: MicroBatch) -> _Share:
        """With gradients on, so that the very kernels of the second pass run. The graph is dropped at once."""
        shares = []

        def keep(outputs: Any) -> Losses:
            shares.append(_share_of(outputs, micro_batch.spec, _cut_off))
            return Losses([], {})

        with self.distributed.accelerator.no_sync(self.objective.module):
            self._forward(micro_batch, keep)
        return shares[0]

    def _backward_from_loss(self, micro_batch: MicroBatch, kept: list[_Share]) -> Losses:
        """The loss runs inside the wrapper, where DDP can see the parameters that only the loss uses."""
        accelerator = self.distributed.accelerator
        with accelerator.accumulate(self.objective.module):
            losses = self._forward(micro_batch, functools.partial(self._loss, kept=kept, spec=micro_batch.spec))
            self.objective.backward(losses.totals[0] * accelerator.gradient_accumulation_steps)  # it is the whole loss
        return losses

    def _loss(self, outputs: Any, kept: list[_Share], spec: MicroBatchSpec) -> Losses:
        live = _share_of(outputs, spec)
        shares = [share for share in self._of_all_processes([*kept, live]) if share.samples]
        self._samples = [index for share in shares for index in share.samples]
        joined = join([share.piece for share in shares or [live]])
        self._seed(derive_seed(self._run_seed, "batch_loss", spec.step))
        terms = terms_of(self.objective.task, live.piece.refill(outputs, joined), None)
        if spec.size:  # a process that has only padding has no part in the loss
            require_gradient(terms)
            if self._is_first_step and len(shares) > 1:
                _warn_if_no_samples_meet(terms["loss"].value, tensors(joined))
        terms = {name: as_mean(term.value, name) for name, term in terms.items()}  # there is nothing more to add up
        loss = terms["loss"].value * bool(shares)  # `collate` may have dropped every sample
        return Losses([loss], terms)

    def _of_all_processes(self, mine: list[_Share]) -> list[_Share]:
        by_rank = self.distributed.gather_tensors(mine)
        by_rank[self.distributed.rank] = [self._making_up_for_the_average(share) for share in mine]
        return in_batch_order(by_rank)

    def _making_up_for_the_average(self, share: _Share) -> _Share:
        """DDP averages, which is right for what the loss uses itself. But an output counts on one process only."""
        count = self.distributed.world_size

        def amplified(leaf: object) -> object:
            if count > 1 and isinstance(leaf, Tensor) and leaf.requires_grad:
                leaf = leaf.clone()
                leaf.register_hook(lambda grad: None if grad is None else grad * count)
            return leaf

        return _Share(share.samples, Piece(share.piece.size, list(map(amplified, share.piece.leaves))))

    def _carry_back(self, micro_batch: MicroBatch, first: Piece) -> None:
        """The kept gradients already have fp16's loss scale in them."""

        def product(outputs: Any) -> Losses:
            pairs = zip(first.leaves, Piece.of(outputs, first.size).leaves, strict=True)
            used = [(then, now) for then, now in pairs if isinstance(then, Tensor) and then.grad is not None]
            if self._is_first_step:
                _warn_of_drift(used)
            total = torch.zeros((), device=self.distributed.device)
            return Losses([sum(((now * then.grad).sum() for then, now in used), total)], {})

        with self.distributed.accelerator.accumulate(self.objective.module):
            self.objective.backward(self._forward(micro_batch, product).totals[0], is_scaled=True)


def _share_of(outputs: Any, spec: MicroBatchSpec, prepare: Callable[[object], object] = lambda leaf: leaf) -> _Share:
    piece = Piece.of(outputs, len(spec.indices))
    return _Share(list(spec.indices[: spec.size]), Piece(piece.size, list(map(prepare, piece.leaves))))


def _cut_off(leaf: object) -> object:
    """A copy, as a slice such as a class token would keep all the memory that it is a view of."""
    return leaf.detach().clone().requires_grad_(leaf.requires_grad) if isinstance(leaf, Tensor) else leaf


def _warn_if_no_samples_meet(loss: Tensor, outputs: list[Tensor]) -> None:
    nodes = graph_nodes([loss])
    used = [output for output in outputs if output.grad_fn in nodes]
    if used and not any(output.ndim for output in used):
        warn_once(
            "batch_loss() depends only on scalars that predict() has computed, so samples meet only within their "
            "micro-batch. Return the embeddings from predict(), and compare them in batch_loss()."
        )


@torch.no_grad()
def _warn_of_drift(pairs: list[tuple[Tensor, Tensor]]) -> None:
    if any((now - then).norm() > _MAX_RELATIVE_DRIFT * then.norm() for then, now in pairs):
        warn_once(
            "predict() gave other outputs in its second pass over a micro-batch, so batch_loss gets a wrong gradient. "
            "Draw noise from the global generators, and keep what changes in buffers, not in Python attributes."
        )
