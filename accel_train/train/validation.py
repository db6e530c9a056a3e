"""Evaluation within a run: the real one, a trial of it after the first step, and the fingerprint of its data."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from accel_train.config.describing import digest
from accel_train.data.datasets import IndexedDataset, count_of, identity
from accel_train.data.loader import Loader
from accel_train.data.order import evaluation_spec
from accel_train.data.reader import ReadOptions
from accel_train.data.seeds import undisturbed
from accel_train.errors import InputError, abridged
from accel_train.evaluation.passes import Pass
from accel_train.evaluation.scores import Evaluation, Evaluator, Scoring, is_plain_mistake
from accel_train.reporting.previews import check_preview
from accel_train.runtime.nested import leaves
from accel_train.runtime.signals import Interrupted
from accel_train.train.engine import Engine
from accel_train.train.model_selection import BestRule, BestScores

_FINGERPRINTED_SAMPLES = 4


class Validation:
    """Scores an Engine's Task, and its average if it has one. Every process must call the methods.

    `sets` goes by the prefix of each set's keys.
    """

    def __init__(self, engine: Engine, sets: dict[str, IndexedDataset], options: ReadOptions) -> None:
        config = engine.config
        size = config.eval_batch_size or config.micro_batch_size
        assert isinstance(size, int)
        self.sets = sets
        self.has_run = False
        self._engine, self._config, self._distributed, self._options = engine, config, engine.distributed, options
        self._pass = Pass(engine.distributed, size, config.workers, config.channels_last, options=options)

    def run(self, poll: Callable[[], int] = lambda: 0) -> Evaluation:
        """On every set. All processes raise `Interrupted` if `poll` gives a signal's number on one."""

        def stop_on_signal() -> None:
            if poll() and not self._distributed.is_sharded:  # where the others would wait for this one's shards
                raise Interrupted("the evaluation was stopped by a signal")

        evaluation = self._run(dataclasses.replace(self._pass, before_batch=stop_on_signal))
        self.has_run = True
        return evaluation

    def run_one_batch(self) -> Evaluation:
        """Of each set, with its previews, and leaving no trace."""
        evaluation = self._run(dataclasses.replace(self._pass, is_trial=True))
        self._distributed.on_main(lambda: list(map(check_preview, evaluation.previews.values())))
        return evaluation

    def try_early(self, best: BestScores) -> None:
        """Evaluate one batch of each set, so that a mistake shows now and not after the last step.

        A failure that few samples or barely trained weights might explain is only warned of.
        """
        distributed = self._distributed
        try:
            evaluation = self.run_one_batch()
        except Exception as error:
            if distributed.is_sharded or any(distributed.gather(is_plain_mistake(error))):
                error.add_note("This was a trial of the evaluation, on one batch after the first step.")
                raise
            distributed.warn(
                f"a trial of the evaluation failed with {error!r}. Unless that comes from weights that have had only "
                "one step, the real evaluation will fail too: stop now, and mend it."
            )
            return
        try:
            best.check_metric(evaluation.metrics)
        except InputError as error:
            saw_all = all(len(self._pass.batches(dataset)) == 1 for dataset in self.sets.values())
            if saw_all and evaluation.metrics:
                raise
            distributed.warn(f"on one batch, {error}")

    def best_rule(self) -> BestRule | None:
        """The config's `best_metric` and `best_mode`, with a fingerprint of the set that is scored."""
        metric = self._config.best_metric
        if metric is None:
            return None
        prefix = max((prefix for prefix in self.sets if metric.startswith(f"{prefix}/")), key=len)
        fingerprint = self._distributed.on_main(lambda: self._fingerprint(self.sets[prefix]))
        return BestRule(metric, self._config.best_mode or "min", fingerprint)

    def _run(self, one_pass: Pass) -> Evaluation:
        engine = self._engine
        choice = engine.phases[0].accumulation.choice
        scoring = dataclasses.replace(Scoring.of(self._config), traces_predict=bool(choice and choice.traces_predict))
        evaluator = Evaluator(engine.task, one_pass, scoring, engine.objective.call)
        try:
            engine.use_evaluation_weights()
            evaluation = evaluator.run(self.sets, previews=True)
            if engine.average is None:
                return evaluation
            with engine.average.swapped_in():
                return evaluation | _marked_as_ema(evaluator.run(self.sets, previews=True), evaluation)
        finally:
            engine.use_training_weights()

    def _fingerprint(self, dataset: IndexedDataset) -> str:
        """A set's length, and the numbers in a few of its samples. Text is left out, as a path may have moved."""
        cpu, last = torch.device("cpu"), count_of(dataset) - 1
        indices = sorted({number * last // (_FINGERPRINTED_SAMPLES - 1) for number in range(_FINGERPRINTED_SAMPLES)})
        options = dataclasses.replace(self._options, collate=_digest_numbers)
        loader = Loader(dataset, [evaluation_spec(indices)], cpu, min(self._config.workers, 1), options=options)
        with undisturbed(cpu), loader:
            return digest([identity(dataset), next(loader).data])


def _digest_numbers(samples: object) -> str:
    return digest([digest(leaf) for leaf in leaves(samples) if isinstance(leaf, Tensor | np.ndarray | int | float)])


def _marked_as_ema(scored: Evaluation, plain: Evaluation) -> Evaluation:
    metrics = {f"{key}_ema": value for key, value in scored.metrics.items()}
    previews = {f"{key}_ema": item for key, item in scored.previews.items()}
    if taken := sorted((metrics.keys() & plain.metrics.keys()) | (previews.keys() & plain.previews.keys())):
        raise InputError(
            f"`ema` logs its scores as {abridged(taken)}, but the Task uses that key too. Rename the Task's."
        )
    return Evaluation(metrics, previews, groups={f"{prefix}_ema": table for prefix, table in scored.groups.items()})
