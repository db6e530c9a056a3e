"""Whether a run may be continued with these settings."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from accel_train.config.describing import CONTENTS, JsonObject, describe, digest, is_spec
from accel_train.config.settings import TrainConfig, every_optimizer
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
_ONLY_IF_SET = ("optimizers", "plateau", "ema", "skip_steps")
_WITH_PLATEAU = ("eval_every", "eval_every_epochs", "best_metric", "best_mode")  # which then decide the LR


def settings(config: TrainConfig, task: nn.Module, train_data: JsonObject, trainable: list[str]) -> JsonObject:
    """All that decides a run's mathematics, as JSON. The config's precision and micro-batch size must be resolved.

    `train_data` is what can be told of the dataset from outside.
    """
    keys = [*MATHEMATICS, *(key for key in _ONLY_IF_SET if getattr(config, key))]
    if config.plateau:
        keys += _WITH_PLATEAU
    values = {key: describe(getattr(config, key)) for key in keys}
    if config.optimizers:  # a mapping is compared without its order
        values["optimizers"]["$phases"] = list(dict.fromkeys(each.phase for each in every_optimizer(config)))
    values |= {"task": describe(task), "train_data": describe(config.train_data or {}) | train_data}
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
                opens = inner == "train_data" or (name == "init_args" and not _lists_all_arguments(old, key))
                yield from _differences(old[name], new[name], inner, opens)
            elif name == "order" and key == "train_data":  # which a plain shuffle has no entry for
                yield _Difference(
                    "train_data.order.kind", *(side.get(name, {}).get("kind", "shuffle") for side in (old, new))
                )
            elif (not is_open and name != CONTENTS) or (not key and name in _ONLY_IF_SET):
                yield _Difference(f"{key}.{name}".lstrip("."), old.get(name), new.get(name))
    elif old != new and json.dumps(old) != json.dumps(new):  # NaN equals itself here
        yield _Difference(key, old, new)


def _lists_all_arguments(spec: Mapping[str, Any], key: str) -> bool:
    """An optimizer's and our own schedules' arguments are left out only at their defaults."""
    is_our_schedule = re.fullmatch(r"accel_train(\.schedules)?\.(Linear|Cosine)", spec.get("class_path", ""))
    return bool(is_our_schedule or re.fullmatch(r"(optimizers\.[^.]+\.)?optimizer", key))


def check(old: JsonObject, new: JsonObject, config: TrainConfig, task: nn.Module) -> list[str]:
    """Describe what differs, and refuse what the config does not allow. The Task must be as it was built."""
    if not old:  # the run is new, or was converted
        return []
    places = list(_places(config.train_data, "train_data"))
    notes, refused = [], []
    for key, before, after in _differences(old, new, "", is_open=True):
        note = f"{key}: {json.dumps(before)} -> {json.dumps(after)}"
        if key == "trainable":
            names = sorted(set(before) ^ set(after))
            if not names:
                continue
            key, note = "freeze", f"what is frozen differs for {len(names)} parameters, such as {names[:1]}"
        elif key == "train_data.indices":
            note = "train_data is a Subset of other samples than before, as an unseeded random_split gives"
        elif key.startswith("train_data.order."):
            note = _of_the_order(key, before, after)
        elif key.endswith(CONTENTS):
            key = key.removesuffix(f".{CONTENTS}")
            note = f"{key} holds other values than before"
            if _is_all_state(set(after) - set(before), task):
                notes.append(f"warning: {note}, but they are in the Task's state, so the checkpoint's are used")
                continue
        notes.append(f"continuing with a change: {note}")
        if not may_change(config, key) and not _is_within(key, places):
            refused.append(note)
    if refused:
        listed = "; ".join(refused if len(refused) <= 12 else [*refused[:12], "..."])
        raise InputError(
            f"{config.run_dir} was trained with other settings ({listed}). "
            "Set allow_changes to continue it with the new ones, or choose another run_dir."
        )
    return notes


def may_change(config: TrainConfig, key: str) -> bool:
    """Whether `allow_changes` covers a dotted key."""
    return config.allow_changes is True or _is_within(key, config.allow_changes or [])


def _is_within(key: str, outer_keys: list[str]) -> bool:
    return any(f"{key}.".startswith(f"{outer}.") for outer in outer_keys)


def _places(spec: object, key: str) -> Iterator[str]:
    """The keys that say where a dataset lies, which may change so that data can move. Shards compare their contents."""
    if not is_spec(spec):
        for name, inner in spec.items() if isinstance(spec, Mapping) else ():
            yield from _places(inner, f"{key}.{name}")
        return
    assert isinstance(spec, Mapping)
    is_shards = spec["class_path"] in ("Shards", "accel_train.Shards")
    for name, value in (spec.get("init_args") or {}).items():
        if isinstance(value, Path) or (is_shards and name != "transform"):
            yield f"{key}.{name}"
        yield from _places(value, f"{key}.{name}")


def _of_the_order(key: str, before: object, after: object) -> str:
    """Digests would tell the user nothing."""
    key = key.replace(".order.", ".").replace(".sources.", ".")
    if ".files." not in key:
        is_digest = key.endswith((".weights", ".classes", ".keys"))
        return f"{key} differ" if is_digest else f"{key}: {json.dumps(before)} -> {json.dumps(after)}"
    name = key.partition(":")[2]
    if before is None or after is None:
        return f"the file {name} is {'new' if before is None else 'gone'}, or has another place in the list"
    return f"the file {name} has other contents"


def _is_all_state(digests: set[str], task: nn.Module) -> bool:
    """Whether these are the values of parameters or buffers, such as random starting weights."""
    return bool(digests) and digests <= {digest(value) for value in task.state_dict().values()}
