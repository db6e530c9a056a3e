"""`infer`: apply a trained Task to new files."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from accel_train.checkpoint.tasks import load
from accel_train.config.describing import JsonObject
from accel_train.config.specs import check_arguments
from accel_train.data.seeds import derive_seed, seed_all
from accel_train.errors import InputError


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
    folder.mkdir(parents=True, exist_ok=True)
    seed_all(derive_seed(seed, "infer"), device)
    try:
        with torch.no_grad():
            written = task.infer(paths, folder, **arguments)
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()
    print(*written or (), sep="\n")
