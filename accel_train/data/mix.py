"""Several datasets as one, each with its share of the samples."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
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
from accel_train.runtime.console import warn_once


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
            warn_once("a Mix of Buckets keeps one key to a batch only with same_source=True")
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
        self._unit = layout.batch_size if mix.same_source else 1  # the samples that one share stands for
        self._orders = [self._source_order(name) for name in mix._names]
        self.has_lanes = any(order.has_lanes for order in self._orders)
        self._slots_of = functools.lru_cache(maxsize=4)(self._arrange)

    def _source_order(self, name: str) -> Order:
        dataset, layout = (
            self._mix.datasets[name],
            self._layout._replace(seed=derive_seed(self._layout.seed, "source", name)),
        )
        order = order_of(dataset, layout)
        if order.has_lanes and not self._mix.same_source:  # its positions go to the micro-batches in turn
            return order_of(dataset, Layout(layout.seed, layout.micro_batches, 1))
        return order

    def _arrange(self, step: int) -> list[_Slot]:
        draws = self._layout.batch_size // self._unit
        before, after = self._shares.counts(step * draws), self._shares.counts((step + 1) * draws)
        spread = []  # each source evenly through the batch, so that micro-batches are mixed too
        for source, (first, last) in enumerate(zip(before, after, strict=True)):
            positions = range(first * self._unit, last * self._unit)
            spread += [((n + 0.5) / len(positions), _Slot(source, position)) for n, position in enumerate(positions)]
        slots = [slot for _, slot in sorted(spread)]
        return self._into_lanes(slots) if self.has_lanes and not self._mix.same_source else slots

    def _into_lanes(self, slots: list[_Slot]) -> list[_Slot]:
        """Give each micro-batch the samples of its own lanes, as far as it has room, and fill up with the rest."""
        sizes = [len(self._layout.offsets(number)) for number in range(self._layout.micro_batches)]
        lanes: list[list[_Slot]] = [[] for _ in sizes]
        rest: list[_Slot] = []
        for slot in slots:
            number = slot.position % len(lanes)
            fits = self._orders[slot.source].has_lanes and len(lanes[number]) < sizes[number]
            (lanes[number] if fits else rest).append(slot)
        fillers = iter(rest)
        return [
            slot
            for lane, size in zip(lanes, sizes, strict=True)
            for slot in (*lane, *itertools.islice(fillers, size - len(lane)))
        ]

    def _slots(self, start: int, stop: int) -> list[_Slot]:
        size, slots = self._layout.batch_size, []
        for step in range(start // size, (stop - 1) // size + 1):
            slots += self._slots_of(step)[max(start - step * size, 0) : stop - step * size]
        return slots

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
        lane, ends = start % self._layout.batch_size // self._layout.micro_batch_size, self._positions_at(end)
        indices = []
        for source, position in self._slots(start, stop):
            order = self._orders[source]
            is_in_own_lane = self._mix.same_source or position % self._layout.micro_batches == lane
            if order.has_lanes and is_in_own_lane:
                indices += [self._mix._starts[source] + i for i in order.ahead(position, position + 1, ends[source])]
        return indices

    def progress(self, position: int) -> dict[str, float]:
        epochs = {}
        for name, order, own in zip(self._mix._names, self._orders, self._positions_at(position), strict=True):
            epochs[name] = own / order.length
            epochs |= {f"{name}/{inner}": value for inner, value in order.progress(own).items()}
        return epochs

    def _positions_at(self, position: int) -> list[int]:
        return [count * self._unit for count in self._shares.counts(position // self._unit)]
