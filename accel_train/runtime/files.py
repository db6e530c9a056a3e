"""Writing files so that each is whole or absent, whether the disk fills up or the process is killed."""

import contextlib
import os
import shutil
import sys
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from accel_train.errors import RunError
from accel_train.runtime.cache import cache_folder

WRITING = ".writing-"
"""How the name of unfinished work starts."""


def fsync(path: Path) -> None:
    """Force a file, or a folder's entries, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def uncache(path: Path) -> None:
    """Drop a synced file from the page cache, where it would push data out, and whose pages the next write can use."""
    if sys.platform == "linux":
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def in_parallel(*functions: Callable[[], Any]) -> list[Any]:
    """Their results, or an error once all have ended. An executor would refuse a save that outlasts the main thread."""
    futures: list[Future[Any]] = [Future() for _ in functions]

    def run(function: Callable[[], Any], future: Future[Any]) -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    for pair in zip(functions, futures, strict=True):
        threading.Thread(target=run, args=pair, name="file writer").start()
    try:
        return [future.result() for future in futures]
    finally:
        wait(futures)


def write_failure(path: Path, error: Exception, note: str = "") -> RunError:
    """`note` is a sentence that goes between the cause and the remedy."""
    is_cached = path.absolute().is_relative_to(cache_folder("").absolute())
    other_remedy = "point ACCEL_TRAIN_CACHE at another disk" if is_cached else "mend the folder"
    remedy = f"Free some space or {other_remedy}, then run the same command again."
    cause = f"could not write {path}: {getattr(error, 'strerror', None) or error}."
    return RunError(" ".join(filter(None, [cause, note, remedy])))


@contextlib.contextmanager
def naming_failure(path: Path) -> Iterator[None]:
    """Turn an OSError into a RunError that names this path and the remedy."""
    try:
        yield
    except OSError as error:
        raise write_failure(path, error) from error


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Path]:
    """A hidden path to write to, with the same suffix. It replaces `path` if the block succeeds, and goes if not."""
    with naming_failure(path), staged(path) as staging:
        yield staging


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """`writing`, for a block that has OSErrors of its own."""
    staging = path.with_name(f"{WRITING}{uuid.uuid4().hex}{path.suffix[:16]}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield staging
        fsync(staging)
        os.replace(staging, path)
    finally:
        staging.unlink(missing_ok=True)


@contextlib.contextmanager
def writing_into(folder: Path) -> Iterator[Path]:
    """A hidden folder to fill. Its files move into `folder` once all of them are whole."""
    staging = folder / f"{WRITING}{uuid.uuid4().hex}"
    try:
        with naming_failure(folder):
            staging.mkdir(parents=True)
            yield staging
            files = [path for path in staging.rglob("*") if not path.is_dir()]
            for path in files:
                fsync(path)
            for path in files:
                (target := folder / path.relative_to(staging)).parent.mkdir(parents=True, exist_ok=True)
                os.replace(path, target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def write_file(path: Path, data: str | bytes) -> None:
    """Text is written as UTF-8."""
    with writing(path) as staging:
        staging.write_bytes(data if isinstance(data, bytes) else data.encode(errors="backslashreplace"))
