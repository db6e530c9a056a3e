"""What follows from scores: the best checkpoint, early stopping, and lowering the learning rate on a plateau."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from accel_train.checkpoint.manifest import Best, Cut, Progress
from accel_train.config.changes import may_change
from accel_train.config.settings import TrainConfig
from accel_train.errors import InputError, suggest


class BestRule(NamedTuple):
    """Scores compare only under one rule. `data` is a fingerprint of the set that `metric` is measured on."""

    metric: str
    mode: str
    data: str

    def applies_to(self, best: Best) -> bool:
        return (best.metric, best.mode) == (self.metric, self.mode) and best.data in (None, self.data)


class BestScores:
    """A best checkpoint is kept for good, also when a later start of the run has another rule, or none."""

    def __init__(self, rule: BestRule | None = None) -> None:
        self.rule = rule
        self.current: Best | None = None
        self.former: list[Best] = []

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.current, "former_best": self.former}

    def load_state_dict(self, state: Mapping[str, Any], kept_steps: Container[int]) -> None:
        """A score counts only while the checkpoint of its step is among those kept."""
        saved = [best for best in [state["best"], *state["former_best"]] if best and best.step in kept_steps]
        self.current = next((best for best in saved if self.rule and self.rule.applies_to(best)), None)
        self.former = [best for best in saved if best is not self.current]

    @property
    def steps(self) -> list[int]:
        return [best.step for best in [self.current, *self.former] if best]

    def check_metric(self, metrics: dict[str, float]) -> None:
        if self.rule is not None and self.rule.metric not in metrics:
            metric = self.rule.metric
            raise InputError(f"best_metric: evaluation gives no {metric!r}. {suggest(metric, metrics)}")

    def score(self, step: int, metrics: dict[str, float]) -> Best | None:
        """None if there is no rule, or the score is NaN."""
        self.check_metric(metrics)
        if self.rule is None or math.isnan(metrics[self.rule.metric]):
            return None
        metric, mode, data = self.rule
        is_of_ema = metric.endswith("_ema") and f"{metric}_ema" not in metrics  # or else the key is the Task's own
        return Best(metric, mode, step, metrics[metric], data, is_of_ema)

    def note(self, score: Best | None) -> bool:
        """Returns whether it is the best so far."""
        is_best = score is not None and (self.current is None or score.beats(self.current))
        if is_best:
            self.current = score
        return is_best

    def forget_after(self, step: int) -> None:
        if self.current and self.current.step > step:
            self.former, self.current = [*self.former, self.current], None


class EarlyStopping:
    """The config's `patience` and `plateau`. It remembers steps and not counts, so that a run can go back."""

    def __init__(self, config: TrainConfig) -> None:
        self._patience, self._plateau = config.patience, config.plateau
        self._may_reopen = may_change(config, "patience")
        self._progress = Progress()

    def state_dict(self) -> dict[str, Any]:
        return {"progress": self._progress}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._progress = state["progress"] or Progress()
        if self._may_reopen and not self._has_run_out(self._progress.stale):
            self._progress = dataclasses.replace(self._progress, has_stopped=False)

    @property
    def has_stopped(self) -> bool:
        return self._progress.has_stopped

    def lr_factor(self, step: int) -> float:
        """For the update that follows `step` finished ones."""
        return math.prod(cut.factor for cut in self._progress.cuts if cut.step <= step)

    def note(self, step: int, score: Best | None, best_before: Best | None, is_last: bool) -> str | None:
        """Count an evaluation. Returns what the user should be told, if anything.

        It keeps its own record, as `best_before` is forgotten if that checkpoint is gone.
        """
        if not self._patience and not self._plateau:
            return None
        record = self._progress.record or best_before
        is_better = score is not None and (record is None or not score.compares_with(record) or score.beats(record))
        stale = [] if is_better else [*self._progress.stale, step]
        cuts, news = self._progress.cuts, None
        has_stopped = self._has_run_out(stale) and not is_last
        since_cut = [each for each in stale if not cuts or each > cuts[-1].step]
        if has_stopped:
            news = f"no better score in {len(stale)} evaluations: the run ends at step {step}"
        elif self._plateau and len(since_cut) >= self._plateau.patience:
            cuts = [*cuts, Cut(step, self._plateau.factor)]
            news = f"no better score in {len(since_cut)} evaluations: the LR is multiplied by {self._plateau.factor:g}"
        self._progress = Progress(score if is_better else record, stale, cuts, has_stopped)
        return news

    def forget_after(self, step: int) -> None:
        record = self._progress.record
        self._progress = Progress(
            record if record and record.step <= step else None,
            [each for each in self._progress.stale if each <= step],
            [cut for cut in self._progress.cuts if cut.step <= step],
        )

    def _has_run_out(self, stale: list[int]) -> bool:
        return self._patience is not None and len(stale) >= self._patience
