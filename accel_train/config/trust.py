"""Which specs the user has asked for. Only these may name any code when they come back from a checkpoint.

A checkpoint cannot vouch for itself, so the record is in the user's cache: an empty file for each spec, by its hash.
"""

import hashlib
import json
import os
from pathlib import Path

from accel_train.checkpoint.manifest import Manifest
from accel_train.config.describing import JsonObject, describe, is_opaque
from accel_train.errors import RunError
from accel_train.runtime.cache import cache_folder
from accel_train.runtime.console import warn_once
from accel_train.runtime.files import write_file


def note_asked_for(spec: JsonObject | None) -> None:
    """For a resolved spec that has just been built from the user's own config."""
    try:
        if not was_asked_for(spec):
            write_file(_record(spec), b"")
    except RunError:
        warn_once(
            f"cannot write to {cache_folder('')}, so eval may need --config. To spare that, set ACCEL_TRAIN_CACHE."
        )


def was_asked_for(spec: JsonObject | None) -> bool:
    """With exactly these arguments."""
    return os.path.exists(_record(spec))


def configured_task(manifest: Manifest) -> JsonObject | None:
    """The config's spec of a Task that cannot describe its own arguments, if the user has asked for it."""
    spec = manifest.config.get("task")
    return spec if is_opaque(manifest.task) and was_asked_for(spec) else None


def _record(spec: JsonObject | None) -> Path:
    return cache_folder("asked-for") / hashlib.sha256(json.dumps(describe(spec), sort_keys=True).encode()).hexdigest()
