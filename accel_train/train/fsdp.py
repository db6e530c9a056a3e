"""Sharding a Task with FSDP2, as the config's `fsdp` or the launcher asks."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from accel_train.config.settings import Fsdp, TrainConfig
from accel_train.errors import InputError, abridged
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.names import blocks, lineage, named_parameters, select
from accel_train.train.recomputing import checkpoint_activations

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")
_ROOT = "__fsdp_root"  # with two underscores, it is not taken for the Task's state


class _Root(nn.Module):
    """The outermost unit. The Task keeps its own class, and any of its methods can run in here."""

    def __init__(self, task: nn.Module) -> None:
        super().__init__()
        self.task = task

    def forward(self, function: Callable[[], T]) -> T:
        return function()


def with_full_weights(task: nn.Module, function: Callable[[], T]) -> T:
    """Call a function that uses the Task. If that is sharded, every process must."""
    return vars(task)[_ROOT](function) if _ROOT in vars(task) else function()


def reshard(task: nn.Module) -> None:
    """Put the shards back in place: FSDP leaves full weights behind a forward pass that has no backward pass."""
    for module in vars(task)[_ROOT].modules() if _ROOT in vars(task) else ():
        if hasattr(module, "reshard"):
            module.reshard()


def shard(task: nn.Module, config: TrainConfig, distributed: Distributed, notes: list[str]) -> None:
    """Every process must call this. All get the main one's weights, and parameters on the meta device get memory."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    _check(task, config)
    plugin = distributed.fsdp_plugin
    asked = config.fsdp if isinstance(config.fsdp, Fsdp) else Fsdp()
    if asked.modules or plugin is None:
        units = _matching_units(task, asked.modules or blocks(task))
    else:
        units = _launchers_units(task, plugin, notes)
    if plugin is not None and plugin.activation_checkpointing and not config.activation_checkpointing:
        checkpoint_activations(task, units)
    options: dict[str, Any] = {
        "mesh": _mesh(dist.group.WORLD, distributed.device.type, _group_size(asked, distributed))
    }
    options["mp_policy"] = MixedPrecisionPolicy(
        cast_forward_inputs=False
    )  # autocast alone decides, as without sharding
    is_empty = any(parameter.is_meta for parameter in task.parameters())
    for parameter in () if is_empty else task.parameters():
        shared = parameter.detach().to(distributed.device)
        distributed.copy_from_main([shared])
        parameter.data = shared.to(parameter.device)
    keeps_weights = plugin is not None and not plugin.reshard_after_forward
    for name in sorted(_without_ties(task, units, notes), key=lambda name: -name.count(".")):  # inner ones first
        fully_shard(task.get_submodule(name), reshard_after_forward=not keeps_weights, **options)
    vars(task)[_ROOT] = fully_shard(_Root(task), **options)
    if is_empty:
        _give_memory(task, distributed.device)


def _check(task: nn.Module, config: TrainConfig) -> None:
    if config.channels_last:
        raise InputError("FSDP cannot shard channels-last weights. Turn channels_last off.")
    if scalars := [name for name, parameter in named_parameters(task).items() if parameter.ndim == 0]:
        raise InputError(f"FSDP cannot shard the scalars {abridged(scalars)}. Give each the shape (1,).")
    if sparse := [name for name, module in task.named_modules() if getattr(module, "sparse", None) is True]:
        raise InputError(f"FSDP cannot reduce the sparse gradients of {abridged(sparse)}. Set sparse=False.")


def _group_size(asked: Fsdp, distributed: Distributed) -> int:
    size = asked.group_size or distributed.world_size // distributed.parallel_size("dp_replicate")
    if distributed.world_size % size:
        raise InputError(f"fsdp.group_size is {size}, which does not divide the {distributed.world_size} processes")
    return size


@functools.lru_cache(maxsize=4)
def _mesh(world: object, device_type: str, group_size: int) -> DeviceMesh:
    """Each group of neighbouring ranks holds one copy. A mesh is kept, as its process groups are never freed."""
    from torch.distributed.device_mesh import init_device_mesh

    if (groups := dist.get_world_size() // group_size) == 1:
        return init_device_mesh(device_type, (group_size,))
    return init_device_mesh(device_type, (groups, group_size), mesh_dim_names=("replicate", "shard"))


def _matching_units(task: nn.Module, patterns: list[str]) -> list[str]:
    """For each pattern, the outermost modules that it matches and that can be called."""
    modules = {name: module for name, module in task.named_modules() if name}
    chosen, units = select(modules, patterns, "fsdp.modules"), []
    for pattern in (pattern for pattern in patterns if not pattern.startswith("!")):
        able = {name for name in select(chosen, pattern, "", is_strict=False) if _is_callable(modules[name])}
        units += [name for name in modules if name in able and able.isdisjoint(lineage(name)[:-1])]
    return list(dict.fromkeys(units))


def _is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _launchers_units(task: nn.Module, plugin: Any, notes: list[str]) -> list[str]:
    """By class or by size. One launcher config may name the blocks of several models."""
    from torch.distributed.fsdp import CPUOffloadPolicy

    if isinstance(plugin.cpu_offload, CPUOffloadPolicy):
        raise InputError("FSDP's parameter offloading is not supported. Set fsdp_offload_params to false.")
    if plugin.ignored_modules:
        raise InputError(
            "nothing would reduce the gradients of FSDP's ignored modules. Leave fsdp_ignored_modules out."
        )
    modules = {name: module for name, module in task.named_modules() if name and _is_callable(module)}
    policy = getattr(getattr(plugin.auto_wrap_policy, "func", plugin.auto_wrap_policy), "__name__", "")
    if policy == "size_based_auto_wrap_policy":
        sizes = {name: sum(parameter.numel() for parameter in module.parameters()) for name, module in modules.items()}
        return [name for name, size in sizes.items() if size > plugin.min_num_params]
    if policy != "transformer_auto_wrap_policy":
        return []
    # A private name, by which transformers' models tell Accelerate their blocks.
    own = [name for module in task.modules() for name in getattr(module, "_no_split_modules", None) or ()]
    named = plugin.transformer_cls_names_to_wrap or own
    classes = {kind.__name__ for module in modules.values() for kind in type(module).__mro__}
    if absent := [name for name in plugin.transformer_cls_names_to_wrap or () if name not in classes]:
        if len(absent) == len(named):
            raise InputError(f"FSDP: the Task has no {abridged(absent)} to wrap. Check the launcher's fsdp_config.")
        notes.append(f"FSDP: the Task has no {abridged(absent)} to wrap")
    return [name for name, module in modules.items() if any(kind.__name__ in named for kind in type(module).__mro__)]


def _without_ties(task: nn.Module, units: list[str], notes: list[str]) -> list[str]:
    """A tied parameter must lie in one unit, so a module that shares one with others is left to the unit around it."""
    everywhere = _uses(task)
    tied = [name for name in units if any(everywhere[p] > n for p, n in _uses(task.get_submodule(name)).items())]
    if tied:
        notes.append(f"FSDP: {abridged(tied)} share weights with other modules, and are sharded together with those")
    return [name for name in units if name not in tied]


def _uses(root: nn.Module) -> Counter[nn.Parameter]:
    return Counter(parameter for module in root.modules() for parameter in module.parameters(recurse=False))


def _give_memory(task: nn.Module, device: torch.device) -> None:
    """To the parameters alone. `to_empty` would wipe the buffers too."""
    owned = [(module, dict(module.named_buffers(recurse=False, remove_duplicate=False))) for module in task.modules()]
    vars(task)[_ROOT].to_empty(device=device)
    for module, buffers in owned:
        for name, buffer in buffers.items():
            setattr(module, name, buffer if buffer.is_meta else buffer.to(device))
