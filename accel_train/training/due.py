"""What is due after a step."""

from __future__ import annotations

from typing import NamedTuple

from accel_train.config.settings import TrainConfig


class Due(NamedTuple):
    """What has yet to be done for the step that the run stands at."""

    log: bool = False
    evaluation: bool = False
    save: bool = False


def due_after(step: int, config: TrainConfig, total_steps: int, has_val_data: bool) -> Due:
    """The run's last step always logs, evaluates and saves."""

    def every(interval: int | None) -> bool:
        return step == total_steps or (interval is not None and step % interval == 0)

    return Due(
        log=every(config.log_every),
        evaluation=has_val_data and every(config.eval_every),
        save=every(config.save_every) or every(config.keep_every) or step == config.stop_after,
    )
