"""The forward and backward passes that add one batch's gradient up, micro-batch by micro-batch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from accel_train.config.optimizers import MAIN
from accel_train.data.collating import MicroBatch
from accel_train.data.order import MicroBatchSpec, Plan
from accel_train.data.seeds import derive_seed, seed_all
from accel_train.losses import routes
from accel_train.losses.formula import Value
from accel_train.losses.positions import PositionWatch
from accel_train.losses.routes import Choice, Route, TracedLoss
from accel_train.runtime.collectives import Evenness, refusing_collectives
from accel_train.train.metrics import MicroBatchResult, Term, take_terms
from accel_train.train.objective import Finish, Losses, Objective, require_gradient
from accel_train.train.weighting import Counts, LossWeighter, declares_counts, with_counts

T = TypeVar("T")
_UNEVEN = (
    "the forward pass or the loss communicates between processes, but they do not all get micro-batches of the same "
    "number and size, so it would hang. Choose a batch_size that is a multiple of processes x micro_batch_size, or "
    "leave any gathering out: the loss is the whole batch's without it."
)


class Reroute(Exception):
    """Raised on every process, once a batch has shown that it needs another route."""


class PassResult(NamedTuple):
    """What one micro-batch leaves behind. `sums` holds the value of each sum of `traced`."""

    terms: list[Term]
    loss: Tensor  # what was back-propagated
    traced: TracedLoss | None = None
    sums: Sequence[Value] = ()


def _without_repeats(summaries: list[T]) -> list[T]:
    """So that processes with other numbers of like micro-batches still agree."""
    return summaries[:1] + [each for each in summaries[1:] if each != summaries[0]]


class Accumulation:
    """The routes that take one pass over each micro-batch, and what all routes share.

    `parameters` are those that the phase trains.
    """

    def __init__(
        self, phase: str, objective: Objective, parameters: list[Tensor], plan: Plan, has_own_collate: bool
    ) -> None:
        self.objective, self.parameters, self.distributed = objective, parameters, objective.distributed
        self.spec: MicroBatchSpec | None = None  # of the micro-batch that is, or last was, in the networks
        self.choice: Choice | None = None  # until a batch has been traced
        self.seed, self._micro_batch_size = plan.seed, plan.micro_batch_size
        self.positions = PositionWatch()
        self._phase, self.has_own_collate = phase, has_own_collate
        self._watching = contextlib.ExitStack()
        self._has_counts = declares_counts(objective.task) and objective.splits_loss
        self._weighter = LossWeighter(parameters, plan, self.distributed)
        self._evenness = Evenness.EVEN  # until a first forward pass has shown that it does not matter
        if not self.distributed.is_sharded:
            sizes = [len(plan.layout.offsets(number)) for number in range(plan.micro_batches)]
            padding = sizes[:1] * (self.distributed.world_size - len(sizes))
            self._evenness = Evenness.of(sizes + padding, self.distributed.world_size)

    def run(self, batch: Iterable[MicroBatch]) -> tuple[list[MicroBatchResult], Tensor]:
        """Leave the whole batch's gradient in the parameters. Every process must call this, within `accumulating`.

        Returns each micro-batch's terms, and a scalar that is finite if the loss is.
        """
        task, accelerator = self.objective.task, self.distributed.accelerator
        self.clear_gradients()
        self._weighter.reset()
        uses_counts = self._has_counts and (self.choice or Choice()).route is Route.SHARES
        counted = with_counts(task, batch, self.distributed) if uses_counts else ((each, None) for each in batch)
        specs, passes = [], []
        for (data, spec), counts in counted:
            with self.entering(spec), accelerator.accumulate(self.objective.module):
                passes.append(self._forward_and_backward(data, (len(spec.indices), spec.size), counts))
            specs.append(spec)
        pooled = self.agree(passes) if self.objective.splits_loss else []
        if self.has_own_collate and self.choice and self.choice.route is Route.SHARES and not uses_counts:
            self._weighter.make_up_for_dropped(sum(spec.size for spec in specs))
        return self.results(specs, passes, pooled)

    def _forward_and_backward(self, data: Any, sizes: tuple[int, int], counts: Counts | None) -> PassResult:
        """`sizes` are the number of samples that the micro-batch holds, and of those that count."""
        if not self.objective.splits_loss:
            terms = self.forward(data).terms
            self.objective.backward(loss := terms["loss"].value)
            return PassResult(take_terms(terms, {}, self.distributed.device), loss.detach())
        traced, assumed_counts = self.trace(data, sizes[0]), {}

        def weigh(outputs: Any) -> Losses:
            terms = require_gradient(traced.loss(outputs)).terms
            self.has_passed()
            if self.choice is None:  # a run's first micro-batch, which spares most runs a second start
                self.agree([PassResult([], terms["loss"].parts[0].total, traced)])
            assert self.choice is not None
            if self.choice.route is Route.ONE_COUNT:
                return Losses([self._weighter.by_running_count(traced, terms["loss"], sizes[1])], terms)
            loss, assumed = self._weighter.by_shares(terms, sizes[1], counts)
            assumed_counts.update(assumed)
            return Losses([loss], terms)

        [loss], terms = self.forward(data, weigh, traced)
        self.objective.backward(loss)
        taken = take_terms(terms, assumed_counts, self.distributed.device)
        return PassResult(taken, loss.detach(), traced, traced.detach())

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def trace(self, data: Any, size: int) -> TracedLoss:
        return TracedLoss(self.objective.task, data, size, (self.choice or Choice()).traces_predict)

    def forward(self, data: Any, finish: Finish | None = None, traced: TracedLoss | None = None) -> Losses:
        """A `finish` that communicates must first call `has_passed`."""
        predict = traced.predict if traced and self.choice and self.choice.traces_predict else None
        with contextlib.ExitStack() as self._watching:
            self._watching.enter_context(refusing_collectives(self._evenness, _UNEVEN, in_training=True))
            losses = self.objective.forward(data, finish, predict)
        self._evenness = Evenness.EVEN
        return losses

    def has_passed(self) -> None:
        """The user's code has run in this forward pass, so its exchanges need no more watching."""
        self._watching.close()

    def agree(self, passes: list[PassResult]) -> list[str]:
        """Raise `Reroute` unless the route is right for these passes. Returns the terms that have to be pooled."""
        before = self.choice or Choice()
        reads_counts = before.route is Route.SHARES
        mine = [each.traced.summaries(each.sums, reads_counts, self._has_counts) for each in passes if each.traced]
        every = [summary for share in self.distributed.distinct(_without_repeats(mine)) for summary in share]
        is_first, (self.choice, pooled) = self.choice is None, routes.choose(before, every, self._has_counts)
        can_go_on = is_first and self.choice.route <= Route.ONE_COUNT and not self.choice.traces_predict
        if self.choice != before and not can_go_on:
            raise Reroute
        return pooled

    def pool(self, specs: list[MicroBatchSpec], passes: list[PassResult], names: list[str]) -> Tensor:
        """The sums of these terms over the whole batch. Every process must call this."""
        device = self.distributed.device
        mine = [routes.packed(each.traced, each.sums, names, device) for each in passes if each.traced]
        counted = [sums if spec.size else torch.zeros_like(sums) for sums, spec in zip(mine, specs, strict=True)]
        return self.distributed.sum(torch.stack(counted).sum(0))

    def results(
        self, specs: list[MicroBatchSpec], passes: list[PassResult], pooled: list[str]
    ) -> tuple[list[MicroBatchResult], Tensor]:
        """What `run` returns. A term in `pooled` gets the whole batch's value beside each micro-batch's own."""
        whole: dict[str, Tensor] = {}
        if pooled and passes[-1].traced:
            whole = routes.pooled_terms(
                passes[-1].traced,
                self.pool(specs, passes, routes.logged_names(pooled)),
                pooled,
                self.distributed.device,
            )
        results = [
            MicroBatchResult.of(
                spec, [t._replace(in_batch=whole.get(t.name)) if t.count is None else t for t in each.terms]
            )
            for spec, each in zip(specs, passes, strict=True)
        ]
        losses = [each.loss for each in passes] + ([whole["loss"]] if "loss" in whole else [])
        return results, sum(losses[1:], losses[0])

    @contextlib.contextmanager
    def entering(self, spec: MicroBatchSpec) -> Iterator[None]:
        """Seed the noise of a micro-batch, and name its samples in any error."""
        self.spec = spec
        self.seed_noise(spec.forward_seed)
        try:
            yield
        except Exception as error:
            error.add_note(f"This happened in the micro-batch of training samples {list(spec.indices)}.")
            if len(spec.indices) == 1 < self._micro_batch_size:
                error.add_note("If one is too few, as for BatchNorm, choose a micro_batch_size that leaves none over.")
            raise

    def seed_noise(self, seed: int) -> None:
        """Each phase has noise of its own."""
        seed_all(seed if self._phase == MAIN else derive_seed(seed, "phase", self._phase), self.distributed.device)
