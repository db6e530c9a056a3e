"""`inspect` and `convert`: the commands that look at checkpoints, or make one."""

from __future__ import annotations

import math
from pathlib import Path
from typing import NamedTuple

from accel_train.checkpoint import format
from accel_train.checkpoint.convert import convert_for_task, convert_weights, read_foreign
from accel_train.checkpoint.folder import Retention, RunFolder, retrying
from accel_train.checkpoint.opening import as_checkpoint, folder_to_read, folder_to_write, open_checkpoint
from accel_train.checkpoint.store import RunStore
from accel_train.config.describing import JsonObject
from accel_train.config.files import override, read_config
from accel_train.config.settings import config_from, every_optimizer
from accel_train.data.datasets import check_dataset
from accel_train.errors import InputError
from accel_train.from_config import build_from
from accel_train.optim.building import Claim, build_optimizer
from accel_train.reporting.runs import Run, origin_row
from accel_train.runtime.console import show, text_table
from accel_train.runtime.names import named_parameters
from accel_train.train.setup import apply_freezing


class _Survey(NamedTuple):
    rows: list[list[str]]
    problems: list[str]
    newest: format.Contents | None


def _survey(path: str, folder: RunFolder) -> _Survey:
    one = as_checkpoint(path)
    checkpoints = [one] if one else list(folder.checkpoints().values())
    if not checkpoints and not folder.set_aside():
        checkpoints = [open_checkpoint(path).path]  # which most likely says what is wrong
    rows, problems, newest = [], [], None
    for checkpoint in checkpoints:
        try:
            newest = format.verify(one or folder.fetched(checkpoint))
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
    folder = folder_to_read(path)
    folder.refresh()
    rows, problems, newest = retrying(lambda: _survey(path, folder))
    rows += [[aside.name, "set aside", ""] for aside in folder.set_aside()]
    if newest is not None:
        show(text_table(["path", str(folder)], _facts(newest)) + "\n")
    show(text_table(["checkpoint", "state", "size"], rows))
    if folder.metrics_file.exists():
        scores = [[key, value] for key, value in Run(path).metrics.items() if key != "step"]
        show("\n" + text_table(["latest", "value"], scores))
    if problems or newest is None:
        raise format.Damaged("; ".join(problems) or f"{folder} has no whole checkpoint")


def _facts(contents: format.Contents) -> list[list[object]]:
    manifest, weights = contents.manifest, contents.tensors[format.MODEL]
    config, best = manifest.config, manifest.best
    sharded = manifest.shards.shapes.get(format.MODEL, {}).values() if manifest.shards else ()
    sizes = [*(tensor.numel() for tensor in weights.values()), *map(math.prod, sharded)]
    facts = {
        "format version": manifest.format_version,
        "step": manifest.step,
        "task": manifest.task and manifest.task["class_path"],
        "weights": f"{sum(sizes):,} values in {len(sizes)} tensors",
        "shards": manifest.shards and manifest.shards.count,
        "left out": f"{len(manifest.left_out)} tensors that the Task is built with" if manifest.left_out else None,
        "optimizer": manifest.optimizer and manifest.optimizer.kind,
        **{f"optimizer {name}": optimizer.kind for name, optimizer in manifest.optimizers.items()},
        "ema": manifest.ema and f"{manifest.ema.updates:,} updates",
        **{key: config.get(key) for key in ("steps", "epochs", "batch_size", "micro_batch_size", "precision", "seed")},
        "best": best and f"{best.metric} {best.value:.6g} at step {best.step}",
        "ended early": "yes" if manifest.progress and manifest.progress.has_stopped else None,
        **origin_row(manifest.origin),
        "converted from": manifest.converted,
    }
    return [[key, value] for key, value in facts.items() if value is not None]


def convert(old: str, out: str, config: str | None, step: int | None, options: JsonObject) -> None:
    if options and config is None:
        raise InputError(f"--{next(iter(options))} is not an option of convert. Config keys need --config.")
    source = read_foreign(Path(old).expanduser())
    if config is None:
        contents = convert_weights(source, step)
    else:
        settings = config_from(override(read_config(config), options))
        if settings.optimizers:
            raise InputError(
                "convert brings one optimizer over. Take the weights alone, with the config's load_weights."
            )
        task = build_from(settings, "task").value
        apply_freezing(task, settings, [])

        def steps_per_epoch() -> float:
            data = check_dataset(build_from(settings, "train_data").value, "train_data")
            return len(data) / settings.batch_size

        claim = Claim(every_optimizer(settings)[0], frozenset(named_parameters(task)))
        contents = convert_for_task(source, task, build_optimizer(task, settings, claim), step, steps_per_epoch)
    store = RunStore(folder_to_write(out))
    with store.open():
        if store.steps():
            raise InputError(f"{store.folder} already holds a run. Choose a new folder.")
        store.save(contents, Retention())
        store.wait()
    state = "weights and optimizer state" if contents.manifest.optimizer else "weights"
    show(f"wrote {state} at step {contents.manifest.step} to {store.folder}")
