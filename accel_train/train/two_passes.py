"""The routes that take two passes over each micro-batch, and the choice among all routes.

The first pass keeps only what the whole batch's loss needs: sums, or outputs. The second sees the same noise and state,
and carries that loss's gradient to the weights. With outputs, this is gradient caching (Gao et al., 2021). A process's
last micro-batch needs no second pass.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel_train.config.optimizers import MAIN
from accel_train.data.collating import MicroBatch
from accel_train.data.order import MicroBatchSpec, in_batch_order
from accel_train.data.seeds import derive_seed
from accel_train.errors import InputError
from accel_train.losses import routes
from accel_train.losses.formula import evaluate
from accel_train.losses.routes import Route, TracedLoss
from accel_train.mean import Mean, as_mean
from accel_train.runtime.joining import Unjoinable, join, portable
from accel_train.runtime.nested import graph_nodes, map_tensors, tensors
from accel_train.runtime.snapshot import TaskSnapshot
from accel_train.task import has_batch_loss, terms_of
from accel_train.train.accumulation import Accumulation, PassResult, Reroute
from accel_train.train.metrics import MicroBatchResult, take_terms
from accel_train.train.objective import Finish, Losses, require_gradient
from accel_train.train.watching import Snapshots

_MAX_RELATIVE_DRIFT = 0.02  # between the two passes, which leaves room for non-deterministic kernels in bf16
_Results = tuple[list[MicroBatchResult], Tensor]


class Router:
    """Computes a phase's gradient by the route that its loss needs, and starts a batch again if that changes."""

    def __init__(self, phase: str, accumulation: Accumulation, earlier: Router | None = None) -> None:
        self.accumulation, self._task, self._phase = accumulation, accumulation.objective.task, phase
        self._snapshots = Snapshots(self._task, accumulation.parameters)
        self._announced: routes.Choice | None = None
        if earlier is not None:
            self._snapshots, self._announced = earlier._snapshots, earlier._announced
            self._snapshots.renew(accumulation.parameters)
            accumulation.choice = earlier.accumulation.choice

    def snapshot(self) -> TaskSnapshot:
        """Of all that `run` may change."""
        return self._snapshots.take(with_frozen=self.route >= Route.SUMS)

    def run(self, batch: Iterable[MicroBatch], start: TaskSnapshot, *, is_repeat: bool = False) -> _Results:
        """As `Accumulation.run`. `start` is a `snapshot` of the Task as it is now."""
        results = self._rerouted(list(batch), start) if self._is_split else self.accumulation.run(batch)
        if not is_repeat:
            self._snapshots.learn(start)
        return results

    @property
    def route(self) -> Route:
        return Route.JOINED if has_batch_loss(self._task) else (self.accumulation.choice or routes.Choice()).route

    @property
    def _is_split(self) -> bool:
        return self.accumulation.objective.splits_loss

    def _rerouted(self, batch: list[MicroBatch], start: TaskSnapshot) -> _Results:
        accumulation, distributed = self.accumulation, self.accumulation.distributed
        while True:
            try:
                results = self._by_route(batch, start)
                break
            except Reroute:
                accumulation.objective.reshard()
                start.restore()
                distributed.accelerator.step = 0
        if accumulation.choice != self._announced:
            self._announced = accumulation.choice
            distributed.say(
                f"the loss{'' if self._phase == MAIN else f' of {self._phase}'} takes {accumulation.choice}"
            )
        return results

    def _by_route(self, batch: list[MicroBatch], start: TaskSnapshot) -> _Results:
        @contextlib.contextmanager
        def from_the_start() -> Iterator[None]:
            """Leave the Task as the first pass left it."""
            with self.snapshot():
                start.restore()
                yield

        if self.route < Route.SUMS:
            return self.accumulation.run(map(MicroBatch.copy, batch))
        kind = PooledSums if self.route is Route.SUMS else JoinedOutputs
        return kind(self.accumulation, self._snapshots.is_first_batch).run(batch, from_the_start())


class TwoPasses:
    """For one batch. With `is_watched`, the second pass is compared with the first."""

    def __init__(self, accumulation: Accumulation, is_watched: bool) -> None:
        self.accumulation, self.objective, self.distributed = (
            accumulation,
            accumulation.objective,
            accumulation.distributed,
        )
        self._is_watched = is_watched

    def run(self, batch: list[MicroBatch], from_the_start: contextlib.AbstractContextManager[None]) -> _Results:
        accelerator, module = self.distributed.accelerator, self.objective.module
        self.accumulation.clear_gradients()
        *earlier, last = batch
        for micro_batch in earlier:  # with gradients on, so that the very kernels of the second pass run
            with accelerator.no_sync(module):
                self.first_pass(micro_batch.copy(), is_last=False)
        with accelerator.accumulate(module):  # the loss runs in the wrapper, where DDP sees the parameters that it uses
            self.objective.backward(self.first_pass(last.copy(), is_last=True).totals[0])
        with from_the_start if earlier else contextlib.nullcontext():
            for number, micro_batch in enumerate(earlier):
                with accelerator.accumulate(module):
                    self.second_pass(micro_batch.copy(), number)
        return self.results()

    def first_pass(self, micro_batch: MicroBatch, is_last: bool) -> Losses:
        """The last one gives this micro-batch's part of the whole batch's loss."""
        raise NotImplementedError

    def second_pass(self, micro_batch: MicroBatch, number: int) -> None:
        raise NotImplementedError

    def results(self) -> _Results:
        raise NotImplementedError

    def _forward(self, micro_batch: MicroBatch, finish: Finish, traced: TracedLoss | None = None) -> Losses:
        with self.accumulation.entering(micro_batch.spec):
            return self.accumulation.forward(micro_batch.data, finish, traced)

    @torch.no_grad()
    def _compare(self, first: list[Tensor], second: list[Tensor]) -> None:
        pairs = zip(first, second, strict=True) if self._is_watched else ()
        if any((now - then).norm() > _MAX_RELATIVE_DRIFT * then.norm() + 1e-6 for then, now in pairs):
            raise InputError(
                "the Task gave other values in its second pass over a micro-batch, so the gradient would be wrong. "
                "Draw noise from the global generators or the Task's own, and keep what changes in the Task."
            )


class PooledSums(TwoPasses):
    """Each pass back-propagates the loss of the whole batch's sums, through its own part of them."""

    def __init__(self, accumulation: Accumulation, is_watched: bool) -> None:
        super().__init__(accumulation, is_watched)
        self._specs: list[MicroBatchSpec] = []
        self._passes: list[PassResult] = []
        self._pooled: list[str] = []
        self._totals = torch.empty(0)

    def first_pass(self, micro_batch: MicroBatch, is_last: bool) -> Losses:
        accumulation, (data, spec) = self.accumulation, micro_batch
        traced = accumulation.trace(data, len(spec.indices))

        def finish(outputs: Any) -> Losses:
            terms = require_gradient(traced.loss(outputs)).terms
            accumulation.has_passed()
            values = map_tensors(Tensor.detach, [each.value for each in traced.sums()])
            taken = take_terms(terms, {}, self.distributed.device)
            self._specs.append(spec)
            self._passes.append(PassResult(taken, torch.zeros((), device=self.distributed.device), traced, values))
            losses = []
            if is_last:
                self._pooled = accumulation.agree(self._passes)
                self._totals = accumulation.pool(self._specs, self._passes, ["loss"])
                losses = [self._loss(traced, spec)]
                self._passes[-1] = self._passes[-1]._replace(loss=losses[0].detach())
            traced.detach()
            return Losses(losses, {})

        return self._forward(micro_batch, finish, traced)

    def second_pass(self, micro_batch: MicroBatch, number: int) -> None:
        traced, first = self.accumulation.trace(micro_batch.data, len(micro_batch.spec.indices)), self._passes[number]

        def finish(outputs: Any) -> Losses:
            traced.loss(outputs)
            assert first.traced is not None
            then, now = ([each.value for each in one.sums(["loss"])] for one in (first.traced, traced))
            self._compare(*([each.float() for each in tensors(values)] for values in (then, now)))
            return Losses([self._loss(traced, micro_batch.spec)], {})

        self.objective.backward(self._forward(micro_batch, finish, traced).totals[0])

    def results(self) -> _Results:
        return self.accumulation.results(self._specs, self._passes, self._pooled)

    def _loss(self, traced: TracedLoss, spec: MicroBatchSpec) -> Tensor:
        """The Accelerator averages over all passes. That is right for a penalty, and is made up for in the sums."""
        passes = self.distributed.accelerator.gradient_accumulation_steps * self.distributed.world_size
        given = routes.unpacked(traced, self._totals, ["loss"])
        for each in traced.sums(["loss"]):
            if spec.size and isinstance(own := each.value, Tensor) and own.requires_grad:
                given[each] = given[each] + passes * (own - own.detach())
        return evaluate(traced.formulas["loss"], given).reshape(())


class _Share(NamedTuple):
    """What the loss gets of a micro-batch of `size` samples, and those of them that count: none, if it is padding."""

    samples: list[int]
    size: int
    value: Any


class JoinedOutputs(TwoPasses):
    """Every process computes the same loss on all outputs, and back-propagates into its own."""

    def __init__(self, accumulation: Accumulation, is_watched: bool) -> None:
        super().__init__(accumulation, is_watched)
        self._is_batch_loss = has_batch_loss(self.objective.task)
        self._kept: list[_Share] = []
        self._samples: list[int] = []
        self._terms: dict[str, Mean] = {}

    def first_pass(self, micro_batch: MicroBatch, is_last: bool) -> Losses:
        def finish(outputs: Any) -> Losses:
            self.accumulation.has_passed()
            share = self._share_of(outputs, micro_batch)
            if is_last:
                return self._loss(share, micro_batch.spec)
            # A copy, as a slice such as a class token would keep all the memory that it is a view of.
            cut_off = map_tensors(lambda each: each.detach().clone().requires_grad_(each.requires_grad), share.value)
            self._kept.append(share._replace(value=cut_off))
            return Losses([], {})

        return self._forward(micro_batch, finish)

    def second_pass(self, micro_batch: MicroBatch, number: int) -> None:
        def product(outputs: Any) -> Losses:
            pairs = zip(
                tensors(self._kept[number].value), tensors(self._share_of(outputs, micro_batch).value), strict=True
            )
            used = [(then, now, then.grad) for then, now in pairs if then.grad is not None]
            self._compare([then for then, _, _ in used], [now for _, now, _ in used])
            total = torch.zeros((), device=self.distributed.device)
            return Losses([sum(((now * gradient).sum() for _, now, gradient in used), total)], {})

        self.objective.backward(self._forward(micro_batch, product).totals[0], is_scaled=True)

    def results(self) -> _Results:
        terms = take_terms(self._terms, {}, self.distributed.device)
        loss = self._terms["loss"].value.detach() * bool(self._samples)
        return [MicroBatchResult(self._samples if self.distributed.is_main else [], terms)], loss

    def _share_of(self, outputs: Any, micro_batch: MicroBatch) -> _Share:
        data, spec = micro_batch
        value = {"outputs": outputs} if self._is_batch_loss else portable({"outputs": outputs, "batch": data})
        return _Share(list(spec.indices[: spec.size]), len(spec.indices), value)

    def _loss(self, live: _Share, spec: MicroBatchSpec) -> Losses:
        distributed, mine = self.distributed, [*self._kept, live]
        by_rank = distributed.gather_tensors(mine)
        by_rank[distributed.rank] = map_tensors(self._making_up_for_the_average, mine)
        shares = [share for share in in_batch_order(by_rank) if share.samples]
        self._samples = [index for share in shares for index in share.samples]
        used = shares or [live]  # `collate` may have dropped every sample
        self.accumulation.seed_noise(derive_seed(self.accumulation.seed, "batch_loss", spec.step))
        try:
            joined = self._join([share.value for share in used], [share.size for share in used])
            terms = terms_of(self.objective.task, joined["outputs"], joined.get("batch"))
        except Unjoinable as error:
            if self.accumulation.choice is None:
                raise
            raise self.accumulation.choice.refusal(str(error)) from error
        if spec.size:  # a process that has only padding has no part in the loss
            require_gradient(terms)
            if self._is_watched and self._is_batch_loss and len(shares) > 1:
                _check_samples_meet(terms["loss"].value, tensors(joined))
        self._terms = {name: as_mean(term.value, name) for name, term in terms.items()}  # nothing is left to add up
        whole = self._terms["loss"].value * (bool(shares) * distributed.accelerator.gradient_accumulation_steps)
        return Losses([whole], {})

    def _join(self, values: list[Any], sizes: list[int]) -> Any:
        if len(values) > 1:
            made = values if self.accumulation.has_own_collate else [value["outputs"] for value in values]
            self.accumulation.positions.note(made, sizes)
        return join(values, sizes, strict=self._is_batch_loss)

    def _making_up_for_the_average(self, tensor: Tensor) -> Tensor:
        """DDP averages, which is right for what the loss uses itself. But an output counts on one process only."""
        count = self.distributed.world_size
        if count > 1 and tensor.requires_grad:
            tensor = tensor.clone()
            tensor.register_hook(lambda grad: None if grad is None else grad * count)
        return tensor


def _check_samples_meet(loss: Tensor, outputs: list[Tensor]) -> None:
    nodes = graph_nodes([loss])
    used = [output for output in outputs if output.grad_fn in nodes]
    if used and not any(output.ndim for output in used):
        raise InputError(
            "batch_loss() depends only on scalars that predict() has computed, so samples would meet only within their "
            "micro-batch. Return a row for each sample from predict(), and compare or reduce them in batch_loss()."
        )
