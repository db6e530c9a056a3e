"""The loss terms of a whole evaluation set, which must not depend on the batches that it is scored in."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from accel_train.data.collating import MicroBatch
from accel_train.data.datasets import IndexedDataset
from accel_train.data.seeds import derive_seed, seed_all
from accel_train.evaluation.passes import Pass, Result
from accel_train.evaluation.scalars import ScalarTracer
from accel_train.losses import routes
from accel_train.losses.formula import Value
from accel_train.losses.routes import Choice, Route, Summary, TracedLoss
from accel_train.mean import Mean, Sums
from accel_train.runtime.joining import Unjoinable, join, portable
from accel_train.runtime.nested import map_tensors
from accel_train.task import EVALUATED_TERMS, Task, has_batch_loss, outputs_of, terms_of

Call = Callable[[Any, Any], Any]
"""Calls a function of the Task and a batch, through the Task's wrapper if it has one."""


class _Traced(NamedTuple):
    """One batch's loss. `keys` gives, for each entry of `evaluate` that is a loss term, the name of that term."""

    keys: dict[str, str]
    summaries: dict[str, Summary]
    sums: dict[str, list[Value]]  # of each term's part that has no count
    means: dict[str, list[tuple[Value, Value]]]  # the total and count of its other parts


class LossTracer:
    """Traces the loss wherever a pass calls `Task.evaluate`. Every process must call the methods."""

    def __init__(self, task: Task, one_pass: Pass, traces_predict: bool, scalars: ScalarTracer) -> None:
        self._task, self._pass, self._scalars = task, one_pass, scalars
        self._latest: TracedLoss | None = None
        self._traces_predict = traces_predict

    def evaluate(
        self, evaluate: Callable[[], Mapping[str, Any]], size: int
    ) -> tuple[Mapping[str, Any], _Traced | None]:
        """What `evaluate()` returns for a batch of this size, and the trace of its loss terms if it has any."""
        terms: dict[str, Mean] = {}

        def traced_terms(task: Task, batch: Any) -> dict[str, Mean]:
            with self._scalars.paused():
                terms.update(self._trace(task, batch, size))
            return dict(terms)

        token = EVALUATED_TERMS.set(traced_terms) if not has_batch_loss(self._task) else None
        try:
            values = evaluate()
        finally:
            if token is not None:
                EVALUATED_TERMS.reset(token)
        keys = {key: name for key, value in values.items() for name, term in terms.items() if value is term}
        return values, self._taken(keys, terms) if keys else None

    def scores(
        self, dataset: IndexedDataset, batches: list[_Traced | None], batch_size: int, call: Call
    ) -> dict[str, float]:
        """The scores that are not the mean of the batches' own. This may take further passes over the dataset."""
        traced = [each for each in batches if each is not None]
        keys = {key: name for each in traced for key, name in each.keys.items()}
        if len(traced) < 2:
            return {}
        choice, pooled = routes.choose(
            Choice(traces_predict=self._traces_predict), [each.summaries for each in traced], trains=False
        )
        if choice.traces_predict and not self._traces_predict:
            self._traces_predict = True
            traced = [result.value for result in self._pass.over(dataset, partial(self._trace_alone, call))]
            choice, pooled = routes.choose(choice, [each.summaries for each in traced], trains=False)
        if choice.route is Route.JOINED:
            values = joined_scores(self._task, self._pass, dataset, batch_size, call, choice)
        else:
            values = self._pass.distributed.on_main(lambda: {name: self._pooled(name, traced) for name in pooled})
        return {key: values[name] for key, name in keys.items() if name in values}

    def _trace(self, task: Task, batch: Any, size: int) -> dict[str, Mean]:
        traced = self._latest = TracedLoss(task, batch, size, self._traces_predict)
        return traced.loss((traced.predict if self._traces_predict else outputs_of)(task, batch))

    def _trace_alone(self, call: Call, batch: MicroBatch) -> _Traced:
        with self._task._looking_at(batch.spec.indices):
            return self._taken({}, call(partial(self._trace, size=len(batch.spec.indices)), batch.data))

    def _taken(self, keys: dict[str, str], terms: dict[str, Mean]) -> _Traced:
        traced = self._latest
        assert traced is not None
        sums = {name: [each.value for each in traced.sums(routes.logged_names([name]))] for name in terms}
        means = {
            name: [(total, count) for total, count in term.parts if count is not None] for name, term in terms.items()
        }
        return _Traced(keys, traced.summaries(), *map_tensors(torch.clone, (sums, means)))

    def _pooled(self, name: str, batches: list[_Traced]) -> float:
        traced, means = self._latest, Sums()
        assert traced is not None
        pieces = [[torch.as_tensor(value).double().reshape(-1) for value in each.sums[name]] for each in batches]
        totals = torch.stack([torch.cat(each) for each in pieces]).sum(0)
        means.add(name, 0, float(routes.pooled_terms(traced, totals, [name], self._pass.distributed.device)[name]), 1)
        for each in batches:
            for position, (total, count) in enumerate(each.means[name], 1):
                means.add(name, position, float(total), float(count))
        return means.means()[name]


def joined_scores(
    task: Task, one_pass: Pass, dataset: IndexedDataset, batch_size: int, call: Call, choice: Choice | None = None
) -> dict[str, float]:
    """Each term's mean over consecutive batches of this size. `choice` says why, unless it is a `batch_loss`."""
    one_pass, device, sums = replace(one_pass, stretch_size=batch_size), one_pass.distributed.device, Sums()
    if choice is not None and batch_size <= one_pass.batch_size:  # nothing is joined, not even a sample left over
        one_pass = replace(one_pass, batch_size=batch_size + 1)
    stretch_of = {index: number for number, stretch in enumerate(one_pass.stretches(dataset)) for index in stretch}

    def predict(batch: MicroBatch) -> dict[str, Any]:
        with task._looking_at(batch.spec.indices):
            outputs = map_tensors(torch.clone, call(outputs_of, batch.data))
        return {"outputs": outputs} if choice is None else portable({"outputs": outputs, "batch": batch.data})

    @torch.no_grad()
    def score(number: int, results: list[Result[Any]]) -> dict[str, list[tuple[float, float]]]:
        sizes = [len(samples) for samples, _ in results]
        seed_all(derive_seed(one_pass.seed, "batch_loss", number), device)
        values = [map_tensors(lambda each: each.to(device), value) for _, value in results]
        try:
            joined = values[0] if choice and len(values) == 1 else join(values, sizes, strict=choice is None)
            terms = terms_of(task, joined["outputs"], joined.get("batch"))
        except Unjoinable as error:
            if choice is None:
                raise
            raise choice.refusal(str(error), trains=False) from error
        return {
            name: [(float(t) * sum(sizes), sum(sizes)) if c is None else (float(t), float(c)) for t, c in term.parts]
            for name, term in terms.items()
        }

    for number, results in itertools.groupby(one_pass.each(dataset, predict), lambda each: stretch_of[each.samples[0]]):
        for name, parts in one_pass.alone(
            partial(score, number, list(results)), "batch_loss" if choice is None else "loss"
        ).items():
            for position, (total, count) in enumerate(parts):
                sums.add(name, position, total, count)
    return sums.means()
