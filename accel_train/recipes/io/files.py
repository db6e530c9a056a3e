"""Reading and writing the recipe's files. Every failure names its path."""

import contextlib
import os
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np

from accel_train.config.text import decode_text
from accel_train.errors import InputError, abridged

MAX_BYTES = 2**31


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path} holds {size / 2**30:.1f} GiB, and the limit is 2 GiB. Thin it out first.")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Refuse a file that is missing or too large, and add its path to what a parser raises."""
    try:
        _check_size(path, path.stat().st_size)
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, TokenError) as error:
        raise InputError(f"{path} is truncated or damaged ({error}). Copy or make it again.") from error
    except (ValueError, OverflowError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def plain_text(data: bytes) -> str:
    """`decode_text`, with "\\n" for every line ending."""
    text = decode_text(data).replace("\ufeff", "")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").rstrip("\0\x1a")


def read_array(path: Path) -> np.ndarray:
    """The array of an .npy file. Nothing is unpickled."""
    with reading(path), path.open("rb") as file:
        return _numbers(file)


def array_names(path: Path, *required: str) -> list[str]:
    """The keys of an .npz file, which must include the `required` ones."""
    with reading(path), zipfile.ZipFile(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist()]
        _check_size(path, sum(entry.file_size for entry in archive.infolist()))
    if missing := [key for key in required if key not in names]:
        raise InputError(f"{path} lacks the key {abridged(missing)}. Its keys are: {abridged(names, 12) or 'none'}.")
    return names


def read_arrays(path: Path, *required: str, optional: Sequence[str] = ()) -> dict[str, np.ndarray]:
    """Arrays of an .npz file by name. Nothing is unpickled."""
    names = array_names(path, *required)
    with reading(path), zipfile.ZipFile(path) as archive:
        return {key: _numbers(archive.open(f"{key}.npy")) for key in (*required, *optional) if key in names}


def _numbers(file: IO[bytes]) -> np.ndarray:
    try:
        array = np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, MemoryError) as error:
        raise ValueError(f"it is truncated, or not a plain array of numbers ({error})") from error
    if array.dtype.kind not in "biuf":
        raise ValueError(f"it holds {array.dtype} values where numbers are expected")
    return array


@contextlib.contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """A file that appears under its name only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with staged.open("wb") as file:
            yield file
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


def cache_folder(name: str) -> Path:
    """Where results that can be computed again are kept."""
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "accel_train"
    return Path(os.environ.get("ACCEL_TRAIN_CACHE") or shared).expanduser() / name
