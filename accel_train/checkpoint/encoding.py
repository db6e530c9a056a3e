"""Any nesting of plain values and tensors as JSON, with the tensors set apart for a safetensors file.

{"$tensor": name} and {"$array": name} name an entry of that file, and a tensor that was transposed in memory also has a
`dim_order`. {"$sparse": [indices, values, shape, is_coalesced]}, `$compressed`, `$quantized`, `$nested`, `$mkldnn` and
`$complex` list the parts of a tensor that safetensors cannot hold. An exported file has those as <name>/<number>, with
this JSON as bytes in <name>/$outline. There are also `$tuple`, `$set`, `$deque` with `maxlen`, `$dtype`, and `$pairs`
for a dict whose keys are not all plain text.
"""

import json
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel_train.errors import InputError
from accel_train.runtime.tensors import KINDS, is_storable, put_together, taken_apart

_OUTLINE = "/$outline"


def encode(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """`value` as JSON, with its tensors moved into `tensors` under names that start with `path`."""
    if isinstance(value, Tensor) and not is_storable(value):
        kind, parts = taken_apart(value)
        return {f"${kind}": encode(parts, path, tensors)}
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
    if tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last):  # as its parameter is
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
        case dict() if kind := next((kind for kind in KINDS if f"${kind}" in value), None):
            return put_together(kind, decode(value[f"${kind}"], tensors))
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


def in_storable_parts(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """For a file of tensors alone: the parts of one that is not storable, and as bytes the JSON that joins them."""
    parts: dict[str, Tensor] = {}
    outline = json.dumps(encode(tensor, name, parts)).encode()
    copies = {key: part.clone(memory_format=torch.contiguous_format) for key, part in parts.items()}
    return copies | {name + _OUTLINE: torch.tensor(list(outline), dtype=torch.uint8)}


def with_parts_joined(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `in_storable_parts`, for a whole file."""
    names = [name.removesuffix(_OUTLINE) for name in tensors if name.endswith(_OUTLINE)]
    joined = {name: decode(json.loads(bytes(tensors[name + _OUTLINE].tolist())), tensors) for name in names}
    return {name: tensor for name, tensor in tensors.items() if name.partition("/")[0] not in joined} | joined
