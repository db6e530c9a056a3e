"""Which samples a step sees, and their seeds: pure functions of the seed and the step.

Checkpoints hold no loader or generator state, so every number here is part of the checkpoint format.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from accel_train.data.seeds import derive_seed

T = TypeVar("T")
_BLOCK = 8192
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
    """The values at these positions of an endless sequence of permutations of `range(length)`.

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
        for number in range(_ROUNDS):
            left, right = right, (left + scramble(key ^ (right * np.uint64(_ROUNDS) + np.uint64(number)))) & mask
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= length]
    return values.astype(np.int64)


class WeightedRoundRobin:
    """Deterministic weighted round-robin, which can be entered at any draw.

    The sources form a binary tree, in which each half gets its share of the draws to within one. So after any number
    of draws a source's count is off by less than the depth of that tree.
    """

    def __init__(self, weights: Sequence[float], seed: int) -> None:
        self._sums = [Fraction(0), *itertools.accumulate(map(Fraction, weights))]
        self._seed = seed
        self._splits: dict[range, tuple[Fraction, Fraction]] = {}

    def counts(self, draws: int) -> list[int]:
        """How many of the first `draws` go to each source."""
        return self._counts(range(len(self._sums) - 1), draws)

    def source_of(self, draw: int) -> tuple[int, int]:
        """The source of this draw, and how many draws it has had before."""
        sources = range(len(self._sums) - 1)
        while len(sources) > 1:
            middle, before = len(sources) // 2, self._first_half(sources, draw)
            if self._first_half(sources, draw + 1) > before:
                sources, draw = sources[:middle], before
            else:
                sources, draw = sources[middle:], draw - before
        return sources[0], draw

    def _counts(self, sources: range, draws: int) -> list[int]:
        if len(sources) == 1:
            return [draws]
        middle, first = len(sources) // 2, self._first_half(sources, draws)
        return self._counts(sources[:middle], first) + self._counts(sources[middle:], draws - first)

    def _first_half(self, sources: range, draws: int) -> int:
        if sources not in self._splits:
            start, middle, stop = (self._sums[sources.start + n] for n in (0, len(sources) // 2, len(sources)))
            share = (middle - start) / (stop - start) if stop > start else Fraction(0)
            phase = Fraction(derive_seed(self._seed, "shares", sources.start, sources.stop) % _PHASES, _PHASES)
            self._splits[sources] = share, phase
        share, phase = self._splits[sources]
        return int(draws * share + phase)


class Stretch(NamedTuple):
    """Steps in a row whose batches are cut alike."""

    steps: int
    batch_size: int
    micro_batch_size: int

    @property
    def micro_batches(self) -> int:
        return math.ceil(self.batch_size / self.micro_batch_size)


class Layout(NamedTuple):
    """How a run cuts its sequence of sample positions into batches, and those into micro-batches.

    The two sizes hold from the end of the `earlier` stretches on.
    """

    seed: int
    batch_size: int
    micro_batch_size: int
    earlier: tuple[Stretch, ...] = ()
    lane_size: int = 0  # how many samples of a first batch each lane of Shards gives; 0 until that is chosen

    @property
    def micro_batches(self) -> int:
        return math.ceil(self.batch_size / self.micro_batch_size)

    @property
    def first_batch_size(self) -> int:
        return (self.earlier[0] if self.earlier else self).batch_size

    @property
    def lanes(self) -> int:
        return math.ceil(self.first_batch_size / self.lane_size)

    def offsets(self, number: int) -> range:
        """Where a micro-batch lies in its batch."""
        return range(self.batch_size)[number * self.micro_batch_size :][: self.micro_batch_size]

    def stretches(self, steps: int) -> list[Stretch]:
        """Those that make up the first steps."""
        found = []
        for stretch in (*self.earlier, Stretch(steps, self.batch_size, self.micro_batch_size)):
            if own := min(steps, stretch.steps):
                found.append(stretch._replace(steps=own))
                steps -= own
        return found

    def after(self, stretches: Iterable[Sequence[int]]) -> Layout:
        """These sizes, in a run that has taken such steps."""
        earlier = [Stretch(*stretch) for stretch in stretches]
        if earlier and earlier[-1][1:] == (self.batch_size, self.micro_batch_size):
            earlier.pop()
        return self._replace(earlier=tuple(earlier))

    def of_part(self, own_steps: Callable[[int], int]) -> Layout:
        """The layout of a part of the data that fills `own_steps(n)` of the first n batches."""
        ends = [0, *map(own_steps, itertools.accumulate(stretch.steps for stretch in self.earlier))]
        own = (stretch._replace(steps=ends[n + 1] - ends[n]) for n, stretch in enumerate(self.earlier))
        return self._replace(earlier=tuple(own))

    def position(self, step: int) -> int:
        """The number of samples in this many steps."""
        if not self.earlier:
            return step * self.batch_size
        return sum(stretch.steps * stretch.batch_size for stretch in self.stretches(step))

    def steps_for(self, samples: float) -> float:
        """The inverse of `position`."""
        steps = 0
        for stretch in self.earlier:
            if samples < stretch.steps * stretch.batch_size:
                return steps + samples / stretch.batch_size
            steps, samples = steps + stretch.steps, samples - stretch.steps * stretch.batch_size
        return steps + samples / self.batch_size

    def split(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """For each step that has some of these positions: the step, and where they start and stop in its batch."""
        for step in range(int(self.steps_for(start)), math.ceil(self.steps_for(stop))):
            first = self.position(step)
            yield step, max(start - first, 0), min(stop, self.position(step + 1)) - first


class Order:
    """The dataset index at each position of a run. Its methods take the positions from `start` up to `stop`."""

    has_lanes = False
    """Whether each part of a batch reads on in its own stretch of the data, so that its process fetches only that."""

    def __init__(self, length: int) -> None:
        self.length = length

    def indices(self, start: int, stop: int) -> list[int]:
        raise NotImplementedError

    def epochs(self, start: int, stop: int) -> list[int]:
        """Which pass over its own dataset each sample belongs to."""
        return [position // self.length for position in range(start, stop)]

    def ahead(self, start: int, stop: int, end: int) -> list[int]:
        """Samples that the process of these positions should fetch now with their neighbours. The run ends at `end`."""
        return []

    def progress(self, position: int) -> dict[str, float]:
        """The epochs that each source has done before a position, if there are several."""
        return {}


class Blockwise(Generic[T]):
    """A function of positions, computed for many at once and remembered while they are near."""

    def __init__(self, compute: Callable[[np.ndarray], np.ndarray], size: int = _BLOCK) -> None:
        self._size = size
        self._block = functools.lru_cache(maxsize=4)(lambda n: compute(np.arange(n * size, (n + 1) * size)).tolist())

    def __call__(self, start: int, stop: int) -> list[T]:
        values: list[T] = []
        for block in range(start // self._size, (stop - 1) // self._size + 1):
            first = block * self._size
            values += self._block(block)[max(start - first, 0) : stop - first]
        return values


class Shuffle(Order):
    """Each sample once an epoch, in a new order each time."""

    def __init__(self, length: int, seed: int, block: int = _BLOCK) -> None:
        super().__init__(length)
        self._indices = Blockwise[int](lambda positions: permuted(positions, length, seed), block)

    def indices(self, start: int, stop: int) -> list[int]:
        return self._indices(start, stop)


def sample_seeds(seed: int) -> Blockwise[int]:
    """A sample's seed follows from its position alone, whatever the order."""
    return Blockwise(lambda positions: hashed(positions, seed, "sample"))


def stream(seed: int, length: int, start: int, stop: int) -> tuple[list[int], list[int]]:
    """The dataset indices and sample seeds of a plain shuffle."""
    return Shuffle(length, seed).indices(start, stop), sample_seeds(seed)(start, stop)


class Unreadable(NamedTuple):
    sample: int
    message: str


class MicroBatchSpec(NamedTuple):
    """What one micro-batch is made from."""

    indices: Sequence[int]
    sample_seeds: Sequence[int]
    collate_seed: int
    forward_seed: int
    is_padding: bool = False  # a repeat with no weight, run only so that this process takes part in collectives
    step: int | None = None  # the number of steps before it, in training
    epochs: Sequence[int] = ()  # of each sample, if the dataset wants to know
    ahead: Sequence[int] = ()  # samples to fetch with their neighbours
    unreadable: Sequence[Unreadable] = ()  # samples that others have replaced

    @property
    def size(self) -> int:
        """The number of samples that count."""
        return 0 if self.is_padding else len(self.indices)


class Assignment(NamedTuple):
    """A micro-batch that a rank runs: its number within the batch, and whether it is only padding."""

    number: int
    is_padding: bool


def in_batch_order(by_rank: Sequence[Sequence[T]]) -> list[T]:
    """Interleave each rank's values, one for each of its micro-batches, into the order of the batch."""
    return [values[n] for n in range(max(map(len, by_rank))) for values in by_rank if n < len(values)]


class Plan:
    """How each step's batch is cut into micro-batches, and which of them this rank runs.

    With `lockstep`, all ranks run the same number, as sharded models need.
    """

    def __init__(self, layout: Layout, rank: int = 0, ranks: int = 1, lockstep: bool = False) -> None:
        self.layout = layout
        self.seed, self.batch_size, self.micro_batch_size = layout[:3]
        self.micro_batches = layout.micro_batches
        self._ranks = ranks
        self._at_least = math.ceil(self.micro_batches / ranks) if lockstep else 1
        self._sample_seeds = sample_seeds(self.seed)
        self.assignments = self.assignments_of(rank)

    def assignments_of(self, rank: int) -> list[Assignment]:
        """A rank's micro-batches of each step. One that has too few repeats the batch's first as padding."""
        own = [Assignment(number, is_padding=False) for number in range(rank, self.micro_batches, self._ranks)]
        return own + [Assignment(0, is_padding=True)] * (self._at_least - len(own))

    def specs(
        self, order: Order, start_step: int, stop_step: int, with_epochs: bool = False
    ) -> Iterator[MicroBatchSpec]:
        for step in range(start_step, stop_step):
            for turn in self.assignments:
                positions = self.positions(step, turn.number)
                start, stop = positions.start, positions.stop
                spec = self.spec(step, turn, order.indices(start, stop))
                if with_epochs:
                    spec = spec._replace(epochs=order.epochs(start, stop))
                if order.has_lanes and not turn.is_padding:
                    spec = spec._replace(ahead=order.ahead(start, stop, self.layout.position(stop_step)))
                yield spec

    def positions(self, step: int, number: int) -> range:
        first, offsets = self.layout.position(step), self.layout.offsets(number)
        return range(first + offsets.start, first + offsets.stop)

    def spec(self, step: int, turn: Assignment, indices: Sequence[int]) -> MicroBatchSpec:
        positions = self.positions(step, turn.number)
        overall = sum(stretch.steps * stretch.micro_batches for stretch in self.layout.stretches(step)) + turn.number
        seeds = self._sample_seeds(positions.start, positions.stop)
        collate_seed, forward_seed = (derive_seed(self.seed, use, overall) for use in ("collate", "forward"))
        return MicroBatchSpec(indices, seeds, collate_seed, forward_seed, turn.is_padding, step)


def evaluation_spec(indices: Sequence[int], seed: int = 0, is_padding: bool = False) -> MicroBatchSpec:
    """Seeded by the samples' indices, and not by the run or the step."""
    indices = list(map(int, indices))
    seeds = [derive_seed(seed, "evaluation", index) for index in indices]
    return MicroBatchSpec(
        indices, seeds, derive_seed(seeds[0], "collate"), derive_seed(seeds[0], "forward"), is_padding
    )
