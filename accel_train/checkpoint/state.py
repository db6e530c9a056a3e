"""Between live modules and optimizers, and a checkpoint's contents."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from accel_train.checkpoint.encoding import decode, encode
from accel_train.checkpoint.format import EXTRA, MODEL, OPTIMIZER, Contents
from accel_train.checkpoint.helpers import collect_helpers, restore_helpers
from accel_train.checkpoint.left_out import check_left_out
from accel_train.checkpoint.manifest import Manifest, SavedOptimizer
from accel_train.checkpoint.modules import compare, copy_into, reformed_buffers, register_buffers
from accel_train.checkpoint.optimizers import collect_optimizer, parameter_names
from accel_train.config.describing import describe
from accel_train.config.optimizers import MAIN
from accel_train.errors import InputError, abridged
from accel_train.optim.wrappers import Modes
from accel_train.runtime.console import warn_once
from accel_train.runtime.names import EXTRA_STATE, named_parameters, plain_state, unwrap
from accel_train.task import Task


def collect(module: nn.Module, optimizers: Mapping[str, Optimizer], step: int, extra: Any = None) -> Contents:
    """The state as it is now. Its tensors are the live ones, not copies."""
    tensors: dict[str, dict[str, Tensor]] = {MODEL: {}, OPTIMIZER: {}, EXTRA: {}}
    encoded_state = {}
    for name, value in plain_state(module).items():
        if isinstance(value, Tensor) and not name.endswith(EXTRA_STATE):
            tensors[MODEL][name] = value
        else:
            encoded_state[name] = encode(value, name, tensors[EXTRA])
    helpers, warnings = collect_helpers(module, tensors[EXTRA])
    for warning in warnings:
        warn_once(warning)
    parameters, task = named_parameters(module), unwrap(module)
    saved = {
        name: _collect_with_average(module, optimizer, tensors, lead="" if name == MAIN else f"{name}:")
        for name, optimizer in optimizers.items()
    }
    manifest = Manifest(
        step=step,
        extra=encode(extra, "extra", tensors[EXTRA]),
        module_state=encoded_state,
        helpers=helpers,
        parameters=list(parameters),
        task=describe(task) if isinstance(task, Task) else None,
        optimizer=saved.pop(MAIN, None),
        optimizers=saved,
    )
    for file in tensors.values():
        for name, tensor in file.items():
            _check_storable(name, tensor)
    frozen = frozenset(name for name, parameter in parameters.items() if not parameter.requires_grad)
    return Contents(manifest, tensors, frozen)


def _collect_with_average(
    module: nn.Module, optimizer: Optimizer, tensors: dict[str, dict[str, Tensor]], lead: str
) -> SavedOptimizer:
    """With an optimizer that has modes, the model's file gets the average, as that is what users load and export."""
    modes, weights = Modes(optimizer), None
    if modes.is_training:
        names = parameter_names(module, optimizer)
        with modes.averaged():
            averages = {parameter: parameter.detach().clone() for parameter in names}
        for name, parameter in named_parameters(module, aliases=True).items():
            if parameter in averages and name in tensors[MODEL]:
                tensors[MODEL][name] = averages[parameter]
        weights = encode(
            {name: parameter for parameter, name in names.items()}, f"{lead}$training_weights", tensors[OPTIMIZER]
        )
    saved = collect_optimizer(module, optimizer, tensors[OPTIMIZER], tensors[EXTRA], lead)
    return dataclasses.replace(saved, training_weights=weights)


def _check_storable(name: str, tensor: Tensor) -> None:
    if tensor.is_meta:
        raise InputError(f"{name} is on the meta device, and has no values to save. Build or load it first.")
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.dtype in (torch.complex128, torch.complex32):
        raise InputError(
            f"safetensors cannot hold {name} ({tensor.layout}, {tensor.dtype}). Store it in another form, "
            "or if it is a constant buffer, register it with persistent=False."
        )


def module_state(contents: Contents) -> dict[str, Any]:
    """The saved state dict: tensors, and any module's extra state."""
    extra = {name: decode(value, contents.tensors[EXTRA]) for name, value in contents.manifest.module_state.items()}
    return contents.tensors[MODEL] | extra


def restore_module(contents: Contents, module: nn.Module) -> list[str]:
    """Load all of the module's state, or fail without changing any. Returns warnings for the user.

    The very Task that was saved also takes the buffers that training has added or resized.
    """
    check_left_out(contents, module)
    return restore_checked(contents, module)


def restore_checked(contents: Contents, module: nn.Module) -> list[str]:
    """`restore_module`, for a module whose values are known to be right for the tensors that were left out."""
    manifest, task = contents.manifest, unwrap(module)
    own = {name: value for name, value in plain_state(module).items() if name in manifest.left_out}
    comparison = compare(module, module_state(contents) | own)
    saved, expected = comparison
    is_same_task = isinstance(task, Task) and describe(task) == manifest.task
    reformed = reformed_buffers(module, comparison, set(manifest.parameters)) if is_same_task else []
    expected.update({name: saved[name] for name in reformed})
    problems = {
        "it lacks": [name for name in expected if name not in saved and not name.endswith(EXTRA_STATE)],
        "it also has": [name for name in saved if name not in expected],
        "shapes differ for": [name for name in expected if name in saved and comparison.differs_in_shape(name)],
    }
    if found := [f"{words} {abridged(names)}" for words, names in problems.items() if names]:
        raise InputError(
            f"the checkpoint does not fit the module: {'; '.join(found)}. "
            "To take the weights that do fit, start a new run with load_weights and strict: false."
        )
    del comparison, expected, own  # a tensor on the meta device cannot be filled while it has aliases
    register_buffers(module, {name: saved[name] for name in reformed})
    copy_into(module, saved)
    warnings = restore_helpers(manifest.helpers, contents.tensors[EXTRA], module)
    if reformed:
        warnings.append(f"the buffers {abridged(reformed)} take the checkpoint's form, and not that of a new Task")
    return warnings
