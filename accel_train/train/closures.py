"""The update of a phase in which an optimizer computes the loss again, as L-BFGS and SAM do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accel_train.mean import Sums
from accel_train.optim.scheduling import ScheduledOptimizer
from accel_train.optim.wrappers import layers
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.nested import map_tensors
from accel_train.runtime.sharding import local
from accel_train.train.metrics import MicroBatchResult, PhaseResult, SkipDecision, read_back, summed_terms, term_means


@torch.no_grad()
def step_with_closure(
    optimizers: list[ScheduledOptimizer], recompute: Callable[[], list[MicroBatchResult]], distributed: Distributed
) -> bool:
    """Each optimizer starts from the gradient that the parameters have now, which they also have afterwards.

    If that leaves a weight non-finite on any process, all is undone and this returns false. Every process must call it.
    """
    parameters = [parameter for optimizer in optimizers for parameter in optimizer.parameters]
    gradients, weights = [parameter.grad for parameter in parameters], [parameter.clone() for parameter in parameters]
    every = [layer for optimizer in optimizers for layer in layers(optimizer.inner)]
    states = [map_tensors(Tensor.clone, dict(layer.state)) for layer in every]

    def closure() -> Any:
        with torch.enable_grad():
            return _whole_loss(recompute(), distributed)

    def give_gradients(as_copies: bool) -> None:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient.clone() if as_copies and gradient is not None else gradient

    for optimizer in sorted(optimizers, key=lambda each: not each.takes_closure):  # so a closure sees no other's update
        give_gradients(as_copies=True)
        optimizer.inner.step(closure) if optimizer.takes_closure else optimizer.inner.step()
    give_gradients(as_copies=False)
    is_finite = all(bool(local(parameter).isfinite().all()) for parameter in parameters if parameter.requires_grad)
    if all(distributed.gather(is_finite)):
        return True
    for parameter, values in zip(parameters, weights, strict=True):
        parameter.copy_(values)
    for layer, state in zip(every, states, strict=True):
        layer.state.clear()
        layer.state.update(state)
    return False


def _whole_loss(micro_batches: list[MicroBatchResult], distributed: Distributed) -> Tensor:
    """The same bits on every process, so that all take the same line search."""
    [parts] = summed_terms(read_back([PhaseResult("", micro_batches, SkipDecision(0.0, 0.0, 0.0))]), distributed)
    sums = Sums()
    for part in parts:
        sums.add(*part)
    return torch.tensor(term_means(sums).get("loss", 0.0), dtype=torch.float64, device=distributed.device)
