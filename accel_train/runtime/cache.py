"""The folder for what can be computed or fetched again."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "accel_train"
    return Path(os.environ.get("ACCEL_TRAIN_CACHE") or shared).expanduser() / name
