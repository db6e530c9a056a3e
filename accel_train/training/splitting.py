"""How a batch is split into micro-batches, and the line that tells the user."""

from __future__ import annotations

import itertools
import math

import torch
from torch import nn

from accel_train.config.describing import JsonObject
from accel_train.config.optimizers import MAIN
from accel_train.data.collating import has_own_collate
from accel_train.data.datasets import order_of
from accel_train.data.loader import Loader
from accel_train.data.order import Layout, Plan
from accel_train.data.reader import ReadOptions
from accel_train.data.seeds import undisturbed
from accel_train.errors import InputError
from accel_train.optim.claims import claims_by_phase
from accel_train.runtime.attributes import parameters_put_back, put_back
from accel_train.runtime.collectives import Evenness
from accel_train.runtime.memory import largest_that_fits
from accel_train.task import enter_phase, loss_terms
from accel_train.training.job import Job
from accel_train.training.phase import Split
from accel_train.training.state import Setup


def choose_micro_batch_size(job: Job, saved_settings: JsonObject, options: ReadOptions) -> int:
    """A size that the user left open is kept to the end of the run, as the noise depends on it."""
    config = job.config
    if isinstance(config.micro_batch_size, int):
        return min(config.micro_batch_size, config.batch_size)
    if saved_settings.get("batch_size") == config.batch_size:
        return saved_settings["micro_batch_size"]
    share = math.ceil(config.batch_size / job.distributed.world_size)
    return _find_largest(job, share, options) if config.micro_batch_size == "auto" else share


def _find_largest(job: Job, share: int, options: ReadOptions) -> int:
    """The largest size, up to this process's share of the batch, whose forward and backward pass fit everywhere."""
    task, config, distributed, device = job.task, job.config, job.distributed, job.distributed.device
    if distributed.is_sharded:
        raise InputError("micro_batch_size: auto does not work with FSDP. Give a number.")
    if job.samples is None:
        raise InputError("micro_batch_size: auto would use up samples of the stream. Give a number.")
    spare_bytes, phases = _spare_bytes(job), list(claims_by_phase(task, config))

    def attempt(size: int) -> None:
        layout = Layout(config.seed, size, size)
        order = order_of(job.train_data, layout)
        specs = Plan(layout).specs(order, 0, 2)  # the second pass meets the gradients of the first
        loader = Loader(job.train_data, specs, device, min(config.workers, 1), config.channels_last, options)
        try:
            with put_back(task), undisturbed(device), loader:
                _ballast = torch.empty(spare_bytes, dtype=torch.uint8, device=device)
                for batch, phase in itertools.product(loader, phases):
                    if phases != [MAIN]:
                        enter_phase(task, phase)
                    with distributed.accelerator.autocast():
                        loss = loss_terms(task, batch.copy().data)["loss"].value
                    if loss.requires_grad:
                        loss.backward()
        finally:
            task.zero_grad()

    with parameters_put_back(task):
        size = min(distributed.gather(largest_that_fits(attempt, share)))
    if size == 0:
        raise InputError("not even one sample fits in memory. Try bf16, activation_checkpointing or a smaller model.")
    while size > 2 and config.batch_size % size == 1:  # BatchNorm cannot train on a last micro-batch of one
        size -= 1
    return size


def _spare_bytes(job: Job) -> int:
    """Room for Adam's two moments, DDP's buckets, an average, and a tenth of the card against fragmentation."""
    device = job.distributed.device
    if device.type != "cuda":
        return 0
    copies = 2 + (job.distributed.world_size > 1) + (job.config.ema is not None)
    trainable_bytes = sum(parameter.nbytes for parameter in job.task.parameters() if parameter.requires_grad)
    _, card_bytes = torch.cuda.mem_get_info(device)
    return copies * trainable_bytes + card_bytes // 10


def plan_batches(job: Job, micro_batch_size: int) -> Plan:
    config, distributed = job.config, job.distributed
    layout = Layout(config.seed, config.batch_size, micro_batch_size)
    plan = Plan(layout, distributed.rank, distributed.world_size, lockstep=distributed.is_sharded)
    is_uneven = plan.micro_batches % distributed.world_size != 0
    if is_uneven and any(isinstance(module, nn.SyncBatchNorm) for module in job.task.modules()):
        raise InputError(
            f"SyncBatchNorm needs all {distributed.world_size} processes in each forward pass, but a step has "
            f"{plan.micro_batches} micro-batches. Choose a micro_batch_size that gives each the same number."
        )
    return plan


def split_of(job: Job, setup: Setup) -> Split:
    plan, distributed = setup.plan, job.distributed
    sizes = [len(plan.layout.offsets(number)) for number in range(plan.micro_batches)]
    if len(sizes) < distributed.world_size:  # the idle ones run padding
        sizes += sizes[:1] * (distributed.world_size - len(sizes))
    evenness = Evenness.EVEN if distributed.is_sharded else Evenness.of(sizes, distributed.world_size)
    return Split(len(plan.turns), evenness, may_drop_samples=has_own_collate(job.train_data, job.collate))


def headline(job: Job, setup: Setup) -> str:
    """The device, processes, precision and batch arithmetic."""
    distributed, plan, samples = job.distributed, setup.plan, job.samples
    size = distributed.world_size
    where = f"{distributed.device.type}, {size} {'process' if size == 1 else 'processes'}"
    if distributed.is_sharded:
        where += " (FSDP2)"
    length = f"{setup.total_steps:,} steps"
    if samples is not None:
        length += f", {setup.total_steps * plan.batch_size / samples:.4g} epochs of {samples:,} samples"
    return (
        f"{type(job.task).__name__} on {where}, {distributed.precision}: "
        f"batch {plan.batch_size} = {_arithmetic(plan, distributed.world_size)}; {length}"
    )


def _arithmetic(plan: Plan, count: int) -> str:
    full, rest = divmod(plan.batch_size, plan.micro_batch_size)
    if rest == 0 and full % count == 0:
        return f"{count} x {full // count} x micro-batch {plan.micro_batch_size} (processes x accumulation x size)"
    text = f"{full} x micro-batch {plan.micro_batch_size}"
    if rest:
        text += f" + {rest}"
    if plan.micro_batches < count:
        text += f", which leaves {count - plan.micro_batches} processes idle"
    return text
