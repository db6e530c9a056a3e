"""`patience` and `plateau`: what follows from evaluations that bring no better score."""

from __future__ import annotations

import dataclasses
import math

from accel_train.checkpoint.manifest import Best, Cut, Progress
from accel_train.config.changes import may_change
from accel_train.config.settings import TrainConfig


class Patience:
    """It remembers steps and not counts, so that a run can go back to an earlier step."""

    def __init__(self, config: TrainConfig, saved: Progress | None) -> None:
        self._patience, self._plateau = config.patience, config.plateau
        self._progress = saved or Progress()
        if may_change(config, "patience") and not self._has_run_out(self._progress.stale):
            self._progress = dataclasses.replace(self._progress, has_stopped=False)

    @property
    def saved(self) -> Progress | None:
        """What a checkpoint must hold."""
        is_in_use = self._patience or self._plateau or self._progress.cuts or self._progress.has_stopped
        return self._progress if is_in_use else None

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
