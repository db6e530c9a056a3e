"""What a Trainer was given."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from accel_train.checkpoint.folder import RunFolder
from accel_train.config.settings import TrainConfig
from accel_train.data.datasets import Collate, IndexedDataset, is_stream
from accel_train.data.seeds import undisturbed
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.precision import deterministic_kernels, tensor_float_32
from accel_train.task import Task


@dataclass(frozen=True)
class Job:
    """`val_sets` goes by the prefix of each set's keys, and `config` is as the user wrote it."""

    task: Task
    train_data: Any  # read by index, or a stream
    val_sets: dict[str, IndexedDataset]
    config: TrainConfig
    distributed: Distributed
    folder: RunFolder
    collate: Collate | None = None
    is_retraced: bool = False  # whether its steps are only being looked into

    @property
    def samples(self) -> int | None:
        """In an epoch. A stream does not tell."""
        return None if is_stream(self.train_data) else len(self.train_data)

    @contextlib.contextmanager
    def arithmetic(self) -> Iterator[None]:
        """Set TF32 and the choice of kernels. The caller's generators and settings are put back afterwards."""
        config, device = self.config, self.distributed.device
        with tensor_float_32(config.tf32, device), deterministic_kernels(config.deterministic), undisturbed(device):
            yield
