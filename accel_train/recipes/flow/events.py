"""Event streams: reading them, simulating them, and binning them into voxels."""

import math
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from accel_train.errors import InputError, require
from accel_train.recipes.images import LUMA
from accel_train.recipes.tables import read_table

BINS = 5
MAX_EVENTS = 100_000_000
_NAMES = {"time": "t", "ts": "t", "timestamp": "t", "pol": "p", "polarity": "p"}


class Events(NamedTuple):
    """1-D arrays: pixel column and row, time in any unit, and polarity, which is above 0 for a rise in brightness."""

    x: np.ndarray
    y: np.ndarray
    t: np.ndarray
    p: np.ndarray


def _stored(array: Any) -> np.ndarray:
    """An HDF5 dataset's values. HDF5 itself would make up those that were never written."""
    if array.size > MAX_EVENTS:
        raise ValueError(f"it claims {array.size:,} events, and the limit is {MAX_EVENTS:,}")
    if array.chunks:
        whole = array.id.get_num_chunks() >= math.prod(
            -(-n // c) for n, c in zip(array.shape, array.chunks, strict=True)
        )
    else:
        whole = array.id.get_storage_size() >= array.nbytes
    if not whole:
        raise ValueError(f"it claims {array.size:,} events, but holds fewer")
    return array[()]


def _read_hdf5(path: Path) -> dict[str, np.ndarray]:
    h5py = require("h5py", "flow")
    with h5py.File(path, "r") as file:
        group = file["events"] if isinstance(file.get("events"), h5py.Group) else file
        return {name: _stored(group[name]) for name in Events._fields if isinstance(group.get(name), h5py.Dataset)}


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        if any(member.file_size > 8 * MAX_EVENTS + 4096 for member in zipfile.ZipFile(file).infolist()):
            raise ValueError(f"it has more than the limit of {MAX_EVENTS:,} events")
        return {name: archive[name] for name in Events._fields if name in archive}


def _read_text(path: Path) -> dict[str, np.ndarray]:
    headers, columns = read_table(path)
    if not columns:
        return dict.fromkeys(Events._fields, np.zeros(0))
    for header in headers:
        names = [_NAMES.get(word.lower(), word.lower()) for word in header]
        if len(names) == len(columns) and set(names) >= set(Events._fields):
            return dict(zip(names, columns, strict=True))
    if len(columns) != 4 or (np.diff(columns[0]) < 0).any():
        raise ValueError("its columns are not t x y p, sorted by time, and no header line names them")
    return dict(zip("txyp", columns, strict=True))


READERS = {".hdf5": _read_hdf5, ".h5": _read_hdf5, ".npz": _read_npz, ".txt": _read_text, ".csv": _read_text}


def read_events(path: Path, height: int, width: int) -> Events:
    """The events in a file, checked against the size of their image. They need not be sorted."""
    try:
        arrays = READERS[path.suffix.lower()](path)
        if missing := [name for name in Events._fields if name not in arrays]:
            raise ValueError(f"it has no {', '.join(missing)}")
        x, y, t, p = events = [arrays[name].ravel() for name in Events._fields]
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
    except InputError:
        raise
    except (OSError, EOFError, ValueError, RuntimeError, MemoryError, zlib.error, zipfile.BadZipFile) as error:
        raise InputError(f"cannot use the events in {path}: {error}. Correct or replace the file.") from error
    return Events(x, y, t, p)


def voxelize(events: Events, height: int, width: int) -> np.ndarray:
    """float32 [2 * BINS, H, W], rises first: each event is shared between the two bins nearest to its time.

    Reversing the channels gives the voxels of the stream played backwards, in which every rise is a fall.
    """
    x, y, t, p = events
    if not len(t):
        return np.zeros((2 * BINS, height, width), np.float32)
    # Subtracted before any rounding: floats cannot tell nanoseconds since 1970 apart.
    t = t.astype(np.float64 if t.dtype.kind == "f" else np.int64)
    elapsed = (t - t.min()).astype(np.float64)
    position = (BINS - 1) * elapsed / (elapsed.max() or 1)
    earlier = np.minimum(position.astype(np.int64), BINS - 2)
    cells = ((earlier + BINS * (p <= 0)) * height + y.astype(np.int64)) * width + x.astype(np.int64)
    share, size = position - earlier, 2 * BINS * height * width
    voxels = np.bincount(cells, 1 - share, size) + np.bincount(cells + height * width, share, size)
    return voxels.astype(np.float32).reshape(-1, height, width)


def simulate(images: np.ndarray, flow: np.ndarray, threshold: float) -> Events:
    """The events of an ideal sensor between two `images` [2, H, W, 3], from 0 to 255, with times from 0 to 1.

    Frames in between blend both images, moved along `flow` [2, H, W]. A pixel fires whenever its log brightness
    has moved by `threshold` since it last fired (Gehrig et al., 2020).
    """
    height, width = flow.shape[1:]
    steps = int(np.clip(np.ceil(abs(flow).max()), BINS - 1, 32))
    grey = torch.from_numpy(images @ LUMA).float()[:, None]
    to_unit = torch.tensor([2 / width, 2 / height])
    still = F.affine_grid(torch.eye(2, 3)[None], [1, 1, height, width], align_corners=False)
    motion = torch.from_numpy(flow).permute(1, 2, 0) * to_unit

    def log_brightness(time: float) -> np.ndarray:
        grids = torch.cat([still - time * motion, still + (1 - time) * motion])
        first, second = F.grid_sample(grey, grids, padding_mode="border", align_corners=False).numpy()
        return np.log((1 - time) * first + time * second + 5).ravel() / threshold  # 5 keeps black from flickering

    level = before = log_brightness(0)
    found = []
    for step in range(steps):
        after = log_brightness((step + 1) / steps)
        crossings = np.trunc(after - level)
        firing = crossings.nonzero()[0]
        counts = abs(crossings[firing]).astype(np.int64)
        pixels = firing.repeat(counts)
        signs = np.sign(crossings[pixels])
        crossed = level[pixels] + signs * (np.arange(len(pixels)) - (counts.cumsum() - counts).repeat(counts) + 1)
        fraction = abs(crossed - before[pixels]) / abs(after - before)[pixels].clip(1e-9)
        found.append((pixels, (step + fraction.clip(0, 1)) / steps, signs))
        level, before = level + crossings, after
    pixels, t, p = map(np.concatenate, zip(*found, strict=True))
    return Events(pixels % width, pixels // width, t, p)
