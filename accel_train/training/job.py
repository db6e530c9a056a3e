"""What a Trainer was given."""

from __future__ import annotations

from dataclasses import dataclass

from accel_train.checkpoint.folder import RunFolder
from accel_train.config.settings import TrainConfig
from accel_train.data.datasets import IndexedDataset
from accel_train.runtime.processes import Processes
from accel_train.task import Task


@dataclass(frozen=True)
class Job:
    """`val_sets` goes by the prefix of each set's keys, and `config` is as the user wrote it."""

    task: Task
    train_data: IndexedDataset
    val_sets: dict[str, IndexedDataset]
    config: TrainConfig
    processes: Processes
    folder: RunFolder
