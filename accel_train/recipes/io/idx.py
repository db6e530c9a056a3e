"""IDX arrays, such as MNIST's."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from accel_train.errors import InputError

MAX_BYTES = 64 * 2**30
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_DAMAGE = (OSError, EOFError, ValueError, struct.error, zlib.error, MemoryError)


def read_idx(path: Path) -> np.ndarray:
    """An IDX array, gzipped or not."""
    try:
        with path.open("rb") as file:
            zipped = file.read(2) == b"\x1f\x8b"
        with gzip.open(path) if zipped else path.open("rb") as file:
            zero, code, rank = struct.unpack(">HBB", file.read(4))
            if zero or code not in _IDX_TYPES:
                raise ValueError("it has no IDX header")
            shape, dtype = struct.unpack(f">{rank}I", file.read(4 * rank)), np.dtype(_IDX_TYPES[code])
            size = math.prod(shape) * dtype.itemsize
            if size > min(MAX_BYTES, path.stat().st_size * (1032 if zipped else 1)):  # gzip's greatest ratio
                raise ValueError(f"its header claims {size:,} bytes, more than it holds or than 64 GiB")
            data = file.read(size + 1)
        if len(data) != size:
            raise ValueError(f"its header claims {size:,} bytes, which is not what follows")
    except _DAMAGE as error:
        raise InputError(
            f"cannot read {path}: {error}. Give a complete IDX or NPZ file, or a folder of images."
        ) from error
    return np.frombuffer(data, dtype).reshape(shape)
