"""Finding files by list, glob or brace pattern, and reading ranges of them from a disk or any fsspec store."""

from __future__ import annotations

import glob
import os
import re
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

from accel_train.data.datasets import BadFile
from accel_train.errors import InputError, RunError, require
from accel_train.runtime.console import warn
from accel_train.runtime.stores import RETRY_DELAYS_S, is_final, shown

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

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
            store, path = _store(self.url)
            data = store.cat_file(path, start=start, end=stop)
            if len(data) not in (stop - start, self.size):
                self.check_unchanged()
                raise OSError(f"got {len(data):,} bytes in place of {stop - start:,}")
            return data

        return _with_retries(attempt, self.url)

    def check_unchanged(self) -> None:
        now = _described(self.url)
        if (now.size, now.version) != (self.size, self.version):
            raise self.changed()

    def changed(self) -> BadFile:
        return BadFile(f"{self} was changed or truncated after it was indexed. Restore it, or start the run again.")

    def _read_locally(self, start: int, stop: int) -> bytes:
        def attempt() -> bytes:
            descriptor = os.open(self.url, os.O_RDONLY)
            try:
                data = os.pread(descriptor, stop - start, start)
                while len(data) < stop - start and (
                    more := os.pread(descriptor, stop - start - len(data), start + len(data))
                ):
                    data += more
                return data
            finally:
                os.close(descriptor)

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
    with ThreadPoolExecutor(THREADS) as pool:
        try:
            files = [file for matches in pool.map(_matches, names) for file in matches]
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
    match = re.search(r"\{(?:([0-9]+)\.\.([0-9]+)|([^{}]*,[^{}]*))\}", pattern)
    if match is None or os.path.exists(pattern):
        return [pattern]
    first, last, listed = match.groups()
    tails = _expand_braces(pattern[match.end() :])
    count = listed.count(",") + 1 if listed else int(last) - int(first) + 1
    if not 0 < count * len(tails) <= MAX_FILES:
        raise InputError(
            f"{shown(pattern)} must name between 1 and {MAX_FILES:,} files. Check the numbers in its braces."
        )
    width = len(first) if first and first.startswith("0") else 0
    choices = listed.split(",") if listed else [f"{number:0{width}d}" for number in range(int(first), int(last) + 1)]
    return [pattern[: match.start()] + choice + tail for choice in choices for tail in tails]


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
    for delay_s in (*RETRY_DELAYS_S, None):
        try:
            return attempt()
        except (InputError, RunError):
            raise
        except Exception as error:  # each store raises the errors of its own client
            cause = f"{type(error).__name__}: {str(error).replace(url, shown(url))}"
            if is_final(error):
                raise BadFile(f"cannot read {shown(url)} ({cause}). Check its name, and your credentials.") from error
            if delay_s is None:
                raise RunError(
                    f"cannot read {shown(url)}, after several attempts ({cause}). Run the same command again."
                ) from error
            warn(f"reading {shown(url)} failed, and is tried again ({cause})")
            time.sleep(delay_s)
    raise AssertionError("the last attempt returns or raises")
