"""torchmetrics objects on a Task: reset before an evaluation, and holding the state of all processes after it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torch import Tensor, nn

from accel_train.runtime.distributed import Distributed
from accel_train.runtime.names import MODULE_BOOKKEEPING
from accel_train.runtime.nested import leaves, map_tensors

if TYPE_CHECKING:
    from torchmetrics import Metric


class MetricObjects:
    """Every process must build one, and call its methods."""

    def __init__(self, task: nn.Module, distributed: Distributed) -> None:
        self.distributed = distributed
        library = sys.modules.get("torchmetrics")
        self._metrics: list[Metric] = [m for m in _modules(task) if isinstance(m, library.Metric)] if library else []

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

    def were_updated(self) -> bool:
        """On this process, since `afresh`."""
        return any(metric.update_called for metric in self._metrics)

    @contextlib.contextmanager
    def joined(self) -> Iterator[None]:
        """Around `summarize`: each object holds what all processes gave it, and `compute` asks no other for more."""
        with contextlib.ExitStack() as stack:
            if self.distributed.world_size > 1 and self._metrics:
                by_rank = self.distributed.gather([metric.update_called for metric in self._metrics])
                for metric, *was_updated in zip(self._metrics, *by_rank, strict=True):
                    if any(was_updated):
                        _join(metric, self.distributed)
                    stack.enter_context(_kept_local(metric))
            yield


class _State:
    def __init__(self, metric: Metric) -> None:
        self.metric = metric
        states = map_tensors(lambda tensor: tensor.detach().clone(), metric.metric_state)
        self._attributes = vars(metric) | states

    def put_back(self) -> None:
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
