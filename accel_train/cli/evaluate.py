"""`eval`: score a checkpoint."""

from __future__ import annotations

import contextlib
import csv
import sys
from pathlib import Path

import torch

from accel_train.checkpoint.manifest import Manifest
from accel_train.checkpoint.tasks import open_weights, rebuild_task, restore
from accel_train.cli.building import build_from
from accel_train.config.describing import JsonObject, is_spec
from accel_train.config.files import override, read_config
from accel_train.config.settings import TrainConfig, config_from
from accel_train.config.specs import check_arguments, import_class
from accel_train.data.datasets import named_sets
from accel_train.errors import InputError
from accel_train.evaluation.passes import Pass
from accel_train.evaluation.scores import Evaluation, Evaluator, SampleTable
from accel_train.reporting import history
from accel_train.runtime.console import say, text_table, warn
from accel_train.runtime.precision import tensor_float_32
from accel_train.runtime.processes import Processes

_USED_IN_EVALUATION = ("val_data", "seed", "precision", "tf32", "eval_batch_size", "micro_batch_size", "batch_size")


def evaluate(
    run: str, json: bool, best: bool, ema: bool, config: str | None, out: str | None, options: JsonObject
) -> None:
    contents = open_weights(run, best, ema)
    checkpoint = contents.path
    values = _stored_settings(contents.manifest) if config is None else read_config(config)
    settings = config_from(override(values, options))
    if settings.val_data is None:
        raise InputError(f"{run} names no val_data. Pass --config FILE, or --val_data.class_path and its arguments.")
    with contextlib.redirect_stdout(sys.stderr):
        processes = Processes(precision=settings.precision)
        if config is None:
            _check_overrides(settings, options)
            task = rebuild_task(settings.task, contents)
        else:
            task = build_from(settings, "task").value
        restore(contents, task.to(processes.device))
        is_named_by_user = config is not None or "val_data.class_path" in options or "val_data" in options
        val_data = processes.main_first(lambda: build_from(settings, "val_data", trusted=is_named_by_user).value)
        one_pass = Pass(processes, _batch_size(settings, contents.manifest), settings.workers)
        with processes.active(), tensor_float_32(settings.tf32, processes.device):
            evaluation = Evaluator(task, one_pass, None, settings.eval_batch_size or settings.batch_size).run(
                named_sets(val_data, processes)
            )
    if processes.is_main:
        _print_scores(contents.manifest.step, evaluation, json)
        _write_tables(evaluation, checkpoint, out)
    processes.leave()


def _stored_settings(manifest: Manifest) -> JsonObject:
    """Only what evaluation uses is read, so that nothing else needs to be importable."""
    values = {key: manifest.config[key] for key in _USED_IN_EVALUATION if key in manifest.config}
    if values.get("precision") == "fp16" and not torch.cuda.is_available():
        values["precision"] = "fp32"
    return values | {"task": manifest.task, "steps": 1}


def _batch_size(config: TrainConfig, manifest: Manifest) -> int:
    sizes = config.eval_batch_size, config.micro_batch_size, manifest.config.get("micro_batch_size"), config.batch_size
    return next(size for size in sizes if isinstance(size, int))


def _check_overrides(config: TrainConfig, options: JsonObject) -> None:
    """A checkpoint's own arguments are taken as they are, but those that the user typed must have the right type."""
    for key in ("task", "val_data"):
        spec = getattr(config, key)
        typed = {option.split(".")[-1] for option in options if option.startswith(f"{key}.")}
        if typed and is_spec(spec) and "class_path" not in typed and key not in options:
            arguments = spec.get("init_args") or {}
            given = {name: value for name, value in arguments.items() if name in typed}
            cls = import_class(spec["class_path"], key, trusted=False)
            check_arguments(cls, given, key, supplied=list(arguments.keys() - typed))


def _print_scores(step: int, evaluation: Evaluation, as_json: bool) -> None:
    if as_json:
        print(history.as_json({"step": step, **evaluation.metrics}))
    else:
        print(text_table(["step", str(step)], [[key, f"{value:.6g}"] for key, value in evaluation.metrics.items()]))


def _write_tables(evaluation: Evaluation, checkpoint: Path, out: str | None) -> None:
    if out:
        folder = Path(out).expanduser()
    elif checkpoint.parent.name == "checkpoints":
        folder = checkpoint.parent.parent / "evaluations"
    else:  # a checkpoint that was copied out of its run has no folder for them
        return
    for prefix, table in evaluation.tables.items():
        _write_table(folder / f"{checkpoint.name}-{prefix.replace('/', '-')}.csv", table)


def _write_table(path: Path, table: SampleTable) -> None:
    def as_text(cell: object) -> object:  # a spreadsheet would run a name that looks like a formula
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
            writer = csv.writer(file)
            writer.writerow(map(as_text, table.header))
            writer.writerows(map(as_text, row) for row in table.rows())
    except OSError as error:
        warn(f"could not write the per-sample table {path} ({error.strerror}). Choose a folder with --out.")
    else:
        say(f"wrote the per-sample table {path}")
