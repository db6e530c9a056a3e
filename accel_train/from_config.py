"""Building the Task and the datasets that a config names."""

from typing import Any, NamedTuple

from accel_train.config.describing import JsonObject, is_opaque, is_spec
from accel_train.config.settings import TrainConfig
from accel_train.config.specs import build_resolved
from accel_train.config.trust import note_asked_for
from accel_train.data.seeds import derive_seed, seed_all
from accel_train.errors import InputError
from accel_train.task import Task


class Built(NamedTuple):
    """The user's object, and its spec with defaults filled in and paths absolute."""

    value: Any
    spec: JsonObject | None


def build_from(config: TrainConfig, key: str, trusted: bool = True) -> Built:
    """Build the config's `task`, `train_data` or `val_data`, each from a seed of its own."""
    spec = getattr(config, key)
    if spec is None and key == "val_data":
        return Built(None, None)
    if spec is None:
        raise InputError(f"the config has no {key}. Add `{key}: {{class_path: my_project.MyClass, init_args: {{}}}}`.")
    if is_opaque(spec):
        raise InputError(f"{key} was built in Python, from objects that a config cannot hold. Use that script again.")
    seed_all(derive_seed(config.seed, key))
    is_several = key == "val_data" and not is_spec(spec) and "init_args" not in spec
    if is_several:
        sets = {name: build_resolved(item, f"{key}.{name}", trusted=trusted) for name, item in spec.items()}
        built = Built({name: one[0] for name, one in sets.items()}, {name: one[1] for name, one in sets.items()})
    else:
        built = Built(*build_resolved(spec, key, Task if key == "task" else None, trusted=trusted))
    if trusted and key != "train_data":
        note_asked_for(built.spec)
    return built
