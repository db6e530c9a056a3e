"""Indexing each file once: in parallel, shared among the processes, and kept in the cache."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

from accel_train.data.datasets import BadFile
from accel_train.data.shards import tar
from accel_train.data.shards.cache import Cache
from accel_train.data.shards.files import THREADS, File
from accel_train.data.shards.parquet_shard import MAGIC, index_parquet
from accel_train.data.shards.shard import Index, Summary, index_key, piece_key
from accel_train.data.shards.tar_shard import index_tar
from accel_train.errors import InputError
from accel_train.runtime.console import is_terminal, say
from accel_train.runtime.distributed import Distributed

T = TypeVar("T")


def index_files(files: list[File], cache: Cache, distributed: Distributed | None) -> list[Summary]:
    """Afterwards every process has every index in its cache. With `processes`, every one of them must call this."""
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
    asked = min(tar.BLOCK, file.size - 1)
    head = file.read(0, asked)
    has_ranges = len(head) == asked
    if not has_ranges:
        cache.put(piece_key(file, None), head, may_evict=False)
    if head.startswith(MAGIC) and not tar.is_header(head):
        return index_parquet(file, head, has_ranges)
    if program := tar.decompressor(head):
        raise InputError(
            f"{file} is compressed, so it cannot be entered in the middle. Run {program} on it once, and name the "
            "plain tar. Images in it are compressed already, so it will hardly grow."
        )
    if not tar.is_header(head) and any(head[: tar.BLOCK]) and file.size > tar.BLOCK:
        raise InputError(f"{file} is neither a tar nor a Parquet file. Narrow the pattern to those, such as *.tar.")
    return index_tar(file, head, has_ranges, cache)
