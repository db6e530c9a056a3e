"""Whether a run may be continued with these settings."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from accel_train.config.describing import JsonObject, describe
from accel_train.config.settings import TrainConfig
from accel_train.errors import InputError

MATHEMATICS = (
    "steps",
    "epochs",
    "batch_size",
    "micro_batch_size",
    "seed",
    "optimizer",
    "lr",
    "lr_reference_batch_size",
    "weight_decay",
    "schedules",
    "no_decay",
    "layer_decay",
    "lr_scales",
    "weight_decay_scales",
    "clip_norm",
    "freeze",
    "update_frozen_statistics",
    "load_weights",
    "precision",
    "tf32",
)


def settings(config: TrainConfig, task: nn.Module, samples: int, trainable: list[str]) -> JsonObject:
    """All that decides a run's mathematics, as JSON. The config's precision and micro-batch size must be resolved."""
    values = {key: describe(getattr(config, key)) for key in MATHEMATICS}
    values |= {"task": describe(task), "train_data": describe(config.train_data or {}) | {"length": samples}}
    return values | {"trainable": trainable}


class _Difference(NamedTuple):
    key: str
    before: Any
    after: Any


def _differences(old: Any, new: Any, key: str, is_open: bool = False) -> Iterator[_Difference]:
    """In an open mapping, a key that one side lacks is no difference: later releases may add settings."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for name in {**old, **new}:
            if name in old and name in new:
                if name == "class_path":  # a class may move, for example from a script into a package
                    yield from _differences(old[name].rpartition(".")[2], new[name].rpartition(".")[2], key)
                    continue
                inner = key if name == "init_args" else f"{key}.{name}".lstrip(".")
                opens = inner == "train_data" or (name == "init_args" and key != "optimizer")
                yield from _differences(old[name], new[name], inner, opens)
            elif not is_open:
                yield _Difference(f"{key}.{name}", old.get(name), new.get(name))
    elif old != new and json.dumps(old) != json.dumps(new):  # NaN equals itself here
        yield _Difference(key, old, new)


def check(old: JsonObject, new: JsonObject, config: TrainConfig) -> list[str]:
    """Describe what differs, and refuse what the config does not allow."""
    arguments = (config.train_data or {}).get("init_args") or {}
    moved = {f"train_data.{name}" for name, value in arguments.items() if isinstance(value, Path)}
    allowed = [*moved, *config.allow_changes] if isinstance(config.allow_changes, list) else list(moved)
    notes, refused = [], []
    for key, before, after in _differences(old, new, "", is_open=True):
        if key == "trainable":
            names = sorted(set(before) ^ set(after))
            key, note = "freeze", f"what is frozen differs for {len(names)} parameters, such as {names[:1]}"
            if not names:
                continue
        else:
            note = f"{key}: {json.dumps(before)} -> {json.dumps(after)}"
        notes.append(note)
        if config.allow_changes is not True and not any(f"{key}.".startswith(f"{word}.") for word in allowed):
            refused.append(note)
    if refused:
        raise InputError(
            f"{config.run_dir} was trained with other settings ({'; '.join(refused)}). "
            "Set allow_changes to continue it with the new ones, or choose another run_dir."
        )
    return notes
