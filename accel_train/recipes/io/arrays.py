"""NumPy's .npy and .npz files. Nothing is unpickled."""

import zipfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from accel_train.errors import InputError, abridged
from accel_train.recipes.io.files import MAX_BYTES, check_size, reading


class Listed(NamedTuple):
    unpacked_bytes: int
    checksum: int


def read_npy(path: Path) -> np.ndarray:
    """An array of numbers."""
    with reading(path), path.open("rb") as file:
        return _numbers(_array(file))


def list_npz(path: Path, max_bytes: float = MAX_BYTES) -> dict[str, Listed]:
    """What an archive says of each array, by its key. No array is read."""
    with reading(path, max_bytes), zipfile.ZipFile(path) as archive:
        members = _members(archive, path, max_bytes)
    return {key: Listed(member.file_size, member.CRC) for key, member in members.items()}


def check_keys(path: Path, keys: Collection[str], *required: str) -> None:
    if missing := [key for key in required if key not in keys]:
        raise InputError(f"{path} lacks the key {abridged(missing)}. Its keys are: {abridged(keys, 12) or 'none'}.")


def read_npz(
    path: Path,
    *required: str,
    optional: Sequence[str] = (),
    any_dtype: Collection[str] = (),
    max_bytes: float = MAX_BYTES,
) -> dict[str, np.ndarray]:
    """Some arrays of an archive, by key. The others are not read.

    Args:
        required: the keys that it must have.
        optional: the keys to read if it has them.
        any_dtype: those of the keys that need not hold numbers, such as the names of classes.
        max_bytes: the most that the archive may hold, packed or unpacked.
    """
    arrays = {}
    with reading(path, max_bytes), zipfile.ZipFile(path) as archive:
        members = _members(archive, path, max_bytes)
        check_keys(path, members, *required)
        for key in (*required, *optional):
            if key in members:
                array = _unpack(archive, members[key])
                arrays[key] = array if key in any_dtype else _numbers(array)
    return arrays


def _members(archive: zipfile.ZipFile, path: Path, max_bytes: float) -> dict[str, zipfile.ZipInfo]:
    check_size(path, sum(member.file_size for member in archive.infolist()), max_bytes)
    return {member.filename.removesuffix(".npy"): member for member in archive.infolist()}


def _unpack(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    try:
        file = archive.open(member)
    except RuntimeError as error:  # a password, or a compression that Python lacks
        raise ValueError(f"{error}. Save it again with numpy.savez.") from error
    with file:
        return _array(file)


def _array(file: IO[bytes]) -> np.ndarray:
    try:
        return np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, MemoryError) as error:
        raise ValueError(f"it is truncated, or not a plain array ({error}). Save it again with NumPy.") from error


def _numbers(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind not in "biuf":
        raise ValueError(f"it holds {array.dtype} values where numbers are expected")
    return array
