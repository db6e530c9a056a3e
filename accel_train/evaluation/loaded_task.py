"""A Task made ready for a pass outside training: one in memory, or that of a stored run."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator

from accel_train.checkpoint.format import Contents
from accel_train.checkpoint.manifest import Manifest
from accel_train.checkpoint.tasks import open_weights, rebuild_task, restore
from accel_train.config.describing import JsonObject, is_spec
from accel_train.config.files import override, read_config
from accel_train.config.settings import TrainConfig, config_from
from accel_train.config.specs import check_arguments, import_class
from accel_train.config.trust import configured_task, was_asked_for
from accel_train.data.datasets import Collate, IndexedDataset, named_sets
from accel_train.data.reader import ReadOptions
from accel_train.errors import InputError
from accel_train.evaluation.passes import Pass
from accel_train.from_config import build_from
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.precision import deterministic_kernels, tensor_float_32
from accel_train.runtime.sharding import is_sharded
from accel_train.task import Task

_STORED_KEYS = (
    *("val_data", "seed", "precision", "tf32", "deterministic"),
    *("eval_batch_size", "micro_batch_size", "batch_size", "group_by"),
)


@dataclass(frozen=True)
class LoadedTask:
    """`checkpoint` is None for a Task in memory. `trusts_data` says that the user named the config's `val_data`."""

    task: Task
    config: TrainConfig
    distributed: Distributed
    checkpoint: Contents | None = None
    trusts_data: bool = False

    @classmethod
    def in_memory(cls, task: Task, options: JsonObject, accelerator: Accelerator | None) -> LoadedTask:
        if any(map(is_sharded, task.parameters())):
            raise InputError("this Task is sharded. Give its run's folder, or load() the run into a new Task.")
        config = config_from({"steps": 1} | options)
        return cls(task, config, Distributed(accelerator, config.precision))

    @classmethod
    def stored(
        cls, checkpoint: Contents, options: JsonObject, file: str | None = None, accelerator: Accelerator | None = None
    ) -> LoadedTask:
        """With the run's own settings, or those of a config `file`, and then the `options`."""
        values = _stored_settings(checkpoint.manifest) if file is None else read_config(file)
        if accelerator is not None:
            values.pop("precision", None)
        config = config_from(override(values, options))
        distributed = Distributed(accelerator, config.precision)
        trusts_data = was_asked_for(checkpoint.manifest.config.get("val_data")) or file is not None
        trusts_data |= "val_data.class_path" in options or "val_data" in options
        if file is None:
            _check_overrides(config, options, trusts_data)
            task = rebuild_task(config.task, checkpoint)
        else:
            task = build_from(config, "task").value
        restore(checkpoint, task.to(distributed.device))
        return cls(task, config, distributed, checkpoint, trusts_data)

    def sets(self, data: Any = None) -> dict[str, IndexedDataset]:
        """The data that was given, or else the config's `val_data`, by the prefix of each set's keys."""
        if data is None:
            if self.config.val_data is None:
                raise InputError(
                    "there is no val_data. Pass a dataset, or on the command line --config FILE, or "
                    "--val_data.class_path and its arguments."
                )
            data = self.distributed.main_first(lambda: build_from(self.config, "val_data", self.trusts_data).value)
        return named_sets(data, self.distributed)

    def one_pass(self, activity: str, collate: Collate | None = None) -> Pass:
        config, stored = self.config, self.checkpoint.manifest.config if self.checkpoint else {}
        sizes = config.eval_batch_size, config.micro_batch_size, stored.get("micro_batch_size"), config.batch_size
        size = next(size for size in sizes if isinstance(size, int))
        return Pass(self.distributed, size, config.workers, options=ReadOptions(collate=collate), activity=activity)

    @contextlib.contextmanager
    def on_device(self) -> Iterator[None]:
        """The Task goes back to where it was."""
        device = self.distributed.device
        home = next(self.task.parameters(), torch.empty(0)).device
        try:
            self._move(home, device)
            with (
                self.distributed.active(),
                tensor_float_32(self.config.tf32, device),
                deterministic_kernels(self.config.deterministic),
            ):
                yield
        finally:
            self._move(device, home)

    def _move(self, source: torch.device, target: torch.device) -> None:
        if source.type != target.type or target.index not in (None, source.index):
            self.task.to(target)
            self.task.scheduled.fill({name: value.item() for name, value in self.task.scheduled.items()}, target)


def open_task(
    task_or_run: Task | str | os.PathLike[str],
    best: bool,
    ema: bool,
    options: JsonObject,
    accelerator: Accelerator | None,
) -> LoadedTask:
    """For the Python functions, where an option that is None was not given."""
    options = {key: value for key, value in options.items() if value is not None}
    if isinstance(task_or_run, str | os.PathLike):
        return LoadedTask.stored(open_weights(task_or_run, best, ema), options, accelerator=accelerator)
    if not isinstance(task_or_run, Task):
        kind = type(task_or_run).__name__
        raise InputError(f"{kind} is neither a Task nor a run. Subclass Task, or use Supervised(model, loss_fn).")
    if best or ema:
        raise InputError("best and ema choose among a run's weights. Give the run, or load(run, task, ...) first.")
    return LoadedTask.in_memory(task_or_run, options, accelerator)


def _stored_settings(manifest: Manifest) -> JsonObject:
    """Only what a pass uses is read, so that nothing else needs to be importable."""
    values = {key: manifest.config[key] for key in _STORED_KEYS if key in manifest.config}
    if values.get("precision") == "fp16" and not torch.cuda.is_available():
        values["precision"] = "fp32"
    return copy.deepcopy(values | {"task": configured_task(manifest) or manifest.task, "steps": 1})


def _check_overrides(config: TrainConfig, options: JsonObject, trusts_data: bool) -> None:
    """A checkpoint's own arguments are taken as they are, but those that the user typed must have the right type."""
    for key in ("task", "val_data"):
        spec = getattr(config, key)
        typed = {option.split(".")[-1] for option in options if option.startswith(f"{key}.")}
        if typed and is_spec(spec) and "class_path" not in typed and key not in options:
            arguments = spec.get("init_args") or {}
            given = {name: value for name, value in arguments.items() if name in typed}
            cls = import_class(spec["class_path"], key, trusted=trusts_data and key == "val_data")
            check_arguments(cls, given, key, supplied=list(arguments.keys() - typed))
