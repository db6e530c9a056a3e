"""Scoring a Task by its `evaluate`, `summarize` and `preview`, leaving training as it was."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel_train.data.collating import MicroBatch
from accel_train.data.datasets import IndexedDataset, count_of, sample_name
from accel_train.data.seeds import derive_seed, seed_all, undisturbed
from accel_train.errors import InputError
from accel_train.evaluation.batch_loss import batch_loss_scores
from accel_train.evaluation.metric_objects import MetricObjects
from accel_train.evaluation.passes import Pass, in_dataset_order
from accel_train.mean import Mean, Sums, as_mean, on_device
from accel_train.runtime.buffers import buffers_put_back, is_dense, writable
from accel_train.runtime.console import warn, warn_once
from accel_train.task import Task, has_batch_loss


@dataclass(frozen=True)
class SampleTable:
    """The scores that have one number for each sample of a dataset."""

    dataset: IndexedDataset
    samples: list[int]
    columns: dict[str, Tensor]

    @property
    def header(self) -> list[str]:
        return ["index", "sample", *self.columns]

    def rows(self) -> Iterator[list[object]]:
        scores = zip(*(values.tolist() for values in self.columns.values()), strict=True)
        for index, row in zip(self.samples, scores, strict=True):
            yield [index, sample_name(self.dataset, index), *row]


@dataclass(frozen=True)
class Evaluation:
    """`metrics` and `previews` by logged key, and `tables` by the prefix of each set."""

    metrics: dict[str, float] = field(default_factory=dict)
    previews: dict[str, Any] = field(default_factory=dict)
    tables: dict[str, SampleTable] = field(default_factory=dict)

    def __or__(self, other: Evaluation) -> Evaluation:
        return Evaluation(self.metrics | other.metrics, self.previews | other.previews, self.tables | other.tables)


class _Quotient(NamedTuple):
    """One part of a Mean that `evaluate` returned."""

    name: str
    position: int
    total_and_count: Tensor


class _BatchScores(NamedTuple):
    quotients: list[_Quotient]
    rows: dict[str, Tensor]


class Evaluator:
    """`call(method, batch)` calls a method of the Task. It is needed where that has to go through a wrapper.

    `loss_batch_size` is the number of samples that meet in a `batch_loss`. Default: the pass's batch size.
    """

    def __init__(
        self,
        task: Task,
        one_pass: Pass,
        call: Callable[[str, Any], Any] | None = None,
        loss_batch_size: int | None = None,
    ) -> None:
        self.task, self.processes = task, one_pass.processes
        self._pass = one_pass
        self._call = call or (lambda method, batch: getattr(task, method)(batch))
        self._loss_batch_size = loss_batch_size or one_pass.batch_size

    def run(self, sets: dict[str, IndexedDataset], previews: bool = False) -> Evaluation:
        """Every process must call this, and gets the same scores. Only the main one gets the previews."""
        evaluation = Evaluation()
        with self._evaluating():
            for prefix, dataset in sets.items():
                evaluation |= self._run_on(prefix, dataset, previews)
        return evaluation

    def _run_on(self, prefix: str, dataset: IndexedDataset, previews: bool) -> Evaluation:
        if has_batch_loss(self.task) and type(self.task).evaluate is Task.evaluate:
            scores = batch_loss_scores(self.task, self._pass, dataset, self._loss_batch_size)
            pictures = self._preview(dataset) if previews else {}
            return Evaluation(_under(prefix, scores), _under(prefix, pictures))
        metric_objects = MetricObjects(self.task, self.processes)
        with metric_objects.afresh():
            batches = self._pass.over(dataset, self._score)
            samples, count = sorted(index for batch in batches for index in batch.samples), count_of(dataset)
            if len(samples) < count and not self._pass.is_trial and self.processes.is_main:
                warn_once(f"collate dropped {count - len(samples)} of {count} evaluation samples")
            rows = _join([batch.value.rows for batch in batches])
            rows = {key: in_dataset_order(batches, values) for key, values in rows.items()}
            with metric_objects.joined():
                scores = _means([batch.value.quotients for batch in batches]) | self._summarize(rows)
                pictures = self._preview(dataset) if previews else {}
        columns = {key: values for key, values in rows.items() if values.ndim == 1}
        return Evaluation(
            _under(prefix, scores),
            _under(prefix, pictures),
            {prefix: SampleTable(dataset, samples, columns)} if columns else {},
        )

    def _preview(self, dataset: IndexedDataset) -> dict[str, Any]:
        if not hasattr(self.task, "preview"):
            return {}
        return dict(self._pass.first(dataset, lambda batch: self._apply("preview", batch), "preview") or {})

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        was_training = {module: module.training for module in self.task.modules()}
        try:
            with buffers_put_back(self.task), undisturbed(self.processes.device):
                self._take_main_buffers()
                self.task.eval()
                yield
        finally:
            self.task.train(was_training[self.task])
            for module, training in was_training.items():
                module.training = training

    def _take_main_buffers(self) -> None:
        """What a checkpoint holds is what gets scored. A cache that has grown differently on each process is left."""
        if self.processes.count == 1:
            return
        mine = {name: writable(buffer) for name, buffer in self.task.named_buffers() if is_dense(buffer)}
        by_rank = self.processes.gather({name: buffer.shape for name, buffer in mine.items()})
        shared = [name for name, shape in by_rank[0].items() if all(shapes.get(name) == shape for shapes in by_rank)]
        self.processes.copy_from_main([mine[name] for name in shared])

    def _apply(self, method: str, batch: MicroBatch) -> Mapping[str, Any]:
        with self.task._looking_at(batch.draw.indices):
            result = self._call(method, batch.data)
        if not isinstance(result, Mapping):
            raise InputError(f"{method}() must return a dict, not a {type(result).__name__}")
        return result

    def _score(self, batch: MicroBatch) -> _BatchScores:
        size = len(batch.draw.indices)
        scores = _BatchScores([], {})
        for name, value in self._apply("evaluate", batch).items():
            if getattr(value, "ndim", 0):
                scores.rows[name] = self._as_rows(name, torch.as_tensor(value).detach(), size)
                continue
            for position, (total, count) in enumerate(as_mean(value, f"evaluate()'s {name!r}").parts):
                if count is None:  # a mean over the batch's samples
                    total, count = total.float() * size, size
                pair = [on_device(number, self.processes.device) for number in (total, count)]
                scores.quotients.append(_Quotient(name, position, torch.stack(pair)))
        return scores

    def _as_rows(self, name: str, rows: Tensor, size: int) -> Tensor:
        """`summarize` gets the rows as they are. Without it, one number for each sample is enough."""
        if len(rows) != size:
            raise InputError(
                f"evaluate() returned {len(rows)} rows of {name!r} for {size} samples. "
                "Give one row per sample, or a Mean(total, count)."
            )
        if rows.dtype in (torch.float16, torch.bfloat16):
            rows = rows.float()
        if rows.ndim == 1 or getattr(self.task, "summarize", None):
            return rows.clone()
        return rows.flatten(1).float().mean(1)

    def _summarize(self, rows: dict[str, Tensor]) -> dict[str, float]:
        summarize = getattr(self.task, "summarize", None)
        if summarize is None:
            return {key: values.double().mean().item() for key, values in rows.items()}
        seed_all(derive_seed("summarize"))

        def call() -> dict[str, float]:
            try:
                summary = summarize(dict(rows))
            except Exception as error:
                if not self._pass.is_trial or is_plain_mistake(error, may_lack_keys=True):
                    raise
                warn(f"summarize() failed on one batch, which may only be too few samples: {error!r}")
                return {}
            return _numbers(summary)

        return self._pass.alone(call, "summarize")


def is_plain_mistake(error: Exception, may_lack_keys: bool = False) -> bool:
    """Whether an error is in the code or the settings, and cannot come from untrained weights or few samples."""
    if isinstance(error, KeyError):
        return not may_lack_keys
    return isinstance(error, InputError | NameError | AttributeError | TypeError | ImportError | NotImplementedError)


def _under(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{key}": value for key, value in values.items()}


def _means(batches: list[list[_Quotient]]) -> dict[str, float]:
    sums = Sums()
    for quotients in batches:
        for name, position, total_and_count in quotients:
            sums.add(name, position, *total_and_count.tolist())
    return sums.means()


def _join(batches: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    first = batches[0] if batches else {}
    for batch in batches:
        for key in batch.keys() | first.keys():
            if key not in batch or key not in first or batch[key].shape[1:] != first[key].shape[1:]:
                raise InputError(f"evaluate() must return rows of {key!r} for every batch, and all of one shape")
    return {key: torch.cat([batch[key] for batch in batches]) for key in first}


def _numbers(summary: Any) -> dict[str, float]:
    try:
        return {key: float(value.value if isinstance(value, Mean) else value) for key, value in summary.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"summarize() must return a dict of numbers ({error})") from error
