"""Which samples a step sees, and their seeds: pure functions of the seed and the step.

Checkpoints hold no loader or generator state, so every number here is wanted of the checkpoint format.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from accel_train.data.seeds import derive_seed

_BLOCK = 8192
_ROUNDS = 8


def _mix(x: np.ndarray) -> np.ndarray:
    """The output function of SplitMix64 (Steele, Lea and Flood, 2014)."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@functools.lru_cache(maxsize=4)
def _block(seed: int, length: int, block: int) -> tuple[list[int], list[int]]:
    """The dataset indices and sample seeds at a block of positions.

    Each epoch's permutation is a Feistel network, applied again to values that land outside the dataset. Unlike a
    shuffled array it takes no memory, starts anywhere at once, and does not depend on a library's generator.
    """
    positions = np.arange(block * _BLOCK, (block + 1) * _BLOCK, dtype=np.uint64)
    epochs, indices = np.divmod(positions, np.uint64(length))
    keys = _mix(_mix(epochs) ^ np.uint64(derive_seed(seed, "order")))
    half = np.uint64(max(2, ((length - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    pending = np.arange(_BLOCK)
    while len(pending):
        left, right, key = indices[pending] >> half, indices[pending] & mask, keys[pending]
        for turn in range(_ROUNDS):
            left, right = right, (left + _mix(key ^ (right * np.uint64(_ROUNDS) + np.uint64(turn)))) & mask
        indices[pending] = (left << half) | right
        pending = pending[indices[pending] >= length]
    return indices.tolist(), _mix(_mix(positions) ^ np.uint64(derive_seed(seed, "sample"))).tolist()


def stream(seed: int, length: int, start: int, stop: int) -> tuple[list[int], list[int]]:
    """The dataset indices and sample seeds at positions `start` to `stop` of the endless stream."""
    indices: list[int] = []
    seeds: list[int] = []
    for block in range(start // _BLOCK, (stop - 1) // _BLOCK + 1):
        wanted = slice(max(start - block * _BLOCK, 0), stop - block * _BLOCK)
        block_indices, block_seeds = _block(seed, length, block)
        indices += block_indices[wanted]
        seeds += block_seeds[wanted]
    return indices, seeds


class Draw(NamedTuple):
    """What one micro-batch is made from."""

    indices: Sequence[int]
    sample_seeds: Sequence[int]
    collate_seed: int
    forward_seed: int
    is_padding: bool = False  # a repeat with no weight, run only so that this process takes wanted in collectives

    @property
    def size(self) -> int:
        """The number of samples that count."""
        return 0 if self.is_padding else len(self.indices)


class Turn(NamedTuple):
    """A micro-batch that a rank runs: its number within the batch, and whether it is only padding."""

    number: int
    is_padding: bool


def deal(micro_batches: int, rank: int, ranks: int, at_least: int) -> list[Turn]:
    """This rank's turns, padded to `at_least` with repeats of the batch's first micro-batch."""
    mine = [Turn(number, is_padding=False) for number in range(rank, micro_batches, ranks)]
    return mine + [Turn(0, is_padding=True)] * (at_least - len(mine))


class Plan:
    """How each step's batch is cut into micro-batches, and which of them this rank runs.

    With `lockstep`, all ranks run the same number, as sharded models need.
    """

    def __init__(
        self, seed: int, length: int, batch_size: int, micro_batch_size: int, rank: int, ranks: int, lockstep: bool
    ) -> None:
        self.seed, self.length, self.batch_size, self.micro_batch_size = seed, length, batch_size, micro_batch_size
        self.micro_batches = math.ceil(batch_size / micro_batch_size)
        self.turns = deal(self.micro_batches, rank, ranks, math.ceil(self.micro_batches / ranks) if lockstep else 1)

    def draws(self, start_step: int, stop_step: int) -> Iterator[Draw]:
        for step in range(start_step, stop_step):
            for number, is_padding in self.turns:
                start = step * self.batch_size + number * self.micro_batch_size
                stop = min(start + self.micro_batch_size, (step + 1) * self.batch_size)
                overall = step * self.micro_batches + number
                seeds = derive_seed(self.seed, "collate", overall), derive_seed(self.seed, "forward", overall)
                yield Draw(*stream(self.seed, self.length, start, stop), *seeds, is_padding)


def evaluation_draws(length: int, size: int, rank: int, ranks: int, lockstep: bool, seed: int = 0) -> Iterator[Draw]:
    """Every sample once over all ranks, in order, seeded by its index and not by the run or the step."""
    batches = math.ceil(length / size)
    for number, is_padding in deal(batches, rank, ranks, math.ceil(batches / ranks) if lockstep else 0):
        yield evaluation_draw(list(range(number * size, min((number + 1) * size, length))), seed, is_padding)


def evaluation_draw(indices: list[int], seed: int = 0, is_padding: bool = False) -> Draw:
    seeds = [derive_seed(seed, "evaluation", index) for index in indices]
    return Draw(indices, seeds, derive_seed(seeds[0], "collate"), derive_seed(seeds[0], "forward"), is_padding)
