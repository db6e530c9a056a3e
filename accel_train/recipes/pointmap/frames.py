"""Finding and reading posed RGB-D frames, as 7-Scenes and ScanNet keep them."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from accel_train.errors import InputError, abridged, suggest
from accel_train.recipes.io.folders import files_under
from accel_train.recipes.io.images import is_image
from accel_train.recipes.io.splits import Listed, find_split, read_split
from accel_train.recipes.io.tables import read_table
from accel_train.runtime.console import warn

_KINDS = {
    **dict.fromkeys(["color", "rgb", "image", "images"], "image"),
    **dict.fromkeys(["depth", "depths"], "depth"),
    **dict.fromkeys(["pose", "poses"], "pose"),
}
INTRINSICS = ("intrinsics.txt", "camera-intrinsics.txt", "intrinsic/intrinsic_color.txt", "intrinsic_color.txt")
DEPTH_INTRINSICS = ("intrinsic/intrinsic_depth.txt", "intrinsic_depth.txt")


class Frame(NamedTuple):
    """The files of one frame, in a sequence's folder."""

    image: str
    depth: str
    pose: str


class Shot(NamedTuple):
    """A frame as it was recorded. Without `depth_intrinsics`, the depth covers the image's field of view."""

    image: Image.Image
    depth: np.ndarray
    pose: np.ndarray
    intrinsics: np.ndarray
    depth_intrinsics: np.ndarray | None = None


def find_sequences(root: Path, split: Path | None) -> dict[Path, list[Frame]]:
    """The frames of each sequence under `root`, in order, or only of those that the text file `split` lists."""
    found: dict[Path, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for path in (path for folder in _listed(root, split) for path in files_under(folder)):
        stem, _, infix = path.stem.rpartition(".")
        if stem and infix.lower() in _KINDS:
            folder, kind, name = path.parent, _KINDS[infix.lower()], path.name
        elif path.parent.name.lower() in _KINDS:
            folder, kind, name = path.parent.parent, _KINDS[path.parent.name.lower()], "/".join(path.parts[-2:])
            stem = path.stem
        else:
            continue
        is_readable = path.suffix.lower() == ".txt" if kind == "pose" else is_image(path)
        if is_readable:
            found[folder][stem][kind] = name
    sequences, skipped = {}, []
    for folder, frames in found.items():
        usable = []
        for files in frames.values():
            if len(files) == len(Frame._fields) and np.isfinite(read_pose(folder / files["pose"])).all():
                usable.append(Frame(**files))
            else:
                skipped.append(folder / next(iter(files.values())))
        if usable:
            sequences[folder] = usable
    if skipped:
        warn(f"left out frames that lack an image, a depth or a finite pose: {abridged(skipped, 3)}")
    return sequences


def _listed(root: Path, split: Path | None) -> list[Path]:
    if split is None:
        return [root]
    split = find_split(split, root)
    folders = [_listed_folder(root, split, entry) for entry in read_split(split)]
    if not folders:
        raise InputError(f"{split} is empty. List one folder on each line.")
    return folders


def _listed_folder(root: Path, split: Path, entry: Listed) -> Path:
    names = [entry.verbatim, entry.name]
    if match := re.fullmatch(r"sequence(\d+)", entry.name):  # as 7-Scenes lists them
        names.append(f"seq-{int(match[1]):02}")
    for name in names:
        if os.path.isdir(root / name):  # unlike Path.is_dir, false for a name that a comment makes too long
            return root / name
    known = sorted(path.name for path in root.glob("*/"))
    raise InputError(f"{split}, line {entry.line}: {root} has no folder {entry.name!r}. {suggest(entry.name, known)}")


def _numbers(path: Path) -> np.ndarray:
    return np.array(read_table(path).columns, float).T.ravel()


def read_pose(path: Path) -> np.ndarray:
    """A camera-to-world matrix [4, 4]. ScanNet marks lost tracking with infinities, which are passed on."""
    values = _numbers(path)
    if len(values) not in (12, 16):
        raise InputError(f"{path} has {len(values)} numbers. A pose is a 4×4 or 3×4 camera-to-world matrix.")
    pose = np.append(values, [0, 0, 0, 1])[:16].reshape(4, 4)
    if np.isfinite(pose).all():
        errors = np.append(pose[:3, :3] @ pose[:3, :3].T - np.eye(3), pose[3] - [0, 0, 0, 1])
        if abs(errors).max() > 0.05:
            raise InputError(
                f"{path} is not a rigid pose. Write it row by row, with the translation in the last column."
            )
    return pose


def as_intrinsics(values: np.ndarray, source: object) -> np.ndarray:
    """A camera matrix [3, 3] from the numbers of a 3×3 or 4×4 matrix, or from fx, fy, cx and cy."""
    if len(values) == 4:
        values = np.array([values[0], 0, values[2], 0, values[1], values[3], 0, 0, 1])
    if len(values) == 16:
        values = values.reshape(4, 4)[:3, :3]
    matrix = values.reshape(3, 3) if values.size == 9 else None
    if (
        matrix is None
        or not np.isfinite(matrix).all()
        or matrix.diagonal().min() <= 0
        or (matrix[2] != [0, 0, 1]).any()
    ):
        raise InputError(f"{source} must be the matrix [[fx, 0, cx], [0, fy, cy], [0, 0, 1]] or fx fy cx cy, in pixels")
    return matrix


def find_intrinsics(folder: Path, root: Path, names: tuple[str, ...]) -> np.ndarray | None:
    """The camera matrix in the nearest file with one of these names, from `folder` up to just above `root`."""
    for place in (folder, *folder.parents):
        for path in (place / name for name in names):
            if path.is_file():
                return as_intrinsics(_numbers(path), path)
        if place == root.parent:
            break
    return None
