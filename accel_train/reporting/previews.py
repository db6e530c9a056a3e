"""Writing what `Task.preview` returns: pictures as PNG and meshes as OBJ. `Trainer.log` may add text."""

import itertools
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from accel_train.errors import InputError
from accel_train.mesh import Mesh, as_array
from accel_train.runtime.files import write_file, writing

MAX_GRID_PICTURES = 64
_CHANNELS = (1, 3, 4)
_MAX_NAME_BYTES = 200


def as_pixels(preview: Any) -> np.ndarray:
    """uint8 [H, W, 1 | 3 | 4] from one picture, or from a batch or list of them, which becomes a grid."""
    if isinstance(preview, list | tuple) and preview and all(getattr(each, "ndim", 0) >= 2 for each in preview):
        return _grid(preview)
    pixels = as_array(preview)
    is_grey_batch = pixels.ndim == 3 and pixels.shape[0] not in _CHANNELS and pixels.shape[-1] not in _CHANNELS
    return _grid(pixels) if (pixels.ndim == 4 or is_grey_batch) and pixels.size else _one_picture(pixels)


def as_rgb(preview: Any) -> np.ndarray:
    """uint8 [H, W, 3], with white behind what is transparent."""
    from PIL import Image

    pixels = as_pixels(preview)
    if pixels.shape[-1] != 4:
        return pixels.repeat(3 // pixels.shape[-1], axis=-1)
    picture = Image.fromarray(pixels)
    return np.array(Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB"))


def _grid(batch: Any) -> np.ndarray:
    """About as many rows as columns, with a white line between the pictures."""
    pictures = list(map(_one_picture, batch[:MAX_GRID_PICTURES]))
    height, width, channels = np.max([picture.shape for picture in pictures], axis=0)
    columns = math.ceil(math.sqrt(len(pictures)))
    rows = math.ceil(len(pictures) / columns)
    grid = np.full((rows * (height + 1) - 1, columns * (width + 1) - 1, channels), 255, np.uint8)
    for number, picture in enumerate(pictures):
        top, left = number // columns * (height + 1), number % columns * (width + 1)
        cell = grid[top : top + picture.shape[0], left : left + picture.shape[1]]
        cell[..., : max(picture.shape[2], 3)] = picture
    return grid


def _one_picture(picture: Any) -> np.ndarray:
    """From [H, W], [H, W, C] or [C, H, W]. Integers span 0 to 255, and floats 0 to 1."""
    pixels = as_array(picture)
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim == 3 and pixels.shape[-1] not in _CHANNELS:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[-1] not in _CHANNELS or not pixels.size:
        raise InputError(
            f"a preview must be a Mesh, or pictures with 1, 3 or 4 channels, not {as_array(picture).shape}"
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


def write_previews(folder: Path, lead: str, previews: Mapping[str, Any]) -> dict[str, Path]:
    """Each in a file of its own, whose name starts with `lead`. Names that would give the same file are numbered."""
    files, taken = {}, set()
    for name, item in previews.items():
        suffix, write = next((how for kind, how in _WRITERS.items() if isinstance(item, kind)), (".png", write_png))
        plain = re.sub(r"[^\w.-]+", "-", name.removeprefix("val/")).encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
        endings = itertools.chain([suffix], (f"-{number}{suffix}" for number in itertools.count(2)))
        file = next(plain + ending for ending in endings if (plain + ending).casefold() not in taken)
        taken.add(file.casefold())  # as some file systems do
        files[name] = folder / f"{lead}-{file}"
        write(files[name], item)
    return files


def write_png(path: Path, picture: Any) -> None:
    """Write anything that `as_pixels` accepts."""
    from PIL import Image

    pixels = as_pixels(picture)
    with writing(path) as staging:
        Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).save(staging, "PNG")


def write_obj(path: Path, mesh: Mesh) -> None:
    """Write a mesh, with all the digits that its vertices have."""
    vertices = as_array(mesh.vertices).reshape(-1, 3)
    with writing(path) as staging, staging.open("w") as file:
        np.savetxt(file, vertices, "v" + (" %.17g" if vertices.dtype == np.float64 else " %.9g") * 3)
        np.savetxt(file, as_array(mesh.faces).reshape(-1, 3) + 1, "f %d %d %d")


_WRITERS: dict[type, tuple[str, Callable[[Path, Any], None]]] = {Mesh: (".obj", write_obj), str: (".txt", write_file)}
