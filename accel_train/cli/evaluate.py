"""`eval`, `predict` and `infer`: applying a trained Task to its `val_data`, or to new files."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from accel_train.checkpoint.tasks import load, open_weights
from accel_train.config.describing import JsonObject
from accel_train.config.specs import check_arguments
from accel_train.data.seeds import derive_seed, seed_all
from accel_train.errors import InputError, RunError, abridged
from accel_train.evaluation.loaded_task import LoadedTask
from accel_train.evaluation.scores import Evaluation
from accel_train.evaluation.standalone import apply, score, with_step
from accel_train.evaluation.tables import GroupTable, SampleTable, csv_name, write_csv
from accel_train.reporting import history
from accel_train.runtime.console import printable, say, show, text_table
from accel_train.runtime.files import naming_failure


def evaluate(
    run: str, json: bool, best: bool, ema: bool, config: str | None, out: str | None, options: JsonObject
) -> None:
    checkpoint = open_weights(run, best, ema)
    with contextlib.redirect_stdout(sys.stderr):
        loaded = LoadedTask.stored(checkpoint, options, config)
        evaluation = score(loaded)
    if loaded.distributed.is_main:
        if json:
            show(history.as_json(with_step(loaded, evaluation.metrics)))
        else:
            _print_scores(checkpoint.manifest.step, evaluation)
    if folder := _folder_for_tables(checkpoint.path, out):
        loaded.distributed.on_main(lambda: _write_tables(evaluation, folder, checkpoint.path.name + "-ema" * ema))
    loaded.distributed.leave()


def predict(run: str, out: str, best: bool, ema: bool, config: str | None, options: JsonObject) -> None:
    with contextlib.redirect_stdout(sys.stderr):
        loaded = LoadedTask.stored(open_weights(run, best, ema), options, config)
        written = apply(loaded, None, None, out)
    if loaded.distributed.is_main:
        _show_paths(itertools.chain(*written.values()) if isinstance(written, dict) else written)
    loaded.distributed.leave()


def infer(run: str, inputs: list[str], out: str, best: bool, ema: bool, seed: int, options: JsonObject) -> None:
    paths, folder = [Path(name).expanduser() for name in inputs], Path(out).expanduser()
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist")
    task: Any = load(run, best=best, ema=ema)
    if not hasattr(task, "infer"):
        raise InputError(f"{type(task).__name__} has no infer(inputs, out). Define it, or use load() in Python.")
    arguments = check_arguments(task.infer, options, "", supplied=["inputs", "out"])
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    task.to(device)
    task.scheduled.fill({name: value.item() for name, value in task.scheduled.items()}, device)
    is_new = not folder.exists()
    with naming_failure(folder):
        folder.mkdir(parents=True, exist_ok=True)
    seed_all(derive_seed(seed, "infer"), device)
    try:
        with torch.no_grad():
            written = task.infer(paths, folder, **arguments)
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()
    _show_paths(written or ())


def _show_paths(paths: Iterable[object]) -> None:
    show("\n".join(map(printable, paths)))


def _print_scores(step: int, evaluation: Evaluation) -> None:
    in_groups = {f"{prefix}/{key}" for prefix, groups in evaluation.groups.items() for key in groups.metrics()}
    rows = [[key, f"{value:.6g}"] for key, value in evaluation.metrics.items() if key not in in_groups]
    show(text_table(["step", str(step)], rows))
    for prefix, groups in evaluation.groups.items():
        show(f"\n{prefix}\n{groups}")


def _folder_for_tables(checkpoint: Path, out: str | None) -> Path | None:
    """A checkpoint that was copied out of its run has no folder for them."""
    if out:
        return Path(out).expanduser()
    return checkpoint.parent.parent / "evaluations" if checkpoint.parent.name == "checkpoints" else None


def _write_tables(evaluation: Evaluation, folder: Path, stem: str) -> None:
    for prefix, table in evaluation.tables.items():
        if table.columns:
            _write_table(folder / csv_name(stem, prefix, table), table, "per-sample")
        if table.left_out:
            names = abridged(table.left_out, 40)
            say(f"left out of the per-sample table of {prefix}, as they are not one number or text a sample: {names}")
    for prefix, groups in evaluation.groups.items():
        _write_table(folder / csv_name(stem, prefix, groups), groups, f"per-{groups.by}")


def _write_table(path: Path, table: SampleTable | GroupTable, kind: str) -> None:
    try:
        write_csv(path, table)
    except RunError as error:
        raise RunError(f"{error} Or choose another folder with --out.") from error
    say(f"wrote the {kind} table {path}")
