"""`extends`: laying one config's values over another's."""

from __future__ import annotations

from typing import Any

ALTERNATIVES = (("steps", "epochs"), ("eval_every", "eval_every_epochs"))
"""Keys of which one replaces the other."""

_WARM_UPS = ("warmup_steps", "warmup_epochs", "warmup_fraction")
_SPECS = ("task", "train_data", "val_data", "optimizer")


def laid_over(base: dict[str, Any], own: dict[str, Any], alternatives: Any = ALTERNATIVES) -> dict[str, Any]:
    """Mappings are merged key by key. Any other value replaces the one below it, and so does another class."""
    replaced = {key for keys in alternatives if any(own.get(key) is not None for key in keys) for key in keys}
    values = {key: value for key, value in base.items() if key not in replaced}
    for key, value in own.items():
        below = values.get(key)
        if key in _SPECS and isinstance(below, str):
            below = {"class_path": below}
        if isinstance(value, dict) and isinstance(below, dict) and _describes_the_same(below, value):
            value = laid_over(below, value, [_WARM_UPS] if key == "init_args" else [])
        values[key] = value
    return values


def _describes_the_same(below: dict[str, Any], value: dict[str, Any]) -> bool:
    """An empty mapping clears, and one dataset is never merged with several by name."""
    if "class_path" in value:
        return below.get("class_path") == value["class_path"]
    return bool(value) and ("class_path" not in below or "init_args" in value)
