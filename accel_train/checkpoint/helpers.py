"""Attributes that are no modules, but have a state dict of their own."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping
from typing import Any, Protocol

from torch import Tensor, nn

from accel_train.checkpoint.encoding import decode, encode
from accel_train.config.describing import JsonObject
from accel_train.errors import InputError
from accel_train.runtime import nested
from accel_train.runtime.names import (
    MODULE_BOOKKEEPING,
    plain_namer,
)


class Helper(Protocol):
    """An attribute that keeps state but is no module, such as diffusers' `EMAModel`."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


def find_helpers(module: nn.Module) -> dict[str, Helper]:
    """By plain name, in the module and all below it. A list or dict of them counts too."""
    plain = plain_namer(module)
    found: dict[str, Helper] = {}
    for path, owner in module.named_modules():
        for name in sorted(vars(owner).keys() - MODULE_BOOKKEEPING):
            for suffix, value in _with_members(vars(owner)[name]).items():
                if _is_helper(value) and not any(value is other for other in found.values()):
                    found[plain(f"{path}.{name}{suffix}".lstrip("."))] = value
    return found


def _with_members(value: object) -> dict[str, Any]:
    if isinstance(value, dict) and _is_helper(next(iter(value.values()), None)):
        return {f".{key}": member for key, member in value.items()}
    if isinstance(value, list | tuple) and _is_helper(next(iter(value), None)):
        return {f".{index}": member for index, member in enumerate(value)}
    return {"": value}


def _is_helper(value: object) -> bool:
    has_methods = all(callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict"))
    return has_methods and not isinstance(value, nn.Module)


def collect_helpers(module: nn.Module, into: dict[str, Tensor], but: Collection[object] = ()) -> JsonObject:
    """Each helper's state, encoded. One whose state dict holds other objects is saved as any attribute is."""
    states = {}
    for name, helper in find_helpers(module).items():
        if any(helper is other for other in but):
            continue
        own: dict[str, Tensor] = {}
        with contextlib.suppress(InputError):
            states[name] = encode(helper.state_dict(), name, own)
            into.update(own)
    return states


def restore_helpers(saved: JsonObject, saved_tensors: Mapping[str, Tensor], module: nn.Module) -> list[str]:
    """Returns the names of the states that have no helper."""
    helpers = find_helpers(module)
    for name, helper in helpers.items():
        if name in saved:
            helper.load_state_dict(_placed_like(decode(saved[name], saved_tensors), helper.state_dict()))
    return [name for name in saved if name not in helpers]


def _placed_like(state: Any, current: Any) -> Any:
    """Each tensor goes to the device of the one that it replaces, if they pair up."""
    devices = [tensor.device for tensor in nested.tensors(current) if not tensor.is_meta]
    if len(devices) != len(nested.tensors(state)):
        return state
    remaining = iter(devices)
    return nested.map_tensors(lambda tensor: tensor.to(next(remaining)), state)
