"""Reading manifests of format versions 1 and 2. No other module knows how they differ from today's."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from accel_train.config.describing import CONTENTS, UNKNOWN, JsonObject

# Older formats left these out of `settings` and of `config` while they had their defaults.
_SETTINGS: JsonObject = {"optimizers": {}, "plateau": None, "ema": None, "skip_steps": [], "layers": []}
_SETTINGS |= {"unfreeze": {}, "closure": False}
_CONFIG: JsonObject = _SETTINGS | {
    "local_buffers": [],
    "fsdp": False,
    "max_unreadable_samples": 0,
    "stream_splits": None,
    "deterministic": False,
    "eval_every_epochs": None,
    "group_by": None,
    "save_every_epochs": None,
    "save_frozen": True,
    "patience": None,
}
_RECORDED_ONLY_WITH_PLATEAU = ("eval_every", "eval_every_epochs", "best_metric", "best_mode")


def migrate(entries: JsonObject) -> JsonObject:
    """A manifest's entries as today's format has them. Those that are still absent take `Manifest`'s defaults."""
    if entries["format_version"] > 2:
        return entries
    entries = dict(entries)
    is_of_release_0_1 = entries.pop("reading", 1) == 1  # release 0.2 wrote version 1 too
    entries.pop("reads_anew", None)
    entries.setdefault("held_norms", None if is_of_release_0_1 else [])
    for key in entries.keys() & {"task", "config", "settings"}:
        entries[key] = _map_dicts(_with_omitted_defaults, entries[key])
    if entries.get("settings"):
        entries["settings"] = _SETTINGS | dict.fromkeys(_RECORDED_ONLY_WITH_PLATEAU) | entries["settings"]
        entries["data_state"] = _layout(entries["settings"], entries["step"]) | entries.get("data_state", {})
        if processes := entries["data_state"].get("processes"):  # of a stream, whose own generators were not stored
            entries["data_state"].setdefault("generators", [None] * processes)
        if entries["settings"]["layer_decay"]:  # which counted the layers in another way
            optimizers = filter(None, [entries.get("optimizer"), *entries.get("optimizers", {}).values()])
            groups = [group for optimizer in optimizers for group in optimizer["groups"]]
            entries["lr_scales"] = {name: g["fields"].get("lr_scale", 1.0) for g in groups for name in g["names"]}
        if is_of_release_0_1:
            entries["settings"] = _map_dicts(_with_unknown_contents, entries["settings"])
    return entries


def _layout(settings: JsonObject, step: int) -> JsonObject:
    """Every step counted at the latest sizes, and each micro-batch was a lane of Shards."""
    size = settings["micro_batch_size"]
    return {"stretches": [[step, settings["batch_size"], size]] if step else [], "lane_size": size}


def _with_omitted_defaults(described: JsonObject) -> JsonObject:
    """For a TrainConfig and for the arguments of Linear and Cosine, also where an object's name spells those out."""
    if {"max_nonfinite_steps", "lr_reference_batch_size"} <= described.keys():
        return _CONFIG | described
    if {"warmup_start", "offset", "stretch"} <= described.keys():
        return {"decay_fraction": None} | described
    if isinstance(name := described.get("object"), str):
        last_arguments = r"('offset': [^,]+, 'stretch': [^,}]+)(?!, 'decay_fraction')(?=[,}])"
        return described | {"object": re.sub(last_arguments, r"\1, 'decay_fraction': None", name)}
    return described


def _with_unknown_contents(described: JsonObject) -> JsonObject:
    """Release 0.1 named an object such as a tensor, and kept no hash of its values."""
    return {CONTENTS: UNKNOWN} | described if "object" in described else described


def _map_dicts(change: Callable[[JsonObject], JsonObject], value: Any) -> Any:
    if isinstance(value, dict):
        return change({key: _map_dicts(change, item) for key, item in value.items()})
    return [_map_dicts(change, item) for item in value] if isinstance(value, list) else value
