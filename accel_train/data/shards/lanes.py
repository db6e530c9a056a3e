"""The order of Shards: a function of the step, in which each process still reads only its own stretch of the files.

Each epoch, the files are permuted and laid end to end, and that row is cut into lanes, each of which fills its own
part of every batch. Within a lane, the pieces of a few files at a time are permuted, and then the samples of a few
pieces at a time. The run's first batch size decides the lanes for good.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from accel_train.data.order import Layout, Order, permuted
from accel_train.data.seeds import derive_seed
from accel_train.data.shards.files import Shard

_FILES_AT_ONCE = 8
_BLOCK = 1024


class _Row(NamedTuple):
    """An epoch's files in their order, and where in the row each begins. The last entry is the end."""

    files: np.ndarray
    starts: np.ndarray


class _Group(NamedTuple):
    """The pieces of a few files, in their order. `starts` are places in the row, and `firsts` dataset indices."""

    starts: np.ndarray
    firsts: np.ndarray
    window_starts: np.ndarray


class Lanes(Order):
    """`file_starts` has the dataset index of each file's first sample, and then the length."""

    has_lanes = True

    def __init__(self, file_starts: np.ndarray, shard: Callable[[int], Shard], layout: Layout, fetches: bool) -> None:
        super().__init__(int(file_starts[-1]))
        self._file_starts, self._shard, self._layout, self._fetches = file_starts, shard, layout, fetches
        self._round, self._size = layout.first_batch_size, layout.lane_size  # in a round, each lane has one turn
        remembered = 4 * layout.lanes
        self._row = functools.lru_cache(maxsize=4)(self._make_row)
        self._lane = functools.lru_cache(maxsize=remembered)(self._make_lane)
        self._group = functools.lru_cache(maxsize=remembered)(self._make_group)
        self._block = functools.lru_cache(maxsize=remembered)(self._make_block)

    def indices(self, start: int, stop: int) -> list[int]:
        indices: list[int] = []
        while start < stop:
            epoch, offset = start // self.length, start % self._round
            number = offset // self._size
            end = min(stop, (epoch + 1) * self.length, start - offset + self._offsets(number).stop)
            block, first = divmod(self._before(start, number) - self._before(epoch * self.length, number), _BLOCK)
            found = self._block(epoch, number, block)[first : first + end - start]
            indices += found
            start += len(found)
        return indices

    def ahead(self, start: int, stop: int, end: int) -> list[int]:
        """These samples, and those that their lanes will give about one window later."""
        if not self._fetches:
            return []
        later = self._rounds_per_window * self._round
        return self.indices(start, stop) + self.indices(start + later, min(end, stop + later))

    @functools.cached_property
    def _rounds_per_window(self) -> int:
        shard = self._shard(int(np.argmax(np.diff(self._file_starts))))
        samples = shard.WINDOW * shard.summary.samples / (len(shard.piece_starts) - 1)
        return math.ceil(samples / self._size)

    def _offsets(self, number: int) -> range:
        """Where a lane's turn lies in a round."""
        return range(number * self._size, min((number + 1) * self._size, self._round))

    def _before(self, position: int, number: int) -> int:
        """How many positions before this one belong to the lane with this number."""
        rounds, offset = divmod(position, self._round)
        offsets = self._offsets(number)
        return rounds * len(offsets) + min(max(offset - offsets.start, 0), len(offsets))

    def _make_lane(self, epoch: int, number: int) -> range:
        """Its places in the row: as many as the epoch has positions in that lane."""
        first, last = epoch * self.length, (epoch + 1) * self.length
        sizes = [self._before(last, earlier) - self._before(first, earlier) for earlier in range(number + 1)]
        return range(sum(sizes[:-1]), sum(sizes))

    def _make_row(self, epoch: int) -> _Row:
        sizes = np.diff(self._file_starts)
        files = permuted(np.arange(len(sizes)), len(sizes), derive_seed(self._layout.seed, "files", epoch))
        return _Row(files, np.append(0, np.cumsum(sizes[files])))

    def _make_group(self, epoch: int, number: int, group: int) -> _Group:
        row, lane = self._row(epoch), self._lane(epoch, number)
        firsts, sizes = [], []
        for position in range(group * _FILES_AT_ONCE, min((group + 1) * _FILES_AT_ONCE, len(row.files))):
            start, file = row.starts[position], int(row.files[position])
            if max(start, lane.start) < min(row.starts[position + 1], lane.stop):
                shard = self._shard(file)
                bounds = np.unique(np.clip(shard.piece_starts, lane.start - start, lane.stop - start))
                firsts.append(self._file_starts[file] + bounds[:-1])
                sizes.append(np.diff(bounds))
        count = sum(map(len, sizes))
        order = permuted(np.arange(count), count, derive_seed(self._layout.seed, "pieces", epoch, number, group))
        starts = max(lane.start, row.starts[group * _FILES_AT_ONCE]) + np.append(
            0, np.cumsum(np.concatenate(sizes)[order])
        )
        return _Group(starts, np.concatenate(firsts)[order], np.append(starts[: -1 : shard.WINDOW], starts[-1]))

    def _make_block(self, epoch: int, number: int, block: int) -> list[int]:
        places = self._lane(epoch, number)[block * _BLOCK : (block + 1) * _BLOCK]
        place, indices = places.start, []
        while place < places.stop:
            position = int(self._row(epoch).starts.searchsorted(place, side="right")) - 1
            group = self._group(epoch, number, position // _FILES_AT_ONCE)
            window = int(group.window_starts.searchsorted(place, side="right")) - 1
            first, last = group.window_starts[window : window + 2].tolist()
            seed = derive_seed(self._layout.seed, "window", epoch, first)
            shuffled = first + permuted(np.arange(place, min(last, places.stop)) - first, last - first, seed)
            pieces = group.starts.searchsorted(shuffled, side="right") - 1
            indices += (group.firsts[pieces] + shuffled - group.starts[pieces]).tolist()
            place += len(shuffled)
        return indices
