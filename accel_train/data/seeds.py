"""Seeds that follow from the run's seed, and the global generators that take them.

Checkpoints hold no generator state, so every number here is part of the checkpoint format.
"""

import contextlib
import hashlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


def derive_seed(*keys: object) -> int:
    """A 64-bit hash, so that neighbouring seeds, steps and purposes share no stream."""
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=8).digest(), "little")


def seed_all(seed: int, device: torch.device | None = None) -> None:
    """Seed Python, NumPy and torch, on the host and on `device`."""
    random.seed(seed)
    np.random.seed(seed >> 32)  # torch takes the low half, and would make the same stream of the same bits
    torch.default_generator.manual_seed(seed)  # torch.manual_seed, which visits every backend, is far slower
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextlib.contextmanager
def undisturbed(device: torch.device) -> Iterator[None]:
    """Leave every generator as it was found."""
    python, numpy = random.getstate(), np.random.get_state()
    accelerator: dict[str, Any] = (
        {"devices": []} if device.type == "cpu" else {"devices": [device], "device_type": device.type}
    )
    try:
        with torch.random.fork_rng(**accelerator):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
