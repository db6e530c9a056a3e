"""Writing what `Task.preview` returns: pictures as PNG and meshes as OBJ, with no imaging library."""

import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from accel_train.errors import InputError
from accel_train.mesh import Mesh, as_array


def as_pixels(picture: Any) -> np.ndarray:
    """uint8 [H, W, 1 | 3 | 4] from [H, W], [H, W, C] or [C, H, W]; integers span 0 to 255, and floats 0 to 1."""
    pixels = as_array(picture)
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim == 3 and pixels.shape[-1] not in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[-1] not in (1, 3, 4) or not pixels.size:
        raise InputError(
            f"a preview must be a Mesh or one picture with 1, 3 or 4 channels, not {as_array(picture).shape}"
        )
    if pixels.dtype.kind in "fb":
        pixels = np.nan_to_num(pixels.astype(np.float32)).clip(0, 1) * 255 + 0.5
    return pixels.clip(0, 255).astype(np.uint8)


def check_preview(item: Any) -> None:
    """Refuse what could not be written."""
    if not isinstance(item, Mesh):
        as_pixels(item)
    elif as_array(item.vertices).size % 3 or as_array(item.faces).size % 3:
        raise InputError("a Mesh needs vertices [V, 3] and faces [F, 3]")


def write_png(path: Path, picture: Any) -> None:
    """Write anything that `as_pixels` accepts."""
    pixels = as_pixels(picture)
    height, width, channels = pixels.shape
    rows = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))  # each row starts with filter type 0
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, {1: 0, 3: 2, 4: 6}[channels], 0, 0, 0),
        b"IDAT" + zlib.compress(rows.tobytes()),
        b"IEND",
    ]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def write_obj(path: Path, mesh: Mesh) -> None:
    """Write a mesh, with all the digits that its vertices have."""
    vertices = as_array(mesh.vertices).reshape(-1, 3)
    with path.open("w") as file:
        np.savetxt(file, vertices, "v" + (" %.17g" if vertices.dtype == np.float64 else " %.9g") * 3)
        np.savetxt(file, as_array(mesh.faces).reshape(-1, 3) + 1, "f %d %d %d")
