"""An optimizer's state, through its own `state_dict`, and stored by the parameters' names wherever that is possible."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from math import isclose
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from accel_train.checkpoint.encoding import decode, encode
from accel_train.checkpoint.manifest import SavedGroup, SavedOptimizer
from accel_train.errors import InputError, abridged
from accel_train.optim.state import MEMBERS, SCALES, Fields, StateDict, attributes_of, merged_fields, placed
from accel_train.optim.wrappers import layers, parameters_of
from accel_train.runtime.names import named_parameters
from accel_train.runtime.nested import map_tensors
from accel_train.runtime.sharding import sharded_like

_PARAMETER_KEY = "$parameter "


def parameter_names(module: nn.Module, optimizer: Optimizer) -> dict[Tensor, str]:
    names: dict[Tensor, str] = {parameter: name for name, parameter in named_parameters(module).items()}
    if not all(parameter in names for parameter in parameters_of(optimizer)):
        raise InputError("the optimizer holds parameters that the module lacks. Put all networks in one nn.ModuleDict.")
    return {parameter: names[parameter] for parameter in parameters_of(optimizer)}


def collect_optimizer(
    module: nn.Module,
    optimizer: Optimizer,
    tensors: dict[str, Tensor],
    field_tensors: dict[str, Tensor],
    lead: str = "",
) -> SavedOptimizer:
    """The state's tensors go into `tensors`, and any in the groups into `field_tensors`, under names after `lead`."""
    names = parameter_names(module, optimizer)
    entries = dict(optimizer.state_dict())
    groups, state = optimizer.param_groups, {}
    other_state = {}
    if _has_torch_layout(entries, optimizer):
        groups, other_state = entries.pop("param_groups"), dict(entries.pop("state"))
        for key, parameter in _by_key(groups, optimizer).items():
            if own := other_state.pop(key, None):
                state[names[parameter]] = encode(own, lead + names[parameter], tensors)
    saved_groups = []
    for index, (group, live) in enumerate(zip(groups, optimizer.param_groups, strict=True)):
        fields = {key: value for key, value in group.items() if key not in MEMBERS}
        members = [names[parameter] for parameter in live["params"]]
        saved_groups.append(SavedGroup(members, encode(fields, f"{lead}groups/{index}", field_tensors)))

    def optional(name: str, value: Any) -> Any:
        value = _with_keys(value, lambda key: _PARAMETER_KEY + names[key] if isinstance(key, Tensor) else key)
        return encode(value, f"{lead}${name}", tensors) if value else None

    attributes = [attributes_of(layer) for layer in layers(optimizer)]
    return SavedOptimizer(
        type(optimizer).__name__,
        saved_groups,
        state,
        other_state=optional("other_state", other_state),
        other_entries=optional("other_entries", entries),
        attributes=optional("attributes", attributes if any(attributes) else None),
    )


def restore_optimizer(
    saved: SavedOptimizer, tensors: Mapping[str, Tensor], module: nn.Module, optimizer: Optimizer, fields: Fields
) -> list[str]:
    """Give the optimizer its saved state. Returns a warning for each piece that it could not be given."""
    target = next((layer for layer in layers(optimizer) if type(layer).__name__ == saved.kind), None)
    if target is None:
        return [f"the checkpoint holds no state for {type(optimizer).__name__}: it starts afresh"]
    warnings = []
    if target is not optimizer:
        warnings.append(
            f"the checkpoint holds the state of {saved.kind}, but not of {type(optimizer).__name__} around it"
        )
    names = parameter_names(module, target)
    by_name = {_PARAMETER_KEY + name: parameter for parameter, name in names.items()}

    def decoded(value: Any) -> Any:
        return _with_keys(decode(value, tensors), lambda key: by_name.get(key, key))

    current, entries = target.state_dict(), decoded(saved.other_entries) or {}
    if _has_torch_layout(current, target):
        entries = dict(current) | entries | _by_position(saved, tensors, current, target, names, fields)
        entries["state"] |= decoded(saved.other_state) or {}
        if unused := sorted(saved.state.keys() - set(names.values())):
            warnings.append(f"the saved optimizer state of {abridged(unused)} is dropped, as they no longer train")
    elif entries and [group.names for group in saved.groups] == _names_by_group(target, names):
        _merge_inner_groups(entries, target, fields)
    else:
        return [f"{saved.kind} keeps its state by position, and its parameters have changed: it starts afresh"]

    _load(target, entries)
    for layer, attributes in zip(layers(target), decoded(saved.attributes) or [], strict=False):
        device = parameters_of(target)[0].device
        vars(layer).update(map_tensors(lambda tensor: tensor.to(device), attributes))  # noqa: B023
    with torch.no_grad():
        weights = decode(saved.training_weights, tensors) or {}
        for parameter, name in names.items():
            if name in weights:
                parameter.copy_(sharded_like(weights[name], parameter))
    return warnings


def changed_scales(
    saved: SavedOptimizer, tensors: Mapping[str, Tensor], module: nn.Module, optimizer: Optimizer
) -> list[str]:
    """A sentence for each scheduled field of which some parameters now get another share than they had."""
    then = {name: group.fields for group in saved.groups for name in group.names}
    by_group = zip(optimizer.param_groups, _names_by_group(optimizer, parameter_names(module, optimizer)), strict=True)
    now = {name: group for group, names in by_group for name in names if name in then}
    sentences = []
    for key in sorted(SCALES):
        shares = {name: (decode(then[name].get(key), tensors), group.get(key)) for name, group in now.items()}
        if names := [name for name, (a, b) in shares.items() if a is not None and b is not None and not isclose(a, b)]:
            sentences.append(f"{abridged(names)} get another share of {key.removesuffix('_scale')} than before")
    return sentences


def _has_torch_layout(entries: object, optimizer: Optimizer) -> bool:
    if not isinstance(entries, Mapping) or not {"state", "param_groups"} <= entries.keys():
        return False
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    return [len(group["params"]) for group in entries["param_groups"]] == sizes


def _by_key(groups: list[StateDict], optimizer: Optimizer) -> dict[object, Tensor]:
    """The parameter that each key in a state dict's groups stands for."""
    keys = [key for group in groups for key in group["params"]]
    return dict(zip(keys, parameters_of(optimizer), strict=True))


def _names_by_group(optimizer: Optimizer, names: dict[Tensor, str]) -> list[list[str]]:
    return [[names[parameter] for parameter in group["params"]] for group in optimizer.param_groups]


def _with_keys(value: Any, rename: Callable[[Any], object]) -> Any:
    if isinstance(value, Mapping):
        return {rename(key): _with_keys(item, rename) for key, item in value.items()}
    return [_with_keys(item, rename) for item in value] if isinstance(value, list) else value


def _by_position(
    saved: SavedOptimizer,
    tensors: Mapping[str, Tensor],
    current: StateDict,
    optimizer: Optimizer,
    names: dict[Tensor, str],
    fields: Fields,
) -> StateDict:
    """The optimizer's own `state` and `param_groups`, with the saved values in the places that they have now."""
    group_of = {name: group for group in saved.groups for name in group.names}
    state, groups = dict(current["state"]), []
    for index, (group, members) in enumerate(
        zip(current["param_groups"], _names_by_group(optimizer, names), strict=True)
    ):
        sources = [group_of[name] for name in members if name in group_of]
        if sources:
            groups.append(merged_fields(group, decode(sources[0].fields, tensors), optimizer, fields))
        else:  # its parameters are new, and some optimizers need all groups to agree on their state
            groups.append(merged_fields(group, decode(saved.groups[0].fields, tensors), optimizer, Fields.STATE))
        counts_on_host = not (group.get("fused") or group.get("capturable"))
        for key, name, parameter in zip(group["params"], members, optimizer.param_groups[index]["params"], strict=True):
            if name in saved.state:
                state[key] = placed(decode(saved.state[name], tensors), parameter, counts_on_host)
            elif name in group_of:
                state.pop(key, None)
    return {"state": state, "param_groups": groups}


def _merge_inner_groups(entries: StateDict, optimizer: Optimizer, fields: Fields) -> None:
    """Treat the state dict of a wrapped optimizer, wherever its wrapper has put it, as any other's."""
    for inner in entries.values():
        if not _has_torch_layout(inner, optimizer):
            continue
        for group, live in zip(inner["param_groups"], optimizer.param_groups, strict=True):
            group.update(merged_fields(live | {"params": group["params"]}, group, optimizer, fields))
            counts_on_host = not (live.get("fused") or live.get("capturable"))
            for key, parameter in zip(group["params"], live["params"], strict=True):
                if key in inner["state"]:
                    inner["state"][key] = placed(inner["state"][key], parameter, counts_on_host)


def _load(optimizer: Optimizer, entries: StateDict) -> None:
    """`load_state_dict`, without torch's casts, and with the groups still the objects that others may hold."""
    groups = list(optimizer.param_groups)
    given = _with_keys(entries, lambda key: key)  # a copy of the containers, which the optimizer may take apart
    optimizer.load_state_dict(entries)
    _undo_casts(optimizer.state_dict(), given)
    for index, (group, loaded) in enumerate(zip(groups, optimizer.param_groups, strict=True)):
        for key, value in loaded.items():
            if isinstance(group.get(key), Tensor) and isinstance(value, Tensor | int | float):
                group[key].copy_(torch.as_tensor(value))  # a CUDA graph may be reading this very tensor
            elif isinstance(value, Tensor) and value.ndim == 0 and key in ("lr", "weight_decay"):
                group[key] = value.item()  # it was saved on a device that keeps them in tensors
            else:
                group[key] = value
        optimizer.param_groups[index] = group


def _undo_casts(loaded: Any, given: Any) -> None:
    """torch casts all state to its parameter's dtype, and garbles text. `loaded` holds the optimizer's live dicts."""
    if not isinstance(loaded, MutableMapping) or not isinstance(given, Mapping):
        return
    for key in given.keys() & loaded.keys():
        if isinstance(given[key], Mapping):
            _undo_casts(loaded[key], given[key])
        elif _was_cast(loaded[key], given[key]):
            loaded[key] = given[key]


def _was_cast(loaded: Any, given: Any) -> bool:
    if isinstance(loaded, Tensor) and isinstance(given, Tensor):
        return loaded.dtype != given.dtype and loaded.shape == given.shape
    if isinstance(given, list | tuple) and type(loaded) is type(given):
        return any(map(_was_cast, loaded, given))
    return isinstance(given, str | deque) and type(loaded) is type(given)
