"""Which checkpoint is the best, and which were under an earlier rule."""

from __future__ import annotations

import math
from collections.abc import Container
from typing import NamedTuple

from accel_train.checkpoint.manifest import Best, Manifest
from accel_train.errors import InputError, suggest


class Rule(NamedTuple):
    """Scores compare only under one rule. `data` is a fingerprint of the set that `metric` is measured on."""

    metric: str
    mode: str
    data: str

    def applies_to(self, best: Best) -> bool:
        return (best.metric, best.mode) == (self.metric, self.mode) and best.data in (None, self.data)


class BestScores:
    """A best checkpoint is kept for good, also when a later start of the run has another rule, or none."""

    def __init__(
        self, rule: Rule | None = None, newest: Manifest | None = None, kept_steps: Container[int] = ()
    ) -> None:
        self.rule = rule
        saved = [best for best in [newest.best, *newest.former_best] if best] if newest else []
        saved = [best for best in saved if best.step in kept_steps]
        self.current = next((best for best in saved if rule and rule.applies_to(best)), None)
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
        return Best(self.rule.metric, self.rule.mode, step, metrics[self.rule.metric], self.rule.data)

    def note(self, score: Best | None) -> bool:
        """Returns whether it is the best so far."""
        is_best = score is not None and (self.current is None or score.beats(self.current))
        if is_best:
            self.current = score
        return is_best

    def forget_after(self, step: int) -> None:
        if self.current and self.current.step > step:
            self.former, self.current = [*self.former, self.current], None
