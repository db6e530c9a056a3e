"""From a Task to the model that trains: starting weights, memory options, the micro-batch size, and the wrappers."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import warnings
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from accelerate import DistributedDataParallelKwargs
from torch import nn
from torch.utils.checkpoint import checkpoint

from accel_train.checkpoint.weights import load_weights
from accel_train.config.settings import TrainConfig, WeightSource
from accel_train.data.loader import Loader
from accel_train.data.order import Plan
from accel_train.errors import InputError
from accel_train.optim.freezing import freeze, freeze_names
from accel_train.optim.groups import blocks
from accel_train.runtime.buffers import BufferGuard
from accel_train.runtime.compiling import Compiled, compile_backend
from accel_train.runtime.names import matches, select
from accel_train.runtime.processes import Processes
from accel_train.task import Task, loss_terms
from accel_train.training.objective import Objective
from accel_train.training.rehearsal import discarded

_frozen_by_config: WeakKeyDictionary[Task, tuple[list[nn.Parameter], list[nn.Module]]] = WeakKeyDictionary()


def load_starting_weights(task: Task, config: TrainConfig, notes: list[str]) -> list[str]:
    """Apply the config's `load_weights`, add its reports to `notes`, and return the names that are to be frozen."""
    sources = config.load_weights if isinstance(config.load_weights, list) else [config.load_weights]
    to_freeze = []
    for entry in filter(None, sources):
        source = entry if isinstance(entry, WeightSource) else WeightSource(entry)
        report = load_weights(task, **vars(dataclasses.replace(source, freeze=False)))
        to_freeze += report.loaded if source.freeze or _freezes_all_loaded(task, config) else []
        notes.append(f"{'loaded' if source.copy else 'matched'} weights from {source.path}:\n{report}")
    return to_freeze


def _freezes_all_loaded(task: Task, config: TrainConfig) -> bool:
    """With `load_weights`, every Task has the preset "checkpoint", unless it uses that name itself."""
    is_taken = "checkpoint" in task.freeze_presets or "checkpoint" in task._modules
    return "checkpoint" in config.freeze and bool(config.load_weights) and not is_taken


def apply_freezing(task: Task, config: TrainConfig, loaded: list[str]) -> None:
    """Freeze what the config asks for, after undoing what an earlier config did to this Task, as in a notebook."""
    parameters, norms = _frozen_by_config.pop(task, ([], []))
    for parameter in parameters:
        parameter.requires_grad_(True)
    for norm in norms:
        vars(norm).pop("train", None)
    parameters = [parameter for parameter in task.parameters() if parameter.requires_grad]
    norms = [module for module in task.modules() if module is not task and "train" not in vars(module)]
    patterns = [word for word in config.freeze if word != "checkpoint" or not _freezes_all_loaded(task, config)]
    freeze(task, patterns, update_statistics=config.update_frozen_statistics)
    freeze_names(task, set(loaded), config.update_frozen_statistics)
    _frozen_by_config[task] = [p for p in parameters if not p.requires_grad], [m for m in norms if "train" in vars(m)]


def place(task: Task, config: TrainConfig, processes: Processes) -> None:
    """Put the Task on its device, with the config's memory options."""
    if lazy := [name for name, parameter in task.named_parameters() if nn.parameter.is_lazy(parameter)]:
        raise InputError(f"{lazy[0]} is lazy and has no size yet. Call the Task on one batch before training.")
    if not processes.is_sharded:  # FSDP moves one shard at a time
        task.to(processes.device)
    elif config.channels_last:
        raise InputError("FSDP cannot shard channels-last weights. Turn channels_last off.")
    for parameter in task.parameters():
        if parameter.ndim == 4 and (config.channels_last or parameter.is_contiguous(memory_format=torch.channels_last)):
            parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
        elif parameter.requires_grad:  # a fused optimizer would write into the gaps of a slice
            parameter.data = parameter.data.contiguous()
    _checkpoint_activations(task, config.activation_checkpointing)


def _checkpoint_activations(task: Task, wanted: bool | list[str]) -> None:
    modules = {name: module for name, module in task.named_modules() if name}
    for module in modules.values():  # from an earlier Trainer
        if getattr(vars(module).get("forward"), "func", None) is _recomputed:
            del module.forward
    patterns = blocks(task) if wanted is True else wanted or []
    if wanted and not patterns:
        raise InputError("activation_checkpointing found no list of blocks in the Task. Name modules by pattern.")
    chosen = select(modules, patterns, "activation_checkpointing")
    done: list[str] = []
    for name, module in modules.items():
        if name not in chosen or isinstance(module, torch.jit.ScriptModule):
            continue
        if type(module).forward is not nn.Module.forward and not any(matches(name, outer) for outer in done):
            module.forward = functools.partial(_recomputed, module)
            done.append(name)


def _recomputed(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    forward = functools.partial(type(module).forward, module)
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if torch.compiler.is_compiling():
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)
    contexts = (contextlib.nullcontext(), _KeepingBuffers(module))
    return checkpoint(forward, *args, use_reentrant=False, context_fn=lambda: contexts, **kwargs)


class _KeepingBuffers:
    """Recomputing, which can happen more than once, must not update BatchNorm's statistics again."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __enter__(self) -> None:
        # Through .data, as autograd must not see them change.
        self.before = [(buffer.data, buffer.data.clone()) for buffer in BufferGuard(self.module).buffers()]

    def __exit__(self, *_: object) -> None:
        for buffer, value in self.before:
            buffer.copy_(value)


def find_micro_batch_size(task: Task, dataset: Any, config: TrainConfig, processes: Processes) -> int:
    """The largest size, up to this process's share of the batch, whose forward and backward pass fit everywhere."""
    if processes.is_sharded:
        raise InputError("micro_batch_size: auto does not work with FSDP. Give a number.")
    device = processes.device
    # Room for Adam's two moments, DDP's buckets, and a tenth of the card against fragmentation.
    copies = 2 + (processes.count > 1)
    spare = copies * sum(p.nbytes for p in task.parameters() if p.requires_grad)
    spare = spare + torch.cuda.mem_get_info(device)[1] // 10 if device.type == "cuda" else 0

    def fits(size: int) -> bool:
        draws = Plan(config.seed, len(dataset), size, size, 0, 1, False).draws(0, 2)  # the second meets gradients
        try:
            with discarded(task, device), Loader(dataset, draws, device, 0, config.channels_last) as loader:
                _ballast = torch.empty(spare, dtype=torch.uint8, device=device)
                for batch in loader:
                    with processes.accelerator.autocast():
                        loss = loss_terms(task, batch.data)["loss"].value
                    if loss.requires_grad:
                        loss.backward()
        except torch.OutOfMemoryError:
            return False
        return True

    low, high = 0, -(-config.batch_size // processes.count)
    size = high
    while low < high:
        low, high = (size, high) if fits(size) else (low, size - 1)
        size = (low + high + 1) // 2
        task.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
    if (size := min(processes.gather(low))) == 0:
        raise InputError("not even one sample fits in memory. Try bf16, activation_checkpointing or a smaller model.")
    while size > 2 and config.batch_size % size == 1:  # BatchNorm cannot train on a last micro-batch of one
        size -= 1
    return size


def wrap(task: Task, config: TrainConfig, processes: Processes) -> nn.Module:
    """The Task's loss, compiled and prepared by Accelerate."""
    accelerator, model = processes.accelerator, Objective(task)
    if backend := compile_backend(config, processes):
        model.forward = Compiled(model.forward, backend)  # type: ignore[method-assign]
    if processes.is_sharded:
        return _shard(model, processes)
    # Looking for unused parameters also stops DDP from rebuilding its buckets after the first step, which would make
    # a resumed run sum in another order than an unbroken one.
    if processes.count > 1:
        _spend_ddp_warning(processes.host_group)
    theirs = accelerator.ddp_handler
    accelerator.ddp_handler = dataclasses.replace(
        theirs or DistributedDataParallelKwargs(), find_unused_parameters=True
    )
    try:
        return accelerator.prepare(model)
    finally:
        accelerator.ddp_handler = theirs


@functools.lru_cache(maxsize=1)
def _spend_ddp_warning(group: Any) -> None:
    """DDP advises, once per process, against that setting. Have it say so about a throwaway model, unheard.

    It warns from C++, which only a filter can reach while one of torch's own functions is on the stack: hence `apply_`.
    """
    throwaway = nn.PReLU(device="cpu")
    wrapped = nn.parallel.DistributedDataParallel(throwaway, process_group=group, find_unused_parameters=True)
    with warnings.catch_warnings(action="ignore"):
        torch.zeros(1, device="cpu").apply_(lambda _: wrapped(throwaway.weight).sum().backward() or 0)


def _shard(model: nn.Module, processes: Processes) -> nn.Module:
    from torch.distributed.fsdp import MixedPrecisionPolicy

    accelerator = processes.accelerator
    plugin = accelerator.state.fsdp_plugin
    if type(plugin.cpu_offload).__name__ == "CPUOffloadPolicy":
        raise InputError("FSDP's parameter offloading is not supported. Set fsdp_offload_params to false.")
    # Accelerate's policy would cast the batch, targets included, to bf16, and reduce in bf16. With none, autocast
    # alone decides, exactly as it does without sharding.
    plugin.mixed_precision_policy = MixedPrecisionPolicy(cast_forward_inputs=False)
    # Accelerate insists on an optimizer. The real one is built afterwards, over the shards.
    try:
        model, stand_in = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0))
    except ValueError as error:
        raise InputError(f"FSDP cannot shard this Task: {error} Check the launcher's fsdp_config.") from error
    accelerator._optimizers.remove(stand_in)
    return model


def synchronize_weights(task: Task, processes: Processes) -> None:
    """Before sharding, give every process the main one's weights, as DDP would."""
    for tensor in [*task.parameters(), *task.buffers()]:
        shared = tensor.detach().to(processes.device)
        processes.copy_from_main([shared])
        tensor.data = shared.to(tensor.device)


@contextlib.contextmanager
def tensor_float_32(allowed: bool, device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = []
    for old, new in ((matmul, matmul), (cudnn, cudnn.conv)):  # type: ignore[attr-defined]
        try:
            before.append((old, "allow_tf32", old.allow_tf32))
        except RuntimeError:  # the user has chosen torch's newer switches, and it refuses a mix
            before.append((new, "fp32_precision", new.fp32_precision))
    for backend, switch, _ in before:
        setattr(backend, switch, allowed if switch == "allow_tf32" else "tf32" if allowed else "ieee")
    try:
        yield
    finally:
        for backend, switch, value in before:
            setattr(backend, switch, value)
