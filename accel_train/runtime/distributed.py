"""The Accelerator, checked against what the launcher asked for, and agreement between its processes."""

from __future__ import annotations

import atexit
import contextlib
import datetime
import functools
import multiprocessing
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType
from torch import Tensor

from accel_train.errors import InputError, RunError
from accel_train.runtime import launcher, neighbours, nested
from accel_train.runtime.compat import SeparateState, copy_each
from accel_train.runtime.console import in_notebook, say
from accel_train.runtime.packing import laid_out, outline_of, packed_bytes
from accel_train.runtime.watchdog import Watchdog

T = TypeVar("T")
_SMALL_BYTES = 2**16
_UNSUPPORTED = (DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM, DistributedType.XLA)


class Distributed:
    """Wraps the user's Accelerator, or builds one. Every process must call the methods, in the same order."""

    def __init__(self, accelerator: Accelerator | None = None, precision: str | None = None) -> None:
        launched = int(os.environ.get("WORLD_SIZE", "1"))
        self._separate_state = SeparateState() if accelerator is None else None
        if accelerator is None:
            accelerator = self._build(launched, precision)
        self.accelerator = accelerator
        self.device: torch.device = torch.device("cpu") if accelerator.device.type == "cpu" else accelerator.device
        self.rank: int = accelerator.process_index
        self.world_size: int = accelerator.num_processes
        self.is_main = self.rank == 0
        self.is_sharded: bool = accelerator.is_fsdp2
        self.precision: Literal["fp32", "bf16", "fp16"] = (
            "fp32" if accelerator.mixed_precision == "no" else accelerator.mixed_precision
        )
        self._check(launched, precision)
        self.host_group = _host_group(dist.group.WORLD) if self.world_size > 1 else None
        self.watchdog = _watchdog(self.host_group, self.rank, self.world_size)
        self._neighbours = _neighbours(self.host_group, self.rank, self.world_size) if self.world_size > 1 else None
        launcher.note_launcher()

    def _build(self, launched: int, precision: str | None) -> Accelerator:
        asked = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()  # the launcher exports "no" by default
        if precision and asked not in ("no", precision):
            raise InputError(f"the launcher's --mixed_precision {asked} contradicts precision: {precision}. Drop one.")
        precision = precision or asked
        cpu = launched > 1 and not (torch.cuda.is_available() or torch.xpu.is_available())
        if cpu and multiprocessing.parent_process():
            torch.set_num_threads(1)  # a forked child hangs in its parent's thread pool
        elif launched == 1 and in_notebook():
            _spare_forked_children()
        with self.active():
            try:
                accelerator = Accelerator(cpu=cpu, mixed_precision="no" if precision == "fp32" else precision)
            except ValueError as error:
                raise InputError(f"Accelerate cannot start with precision {precision}: {error}") from error
            accelerator.gradient_accumulation_steps = 1  # an environment variable overrides the argument
        if launched > 1 and self._separate_state is not None:
            self._separate_state.share_ranks()
        return accelerator

    def active(self) -> contextlib.AbstractContextManager[None]:
        """Make Accelerate see the state of the Accelerator that we built. The user's own needs nothing."""
        return contextlib.nullcontext() if self._separate_state is None else self._separate_state.swapped_in()

    def _check(self, launched: int, precision: str | None) -> None:
        accelerator = self.accelerator
        if launched > 1 and launched != self.world_size:
            raise InputError(
                f"{launched} processes were launched, but the Accelerator joins {self.world_size}. "
                "On a machine with no GPU, build it with cpu=True, or let the Trainer build it."
            )
        if precision and precision != self.precision:
            raise InputError(f"the Accelerator runs in {self.precision}, which contradicts precision: {precision}")
        if self.precision not in ("fp32", "bf16", "fp16") or (self.precision == "fp16" and accelerator.scaler is None):
            raise InputError(f"precision {self.precision} is not available on {self.device.type}. Use bf16 or fp32.")
        kind = accelerator.distributed_type
        if kind in _UNSUPPORTED or (kind == DistributedType.FSDP and not self.is_sharded):
            raise InputError(f"{kind.value} is not supported. Launch with DDP, or with FSDP and fsdp_version: 2.")

    def say(self, message: str) -> None:
        """Print a line once, however many processes there are."""
        if self.is_main:
            say(message)

    def warn(self, message: str) -> None:
        self.say(f"warning: {message}")

    def gather(self, value: T) -> list[T]:
        """Every process's value, by rank."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        self.watchdog.arrive()
        dist.all_gather_object(values, value, group=self.host_group)
        return values

    def gather_small(self, value: T) -> list[T]:
        """`gather`, by a quicker way that passes everything through the main process."""
        if self._neighbours is None:
            return self.gather(value)
        self.watchdog.arrive()
        return self._neighbours.gather(value, timeout_s=None)

    def scatter(self, values: list[T]) -> T:
        """This process's entry in the main process's list. The others' lists are not looked at."""
        if self.world_size == 1:
            return values[0]
        received: list[Any] = [None]
        self.watchdog.arrive()
        dist.scatter_object_list(received, values if self.is_main else None, src=0, group=self.host_group)
        return received[0]

    def together(self, function: Callable[[], T]) -> list[T]:
        """Every process's result of a function that has no collectives. If one fails, all raise."""
        try:
            result = function()
        except Exception as error:
            is_ours = isinstance(error, InputError | RunError)
            self.gather((None, error if is_ours else RunError(f"process {self.rank} failed: {error!r}")))
            raise
        outcomes: list[tuple[T, Exception | None]] = self.gather((result, None))
        for _, failure in outcomes:
            if failure:
                raise failure
        return [result for result, _ in outcomes]

    def on_main(self, function: Callable[[], T]) -> T:
        """Call the function on the main process. All get its result, or all raise."""
        return self.together(function if self.is_main else lambda: None)[0]  # type: ignore[return-value]

    def main_first(self, function: Callable[[], T]) -> T:
        """Call the function on the main process and then on the others, so that a cache is filled once."""
        results: list[T] = []
        self.on_main(lambda: results.append(function()))
        return results[0] if self.is_main else function()

    def largest(self, numbers: Sequence[int], timeout_s: float | None = None) -> Sequence[int]:
        """The maximum of each number over all processes."""
        if self.world_size == 1:
            return numbers
        self.watchdog.arrive()
        if self._neighbours is not None:
            return list(map(max, zip(*self._neighbours.gather(numbers, timeout_s), strict=True)))
        shared = torch.tensor(numbers)
        work = dist.all_reduce(shared, dist.ReduceOp.MAX, group=self.host_group, async_op=True)
        if timeout_s is None:
            work.wait()
        else:
            work.wait(datetime.timedelta(seconds=timeout_s))
        return shared.tolist()

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum of a device tensor over all processes, left on the device."""
        if self.world_size > 1:
            tensor = tensor.clone()
            dist.all_reduce(tensor)
        return tensor

    def gather_tensors(self, value: T) -> list[T]:
        """`gather` for any nesting with tensors on the device. They travel in one exchange, with no wait for it."""
        if self.world_size == 1:
            return [value]
        outlines = self.gather_small(outline_of(value))
        size = max(1, *map(packed_bytes, outlines))
        received = [torch.zeros(size, dtype=torch.uint8, device=self.device) for _ in outlines]
        mine = received[self.rank].clone()
        for place, tensor in zip(
            nested.tensors(laid_out(outlines[self.rank], mine)), nested.tensors(value), strict=True
        ):
            place.copy_(tensor.detach())
        dist.all_gather(received, mine)
        return [laid_out(outline, memory) for outline, memory in zip(outlines, received, strict=True)]

    def leave(self) -> None:
        """End a program: wait for the others, so that none is cut off, and close the process group at exit."""
        if self.world_size > 1:
            self.gather(None)
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())

    def copy_from_main(self, tensors: Sequence[Tensor]) -> None:
        """Give every process the main one's values. Small tensors of one dtype travel together."""
        small: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
        for tensor in tensors if self.world_size > 1 else ():
            if tensor.nbytes < _SMALL_BYTES and 0 not in tensor.stride():
                small.setdefault((tensor.dtype, tensor.device), []).append(tensor.detach())
                continue
            shared = tensor.detach().contiguous()
            dist.broadcast(shared, 0)
            if shared.data_ptr() != tensor.data_ptr() and 0 not in tensor.stride():
                tensor.detach().copy_(shared)
        for group in small.values():
            packed = torch.cat([tensor.flatten() for tensor in group])
            dist.broadcast(packed, 0)
            pieces = packed.split([tensor.numel() for tensor in group])
            copy_each(group, [piece.view(tensor.shape) for piece, tensor in zip(pieces, group, strict=True)])


@functools.lru_cache(maxsize=1)
def _host_group(world: object) -> dist.ProcessGroup:
    """Decisions travel over gloo, so that agreeing on them never waits for a device.

    Its timeout is long because the others wait here while the main process fills a dataset's cache. A process that
    dies closes its connections, which ends the wait at once.
    """
    try:
        return dist.new_group(backend="gloo", timeout=datetime.timedelta(hours=24))
    except RuntimeError as error:
        remedy = "Set GLOO_SOCKET_IFNAME to the network interface that joins the machines."
        raise RunError(f"the processes could not connect over gloo ({error}). {remedy}") from error


@functools.lru_cache(maxsize=1)
def _watchdog(group: object, rank: int, count: int) -> Watchdog:
    """One for all Trainers of a process, as they share its group."""
    return Watchdog(rank, count)


@functools.lru_cache(maxsize=1)
def _neighbours(group: dist.ProcessGroup, rank: int, count: int) -> neighbours.Neighbours | None:
    def gather(value: object) -> list[object]:
        values: list[object] = [None] * count
        dist.all_gather_object(values, value, group=group)
        return values

    return neighbours.connect(rank, count, gather)


@functools.cache
def _spare_forked_children() -> None:
    """`notebook_launcher` forks, and its children would hang in the threads that our training starts."""
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
