"""Several datasets as one, each with its share of the samples."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from accel_train.config.describing import JsonObject
from accel_train.data.datasets import (
    Located,
    OrderedDataset,
    check_dataset,
    check_indexed,
    count_of,
    evaluation_groups,
    identity,
    order_of,
    replacement,
    stage,
    walk,
)
from accel_train.data.order import Layout, Order, WeightedRoundRobin
from accel_train.data.sampling import Buckets
from accel_train.data.seeds import derive_seed
from accel_train.errors import InputError, abridged


class Mix(OrderedDataset):
    """Draws from several datasets. Each walks its own epochs, in its own order, and evaluation takes each sample once.

    After any step, a source's count is within `len(datasets)` of its share. Indices run through the sources in turn.

    Args:
        datasets: by name. They may be `Weighted`, `Buckets`, `Shards` or a `Mix` themselves.
        weights: each source's share, by the same names. Default: their lengths.
        length: how many samples count as an epoch. Default: the sum of the lengths.
        same_source: take each batch from one source, so that they may differ in form. Shares then count batches.

    Example:
        >>> import torch, accel_train as at
        >>> real, made = ([(x, 2 * x) for x in torch.randn(count, 1)] for count in (10, 1000))
        >>> mix = at.Mix({"real": real, "made": made}, weights={"real": 1, "made": 3})
        >>> task = at.Supervised(torch.nn.Linear(1, 1), torch.nn.functional.mse_loss)
        >>> at.Trainer(task, mix, at.TrainConfig(steps=10, batch_size=8)).fit().metrics["train/epoch/real"]
        2.0
    """

    def __init__(
        self,
        datasets: Mapping[str, Any],
        weights: Mapping[str, float] | None = None,
        *,
        length: int | None = None,
        same_source: bool = False,
    ) -> None:
        if not isinstance(datasets, Mapping) or not datasets:
            raise InputError('Mix needs a dict of datasets by name, such as {"indoor": a, "outdoor": b}')
        if length is not None and (not isinstance(length, int) or length < 1):
            raise InputError(f"a Mix's length must be a positive whole number, not {length!r}")
        self.datasets = {str(name): check_indexed(one, f"the source {name!r}") for name, one in datasets.items()}
        self.same_source = same_source
        self._names = list(self.datasets)
        self._given_weights = None if weights is None else _checked(weights, list(datasets))
        self._given_length = length

    # Lengths are asked for late, so that the processes can share the work of indexing Shards.

    @functools.cached_property
    def _lengths(self) -> list[int]:
        return [len(check_dataset(dataset, f"the source {name!r}")) for name, dataset in self.datasets.items()]

    @functools.cached_property
    def _starts(self) -> list[int]:
        """The index of each source's first sample, and then the number of all."""
        return [0, *itertools.accumulate(map(count_of, self.datasets.values()))]

    @property
    def _weights(self) -> Sequence[float]:
        return self._given_weights or self._lengths

    def __len__(self) -> int:
        total = sum(self._lengths)
        return self._given_length or total

    def _count(self) -> int:
        return self._starts[-1]

    def _members(self) -> Sequence[Any]:
        return list(self.datasets.values())

    def _locate(self, index: int) -> Located:
        source = bisect.bisect_right(self._starts, index) - 1
        name = self._names[source]
        return Located(self.datasets[name], index - self._starts[source], name)

    def _order(self, layout: Layout) -> Order:
        if not self.same_source and any(isinstance(member, Buckets) for member in walk(self)):
            raise InputError("a Mix of Buckets keeps one key to a batch only with same_source. Set that to true.")
        return _MixOrder(self, layout)

    def _evaluation_groups(self) -> list[Sequence[int]]:
        return [
            range(start + group.start, start + group.stop) if isinstance(group, range) else [start + i for i in group]
            for dataset, start in zip(self.datasets.values(), self._starts, strict=False)
            for group in evaluation_groups(dataset)
        ]

    def _replacement(self, index: int, seed: int) -> int:
        inner = self._locate(index)
        return index - inner.index + replacement(inner.dataset, inner.index, seed)

    def _stage(self, indices: Sequence[int], ahead: Sequence[int]) -> None:
        for dataset, (start, stop) in zip(self.datasets.values(), itertools.pairwise(self._starts), strict=True):
            own, own_ahead = ([index - start for index in some if start <= index < stop] for some in (indices, ahead))
            stage(dataset, own, own_ahead)

    def _identity(self) -> JsonObject:
        shares = {name: weight / sum(self._weights) for name, weight in zip(self._names, self._weights, strict=True)}
        sources = {name: identity(dataset) for name, dataset in self.datasets.items()}
        return {"names": self._names, "weights": shares, "same_source": self.same_source, "sources": sources}


def _checked(weights: Mapping[str, float], names: list[str]) -> list[float]:
    if not isinstance(weights, Mapping) or weights.keys() != set(names):
        raise InputError(f"a Mix's weights must be a dict with exactly the keys {abridged(names, 40)}, not {weights!r}")
    numbers = [float(weights[name]) for name in names]
    if not all(0 <= number < math.inf for number in numbers) or not any(numbers):
        raise InputError(f"a Mix's weights must be finite, 0 or more and not all 0, not {dict(weights)}")
    return numbers


class _Slot(NamedTuple):
    """A place in a batch: its source, and the position in that source's own order."""

    source: int
    position: int


class _MixOrder(Order):
    def __init__(self, mix: Mix, layout: Layout) -> None:
        super().__init__(len(mix))
        self._mix, self._layout = mix, layout
        self._shares = WeightedRoundRobin([weight / sum(mix._weights) for weight in mix._weights], layout.seed)
        self._orders = [self._source_order(source) for source in range(len(mix._names))]
        self.has_lanes = any(order.has_lanes for order in self._orders)
        self._slots_of = functools.lru_cache(maxsize=4)(self._arrange)

    def _source_order(self, source: int) -> Order:
        name, layout = self._mix._names[source], self._layout
        dataset, seed = self._mix.datasets[name], derive_seed(layout.seed, "source", name)
        if self._mix.same_source:
            return order_of(dataset, self._layout_of(source)._replace(seed=seed))
        size = layout.first_batch_size  # its order must not move with our batches, which cut through it anywhere
        order = order_of(dataset, Layout(seed, size, size, lane_size=layout.lane_size))
        if order.has_lanes:  # its positions go to the lanes in turn
            return order_of(dataset, Layout(seed, layout.lanes, 1, lane_size=1))
        return order

    def _layout_of(self, source: int) -> Layout:
        """With `same_source`, that of the batches which it fills."""
        return self._layout.of_part(lambda steps: self._shares.counts(steps)[source])

    def _positions_after(self, steps: int) -> list[int]:
        """How many samples each source has given."""
        if not self._mix.same_source:
            return self._shares.counts(self._layout.position(steps))
        return [self._layout_of(source).position(count) for source, count in enumerate(self._shares.counts(steps))]

    def _arrange(self, step: int) -> list[_Slot]:
        spread = []  # each source evenly through the batch, so that micro-batches are mixed too
        for source, positions in enumerate(map(range, self._positions_after(step), self._positions_after(step + 1))):
            spread += [((n + 0.5) / len(positions), _Slot(source, position)) for n, position in enumerate(positions)]
        slots = [slot for _, slot in sorted(spread)]
        return self._into_lanes(slots) if self.has_lanes and not self._mix.same_source else slots

    def _lane_at(self, offset: int, batch_size: int) -> int:
        return offset * self._layout.first_batch_size // batch_size // self._layout.lane_size

    def _into_lanes(self, slots: list[_Slot]) -> list[_Slot]:
        """Give each lane's part of the batch its own samples, as far as it has room, and fill up with the rest."""
        sizes = Counter(self._lane_at(offset, len(slots)) for offset in range(len(slots)))
        lanes: list[list[_Slot]] = [[] for _ in range(self._layout.lanes)]
        rest: list[_Slot] = []
        for slot in slots:
            number = slot.position % len(lanes)
            fits = self._orders[slot.source].has_lanes and len(lanes[number]) < sizes[number]
            (lanes[number] if fits else rest).append(slot)
        fillers = iter(rest)
        return [
            slot
            for number, lane in enumerate(lanes)
            for slot in (*lane, *itertools.islice(fillers, sizes[number] - len(lane)))
        ]

    def _slots(self, start: int, stop: int) -> list[_Slot]:
        return [slot for step, a, b in self._layout.split(start, stop) for slot in self._slots_of(step)[a:b]]

    def _ask_sources(self, slots: list[_Slot], ask: Callable[[int, int, int], list[int]]) -> list[int]:
        """`ask(source, start, stop)` gives a value for each of a source's positions."""
        values = {}
        for source in {slot.source for slot in slots}:
            positions = [slot.position for slot in slots if slot.source == source]
            start, stop = min(positions), max(positions) + 1
            if stop - start == len(positions):
                answers = ask(source, start, stop)
                values.update({_Slot(source, position): answers[position - start] for position in positions})
            else:
                values.update(
                    {_Slot(source, position): ask(source, position, position + 1)[0] for position in positions}
                )
        return [values[slot] for slot in slots]

    def indices(self, start: int, stop: int) -> list[int]:
        def ask(source: int, first: int, last: int) -> list[int]:
            return [self._mix._starts[source] + index for index in self._orders[source].indices(first, last)]

        return self._ask_sources(self._slots(start, stop), ask)

    def epochs(self, start: int, stop: int) -> list[int]:
        return self._ask_sources(self._slots(start, stop), lambda source, *span: self._orders[source].epochs(*span))

    def ahead(self, start: int, stop: int, end: int) -> list[int]:
        ends, indices = self._positions_at(end), []
        for step, first, last in self._layout.split(start, stop):
            slots = self._slots_of(step)
            for offset, (source, position) in enumerate(slots[first:last], first):
                order, before = self._orders[source], self._mix._starts[source]
                is_in_own_lane = position % self._layout.lanes == self._lane_at(offset, len(slots))
                if order.has_lanes and (is_in_own_lane or self._mix.same_source):
                    indices += [before + index for index in order.ahead(position, position + 1, ends[source])]
        return indices

    def progress(self, position: int) -> dict[str, float]:
        epochs = {}
        for name, order, own in zip(self._mix._names, self._orders, self._positions_at(position), strict=True):
            epochs[name] = own / order.length
            epochs |= {f"{name}/{inner}": value for inner, value in order.progress(own).items()}
        return epochs

    def _positions_at(self, position: int) -> list[int]:
        if self._mix.same_source:
            return self._positions_after(int(self._layout.steps_for(position)))
        return self._shares.counts(position)
