"""A WebDataset tar file: consecutive members with one key are a sample."""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from accel_train.data.datasets import BadFile
from accel_train.data.shards import tar
from accel_train.data.shards.cache import Cache
from accel_train.data.shards.files import File
from accel_train.data.shards.shard import Index, Shard, Summary, piece_key

# One row for each sample, and one for the end of the last. A sample's bytes reach up to the next one's.
_ROW = np.dtype([("offset", "<u8"), ("crc", "<u4")])
_PIECES_AT_LEAST = 128
_MAX_PIECE_BYTES = 8 * 2**20
_READ_BYTES = 16 * 2**20


class TarShard(Shard):
    """Each sample is checked against the checksum that it had when the file was indexed."""

    WINDOW = 16

    def __init__(self, file: File, summary: Summary, cache: Cache) -> None:
        super().__init__(file, summary, cache)
        rows = np.fromfile(self.table_path, _ROW)
        self._offsets, self._crcs = rows["offset"].astype(np.int64), rows["crc"]
        self._staged: dict[int, bytes] = {}

    @functools.cached_property
    def piece_starts(self) -> np.ndarray:
        return _piece_starts(self._offsets, self.file.size)

    def fetch_piece(self, piece: int) -> None:
        if self.file.is_local:
            return
        if self.summary.has_ranges:
            self.cache.fill(self.piece_key(piece), lambda: self._span(*self.piece_starts[piece : piece + 2]))
        else:
            self.cache.fill(self.piece_key(None), lambda: self.file.read(0, self.file.size), "file")

    def stage(self, samples: Sequence[int]) -> None:
        """Samples whose piece is not cached are fetched alone, with one request for each run of neighbours."""
        self._staged = {}
        missing = sorted({sample for sample in samples if not self.file.is_local and not self._is_cached(sample)})
        for _, pairs in itertools.groupby(enumerate(missing), lambda pair: pair[1] - pair[0]):
            run = [sample for _, sample in pairs]
            data, first = self._span(run[0], run[-1] + 1), self._offsets[run[0]]
            for sample in run:
                self._staged[sample] = data[self._offsets[sample] - first : self._offsets[sample + 1] - first]

    def is_staged(self, sample: int) -> bool:
        """Whether reading it would take no request."""
        return sample in self._staged or self._is_cached(sample)

    def _is_cached(self, sample: int) -> bool:
        return self.cache.path(self.piece_key(self.piece_of(sample))).exists()

    def read(self, sample: int) -> dict[str, Any]:
        data = None if self.file.is_local else self._staged.get(sample) or self._cached(sample)
        if data is None:
            data = self._span(sample, sample + 1)
        if zlib.crc32(data) != self._crcs[sample]:
            data = self._read_again(sample)
        fields: dict[str, Any] = {}
        for member in tar.members(lambda start, stop: data[start:stop], len(data), is_entire_file=False):
            fields["__key__"], fields[member.extension] = member.key, data[member.data]
        return fields

    def _cached(self, sample: int) -> bytes | None:
        piece = self.piece_of(sample)
        start, stop = self._offsets[sample : sample + 2] - self._offsets[self.piece_starts[piece]]
        return self.cache.read(self.piece_key(piece), int(start), int(stop))

    def _read_again(self, sample: int) -> bytes:
        """Past the cache, in case the fault lies there."""
        for piece in (self.piece_of(sample), None):
            self.cache.discard(self.piece_key(piece))
        data = self._span(sample, sample + 1)
        if zlib.crc32(data) != self._crcs[sample]:
            self.table_path.unlink(missing_ok=True)  # a store may not tell of a change, so the next start must look
            raise self.file.changed()
        return data

    def _span(self, first: int, stop: int) -> bytes:
        return self.read_range(int(self._offsets[first]), int(self._offsets[stop]))


def _piece_bytes(file_size: int) -> int:
    return min(_MAX_PIECE_BYTES, math.ceil(file_size / _PIECES_AT_LEAST))


def _piece_starts(offsets: np.ndarray, file_size: int) -> np.ndarray:
    """A piece is the samples that begin within one stretch of the file."""
    stretches = offsets[:-1] // _piece_bytes(file_size)
    return np.append(np.flatnonzero(np.diff(stretches, prepend=-1)), len(stretches))


class _Tape:
    """A file that is read once, from start to end, in large requests."""

    def __init__(self, file: File, head: bytes) -> None:
        self._file, self._held, self._start = file, head, 0
        self._needed_from = 0

    def read(self, start: int, stop: int) -> bytes:
        end, stop = self._start + len(self._held), min(stop, self._file.size)
        if stop > end:
            more = self._file.read(end, min(self._file.size, max(stop, end + _READ_BYTES)))
            self._held = self._held[self._needed_from - self._start :] + more
            self._start = self._needed_from
        return self._held[start - self._start : stop - self._start]

    def release(self, before: int) -> None:
        self._needed_from = before


def index_tar(file: File, head: bytes, has_ranges: bool, cache: Cache) -> Index:
    """Read the file once. What was fetched for that goes into the cache, while there is room."""
    tape, rows = _Tape(file, head), []
    piece: list[bytes] = []
    pieces = itertools.count()
    stretch, end = 0, 0

    def finish_piece() -> None:
        if piece and has_ranges and not file.is_local:
            cache.put(piece_key(file, next(pieces)), b"".join(piece), may_evict=False)
        piece.clear()

    for start, end in _sample_spans(file, tape):
        if start // _piece_bytes(file.size) != stretch:
            finish_piece()
            stretch = start // _piece_bytes(file.size)
        piece.append(tape.read(start, end))
        rows.append((start, zlib.crc32(piece[-1])))
        tape.release(end)
    finish_piece()
    table = np.array([*rows, (end, 0)], _ROW).tobytes()
    return Index(Summary("tar", len(rows), hashlib.sha256(table).hexdigest()[:16], has_ranges), table)


def _sample_spans(file: File, tape: _Tape) -> Iterator[tuple[int, int]]:
    start = stop = 0
    key = None
    extensions: set[str] = set()
    keys: set[str] = set()
    try:
        for member in tar.members(tape.read, file.size, is_entire_file=True):
            if member.key != key:
                if key is not None:
                    yield start, member.start
                if member.key in keys:
                    raise BadFile(
                        f"the files of {member.key!r} do not stand together in {file}. Pack it with tar --sort=name."
                    )
                start, key, extensions = member.start, member.key, set()
                keys.add(key)
            if member.extension in extensions:
                raise BadFile(f"{file} holds {key}.{member.extension} twice. Give each sample a key of its own.")
            extensions.add(member.extension)
            stop = member.stop
    except tar.NotTar as error:
        raise BadFile(f"{file} is truncated or damaged: {error}. Copy or download it again.") from error
    if key is not None:
        yield start, stop
