"""The settings of a run. The text under each field is its help on the command line."""

from __future__ import annotations

import math
import os
import re
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from accel_train.config.describing import JsonObject
from accel_train.config.files import ALTERNATIVES, override, read_config
from accel_train.config.optimizers import INHERITED, MAIN, OptimizerSettings, checked_entry, optimizer_spec
from accel_train.config.specs import check_arguments, convert
from accel_train.errors import InputError, suggest
from accel_train.schedules import ScheduleLike

MAX_SKIPPED_STEPS = 100_000


@dataclass
class WeightSource:
    """One entry of the config's `load_weights`: the arguments of the function of that name."""

    path: str
    into: str = ""
    prefix: str = ""
    include: list[str] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)
    rename: dict[str, str] = field(default_factory=dict)
    strict: bool = True
    freeze: bool = False
    copy: bool = True


@dataclass
class WandbOptions:
    """The config's `wandb`: `upload_best`, and `wandb.init`'s arguments. What is left out comes from WANDB_*."""

    project: str | None = None
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    tags: list[str] | None = None
    mode: Literal["online", "offline", "disabled"] | None = None
    upload_best: bool = False
    config: Any = None
    notes: str | None = None
    job_type: str | None = None
    id: str | None = None
    dir: Path | None = None
    resume: bool | str | None = None
    resume_from: str | None = None
    fork_from: str | None = None
    reinit: bool | str | None = None
    force: bool | None = None
    anonymous: str | None = None
    save_code: bool | None = None
    tensorboard: bool | None = None
    sync_tensorboard: bool | None = None
    monitor_gym: bool | None = None
    allow_val_change: bool | None = None
    config_include_keys: list[str] | None = None
    config_exclude_keys: list[str] | None = None
    settings: Any = None

    def __post_init__(self) -> None:
        if hasattr(self.settings, "model_fields_set"):  # a wandb.Settings
            self.settings = {key: getattr(self.settings, key) for key in sorted(self.settings.model_fields_set)}
        if self.settings and "api_key" in self.settings:
            raise InputError("wandb.settings.api_key would be stored with the run. Set WANDB_API_KEY instead.")
        if hasattr(self.config, "__dict__") and not isinstance(self.config, Mapping):  # such as argparse's
            self.config = dict(vars(self.config))


@dataclass
class Fsdp:
    """The config's `fsdp`. Each module that matches is a unit, and each group of so many processes holds one copy."""

    modules: list[str] = field(default_factory=list)
    group_size: int | None = None

    def __post_init__(self) -> None:
        if self.group_size is not None and self.group_size < 1:
            raise InputError(f"fsdp.group_size must be 1 or more, not {self.group_size}")


@dataclass
class Plateau:
    """The config's `plateau`: after `patience` evaluations with no better score, multiply the LR by `factor`."""

    patience: int
    factor: float = 0.1

    def __post_init__(self) -> None:
        if self.patience < 1 or not 0 < self.factor < 1:
            raise InputError(f"plateau needs a patience of 1 or more and a factor between 0 and 1, not {vars(self)}")


@dataclass(kw_only=True)
class TrainConfig:
    """How to train. A step is one optimizer update, and a batch is all of its samples, over all processes.

    The arguments are the fields below, all by keyword, and exactly one of `steps` and `epochs` is needed. They are
    checked and converted at once. docs/configuration.md lists them.

    Example:
        >>> import accel_train as at
        >>> config = at.TrainConfig(epochs=10, batch_size=256, micro_batch_size=64, lr=at.Cosine(3e-4, warmup_epochs=1))
        >>> config.total_steps(samples=50_000)
        1954
    """

    task: dict[str, Any] | None = None
    """In a config file, the Task: {class_path: ..., init_args: {...}}."""
    train_data: dict[str, Any] | None = None
    """In a config file, the training dataset, in the same form."""
    val_data: dict[str, Any] | None = None
    """In a config file, the evaluation dataset, or several by name."""
    run_dir: Path | str | None = None
    """The run's folder, or an fsspec URL. A run that is there is continued. Default: a fresh folder under runs/."""
    steps: int | None = None
    """The length of the run, in optimizer updates."""
    epochs: float | None = None
    """The length in passes over the data, in place of steps. Rounded up to a whole step."""
    batch_size: int = 32
    """Samples per step, over all processes."""
    micro_batch_size: int | Literal["auto"] | None = None
    """Samples per forward pass; auto finds the largest that fits. Default: batch_size / processes."""
    seed: int = 0
    """Decides data order and all noise, and on the command line the initial weights."""

    skip_steps: Any = field(default_factory=list)
    """Steps, counted from 1 as in the log, whose batches are passed over: numbers, and ranges such as 100-120."""
    max_unreadable_samples: int = 0
    """How many distinct training samples may fail to load, and be replaced by others."""
    stream_splits: Literal["none", "processes", "workers", "both"] | None = None
    """Among whom an iterable dataset divides its samples by itself. Needed where its library does not say."""

    optimizer: Any = "torch.optim.AdamW"
    """Any torch optimizer: a name, {class_path, init_args}, or in Python a class or a function of the groups."""
    closure: bool = False
    """Give the optimizer's step a closure that computes the batch's loss and gradient again, as SAM needs."""
    lr: ScheduleLike = 1e-3
    """The learning rate: a number or a schedule."""
    lr_reference_batch_size: int | None = None
    """If set, the learning rate is multiplied by batch_size / this."""
    weight_decay: ScheduleLike = 0.0
    """A number or a schedule. Biases and 1-D tensors are exempt."""
    schedules: dict[str, ScheduleLike] = field(default_factory=dict)
    """Further scheduled values: optimizer fields (beta1, momentum), or names that the Task reads."""
    optimizers: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Further optimizers by name. Each has `parameters` (patterns), and may have phase, every, start_step, closure,
    and its own optimizer, lr, weight_decay, schedules and clip_norm."""
    plateau: Plateau | None = None
    """{patience, factor}: multiply every learning rate after that many evaluations with no better best_metric."""
    ema: ScheduleLike | None = None
    """Keep a moving average of what trains, with this momentum or schedule of one, and score it too."""
    no_decay: list[str] = field(default_factory=list)
    """Patterns of further parameters without weight decay."""
    layer_decay: float | None = None
    """Each layer's learning rate is this times that of the layer after it."""
    layers: list[str] = field(default_factory=list)
    """Patterns of the backbone's blocks, from input to output, where layer_decay cannot tell them."""
    lr_scales: dict[str, float] = field(default_factory=dict)
    """Factors on the learning rate, by pattern."""
    weight_decay_scales: dict[str, float] = field(default_factory=dict)
    """Factors on the weight decay, by pattern. They override the exemptions, so {"*": 1} decays everything."""
    clip_norm: float | None = None
    """The largest L2 norm of a step's gradient."""
    freeze: list[str] = field(default_factory=list)
    """Patterns of parameters to freeze, or the Task's presets."""
    unfreeze: dict[str, int] = field(default_factory=dict)
    """By pattern: those parameters are frozen, with their BatchNorm, for that many steps. The last match wins."""
    update_frozen_statistics: bool = False
    """Let frozen BatchNorm layers go on using and updating batch statistics."""
    local_buffers: list[str] = field(default_factory=list)
    """Patterns of buffers that may differ between processes. The main one's are kept. Norm layers need no entry."""
    load_weights: str | WeightSource | list[str | WeightSource] | None = None
    """Weights to start from: a path or Hub name, a mapping of load_weights' arguments, or a list of those."""

    precision: Literal["fp32", "bf16", "fp16"] | None = None
    """fp32, bf16 or fp16. Default: the launcher's --mixed_precision, or fp32."""
    tf32: bool = True
    """Allow TensorFloat-32 in float32 matrix products and convolutions on a GPU."""
    deterministic: bool = False
    """Use torch's deterministic kernels, which may be slower. An operator that has none raises an error."""
    compile: bool | str | None = None
    """Compile predict, and the loss of an unsplit batch: true, or a torch.compile backend. Default: the launcher's."""
    cuda_graph: bool = False
    """Replay the forward and backward passes as a CUDA graph."""
    channels_last: bool = False
    """Keep 4-D weights and float inputs in channels-last memory format."""
    activation_checkpointing: bool | list[str] = False
    """Recompute activations in the backward pass: true for every block, or patterns of modules."""
    fsdp: bool | Fsdp = False
    """Shard the weights with FSDP2: true for every block over all processes, or {modules, group_size}."""
    workers: int = 0
    """Loader processes for each training process."""
    profile: bool = False
    """Write a torch.profiler trace of a few steps into the run's folder."""

    log_every: int = 50
    """Steps between reports, each of which waits for the device."""
    eval_every: int | None = None
    """Steps between evaluations. The last step always logs, evaluates and saves."""
    eval_every_epochs: float | None = None
    """Epochs between evaluations, in place of eval_every."""
    eval_at_start: bool = False
    """Also evaluate before the first step."""
    eval_batch_size: int | None = None
    """Samples per forward pass in evaluation. Default: the micro-batch size."""
    group_by: str | None = None
    """A column of `evaluate`, or an entry of the batch, such as a category, whose groups are scored too."""
    save_every: int | None = 1000
    """Steps between checkpoints."""
    save_every_epochs: float | None = None
    """Also save whenever this many more epochs have been done."""
    save_every_minutes: float | None = None
    """Also save when this much time has passed since the last checkpoint."""
    save_frozen: bool = True
    """If false, checkpoints leave out the tensors that have not changed since step 0, and keep their hashes."""
    keep: int | None = 3
    """How many of the newest checkpoints to keep; null keeps all."""
    keep_every: int | None = None
    """Also save, and keep for good, at every multiple of this step."""
    best_metric: str | None = None
    """Also save, and keep, the checkpoint with the best value of this key, such as val/iou."""
    best_mode: Literal["min", "max"] | None = None
    """Whether best_metric should be low (min) or high (max). It can be left out for a loss."""
    patience: int | None = None
    """End the run for good after this many evaluations with no better best_metric."""
    stop_after: int | None = None
    """Save and stop after this step. Schedules are unchanged, and the run can be continued."""
    max_nonfinite_steps: int = 5
    """Stop when this many steps in a row were skipped for a NaN or infinity; 1 stops at the first."""
    allow_changes: bool | list[str] = False
    """Continue a run although settings that alter its mathematics differ: true, or the keys that may."""
    wandb: bool | str | WandbOptions = False
    """Log to W&B: true, a project name, or a mapping of upload_best and the arguments of wandb.init."""
    tensorboard: bool = False
    """Log to TensorBoard, under the run's folder."""

    def __post_init__(self) -> None:
        self.skip_steps = _listed_steps(self.skip_steps)
        for name, hint in _TYPES.items():
            if name != "optimizer":
                setattr(self, name, convert(getattr(self, name), hint, name))
        self.optimizer = optimizer_spec(self.optimizer, "optimizer")
        self.optimizers = {name: checked_entry(name, entry) for name, entry in self.optimizers.items()}
        self._check_ranges()
        if (self.steps is None) == (self.epochs is None):
            raise InputError("give the length of the run as exactly one of steps and epochs")
        for name in self.schedules.keys() & {"lr", "weight_decay"}:
            raise InputError(f"schedules.{name} has a key of its own: set {name} at the top level")
        if isinstance(self.ema, float) and self.ema >= 1:
            raise InputError(f"ema is a momentum below 1, such as 0.999, not {self.ema}")
        for pattern in (pattern for pattern, step in self.unfreeze.items() if step < 0):
            raise InputError(f"unfreeze: {pattern} needs a number of steps, 0 or more, not {self.unfreeze[pattern]}")
        if self.eval_every and self.eval_every_epochs:
            raise InputError("give the interval between evaluations once, not as eval_every and eval_every_epochs")
        self._check_best_metric()

    def _check_best_metric(self) -> None:
        for key in ("patience", "plateau"):
            if getattr(self, key) and not (self.best_metric and (self.eval_every or self.eval_every_epochs)):
                raise InputError(f"{key} counts evaluations with no better score: set best_metric and eval_every too")
        if self.best_metric and not self.best_mode and not self.best_metric.endswith(("loss", "loss_ema")):
            raise InputError(f"set best_mode to min or max, to say which end of {self.best_metric} is better")
        if isinstance(self.wandb, WandbOptions) and self.wandb.upload_best and not self.best_metric:
            raise InputError("wandb.upload_best needs best_metric, to know which weights are best")

    def _check_ranges(self) -> None:
        may_be_zero = ("lr", "weight_decay", "workers", "max_unreadable_samples")
        for name, value in vars(self).items():
            if name == "seed" or isinstance(value, bool) or not isinstance(value, int | float):
                continue
            if not math.isfinite(value) or value < 0 or (value == 0 and name not in may_be_zero):
                optional = "None" in str(TrainConfig.__annotations__[name])
                remedy = ". Set it to null (None in Python) to do without." if optional else ""
                wanted = "0 or more" if name in may_be_zero else "positive"
                raise InputError(f"{name} must be {wanted} and finite, not {value}{remedy}")

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], **overrides: Any) -> TrainConfig:
        """The config in a YAML file or a run's folder, or the bundled one of that name, with some keys replaced."""
        return config_from(override(read_config(os.fspath(path)), overrides))

    def total_steps(self, samples: int | None) -> int:
        """The length of a run on a dataset of this size. A stream has none."""
        if self.steps is not None:
            return self.steps
        if samples is None:
            raise InputError(
                "train_data is only iterable, so the length of an epoch is unknown. Give steps, not epochs."
            )
        return max(1, math.ceil(round((self.epochs or 0) * samples / self.batch_size, 6)))


_TYPES = typing.get_type_hints(TrainConfig)


def _listed_steps(given: object) -> list[int]:
    steps: set[int] = set()
    for item in given if isinstance(given, list | tuple | set | range) else [] if given is None else [given]:
        ends = re.fullmatch(r"([0-9]+) ?- ?([0-9]+)", item) if isinstance(item, str) else None
        first, last = map(int, ends.groups()) if ends else [convert(item, int, "skip_steps")] * 2
        if not 1 <= first <= last or len(steps) + last - first >= MAX_SKIPPED_STEPS:
            raise InputError(f"skip_steps takes up to {MAX_SKIPPED_STEPS:,} steps, counted from 1, and not {item}")
        steps.update(range(first, last + 1))
    return sorted(steps)


def changed(config: TrainConfig, changes: Mapping[str, Any]) -> TrainConfig:
    """A copy with other values for some keys. As on the command line, `steps` replaces `epochs`."""
    for key in changes.keys() - vars(config).keys():
        raise InputError(f"unknown key {key}. {suggest(key, vars(config))}")
    replaced: JsonObject = {key: None for keys in ALTERNATIVES if changes.keys() & keys for key in keys}
    return replace(config, **replaced | dict(changes))


def every_optimizer(config: TrainConfig) -> list[OptimizerSettings]:
    """The top-level one, and then each entry of `optimizers` with what it inherits."""
    top = OptimizerSettings(name=MAIN, parameters=[], **{key: getattr(config, key) for key in INHERITED})
    return [
        replace(top, closure=config.closure),
        *(replace(top, name=name, **entry) for name, entry in config.optimizers.items()),
    ]


def weight_sources(config: TrainConfig) -> list[WeightSource]:
    """The config's `load_weights`, whichever of its forms it has."""
    entries = config.load_weights if isinstance(config.load_weights, list) else [config.load_weights]
    return [entry if isinstance(entry, WeightSource) else WeightSource(entry) for entry in entries if entry]


def config_from(values: Mapping[str, Any], *, trusted: bool = True) -> TrainConfig:
    """A TrainConfig from a config file's values, with a suggestion for a misspelt key."""
    values = dict(values)
    specs = {"optimizer": values.pop("optimizer")} if "optimizer" in values else {}  # not to be built yet
    for key in ("task", "train_data", "val_data"):
        if isinstance(values.get(key), str):
            values[key] = {"class_path": values[key]}
    return TrainConfig(**check_arguments(TrainConfig, values, "", trusted=trusted), **specs)
