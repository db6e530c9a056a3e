"""Private names of torch that have yet to move to their one user."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase as Norm


def has_load_hooks(module: nn.Module) -> bool:
    """Whether the module has a say in how its state dict is read. A norm only fills in a missing counter."""
    usual = (nn.Module._load_from_state_dict, Norm._load_from_state_dict)
    return bool(module._load_state_dict_pre_hooks) or type(module)._load_from_state_dict not in usual


def sparse_entries(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """A COO tensor's indices and values as they are. The public methods need it coalesced, which would round."""
    return tensor._indices(), tensor._values()


def mark_varying(tensor: Tensor, dim: int) -> Tensor:
    """Tell compiled code that this length changes from call to call. Where nothing compiles, it costs no import."""
    if "torch._dynamo" in sys.modules:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return tensor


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


def has_shuffle_buffer(stream: object) -> bool:
    """Whether this is a Hugging Face stream with a `shuffle` among its stages."""

    def shuffles(stage: object) -> bool:
        inner = getattr(stage, "ex_iterables", None) or [getattr(stage, "ex_iterable", None)]
        return "BufferShuffled" in type(stage).__name__ or any(shuffles(each) for each in inner if each is not None)

    return shuffles(getattr(stream, "_ex_iterable", None))
