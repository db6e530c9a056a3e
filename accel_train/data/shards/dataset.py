"""`Shards`: the files as one dataset, each indexed once among all processes."""

from __future__ import annotations

import bisect
import functools
import json
import os
import tarfile
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from tqdm import tqdm

from accel_train.config.describing import JsonObject, digest
from accel_train.data.datasets import MAX_LANES, BadFile, OrderedDataset
from accel_train.data.order import Layout, Order
from accel_train.data.shards.cache import Cache
from accel_train.data.shards.files import THREADS, File, Index, Shard, Summary, find_files, index_key, piece_key
from accel_train.data.shards.lanes import Lanes
from accel_train.data.shards.parquet import MAGIC, ParquetShard, index_parquet
from accel_train.data.shards.tar import TarShard, index_tar, is_tar
from accel_train.errors import InputError, RunError
from accel_train.runtime.console import is_terminal, say
from accel_train.runtime.distributed import Distributed

T = TypeVar("T")
_OPEN_FILES = 512
_FORGET_AFTER_BATCHES = 32
_NAMED_FILES = 2000  # more are compared in groups, to keep manifests small
_NEIGHBOURS = 64
_BYTES_IN_USE = 2**33  # by all lanes together, which the default cache holds with room to spare


class Shards(OrderedDataset):
    """WebDataset tar files or Parquet files as they are, from a disk or any fsspec URL: each sample once an epoch.

    A sample is a dict: a tar sample's bytes by extension, with its `__key__`, or a Parquet row. The files are indexed
    when the length is first needed, and only once.

    Args:
        urls: a path or URL, a glob, a brace pattern such as `s3://bucket/train-{0000..0511}.tar`, or a list of those.
        transform: turns a sample into what the Task wants. It is seeded like any `__getitem__`.
        cache_dir: holds the indexes, and what was fetched or decoded. Default: shards/ in ACCEL_TRAIN_CACHE, or else
            in ~/.cache/accel_train.
        cache_gb: the limit of that folder. Default: 20, or half of the free space if that is less.

    Example:
        >>> import io, tarfile, accel_train as at
        >>> with tarfile.open("words-0.tar", "w") as archive:
        ...     member = tarfile.TarInfo("first.txt")
        ...     member.size = 5
        ...     archive.addfile(member, io.BytesIO(b"hello"))
        >>> at.Shards("words-*.tar")[0]
        {'__key__': 'first', 'txt': b'hello'}
    """

    def __init__(
        self,
        urls: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        transform: Callable[[dict[str, Any]], Any] | None = None,
        *,
        cache_dir: Path | str | None = None,
        cache_gb: float | None = None,
    ) -> None:
        self.transform = transform
        self._files = find_files(urls)
        self._cache = Cache(cache_dir, cache_gb)
        self._summaries: list[Summary] = []
        self._file_starts: list[int] = []
        self._reading: _Reading | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_reading": None}

    def __len__(self) -> int:
        return self._starts()[-1]

    def __getitem__(self, index: int) -> Any:
        if isinstance(index, str):
            return self._column(index)
        file, sample = self._place(range(len(self))[index])
        fields = self._in_this_process().shard(file).read(sample)
        return fields if self.transform is None else self.transform(fields)

    def sample_name(self, index: int) -> str:
        """The file, and the sample's key in a tar or its row in a Parquet file. No sample is transformed for this."""
        file, sample = self._place(index)
        shard = self._in_this_process().shard(file)
        is_at_hand = isinstance(shard, TarShard) and (shard.file.is_local or shard.is_staged(sample))
        try:
            return f"{shard.file.name}: {shard.read(sample)['__key__'] if is_at_hand else f'sample {sample}'}"
        except (InputError, RunError):  # which reading the sample itself reports
            return f"{shard.file.name}: sample {sample}"

    @property
    def column_names(self) -> list[str]:
        """Those of Parquet files, which `Weighted` and `Buckets` may name."""
        self._starts()
        first = self._in_this_process().shard(0)
        return first.metadata.schema.to_arrow_schema().names if isinstance(first, ParquetShard) else []

    def _column(self, name: str) -> list[Any]:
        shards = map(self._in_this_process().shard, range(len(self._files)))
        return [value for shard in shards if isinstance(shard, ParquetShard) for value in shard.column(name)]

    def _starts(self) -> list[int]:
        if not self._file_starts:
            self._index(None)
        return self._file_starts

    def _index(self, distributed: Distributed | None) -> None:
        self._summaries = summaries = index_files(self._files, self._cache, distributed)
        for file, summary in zip(self._files, summaries, strict=True):
            if summary.kind != summaries[0].kind:
                raise InputError(
                    f"{file} is a {summary.kind} file among others. Use one Shards for each kind, in a Mix."
                )
        self._file_starts = np.cumsum([0, *(summary.samples for summary in summaries)]).tolist()

    def _place(self, index: int) -> tuple[int, int]:
        """The file's number, and the sample's within it."""
        file = bisect.bisect_right(self._starts(), index) - 1
        return file, int(index) - self._file_starts[file]

    def _in_this_process(self) -> _Reading:
        if self._reading is None or self._reading.pid != os.getpid():  # a fork brings no threads along
            self._reading = _Reading(self._files, self._summaries, self._cache)
        return self._reading

    def _prepare(self, distributed: Distributed) -> None:
        if not all(distributed.gather(bool(self._file_starts))):
            self._index(distributed)

    def _members(self) -> Sequence[Any]:
        return []

    def _locate(self, index: int) -> None:
        return None

    def _order(self, layout: Layout) -> Order:
        starts = np.array(self._starts())
        return Lanes(starts, lambda file: self._in_this_process().shard(file), layout, self._fetches)

    def _max_lanes(self) -> int:
        """Each needs the window that it reads, and the next. A power of two divides well among processes."""
        largest = int(np.argmax(np.diff(self._starts())))
        shard = self._in_this_process().shard(largest)
        fitting = _BYTES_IN_USE // (2 * shard.WINDOW * shard.piece_bytes)
        return min(MAX_LANES, 2 ** max(fitting.bit_length() - 1, 0))

    def _replacement(self, index: int, seed: int) -> int:
        """A neighbour, which is likely to be in the cache."""
        return (index + 1 + seed % _NEIGHBOURS) % len(self)

    def _stage(self, indices: Sequence[int], ahead: Sequence[int]) -> None:
        if self._fetches:
            self._in_this_process().stage(list(map(self._place, indices)), list(map(self._place, ahead)))

    @functools.cached_property
    def _fetches(self) -> bool:
        self._starts()
        return self._summaries[0].kind != "tar" or not all(file.is_local for file in self._files)

    def _identity(self) -> JsonObject:
        """By contents and order, so that the files may move."""
        return {"files": {label: digest([s.digest for s in self._summaries[part]]) for label, part in self._parts()}}

    def _versions(self) -> dict[str, str]:
        """What tells an edit inside a Parquet file: its checksum, or its store's version while its URL stays."""
        self._starts()
        if self._summaries[0].kind == "tar":
            return {}
        places = ["" if file.is_local else str(file) for file in self._files]
        versions = [
            summary.checksum or file.version for file, summary in zip(self._files, self._summaries, strict=True)
        ]
        return {f"{digest(places[part])}-{label}": digest(versions[part]) for label, part in self._parts()}

    def _parts(self) -> Iterator[tuple[str, slice]]:
        """The files one by one, or in groups if there are many. Each label is a number, a colon and the names."""
        self._starts()
        size = -(-len(self._files) // _NAMED_FILES)
        for first in range(0, len(self._files), size):
            names = [file.name for file in self._files[first : first + size]]
            label = names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}"
            yield f"{first}:{label}", slice(first, first + size)


class _Reading:
    """One process's open files, and its threads that read ahead."""

    def __init__(self, files: list[File], summaries: list[Summary], cache: Cache) -> None:
        self.pid = os.getpid()
        self._files, self._summaries, self._cache = files, summaries, cache
        self.shard = functools.lru_cache(maxsize=_OPEN_FILES)(self._open)
        self._now, self._later = ThreadPoolExecutor(THREADS), ThreadPoolExecutor(THREADS // 2)
        self._fetches: OrderedDict[tuple[int, int], Future[None]] = OrderedDict()
        self._last_wanted: dict[tuple[int, int], int] = {}  # in which batch
        self._batches = 0
        self._staged: set[int] = set()

    def _open(self, file: int) -> Shard:
        kind = TarShard if self._summaries[file].kind == "tar" else ParquetShard
        try:
            return kind(self._files[file], self._summaries[file], self._cache)
        except FileNotFoundError as error:
            raise RunError(
                f"the index of {self._files[file]} has gone from the cache. Run the same command again."
            ) from error

    def stage(self, samples: list[tuple[int, int]], ahead: list[tuple[int, int]]) -> None:
        self._batches += 1
        needed, wanted = self._pieces(samples), self._pieces(ahead)
        for piece in wanted:
            self._begin_fetch(piece, is_needed=piece in needed)
        for piece in needed.keys() & self._fetches.keys():
            self._fetches[piece].exception()  # if it failed, staging meets the same fault and reports it
        by_file: dict[int, list[int]] = {file: [] for file in self._staged}
        for file, sample in samples:
            by_file.setdefault(file, []).append(sample)
        self._staged = {file for file, own in by_file.items() if own}
        for staging in [self._now.submit(self.shard(file).stage, own) for file, own in by_file.items()]:
            staging.result()

    def _pieces(self, samples: list[tuple[int, int]]) -> dict[tuple[int, int], None]:
        return dict.fromkeys((file, self.shard(file).piece_of(sample)) for file, sample in samples)

    def _begin_fetch(self, piece: tuple[int, int], is_needed: bool) -> None:
        """A piece that a small cache has evicted early is not fetched again, as its samples can be fetched alone."""
        file, number = piece
        earlier = self._fetches.get(piece)
        if earlier is None or (is_needed and earlier.cancel()):
            self._fetches[piece] = (self._now if is_needed else self._later).submit(
                self.shard(file).fetch_piece, number
            )
        self._fetches.move_to_end(piece)
        self._last_wanted[piece] = self._batches
        while self._batches - self._last_wanted[oldest := next(iter(self._fetches))] > _FORGET_AFTER_BATCHES:
            del self._fetches[oldest], self._last_wanted[oldest]


def index_files(files: list[File], cache: Cache, distributed: Distributed | None) -> list[Summary]:
    """Afterwards every process has every index in its cache. With `distributed`, all must call this."""
    rank, count = (distributed.rank, distributed.world_size) if distributed else (0, 1)

    def together(function: Callable[[], T]) -> list[T]:
        return distributed.together(function) if distributed else [function()]

    summaries = [_cached_summary(file, cache) for file in files]
    lacking = together(lambda: (len(files), {number for number, summary in enumerate(summaries) if summary is None}))
    if len({total for total, _ in lacking}) > 1:
        raise InputError("the processes find different numbers of files. Each must be given all of them.")
    wanted = sorted(set().union(*(numbers for _, numbers in lacking)))

    def is_mine(number: int) -> bool:
        """A process that has the index already hands it on."""
        owners = [other for other, (_, numbers) in enumerate(lacking) if number not in numbers] or range(count)
        return owners[number % len(owners)] == rank

    def index_some(numbers: list[int]) -> dict[int, Index]:
        mine = list(filter(is_mine, numbers))
        return dict(zip(mine, pool.map(lambda number: _index(files[number], cache), mine), strict=True))

    if wanted and rank == 0:
        say(f"indexing {len(wanted):,} files, once; the indexes are kept in {cache.indexes}")
    per_round = 4 * THREADS * count  # which bounds what is in memory
    with ThreadPoolExecutor(THREADS) as pool, _Progress(len(wanted), is_shown=rank == 0) as progress:
        for start in range(0, len(wanted), per_round):
            for indexes in together(functools.partial(index_some, wanted[start : start + per_round])):
                for number, index in indexes.items():
                    if summaries[number] is None and _cached_summary(files[number], cache) is None:
                        _store(files[number], index, cache)
                    summaries[number] = index.summary
                progress.add(len(indexes))
    return [summary for summary in summaries if summary is not None]


class _Progress:
    """A bar in a terminal, and a line at each tenth of a long job elsewhere."""

    def __init__(self, total: int, is_shown: bool) -> None:
        self._bar = tqdm(total=total, unit="file", leave=False, disable=not (total and is_shown and is_terminal()))
        self._total, self._done, self._is_shown = total, 0, is_shown

    def add(self, files: int) -> None:
        before, self._done = self._done, self._done + files
        self._bar.update(files)
        has_passed_a_tenth = 10 * self._done // self._total > 10 * before // self._total
        if self._is_shown and self._bar.disable and has_passed_a_tenth and self._total > 4 * THREADS:
            say(f"indexed {self._done:,} of {self._total:,} files")

    def __enter__(self) -> _Progress:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()


def _cached_summary(file: File, cache: Cache) -> Summary | None:
    stem = cache.indexes / index_key(file)
    try:
        noted = json.loads(stem.with_suffix(".json").read_bytes())
        is_complete = stem.with_suffix(".table").stat().st_size == noted.pop("table_bytes")
    except (FileNotFoundError, ValueError):  # not indexed, or cut short by a crash
        return None
    return Summary(**noted) if is_complete else None


def _store(file: File, index: Index, cache: Cache) -> None:
    cache.put_index(f"{index_key(file)}.table", index.table)
    noted = index.summary._asdict() | {"table_bytes": len(index.table)}
    cache.put_index(f"{index_key(file)}.json", json.dumps(noted).encode())


def _index(file: File, cache: Cache) -> Index:
    with cache.locked(index_key(file), "index"):  # another job on this machine may be at it
        if summary := _cached_summary(file, cache):
            return Index(summary, (cache.indexes / f"{index_key(file)}.table").read_bytes())
        index = _read_index(file, cache)
        _store(file, index, cache)
        return index


def _read_index(file: File, cache: Cache) -> Index:
    """The first bytes tell the kind of file, and whether its server knows ranges."""
    if file.size < 12:
        raise BadFile(f"{file} is truncated: it has only {file.size} bytes. Copy or download it again.")
    asked = min(tarfile.BLOCKSIZE, file.size - 1)
    head = file.read(0, asked)
    has_ranges = len(head) == asked
    if not has_ranges:
        cache.put(piece_key(file, None), head, may_evict=False)
    if head.startswith(MAGIC) and not is_tar(head):
        return index_parquet(file, head, has_ranges)
    return index_tar(file, head, has_ranges, cache)
