"""`train`: train, or continue the run in `run_dir`."""

from __future__ import annotations

import contextlib
import dataclasses

from accel_train.config.describing import JsonObject
from accel_train.config.files import override, read_config
from accel_train.config.settings import TrainConfig, config_from
from accel_train.from_config import Built, build_from
from accel_train.runtime.console import show
from accel_train.runtime.distributed import Distributed
from accel_train.train.deferred import build_without_weights
from accel_train.trainer import Trainer


def train(config: str, options: JsonObject) -> None:
    settings = config_from(override(read_config(config), options))
    distributed = Distributed(precision=settings.precision, shards=bool(settings.fsdp))
    run = build_trainer(settings, distributed).fit()
    if distributed.is_main:
        with contextlib.suppress(OSError):  # the terminal has closed, and the run is saved all the same
            show(run)
    distributed.leave()


def build_trainer(settings: TrainConfig, distributed: Distributed) -> Trainer:
    """Its config names the Task and the data with all their defaults."""

    def build() -> list[Built]:
        task = build_without_weights(settings, distributed) if distributed.is_sharded else build_from(settings, "task")
        return [task, build_from(settings, "train_data"), build_from(settings, "val_data")]

    task, train_data, val_data = distributed.main_first(build)
    settings = dataclasses.replace(settings, task=task.spec, train_data=train_data.spec, val_data=val_data.spec)
    return Trainer(task.value, train_data.value, settings, val_data=val_data.value)
