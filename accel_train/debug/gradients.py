"""The checks that compare the first step's gradient, as it comes out in two ways."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from accel_train.config.describing import digest
from accel_train.data.collating import MicroBatch, has_own_collate
from accel_train.data.loader import Loader
from accel_train.data.order import MicroBatchSpec
from accel_train.data.seeds import derive_seed
from accel_train.debug.findings import Finding, Outcome, described
from accel_train.debug.sandbox import Sandbox
from accel_train.debug.traces import fingerprint
from accel_train.errors import InputError
from accel_train.optim.freezing import hold_in_eval, is_held_in_eval
from accel_train.runtime.names import named_parameters
from accel_train.runtime.sharding import unsharded
from accel_train.runtime.snapshot import TaskSnapshot
from accel_train.train.compiling import InnerGradients, is_compiled, uncompiled
from accel_train.train.state import TrainState

_TOLERANCE = {"fp32": 1e-3, "bf16": 5e-2, "fp16": 2e-2}  # relative, on the whole gradient
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_NOISE = "the Task draws noise for each micro-batch"
_SPLIT = "micro-batch size"


@dataclass(frozen=True)
class _Gradient:
    """`reasons` says which of the promises' limits could make another split give another gradient."""

    values: dict[str, Tensor]
    samples: list[int]
    has_batch_norm: bool
    reasons: list[str]


def check_split(sandbox: Sandbox, size: int) -> Finding:
    """With dropout and BatchNorm in eval mode, so that they cannot hide another cause."""
    other = math.ceil(size / 2) if size > 1 else 2
    if other > sandbox.config.batch_size:
        return Finding(_SPLIT, Outcome.NOTE, "a batch of one sample cannot be split")
    try:
        first, second = (_gradient(sandbox.with_config(micro_batch_size=each, tf32=False)) for each in (size, other))
    except InputError as error:
        return Finding(_SPLIT, Outcome.NOTE, f"micro-batches of {other} could not be tried: {described(error)}")
    difference = _difference(first.values, second.values)
    found = f"the gradients in micro-batches of {size} and of {other} differ by {difference:.1e}"
    if difference <= _TOLERANCE[sandbox.distributed.precision]:
        if first.has_batch_norm:
            return Finding(_SPLIT, Outcome.NOTE, f"{found}, but for BatchNorm, which sees one micro-batch")
        return Finding(_SPLIT, Outcome.OK, found)
    reasons = first.reasons + ["the order of the data depends on the split"] * (first.samples != second.samples)
    if math.isnan(difference):
        reasons.append("one of them is not finite")
    if reasons:
        return Finding(_SPLIT, Outcome.NOTE, f"{found}, as {' and '.join(reasons)}")
    return Finding(
        _SPLIT,
        Outcome.FAILED,
        f"{found}. Samples may meet in predict(), or a term may reach the loss through an attribute. Return "
        "what the loss needs from predict(), with one row for each sample.",
    )


def check_compiled(sandbox: Sandbox) -> Finding:
    plain, compiled = (_gradient(sandbox.with_config(tf32=False), compiles) for compiles in (False, True))
    difference = _difference(plain.values, compiled.values)
    found = f"the gradient differs from the plain step's by {difference:.1e}"
    if difference <= _TOLERANCE[sandbox.distributed.precision]:
        return Finding("compile", Outcome.OK, found)
    if _NOISE in plain.reasons:
        return Finding("compile", Outcome.NOTE, f"{found}, as compiled code may draw other noise")
    return Finding("compile", Outcome.FAILED, f"{found}. Turn compile off, or try the backend aot_eager.")


def _gradient(sandbox: Sandbox, compiles: bool = False) -> _Gradient:
    with sandbox.open(None, 1) as (state, batches):
        modules = list(state.engine.task.modules())
        norms = [each for each in modules if isinstance(each, _BATCH_NORMS) and not is_held_in_eval(each)]
        for module in [*norms, *(each for each in modules if isinstance(each, _DROPOUTS))]:
            hold_in_eval(module)
        batch = next(batches)
        if compiles:
            _backward(state, batch)  # the first batch of a phase may run uncompiled
            return _Gradient(_backward(state, batch), [], bool(norms), [])
        with uncompiled() if is_compiled(sandbox.config.compile, sandbox.distributed) else contextlib.nullcontext():
            values, reasons = _with_reasons(sandbox, state, batch)
        if any(not norm.track_running_stats for norm in norms):
            reasons.append("BatchNorm sees one micro-batch")
        mine = [index for _, spec in batch for index in spec.indices[: spec.size]]
        samples = sorted(index for share in sandbox.distributed.gather(mine) for index in share)
        every = dict.fromkeys(reason for share in sandbox.distributed.gather(reasons) for reason in share)
        return _Gradient(values, samples, bool(norms), list(every))


def _with_reasons(sandbox: Sandbox, state: TrainState, batch: list[MicroBatch]) -> tuple[dict[str, Tensor], list[str]]:
    before = _buffers(state)
    with TaskSnapshot(state.engine.task), InnerGradients() as inner:
        values = _backward(state, batch)
        after = _buffers(state)
    reseeded = [each.with_other_noise() for each in batch]
    with InnerGradients():  # as above, so that the same kernels run
        has_noise = _difference(values, _backward(state, reseeded)) > 0
    candidates = {
        _NOISE: has_noise,
        "buffers move with each micro-batch": before != after,
        "the loss takes each micro-batch's own gradients": inner.were_taken,
        "collate draws noise for each micro-batch": _collates_with_noise(sandbox, state, batch[0].spec),
    }
    return values, [reason for reason, holds in candidates.items() if holds]


def _backward(state: TrainState, batch: list[MicroBatch]) -> dict[str, Tensor]:
    """Each phase's gradient, with no update."""
    for phase in state.engine.phases:
        state.engine.compute_gradients(batch, phase)
    grads = {name: p.grad for name, p in named_parameters(state.engine.task).items() if p.grad is not None}
    return {name: unsharded(grad).to_dense().to("cpu", copy=True) for name, grad in grads.items()}


def _buffers(state: TrainState) -> list[str]:
    return list(map(digest, state.engine.task.buffers()))


def _collates_with_noise(sandbox: Sandbox, state: TrainState, spec: MicroBatchSpec) -> bool:
    if sandbox.samples is None or not has_own_collate(sandbox.train_data, sandbox.collate):
        return False
    specs = [spec._replace(collate_seed=derive_seed(spec.collate_seed, number)) for number in range(4)]
    with Loader(
        sandbox.train_data, specs, torch.device("cpu"), min(sandbox.config.workers, 1), options=state.data.options
    ) as loader:
        return len({fingerprint(data) for data, _ in loader}) > 1


def _difference(a: dict[str, Tensor], b: dict[str, Tensor]) -> float:
    """Relative to the larger of the two. A gradient that is missing is zero."""

    def norm(tensors: Iterable[Tensor]) -> float:
        return math.hypot(*(tensor.norm().item() for tensor in tensors))

    zero = torch.zeros(())
    gap = norm(a.get(name, zero) - b.get(name, zero) for name in a | b)
    return gap / max(norm(a.values()), norm(b.values()), 1e-30)
