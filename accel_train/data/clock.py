"""A run's steps, samples and epochs in terms of each other."""

from __future__ import annotations

import math

from accel_train.config.settings import TrainConfig
from accel_train.data.order import Layout


class Clock:
    """Counts every step at the batch size that it had. `samples` is the length of an epoch, if there is one."""

    def __init__(self, config: TrainConfig, samples: int | None, layout: Layout | None = None) -> None:
        self.samples = samples
        self.layout = layout or Layout(config.seed, config.batch_size, config.batch_size)
        self.total_steps = config.total_steps(samples)
        if config.epochs and samples:
            self.total_steps = max(1, math.ceil(round(self.layout.steps_for(config.epochs * samples), 6)))

    def axes(self, step: int) -> dict[str, float]:
        """What has been seen after this many steps."""
        seen = self.layout.position(step)
        return ({"epoch": seen / self.samples} if self.samples else {}) | {"samples": seen}

    def ends_epochs(self, step: int, every: float) -> bool:
        """Whether this step holds the last sample of such an interval."""
        if self.samples is None:
            return False
        length = every * self.samples
        before, after = (math.floor(round(self.layout.position(n) / length, 9)) for n in (step - 1, step))
        return after > before
