"""Whether a run may be continued with these settings."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from accel_train.config.describing import CONTENTS, UNKNOWN, JsonObject, describe, digest, is_spec
from accel_train.config.settings import TrainConfig, every_optimizer
from accel_train.errors import InputError
from accel_train.runtime.names import named_tensors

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
    "layers",
    "lr_scales",
    "weight_decay_scales",
    "clip_norm",
    "freeze",
    "unfreeze",
    "closure",
    "update_frozen_statistics",
    "load_weights",
    "precision",
    "tf32",
    "optimizers",
    "plateau",
    "ema",
    "skip_steps",
)
_MATHEMATICS_WITH_PLATEAU = ("eval_every", "eval_every_epochs", "best_metric", "best_mode")  # which then decide the LR


def settings(config: TrainConfig, task: nn.Module, train_data: JsonObject, trainable: list[str]) -> JsonObject:
    """All that decides a run's mathematics, as JSON. The config's precision and micro-batch size must be resolved.

    `train_data` is what can be told of the dataset from outside.
    """
    values = {key: describe(getattr(config, key)) for key in MATHEMATICS}
    values |= {key: getattr(config, key) if config.plateau else None for key in _MATHEMATICS_WITH_PLATEAU}
    if config.optimizers:  # a mapping is compared without its order
        values["optimizers"]["$phases"] = list(dict.fromkeys(each.phase for each in every_optimizer(config)))
    values |= {"task": describe(task), "train_data": describe(config.train_data or {}) | train_data}
    return values | {"trainable": trainable}


class _Difference(NamedTuple):
    key: str
    before: Any
    after: Any


def _differences(old: Any, new: Any, key: str, shared_only: bool = False) -> Iterator[_Difference]:
    """By dotted key. With `shared_only`, an entry that one side lacks is no difference."""
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        if not _is_same(old, new):
            yield _Difference(key, old, new)
        return
    for name in {**old, **new}:
        inner, before, after = f"{key}.{name}".lstrip("."), old.get(name), new.get(name)
        if name not in old or name not in new:
            if inner == "train_data.order":  # which a plain shuffle has no entry for
                yield _Difference(f"{inner}.kind", *((side or {}).get("kind", "shuffle") for side in (before, after)))
            elif not shared_only and before != UNKNOWN:
                yield _Difference(inner, before, after)
        elif name == "class_path":  # a class may move, for example from a script into a package
            yield from _differences(old[name].rpartition(".")[2], new[name].rpartition(".")[2], key)
        elif name == "init_args":  # a class may gain an argument; an optimizer's spec lists only those that were given
            is_optimizer = re.fullmatch(r"(optimizers\.[^.]+\.)?optimizer", key)
            yield from _differences(before, after, key, shared_only=not is_optimizer)
        else:  # a dataset that is built in Python has no spec
            yield from _differences(before, after, inner, shared_only=inner == "train_data")


def _is_same(old: Any, new: Any) -> bool:
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_is_same, old, new))
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return all(_is_same(old.get(name), new.get(name)) for name in {*old, *new})
    return old in (new, UNKNOWN) or json.dumps(old) == json.dumps(new)  # NaN equals itself here


def check(old: JsonObject, new: JsonObject, config: TrainConfig, task: nn.Module) -> list[str]:
    """Describe what differs, and refuse what the config does not allow. The Task must be as it was built."""
    if not old:  # the run is new, or was converted
        return []
    locations = list(_location_keys(config.train_data, "train_data"))
    notes, refused = [], []
    for key, before, after in _differences(old, new, ""):
        if key in _MATHEMATICS_WITH_PLATEAU and not (old["plateau"] and new["plateau"]):
            continue
        note = f"{key}: {json.dumps(before)} -> {json.dumps(after)}"
        if key == "trainable":
            names = sorted(set(before) ^ set(after))
            if not names:
                continue
            key, note = "freeze", f"what is frozen differs for {len(names)} parameters, such as {names[:1]}"
        elif key == "train_data.indices":
            note = "train_data is a Subset of other samples than before, as an unseeded random_split gives"
        elif key.startswith("train_data.order."):
            note = _order_note(key, before, after)
        elif key.endswith(CONTENTS):
            key = key.removesuffix(f".{CONTENTS}")
            note = f"{key} holds other values than before"
            if _is_all_state(set(after or ()) - set(before or ()), task):  # which `new_constants` decides on
                continue
        notes.append(f"continuing with a change: {note}")
        if not may_change(config, key) and not _is_within(key, locations):
            refused.append(note)
    _refuse(refused, config)
    return notes


def new_constants(
    old_task: JsonObject | None, saved: Mapping[str, Tensor], task: nn.Module, config: TrainConfig
) -> dict[str, Tensor]:
    """The Task's tensors that hold a changed argument which training leaves alone, such as class weights, by name.

    A checkpoint must not put the old values back. Where training has moved them, the argument was only their start.
    """
    constants, refused = {}, []
    for key, before, after in _differences(old_task, describe(task), "task") if old_task else ():
        if not key.endswith(CONTENTS) or not isinstance(before, list) or not isinstance(after, list):
            continue
        key, own = key.removesuffix(f".{CONTENTS}"), named_tensors(task)
        shared = (name for name in own.keys() & saved.keys() if not own[name].requires_grad)
        for name in (name for name in shared if digest(own[name]) in set(after) - set(before)):
            if digest(saved[name]) in before:
                constants[name] = own[name].detach().clone()
                refused += [f"{key} holds other values than the checkpoint's {name}"] * (not may_change(config, key))
    _refuse(refused, config)
    return constants


def _refuse(refused: list[str], config: TrainConfig) -> None:
    if refused:
        listed = "; ".join(refused if len(refused) <= 12 else [*refused[:12], "..."])
        raise InputError(
            f"{config.run_dir} was trained with other settings ({listed}). "
            "Set allow_changes to continue it with the new ones, or choose another run_dir."
        )


def may_change(config: TrainConfig, key: str) -> bool:
    """Whether `allow_changes` covers a dotted key."""
    return config.allow_changes is True or _is_within(key, config.allow_changes or [])


def _is_within(key: str, outer_keys: list[str]) -> bool:
    return any(f"{key}.".startswith(f"{outer}.") for outer in outer_keys)


def _location_keys(spec: object, key: str) -> Iterator[str]:
    """The keys that say where a dataset lies, which may change so that data can move. Shards compare their contents."""
    if not is_spec(spec):
        for name, inner in spec.items() if isinstance(spec, Mapping) else ():
            yield from _location_keys(inner, f"{key}.{name}")
        return
    assert isinstance(spec, Mapping)
    is_shards = spec["class_path"] in ("Shards", "accel_train.Shards")
    for name, value in (spec.get("init_args") or {}).items():
        if isinstance(value, Path) or (is_shards and name != "transform"):
            yield f"{key}.{name}"
        yield from _location_keys(value, f"{key}.{name}")


def _order_note(key: str, before: object, after: object) -> str:
    """A difference in the data's order, in words: its digests would tell the user nothing."""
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
