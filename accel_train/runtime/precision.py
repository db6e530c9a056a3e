"""TensorFloat-32 and deterministic kernels: the matters of arithmetic that the Accelerator does not own."""

import contextlib
import os
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def tensor_float_32(allowed: bool, device: torch.device) -> Iterator[None]:
    """Allow or forbid TF32 in matrix products and convolutions, and put the user's own choice back afterwards."""
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
            _switch(stack, allowed, older=matmul, newer=matmul)
            _switch(stack, allowed, older=cudnn, newer=cudnn.conv)  # type: ignore[attr-defined]
        yield


@contextlib.contextmanager
def deterministic_kernels(wanted: bool) -> Iterator[None]:
    """Turn them on if they are wanted, and put the user's own choice back afterwards."""
    with contextlib.ExitStack() as stack:
        if wanted:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # which torch insists on for cuBLAS
            was_on = torch.are_deterministic_algorithms_enabled()
            warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
            stack.callback(torch.use_deterministic_algorithms, was_on, warn_only=warned_only)
            torch.use_deterministic_algorithms(True)
            stack.enter_context(_set(torch.backends.cudnn, "benchmark", False))
        yield


def _switch(stack: contextlib.ExitStack, allowed: bool, older: object, newer: object) -> None:
    try:
        stack.enter_context(_set(older, "allow_tf32", allowed))
    except RuntimeError:  # the user has chosen torch's newer switches, and it refuses a mix
        stack.enter_context(_set(newer, "fp32_precision", "tf32" if allowed else "ieee"))


@contextlib.contextmanager
def _set(backend: object, switch: str, value: object) -> Iterator[None]:
    before = getattr(backend, switch)
    setattr(backend, switch, value)
    try:
        yield
    finally:
        setattr(backend, switch, before)
