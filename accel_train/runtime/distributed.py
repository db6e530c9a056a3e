"""The Accelerator, checked against what the launcher asked for, and agreement between its processes."""

from __future__ import annotations

import atexit
import contextlib
import copy
import datetime
import functools
import hashlib
import math
import multiprocessing
import os
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeVar, cast

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, GradientState, PartialState
from torch import Tensor

from accel_train.errors import InputError, RunError
from accel_train.runtime import launcher, nested, restarts
from accel_train.runtime.console import in_notebook, say, warn
from accel_train.runtime.foreach import copy_each
from accel_train.runtime.signals import Signals
from accel_train.runtime.watchdog import Watchdog

T = TypeVar("T")
_SMALL_BYTES = 2**16
_EXIT_GRACE_S = 0.1
_ALIGNMENT = 16  # the size of the widest dtype
_UNSUPPORTED = (DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM, DistributedType.XLA)


class Distributed:
    """Wraps the user's Accelerator, or builds one. Every process must call the methods, in the same order.

    Decisions travel between the hosts over a gloo group of their own, so that they never wait for a device.
    """

    def __init__(
        self, accelerator: Accelerator | None = None, precision: str | None = None, shards: bool = False
    ) -> None:
        launched = int(os.environ.get("WORLD_SIZE", "1"))
        self._own_state: dict[Any, dict[str, object]] = {}  # stays empty with the user's Accelerator
        self.has_built_accelerator = accelerator is None
        if accelerator is None:
            self._own_state = {AcceleratorState: {}, GradientState: {}, PartialState: {}}
            accelerator = self._build(launched, precision)
        self.accelerator = accelerator
        self.device: torch.device = torch.device("cpu") if accelerator.device.type == "cpu" else accelerator.device
        self.rank: int = accelerator.process_index
        self.world_size: int = accelerator.num_processes
        self.is_main = self.rank == 0
        self.fsdp_plugin = self._launchers_fsdp()
        self.is_sharded: bool = accelerator.is_fsdp2 or (self.world_size > 1 and bool(shards or self.fsdp_plugin))
        self.precision: Literal["fp32", "bf16", "fp16"] = (
            "fp32" if accelerator.mixed_precision == "no" else accelerator.mixed_precision
        )
        self._check(launched, precision)
        self.host_group = _host_group(dist.group.WORLD) if self.world_size > 1 else None
        self.watchdog = _watchdog(self.host_group)
        self.signals = Signals()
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
                accelerator = Accelerator(
                    cpu=cpu,
                    mixed_precision="no" if precision == "fp32" else precision,
                    kwargs_handlers=restarts.restart_handlers(),
                )
            except ValueError as error:
                raise InputError(f"Accelerate cannot start with precision {precision}: {error}") from error
            accelerator.gradient_accumulation_steps = 1  # an environment variable overrides the argument
        if launched > 1:  # so that the script's own PartialState() knows its rank
            outside = _swap_state(PartialState, {})
            _swap_state(PartialState, outside or dict(self._own_state[PartialState]))
        return accelerator

    def _launchers_fsdp(self) -> Any:
        """Its settings, also on a CPU, where Accelerate drops them."""
        if self.accelerator.distributed_type == DistributedType.FSDP:
            return self.accelerator.state.fsdp_plugin
        is_asked = os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
        return FullyShardedDataParallelPlugin() if is_asked and self.world_size > 1 else None

    def parallel_size(self, kind: str) -> int:
        """Of Accelerate's `parallelism_config`, such as "tp", or of the launcher's."""
        layout = self.accelerator.parallelism_config
        return getattr(layout, f"{kind}_size", None) or int(
            os.environ.get(f"PARALLELISM_CONFIG_{kind.upper()}_SIZE", 1)
        )

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Make Accelerate see the state of the Accelerator that we built. The user's own needs nothing."""
        outside = {cls: _swap_state(cls, state) for cls, state in self._own_state.items()}
        try:
            yield
        finally:
            for cls, state in outside.items():
                _swap_state(cls, state)

    @contextlib.contextmanager
    def accumulating(self, micro_batches: int) -> Iterator[None]:
        """Make `accelerator.accumulate` and `accelerator.backward` work on a window of this many micro-batches."""
        accelerator, state = self.accelerator, self.accelerator.gradient_state
        before = state.plugin_kwargs
        # No loader of the user's may end the window. A sharded model reduces each time, to hold no full gradient.
        state.plugin_kwargs = {"sync_with_dataloader": False, "sync_each_batch": self.is_sharded}
        accelerator.gradient_accumulation_steps, accelerator.step = micro_batches, 0
        try:
            yield
        finally:
            state.plugin_kwargs, accelerator.step, accelerator.sync_gradients = before, 0, True

    @contextlib.contextmanager
    def catching_signals(self, before_exit: Callable[[], object]) -> Iterator[None]:
        """Note stopping signals in `signals`. A process that then waits for a stuck one calls this and exits."""
        with self.signals, self.watchdog.obeying(self.signals.poll_from_thread, before_exit):
            yield

    def release(self) -> None:
        """Let go of the models and optimizers that were prepared. The user's own Accelerator is left as it is."""
        if not self.has_built_accelerator:
            self.accelerator = copy.copy(self.accelerator)
        self.accelerator.free_memory()

    def fork(self) -> Distributed:
        """The same processes, with an Accelerator and a loss scale that can be thrown away."""
        other = copy.copy(self)
        other.accelerator = copy.copy(self.accelerator)
        other.accelerator.scaler = copy.deepcopy(self.accelerator.scaler)
        other.accelerator.free_memory()
        return other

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
        for short, name in {"tp": "tensor", "cp": "context", "sp": "sequence"}.items():
            if (size := self.parallel_size(short)) > 1:
                raise InputError(
                    f"{name} parallelism ({short}_size {size}) is not supported: each process must take samples of its "
                    "own. Leave it out, and shard the model with the config's fsdp."
                )
        kind = DistributedType.FSDP if self.fsdp_plugin else accelerator.distributed_type
        if kind in _UNSUPPORTED or (self.fsdp_plugin and self.fsdp_plugin.fsdp_version != 2):
            raise InputError(f"{kind.value} is not supported. Launch with DDP, or with FSDP and fsdp_version: 2.")

    def say(self, message: str) -> None:
        """Print a line once, however many processes there are."""
        if self.is_main:
            say(message)

    def warn(self, message: str) -> None:
        if self.is_main:
            warn(message)

    def gather(self, value: T) -> list[T]:
        """Every process's value, by rank."""
        values = self.distinct(value)
        return values * (self.world_size // len(values))

    def distinct(self, value: T) -> list[T]:
        """`gather`, or the one value that all processes have. Then only its hash travels, whatever their number."""
        if self.world_size == 1:
            return [value]
        mark = int.from_bytes(hashlib.blake2b(pickle.dumps(value), digest_size=7).digest())
        highest, negated_lowest = self.largest([mark, -mark])
        if highest == -negated_lowest:
            return [value]
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, group=self.host_group)
        return values

    def total_on_host(self, numbers: Tensor) -> Tensor:
        """The sum of a CPU tensor over all processes, taken in the order of their ranks whatever its shape."""
        if self.world_size == 1:
            return numbers
        self.watchdog.arrive()
        shares = [torch.empty_like(numbers) for _ in range(self.world_size)] if self.is_main else None
        dist.gather(numbers, shares, 0, group=self.host_group)
        total = functools.reduce(torch.add, shares) if shares else torch.empty_like(numbers)
        dist.broadcast(total, 0, group=self.host_group)
        return total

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
        return self.gather(self.each(function))

    def each(self, function: Callable[[], T]) -> T:
        """`together` for this process's own result, which stays here."""
        try:
            result = function()
        except Exception as error:
            self.distinct(for_others(error, self.rank))
            raise
        failures: list[Exception | None] = self.distinct(None)
        for failure in filter(None, failures):
            raise failure
        return result

    def on_main(self, function: Callable[[], T]) -> T:
        """Call the function on the main process. All get its result, or all raise."""
        if self.world_size == 1:
            return function()
        try:
            result = function() if self.is_main else None
        except Exception as error:
            self._from_main(for_others(error, self.rank), is_failure=True)
            raise
        return cast(T, self._from_main(result))

    def _from_main(self, value: object, is_failure: bool = False) -> object:
        has_value, has_failed = self.largest([value is not None, is_failure])
        box = [value]
        if has_value:
            dist.broadcast_object_list(box, 0, group=self.host_group)
        if has_failed and not self.is_main:
            raise cast(Exception, box[0])
        return value if self.is_main else box[0]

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
        every = torch.tensor([numbers] * (2 if self.world_size == 2 else 1), dtype=torch.int64, device="cpu")
        try:
            if self.world_size == 2:  # where gathering takes one round, and reducing two
                work = dist.all_gather(list(every), every[0].clone(), group=self.host_group, async_op=True)
            else:
                work = dist.all_reduce(every, dist.ReduceOp.MAX, group=self.host_group, async_op=True)
            work.wait(*([] if timeout_s is None else [datetime.timedelta(seconds=timeout_s)]))
        except RuntimeError as error:
            raise RunError(
                "another process has ended, or is not coming. Look for its error, and run the same command again."
            ) from error
        return every.amax(0).tolist()

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum of a few numbers on the device over all processes, left on the device."""
        if self.world_size <= 2:
            return self.accelerator.gather(tensor[None]).sum(0) if self.world_size == 2 else tensor
        dist.all_reduce(total := tensor.detach().clone())
        return total

    def gather_tensors(self, value: T) -> list[T]:
        """`gather` for any nesting with tensors on the device. They travel in one exchange, with no wait for it."""
        if self.world_size == 1:
            return [value]
        outlines = self.gather(nested.map_tensors(_Slot, value))
        size = max(1, *(sum(slot.padded_bytes for slot in _slots(outline)) for outline in outlines))
        received = [torch.zeros(size, dtype=torch.uint8, device=self.device) for _ in outlines]
        mine = received[self.rank].clone()
        places = nested.tensors(_laid_out(outlines[self.rank], mine))
        for place, tensor in zip(places, nested.tensors(value), strict=True):
            place.copy_(tensor.detach())
        dist.all_gather(received, mine)
        return [_laid_out(outline, memory) for outline, memory in zip(outlines, received, strict=True)]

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


def for_others(error: Exception, rank: int) -> Exception:
    """What the other processes raise when this one has failed. Not every exception can be pickled."""
    return error if isinstance(error, InputError | RunError) else RunError(f"process {rank} failed: {error!r}")


class _Slot:
    """Stands in for a tensor, in the outline of a nested value."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype, self.bytes = tuple(tensor.shape), tensor.dtype, tensor.nbytes
        self.padded_bytes = math.ceil(self.bytes / _ALIGNMENT) * _ALIGNMENT


def _slots(outline: Any) -> list[_Slot]:
    return [leaf for leaf in nested.leaves(outline) if isinstance(leaf, _Slot)]


def _laid_out(outline: Any, memory: Tensor) -> Any:
    """The outline with views of `memory`, a uint8 vector, for its tensors."""
    views, start = {}, 0
    for slot in _slots(outline):
        views[id(slot)] = memory[start : start + slot.bytes].view(slot.dtype).view(slot.shape)
        start += slot.padded_bytes
    return nested.map_leaves(lambda leaf: views.get(id(leaf), leaf), outline)


def _swap_state(cls: Any, state: dict[str, object]) -> dict[str, object]:
    # A private name: Accelerate keeps one state for each interpreter, and has no public way to change its precision.
    # With a state of its own, a Trainer neither disturbs the user's Accelerators nor stops a cell from being run again.
    before, cls._shared_state = cls._shared_state, state
    return before


@functools.lru_cache(maxsize=1)
def _host_group(world: object) -> dist.ProcessGroup:
    """Its timeout is long because the others wait here while the main process fills a dataset's cache.

    A process that dies closes its connections, which ends the wait at once.
    """
    # After an exchange, a thread of gloo's takes the GIL to free its tensors. If Python is shutting down by then, the
    # process aborts, and the launcher reports a finished run as failed.
    atexit.register(time.sleep, _EXIT_GRACE_S)
    try:
        return dist.new_group(backend="gloo", timeout=datetime.timedelta(hours=24))
    except RuntimeError as error:
        remedy = "Set GLOO_SOCKET_IFNAME to the network interface that joins the machines."
        raise RunError(f"the processes could not connect over gloo ({error}). {remedy}") from error


@functools.lru_cache(maxsize=1)
def _watchdog(group: dist.ProcessGroup | None) -> Watchdog:
    """One for all Trainers of a process, as they share its group."""
    return Watchdog(group)


@functools.cache
def _spare_forked_children() -> None:
    """`notebook_launcher` forks, and its children would hang in the threads that our training starts."""
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
