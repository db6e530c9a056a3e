"""Building a Task with no memory for its parameters, and giving it its starting weights once it is sharded."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from accel_train.checkpoint.attributes import AsBuilt
from accel_train.checkpoint.state import other_constants
from accel_train.checkpoint.weights import is_optional, load_weights
from accel_train.config.settings import TrainConfig, weight_sources
from accel_train.data.seeds import undisturbed
from accel_train.errors import InputError, abridged
from accel_train.from_config import Built, build_from
from accel_train.runtime.cells import find_cells
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.names import named_tensors, plain_state
from accel_train.runtime.sharding import local, sharded_like
from accel_train.runtime.tensors import overwrite


def build_without_weights(config: TrainConfig, distributed: Distributed) -> Built:
    """The config's Task, with its parameters on the meta device if its constructor can do without their values."""
    try:
        with register_module_parameter_registration_hook(_on_meta):  # type: ignore[arg-type]
            built = build_from(config, "task")
        plain = [value for cell in find_cells(built.value) if cell.is_table for value in cell.then.values()]
        tensors = [*built.value.buffers(), *(each for each in plain if type(each) is Tensor)]
        if not any(tensor.is_meta for tensor in tensors):
            return built
        reason = "computes other tensors from them"
    except (RuntimeError, NotImplementedError) as error:
        reason = f"fails without them ({str(error).splitlines()[0]})"
    distributed.say(f"every process builds the whole Task with its weights, as its constructor {reason}")
    return build_from(config, "task")


def _on_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
    """One that is there already stays the same object, so that ties hold."""
    if type(parameter) is not nn.Parameter or parameter.is_meta:
        return None
    return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)


def initialize(task: nn.Module, config: TrainConfig, distributed: Distributed, needed: Collection[str] | None) -> None:
    """Give a sharded Task the values that one process would build, unless `load_weights` covers all that are needed.

    The main process then builds the whole Task for a moment. `needed` is None for all. Every process must call this.
    """
    tensors = named_tensors(task)
    lacking = {tensors[name] for name in (plain_state(task) if needed is None else needed) if name in tensors}
    lacking -= {tensor for name, tensor in tensors.items() if is_optional(name)}
    for source in weight_sources(config):
        report = load_weights(task, **vars(dataclasses.replace(source, freeze=False, copy=False)))
        lacking -= {tensors[name] for name in report.loaded if source.copy and name in tensors}
    if not lacking:
        return
    if config.task is None:
        names = abridged(name for name, tensor in tensors.items() if tensor in lacking)
        raise InputError(
            f"{names} are on the meta device, and have no values. Build them, or name them in load_weights."
        )
    whole: dict[str, Tensor] = {}

    def build() -> None:
        with undisturbed(distributed.device):
            twin = build_from(config, "task").value
        if others := other_constants(AsBuilt(twin).constants([]), AsBuilt(task)):
            raise InputError(f"the Task's {abridged(others)} start random. For FSDP, make them persistent buffers.")
        whole.update(named_tensors(twin))

    distributed.on_main(build)
    with torch.no_grad():
        for tensor, name in {tensor: name for name, tensor in tensors.items()}.items():
            if not isinstance(tensor, nn.Parameter):  # the Engine sends the main one's buffers
                overwrite(tensor, whole.get(name, tensor))
                continue
            full = whole[name].detach() if whole else torch.empty(tensor.shape, dtype=tensor.dtype)
            distributed.copy_from_main([full := full.to(distributed.device)])
            local(tensor).copy_(local(sharded_like(full, tensor)))
