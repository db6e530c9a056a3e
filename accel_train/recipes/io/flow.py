"""Flow files: Middlebury's .flo, PFM, and KITTI's 16-bit PNG. Flow is (right, down) in pixels."""

import math
import re
import struct
from pathlib import Path

import numpy as np

from accel_train.errors import InputError
from accel_train.recipes.io.images import opened
from accel_train.runtime.files import write_file

_FLO_MAGIC = struct.pack("<f", 202021.25)
_PFM_HEADER = re.compile(rb"P([Ff])\s+(\d+)\s+(\d+)\s+([-+]?\d*\.?\d+\.?(?:[eE][-+]?\d+)?)[ \t]*\r?\n")


def _body(path: Path, offset: int, shape: tuple[int, int, int], dtype: str) -> np.ndarray:
    """The floats after a header. Nothing is read unless the file is as long as that header says."""
    held = path.stat().st_size - offset
    if min(shape) < 1 or not 0 <= held - 4 * math.prod(shape) <= 2:  # some writers end with a line break
        raise InputError(
            f"{path} is truncated or damaged: its header says {shape[1]}×{shape[0]} pixels, "
            f"but {held:,} bytes follow. Copy or write it again."
        )
    return np.fromfile(path, dtype, math.prod(shape), offset=offset).reshape(shape)


def _head(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(128)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from error


def _read_flo(path: Path) -> np.ndarray:
    head = _head(path)
    if len(head) < 12 or not head.startswith(_FLO_MAGIC):
        raise InputError(f"{path} does not start with a .flo header. Copy or write it again.")
    width, height = struct.unpack("<ii", head[4:12])
    return _body(path, 12, (height, width, 2), "<f4")


def _read_pfm(path: Path) -> np.ndarray:
    if not (header := _PFM_HEADER.match(_head(path))):
        raise InputError(f"{path} does not start with a PFM header. Copy or write it again.")
    if header[1] == b"f":
        raise InputError(f"{path} has one channel, as a disparity does. Flow needs a PFM with three.")
    dtype = "<f4" if header[4].startswith(b"-") else ">f4"
    return _body(path, header.end(), (int(header[3]), int(header[2]), 3), dtype)[::-1, :, :2]


def _read_kitti(path: Path) -> np.ndarray:
    # Pillow keeps only the high byte of 16-bit colour. Told of the other byte order, it keeps the low one.
    with opened(path) as high, opened(path) as low:
        if [tile.args for tile in low.tile] != ["RGB;16B"]:
            raise InputError(f"{path} is not a 16-bit RGB PNG, as KITTI flow is. Give the flow, not a picture of it.")
        low.tile = [low.tile[0]._replace(args="RGB;16L")]
        values = 256 * np.asarray(high, np.float32) + np.asarray(low)
    return np.where(values[..., 2:] > 0, (values[..., :2] - 32768) / 64, np.nan)


READERS = {".flo": _read_flo, ".pfm": _read_pfm, ".png": _read_kitti}


def read_flow(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """`where_known` of a file's flow."""
    return where_known(READERS[path.suffix.lower()](path).transpose(2, 0, 1))


def where_known(flow: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """float32 flow [2, H, W] and bool [H, W] for where it is known: finite and under 1000 px. Elsewhere it is 0."""
    flow = flow.astype(np.float32, order="C")
    valid = (abs(flow[0]) < 1000) & (abs(flow[1]) < 1000)
    return np.where(valid, flow, 0), valid


def write_flo(path: Path, flow: np.ndarray) -> None:
    """Write flow [2, H, W]."""
    header = _FLO_MAGIC + struct.pack("<ii", flow.shape[2], flow.shape[1])
    write_file(path, header + flow.transpose(1, 2, 0).astype("<f4").tobytes())
