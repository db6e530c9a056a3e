"""Every private or undocumented name of torch and Accelerate that we rely on, each with its reason.

`tests/test_compat.py` pins each of them, and checks that no other file uses one. Look here first when a new release of
either library breaks a test.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState, PartialState
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode

_VALUES = operator.methodcaller("values")

# Modules

Norm = _NormBase
"""The one base class of BatchNorm, SyncBatchNorm and InstanceNorm: the layers that keep running statistics."""

COMPILED_CHILD = "_orig_mod"
WRAPPER_SEGMENTS = (COMPILED_CHILD, "_checkpoint_wrapped_module")
"""What `torch.compile` and torch's checkpoint wrapper put into tensor names. Checkpoints store names without them."""

EXTRA_STATE = "_extra_state"
"""How the name of `get_extra_state()`'s entry in a state dict ends."""

BUFFER_TABLE = "_buffers"
MODULE_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
"""The attributes that torch keeps on every module, as against those that its author set."""


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's live table of buffers. `named_buffers` is too slow for every step, and cannot put one back."""
    return module._buffers


def own_members(module: nn.Module) -> list[dict[str, Any]]:
    """The module's live tables of parameters and of submodules, which can be checked for a change at every step."""
    return [module._parameters, module._modules]


def refill(table: dict[str, Any], entries: dict[str, Any]) -> None:
    """Make one of those tables hold these entries. A scripted module's is no dict, and its keys are fixed."""
    if list(table.keys()) != list(entries):
        table.clear()
    for name, value in entries.items():
        if name not in table or table[name] is not value:
            table[name] = value


def listed(tables: list[dict[str, Any]]) -> list[Any]:
    """The values of such tables, end to end."""
    return list(itertools.chain.from_iterable(map(_VALUES, tables)))


def has_load_hooks(module: nn.Module) -> bool:
    """Whether the module has a say in how its state dict is read. A norm only fills in a missing counter."""
    usual = (nn.Module._load_from_state_dict, Norm._load_from_state_dict)
    return bool(module._load_state_dict_pre_hooks) or type(module)._load_from_state_dict not in usual


def keep_from_ddp(module: nn.Module, buffer_names: list[str]) -> None:
    """Tell DDP, before it wraps the module, not to broadcast these buffers at each step."""
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, buffer_names)


# Tensors


def sparse_entries(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """A COO tensor's indices and values as they are. The public methods need it coalesced, which would round."""
    return tensor._indices(), tensor._values()


def write_count(tensor: Tensor) -> int:
    """A number that grows with each in-place write, other than through `.data`. Reading it never waits for a device."""
    return tensor._version


@contextlib.contextmanager
def without_gradient_hooks(tensors: list[Tensor]) -> Iterator[None]:
    """Keep a gradient from the hooks that were registered on these tensors. DDP's own lie elsewhere."""
    tables = [table for t in tensors for table in (t._backward_hooks, t._post_accumulate_grad_hooks) if table]
    hooks = [dict(table) for table in tables]
    try:
        for table in tables:
            table.clear()
        yield
    finally:
        for table, own in zip(tables, hooks, strict=True):
            table.update(own)


def mark_varying(tensor: Tensor, dim: int) -> Tensor:
    """Tell compiled code that this length changes from call to call. Where nothing compiles, it costs no import."""
    if "torch._dynamo" in sys.modules:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return tensor


# One kernel launch for a list of tensors. torch's own optimizers are built on these, and there is no public form.


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def multiply_each(tensors: list[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def add_to_each(tensors: list[Tensor], scalar: Tensor) -> None:
    """For tensors that are scalars too."""
    torch._foreach_add_(tensors, [scalar] * len(tensors))


def norm_of_each(tensors: list[Tensor]) -> Sequence[Tensor]:
    return torch._foreach_norm(tensors)


def lerp_each(targets: list[Tensor], sources: list[Tensor], weight: list[Tensor] | Tensor | float) -> None:
    weights: Any = [weight] * len(targets) if isinstance(weight, Tensor) else weight
    torch._foreach_lerp_(targets, sources, weights)


# Operators

OperatorMode = TorchDispatchMode
"""Sees every operator that runs while it is entered. torch documents it, but under a private path."""

Operator = torch._ops.OpOverload
READ_SCALAR = torch.ops.aten._local_scalar_dense.default
"""What `.item()` and every test of a tensor come down to."""

LERP_EACH_BY_NUMBER = torch.ops.aten._foreach_lerp_.Scalar
LERP_EACH_BY_TENSORS = torch.ops.aten._foreach_lerp_.List


def written_arguments(op: Operator, args: Sequence[object], kwargs: dict[str, object]) -> list[object]:
    """The arguments that an operator writes to, which only its schema tells."""
    if not op._schema.is_mutable:
        return []
    return [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


# Optimizers


def fused_step_unless(optimizer: Optimizer, skip: Tensor) -> None:
    """Step a fused optimizer, whose kernel reads the flag on the device. This is how a GradScaler hands it over."""
    vars(optimizer).update(found_inf=skip.float(), grad_scale=None)
    try:
        optimizer.step()
    finally:
        del vars(optimizer)["found_inf"], vars(optimizer)["grad_scale"]


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Whether anybody wants to know of a call of `step`, by a hook or by having wrapped the method."""
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks) or "step" in vars(optimizer)


def adam_kernel_unless(
    group: dict[str, Any], parameters: list[Tensor], states: list[dict[str, Tensor]], skip: Tensor
) -> None:
    """A fused Adam's update of parameters of one dtype and device, with their step counts already raised.

    `skip` is 0.0 or 1.0.
    """
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    kernel(
        parameters,
        cast(list[Tensor], [parameter.grad for parameter in parameters]),
        [state["exp_avg"] for state in states],
        [state["exp_avg_sq"] for state in states],
        [state["max_exp_avg_sq"] for state in states] if group["amsgrad"] else [],
        [state["step"] for state in states],
        lr=group["lr"],
        beta1=float(group["betas"][0]),
        beta2=float(group["betas"][1]),
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=group["amsgrad"],
        maximize=group["maximize"],
        found_inf=skip,
    )


# Loading


@contextlib.contextmanager
def default_generator_replaced(generator: torch.Generator) -> Iterator[None]:
    """For Python code: `initial_seed`, `get_rng_state` and `fork_rng` use the second name. Operators use neither."""
    earlier = torch.default_generator
    try:
        torch.default_generator = torch.random.default_generator = generator
        yield
    finally:
        torch.default_generator = torch.random.default_generator = earlier


def kill_workers(iterator: Any) -> None:
    """End the workers of a DataLoader's iterator now. torch leaves that to the garbage collector."""
    iterator._shutdown_workers()
    for worker in iterator._workers:
        worker.kill()  # one that is stuck in a sample ignores SIGTERM, and would hold up the exit


# Processes

_GATHERS = re.compile(r"gather|all_?to_?all")
_COLLECTIVES = re.compile(r"gather|all_?to_?all|reduce|broadcast|barrier|scatter")


@contextlib.contextmanager
def collectives_replaced(stand_in: Callable[..., object], only_gathers: bool) -> Iterator[None]:
    """Call `stand_in` where Python code would communicate. All of `torch.distributed` ends in these methods."""
    pattern = _GATHERS if only_gathers else _COLLECTIVES
    methods = {n: m for n, m in vars(dist.ProcessGroup).items() if pattern.search(n) and not n.startswith("__")}
    try:
        for name in methods:
            setattr(dist.ProcessGroup, name, stand_in)
        yield
    finally:
        for name, method in methods.items():
            setattr(dist.ProcessGroup, name, method)


def rendezvous_store() -> dist.Store:
    """The key-value store through which the processes met. It answers even while a collective is stuck."""
    return dist.distributed_c10d._get_default_store()


# Accelerate


def forget_optimizer(accelerator: Accelerator, optimizer: Optimizer) -> None:
    """Undo `prepare` for one optimizer. The public `free_memory` would drop the user's own objects too."""
    accelerator._optimizers.remove(optimizer)


@contextlib.contextmanager
def forgetting_models(accelerator: Accelerator) -> Iterator[None]:
    """Let go of the models that are prepared in this block. An Accelerator would keep them, and their memory."""
    earlier = list(accelerator._models)
    try:
        yield
    finally:
        accelerator._models[:] = earlier


class SeparateState:
    """A state for one Accelerator alone.

    Accelerate keeps one state per interpreter, and refuses to change its precision. This one is swapped in only while
    we work, so that Trainers and the user's own Accelerators never disturb each other.
    """

    def __init__(self) -> None:
        self._states: dict[Any, dict[str, object]] = {AcceleratorState: {}, GradientState: {}, PartialState: {}}

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        outside = {cls: cls._shared_state for cls in self._states}
        for cls, state in self._states.items():
            cls._shared_state = state
        try:
            yield
        finally:
            for cls, state in outside.items():
                cls._shared_state = state

    def share_ranks(self) -> None:
        """Let the script's own `PartialState()` know its rank, unless it has a state already."""
        if not PartialState._shared_state:
            PartialState._shared_state.update(self._states[PartialState])


def has_shuffle_buffer(stream: object) -> bool:
    """Whether this is a Hugging Face stream with a `shuffle` among its stages."""

    def shuffles(stage: object) -> bool:
        inner = getattr(stage, "ex_iterables", None) or [getattr(stage, "ex_iterable", None)]
        return "BufferShuffled" in type(stage).__name__ or any(shuffles(each) for each in inner if each is not None)

    return shuffles(getattr(stream, "_ex_iterable", None))
