"""Finding files by list, glob or brace pattern, reading ranges of them, and what tar and Parquet files share."""

from __future__ import annotations

import functools
import glob
import math
import os
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import numpy as np
from braceexpand import braceexpand

from accel_train.data.datasets import BadFile
from accel_train.data.shards import hub
from accel_train.data.shards.cache import Cache, key_of
from accel_train.errors import InputError, require
from accel_train.runtime.stores import shown, with_retries

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_INDEX_VERSION = 2
T = TypeVar("T")
MAX_FILES = 1_000_000
THREADS = 8
_VERSION_KEYS = (
    "ETag",
    "etag",
    "blob_id",
    "md5Hash",
    "generation",
    "mtime",
    "LastModified",
    "last_modified",
    "Last-Modified",
)


@dataclass(frozen=True)
class File:
    """`version` changes when the file does, as far as its store tells."""

    url: str
    size: int
    version: str
    pinned_url: str = ""  # on the Hub, where this very version is for good

    @property
    def name(self) -> str:
        return shown(self.url).rpartition("/")[2]

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    def __str__(self) -> str:
        return shown(self.url)

    def read(self, start: int, stop: int) -> bytes:
        """These bytes, or the entire file from a server that knows no ranges."""
        if self.is_local:
            return self._read_locally(start, stop)

        def attempt() -> bytes:
            if self.pinned_url:
                data = hub.read(self.pinned_url, start, stop)
            else:
                store, path = _store(self.url)
                data = store.cat_file(path, start=start, end=stop)
            if len(data) not in (stop - start, self.size):
                self.check_unchanged()
                raise OSError(f"got {len(data):,} bytes in place of {stop - start:,}")
            return data

        return _with_retries(attempt, self.url)

    def check_unchanged(self) -> None:
        now = self if self.pinned_url else _described(self.url)
        if (now.size, now.version) != (self.size, self.version):
            raise self.changed()

    def changed(self) -> BadFile:
        return BadFile(f"{self} was changed or truncated after it was indexed. Restore it, or start the run again.")

    def _read_locally(self, start: int, stop: int) -> bytes:
        def attempt() -> bytes:
            with open(self.url, "rb") as file:
                file.seek(start)
                return file.read(stop - start)

        try:
            data = attempt()  # this runs for each sample, and setting up retries takes longer than the read
        except OSError:
            data = _with_retries(attempt, self.url)
        if len(data) != stop - start:
            raise self.changed()
        return data


def find_files(urls: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> list[File]:
    """In the order given, and the matches of each glob by name."""
    patterns = [urls] if isinstance(urls, str | os.PathLike) else list(urls)
    names = [name for pattern in patterns for name in _expand_braces(_normalized(os.fspath(pattern)))]
    if not names:
        raise InputError("Shards was given no files. Name them by list, glob or brace pattern.")
    on_hub = _matches_on_hub(list(filter(hub.is_in_repository, names)))
    with ThreadPoolExecutor(THREADS) as pool:
        try:
            found = pool.map(lambda name: on_hub[name] if name in on_hub else _matches(name), names)
            files = [file for name, matches in zip(names, found, strict=True) for file in _some(matches, name)]
        finally:
            pool.shutdown(cancel_futures=True)
    seen = set()
    for file in files:
        if file.url in seen:
            raise InputError(f"{file} is named twice. Name each file once; to weight some, use Mix.")
        seen.add(file.url)
    return files


def _normalized(url: str) -> str:
    url = url.removeprefix("file://")
    if url.startswith("pipe:"):
        raise InputError(f"Shards runs no commands, so it cannot read {url!r}. Give the URL itself, such as s3://...")
    return url if "://" in url else os.path.abspath(os.path.expanduser(url))


def _expand_braces(pattern: str) -> list[str]:
    """`{000..127}` counts, with leading zeros as in a shell, and `{a,b}` lists."""
    if os.path.exists(pattern):
        return [pattern]
    ranges = re.findall(r"\{([0-9]+)\.\.([0-9]+)", pattern)  # which braceexpand would spell out in memory
    if math.prod(abs(int(last) - int(first)) + 1 for first, last in ranges) > MAX_FILES:
        raise InputError(
            f"{shown(pattern)} must name between 1 and {MAX_FILES:,} files. Check the numbers in its braces."
        )
    try:
        return list(braceexpand(pattern, escape=False))
    except ValueError:  # unbalanced braces are part of a name
        return [pattern]


def _matches(pattern: str) -> list[File]:
    is_local = "://" not in pattern
    path = urlsplit(pattern).path if pattern.startswith("http") else pattern
    if not glob.has_magic(path) or (is_local and os.path.exists(pattern)):
        return [_described(pattern)]
    if is_local:
        files = [_described(name) for name in sorted(glob.glob(pattern, recursive=True)) if os.path.isfile(name)]
    else:
        store, path = _store(pattern)
        found = _with_retries(lambda: store.glob(path, detail=True), pattern)
        urls = {name: name if "://" in name else store.unstrip_protocol(name) for name in sorted(found)}
        files = [_from_listing(url, found[name]) for name, url in urls.items() if found[name]["type"] == "file"]
    return files


def _matches_on_hub(patterns: list[str]) -> dict[str, list[File]]:
    def matches(pattern: str) -> list[File]:
        found = sorted((path, info) for path, info in listing.matches(pattern).items() if info["type"] == "file")
        return [
            replace(_from_listing(f"hf://{path}", info), pinned_url=listing.pinned_url(path)) for path, info in found
        ]

    if not patterns:
        return {}
    listing = hub.Listing()
    return {pattern: _with_retries(functools.partial(matches, pattern), pattern) for pattern in patterns}


def _some(files: list[File], pattern: str) -> list[File]:
    if not files:
        raise InputError(f"no file matches {shown(pattern)}. Check the folder and the pattern.")
    return files


def _described(url: str) -> File:
    if "://" not in url:
        status = _with_retries(lambda: os.stat(url), url)
        info = {
            "type": "directory" if os.path.isdir(url) else "file",
            "size": status.st_size,
            "mtime": status.st_mtime_ns,
        }
    else:
        store, path = _store(url)
        store.invalidate_cache(path)
        info = _with_retries(lambda: store.info(path), url)
    if info["type"] == "directory":
        raise InputError(f"{shown(url)} is a folder. Name its files, such as {shown(url).rstrip('/')}/*.tar.")
    if info.get("size") is None:
        raise InputError(f"the server does not tell the size of {shown(url)}. Download it, or use another server.")
    return _from_listing(url, info)


def _from_listing(url: str, info: dict[str, Any]) -> File:
    if info.get("size") is None:  # as in a web page's list of links
        return _described(url)
    return File(url, info["size"], next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), ""))


def _store(url: str) -> tuple[AbstractFileSystem, str]:
    """fsspec keeps one for each process, which matters after a fork."""
    fsspec = require("fsspec", "shards")
    try:
        return fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise InputError(f"cannot read {shown(url)}: {error}") from error


def _with_retries(attempt: Callable[[], T], url: str) -> T:
    return with_retries(attempt, "read", url, shown(url), BadFile)


class Summary(NamedTuple):
    """`digest` stands for the file's contents, wherever it lies."""

    kind: str
    samples: int
    digest: str
    has_ranges: bool  # whether its store can give less than all of it
    checksum: str = ""  # of all of a local Parquet file, whose `digest` covers only its two ends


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

    @property
    def piece_bytes(self) -> int:
        """About how much of the cache a piece takes."""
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
