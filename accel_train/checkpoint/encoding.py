"""Any nesting of plain values and tensors as JSON, with the tensors set apart for a safetensors file."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel_train.errors import InputError


def encode(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """`value` as JSON, with its tensors moved into `tensors` under names that start with `path`."""
    if isinstance(value, Tensor) and value.is_sparse:
        # Private names: the public ones need a coalesced tensor, and coalescing changes how later sums round.
        entries = [value._indices(), value._values(), list(value.shape), value.is_coalesced()]
        return {"$sparse": encode(entries, path, tensors)}
    if isinstance(value, Tensor):
        tensors[path] = value.detach()
        return {"$tensor": path} | _layout(value)
    if isinstance(value, np.ndarray):
        tensors[path] = torch.from_numpy(value.copy())
        return {"$array": path}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [encode(item, f"{path}/{index}", tensors) for index, item in enumerate(value)]
    if isinstance(value, tuple):
        return {"$tuple": encode(list(value), path, tensors)}
    if isinstance(value, set):
        return {"$set": encode(sorted(value, key=repr), path, tensors)}
    if isinstance(value, deque):
        return {"$deque": encode(list(value), path, tensors), "maxlen": value.maxlen}
    if isinstance(value, torch.dtype):
        return {"$dtype": str(value).removeprefix("torch.")}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("$") and "/" not in key for key in value):
            return {key: encode(item, f"{path}/{key}", tensors) for key, item in value.items()}
        return {"$pairs": encode([list(pair) for pair in value.items()], path, tensors)}
    raise InputError(f"cannot save {path}, a {type(value).__name__}. Keep state in tensors, numbers, text and lists.")


def _layout(tensor: Tensor) -> dict[str, list[int]]:
    """The order of the dimensions in memory, if unusual. A product with a transposed matrix rounds differently."""
    is_usual = tensor.layout != torch.strided or tensor.is_contiguous()
    if is_usual or tensor.is_contiguous(memory_format=torch.channels_last):  # which follows from the parameter's
        return {}
    return {"dim_order": list(tensor.dim_order())}


def decode(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    """The inverse of `encode`."""
    if isinstance(value, list):
        return [decode(item, tensors) for item in value]
    match value:
        case {"$tensor": name, "dim_order": order}:
            stored = tensors[name]
            return torch.empty_permuted(stored.shape, order, dtype=stored.dtype, device=stored.device).copy_(stored)
        case {"$tensor": name}:
            return tensors[name].clone()
        case {"$sparse": entries}:
            indices, values, shape, is_coalesced = decode(entries, tensors)
            return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=is_coalesced, check_invariants=True)
        case {"$array": name}:
            return tensors[name].numpy().copy()
        case {"$tuple": items}:
            return tuple(decode(items, tensors))
        case {"$set": items}:
            return set(decode(items, tensors))
        case {"$deque": items, "maxlen": maxlen}:
            return deque(decode(items, tensors), maxlen)
        case {"$dtype": name} if isinstance(dtype := getattr(torch, name, None), torch.dtype):
            return dtype
        case {"$pairs": pairs}:
            return dict(decode(pairs, tensors))
        case dict():
            return {key: decode(item, tensors) for key, item in value.items()}
    return value
