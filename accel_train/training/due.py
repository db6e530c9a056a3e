"""What is due after a step."""

from __future__ import annotations

import math
from typing import NamedTuple

from accel_train.config.settings import TrainConfig


class Due(NamedTuple):
    """What has yet to be done for the step that the run stands at."""

    log: bool = False
    evaluation: bool = False
    save: bool = False


def due_after(step: int, config: TrainConfig, total_steps: int, samples: int | None, has_val_data: bool) -> Due:
    """The run's last step always logs, evaluates and saves. An epoch ends in the step that sees its last sample."""

    def every(interval: int | None, epochs: float | None = None) -> bool:
        return step == total_steps or (interval is not None and step % interval == 0) or completes(epochs)

    def completes(epochs: float | None) -> bool:
        if epochs is None or samples is None:
            return False
        before, after = (math.floor(round(n * config.batch_size / (epochs * samples), 9)) for n in (step - 1, step))
        return after > before

    return Due(
        log=every(config.log_every),
        evaluation=has_val_data and every(config.eval_every, config.eval_every_epochs),
        save=every(config.save_every, config.save_every_epochs)
        or every(config.keep_every)
        or step == config.stop_after,
    )
