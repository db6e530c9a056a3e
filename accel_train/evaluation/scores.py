"""Scoring a Task: every sample once, on any number of processes, leaving training as it was."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from accel_train.data.loader import Loader, MicroBatch, check_dataset, sample_name
from accel_train.data.order import evaluation_draws
from accel_train.data.seeds import derive_seed, seed_all, undisturbed
from accel_train.errors import InputError
from accel_train.mean import Mean, Sums, as_mean
from accel_train.runtime.buffers import BufferGuard
from accel_train.runtime.nested import map_tensors
from accel_train.runtime.processes import Processes
from accel_train.task import Task
from accel_train.training.objective import on_device


@dataclass
class Evaluation:
    """`metrics` by logged key, `previews` by name, and per set a table: the header, then a row for each sample."""

    metrics: dict[str, float] = field(default_factory=dict)
    previews: dict[str, Any] = field(default_factory=dict)
    tables: dict[str, Callable[[], list[list[Any]]]] = field(default_factory=dict)


def named_sets(val_data: Any) -> dict[str, Any]:
    """Evaluation sets by the prefix of their keys."""
    if isinstance(val_data, Mapping):
        sets = {f"val/{name}": dataset for name, dataset in val_data.items()}
    else:
        sets = {} if val_data is None else {"val": val_data}
    for prefix, dataset in sets.items():
        check_dataset(dataset, prefix.replace("val", "val_data", 1).replace("/", "."))
    return sets


@dataclass
class Evaluator:
    """Every process must call `run`. A sharded Task needs `call(batch, method)`, which goes through its wrapper."""

    task: Task
    processes: Processes
    batch_size: int
    workers: int = 0
    channels_last: bool = False
    call: Callable[[Any, str], Any] | None = None

    def run(self, sets: dict[str, Any], previews: bool = False) -> Evaluation:
        result = Evaluation()
        with self._evaluating():
            for prefix, dataset in sets.items():
                means, rows = self._score(dataset)
                result.metrics |= {f"{prefix}/{key}": value for key, value in means.items()}
                if columns := {key: values for key, values in rows.items() if values.ndim == 1}:
                    result.tables[prefix] = _table(dataset, columns)
                if previews and hasattr(self.task, "preview"):
                    result.previews |= {f"{prefix}/{name}": item for name, item in self._preview(dataset).items()}
        return result

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        modes = [(module, module.training) for module in self.task.modules()]
        guard = BufferGuard(self.task)
        guard.remember()
        self.processes.copy_from_main(guard.buffers())  # what a checkpoint holds is what gets scored
        self.task.eval()
        try:
            with undisturbed(self.processes.device):
                yield
        finally:
            guard.restore()
            self.task.sample_indices = ()
            self.task.train(modes[0][1])
            for module, training in modes:
                module.training = training

    def _apply(self, method: str, batch: MicroBatch) -> Mapping[str, Any]:
        self.task.sample_indices = batch.draw.indices
        seed_all(batch.draw.forward_seed, self.processes.device)
        try:
            with torch.no_grad(), self.processes.accelerator.autocast():
                result = self.call(batch.data, method) if self.call else getattr(self.task, method)(batch.data)
        except Exception as error:
            error.add_note(f"This happened in the batch of evaluation samples {list(batch.draw.indices)}.")
            raise
        if not isinstance(result, Mapping):
            raise InputError(f"{method}() must return a dict, not a {type(result).__name__}")
        return result

    def _score(self, dataset: Any) -> tuple[dict[str, float], dict[str, Tensor]]:
        processes, summarize = self.processes, getattr(self.task, "summarize", None)
        draws = evaluation_draws(len(dataset), self.batch_size, processes.rank, processes.count, processes.is_sharded)

        def score_mine() -> list[tuple[int, dict, dict]]:
            mine = []
            with Loader(dataset, draws, processes.device, self.workers, self.channels_last) as loader:
                for batch in loader:
                    result = self._apply("evaluate", batch)
                    if batch.draw.size:
                        mine.append((batch.draw.indices[0], *self._sort(result, batch.draw.size, bool(summarize))))
            return map_tensors(Tensor.cpu, mine)

        ranks = processes.gather(score_mine()) if processes.is_sharded else processes.together(score_mine)
        batches = [entry for rank in ranks for entry in rank]
        batches.sort(key=lambda entry: entry[0])
        sums = Sums()
        for _, parts, _ in batches:
            for (name, index), pair in parts.items():
                sums.add(name, index, *pair.tolist())
        rows = _join([entry[2] for entry in batches])
        if summarize is None:
            return sums.means() | {key: values.double().mean().item() for key, values in rows.items()}, rows
        seed_all(derive_seed("summarize"))
        return sums.means() | processes.on_main(lambda: _numbers(summarize(dict(rows)))), rows

    def _sort(self, result: Mapping[str, Any], size: int, whole_rows: bool) -> tuple[dict, dict[str, Tensor]]:
        """One batch's results as [total, count] by name and part, and as rows."""
        parts, rows = {}, {}
        for name, value in result.items():
            if hasattr(value, "ndim") and value.ndim:
                value = torch.as_tensor(value).detach()
                if len(value) != size:
                    raise InputError(
                        f"evaluate() returned {len(value)} rows of {name!r} for {size} samples. "
                        "Give one row per sample, or a Mean(total, count)."
                    )
                value = value.float() if value.dtype in (torch.float16, torch.bfloat16) else value
                rows[name] = value.clone() if whole_rows or value.ndim == 1 else value.flatten(1).float().mean(1)
                continue
            for index, (total, count) in enumerate(as_mean(value, f"evaluate()'s {name!r}").parts):
                pair = (total.float() * size, size) if count is None else (total, count)
                parts[name, index] = torch.stack([on_device(number, self.processes.device) for number in pair])
        return parts, rows

    def _preview(self, dataset: Any) -> Mapping[str, Any]:
        """On the main process, with the others' help if they hold parts of the weights."""
        processes = self.processes
        made: dict[str, Any] = {}

        def make() -> None:
            draws = evaluation_draws(len(dataset), self.batch_size, 0, 1, False)
            with Loader(dataset, draws, processes.device, 0, self.channels_last) as loader:
                made.update(self._apply("preview", next(loader)))

        make() if processes.is_sharded else processes.on_main(make)
        return made


def _join(batches: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    for batch in batches:
        for key in batch.keys() | batches[0].keys():
            if key not in batch or key not in batches[0] or batch[key].shape[1:] != batches[0][key].shape[1:]:
                raise InputError(f"evaluate() must return rows of {key!r} for every batch, and all of one shape")
    return {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}


def _numbers(summary: Any) -> dict[str, float]:
    try:
        return {key: float(value.value if isinstance(value, Mean) else value) for key, value in summary.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"summarize() must return a dict of numbers ({error})") from error


def _table(dataset: Any, columns: dict[str, Tensor]) -> Callable[[], list[list[Any]]]:
    def build() -> list[list[Any]]:
        rows = enumerate(zip(*(values.tolist() for values in columns.values()), strict=True))
        return [["index", "sample", *columns], *([index, sample_name(dataset, index), *row] for index, row in rows)]

    return build
