"""Permutations and fair shares that can be entered at any position, with no state and no library's generator.

Every number here is part of the checkpoint format.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from accel_train.data.seeds import derive_seed

_ROUNDS = 8
_PHASES = 2**32


def scramble(x: np.ndarray) -> np.ndarray:
    """The output function of SplitMix64 (Steele, Lea and Flood, 2014), on uint64."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def hashed(numbers: np.ndarray, *keys: object) -> np.ndarray:
    """A uint64 for each number, unrelated to those of its neighbours and of other keys."""
    return scramble(scramble(numbers.astype(np.uint64)) ^ np.uint64(derive_seed(*keys)))


def permuted(positions: np.ndarray, length: int, seed: int) -> np.ndarray:
    """What stands at these positions of an endless row of permutations of `range(length)`.

    Each permutation is a Feistel network, applied again to values that land outside the range. Unlike a shuffled array
    it takes no memory, and starts anywhere at once.
    """
    epochs, values = np.divmod(positions.astype(np.uint64), np.uint64(length))
    keys = hashed(epochs, seed, "order")
    half = np.uint64(max(2, ((length - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    pending = np.arange(len(values))
    while len(pending):
        left, right, key = values[pending] >> half, values[pending] & mask, keys[pending]
        for turn in range(_ROUNDS):
            left, right = right, (left + scramble(key ^ (right * np.uint64(_ROUNDS) + np.uint64(turn)))) & mask
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= length]
    return values.astype(np.int64)


class Shares:
    """Deals an endless row of turns to several takers, in proportion to their weights.

    The takers are halved again and again, and each half gets its share of the turns to within one. So after any number
    of turns a taker is off by less than the depth of that tree.
    """

    def __init__(self, weights: Sequence[float], seed: int) -> None:
        self._sums = [Fraction(0), *itertools.accumulate(map(Fraction, weights))]
        self._seed = seed
        self._splits: dict[range, tuple[Fraction, Fraction]] = {}

    def counts(self, turns: int) -> list[int]:
        """How many of the first `turns` each taker has had."""
        return self._counts(range(len(self._sums) - 1), turns)

    def taker(self, turn: int) -> tuple[int, int]:
        """Whose turn this is, and how many it has had before."""
        takers = range(len(self._sums) - 1)
        while len(takers) > 1:
            middle, before = len(takers) // 2, self._first_half(takers, turn)
            if self._first_half(takers, turn + 1) > before:
                takers, turn = takers[:middle], before
            else:
                takers, turn = takers[middle:], turn - before
        return takers[0], turn

    def _counts(self, takers: range, turns: int) -> list[int]:
        if len(takers) == 1:
            return [turns]
        middle, first = len(takers) // 2, self._first_half(takers, turns)
        return self._counts(takers[:middle], first) + self._counts(takers[middle:], turns - first)

    def _first_half(self, takers: range, turns: int) -> int:
        if takers not in self._splits:
            start, middle, stop = (self._sums[takers.start + n] for n in (0, len(takers) // 2, len(takers)))
            share = (middle - start) / (stop - start) if stop > start else Fraction(0)
            phase = Fraction(derive_seed(self._seed, "shares", takers.start, takers.stop) % _PHASES, _PHASES)
            self._splits[takers] = share, phase
        share, phase = self._splits[takers]
        return int(turns * share + phase)
