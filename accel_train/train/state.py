"""TrainState: the parts that a checkpoint holds, put together for a new run or from a checkpoint."""

from __future__ import annotations

import dataclasses
import math
import shlex
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from accel_train.checkpoint.encoding import decode, encode
from accel_train.checkpoint.format import EXTRA, Contents
from accel_train.checkpoint.manifest import Manifest
from accel_train.config import changes
from accel_train.config.describing import JsonObject, describe
from accel_train.config.optimizers import MAIN
from accel_train.config.settings import TrainConfig
from accel_train.data.clock import Clock
from accel_train.data.collating import MicroBatch
from accel_train.data.datasets import Collate, IndexedDataset, describe_dataset, is_stream
from accel_train.data.hooks import shares_hooks
from accel_train.data.seeds import derive_seed, seed_all
from accel_train.data.source import MAX_UNREAD_STEPS, DataSource
from accel_train.errors import InputError
from accel_train.optim.scheduling import Schedules, groups_table
from accel_train.runtime.console import warn_once
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.names import named_parameters
from accel_train.task import Task
from accel_train.train.engine import Engine
from accel_train.train.memory import find_micro_batch_size
from accel_train.train.metrics import MetricBuffer, PhaseResult
from accel_train.train.model_selection import BestScores, EarlyStopping
from accel_train.train.origins import origin_of
from accel_train.train.phases import Phase
from accel_train.train.setup import prepare_task
from accel_train.train.validation import Validation

_DECIDE_LR_SCALES = ("layer_decay", "layers", "lr_scales", "trainable")


class TrainState:
    """The step number, the Engine, the data, the log's sums and the scores. Every process has one.

    Building one makes the Task ready to train, restores `saved` if it is given, and prints the run's first lines. In
    `config`, the precision and the micro-batch size are then resolved. `val_sets` goes by the prefix of its keys.
    `lane_size` is that of a stored run which is taken again from step 0.
    """

    def __init__(
        self,
        task: Task,
        train_data: Any,
        val_sets: dict[str, IndexedDataset],
        config: TrainConfig,
        distributed: Distributed,
        collate: Collate | None,
        saved: Contents | None,
        *,
        suggests_replay: bool = True,
        lane_size: int = 0,
    ) -> None:
        _refuse_shared_hooks(train_data, val_sets)
        manifest = saved.manifest if saved else Manifest(step=0)
        self.step = manifest.step  # the number of finished steps
        self.is_intact = True  # whether what is in memory is exactly the state of that step, and so may be saved
        self.samples = None if is_stream(train_data) else len(train_data)  # in an epoch
        self.owes_evaluation = manifest.owes_evaluation and bool(val_sets)  # of this step
        self.wandb_id = manifest.wandb_id
        notes: list[str] = []

        self._frozen = prepare_task(task, config, distributed, saved, notes)
        self._origin = manifest.origin if saved else origin_of(task)
        if self._origin and not saved:
            notes.append(
                f"this Task is not new: it starts from the weights of step {self._origin.step} of {self._origin.run}. "
                "To start afresh, build its networks again."
            )
        task.scheduled.clear()
        task.scheduled.fill(Schedules(config.schedules, config, Clock(config, self.samples)).at(0), distributed.device)
        self.config = config = _resolved(config, task, train_data, distributed, collate, manifest)

        self.data = DataSource(train_data, config, distributed, collate)
        data_state = decode(manifest.data_state, saved.tensors[EXTRA]) if saved else {"lane_size": lane_size}
        self.data.load_state_dict(data_state, self.step)
        self.clock = Clock(config, self.samples, self.data.plan.layout)
        self.total_steps = self.clock.total_steps
        notes += self.data.notes

        trainable = [name for name, parameter in named_parameters(task).items() if parameter.requires_grad]
        self.settings = changes.settings(config, task, self.data.identity(), trainable)  # for a resume to compare
        changed = distributed.on_main(lambda: changes.check(manifest.settings, self.settings, config, task))

        self._lr_scales = manifest.lr_scales
        if any(manifest.settings.get(key) != self.settings[key] for key in _DECIDE_LR_SCALES):
            self._lr_scales = {}
        if self._lr_scales:
            config = dataclasses.replace(config, layer_decay=None, lr_scales=self._lr_scales)
            notes.append("an earlier release began this run, so it keeps the LR scales that layer_decay gave it then")
        self.engine = engine = Engine(task, config, distributed, self.data.plan, self.clock, self.data.has_own_collate)
        if saved:
            engine.load_state_dict(saved, has_same_settings=bool(manifest.settings) and not changed)
        else:
            engine.rebuild()
        self.validation = Validation(engine, val_sets, self.data.options)
        self.best = BestScores()  # until `load_scores`
        self.early_stopping = EarlyStopping(config)
        self.early_stopping.load_state_dict(vars(manifest))
        self.metrics = MetricBuffer(
            [phase.name for phase in engine.phases],
            distributed,
            train_data,
            config.max_nonfinite_steps,
            self._how_to_replay if suggests_replay else lambda step: "",
        )
        self.metrics.load_state_dict(vars(manifest))
        self.set_schedules_back()

        scales = {group.get("lr_scale", 1) for each in engine.optimizers for group in each.inner.param_groups}
        groups = [groups_table(engine.optimizers, task)] if config.optimizers or scales - {1} else []
        warnings = [f"warning: {text}" for text in engine.warnings]
        distributed.say("\n".join([self.headline(), *groups, *notes, *changed, *warnings]))

    @property
    def is_finished(self) -> bool:
        """Whether the run is at its last step, or has ended early."""
        return self.step >= self.total_steps or self.early_stopping.has_stopped

    @property
    def last_step(self) -> int:
        """Where this start of the run stops."""
        if self.early_stopping.has_stopped:
            return self.step
        return min(self.total_steps, self.config.stop_after or self.total_steps)

    def is_due(self, every: int | None, every_epochs: float | None = None) -> bool:
        """Whether this step ends such an interval, as the last step does. An epoch ends with its last sample."""
        if self.step == self.total_steps or (every is not None and self.step % every == 0):
            return True
        return every_epochs is not None and self.clock.ends_epochs(self.step, every_epochs)

    def take_step(
        self, batch: Iterable[MicroBatch], on_gradients: Callable[[Phase], None] | None = None
    ) -> list[PhaseResult]:
        """Train on the batch that follows `step`."""
        config = self.config
        results = self.engine.step(batch, self.step, self.early_stopping.lr_factor(self.step), on_gradients)
        self.step += 1
        self.metrics.add(self.step, results)
        self.owes_evaluation = bool(self.validation.sets) and self.is_due(config.eval_every, config.eval_every_epochs)
        if len(self.metrics) >= MAX_UNREAD_STEPS:
            self.metrics.flush()
        return results

    def hand_over(self) -> int:
        """The step, for the user's loop. What that draws is the same on every process, and after a resume."""
        seed_all(derive_seed(self.config.seed, "between", self.step), self.engine.distributed.device)
        return self.step

    def record_scores(self, metrics: dict[str, float]) -> bool:
        """Note the evaluation of this step. Returns whether it is the best so far."""
        best_before, score = self.best.current, self.best.score(self.step, metrics)
        is_best = self.best.note(score)
        if news := self.early_stopping.note(self.step, score, best_before, is_last=self.step >= self.total_steps):
            self.engine.distributed.say(news)
        self.owes_evaluation = False
        return is_best

    def rewind(self, good_step: int) -> None:
        """Go back to the last step that was applied, from the skipped ones after it."""
        self.step, self.owes_evaluation = good_step, False
        self.engine.task.scheduled.step = good_step
        self.best.forget_after(good_step)
        self.early_stopping.forget_after(good_step)
        self.set_schedules_back()

    def set_schedules_back(self) -> None:
        """Give the scheduled values those of the last finished step, which evaluation and checkpoints see."""
        step = max(self.step - 1, 0)
        self.engine.schedule(step, self.early_stopping.lr_factor(step))

    def state_dict(self) -> Contents:
        """All that a checkpoint holds: each part's own entries. Its tensors are the live ones."""
        entries = self.metrics.state_dict() | self.best.state_dict() | self.early_stopping.state_dict()
        contents = self.engine.state_dict(self.step)
        manifest = dataclasses.replace(
            contents.manifest,
            **entries | self._frozen._asdict(),
            data_state=encode(self.data.state_dict(self.step), "$data", contents.tensors[EXTRA]),
            config=self.stored_config(),
            settings=self.settings,
            origin=self._origin,
            lr_scales=self._lr_scales,
            wandb_id=self.wandb_id,
            owes_evaluation=self.owes_evaluation,
        )
        return dataclasses.replace(contents, manifest=manifest)

    def load_scores(self, saved: Manifest | None, kept_steps: list[int]) -> None:
        """Take up a checkpoint's best scores, of which those count that have the config's rule and a checkpoint."""
        self.best = BestScores(self.validation.best_rule())
        if saved is not None:
            self.best.load_state_dict(vars(saved), kept_steps)
            if (earlier := saved.best) is not None and earlier in self.best.former:
                self.engine.distributed.warn(
                    f"best_metric, best_mode or val_data has changed, so {earlier.metric} {earlier.value:.4g} of step "
                    f"{earlier.step} no longer counts as the best. Its checkpoint is kept."
                )

    def stored_config(self) -> JsonObject:
        """Enough to repeat the run. Where to stop and what may change were said of one start only."""
        config = describe(self.config)
        return config | {"stop_after": None, "allow_changes": False, "task": config["task"] or self.settings["task"]}

    def described(self) -> JsonObject:
        """The stored config for people to read, with the run's origin and the datasets that were built in Python."""
        config = self.stored_config()
        sets = {prefix.removeprefix("val/"): describe_dataset(each) for prefix, each in self.validation.sets.items()}
        config["train_data"] = config["train_data"] or describe_dataset(self.data.dataset)
        config["val_data"] = config["val_data"] or (sets["val"] if list(sets) == ["val"] else sets or None)
        del config["wandb"]
        return config | ({"origin": {"run": self._origin.run, "step": self._origin.step}} if self._origin else {})

    def headline(self) -> str:
        """The device, processes, precision and batch arithmetic."""
        distributed, batch_size, size = self.engine.distributed, self.config.batch_size, self.data.plan.micro_batch_size
        count, (full, rest) = distributed.world_size, divmod(batch_size, size)
        where = f"{distributed.device.type}, {count} {'process' if count == 1 else 'processes'}"
        if rest == 0 and full % count == 0:
            split = f"{count} x {full // count} x micro-batch {size} (processes x accumulation x size)"
        else:
            split = f"{full} x micro-batch {size}" + (f" + {rest}" if rest else "")
        if (idle := count - self.data.plan.micro_batches) > 0:
            split += f", which leaves {idle} processes idle"
        length = f"{self.total_steps:,} steps"
        if self.samples is not None:
            length += f", {self.clock.axes(self.total_steps)['epoch']:.4g} epochs of {self.samples:,} samples"
        return (
            f"{type(self.engine.task).__name__} on {where}{' (FSDP2)' * distributed.is_sharded}, "
            f"{distributed.precision}: batch {batch_size} = {split}; {length}"
        )

    def report(self) -> dict[str, float]:
        """The log's row for the steps since the last report.

        The user's terms and schedules keep their keys. A figure of ours whose key they have taken moves aside.
        """
        engine = self.engine
        self.metrics.flush()
        reports = {phase.name: self.metrics.report(phase.name) for phase in engine.phases}
        figures = [("phases", _under(phase, terms)) for phase, (terms, _) in reports.items()]
        figures += [("schedules", engine.scheduled)]
        figures += [("trainer", _under(phase, ours)) for phase, (_, ours) in reports.items()]
        for optimizer in (optimizer for optimizer in engine.optimizers if optimizer.has_started):
            name, values = optimizer.settings.name, optimizer.values
            own = {field: value for field, value in values.items() if name != MAIN or field not in engine.scheduled}
            figures += [("trainer", _under(name, own))]
        figures += [("trainer", self.data.figures(self.step) | {"samples": self.clock.layout.position(self.step)})]
        row: dict[str, float] = {}
        for aside, values in figures:
            for name, value in values.items():
                key = f"train/{name}"
                if key in row:
                    key = f"{aside}/{name}"
                    if engine.distributed.is_main:
                        warn_once(f"train/{name} is the Task's own, so the run's {name} is logged as {key}")
                row[key] = value
        self.metrics.reset()
        return row

    def _how_to_replay(self, step: int) -> str:
        command = f"accel-train replay {shlex.quote(str(self.config.run_dir))} --step {step}"
        if self.config.train_data is None:  # it was built in Python
            return f"To see why, call trainer.replay({step}), or with --config FILE run: {command}"
        return f"To see why, run: {command}"


def _resolved(
    config: TrainConfig, task: Task, dataset: Any, distributed: Distributed, collate: Collate | None, saved: Manifest
) -> TrainConfig:
    """Settle what the config left open. A run keeps its micro-batch size, as the noise depends on it."""
    size = math.ceil(config.batch_size / distributed.world_size)
    if isinstance(config.micro_batch_size, int):
        size = min(config.micro_batch_size, config.batch_size)
    elif saved.settings.get("batch_size") == config.batch_size:
        size = saved.settings["micro_batch_size"]
    elif config.micro_batch_size == "auto":
        size = find_micro_batch_size(task, dataset, config, distributed, collate, at_most=size)
    allowed = config.allow_changes
    if saved.origin and saved.origin.step == saved.step and allowed is not True:  # a branch that has yet to move
        allowed = [*(allowed or ()), *saved.origin.changes]
    return dataclasses.replace(config, micro_batch_size=size, precision=distributed.precision, allow_changes=allowed)


def _refuse_shared_hooks(train_data: Any, val_sets: dict[str, IndexedDataset]) -> None:
    for name, dataset in val_sets.items():
        if shares_hooks(train_data, dataset):
            raise InputError(
                f"the {name} set shares an object with train_data whose set_epoch or set_step is called, so its scores "
                "would depend on how far training is, and on workers. Give it a dataset and a transform of its own."
            )


def _under(owner: str, values: Mapping[str, float]) -> dict[str, float]:
    """The main phase and the main optimizer have no part in their keys."""
    return {name if owner == MAIN else f"{owner}/{name}": value for name, value in values.items()}
