"""What is asked of an occupancy decoder, and how its logits are read."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from accel_train.errors import InputError

Decode = Callable[[Any, Tensor], Tensor]


def queries_at_once(device: torch.device, chunk_size: int | None = None, shapes: int = 1) -> int:
    """Per shape, unless `chunk_size` says: a CPU decodes fastest what fits its cache, and a GPU a lot at once."""
    if chunk_size is None:
        return max(1, (2**14 if device.type == "cpu" else 2**19) // shapes)
    if chunk_size < 1:
        raise InputError(f"chunk_size must be positive, not {chunk_size}")
    return chunk_size


def logit_of(threshold: float, name: str = "threshold") -> float:
    """The logit at which the probability of being inside is `threshold`."""
    if not isinstance(threshold, Real) or not 0 < threshold < 1:
        raise InputError(f"{name} must be a probability above 0 and below 1, not {threshold!r}. A logit of 0 is 0.5.")
    return math.log(threshold / (1 - threshold))
