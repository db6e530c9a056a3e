"""A Parquet file: a row is a sample, and a row group is a piece, which is cached decoded and memory-mapped."""

from __future__ import annotations

import functools
import hashlib
import io
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from accel_train.data.datasets import BadFile
from accel_train.data.shards.cache import Cache
from accel_train.data.shards.files import File, Index, Shard, Summary
from accel_train.errors import require

if TYPE_CHECKING:
    import pyarrow
    import pyarrow.parquet

MAGIC = b"PAR1"
_DIGESTED_HEAD_BYTES = 512
_READ_BYTES = 16 * 2**20
_TAIL_BYTES = 8  # the footer's length, and the magic again


class ParquetShard(Shard):
    WINDOW = 4

    def __init__(self, file: File, summary: Summary, cache: Cache) -> None:
        super().__init__(file, summary, cache)
        self.metadata = _metadata(file, self.table_path.read_bytes())
        self._group = functools.lru_cache(maxsize=4 * self.WINDOW)(self._open_group)

    @functools.cached_property
    def piece_starts(self) -> np.ndarray:
        return _group_starts(self.metadata)

    @property
    def piece_bytes(self) -> int:
        return max([1, *(self.metadata.row_group(n).total_byte_size for n in range(self.metadata.num_row_groups))])

    def fetch_piece(self, piece: int) -> None:
        self.cache.fill(self.piece_key(piece), lambda: self._decoded(piece))

    def stage(self, samples: Sequence[int]) -> None:
        for piece in set(map(self.piece_of, samples)):
            self._group(piece)

    def read(self, sample: int) -> dict[str, Any]:
        piece = self.piece_of(sample)
        return self._group(piece).slice(sample - self.piece_starts[piece], 1).to_pylist()[0]

    def column(self, name: str) -> list[Any]:
        groups = range(self.metadata.num_row_groups)
        return [value for piece in groups for value in self._read_group(piece, name).column(name).to_pylist()]

    def _open_group(self, piece: int) -> pyarrow.Table:
        arrow, key = require("pyarrow", "shards"), self.piece_key(piece)
        if (data := self.cache.fill(key, lambda: self._decoded(piece))) is not None and not self.cache.path(
            key
        ).exists():
            return arrow.ipc.open_file(data).read_all()  # it is too large for the cache
        try:
            return arrow.ipc.open_file(arrow.memory_map(str(self.cache.path(key)))).read_all()
        except (FileNotFoundError, arrow.ArrowInvalid):  # evicted meanwhile, or cut short by a crash
            self.cache.discard(key)
            return self._read_group(piece)

    def _decoded(self, piece: int) -> bytes:
        arrow, table, sink = require("pyarrow", "shards"), self._read_group(piece), io.BytesIO()
        with arrow.ipc.new_file(sink, table.schema) as writer:
            writer.write_table(table.combine_chunks())
        return sink.getvalue()

    def _read_group(self, piece: int, column: str | None = None) -> pyarrow.Table:
        """With one request, for exactly its bytes."""
        group, spans = self.metadata.row_group(piece), []
        for chunk in map(group.column, range(group.num_columns)):
            if column is None or f"{chunk.path_in_schema}.".startswith(f"{column}."):
                start = min(filter(None, [chunk.data_page_offset, chunk.dictionary_page_offset]), default=0)
                spans.append(range(start, start + chunk.total_compressed_size))
        start, stop = min(span.start for span in spans), max(span.stop for span in spans)
        data = self.read_range(start, stop)
        self.file.check_unchanged()  # Parquet has no checksum that every writer fills in
        arrow, parquet = require("pyarrow", "shards"), require("pyarrow.parquet", "shards")
        reader = parquet.ParquetFile(_Excerpt(data, start, self.file.size), metadata=self.metadata, pre_buffer=False)
        try:
            return reader.read_row_group(piece, columns=column and [column], use_threads=False)
        except (arrow.ArrowException, OSError) as error:
            raise BadFile(
                f"{self.file} is damaged in row group {piece} ({error}). Copy or download it again."
            ) from error


class _Excerpt(io.RawIOBase):
    """A file of which only some bytes are at hand."""

    def __init__(self, data: bytes, start: int, size: int) -> None:
        self._data, self._start, self._size = data, start, size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        first = self._position - self._start
        self._position += size
        return self._data[first : first + size].ljust(size, b"\0")  # for some writers, pyarrow reads a little further


def index_parquet(file: File, head: bytes, has_ranges: bool) -> Index:
    """The footer serves as the table. Of a remote file, nothing else is read."""

    def read(start: int, stop: int) -> bytes:
        return head[start:stop] if stop <= len(head) else file.read(start, stop)

    tail = read(max(0, file.size - _TAIL_BYTES), file.size)
    start = file.size - _TAIL_BYTES - int.from_bytes(tail[:4], "little")
    if not tail.endswith(MAGIC) or start < len(MAGIC):
        raise BadFile(f"{file} is truncated: its Parquet footer is missing. Copy or download it again.")
    footer = MAGIC + read(start, file.size)
    rows = int(_group_starts(_metadata(file, footer))[-1])  # the footer's own total is 0 from some writers
    ends = hashlib.sha256(head[: min(start, _DIGESTED_HEAD_BYTES)] + footer).hexdigest()[:16]
    return Index(Summary("parquet", rows, ends, has_ranges, _checksum(file) if file.is_local else ""), footer)


def _checksum(file: File) -> str:
    hasher = hashlib.sha256()
    for start in range(0, file.size, _READ_BYTES):
        hasher.update(file.read(start, min(start + _READ_BYTES, file.size)))
    return hasher.hexdigest()[:16]


def _group_starts(metadata: pyarrow.parquet.FileMetaData) -> np.ndarray:
    return np.cumsum([0, *(metadata.row_group(n).num_rows for n in range(metadata.num_row_groups))])


def _metadata(file: File, footer: bytes) -> pyarrow.parquet.FileMetaData:
    arrow, parquet = require("pyarrow", "shards"), require("pyarrow.parquet", "shards")
    try:
        return parquet.read_metadata(arrow.BufferReader(footer))
    except (arrow.ArrowException, OSError) as error:
        raise BadFile(f"{file} is damaged: its Parquet footer cannot be read ({error}). Copy it again.") from error
