"""Any nesting of plain values and tensors as JSON, with the tensors set apart for a safetensors file."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel_train.errors import InputError


def encode(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """`value` as JSON, with its tensors moved into `tensors` under names that start with `path`."""
    if isinstance(value, Tensor | np.ndarray):
        tensors[path] = value.detach() if isinstance(value, Tensor) else torch.from_numpy(value.copy())
        return {"$tensor" if isinstance(value, Tensor) else "$array": path}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        items = [encode(item, f"{path}/{index}", tensors) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("$") and "/" not in key for key in value):
            return {key: encode(item, f"{path}/{key}", tensors) for key, item in value.items()}
        return {"$pairs": encode([list(pair) for pair in value.items()], path, tensors)}
    raise InputError(f"cannot save {path}, a {type(value).__name__}. Keep state in tensors, numbers, text and lists.")


def decode(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    """The inverse of `encode`."""
    if isinstance(value, list):
        return [decode(item, tensors) for item in value]
    match value:
        case {"$tensor": name}:
            return tensors[name].clone()
        case {"$array": name}:
            return tensors[name].numpy().copy()
        case {"$tuple": items}:
            return tuple(decode(items, tensors))
        case {"$pairs": pairs}:
            return dict(decode(pairs, tensors))
        case dict():
            return {key: decode(item, tensors) for key, item in value.items()}
    return value
