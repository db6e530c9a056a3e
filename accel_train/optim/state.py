"""What of an optimizer is state and what is a setting, and handing the state to a new one."""

from __future__ import annotations

import enum
import inspect
from collections import deque
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from accel_train.optim.wrappers import layers, parameters_of
from accel_train.runtime.nested import map_tensors, tensors
from accel_train.runtime.sharding import is_sharded, sharded_like

StateDict = dict[Any, Any]

MEMBERS = ("params", "param_names")
# These are never restored, as they depend on the machine.
_IMPLEMENTATION_FLAGS = {"fused", "foreach", "capturable", "differentiable"}
SCALES = {"lr_scale", "weight_decay_scale"}


class Fields(enum.Enum):
    """Which of the groups' entries are restored."""

    ALL = enum.auto()
    ALL_BUT_SCALES = enum.auto()
    """The scales follow from a config."""
    STATE = enum.auto()
    """Only what the optimizer keeps there itself, such as Prodigy's step size: the settings may have changed."""


def carry_over(old: Optimizer, new: Optimizer, known: Collection[Tensor], resized: Collection[Tensor]) -> None:
    """Give a new optimizer the old one's state, for the parameters that both hold.

    `known` are those that the old one was built with. A `resized` one keeps only state that has its new shape.
    """
    for before, after in zip(layers(old), layers(new), strict=True):
        held = parameters_of(after)
        is_as_it_was = set(held) == set(parameters_of(before)) and all(p in known and p not in resized for p in held)
        if isinstance(before, torch.optim.LBFGS) and not is_as_it_was:  # whose history is of all parameters end to end
            continue
        group_of = {parameter: group for group in before.param_groups for parameter in group["params"]}
        for group in after.param_groups:
            source = next((group_of[p] for p in group["params"] if p in known and p in group_of), None)
            fields = Fields.STATE if source is None else Fields.ALL_BUT_SCALES
            group.update(merged_fields(group, source or before.param_groups[0], after, fields))
            for parameter in (parameter for parameter in group["params"] if parameter in before.state):
                state = before.state[parameter]
                if parameter in resized and not all(_fits(tensor, parameter) for tensor in tensors(state)):
                    continue
                is_as_built = parameter in known and parameter not in resized
                after.state[parameter] = state if is_as_built else _laid_out(state, parameter, group)
        after.state.update({key: value for key, value in before.state.items() if not isinstance(key, Tensor)})
        vars(after).update(attributes_of(before))


def _laid_out(state: dict[str, Any], parameter: Tensor, group: StateDict) -> dict[str, Any]:
    """State that the user or `edit_rows` has made, copied only if it has another device or layout."""
    if all(
        each.device == parameter.device and each.stride() == parameter.stride() for each in tensors(state) if each.ndim
    ):
        return state
    return placed(state, parameter, counts_on_host=not (group.get("fused") or group.get("capturable")))


def _fits(state: Tensor, parameter: Tensor) -> bool:
    return state.ndim == 0 or (state.shape == parameter.shape and state.dtype == parameter.dtype)


def placed(state: dict[str, Any], parameter: Tensor, counts_on_host: bool) -> dict[str, Any]:
    """One parameter's state, on its device and in its layout. A fused optimizer does not count on the host."""
    may_keep_layout = counts_on_host and not is_sharded(parameter)

    def place(tensor: Tensor) -> Tensor:
        if tensor.shape != parameter.shape or tensor.is_sparse or (may_keep_layout and not tensor.is_contiguous()):
            return tensor.to(parameter.device)
        # Fused kernels walk a parameter and its moments through memory together, so their layouts must agree.
        return torch.empty_like(parameter, dtype=tensor.dtype).copy_(sharded_like(tensor, parameter))

    on_host = ("step", "mu_product") if counts_on_host else ()
    return {key: value if key in on_host else map_tensors(place, value) for key, value in state.items()}


def _settings(optimizer: Optimizer) -> set[str]:
    """What the constructors take is a setting. Whatever else an optimizer keeps is its state."""
    classes = [cls for layer in layers(optimizer) for cls in type(layer).__mro__ if "__init__" in vars(cls)]
    return {name for cls in classes for name in inspect.signature(vars(cls)["__init__"]).parameters}


def attributes_of(optimizer: Optimizer) -> dict[str, object]:
    """State that an optimizer's `state_dict` may have forgotten, such as `self.steps`. torch's own have none."""
    if type(optimizer).__module__.startswith("torch."):
        return {}
    settings = _settings(optimizer) | {"found_inf", "grad_scale"}
    return {
        name: value
        for name, value in vars(optimizer).items()
        if name.lstrip("_") not in settings
        and (isinstance(value, int | float | Tensor) or _is_history(value))
        and not isinstance(value, nn.Parameter)
        and not (isinstance(value, bool) and name.startswith("_"))  # torch's notes to itself
    }


def _is_history(value: object) -> bool:
    """A list of numbers or scalar tensors, such as the latest gradient norms."""
    if not isinstance(value, list | deque) or not value:
        return False
    return all(isinstance(each, int | float) or (type(each) is Tensor and each.ndim == 0) for each in value)


def merged_fields(group: StateDict, saved: StateDict, optimizer: Optimizer, fields: Fields) -> StateDict:
    kept = {*MEMBERS, *_IMPLEMENTATION_FLAGS}
    if fields is not Fields.ALL:
        kept |= SCALES
    if fields is Fields.STATE:
        kept |= _settings(optimizer)
    return group | {key: value for key, value in saved.items() if key not in kept}
