"""What the two kinds of file have in common."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from accel_train.data.shards.cache import Cache, key_of
from accel_train.data.shards.files import File

_INDEX_VERSION = 1


class Summary(NamedTuple):
    """`digest` stands for the file's contents, wherever it lies."""

    kind: str
    samples: int
    digest: str
    has_ranges: bool  # whether its store can give less than all of it


class Index(NamedTuple):
    """`table` is the kind's own record of where the samples lie."""

    summary: Summary
    table: bytes


def index_key(file: File) -> str:
    """The entire URL counts, as its query may be what names the file."""
    return key_of(_INDEX_VERSION, file.url, file.size, file.version)


class Shard:
    """One indexed file. A piece is the run of samples that is fetched and cached as one. Samples count from 0 here."""

    WINDOW: int
    """How many pieces are shuffled together."""

    def __init__(self, file: File, summary: Summary, cache: Cache) -> None:
        self.file, self.summary, self.cache = file, summary, cache
        self.table_path = cache.indexes / f"{index_key(file)}.table"
        self.piece_key = functools.lru_cache(maxsize=64)(functools.partial(piece_key, file))

    @property
    def piece_starts(self) -> np.ndarray:
        """The first sample of each piece, and then the number of all."""
        raise NotImplementedError

    def piece_of(self, sample: int) -> int:
        return int(self.piece_starts.searchsorted(sample, side="right")) - 1

    def fetch_piece(self, piece: int) -> None:
        """Bring a piece into the cache. This may run on any thread."""
        raise NotImplementedError

    def stage(self, samples: Sequence[int]) -> None:
        """Get ready to read these samples, and forget any that were staged before. This may run on any thread."""
        raise NotImplementedError

    def read(self, sample: int) -> dict[str, Any]:
        raise NotImplementedError

    def read_range(self, start: int, stop: int) -> bytes:
        """From the store, or from a copy of the entire file if the store can give nothing less."""
        if self.summary.has_ranges:
            data = self.file.read(start, stop)
            return data if len(data) == stop - start else data[start:stop]
        key = self.piece_key(None)
        entire = self.cache.fill(key, lambda: self.file.read(0, self.file.size), "file")
        cached = self.cache.read(key, start, stop) if entire is None else entire[start:stop]
        return self.file.read(0, self.file.size)[start:stop] if cached is None else cached


def piece_key(file: File, piece: int | None) -> str:
    """None stands for the entire file."""
    return key_of(index_key(file), piece)
