"""`inspect`, `export` and `convert`: the commands that look at checkpoints, or make one."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import NamedTuple

from accel_train.checkpoint import format, legacy
from accel_train.checkpoint.folder import RunFolder, open_checkpoint, retrying
from accel_train.cli.building import build_from
from accel_train.config.describing import JsonObject
from accel_train.config.files import override, read_config
from accel_train.config.settings import config_from
from accel_train.data.datasets import check_dataset
from accel_train.errors import InputError, suggest
from accel_train.optim.building import build_optimizer
from accel_train.reporting.runs import Run
from accel_train.runtime.console import text_table
from accel_train.training.starting import apply_freezing


class _Survey(NamedTuple):
    rows: list[list[str]]
    problems: list[str]
    newest: format.Contents | None


def _survey(folder: RunFolder) -> _Survey:
    is_checkpoint = format.is_checkpoint(folder.path) and folder.path.is_dir()
    checkpoints = [folder.path] if is_checkpoint else list(folder.checkpoints().values())
    if not checkpoints and not folder.set_aside():
        checkpoints = [open_checkpoint(folder.path).path]  # which most likely says what is wrong
    rows, problems, newest = [], [], None
    for checkpoint in checkpoints:
        try:
            newest = format.verify(checkpoint)
        except format.Vanished:
            if checkpoint == checkpoints[-1]:
                raise
        except format.Damaged as error:
            rows.append([checkpoint.name, "DAMAGED", ""])
            problems.append(str(error))
        else:
            size = sum(record.bytes for record in newest.manifest.files.values())
            rows.append([checkpoint.name, "whole", f"{size / 2**20:,.1f} MiB"])
    return _Survey(rows, problems, newest)


def inspect(path: str) -> None:
    folder = RunFolder(path)
    rows, problems, newest = retrying(lambda: _survey(folder))
    rows += [[aside.name, "set aside", ""] for aside in folder.set_aside()]
    if newest is not None:
        print(text_table(["path", str(folder.path)], _facts(newest)), end="\n\n")
    print(text_table(["checkpoint", "state", "size"], rows))
    if folder.metrics_file.exists():
        scores = [[key, value] for key, value in Run(path).metrics.items() if key != "step"]
        print("\n" + text_table(["latest", "value"], scores))
    if problems or newest is None:
        raise format.Damaged("; ".join(problems) or f"{path} has no whole checkpoint")


def _facts(contents: format.Contents) -> list[list[object]]:
    manifest, weights = contents.manifest, contents.tensors[format.MODEL]
    config, best = manifest.config, manifest.best
    facts = {
        "format version": manifest.format_version,
        "step": manifest.step,
        "task": manifest.task and manifest.task["class_path"],
        "weights": f"{sum(tensor.numel() for tensor in weights.values()):,} values in {len(weights)} tensors",
        "optimizer": manifest.optimizer and manifest.optimizer.kind,
        **{key: config.get(key) for key in ("steps", "epochs", "batch_size", "micro_batch_size", "precision", "seed")},
        "best": best and f"{best.metric} {best.value:.6g} at step {best.step}",
        "converted from": manifest.converted,
    }
    return [[key, value] for key, value in facts.items() if value is not None]


def export(run: str, out: str, module: str, best: bool) -> None:
    contents, target = open_checkpoint(run, best), Path(out).expanduser()
    checkpoint = contents.path
    if target.suffix != ".safetensors":
        raise InputError(f"{out} must be a file name that ends in .safetensors")
    if (target.parent / format.MANIFEST).exists():
        raise InputError(f"{out} lies inside a checkpoint, which would be damaged. Choose another folder.")
    weights, lead = contents.tensors[format.MODEL], f"{module.rstrip('.')}." if module else ""
    chosen = {name.removeprefix(lead): tensor for name, tensor in weights.items() if name.startswith(lead)}
    if not chosen:
        known = (".".join(name.split(".")[: lead.count(".")]) for name in weights)
        raise InputError(f"{checkpoint} has no submodule {module!r}. {suggest(module, known)}")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as staging:
        format.write_tensors(Path(staging, target.name), chosen)
        os.replace(Path(staging, target.name), target)
    print(f"wrote {len(chosen)} tensors from {checkpoint.name} to {target}")


def convert(old: str, out: str, config: str | None, step: int | None, options: JsonObject) -> None:
    if options and config is None:
        raise InputError(f"--{next(iter(options))} is not an option of convert. Config keys need --config.")
    source = legacy.read(Path(old).expanduser())
    if config is None:
        contents = legacy.weights_only(source, step)
    else:
        settings = config_from(override(read_config(config), options))
        task = build_from(settings, "task").value
        apply_freezing(task, settings, [])

        def steps_per_epoch() -> float:
            data = check_dataset(build_from(settings, "train_data").value, "train_data")
            return len(data) / settings.batch_size

        contents = legacy.for_task(source, task, build_optimizer(task, settings), step, steps_per_epoch)
    folder = RunFolder(out)
    with folder.claim():
        if folder.checkpoints():
            raise InputError(f"{out} already holds a run. Choose a new folder.")
        legacy.write(folder, contents)
    state = "weights and optimizer state" if contents.manifest.optimizer else "weights"
    print(f"wrote {state} at step {contents.manifest.step} to {folder.path}")
