"""The disk cache of indexes and fetched pieces, which all ranks and workers of a machine share."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from accel_train.errors import InputError
from accel_train.runtime.cache import cache_folder
from accel_train.runtime.console import warn_once
from accel_train.runtime.files import naming_failure, staged, write_file

DEFAULT_GB = 20.0
_LOCKS = 256
_FULL = 0.9  # how much of the limit is left in use after an eviction


def key_of(*facts: object) -> str:
    """A file name that owes nothing to the text of a URL or of a tar member."""
    return hashlib.sha256(repr(facts).encode(errors="backslashreplace")).hexdigest()[:32]


class Cache:
    """Indexes stay for good, and pieces go when they are the least recently used. Both count towards the limit."""

    def __init__(self, folder: str | os.PathLike[str] | None, limit_gb: float | None) -> None:
        if limit_gb is not None and not limit_gb > 0:
            raise InputError(f"cache_gb must be positive, not {limit_gb}")
        self.folder = Path(folder).expanduser().absolute() if folder else cache_folder("shards")
        self.indexes, self._pieces, self._locks = (self.folder / name for name in ("indexes", "pieces", "locks"))
        try:
            for path in (self.indexes, self._pieces, self._locks):
                path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot write to {self.folder} ({error.strerror}). Choose another cache_dir.") from error
        self.limit = (
            int(limit_gb * 1e9)
            if limit_gb
            else min(int(DEFAULT_GB * 1e9), self._usage() + shutil.disk_usage(self.folder).free // 2)
        )

    def path(self, key: str) -> Path:
        return self._pieces / key

    def read(self, key: str, start: int, stop: int) -> bytes | None:
        """Some bytes of a piece, or None if it is not there."""
        try:
            descriptor = os.open(self._pieces / key, os.O_RDONLY)
        except FileNotFoundError:
            return None
        try:
            os.utime(descriptor)
            return os.pread(descriptor, stop - start, start)
        finally:
            os.close(descriptor)

    def fill(self, key: str, fetch: Callable[[], bytes], kind: str = "piece") -> bytes | None:
        """Make sure that a piece is there, with one fetch among all processes. Returns it, if this call fetched it."""
        if self.path(key).exists():
            return None
        with self.locked(key, kind):
            if self.path(key).exists():
                return None
            data = fetch()
            self.put(key, data)
            return data

    def put(self, key: str, data: bytes, may_evict: bool = True) -> None:
        """A piece that finds no room is left out."""
        with self._lock("usage"):
            usage = self._usage()
            if usage + len(data) > self.limit and may_evict and len(data) <= self.limit:
                usage = self._evict(down_to=min(int(_FULL * self.limit), self.limit - len(data)))
            if usage + len(data) > self.limit:
                return
            try:
                self._note_usage(usage + len(data))  # first, so that a kill leaves it too high and not too low
                with staged(self.path(key)) as staging:
                    staging.write_bytes(data)
            except OSError as error:
                warn_once(f"cannot write to the cache in {self.folder} ({error.strerror}), so data is fetched anew")

    def put_index(self, name: str, data: bytes) -> None:
        with naming_failure(self.indexes / name), self._lock("usage"):
            usage = self._usage()
            if usage + len(data) > self.limit:
                usage = self._evict(down_to=int(_FULL * self.limit) - len(data))
            self._note_usage(usage + len(data))
            write_file(self.indexes / name, data)

    def discard(self, key: str) -> None:
        self.path(key).unlink(missing_ok=True)

    def locked(self, key: str, kind: str) -> contextlib.AbstractContextManager[object]:
        """Keys share a few lock files. Those of another `kind` never do, so that one may be taken within another."""
        return self._lock(f"{kind}-{int(key[:8], 16) % _LOCKS}")

    def _lock(self, name: str) -> contextlib.AbstractContextManager[object]:
        return FileLock(self._locks / name).acquire(poll_interval=0.002)

    def _usage(self) -> int:
        path = self.folder / "usage"
        noted = path.read_bytes().strip() if path.exists() else b""
        return int(noted) if noted.isdigit() else self._measure()

    def _note_usage(self, usage: int) -> None:
        (self.folder / "usage").touch()
        with (self.folder / "usage").open("r+b") as file:  # in place, which works on a full disk too
            file.write(b"%20d" % usage)

    def _measure(self) -> int:
        return sum(status.st_size for folder in (self.indexes, self._pieces) for status in _statuses(folder).values())

    def _evict(self, down_to: int) -> int:
        """Returns the usage that is left."""
        usage = self._measure()
        for path, status in sorted(_statuses(self._pieces).items(), key=lambda item: item[1].st_mtime_ns):
            if usage <= down_to:
                break
            Path(path).unlink(missing_ok=True)
            usage -= status.st_size
        self._note_usage(usage)
        return usage


def _statuses(folder: Path) -> dict[str, os.stat_result]:
    found = {}
    for entry in os.scandir(folder):
        with contextlib.suppress(FileNotFoundError):  # another process has just renamed or discarded it
            found[entry.path] = entry.stat()
    return found
