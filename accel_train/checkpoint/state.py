"""Between live modules and optimizers, and a checkpoint's contents. Everything goes by name, never by position."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from accel_train.checkpoint.encoding import decode, encode
from accel_train.checkpoint.format import EXTRA, MODEL, OPTIMIZER, Contents
from accel_train.checkpoint.manifest import Manifest, SavedGroup, SavedOptimizer
from accel_train.config.describing import describe
from accel_train.errors import InputError, abridged
from accel_train.runtime.compat import EXTRA_STATE
from accel_train.runtime.names import named_parameters, plain_namer, plain_state, unwrap
from accel_train.runtime.nested import map_tensors
from accel_train.runtime.sharding import sharded_like
from accel_train.task import Task

# How an optimizer computes belongs to the machine that it runs on, and its parameters to the module.
_NOT_RESTORED = {"params", "param_names", "fused", "foreach", "capturable", "differentiable"}


def _inner(optimizer: Optimizer) -> Optimizer:
    """The optimizer inside Accelerate's wrapper."""
    return getattr(optimizer, "optimizer", optimizer)


def _parameter_names(module: nn.Module, optimizer: Optimizer) -> dict[Tensor, str]:
    names: dict[Tensor, str] = {parameter: name for name, parameter in named_parameters(module).items()}
    owned = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if not all(parameter in names for parameter in owned):
        raise InputError("the optimizer holds parameters that the module lacks. Put all networks in one nn.ModuleDict.")
    return {parameter: names[parameter] for parameter in owned}


def collect(module: nn.Module, optimizer: Optimizer | None, step: int, extra: Any = None) -> Contents:
    """The state as it is now. Its tensors are the live ones, not copies."""
    tensors: dict[str, dict[str, Tensor]] = {MODEL: {}, OPTIMIZER: {}, EXTRA: {}}
    encoded_state = {}
    for name, value in plain_state(module).items():
        if isinstance(value, Tensor) and not name.endswith(EXTRA_STATE):
            tensors[MODEL][name] = value
        else:
            encoded_state[name] = encode(value, name, tensors[EXTRA])
    parameters, task = named_parameters(module), unwrap(module)
    manifest = Manifest(
        step=step,
        extra=encode(extra, "extra", tensors[EXTRA]),
        module_state=encoded_state,
        parameters=list(parameters),
        task=describe(task) if isinstance(task, Task) else None,
        optimizer=None if optimizer is None else _collect_optimizer(module, _inner(optimizer), tensors),
    )
    for name, tensor in (tensors[MODEL] | tensors[EXTRA]).items():
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.dtype in (torch.complex128, torch.complex32):
            raise InputError(
                f"safetensors cannot hold {name} ({tensor.layout}, {tensor.dtype}). Store it in another form, "
                "or if it is a constant buffer, register it with persistent=False."
            )
    frozen = frozenset(name for name, parameter in parameters.items() if not parameter.requires_grad)
    return Contents(manifest, tensors, frozen)


def _collect_optimizer(
    module: nn.Module, optimizer: Optimizer, tensors: dict[str, dict[str, Tensor]]
) -> SavedOptimizer:
    names = _parameter_names(module, optimizer)
    groups = []
    for index, group in enumerate(optimizer.param_groups):
        fields = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        members = [names[parameter] for parameter in group["params"]]
        groups.append(SavedGroup(members, encode(fields, f"groups/{index}", tensors[EXTRA])))
    state = {
        name: encode(optimizer.state[parameter], name, tensors[OPTIMIZER])
        for parameter, name in names.items()
        if optimizer.state.get(parameter)
    }
    return SavedOptimizer(type(optimizer).__name__, groups, state)


def check_optimizer(contents: Contents, module: nn.Module, optimizer: Optimizer, source: object) -> None:
    """Refuse an optimizer that cannot take the saved state."""
    saved, wanted = contents.manifest.optimizer, type(_inner(optimizer)).__name__
    if saved is None or saved.kind != wanted:
        kind = saved.kind if saved else "no optimizer"
        raise InputError(f"{source} holds the state of {kind}, not of {wanted}. Load it without.")
    _parameter_names(module, optimizer)


def copy_into(module: nn.Module, values: Mapping[str, Any]) -> None:
    """Load values by plain name, leaving the module's other state alone."""
    plain = plain_namer(module)
    state = module.state_dict()
    for name, current in state.items():
        if (key := plain(name)) in values:
            state[name] = sharded_like(values[key], current) if isinstance(current, Tensor) else values[key]
    module.load_state_dict(state)


def module_state(contents: Contents) -> dict[str, Any]:
    """The saved state dict: tensors, and any module's extra state."""
    extra = {name: decode(value, contents.tensors[EXTRA]) for name, value in contents.manifest.module_state.items()}
    return contents.tensors[MODEL] | extra


def differs_in_shape(name: str, value: Any, current: Any) -> bool:
    fixed = isinstance(current, Tensor) and not nn.parameter.is_lazy(current) and not name.endswith(EXTRA_STATE)
    return fixed and getattr(value, "shape", None) != current.shape


def restore_module(contents: Contents, module: nn.Module) -> None:
    """Load all of the module's state, or fail without changing any."""
    saved, current = module_state(contents), plain_state(module)
    problems = {
        "it lacks": [name for name in current if name not in saved and not name.endswith(EXTRA_STATE)],
        "it also has": [name for name in saved if name not in current],
        "shapes differ for": [n for n in current if n in saved and differs_in_shape(n, saved[n], current[n])],
    }
    if found := [f"{words} {abridged(names)}" for words, names in problems.items() if names]:
        raise InputError(
            f"the checkpoint does not fit the module: {'; '.join(found)}. "
            "To take the weights that do fit, start a new run with load_weights and strict: false."
        )
    copy_into(module, saved)


def restore_optimizer(contents: Contents, module: nn.Module, optimizer: Optimizer, *, fields: bool) -> None:
    """Give each parameter its saved state and, with `fields`, each group its saved settings."""
    optimizer, saved = _inner(optimizer), contents.manifest.optimizer
    assert saved is not None
    names = _parameter_names(module, optimizer)
    saved_fields = {name: group.fields for group in saved.groups for name in group.names}
    for group in optimizer.param_groups:
        if fields and group["params"]:
            for key, value in decode(saved_fields.get(names[group["params"][0]], {}), contents.tensors[EXTRA]).items():
                if isinstance(group.get(key), Tensor):
                    group[key].copy_(torch.as_tensor(value))
                elif key not in _NOT_RESTORED:
                    group[key] = value.item() if isinstance(value, Tensor) and key in group else value
        counts_on_host = not (group.get("fused") or group.get("capturable"))
        for parameter in group["params"]:
            if names[parameter] in saved.state:
                state = decode(saved.state[names[parameter]], contents.tensors[OPTIMIZER])
                optimizer.state[parameter] = placed(state, parameter, counts_on_host)
            elif names[parameter] in saved_fields:
                optimizer.state.pop(parameter, None)


def placed(state: dict[str, Any], parameter: Tensor, counts_on_host: bool) -> dict[str, Any]:
    def place(tensor: Tensor) -> Tensor:
        if tensor.shape != parameter.shape:
            return tensor.to(parameter.device)
        # Fused kernels walk a parameter and its moments through memory together, so their layouts must agree.
        return torch.empty_like(parameter, dtype=tensor.dtype).copy_(sharded_like(tensor, parameter))

    on_host = ("step", "mu_product") if counts_on_host else ()
    return {key: value if key in on_host else map_tensors(place, value) for key, value in state.items()}
