"""From a Task's Means, its `summarize` and its torchmetrics objects to one number for each key."""

from __future__ import annotations

import contextlib
import itertools
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from accel_train.errors import InputError
from accel_train.mean import Mean, Sums, as_mean, on_device
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.names import MODULE_BOOKKEEPING
from accel_train.runtime.nested import leaves, map_tensors

if TYPE_CHECKING:
    from torchmetrics import Metric

MAX_ENTRIES = 100_000


class MeanPart(NamedTuple):
    """One part of a Mean. `total_and_count` is [2], or [2, classes]."""

    name: str
    position: int
    total_and_count: Tensor


def parts_of(name: str, value: object, size: int, device: torch.device) -> list[MeanPart]:
    """A plain scalar is a mean over the batch's `size` samples."""
    parts = []
    for position, (total, count) in enumerate(as_mean(value, f"evaluate()'s {name!r}").parts):
        if count is None:
            total, count = total.float() * size, size
        pair = [
            each.detach().to(device).float() if _is_vector(each) else on_device(each, device) for each in (total, count)
        ]
        parts.append(MeanPart(name, position, torch.stack(torch.broadcast_tensors(*pair))))
    return parts


def means_of(parts: Iterable[MeanPart]) -> dict[str, float]:
    sums = Sums()
    shapes: dict[str, torch.Size] = {}
    for name, position, pair in parts:
        if shapes.setdefault(name, pair.shape[1:]) != pair.shape[1:]:
            raise InputError(
                f"evaluate()'s Mean {name!r} has another length in each batch. A vector has one entry for each class: "
                "use bincount's minlength, or reduce it with .sum()."
            )
        if pair.ndim == 1:
            sums.add(name, position, *pair.tolist())
        for number, (total, count) in enumerate(pair.T.tolist() if pair.ndim == 2 else ()):
            sums.add(f"{name}/{number}", position, total, count)
    means, scores = sums.means(), {}
    for name, shape in shapes.items():
        if not shape:
            scores[name] = means[name]
            continue
        keys = [f"{name}/{number}" for number in range(shape[0])]
        scores |= _by_class(name, [means[key] for key in keys], [sums.has_counted(key) for key in keys])
    return scores


def summary_numbers(summary: Any) -> dict[str, float]:
    if not isinstance(summary, Mapping):
        raise InputError(f"summarize() must return a dict of numbers, not a {type(summary).__name__}")
    numbers: dict[str, float] = {}
    for key, value in summary.items():
        try:
            numbers |= _numbers_in(key, value.value if isinstance(value, Mean) else value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"summarize() must return a dict of numbers, vectors or matrices, but {key!r} is none ({error})"
            ) from error
    return numbers


def _numbers_in(key: str, value: Any) -> dict[str, float]:
    """A vector is taken by class, with NaN for a class that never came up. A matrix and a dict go by their entries."""
    if isinstance(value, Mapping):
        return {f"{key}/{inner}": number for inner, number in summary_numbers(value).items()}
    shape = getattr(value, "shape", ())
    if math.prod(shape) == 1 or len(shape) > 2:
        return {key: float(value)}
    if math.prod(shape) > MAX_ENTRIES:
        raise ValueError(f"it has over {MAX_ENTRIES:,} entries: save it yourself")
    if len(shape) == 2:
        return {f"{key}/{i}/{j}": float(entry) for i, row in enumerate(value.tolist()) for j, entry in enumerate(row)}
    each = list(map(float, value.tolist()))
    return _by_class(key, each, [not math.isnan(number) for number in each])


def _is_vector(value: object) -> TypeGuard[Tensor]:
    return getattr(value, "ndim", 0) == 1


def _by_class(name: str, values: list[float], came_up: list[bool]) -> dict[str, float]:
    """The mean over the classes that came up, and then the value of each class."""
    present = list(itertools.compress(values, came_up))
    mean = sum(present) / len(present) if present else math.nan
    return {name: mean} | {f"{name}/{number}": value for number, value in enumerate(values)}


class MetricObjects:
    """A Task's torchmetrics objects. Every process must build one, and call its methods."""

    def __init__(self, task: nn.Module, distributed: Distributed) -> None:
        self.distributed = distributed
        library = sys.modules.get("torchmetrics")
        self._metrics: list[Metric] = [m for m in _modules(task) if isinstance(m, library.Metric)] if library else []

    @contextlib.contextmanager
    def reset(self) -> Iterator[None]:
        """Around one set's evaluation. An object that it does not update is training's, and gets its state back."""
        before = [_MetricState(metric) for metric in self._metrics]
        for metric in self._metrics:
            metric.reset()
        try:
            yield
        finally:
            for state in before:
                if not state.metric.update_called:
                    state.restore()

    def were_updated(self) -> bool:
        """On this process, since `reset`."""
        return any(metric.update_called for metric in self._metrics)

    @contextlib.contextmanager
    def synced(self) -> Iterator[None]:
        """Around `summarize`: each object holds what all processes gave it, and `compute` asks no other for more."""
        with contextlib.ExitStack() as stack:
            if self.distributed.world_size > 1 and self._metrics:
                by_rank = self.distributed.gather([metric.update_called for metric in self._metrics])
                for metric, *was_updated in zip(self._metrics, *by_rank, strict=True):
                    if any(was_updated):
                        _join(metric, self.distributed)
                    stack.enter_context(_kept_local(metric))
            yield


class _MetricState:
    def __init__(self, metric: Metric) -> None:
        self.metric = metric
        states = map_tensors(lambda tensor: tensor.detach().clone(), metric.metric_state)
        self._attributes = vars(metric) | states

    def restore(self) -> None:
        vars(self.metric).update(self._attributes)


def _modules(task: nn.Module) -> list[nn.Module]:
    """With those that a module keeps in a plain list or dict."""
    found = list(task.modules())
    for module in task.modules():
        for name in sorted(vars(module).keys() - MODULE_BOOKKEEPING):
            value = vars(module)[name]
            members = list(value.values()) if isinstance(value, dict) else value
            if isinstance(members, list | tuple) and members and isinstance(members[0], nn.Module | dict | list):
                found += [inner for leaf in leaves(members) if isinstance(leaf, nn.Module) for inner in leaf.modules()]
    return list(dict.fromkeys(found))


def _join(metric: Metric, distributed: Distributed) -> None:
    """Lists are gathered here, as torchmetrics aborts if one process has an empty one."""
    lists = {name: value for name, value in metric.metric_state.items() if isinstance(value, list)}
    by_rank = distributed.gather(map_tensors(Tensor.cpu, lists))
    for name in lists:
        setattr(metric, name, [])
    with metric.sync_context():
        joined = dict(metric.metric_state)
    for name in lists:
        items = [item for rank in by_rank for item in rank[name]]
        joined[name] = map_tensors(lambda tensor: tensor.to(metric.device), items)
    for name, value in joined.items():
        setattr(metric, name, value)


@contextlib.contextmanager
def _kept_local(metric: Metric) -> Iterator[None]:
    theirs, metric.distributed_available_fn = metric.distributed_available_fn, lambda: False
    try:
        yield
    finally:
        metric.distributed_available_fn = theirs
