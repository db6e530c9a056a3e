"""One kernel launch for a list of tensors. torch documents these operators under private names, and has no others."""

from typing import Any

import torch
from torch import Tensor


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def zero_each(tensors: list[Tensor]) -> None:
    torch._foreach_zero_(tensors)


def multiply_each(tensors: list[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def lerp_each(targets: list[Tensor], sources: list[Tensor], weight: Tensor | float) -> None:
    weights: Any = [weight] * len(targets) if isinstance(weight, Tensor) else weight
    torch._foreach_lerp_(targets, sources, weights)
