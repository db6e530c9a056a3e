"""TensorFloat-32, the one matter of precision that the Accelerator does not own."""

import contextlib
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
