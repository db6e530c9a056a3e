"""What each command of `accel-train` does. Results go to stdout, and everything else to stderr."""

from __future__ import annotations

import contextlib
import csv
import importlib
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from accel_train.checkpoint import format, legacy
from accel_train.checkpoint.folder import RunFolder, find_checkpoint
from accel_train.config.files import override, read_config
from accel_train.config.settings import TrainConfig, config_from
from accel_train.config.specs import build_resolved, check_arguments, import_class, is_opaque, is_spec
from accel_train.data.loader import check_dataset
from accel_train.data.seeds import derive_seed, seed_all
from accel_train.errors import InputError, require, suggest
from accel_train.evaluation.scores import Evaluator, named_sets
from accel_train.optim.scheduling import build_optimizer
from accel_train.reporting import history
from accel_train.reporting.runs import Run, load, rebuild_task, restore
from accel_train.runtime.console import say, text_table, warn
from accel_train.runtime.processes import Processes
from accel_train.task import Task
from accel_train.trainer import Trainer
from accel_train.training.preparation import apply_freezing, tensor_float_32


def _build(config: TrainConfig, key: str, trusted: bool = True) -> Any:
    """Build the Task or a dataset, from a seed of its own, and leave its resolved spec in the config."""
    spec = getattr(config, key)
    if spec is None and key != "val_data":
        raise InputError(f"the config has no {key}. Add `{key}: {{class_path: my_project.MyClass, init_args: {{}}}}`.")
    if spec is None:
        return None
    if is_opaque(spec):
        raise InputError(f"{key} was built in Python, from objects that a config cannot hold. Use that script again.")
    seed_all(derive_seed(config.seed, key))
    if key != "val_data" or is_spec(spec) or "init_args" in spec:
        built, resolved = build_resolved(spec, key, Task if key == "task" else None, trusted=trusted)
    else:
        pairs = {name: build_resolved(item, f"{key}.{name}", trusted=trusted) for name, item in spec.items()}
        built, resolved = ({name: pair[index] for name, pair in pairs.items()} for index in (0, 1))
    setattr(config, key, resolved)
    return built


def train(config: str, options: dict[str, Any]) -> None:
    settings = config_from(override(read_config(config), options))
    processes = Processes(precision=settings.precision)
    keys = ("task", "train_data", "val_data")
    task, train_data, val_data = processes.main_first(lambda: [_build(settings, key) for key in keys])
    trainer = Trainer(task, train_data, settings, val_data=val_data)
    run = trainer.fit()
    if processes.is_main:
        print(run)
    processes.leave()


def evaluate(run: str, json: bool, best: bool, config: str | None, out: str | None, options: dict[str, Any]) -> None:
    checkpoint = find_checkpoint(run, best)
    contents = format.read(checkpoint)
    saved = contents.manifest.get("config", {})
    if config is None:  # only what evaluation uses is read, so nothing else needs to be importable
        kept = ("val_data", "seed", "precision", "tf32", "eval_batch_size", "micro_batch_size", "batch_size")
        values = {key: saved[key] for key in kept if key in saved} | {"task": contents.manifest.get("task"), "steps": 1}
        if values.get("precision") == "fp16" and not torch.cuda.is_available():
            values["precision"] = "fp32"
    else:
        values = read_config(config)
    settings = config_from(override(values, options))
    if settings.val_data is None:
        raise InputError(f"{run} names no val_data. Pass --config FILE, or --val_data.class_path and its arguments.")
    with contextlib.redirect_stdout(sys.stderr):
        processes = Processes(precision=settings.precision)
        if config is None:
            _check_overrides(settings, options)
        task = rebuild_task(settings.task, checkpoint) if config is None else _build(settings, "task")
        restore(contents, task.to(processes.device))
        trusted = config is not None or "val_data.class_path" in options or "val_data" in options
        sets = named_sets(processes.main_first(lambda: _build(settings, "val_data", trusted)))
        sizes = settings.eval_batch_size, settings.micro_batch_size, saved.get("micro_batch_size"), settings.batch_size
        size = next(size for size in sizes if isinstance(size, int))
        with processes.active(), tensor_float_32(settings.tf32, processes.device):
            evaluation = Evaluator(task, processes, size, settings.workers).run(sets)
    if processes.is_main:
        row = {"step": contents.manifest["step"], **evaluation.metrics}
        scores = [[key, f"{value:.6g}"] for key, value in evaluation.metrics.items()]
        print(history.as_json(row) if json else text_table(["step", str(row["step"])], scores))
        folder = Path(out).expanduser() if out else checkpoint.parent.parent / "evaluations"
        for prefix, table in evaluation.tables.items() if out or checkpoint.parent.name == "checkpoints" else ():
            _write_table(folder / f"{checkpoint.name}-{prefix.replace('/', '-')}.csv", table())
    processes.leave()


def _check_overrides(config: TrainConfig, options: dict[str, Any]) -> None:
    """A checkpoint's own arguments are taken as they are, but those that the user typed must have the right type."""
    for key in ("task", "val_data"):
        spec = getattr(config, key)
        typed = {option.split(".")[-1] for option in options if option.startswith(f"{key}.")}
        if typed and is_spec(spec) and "class_path" not in typed and key not in options:
            arguments = spec.get("init_args") or {}
            given = {name: value for name, value in arguments.items() if name in typed}
            cls = import_class(spec["class_path"], key, trusted=False)
            check_arguments(cls, given, key, supplied=list(arguments.keys() - typed))


def _write_table(path: Path, rows: list[list[Any]]) -> None:
    def as_text(cell: Any) -> Any:  # a spreadsheet would run a name that looks like a formula
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
            csv.writer(file).writerows([as_text(cell) for cell in row] for row in rows)
    except OSError as error:
        warn(f"could not write the per-sample table {path} ({error.strerror}). Choose a folder with --out.")
    else:
        say(f"wrote the per-sample table {path}")


def inspect(path: str) -> None:
    folder = RunFolder(path)
    is_checkpoint = format.is_checkpoint(folder.path)
    checkpoints = [folder.path] if is_checkpoint and folder.path.is_dir() else list(folder.checkpoints().values())
    if not checkpoints and not folder.set_aside():
        find_checkpoint(path)  # which says what is wrong
    rows, problems, newest = [], [], None
    for checkpoint in checkpoints:
        try:
            manifest = format.verify(checkpoint)
        except format.Damaged as error:
            rows.append([checkpoint.name, "DAMAGED", ""])
            problems.append(str(error))
        else:
            size = sum(entry["bytes"] for entry in manifest["files"].values())
            rows.append([checkpoint.name, "whole", f"{size / 2**20:,.1f} MiB"])
            newest = checkpoint
    rows += [[aside.name, "set aside", ""] for aside in folder.set_aside()]
    if newest is not None:
        print(text_table(["path", str(folder.path)], _facts(format.read(newest))), end="\n\n")
    print(text_table(["checkpoint", "state", "size"], rows))
    if not is_checkpoint and folder.metrics_file.exists():
        scores = [[key, value] for key, value in Run(path).metrics.items() if key != "step"]
        print("\n" + text_table(["latest", "value"], scores))
    if problems or newest is None:
        raise format.Damaged("; ".join(problems) or f"{path} has no whole checkpoint")


def _facts(contents: format.Contents) -> list[list[Any]]:
    manifest, weights = contents.manifest, contents.tensors[format.MODEL]
    config, best = manifest.get("config", {}), manifest.get("best")
    facts = {
        "format version": manifest["format_version"],
        "step": manifest["step"],
        "task": manifest.get("task", {}).get("class_path"),
        "weights": f"{sum(tensor.numel() for tensor in weights.values()):,} values in {len(weights)} tensors",
        "optimizer": manifest.get("optimizer", {}).get("class"),
        **{key: config.get(key) for key in ("steps", "epochs", "batch_size", "micro_batch_size", "precision", "seed")},
        "best": best and f"{best['metric']} {best['value']:.6g} at step {best['step']}",
        "converted from": manifest.get("converted"),
    }
    return [[key, value] for key, value in facts.items() if value is not None]


def export(run: str, out: str, module: str, best: bool) -> None:
    checkpoint, target = find_checkpoint(run, best), Path(out).expanduser()
    if target.suffix != ".safetensors":
        raise InputError(f"{out} must be a file name that ends in .safetensors")
    if (target.parent / format.MANIFEST).exists():
        raise InputError(f"{out} lies inside a checkpoint, which would be damaged. Choose another folder.")
    weights, lead = format.read(checkpoint).tensors[format.MODEL], f"{module.rstrip('.')}." if module else ""
    chosen = {name.removeprefix(lead): tensor for name, tensor in weights.items() if name.startswith(lead)}
    if not chosen:
        known = (".".join(name.split(".")[: lead.count(".")]) for name in weights)
        raise InputError(f"{checkpoint} has no submodule {module!r}. {suggest(module, known)}")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as staging:
        format.write_tensors(Path(staging, target.name), chosen)
        os.replace(Path(staging, target.name), target)
    print(f"wrote {len(chosen)} tensors from {checkpoint.name} to {target}")


def convert(old: str, out: str, config: str | None, step: int | None, options: dict[str, Any]) -> None:
    if options and config is None:
        raise InputError(f"--{next(iter(options))} is not an option of convert. Config keys need --config.")
    source = legacy.read(Path(old).expanduser())
    if config is None:
        contents = legacy.weights_only(source, step)
    else:
        settings = config_from(override(read_config(config), options))
        task = _build(settings, "task")
        apply_freezing(task, settings, [])

        def steps_per_epoch() -> float:
            check_dataset(data := _build(settings, "train_data"), "train_data")
            return len(data) / settings.batch_size

        contents = legacy.for_task(source, task, build_optimizer(task, settings), step, steps_per_epoch)
    folder = RunFolder(out)
    with folder.claim():
        if folder.checkpoints():
            raise InputError(f"{out} already holds a run. Choose a new folder.")
        legacy.write(folder, contents)
    state = "weights and optimizer state" if "optimizer" in contents.manifest else "weights"
    print(f"wrote {state} at step {contents.manifest['step']} to {folder.path}")


def label(meshes: str, out: str, options: dict[str, Any]) -> None:
    require("trimesh", "triplane")
    function = importlib.import_module("accel_train.recipes.triplane.label").label_folder
    print(function(**check_arguments(function, {"meshes": meshes, "out": out} | options, "")))


def infer(run: str, inputs: list[str], out: str, best: bool, seed: int, options: dict[str, Any]) -> None:
    paths, folder = [Path(name).expanduser() for name in inputs], Path(out).expanduser()
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist")
    task: Any = load(run, best=best)
    if not hasattr(task, "infer"):
        raise InputError(f"{type(task).__name__} has no infer(inputs, out). Define it, or use load() in Python.")
    arguments = check_arguments(task.infer, options, "", supplied=["inputs", "out"])
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    task.to(device).scheduled.update({name: value.to(device) for name, value in task.scheduled.items()})
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    seed_all(derive_seed(seed, "infer"), device)
    try:
        with torch.no_grad():
            written = task.infer(paths, folder, **arguments)
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()
    print(*written or (), sep="\n")
