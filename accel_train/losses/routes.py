"""From the traces of a batch's micro-batches to the quickest route that gives the whole batch's loss exactly."""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel_train.errors import InputError
from accel_train.losses.formula import Formula, Operation, Sum, Unproved, Value, evaluate, nodes, signature, sums
from accel_train.losses.tracing import Trace
from accel_train.mean import Mean, on_device, reciprocal
from accel_train.runtime.nested import map_tensors, tensors
from accel_train.task import Task, as_terms, call_loss, outputs_of

_PLAIN = "$plain"  # the name of the loss without those of its Means that `counts` covers
_SCALARS = "$scalars"  # that of what only a trace of `predict` could tell: above all, the scalars that it returned
_POSITIONS = "$positions"  # that of the reason why the batch must not be joined


class Route(enum.IntEnum):
    """Each is slower than the one before it. A run never goes back to an earlier one."""

    SHARES = 0
    ONE_COUNT = 1
    SUMS = 2
    JOINED = 3


_DESCRIPTIONS = {
    Route.SHARES: "one pass, with each micro-batch weighted by its share",
    Route.ONE_COUNT: "one pass, with the gradient divided by the whole batch's count",
    Route.SUMS: "two passes, of which the first pools its sums",
    Route.JOINED: "two passes, with the loss computed on the joined outputs",
}


class Choice(NamedTuple):
    route: Route = Route.SHARES
    traces_predict: bool = False
    reason: str = "it is made of means whose counts are known ahead"

    def __str__(self) -> str:
        return f"{_DESCRIPTIONS[self.route]}, as {self.reason}" + "; predict() is traced too" * self.traces_predict

    def refusal(self, obstacle: str, trains: bool = True) -> InputError:
        unsplit = "use one process and a micro_batch_size of the whole batch"
        if not trains:
            unsplit = "set eval_batch_size, so that evaluation averages the losses of such batches"
        return InputError(
            f"the loss cannot be split into micro-batches, as {self.reason}, and it cannot be computed on their joined "
            f"outputs, as {obstacle}. Return that term as at.Mean(total, count), give each output and label one row "
            f"for each sample, or {unsplit}."
        )


class Summary(NamedTuple):
    """What the other processes need to know of one term in one micro-batch."""

    problem: Unproved | None
    signature: object
    counts_per_sample: dict[object, float] | None  # None unless it is a weighted sum of quotients by counts
    only_count: object  # the signature of its one denominator, if it has just one


_CONSTANT = Summary(None, None, {}, None)


class TracedLoss:
    """One micro-batch's loss terms, and their formulas. `size` counts the samples that it holds, padding included."""

    def __init__(self, task: Task, batch: Any, size: int, traces_predict: bool) -> None:
        self._task, self._batch, self._traces_predict = task, batch, traces_predict
        self._trace = Trace(size)
        self._trace.mark_batch(batch)
        self.size = size
        self.formulas: dict[str, Formula | Unproved] = {}  # a term that has none is the same for all samples
        self.denominator: Formula | None = None  # the loss's only one; None for a bare sum
        self.has_one_count = False

    def predict(self, task: Task, batch: Any) -> Any:
        with self._trace.following(predict=True):
            return outputs_of(task, batch)

    def loss(self, outputs: Any) -> dict[str, Mean]:
        trace = self._trace
        trace.mark_batch(self._batch)  # to which `predict` may have added
        if not self._traces_predict:
            trace.mark_outputs(outputs)
        scalars = [trace.formula_of(each) for each in tensors(outputs) if not each.ndim and _is_learned(each)]
        outputs, batch = trace.watched((outputs, self._batch))
        result = call_loss(self._task, outputs, batch, around=trace.following())
        found = {name: trace.formula_of(term) for name, term in result.items()}
        terms = as_terms(result)
        found |= {_PLAIN: found["loss"], "loss": _with_means(found["loss"], terms["loss"])}
        scalars += [Unproved("an output may have its samples on its second axis")] * trace.may_mistake_an_axis
        unproved = (each for each in scalars if isinstance(each, Unproved))
        found[_SCALARS] = next(unproved, None) or _added([each for each in scalars if each is not None])
        if trace.positions_at:
            found[_POSITIONS] = Unproved(f"the index at {trace.positions_at} counts within one micro-batch")
        self.formulas = {name: formula for name, formula in found.items() if formula is not None}
        if isinstance(loss := found["loss"], Formula):
            shape = loss.shape
            if len(shape.denominators or ()) == 1 and not shape.has_penalty:
                [self.denominator] = shape.denominators  # type: ignore[misc]
                counts = sums(self.denominator)
                self.has_one_count = len(counts) < 2 and not any(getattr(each.value, "ndim", 0) for each in counts)
        self._batch = None
        return terms

    def sums(self, names: Sequence[str] | None = None) -> list[Sum]:
        """Those of some terms, or of all."""
        return list(dict.fromkeys(each for name in names or self.formulas for each in sums(self.formulas.get(name))))

    def detach(self) -> list[Value]:
        """Let go of the autograd graph. Returns the value of each of `sums()`."""
        for node in {node: None for formula in self.formulas.values() for node in nodes(formula)}:
            if isinstance(node, Sum):
                node.value = node.value.detach() if isinstance(node.value, Tensor) else node.value
            elif any(isinstance(each, Tensor) for each in node.inputs):
                node.args, node.kwargs = map_tensors(Tensor.detach, (node.args, node.kwargs))
        return [each.value for each in self.sums()]

    def summaries(
        self, values: Sequence[Value] | None = None, reads_counts: bool = False, has_counts: bool = False
    ) -> dict[str, Summary]:
        """By term. With `reads_counts`, the host waits for those of the loss's counts that are on the device.

        With `has_counts`, the Task has declared those of its Means, so they are never read.
        """
        given: dict[Formula, Value] = dict(zip(self.sums(), values, strict=True)) if values else {}
        read = () if not reads_counts else (_PLAIN,) if has_counts else (_PLAIN, "loss")
        return {name: self._summary(name, given, name in read) for name in self.formulas}

    def _summary(self, name: str, given: dict[Formula, Value], reads_counts: bool) -> Summary:
        formula = self.formulas[name]
        if isinstance(formula, Unproved):
            return Summary(formula, None, None, None)
        has_one_count = name == "loss" and self.has_one_count
        may_read = name == _SCALARS or (reads_counts and not has_one_count)
        per_sample: dict[object, float] | None = {}
        for count in formula.shape.denominators or [None]:
            is_known = count is not None and count.shape.is_sum and per_sample is not None
            is_on_host = not any(isinstance(each.value, Tensor) or each.is_selection for each in sums(count))
            value = evaluate(count, given) if is_known and (is_on_host or may_read) else 0
            is_usable = getattr(value, "ndim", 0) == 0 and float(value) > 0
            per_sample = per_sample | {repr(signature(count)): float(value) / self.size} if is_usable else None  # type: ignore[operator]
        only_count = [signature(self.denominator)] if has_one_count else None
        return Summary(None, signature(formula), per_sample, only_count)


def _is_learned(tensor: Tensor) -> bool:
    return tensor.grad_fn is not None or (tensor.is_floating_point() and not torch.is_grad_enabled())


def _added(parts: list[Any]) -> Formula | None:
    """The sum of formulas and constants. None if there is no formula among them."""
    formulas = [part for part in parts if isinstance(part, Formula)]
    if not formulas:
        return None
    total = formulas[0]
    for part in parts:
        total = total if part is formulas[0] else Operation("add", operator.add, (total, part))
    return total


def _with_means(plain: Formula | Unproved | None, term: Mean) -> Formula | Unproved | None:
    """The whole of a term, given the formula of its part that has no count."""
    if isinstance(plain, Unproved):
        return plain
    means = [
        Operation("divide", _divided, (Sum(("total", number), total), Sum(("count", number), count, True)))
        for number, (total, count) in enumerate(part for part in term.parts if part.count is not None)
        if count is not None
    ]
    return _added([*means, *(plain or total for total, count in term.parts if count is None)])


def _divided(total: Tensor, count: Value) -> Tensor:
    return total * reciprocal(count)


def choose(
    now: Choice, batch: Sequence[Mapping[str, Summary]], has_counts: bool = False, trains: bool = True
) -> tuple[Choice, list[str]]:
    """The route for micro-batches with these summaries, and the terms that have to be pooled from their sums."""
    ours = _PLAIN, _SCALARS, _POSITIONS
    names = [name for name in dict.fromkeys(name for each in batch for name in each) if name not in ours]
    of = {name: [each.get(name, _CONSTANT) for each in batch] for name in (*names, "loss", *ours)}
    pooled, reason = [], None
    for name in names:
        own = of[_PLAIN if name == "loss" else name]
        if problem := next((each.problem for each in own if each.problem), None):
            if not problem.is_from_predict:
                reason = reason or problem.reason
            elif name == "loss" and now.traces_predict:
                raise now._replace(reason=problem.reason).refusal("predict() computes it")
            elif name == "loss":
                return now._replace(traces_predict=True), []
        elif not _goes_by_shares(own):
            pooled.append(name)
            if not _are_alike([each.signature for each in own]):
                reason = reason or f"micro-batches compute {name!r} in different ways"
    loss = of["loss"]
    if reason is None and (
        not trains or (now.route is Route.SHARES and _goes_by_shares(of[_PLAIN] if has_counts else loss))
    ):
        return now, pooled
    if (
        reason is None
        and now.route <= Route.ONE_COUNT
        and loss[0].only_count
        and _are_alike([x.only_count for x in loss])
    ):
        return _moved(now, Route.ONE_COUNT, "it is a sum, or a mean with one count"), pooled
    if reason is None and _are_alike([each.signature for each in loss]):
        return _moved(now, Route.SUMS, "it has several counts, or is no weighted sum of means"), pooled
    joined = _moved(now, Route.JOINED, reason or "micro-batches compute it in different ways")
    if trains and (positions := next((each.problem for each in of[_POSITIONS] if each.problem), None)):
        raise joined.refusal(positions.reason)
    if not _goes_by_shares(of[_SCALARS]):
        if not now.traces_predict:
            return now._replace(traces_predict=True), []
        raise joined.refusal("predict() returns a scalar that is no plain mean")
    return joined._replace(traces_predict=False), []


def _moved(now: Choice, route: Route, reason: str) -> Choice:
    return now if route <= now.route else now._replace(route=route, reason=reason)


def _are_alike(values: list[object]) -> bool:
    return all(value == values[0] for value in values)


def _goes_by_shares(summaries: list[Summary]) -> bool:
    """Whether each count is in the same ratio to the number of samples in every micro-batch."""
    first: dict[object, float] = {}
    return all(
        each.counts_per_sample is not None
        and all(math.isclose(first.setdefault(key, n), n, rel_tol=1e-6) for key, n in each.counts_per_sample.items())
        for each in summaries
    )


def packed(traced: TracedLoss, values: Sequence[Value], names: Sequence[str], device: torch.device) -> Tensor:
    """The sums of these terms, end to end. `values` is what `traced.detach()` returned."""
    given = dict(zip(traced.sums(), values, strict=True))
    pieces = [given[each] for each in traced.sums(names)]
    on_one_device = [each.to(device) if isinstance(each, Tensor) else on_device(each, device) for each in pieces]
    return torch.cat([each.reshape(-1).to(torch.promote_types(each.dtype, torch.float32)) for each in on_one_device])


def unpacked(traced: TracedLoss, totals: Tensor, names: Sequence[str]) -> dict[Formula, Value]:
    """A value for each sum of these terms, from what `packed` gave, added up over a batch."""
    every = traced.sums(names)
    likes = [each.value if isinstance(each.value, Tensor) else totals[0] for each in every]
    pieces = totals.split([like.numel() for like in likes])
    return {
        each: piece.view(like.shape).to(like.dtype if like.dtype == torch.float64 else torch.float32)
        for each, like, piece in zip(every, likes, pieces, strict=True)
    }


def pooled_terms(traced: TracedLoss, totals: Tensor, names: Sequence[str], device: torch.device) -> dict[str, Tensor]:
    """For each of these terms, the whole batch's value of its part that has no count."""
    given = map_tensors(lambda total: total.to(device), unpacked(traced, totals, logged_names(names)))
    with torch.no_grad():
        values = [evaluate(traced.formulas[name], given) for name in logged_names(names)]
    return {name: value.reshape(()) for name, value in zip(names, values, strict=True)}


def logged_names(names: Sequence[str]) -> list[str]:
    """Under which the formulas of these terms' parts without a count are kept."""
    return [_PLAIN if name == "loss" else name for name in names]
