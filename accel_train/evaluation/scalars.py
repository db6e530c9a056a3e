"""The plain scalars of a Task's own `evaluate`, such as a masked mean, as they would be on the whole set."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel_train.data.collating import MicroBatch
from accel_train.evaluation.tables import is_per_sample
from accel_train.losses.formula import Formula, Operation, Value, evaluate, nodes, signature, sums
from accel_train.losses.tracing import Trace
from accel_train.mean import Mean
from accel_train.runtime.nested import map_tensors, tensors


class Ratio(NamedTuple):
    """One batch's scalar. `form` is equal for two batches only if it is the same function of their `sums`."""

    form: object
    sums: list[Value]


class ScalarTracer:
    """For one set. It traces a process's first batch, and the others only if that has given a ratio of sums."""

    def __init__(self, is_on: bool) -> None:
        self.latest: dict[str, Ratio] = {}  # those of the last batch's scalars that are ratios, as any mean is
        self._is_on = is_on
        self._trace: Trace | None = None
        self._formulas: dict[str, Formula] = {}

    def evaluate(self, call: Callable[[], Mapping[str, Any]], batch: MicroBatch) -> Mapping[str, Any]:
        """What `call()` returns for this batch."""
        if not self._is_on:
            return call()
        trace = self._trace = Trace(len(batch.spec.indices))
        trace.mark_batch(batch.data)
        with trace.following(predict=True):
            values = call()
        scalars = {name: each for name, each in values.items() if not (is_per_sample(each) or isinstance(each, Mean))}
        found = {name: trace.formula_of(each) for name, each in scalars.items()}
        ratios = {name: each for name, each in found.items() if isinstance(each, Formula) and each.shape.degree == 0}
        self._formulas |= ratios
        self._trace, self._is_on = None, bool(self._formulas)
        self.latest = {name: _ratio(formula) for name, formula in ratios.items()}
        return values

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For the loss, which has a trace of its own."""
        with self._trace.paused() if self._trace else contextlib.nullcontext():
            yield

    def scores(self, batches: Sequence[Mapping[str, Ratio]]) -> dict[str, float]:
        """Those that all batches have computed in the same way. The others stay the mean of the batches' own."""
        scores = {}
        for name, formula in self._formulas.items():
            ratios = [batch[name] for batch in batches if name in batch]
            if len(ratios) == len(batches) > 1 and all(ratio.form == ratios[0].form for ratio in ratios):
                shares = zip(sums(formula), zip(*(ratio.sums for ratio in ratios), strict=True), strict=True)
                scores[name] = float(evaluate(formula, {node: _total(each, node.value) for node, each in shares}))
        return scores


def _ratio(formula: Formula) -> Ratio:
    """A tensor that looks constant may have come from the batch by way of NumPy, so its values are in the form."""
    constants = tensors([node.inputs for node in nodes(formula) if isinstance(node, Operation)])
    form = signature(formula), [each.tolist() for each in constants]
    return Ratio(form, map_tensors(torch.clone, [each.value for each in sums(formula)]))


def _total(shares: Sequence[Any], like: Value) -> Value:
    if not isinstance(like, Tensor):
        return sum(shares)
    dtype = torch.promote_types(like.dtype, torch.float32) if like.is_floating_point() else like.dtype
    return torch.stack(list(shares)).double().sum(0).to(like.device, dtype)
