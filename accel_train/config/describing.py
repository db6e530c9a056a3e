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

from accel_train.schedules import Schedule

JsonObject = dict[str, Any]
"""The user's settings, arguments or state, in the plain values that JSON holds."""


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
                named[parameter.name] = {"object": f"*{describe(args[position:])}"}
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
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: describe(getattr(value, field.name)) for field in dataclasses.fields(value) if field.init}
        return {"class_path": class_path(type(value)), "init_args": fields} if isinstance(value, Schedule) else fields
    if isinstance(value, nn.Module) and isinstance(getattr(value, "init_args", None), dict):
        return {"class_path": class_path(type(value)), "init_args": value.init_args}
    if isinstance(value, Schedule):
        return describe(vars(value).get("_spec") or {"object": f"{type(value).__name__}{describe(vars(value))}"})
    if isinstance(value, functools.partial):
        return {"object": f"{describe(value.func).get('object')}{describe([value.args, value.keywords])}"}
    if isinstance(value, nn.Module):
        layers = [[type(layer).__name__, layer.extra_repr(), _plain_attributes(layer)] for layer in value.modules()]
        settings = re.sub(r" at 0x[0-9a-f]+", "", repr(layers))
        return {"object": f"{type(value).__name__} {hashlib.sha256(settings.encode()).hexdigest()[:12]}"}
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return {"object": type(value).__name__, "attributes": describe(vars(value))}
    name = getattr(value, "__name__", None)
    return {"object": name} if name else {"object": type(value).__name__, "attributes": _plain_attributes(value)}


def _plain_attributes(value: Any) -> dict[str, Any]:
    """What an object's settings look like from outside, so that a resume notices a change."""
    public = {k: v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("_") and k != "training"}
    return {name: item for name, item in public.items() if isinstance(item, int | float | str)}


def is_spec(value: Any) -> bool:
    return isinstance(value, Mapping) and "class_path" in value


def is_opaque(value: Any) -> bool:
    """Whether `describe` met something in `value` that it could only name."""
    if isinstance(value, Mapping):
        return set(value) in ({"object"}, {"object", "attributes"}) or any(map(is_opaque, value.values()))
    return isinstance(value, list) and any(map(is_opaque, value))
