"""A folder at any fsspec URL: its files, read and written whole."""

from __future__ import annotations

import contextlib
import errno
import re
import shutil
import uuid
from collections.abc import Callable, Collection
from pathlib import Path
from typing import IO, TypeGuard, TypeVar

from accel_train.errors import InputError, RunError, require
from accel_train.runtime.console import warn
from accel_train.runtime.files import WRITING, staged, write_failure

T = TypeVar("T")
RETRY_DELAYS_S = (0.1, 0.5, 2.0, 5.0, 15.0, 30.0)
_CHUNK_BYTES = 8 * 2**20


def is_url(path: object) -> TypeGuard[str]:
    return isinstance(path, str) and re.match(r"[A-Za-z][\w+.:-]*://", path) is not None


def shown(url: str) -> str:
    """Without a password or a signature."""
    if "://" not in url:
        return url
    return re.sub(r"://[^/@]*:[^/@]*@", "://", url.partition("?")[0] if url.startswith("http") else url)


def is_final(error: BaseException) -> bool:
    """Whether trying again cannot help. fsspec calls a file missing when asking for it over HTTP failed in any way."""
    if isinstance(error, FileNotFoundError) and type(error.__cause__).__module__.startswith("aiohttp"):
        return getattr(error.__cause__, "status", None) in (401, 403, 404)
    is_refused = getattr(error, "status", None) in (401, 403, 404) or "Credentials" in type(error).__name__
    return is_refused or isinstance(error, FileNotFoundError | PermissionError | IsADirectoryError | NotADirectoryError)


def with_retries(
    attempt: Callable[[], T], action: str, url: str, name: str, refusal: type[InputError] = InputError
) -> T:
    """Try again after each of `RETRY_DELAYS_S`. Messages say `action` (a verb), and `name` in place of the URL.

    Raises `refusal` if trying again cannot help, and RunError if it has not.
    """
    import tenacity

    def failure(error: object) -> str:
        return f"cannot {action} {name} ({_cause(error, url, name)})"

    def is_transient(error: BaseException) -> bool:  # each store raises the errors of its own client
        return isinstance(error, Exception) and not isinstance(error, InputError | RunError) and not is_final(error)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_transient),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, (*RETRY_DELAYS_S, 0))),
        stop=tenacity.stop_after_attempt(len(RETRY_DELAYS_S) + 1),
        before_sleep=lambda state: warn(
            f"{failure(state.outcome and state.outcome.exception())}, which is tried again"
        ),
        reraise=True,
    )
    try:
        return retrying(attempt)
    except (InputError, RunError):
        raise
    except Exception as error:
        if is_final(error):
            raise refusal(f"{failure(error)}. Check that it exists, and your credentials.") from None
        raise RunError(f"{failure(error)}, after several attempts. Run the same command again.") from None


def _cause(error: object, url: str, name: str) -> str:
    text = f"{type(error).__name__}: {error}".replace(url, name)
    return re.sub(r"://[^/@\s]*:[^/@\s]*@", "://", text)


class Store:
    """Names are relative to the URL. Each method makes one attempt, and raises the errors of the store's own client."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self.shown = shown(self.url).partition("?")[0]  # which is all that may be printed or written down
        fsspec = require("fsspec", "shards")
        try:
            self._files, self._root = fsspec.core.url_to_fs(self.url)
        except Exception as error:  # a missing package, an unknown protocol, or a login that is refused
            raise InputError(f"cannot use {self.shown}: {self.cause(error)}") from None
        self._has_whole_writes = self._files.async_impl  # as object stores have, and file systems do not

    def cause(self, error: BaseException) -> str:
        return _cause(error, self.url, self.shown)

    def retrying(self, action: str, attempt: Callable[[], T]) -> T:
        """For work that is waited for. `action` is a verb."""
        return with_retries(attempt, action, self.url, self.shown)

    def names(self, folder: str = "") -> list[str]:
        """What lies directly in a folder. One that does not exist is empty."""
        path = self._path(folder)
        self._files.invalidate_cache()
        try:
            entries = [entry.rstrip("/") for entry in self._files.ls(path, detail=False)]
        except FileNotFoundError:
            return []
        return sorted(entry.rpartition("/")[2] for entry in entries if entry.strip("/") != path.strip("/"))

    def has_files(self, name: str) -> bool:
        """Whether this is a file, or a folder with one below it. Some servers keep the folders of deleted files."""
        path = self._path(name)
        return self._files.isfile(path) or any(files for _, _, files in self._files.walk(path, on_error="raise"))

    def holding(self, folder: str, name: str) -> list[str]:
        """Those of the folders directly in this one that hold a file of that name."""
        if not self._has_whole_writes or self.url.startswith("http"):  # where `find` would pass over a failed listing
            return [each for each in self.names(folder) if name in self.names(f"{folder}/{each}")]
        self._files.invalidate_cache()
        try:
            found = [path.removeprefix(self._path(folder)).split("/") for path in self._files.find(self._path(folder))]
        except FileNotFoundError:
            return []
        return sorted(parts[1] for parts in found if parts[2:] == [name])

    def read(self, name: str) -> bytes | None:
        try:
            return self._files.cat_file(self._path(name))
        except FileNotFoundError:
            return None

    def download(self, name: str, target: Path) -> bool:
        """Returns whether there is such a file. The target is replaced in one step."""
        try:
            with staged(target) as staging:
                self._files.get_file(self._path(name), str(staging))
        except FileNotFoundError:
            return False
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS):  # which no reading causes
                raise write_failure(target, error) from error
            raise
        return True

    def upload(self, name: str, source: IO[bytes], may_go_on: Callable[[], None] = lambda: None) -> None:
        """The file appears whole or not at all. `may_go_on` is called just before it does, and may raise."""
        path = self._path(name)
        source.seek(0)
        if not self._has_whole_writes:
            self._upload_and_rename(path, source, may_go_on)
            return
        if len(first := source.read(_CHUNK_BYTES)) < _CHUNK_BYTES:
            may_go_on()
            self._files.pipe_file(path, first)
            return
        source.seek(0)
        file = self._files.open(path, "wb", autocommit=False)
        try:
            with file:
                shutil.copyfileobj(source, file, _CHUNK_BYTES)
            may_go_on()
        except Exception:
            file.discard()
            raise
        file.commit()

    def _upload_and_rename(self, path: str, source: IO[bytes], may_go_on: Callable[[], None]) -> None:
        folder = path.rpartition("/")[0]
        staging = f"{folder}/{WRITING}{uuid.uuid4().hex}"
        self._files.makedirs(folder, exist_ok=True)
        try:
            with self._files.open(staging, "wb") as file:
                shutil.copyfileobj(source, file, _CHUNK_BYTES)
            may_go_on()
            self._files.mv(staging, path)
        except Exception:
            self._delete(staging)
            raise

    def delete(self, name: str) -> None:
        self._delete(self._path(name))

    def delete_folder(self, folder: str, sparing: Collection[str] = ()) -> None:
        """One that holds only files. It stays if some of them are to."""
        for name in self.names(folder):
            if f"{folder}/{name}" not in sparing:
                self.delete(f"{folder}/{name}")
        if not self._has_whole_writes and not sparing:  # an object store has no folders
            with contextlib.suppress(FileNotFoundError):
                self._files.rmdir(self._path(folder))

    def _delete(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._files.rm_file(path)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root
