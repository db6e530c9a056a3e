"""Event streams in HDF5, NPZ or text."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from accel_train.errors import InputError, require
from accel_train.recipes.io.arrays import list_npz, read_npz
from accel_train.recipes.io.tables import read_table

if TYPE_CHECKING:
    from h5py import Dataset

MAX_EVENTS = 100_000_000
_TEXT_COLUMNS = ("t", "x", "y", "p")
_ALIASES = {"time": "t", "ts": "t", "timestamp": "t", "pol": "p", "polarity": "p"}


class Events(NamedTuple):
    """1-D arrays: pixel column and row, time in any unit, and polarity, which is above 0 for a rise in brightness."""

    x: np.ndarray
    y: np.ndarray
    t: np.ndarray
    p: np.ndarray


def _is_written(array: "Dataset") -> bool:
    """HDF5 itself would make up the values that were never written."""
    if array.chunks:
        chunks = math.prod(math.ceil(side / chunk) for side, chunk in zip(array.shape, array.chunks, strict=True))
        return array.id.get_num_chunks() >= chunks
    return array.id.get_storage_size() >= array.nbytes


def _stored(array: "Dataset") -> np.ndarray:
    if array.size > MAX_EVENTS:
        raise ValueError(f"it claims {array.size:,} events, and the limit is {MAX_EVENTS:,}")
    if not _is_written(array):
        raise ValueError(f"it claims {array.size:,} events, but holds fewer")
    return array[()]


def _read_hdf5(path: Path) -> dict[str, np.ndarray]:
    h5py = require("h5py", "flow")
    with h5py.File(path, "r") as file:
        group = file["events"] if isinstance(file.get("events"), h5py.Group) else file
        return {name: _stored(group[name]) for name in Events._fields if isinstance(group.get(name), h5py.Dataset)}


@contextmanager
def hdf5_arrays(path: Path, group: str, *names: str, verify: bool = False) -> Iterator[list["Dataset"]]:
    """A recording's arrays, to be read in parts. What goes wrong meanwhile, a ValueError too, names the file.

    `verify` also checks that all their values were written, which takes a while.
    """
    h5py = require("h5py", "flow")
    try:
        with h5py.File(path, "r") as file:
            keys = [f"{group}/{name}" for name in names]
            if missing := [key for key in keys if not (isinstance(file.get(key), h5py.Dataset) and file[key].ndim)]:
                raise ValueError(f"it has no {', '.join(missing)}")
            if unwritten := [key for key in keys if verify and not _is_written(file[key])]:
                raise ValueError(f"it holds less of {', '.join(unwritten)} than it claims")
            yield [file[key] for key in keys]
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot use {path}: {error}. Correct or replace the file.") from error


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    arrays = list_npz(path, max_bytes=math.inf)
    if any(array.unpacked_bytes > 8 * MAX_EVENTS + 4096 for array in arrays.values()):
        raise ValueError(f"it has more than the limit of {MAX_EVENTS:,} events")
    return read_npz(path, optional=Events._fields, max_bytes=math.inf)


def _read_text(path: Path) -> dict[str, np.ndarray]:
    table = read_table(path, _TEXT_COLUMNS, _ALIASES)
    if not table.columns:
        return dict.fromkeys(Events._fields, np.zeros(0))
    if not table.is_named and (table.width != 4 or (np.diff(table.columns[0]) < 0).any()):
        raise ValueError("its columns are not t x y p, sorted by time, and no header line names them")
    return dict(zip(_TEXT_COLUMNS, table.columns, strict=True))


READERS = {".hdf5": _read_hdf5, ".h5": _read_hdf5, ".npz": _read_npz, ".txt": _read_text, ".csv": _read_text}


def read_events(path: Path, height: int, width: int) -> Events:
    """The events in a file, checked against the size of their image. They need not be sorted."""
    try:
        arrays = READERS[path.suffix.lower()](path)
        if missing := [name for name in Events._fields if name not in arrays]:
            raise ValueError(f"it has no {', '.join(missing)}")
        return _checked([arrays[name].ravel() for name in Events._fields], height, width)
    except InputError:
        raise
    except (OSError, EOFError, ValueError, RuntimeError, MemoryError) as error:
        raise InputError(f"cannot use the events in {path}: {error}. Correct or replace the file.") from error


def events_in_rows(rows: np.ndarray, height: int, width: int) -> Events:
    """From MVSEC's rows of x, y, t and p. The ValueError for bad ones is for `hdf5_arrays` to name."""
    if rows.ndim != 2 or rows.shape[1] != len(Events._fields):
        raise ValueError(f"its events have the shape {list(rows.shape)}, and are not rows of x, y, t and p")
    return _checked(list(rows.T), height, width)


def _checked(events: Sequence[np.ndarray], height: int, width: int) -> Events:
    x, y, t, p = events
    if any(len(array) != len(t) for array in events):
        raise ValueError(f"x, y, t and p have the lengths {[len(array) for array in events]}")
    if not all(array.dtype.kind in "buif" and np.isfinite(array).all() for array in events):
        raise ValueError("some values are not finite numbers")
    if not np.isin(p, (-1, 0, 1)).all():
        raise ValueError("its polarities are neither 0 and 1 nor -1 and 1")
    x, y = (np.rint(axis) if axis.dtype.kind == "f" else axis for axis in (x, y))
    if len(t) and not (x.min() >= 0 and x.max() < width and y.min() >= 0 and y.max() < height):
        raise ValueError(
            f"x spans {x.min()} to {x.max()} and y {y.min()} to {y.max()}, but the image is {width}×{height}"
        )
    return Events(x, y, t, p)
