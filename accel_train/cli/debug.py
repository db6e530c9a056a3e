"""`check`, `tune`, `replay` and `branch`: the commands that take steps on a copy of the Task."""

from __future__ import annotations

import contextlib
import dataclasses
import json as json_module
import math
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from accel_train.checkpoint.opening import folder_to_read
from accel_train.cli.train import build_trainer
from accel_train.config.describing import JsonObject, describe
from accel_train.config.files import override, read_config
from accel_train.config.settings import TrainConfig, config_from
from accel_train.debug import branch as branching
from accel_train.debug import check as checking
from accel_train.debug import replay as replaying
from accel_train.debug import tune as tuning
from accel_train.debug.sandbox import Sandbox
from accel_train.errors import InputError, RunError
from accel_train.from_config import build_from
from accel_train.runtime.console import show
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.nested import map_leaves
from accel_train.runtime.stores import shown

T = TypeVar("T")


def check(config: str, options: JsonObject) -> None:
    if not (findings := _show_trial(checking.check, config, options)):
        raise RunError(f"these checks failed: {', '.join(findings.failed)}")


def tune(config: str, options: JsonObject) -> None:
    _show_trial(tuning.tune, config, options)


def _show_trial(trial: Callable[[Sandbox], T], config: str, options: JsonObject) -> T:
    """Run it on a config's Task, with nothing but its result on stdout."""
    with contextlib.redirect_stdout(sys.stderr):
        sandbox = _sandbox(config_from(override(read_config(config), options)))
        result = trial(sandbox)
    if sandbox.distributed.is_main:
        show(result)
    sandbox.distributed.leave()
    return result


def replay(run: str, step: int, json: bool, save_batch: str | None, config: str | None, options: JsonObject) -> None:
    with contextlib.redirect_stdout(sys.stderr):
        sandbox = _sandbox(config_from(override(_values_of(run, config), options)))
        account = replaying.replay(sandbox, step, None if save_batch is None else Path(save_batch).expanduser())
    if sandbox.distributed.is_main:
        show(json_module.dumps(map_leaves(_finite_or_none, dataclasses.asdict(account))) if json else account)
    sandbox.distributed.leave()


def branch(run: str, new: str, step: int, config: str | None, options: JsonObject) -> None:
    if "run_dir" in options:
        raise InputError("the branch's run_dir is NEW. Leave --run_dir out.")
    with contextlib.redirect_stdout(sys.stderr):
        sandbox = _sandbox(config_from(_values_of(run, config)))
        changed = config_from(override(describe(sandbox.config), options | {"run_dir": new}))
        branching.branch(sandbox, step, changed)
    if sandbox.distributed.is_main:
        show(f"{shown(new)} stands at step {step}. To go on: accel-train train {shlex.quote(shown(new))}")
    sandbox.distributed.leave()


def _values_of(run: str, config: str | None) -> JsonObject:
    folder = folder_to_read(run)
    folder.refresh()
    if config is None and not folder.config_file.is_file():
        raise InputError(f"{folder} has no config.yaml. Give the folder of a run, or --config FILE.")
    values = read_config(config or str(folder.config_file))
    if values.get("train_data") is None:
        raise InputError(
            f"{folder} was trained from Python. Give --config FILE, or call the Trainer's method of this name."
        )
    return values | {"run_dir": run}


def _sandbox(settings: TrainConfig) -> Sandbox:
    """Each Task is built anew, as `train` would build it."""
    sandbox = build_trainer(settings, Distributed(precision=settings.precision, shards=bool(settings.fsdp)))._sandbox()
    return dataclasses.replace(sandbox, new_task=lambda _: build_from(settings, "task").value)


def _finite_or_none(value: object) -> object:
    return None if isinstance(value, float) and not math.isfinite(value) else value
