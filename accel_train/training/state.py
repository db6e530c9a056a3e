"""A Task made ready to train: its wrappers, optimizer and step, and their state going into and out of checkpoints."""

from __future__ import annotations

import copy
import os
from typing import Any

from torch.nn import SyncBatchNorm

from accel_train.checkpoint.format import Contents
from accel_train.checkpoint.state import collect, restore_module, restore_optimizer
from accel_train.config import changes
from accel_train.config.settings import TrainConfig
from accel_train.config.specs import describe
from accel_train.data.order import Plan
from accel_train.errors import InputError, abridged
from accel_train.evaluation.scores import Evaluator
from accel_train.optim.scheduling import Optimization
from accel_train.runtime.names import is_sharded, named_parameters
from accel_train.runtime.processes import Processes
from accel_train.task import Task
from accel_train.training import preparation
from accel_train.training.ledger import Ledger
from accel_train.training.step import Step, reshard


class Engine:
    """Built on every process, from the start of a run or from its checkpoint `saved`."""

    def __init__(
        self, task: Task, data: Any, config: TrainConfig, processes: Processes, saved: Contents | None
    ) -> None:
        self.task, self.processes, self.samples = task, processes, len(data)
        self.given = config
        self.config = config = copy.copy(config)
        self.notes: list[str] = []  # for the user, after the headline
        manifest = saved.manifest if saved else {}
        if any(map(is_sharded, task.parameters())):
            raise InputError("this Task is already sharded. Build a new one: the run continues from its checkpoint.")
        if os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true" and not processes.is_sharded:
            self.notes.append("warning: Accelerate shards only across GPUs, so this run is not sharded")
        if saved:
            self._frozen_by_load = manifest.get("frozen_by_load", [])
        else:
            self._frozen_by_load = processes.main_first(
                lambda: preparation.load_starting_weights(task, config, self.notes)
            )
        preparation.apply_freezing(task, config, self._frozen_by_load)
        preparation.place(task, config, processes)
        task.train()
        self.optimization = Optimization(task, config, self.samples, processes.device)
        self.optimization.schedule(0)

        config.precision = processes.precision  # type: ignore[assignment]
        size = self._micro_batch_size(data, manifest.get("settings", {}))
        config.micro_batch_size = size = min(size, config.batch_size)
        self._trainable = [name for name, p in named_parameters(task).items() if p.requires_grad]
        self.settings = changes.settings(config, task, self.samples, self._trainable)
        self.changes = changes.check(manifest.get("settings", {}), self.settings, config) if saved else []
        if saved:
            restore_module(saved, task)

        if processes.is_sharded:
            preparation.synchronize_weights(task, processes)
        self.model = preparation.wrap(task, config, processes)
        if processes.is_sharded:  # the parameters are new objects
            self.optimization = Optimization(task, config, self.samples, processes.device)
        self.step = Step(task, self.model, self.optimization, processes, config)
        self._flags = [parameter.requires_grad for parameter in self.step.all_parameters]
        self.ledger = Ledger(processes, data, self.step.has_counts, config.max_nonfinite_steps)
        ranks = processes.rank, processes.count, processes.is_sharded
        self.plan = Plan(config.seed, self.samples, config.batch_size, size, *ranks)
        if self.plan.micro_batches % processes.count and any(isinstance(m, SyncBatchNorm) for m in task.modules()):
            raise InputError(
                f"SyncBatchNorm needs all {processes.count} processes in each forward pass, but a step has "
                f"{self.plan.micro_batches} micro-batches. Choose a micro_batch_size that gives each the same number."
            )
        call = self._call_sharded if processes.is_sharded else None
        self.evaluator = Evaluator(
            task, processes, config.eval_batch_size or size, config.workers, config.channels_last, call
        )
        self.steps_done: int = manifest.get("step", 0)
        if saved:
            self._restore_progress(saved)
        self.optimization.schedule(max(self.steps_done - 1, 0))

    def _micro_batch_size(self, data: Any, saved: dict[str, Any]) -> int:
        """A size that the user left open is kept for the whole run, as the noise depends on it."""
        config = self.config
        if isinstance(config.micro_batch_size, int):
            return config.micro_batch_size
        if saved.get("batch_size") == config.batch_size:
            return saved["micro_batch_size"]
        if config.micro_batch_size == "auto":
            return preparation.find_micro_batch_size(self.task, data, config, self.processes)
        return -(-config.batch_size // self.processes.count)

    def _restore_progress(self, saved: Contents) -> None:
        manifest, optimizer = saved.manifest, self.optimization.optimizer
        kind = manifest.get("optimizer", {}).get("class")
        if kind == type(optimizer).__name__:
            unchanged = "settings" in manifest and not self.changes
            restore_optimizer(saved, self.task, optimizer, fields=unchanged)
        else:
            self.notes.append(
                f"warning: the checkpoint holds no state for {type(optimizer).__name__}: it starts afresh"
            )
        self.ledger.load(manifest.get("sums", {}))
        self.step.failures.fill_(min(self.ledger.failures, self.config.max_nonfinite_steps - 1))
        if (scaler := self.processes.accelerator.scaler) is not None and manifest.get("scaler"):
            scaler.load_state_dict(manifest["scaler"])
        self.notes += [f"continuing with a change: {change}" for change in self.changes]

    def _call_sharded(self, batch: Any, method: str) -> Any:
        result = self.model(batch, method).value
        reshard(self.model, self.processes)
        return result

    def check_frozen(self) -> None:
        """Neither DDP nor the optimizer would notice a change."""
        if [parameter.requires_grad for parameter in self.step.all_parameters] != self._flags:
            now = {name for name, p in named_parameters(self.task).items() if p.requires_grad}
            raise InputError(
                f"{abridged(sorted(now ^ set(self._trainable)))} were frozen or unfrozen during the run, but what is "
                "frozen is fixed for a run. Start the next stage as a new run, with load_weights."
            )

    def resolved_config(self) -> dict[str, Any]:
        """Enough to repeat the run. Where to stop and what may change were said of one start only."""
        once = {"stop_after": None, "allow_changes": False}
        return describe(self.config) | once | {"task": describe(self.config.task) or self.settings["task"]}

    def contents(self, **entries: Any) -> Contents:
        """The state after `steps_done` steps, which the ledger must have settled."""
        reshard(self.model, self.processes)
        contents = collect(self.task, self.optimization.optimizer, self.steps_done)
        scaler = self.processes.accelerator.scaler
        contents.manifest |= entries | {
            "config": self.resolved_config(),
            "settings": self.settings,
            "frozen_by_load": self._frozen_by_load,
            "scheduled": {name: self.optimization.values[name] for name in self.config.schedules},
            "sums": self.ledger.state(),
            "scaler": scaler.state_dict() if scaler is not None else None,
        }
        return contents

    def headline(self) -> str:
        """The device, processes, precision and batch arithmetic."""
        plan, count, total = self.plan, self.processes.count, self.optimization.total_steps
        whole, rest = divmod(plan.batch_size, plan.micro_batch_size)
        if rest or whole % count:
            batch = f"{whole} x micro-batch {plan.micro_batch_size}{f' + {rest}' if rest else ''}"
        else:
            batch = (
                f"{count} x {whole // count} x micro-batch {plan.micro_batch_size} (processes x accumulation x size)"
            )
        idle = f", which leaves {count - plan.micro_batches} processes idle" if plan.micro_batches < count else ""
        kind = " (FSDP2)" if self.processes.is_sharded else ""
        return (
            f"{type(self.task).__name__} on {self.processes.device.type}, {count} process{'es' * (count > 1)}{kind}, "
            f"{self.processes.precision}: batch {plan.batch_size} = {batch}{idle}; {total:,} steps, "
            f"{total * plan.batch_size / self.samples:.4g} epochs of {self.samples:,} samples"
        )
