"""Objects as plain values: enough to rebuild one, or else to notice that it has changed."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import functools
import hashlib
import inspect
import os
import re
import sys
import types
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from accel_train.runtime.sharding import is_sharded
from accel_train.runtime.tensors import as_bytes
from accel_train.schedules import Schedule

JsonObject = dict[str, Any]
"""The user's settings, arguments or state, in the plain values that JSON holds."""

CONTENTS = "$contents"
"""The key of the digests of what an object holds."""

UNKNOWN = "$unknown"
"""Stands for a setting that a run did not record. It is equal to any value."""


class Rebuildable(nn.Module):
    """A module that notes its constructor's arguments, as plain values, in `init_args`."""

    init_args: JsonObject

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)
        vars(module)["init_args"] = _by_name(cls, args, kwargs)  # before `__init__`, which may edit them
        return module


def _by_name(cls: type[Rebuildable], args: tuple[Any, ...], kwargs: dict[str, Any]) -> JsonObject:
    """A call's arguments with the defaults filled in. A call that does not fit is left for `__init__` to refuse."""
    named: dict[str, Any] = {}
    for position, parameter in enumerate(list(inspect.signature(cls.__init__).parameters.values())[1:]):
        if parameter.kind is parameter.VAR_POSITIONAL:
            if args[position:]:
                named[parameter.name] = _named_after("*", args[position:])
            args = ()
        elif position < len(args):
            named[parameter.name] = args[position]
        elif parameter.default is not parameter.empty and not is_opaque(describe(parameter.default)):
            named[parameter.name] = parameter.default
    return describe(named | kwargs)


def class_path(cls: type) -> str:
    """The shortest dotted name of a class, which for ours is the public one."""
    segments, name = cls.__module__.split("."), cls.__qualname__
    for end in range(1, len(segments)):
        package = ".".join(segments[:end])
        if getattr(sys.modules.get(package), name, None) is cls:
            return f"{package}.{name}"
    return ".".join([*segments, name])


def describe(value: Any) -> Any:
    """`value` as JSON. What could not be rebuilt from JSON becomes `{"object": its name}`."""
    if isinstance(value, enum.Enum):
        return describe(value.value)
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool):
        return value
    for plain in (int, float, str):
        if isinstance(value, plain):
            return plain(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, torch.dtype):
        return {"object": str(value)}
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: describe(item) for key, item in value.items()}
    if isinstance(value, Mapping | set | frozenset | range | bytes | torch.Tensor | np.ndarray):
        return _opaque(value) | _contents(_digests(value))
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: describe(getattr(value, field.name)) for field in dataclasses.fields(value) if field.init}
        return {"class_path": class_path(type(value)), "init_args": fields} if isinstance(value, Schedule) else fields
    if isinstance(value, nn.Module) and isinstance(getattr(value, "init_args", None), dict):
        return {"class_path": class_path(type(value)), "init_args": value.init_args}
    if isinstance(value, Schedule):
        return describe(vars(value).get("_spec")) or _named_after(type(value).__name__, vars(value))
    if isinstance(value, functools.partial):
        return _named_after(describe(value.func).get("object"), [value.args, value.keywords])
    if isinstance(value, nn.Module):
        layers = [[type(layer).__name__, layer.extra_repr(), _plain_attributes(layer)] for layer in value.modules()]
        settings = re.sub(r" at 0x[0-9a-f]+", "", repr(layers))
        name = f"{type(value).__name__} {hashlib.sha256(settings.encode()).hexdigest()[:12]}"
        is_a_loss = next(value.parameters(), None) is None  # whose buffers are settings, such as class weights
        return {"object": name} | _contents([digest(buffer) for buffer in value.buffers() if is_a_loss])
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return {"object": type(value).__name__, "attributes": describe(vars(value))}
    if hasattr(value, "state_dict") or hasattr(value, "__len__") or hasattr(value, "__name__"):
        return _opaque(value)  # what these hold is state, data or code
    public = [item for name, item in getattr(value, "__dict__", {}).items() if not name.startswith("_")]
    return _opaque(value) | _contents([digest(item) for item in public if isinstance(item, torch.Tensor | np.ndarray)])


def _opaque(value: Any) -> JsonObject:
    name = getattr(value, "__name__", None)
    return {"object": name} if name else {"object": type(value).__name__, "attributes": _plain_attributes(value)}


def _contents(digests: list[str]) -> JsonObject:
    return {CONTENTS: digests} if digests else {}


def _named_after(lead: object, members: Any) -> JsonObject:
    """An object whose name spells out its members. Their digests are kept apart, so that the name stays readable."""
    digests: list[str] = []

    def without_digests(described: Any) -> Any:
        if isinstance(described, list):
            return [without_digests(item) for item in described]
        if not isinstance(described, dict):
            return described
        digests.extend(described.get(CONTENTS, []))
        return {key: without_digests(item) for key, item in described.items() if key != CONTENTS}

    return {"object": f"{lead}{without_digests(describe(members))}"} | _contents(digests)


def _digests(value: Any) -> list[str]:
    """A parameter gives none, as its values are only where training starts."""
    if isinstance(value, nn.Parameter):
        return []
    if isinstance(value, Mapping):
        return [digest(sorted(repr(describe([key, item])) for key, item in value.items()))]
    if isinstance(value, set | frozenset):
        return [digest(sorted(repr(describe(item)) for item in value))]
    return [digest(value)]


def digest(value: object) -> str:
    """A short hash of a tensor's or an array's values, or of anything else's `repr`."""
    if isinstance(value, torch.Tensor) and is_sharded(value):  # whose values no one process has
        return digest(["sharded", value.shape])
    if isinstance(value, torch.Tensor) and (value.is_nested or value.is_mkldnn):
        return digest([digest(part) for part in (value.unbind() if value.is_nested else [value.to_dense()])])
    if isinstance(value, torch.Tensor) and not value.is_meta:
        dense = value.dequantize() if value.is_quantized else value.detach().cpu()
        if dense.layout != torch.strided:
            entries = dense.to_sparse_coo().coalesce()
            return digest([digest(entries.indices()), digest(entries.values())])
        shape, data = tuple(dense.shape), as_bytes(dense).numpy()
    elif isinstance(value, np.ndarray) and value.dtype != object:
        shape, data = value.shape, np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    else:
        text = repr(describe(value.tolist()) if isinstance(value, np.ndarray) else value)
        shape, data = (), np.frombuffer(text.encode(errors="backslashreplace"), np.uint8)
    hasher = hashlib.sha256(repr(shape).encode())
    hasher.update(data.data)
    return hasher.hexdigest()[:16]


def _plain_attributes(value: Any) -> dict[str, Any]:
    """What an object's settings look like from outside, so that a resume notices a change."""
    public = {k: v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("_") and k != "training"}
    return {name: item for name, item in public.items() if isinstance(item, int | float | str)}


def is_spec(value: Any) -> bool:
    return isinstance(value, Mapping) and "class_path" in value


def is_opaque(value: Any) -> bool:
    """Whether `describe` met something in `value` that it could only name."""
    if isinstance(value, Mapping):
        return set(value) - {CONTENTS} in ({"object"}, {"object", "attributes"}) or any(map(is_opaque, value.values()))
    return isinstance(value, list) and any(map(is_opaque, value))
