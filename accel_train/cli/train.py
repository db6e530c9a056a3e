"""`train`: train, or continue the run in `run_dir`."""

from __future__ import annotations

import contextlib
import dataclasses

from accel_train.config.describing import JsonObject
from accel_train.config.files import override, read_config
from accel_train.config.settings import TrainConfig, config_from
from accel_train.from_config import build_from
from accel_train.runtime.console import show
from accel_train.runtime.distributed import Distributed
from accel_train.trainer import Trainer


def train(config: str, options: JsonObject) -> None:
    settings = config_from(override(read_config(config), options))
    distributed = Distributed(precision=settings.precision)
    run = build_trainer(settings, distributed).fit()
    if distributed.is_main:
        with contextlib.suppress(OSError):  # the terminal has closed, and the run is saved all the same
            show(run)
    distributed.leave()


def build_trainer(settings: TrainConfig, distributed: Distributed) -> Trainer:
    """Its config names the Task and the data with all their defaults."""
    keys = ("task", "train_data", "val_data")
    task, train_data, val_data = distributed.main_first(lambda: [build_from(settings, key) for key in keys])
    settings = dataclasses.replace(settings, task=task.spec, train_data=train_data.spec, val_data=val_data.spec)
    return Trainer(task.value, train_data.value, settings, val_data=val_data.value)
