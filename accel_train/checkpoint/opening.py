"""From a path or a URL to a run's folder, or to one of its checkpoints."""

from __future__ import annotations

import os
import re
import time
from pathlib import Path

from accel_train.checkpoint.folder import RunFolder, retrying
from accel_train.checkpoint.format import Contents, Vanished, is_checkpoint, verify
from accel_train.checkpoint.mirror import MirroredFolder
from accel_train.checkpoint.remote import FetchingFolder
from accel_train.errors import InputError
from accel_train.runtime.stores import is_url


def choose_folder(run_dir: Path | str | None, name: str) -> Path | str:
    """The config's folder, or a fresh one under runs/. Each trial of a W&B sweep gets one of its own."""
    sweep, trial = os.environ.get("WANDB_SWEEP_ID"), os.environ.get("WANDB_RUN_ID")
    if is_url(run_dir):
        url = run_dir.rstrip("/")
        return f"{url}-{sweep}/{trial}" if sweep and trial and not url.endswith(f"/{trial}") else url
    stem = Path(run_dir or Path("runs", name)).absolute()
    if sweep and trial:
        return stem if stem.name == trial else stem.with_name(f"{stem.name}-{sweep}") / trial
    if run_dir:
        return stem
    while True:
        fresh = Path(f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}")
        if not fresh.exists():
            return fresh


def folder_to_read(path: str | os.PathLike[str]) -> RunFolder:
    return FetchingFolder(url) if is_url(url := os.fspath(path)) else RunFolder(path)


def folder_to_write(path: str | os.PathLike[str]) -> RunFolder:
    return MirroredFolder(url) if is_url(url := os.fspath(path)) else RunFolder(path)


def as_checkpoint(path: str | os.PathLike[str]) -> Path | None:
    """The local folder of the one checkpoint that this names, if it names one."""
    if not is_url(url := os.fspath(path)):
        local = RunFolder(path).path
        return local if is_checkpoint(local) and local.is_dir() else None
    if not (match := re.fullmatch(r"(.+)/checkpoints/step-([0-9]+)/?", url)):
        return None
    folder = FetchingFolder(match[1])
    if int(match[2]) not in folder.checkpoints():
        raise InputError(f"{folder} has no checkpoint of step {int(match[2])}. Give the run's URL instead.")
    return folder.fetched(folder.checkpoint(int(match[2])))


def open_checkpoint(path: str | os.PathLike[str], best: bool = False) -> Contents:
    """A verified checkpoint: the one at `path`, or the newest whole or best one of the run there. Changes nothing."""
    return retrying(lambda: _open(path, best))


def _open(path: str | os.PathLike[str], best: bool) -> Contents:
    if checkpoint := as_checkpoint(path):
        return verify(checkpoint)
    folder = folder_to_read(path)
    path = folder.shown if is_url(os.fspath(path)) else path
    if not folder.exists():
        raise InputError(f"{path} does not exist. Give the folder of a run or of a checkpoint.")
    newest = folder.newest_whole()
    if newest is None:
        raise InputError(f"{path} holds no checkpoint. Give the folder of a run that has saved, or of a checkpoint.")
    if not best:
        return newest
    chosen, checkpoints = newest.manifest.best, folder.checkpoints()
    if chosen is not None and chosen.step in checkpoints:
        return newest if chosen.step == newest.manifest.step else verify(folder.fetched(checkpoints[chosen.step]))
    if chosen is not None and max(checkpoints, default=0) > newest.manifest.step:
        raise Vanished(f"the best checkpoint of {path} was replaced while it was being read. Try again.")
    raise InputError(f"{path} has no best checkpoint. A run keeps one if best_metric is set.")
