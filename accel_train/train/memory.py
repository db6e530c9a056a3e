"""Memory: the layout of weights, and the largest micro-batch that fits."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from accel_train.config.optimizers import MAIN
from accel_train.config.settings import TrainConfig
from accel_train.data.datasets import Collate, is_stream, order_of
from accel_train.data.loader import Loader
from accel_train.data.order import Layout, Plan
from accel_train.data.reader import ReadOptions
from accel_train.data.seeds import undisturbed
from accel_train.errors import InputError
from accel_train.optim.building import claims_by_phase
from accel_train.optim.freezing import requiring_grad, stage_of_each
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.names import named_parameters
from accel_train.runtime.snapshot import TaskSnapshot
from accel_train.task import Task, enter_phase, loss_terms


def lay_out(module: nn.Module, channels_last: bool) -> None:
    """Make the parameters dense in memory, since a fused optimizer would write into the gaps of a slice."""
    for parameter in module.parameters():
        if parameter.ndim == 4 and (channels_last or parameter.is_contiguous(memory_format=torch.channels_last)):
            parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
        elif parameter.requires_grad and not parameter.is_contiguous():
            parameter.data = parameter.data.contiguous()


def find_micro_batch_size(
    task: Task, dataset: Any, config: TrainConfig, distributed: Distributed, collate: Collate | None, at_most: int
) -> int:
    """The largest size whose forward and backward pass fit on every process. Every process must call this."""
    if distributed.is_sharded:
        raise InputError("micro_batch_size: auto does not work with FSDP. Give a number.")
    if is_stream(dataset):
        raise InputError("micro_batch_size: auto would use up samples of the stream. Give a number.")
    device, staged = distributed.device, map(named_parameters(task).__getitem__, stage_of_each(task, config.unfreeze))
    options = ReadOptions(collate=collate, seed=config.seed, max_unreadable=config.max_unreadable_samples)

    def attempt(size: int) -> None:
        layout = Layout(config.seed, size, size)
        specs = Plan(layout).specs(order_of(dataset, layout), 0, 2)  # the second pass meets the gradients of the first
        loader = Loader(dataset, specs, device, min(config.workers, 1), config.channels_last, options)
        try:
            with undisturbed(device), loader:
                _ballast = torch.empty(_spare_bytes(task, config, distributed), dtype=torch.uint8, device=device)
                for batch in loader:
                    for phase in phases:
                        _forward_and_backward(task, batch.copy().data, None if phases == [MAIN] else phase, distributed)
        finally:
            task.zero_grad()
            snapshot.restore()

    with requiring_grad(staged, True):  # the last stage needs the most
        snapshot = TaskSnapshot(task, task.parameters())
        phases = list(claims_by_phase(task, config))
        size = min(distributed.gather(_largest_that_fits(attempt, at_most)))
    if size == 0:
        raise InputError("not even one sample fits in memory. Try bf16, activation_checkpointing or a smaller model.")
    while size > 2 and config.batch_size % size == 1:  # BatchNorm cannot train on a last micro-batch of one
        size -= 1
    return size


def _forward_and_backward(task: Task, data: Any, phase: str | None, distributed: Distributed) -> None:
    if phase is not None:
        enter_phase(task, phase)
    with distributed.accelerator.autocast():
        loss = loss_terms(task, data)["loss"].value
    if loss.requires_grad:
        loss.backward()


def _spare_bytes(task: Task, config: TrainConfig, distributed: Distributed) -> int:
    """Room for Adam's two moments, DDP's buckets, an average, and a tenth of the card against fragmentation."""
    if distributed.device.type != "cuda":
        return 0
    copies = 2 + (distributed.world_size > 1) + (config.ema is not None)
    trainable_bytes = sum(parameter.nbytes for parameter in task.parameters() if parameter.requires_grad)
    _, card_bytes = torch.cuda.mem_get_info(distributed.device)
    return copies * trainable_bytes + card_bytes // 10


def _largest_that_fits(attempt: Callable[[int], None], at_most: int) -> int:
    """The largest size for which `attempt(size)` does not run out of memory, or 0."""
    low, high = 0, at_most
    size = high
    while low < high:
        try:
            attempt(size)
        except torch.OutOfMemoryError:
            high = size - 1
        else:
            low = size
        size = (low + high + 1) // 2
        gc.collect()
        torch.cuda.empty_cache()
    return low
