"""torchmetrics objects on a Task: reset before an evaluation, and holding the state of all processes after it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torch import nn

from accel_train.runtime.nested import map_tensors
from accel_train.runtime.processes import Processes

if TYPE_CHECKING:
    from torchmetrics import Metric


class MetricObjects:
    """Every process must build one, and call its methods."""

    def __init__(self, task: nn.Module, processes: Processes) -> None:
        self.processes = processes
        library = sys.modules.get("torchmetrics")
        self._metrics: list[Metric] = [m for m in task.modules() if library and isinstance(m, library.Metric)]

    @contextlib.contextmanager
    def afresh(self) -> Iterator[None]:
        """Around one set's evaluation. An object that it does not update is training's, and gets its state back."""
        before = [_State(metric) for metric in self._metrics]
        for metric in self._metrics:
            metric.reset()
        try:
            yield
        finally:
            for state in before:
                if not state.metric.update_called:
                    state.put_back()

    @contextlib.contextmanager
    def joined(self) -> Iterator[None]:
        """Around `summarize`: each object holds what all processes gave it, and `compute` asks no other for more."""
        with contextlib.ExitStack() as stack:
            if self.processes.count > 1 and self._metrics:
                by_rank = self.processes.gather([metric.update_called for metric in self._metrics])
                for metric, *was_updated in zip(self._metrics, *by_rank, strict=True):
                    if any(was_updated):
                        _join(metric)
                    stack.enter_context(_kept_local(metric))
            yield


class _State:
    def __init__(self, metric: Metric) -> None:
        self.metric = metric
        states = map_tensors(lambda tensor: tensor.detach().clone(), metric.metric_state)
        self._attributes = vars(metric) | states

    def put_back(self) -> None:
        vars(self.metric).update(self._attributes)


def _join(metric: Metric) -> None:
    with metric.sync_context():
        joined = dict(metric.metric_state)
    for name, value in joined.items():
        was_list = isinstance(getattr(metric, name), list) and not isinstance(value, list)
        setattr(metric, name, [value] if was_list else value)


@contextlib.contextmanager
def _kept_local(metric: Metric) -> Iterator[None]:
    theirs, metric.distributed_available_fn = metric.distributed_available_fn, lambda: False
    try:
        yield
    finally:
        metric.distributed_available_fn = theirs
