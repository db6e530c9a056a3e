"""Scoring a Task by its `evaluate`, `summarize` and `preview`, leaving training as it was."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from accel_train.config.settings import TrainConfig
from accel_train.data.collating import MicroBatch
from accel_train.data.datasets import IndexedDataset
from accel_train.data.seeds import derive_seed, seed_all
from accel_train.errors import InputError, abridged, suggest
from accel_train.evaluation.losses import LossTracer, joined_scores
from accel_train.evaluation.metrics import MeanPart, MetricObjects, means_of, parts_of, summary_numbers
from accel_train.evaluation.passes import Pass, Result, dataset_order, evaluating
from accel_train.evaluation.scalars import Ratio, ScalarTracer
from accel_train.evaluation.tables import (
    Column,
    GroupTable,
    SampleTable,
    as_cells,
    as_column,
    as_numbers,
    is_per_sample,
    joined,
)
from accel_train.runtime.console import warn, warn_once
from accel_train.task import Task, call_method, has_batch_loss


@dataclass(frozen=True)
class Evaluation:
    """`metrics` and `previews` by logged key, and `tables` and `groups` by the prefix of each set."""

    metrics: dict[str, float] = field(default_factory=dict)
    previews: dict[str, Any] = field(default_factory=dict)
    tables: dict[str, SampleTable] = field(default_factory=dict)
    groups: dict[str, GroupTable] = field(default_factory=dict)

    def __or__(self, other: Evaluation) -> Evaluation:
        return Evaluation(**{name: entries | vars(other)[name] for name, entries in vars(self).items()})


@dataclass(frozen=True)
class Scoring:
    """`loss_batch_size` is the number of samples that meet in a loss that is computed on joined outputs."""

    loss_batch_size: int
    group_by: str | None = None
    traces_predict: bool = False  # whether the loss is known to come from `predict`, which saves a pass

    @classmethod
    def of(cls, config: TrainConfig) -> Scoring:
        return cls(config.eval_batch_size or config.batch_size, config.group_by)


class _BatchScores(NamedTuple):
    parts: list[MeanPart]
    rows: dict[str, Column]
    labels: Column  # of the samples' groups, if there are any
    traced: Any  # what the LossTracer took of it
    ratios: dict[str, Ratio]


class Evaluator:
    """`call(method, batch)` calls a method of the Task. It is needed where that has to go through a wrapper."""

    def __init__(
        self, task: Task, one_pass: Pass, scoring: Scoring, call: Callable[[Any, Any], Any] | None = None
    ) -> None:
        self.task, self.distributed = task, one_pass.distributed
        self._pass, self._scoring = one_pass, scoring
        self._call = call or partial(call_method, task)

    def run(self, sets: dict[str, IndexedDataset], previews: bool = False) -> Evaluation:
        """Every process must call this, and gets the same scores. Only the main one gets the previews."""
        evaluation = Evaluation()
        with evaluating(self.task, self.distributed):
            for prefix, dataset in sets.items():
                evaluation |= self._run_on(prefix, dataset, previews)
        return evaluation

    def _run_on(self, prefix: str, dataset: IndexedDataset, previews: bool) -> Evaluation:
        has_default_scores = getattr(self.task.evaluate, "__func__", None) is Task.evaluate
        if has_default_scores and has_batch_loss(self.task) and not self._scoring.group_by:
            scores = joined_scores(self.task, self._pass, dataset, self._scoring.loss_batch_size, self._call)
            scores |= self._summarize({})
            return Evaluation(_under(prefix, scores), _under(prefix, self._preview(dataset) if previews else {}))
        metric_objects = MetricObjects(self.task, self.distributed)
        # In batches of one, a scalar is the sample's own score, as PSNR is usually taken.
        scalars = ScalarTracer(is_on=not has_default_scores and self._pass.batch_size > 1)
        tracer = LossTracer(self.task, self._pass, self._scoring.traces_predict, scalars)
        with metric_objects.reset():
            batches = self._pass.over(dataset, partial(self._score, tracer, scalars))
            rows = _rows_of(batches)
            is_unread = metric_objects.were_updated() and not has_default_scores and not hasattr(self.task, "summarize")
            if any(self.distributed.gather(is_unread)):
                raise InputError(
                    "evaluate() updates a torchmetrics object, but only compute() in summarize(rows) gives the whole "
                    "set's value. Define summarize, or update a metric of training only if self.training."
                )
            with metric_objects.synced():
                means = means_of(part for batch in batches for part in batch.value.parts)
                summary = self._summarize(rows)
                pictures = self._preview(dataset) if previews else {}
        with metric_objects.reset():  # as this may take further passes
            means |= tracer.scores(
                dataset, [batch.value.traced for batch in batches], self._scoring.loss_batch_size, self._call
            )
        means |= self.distributed.on_main(lambda: scalars.scores([batch.value.ratios for batch in batches]))
        scores = means | summary
        evaluation = Evaluation(_under(prefix, scores), _under(prefix, pictures))
        return evaluation | self._tabulate(prefix, dataset, batches, rows)

    def _tabulate(
        self, prefix: str, dataset: IndexedDataset, batches: list[Result[_BatchScores]], rows: dict[str, Column]
    ) -> Evaluation:
        if not batches:  # as in a trial whose one batch was dropped
            return Evaluation()
        samples, by = sorted(index for batch in batches for index in batch.samples), self._scoring.group_by
        columns = {key: column for key, column in rows.items() if as_cells(column) is not None}
        names = [*rows, *(part.name for part in batches[0].value.parts)]
        left_out = [name for name in dict.fromkeys(names) if name not in columns]
        if not by:
            return Evaluation(tables={prefix: SampleTable(dataset, samples, columns, left_out)})
        labels = joined([batch.value.labels for batch in batches], dataset_order(batches))
        groups, table = (
            GroupTable.of(by, labels, columns),
            SampleTable(dataset, samples, {by: labels} | columns, left_out),
        )
        return Evaluation(_under(prefix, groups.metrics()), tables={prefix: table}, groups={prefix: groups})

    def _preview(self, dataset: IndexedDataset) -> dict[str, Any]:
        if not hasattr(self.task, "preview"):
            return {}
        return dict(self._pass.first(dataset, lambda batch: self._apply("preview", batch), "preview") or {})

    def _apply(self, method: str, batch: MicroBatch) -> Mapping[str, Any]:
        with self.task._looking_at(batch.spec.indices):
            result = self._call(method, batch.data)
        if not isinstance(result, Mapping):
            raise InputError(f"{method}() must return a dict, not a {type(result).__name__}")
        return result

    def _score(self, tracer: LossTracer, scalars: ScalarTracer, batch: MicroBatch) -> _BatchScores:
        size, by = len(batch.spec.indices), self._scoring.group_by
        given = dict(batch.data) if by and isinstance(batch.data, Mapping) else {}  # the Task may take entries out
        parts, rows = [], {}
        evaluate = partial(scalars.evaluate, partial(self._apply, "evaluate", batch), batch)
        values, traced = tracer.evaluate(evaluate, size)
        for name, value in values.items():
            if is_per_sample(value):
                rows[name] = self._kept(as_column(name, value, size))
            else:
                parts += parts_of(name, value, size, self.distributed.device)
        if not by:
            return _BatchScores(parts, rows, [], traced, scalars.latest)
        if not is_per_sample(labels := (given | rows).get(by)):
            hint = suggest(by, map(str, [*rows, *given]))
            raise InputError(f"group_by: neither evaluate() nor the batch has {by!r} for each sample. {hint}")
        return _BatchScores(parts, rows, as_column(by, labels, size), traced, scalars.latest)

    def _kept(self, column: Column) -> Column:
        """`summarize` gets the rows as they are. Without it, one number for each sample is enough."""
        if isinstance(column, Tensor) and column.ndim > 1 and not getattr(self.task, "summarize", None):
            return column.flatten(1).float().mean(1)
        return column

    def _summarize(self, rows: dict[str, Column]) -> dict[str, float]:
        summarize = getattr(self.task, "summarize", None)
        if summarize is None:
            unused = [key for key, column in rows.items() if as_cells(column) is None]
            if unused and self.distributed.is_main:
                warn_once(f"evaluate()'s {abridged(unused)} cannot be averaged. Define summarize(rows) to score them.")
            numbers = {key: as_numbers(column) for key, column in rows.items()}
            return {key: values.double().mean().item() for key, values in numbers.items() if values is not None}
        seed_all(derive_seed("summarize"))

        def call() -> dict[str, float]:
            try:
                summary = summarize({key: column[:] for key, column in rows.items()})  # it may sort a list
            except Exception as error:
                if not self._pass.is_trial or is_plain_mistake(error, may_lack_keys=True):
                    raise
                warn(f"summarize() failed on one batch, which may only be too few samples: {error!r}")
                return {}
            return summary_numbers(summary)

        return self._pass.alone(call, "summarize")


def is_plain_mistake(error: Exception, may_lack_keys: bool = False) -> bool:
    """Whether an error is in the code or the settings, and cannot come from untrained weights or few samples."""
    if isinstance(error, KeyError):
        return not may_lack_keys
    return isinstance(error, InputError | NameError | AttributeError | TypeError | ImportError | NotImplementedError)


def _under(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{key}": value for key, value in values.items()}


def _rows_of(batches: list[Result[_BatchScores]]) -> dict[str, Column]:
    every = [batch.value.rows for batch in batches]
    for rows in every:
        for key in rows.keys() ^ every[0].keys():
            raise InputError(f"evaluate() must return rows of {key!r} for every batch")
    order = dataset_order(batches)
    return {key: joined([rows[key] for rows in every], order) for key in (every[0] if every else ())}
