"""Users' photographs in, and a scene's files out."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from accel_train.errors import InputError
from accel_train.recipes.io.images import read_image
from accel_train.recipes.io.ply import write_ply
from accel_train.recipes.pointmap import views
from accel_train.recipes.pointmap.alignment import align
from accel_train.runtime.files import write_file


class Photo(NamedTuple):
    path: Path
    pixels: np.ndarray  # [H, W, 3] from 0 to 255, cropped about the centre and scaled for the model
    zoom: float  # the model's pixels for each of the file's


def read_photo(path: Path, size: tuple[int, int]) -> Photo:
    image = read_image(path)
    centred = np.array([[1, 0, (image.width - 1) / 2], [0, 1, (image.height - 1) / 2], [0, 0, 1]])
    pixels, intrinsics = views.crop(image, centred, size)
    return Photo(path, pixels, float(intrinsics[0, 0]))


def write_scene(
    paths: Sequence[Path],
    photos: Sequence[Photo],
    pairs: Mapping[tuple[int, int], Sequence[Tensor]],
    min_confidence: float,
) -> None:
    """Align the pairs, and write the cloud and the cameras. Focal lengths are in the pixels of the files."""
    if not all(each.isfinite().all() for maps in pairs.values() for each in maps):
        raise InputError("the model predicts points that are not finite. Use a checkpoint from before it diverged.")
    highest = max(float(each.max()) for maps in pairs.values() for each in maps[2:])
    if not highest >= min_confidence:
        raise InputError(f"no point has a confidence of {min_confidence}. Set min_confidence below {highest:.3g}.")
    scene = align(pairs)
    points = torch.cat([each.flatten(0, 1) for each in scene.points]).numpy()
    kept = torch.cat([each.flatten() for each in scene.confidence]).numpy() >= min_confidence
    write_ply(paths[0], points[kept], np.concatenate([photo.pixels.reshape(-1, 3) for photo in photos])[kept])
    cameras = [
        json.dumps({"image": str(photo.path), "focal": float(focal) / photo.zoom, "camera_to_world": pose.tolist()})
        for photo, focal, pose in zip(photos, scene.focals, scene.camera_to_world, strict=True)
    ]
    write_file(paths[1], "[\n" + ",\n".join(cameras) + "\n]\n")
