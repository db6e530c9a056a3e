"""What the datasets that need no download have in common."""

from typing import TypeVar

import numpy as np
from torch.utils.data import Dataset

from accel_train.errors import InputError

SampleT = TypeVar("SampleT")


class Generated(Dataset[SampleT]):
    """`count` samples, each a function of `seed` and its index. Sets with different seeds share no sample."""

    def __init__(self, count: int, seed: int) -> None:
        if count < 1 or seed < 0:
            raise InputError(f"count must be positive and seed 0 or more, not {count} and {seed}")
        self.count, self.seed = count, seed

    def __len__(self) -> int:
        return self.count

    def generator(self, index: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, range(self.count)[index]])
