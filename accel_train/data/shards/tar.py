"""A WebDataset tar file: consecutive members with one key are a sample."""

from __future__ import annotations

import functools
import hashlib
import io
import itertools
import json
import math
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any, cast

import numpy as np

from accel_train.data.datasets import BadFile
from accel_train.data.shards.cache import Cache
from accel_train.data.shards.files import File, Index, Shard, Summary, piece_key
from accel_train.errors import InputError

# One row for each sample, and one for the end of the last. A sample's bytes reach up to the next one's.
# If there are hard links, JSON follows the rows: the sample that holds each member which is linked to, by its name.
_ROW = np.dtype([("offset", "<u8"), ("crc", "<u4")])
_PIECES_AT_LEAST = 128
_MAX_PIECE_BYTES = 8 * 2**20
_READ_BYTES = 16 * 2**20
_COMPRESSIONS = {b"\x1f\x8b": "gunzip", b"BZh": "bunzip2", b"\xfd7zXZ": "unxz", b"\x28\xb5\x2f\xfd": "unzstd"}


class TarShard(Shard):
    """Each sample is checked against the checksum that it had when the file was indexed."""

    WINDOW = 16

    def __init__(self, file: File, summary: Summary, cache: Cache) -> None:
        super().__init__(file, summary, cache)
        table = self.table_path.read_bytes()
        rows = np.frombuffer(table, _ROW, summary.samples + 1)
        self._link_targets: dict[str, int] = json.loads(table[rows.nbytes :] or b"{}")
        self._offsets, self._crcs = rows["offset"].astype(np.int64), rows["crc"]
        self._staged: dict[int, bytes] = {}

    @functools.cached_property
    def piece_starts(self) -> np.ndarray:
        return _piece_starts(self._offsets, self.file.size)

    @property
    def piece_bytes(self) -> int:
        return _piece_bytes(self.file.size)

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
        fields: dict[str, Any] = {}
        for member, data in self._contents(sample):
            if name := _split_name(member):
                fields["__key__"], fields[name[1]] = name[0], self._linked(member.linkname) if member.islnk() else data
        return fields

    def _linked(self, name: str) -> bytes:
        return next(data for member, data in self._contents(self._link_targets[name]) if member.name == name)

    def _contents(self, sample: int) -> list[tuple[tarfile.TarInfo, bytes]]:
        data = None if self.file.is_local else self._staged.get(sample) or self._cached(sample)
        if data is None:
            data = self._span(sample, sample + 1)
        if zlib.crc32(data) != self._crcs[sample]:
            data = self._read_again(sample)
        return [(each, data[each.offset_data : each.offset_data + each.size]) for each in _members(io.BytesIO(data))]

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


def _members(file: IO[bytes]) -> Iterator[tarfile.TarInfo]:
    """Only their headers are read. Nothing is extracted, so a member's name is only ever text."""
    with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as archive:
        yield from archive


def _split_name(member: tarfile.TarInfo) -> tuple[str, str] | None:
    """The key and the extension, which starts at the first dot of the last segment. None if it is of no sample."""
    folder, slash, last = member.name.rpartition("/")
    stem, dot, extension = last.partition(".")
    top = folder.partition("/")[0]
    is_metadata = top.startswith("__") and top.endswith("__")  # by WebDataset's convention
    is_data = (member.isreg() or member.islnk() or member.issym()) and not is_metadata
    return (folder + slash + stem, extension.lower()) if is_data and stem and dot else None


def is_tar(head: bytes) -> bool:
    """Whether these first bytes of a file are a tar header."""
    try:
        tarfile.TarInfo.frombuf(head[: tarfile.BLOCKSIZE], "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True


def _check_is_tar(file: File, head: bytes) -> None:
    if is_tar(head):
        return
    for magic, program in _COMPRESSIONS.items():
        if head.startswith(magic):
            raise InputError(
                f"{file} is compressed, so it cannot be entered in the middle. Run {program} on it once, and name the "
                "plain tar. Images in it are compressed already, so it will hardly grow."
            )
    if any(head[: tarfile.BLOCKSIZE]) and file.size > tarfile.BLOCKSIZE:
        raise InputError(f"{file} is neither a tar nor a Parquet file. Narrow the pattern to those, such as *.tar.")


class _SequentialFile(io.RawIOBase):
    """A file that is fetched once, from start to end, in large requests. It holds what has not been released."""

    def __init__(self, file: File, head: bytes) -> None:
        self._file, self._held, self._start = file, head, 0
        self._position = self._needed_from = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._file.size}[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = self.span(self._position, self._position + size)
        self._position += len(data)
        return data

    def span(self, start: int, stop: int) -> bytes:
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
    _check_is_tar(file, head)
    source, rows = _SequentialFile(file, head), []
    piece: list[bytes] = []
    pieces = itertools.count()
    stretch, end = 0, 0
    link_targets: dict[str, int] = {}

    def finish_piece() -> None:
        if piece and has_ranges and not file.is_local:
            cache.put(piece_key(file, next(pieces)), b"".join(piece), may_evict=False)
        piece.clear()

    for start, end in _sample_spans(file, source, link_targets):
        if start // _piece_bytes(file.size) != stretch:
            finish_piece()
            stretch = start // _piece_bytes(file.size)
        piece.append(source.span(start, end))
        rows.append((start, zlib.crc32(piece[-1])))
        source.release(end)
    finish_piece()
    table = np.array([*rows, (end, 0)], _ROW).tobytes() + (json.dumps(link_targets).encode() if link_targets else b"")
    return Index(Summary("tar", len(rows), hashlib.sha256(table).hexdigest()[:16], has_ranges), table)


def _sample_spans(file: File, source: _SequentialFile, link_targets: dict[str, int]) -> Iterator[tuple[int, int]]:
    """Also fills `link_targets`."""
    start = stop = end = 0
    key = None
    extensions: set[str] = set()
    keys: set[str] = set()
    holders: dict[str, int] = {}  # the sample of each member that has bytes
    try:
        for member in _members(cast(IO[bytes], source)):
            end = member.offset_data + math.ceil(member.size / tarfile.BLOCKSIZE) * tarfile.BLOCKSIZE
            if not (name := _split_name(member)):
                continue
            if name[0] != key:
                if key is not None:
                    yield start, member.offset
                start, key, extensions = member.offset, name[0], set()
                if key in keys:
                    raise BadFile(
                        f"the files of {key!r} do not stand together in {file}. Pack it with tar --sort=name."
                    )
                keys.add(key)
            if name[1] in extensions:
                raise BadFile(f"{file} holds {key}.{name[1]} twice. Give each sample a key of its own.")
            extensions.add(name[1])
            if member.isreg() and not member.issparse():
                holders[member.name] = len(keys) - 1
            elif member.islnk() and member.linkname in holders:
                link_targets[member.linkname] = holders[member.linkname]
            else:
                raise BadFile(
                    f"{member.name!r} in {file} is a link or a sparse file, whose bytes no sample holds. "
                    "Pack it with tar --dereference --hard-dereference, and without --sparse."
                )
            stop = end
        # tarfile takes a damaged header, or the end of the bytes, for the end of the archive.
        if source.span(end, end + tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError(f"there is neither a header nor a closing block at byte {end:,}")
    except tarfile.TarError as error:
        raise BadFile(f"{file} is truncated or damaged: {error}. Copy or download it again.") from error
    if key is not None:
        yield start, stop
