"""Evaluation within a run: the real one, a trial of it after the first step, and the fingerprint of its data."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from accel_train.config.describing import digest
from accel_train.data.datasets import count_of, identity
from accel_train.data.loader import Loader
from accel_train.data.order import evaluation_spec
from accel_train.data.seeds import undisturbed
from accel_train.errors import InputError, RunError, abridged
from accel_train.evaluation.passes import Pass
from accel_train.evaluation.scores import Evaluation, Evaluator, Scoring, is_plain_mistake
from accel_train.reporting.previews import check_preview
from accel_train.runtime.attributes import put_back
from accel_train.runtime.nested import leaves
from accel_train.training.best import Rule
from accel_train.training.state import RunState

_FINGERPRINTED_SAMPLES = 4


class Interrupted(RunError):
    """A signal has ended an evaluation early."""


def validate(state: RunState, poll: Callable[[], int]) -> Evaluation:
    """Evaluate on every set. Every process must call this, and all raise `Interrupted` if one has had a signal."""

    def stop_on_signal() -> None:
        if poll() and not state.distributed.is_sharded:  # where the others would wait for this one's shards
            raise Interrupted("the evaluation was stopped by a signal")

    return _run(state, dataclasses.replace(_pass(state), before_batch=stop_on_signal))


def validate_one_batch(state: RunState) -> Evaluation:
    """Of each set, with its previews, and leaving no trace. Every process must call this."""
    with put_back(state.task):
        evaluation = _run(state, dataclasses.replace(_pass(state), is_trial=True))
    state.distributed.on_main(lambda: list(map(check_preview, evaluation.previews.values())))
    return evaluation


def try_validation(state: RunState) -> None:
    """Evaluate one batch of each set and leave no trace, so that a mistake shows now and not after the last step.

    A failure that few samples or barely trained weights might explain is only warned of.
    """
    distributed, one_pass = state.distributed, _pass(state)
    try:
        evaluation = validate_one_batch(state)
    except Exception as error:
        if distributed.is_sharded or any(distributed.gather(is_plain_mistake(error))):
            error.add_note("This was a trial of the evaluation, on one batch after the first step.")
            raise
        distributed.warn(
            f"a trial of the evaluation failed with {error!r}. Unless that comes from weights that have had only one "
            "step, the real evaluation will fail too: stop now, and mend it."
        )
        return
    try:
        state.best.check_metric(evaluation.metrics)
    except InputError as error:
        saw_all = all(len(one_pass.batches(dataset)) == 1 for dataset in state.job.val_sets.values())
        if saw_all and evaluation.metrics:
            raise
        distributed.warn(f"on one batch, {error}")


def best_rule(state: RunState) -> Rule | None:
    """Every process must call this."""
    metric = state.config.best_metric
    if metric is None:
        return None
    prefix = max((prefix for prefix in state.job.val_sets if metric.startswith(f"{prefix}/")), key=len)
    return Rule(metric, state.config.best_mode or "min", state.distributed.on_main(lambda: _fingerprint(state, prefix)))


def _fingerprint(state: RunState, prefix: str) -> str:
    """A set's length, and the numbers in a few of its samples. Text is left out, as it may be a path that has moved."""
    dataset, cpu = state.job.val_sets[prefix], torch.device("cpu")
    indices = sorted(
        {number * (count_of(dataset) - 1) // (_FINGERPRINTED_SAMPLES - 1) for number in range(_FINGERPRINTED_SAMPLES)}
    )
    options = dataclasses.replace(state.setup.read_options, collate=_digest_numbers)
    loader = Loader(dataset, [evaluation_spec(indices)], cpu, min(state.config.workers, 1), options=options)
    with undisturbed(cpu), loader:
        return digest([identity(dataset), next(loader).data])


def _digest_numbers(samples: object) -> str:
    return digest([digest(leaf) for leaf in leaves(samples) if isinstance(leaf, Tensor | np.ndarray | int | float)])


def _pass(state: RunState) -> Pass:
    config = state.config
    size = config.eval_batch_size or state.setup.plan.micro_batch_size
    return Pass(state.distributed, size, config.workers, config.channels_last, options=state.setup.read_options)


def _run(state: RunState, one_pass: Pass) -> Evaluation:
    evaluator = Evaluator(state.task, one_pass, Scoring.of(state.config), state.model.call)
    with state.with_averaged_weights():
        evaluation = evaluator.run(state.job.val_sets, previews=True)
        if state.average is None:
            return evaluation
        with state.average.swapped_in():
            return evaluation | _marked_as_ema(evaluator.run(state.job.val_sets, previews=True), evaluation)


def _marked_as_ema(scored: Evaluation, plain: Evaluation) -> Evaluation:
    metrics = {f"{key}_ema": value for key, value in scored.metrics.items()}
    previews = {f"{key}_ema": item for key, item in scored.previews.items()}
    if taken := sorted((metrics.keys() & plain.metrics.keys()) | (previews.keys() & plain.previews.keys())):
        raise InputError(
            f"`ema` logs its scores as {abridged(taken)}, but the Task uses that key too. Rename the Task's."
        )
    return Evaluation(metrics, previews, groups={f"{prefix}_ema": table for prefix, table in scored.groups.items()})
