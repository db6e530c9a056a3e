"""Between live modules and optimizers, and a checkpoint's contents. Everything goes by name, never by position."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from accel_train.checkpoint import format
from accel_train.checkpoint.folder import RunFolder, find_checkpoint
from accel_train.checkpoint.format import EXTRA, MODEL, OPTIMIZER, Contents, decode, encode
from accel_train.checkpoint.writer import Writer
from accel_train.config.specs import describe
from accel_train.errors import InputError, abridged
from accel_train.runtime.names import is_sharded, named_parameters, plain_namer, plain_state, unwrap
from accel_train.runtime.nested import map_tensors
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
    manifest: dict[str, Any] = {"step": step, "extra": encode(extra, "extra", tensors[EXTRA]), "module_state": {}}
    for name, value in plain_state(module).items():
        if isinstance(value, Tensor) and not name.endswith("_extra_state"):
            tensors[MODEL][name] = value
        else:
            manifest["module_state"][name] = encode(value, name, tensors[EXTRA])
    manifest["parameters"] = list(named_parameters(module))
    if isinstance(task := unwrap(module), Task):
        manifest["task"] = describe(task)
    if optimizer is not None:
        optimizer = _inner(optimizer)
        names = _parameter_names(module, optimizer)
        manifest["optimizer"] = {
            "class": type(optimizer).__name__,
            "groups": [
                {
                    "names": [names[parameter] for parameter in group["params"]],
                    "fields": encode(_fields(group), f"groups/{index}", tensors[EXTRA]),
                }
                for index, group in enumerate(optimizer.param_groups)
            ],
            "state": {
                name: encode(optimizer.state[parameter], name, tensors[OPTIMIZER])
                for parameter, name in names.items()
                if optimizer.state.get(parameter)
            },
        }
    for name, tensor in (tensors[MODEL] | tensors[EXTRA]).items():
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.dtype in (torch.complex128, torch.complex32):
            raise InputError(
                f"safetensors cannot hold {name} ({tensor.layout}, {tensor.dtype}). Store it in another form, "
                "or if it is a constant buffer, register it with persistent=False."
            )
    return Contents(manifest, tensors, frozenset(n for n, p in named_parameters(module).items() if not p.requires_grad))


def _fields(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def like(value: Tensor, model: Tensor) -> Tensor:
    """A whole tensor, sharded as `model` is if that is sharded."""
    if not is_sharded(model):
        return value
    from torch.distributed.tensor import distribute_tensor

    sharded: Any = model
    return distribute_tensor(value.to(model.device), sharded.device_mesh, sharded.placements, src_data_rank=None)


def copy_into(module: nn.Module, values: Mapping[str, Any]) -> None:
    """Load values by plain name, leaving the module's other state alone."""
    plain = plain_namer(module)
    state = module.state_dict()
    for name, current in state.items():
        if (key := plain(name)) in values:
            state[name] = like(values[key], current) if isinstance(current, Tensor) else values[key]
    module.load_state_dict(state)


def module_state(contents: Contents) -> dict[str, Any]:
    """The saved state dict: tensors, and any module's extra state."""
    extra = {name: decode(value, contents.tensors[EXTRA]) for name, value in contents.manifest["module_state"].items()}
    return contents.tensors[MODEL] | extra


def differs_in_shape(name: str, value: Any, current: Any) -> bool:
    fixed = isinstance(current, Tensor) and not nn.parameter.is_lazy(current) and not name.endswith("_extra_state")
    return fixed and getattr(value, "shape", None) != current.shape


def restore_module(contents: Contents, module: nn.Module) -> None:
    """Load all of the module's state, or fail without changing any."""
    saved, current = module_state(contents), plain_state(module)
    problems = {
        "it lacks": [name for name in current if name not in saved and not name.endswith("_extra_state")],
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
    optimizer, saved = _inner(optimizer), contents.manifest["optimizer"]
    names = _parameter_names(module, optimizer)
    saved_fields = {name: group["fields"] for group in saved["groups"] for name in group["names"]}
    for group in optimizer.param_groups:
        if fields and group["params"]:
            for key, value in decode(saved_fields.get(names[group["params"][0]], {}), contents.tensors[EXTRA]).items():
                if isinstance(group.get(key), Tensor):
                    group[key].copy_(torch.as_tensor(value))
                elif key not in _NOT_RESTORED:
                    group[key] = value.item() if isinstance(value, Tensor) and key in group else value
        counts_on_host = not (group.get("fused") or group.get("capturable"))
        for parameter in group["params"]:
            if names[parameter] in saved["state"]:
                state = decode(saved["state"][names[parameter]], contents.tensors[OPTIMIZER])
                optimizer.state[parameter] = placed(state, parameter, counts_on_host)
            elif names[parameter] in saved_fields:
                optimizer.state.pop(parameter, None)


def placed(state: dict[str, Any], parameter: Tensor, counts_on_host: bool) -> dict[str, Any]:
    def place(tensor: Tensor) -> Tensor:
        if tensor.shape != parameter.shape:
            return tensor.to(parameter.device)
        # Fused kernels walk a parameter and its moments through memory together, so their layouts must agree.
        return torch.empty_like(parameter, dtype=tensor.dtype).copy_(like(tensor, parameter))

    on_host = ("step", "mu_product") if counts_on_host else ()
    return {key: value if key in on_host else map_tensors(place, value) for key, value in state.items()}


def save_checkpoint(
    run_dir: str | os.PathLike[str],
    module: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    step: int,
    extra: Any = None,
    keep: int | None = None,
) -> Path:
    """Write `run_dir/checkpoints/step-<step>` so that a kill at any moment loses nothing, and return its path.

    Every process must call this. `extra` is any nesting of plain values and tensors, such as a GradScaler's state
    dict. With `keep`, only that many of the newest checkpoints remain. Non-finite weights are refused.
    """
    if step < 0 or (keep is not None and keep < 1):
        raise InputError(f"step must be 0 or more and keep 1 or more, not {step} and {keep}")
    folder = RunFolder(run_dir)
    distributed = dist.is_available() and dist.is_initialized()
    writer = Writer(folder, is_main=not distributed or dist.get_rank() == 0)
    contents = writer.snapshot(collect(module, optimizer, step, extra))
    if writer.is_main:
        with folder.claim(checkpoints_only=True):
            if any(saved >= step for saved in folder.checkpoints()):
                folder.tidy(folder.newest_whole()[1])
            if later := [saved for saved in folder.checkpoints() if saved >= step]:
                raise InputError(f"{run_dir} already holds step {later[-1]}. Save a later step, or use another folder.")
            folder.tidy([])
            writer.write(contents, lambda: folder.prune(keep))
    if distributed:
        dist.barrier()
    return folder.checkpoint_dir / format.folder_name(step)


class Loaded(NamedTuple):
    """What `load_checkpoint` found."""

    step: int
    extra: Any
    path: Path | None


def load_checkpoint(
    path: str | os.PathLike[str], module: nn.Module, optimizer: Optimizer | None = None, *, missing_ok: bool = False
) -> Loaded:
    """Restore a checkpoint, or a run's newest whole one, and return its `step`, `extra` and `path`.

    With `missing_ok`, a run that has never saved gives step 0. One whose checkpoints are all damaged is an error.
    """
    folder = RunFolder(path)
    if missing_ok and not format.is_checkpoint(folder.path) and not folder.checkpoints() and not folder.set_aside():
        return Loaded(0, None, None)
    found = find_checkpoint(path)
    contents = format.read(found)
    if optimizer is not None:
        saved, wanted = contents.manifest.get("optimizer", {}).get("class"), type(_inner(optimizer)).__name__
        if saved != wanted:
            raise InputError(f"{found} holds the state of {saved or 'no optimizer'}, not of {wanted}. Load it without.")
        _parameter_names(module, optimizer)
    restore_module(contents, module)
    if optimizer is not None:
        restore_optimizer(contents, module, optimizer, fields=True)
    return Loaded(contents.manifest["step"], decode(contents.manifest["extra"], contents.tensors[EXTRA]), found)
