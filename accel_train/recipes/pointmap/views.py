"""Views: a frame cropped and scaled for the model, with its geometry kept right.

Cameras have OpenCV's axes, poses map camera to world, and integer pixel coordinates are pixel centres.
"""

import random
from typing import Any

import numpy as np
import torch
from PIL import Image

from accel_train.errors import InputError

View = dict[str, Any]


def pixel_grid(height: int, width: int) -> np.ndarray:
    """(column, row, 1) at every pixel, as float64 [H, W, 3]."""
    rows, columns = np.indices((height, width), float)
    return np.stack([columns, rows, np.ones_like(rows)], -1)


def pixel_mapping(box: tuple[float, float, float, float], width: int, height: int) -> np.ndarray:
    """The 3×3 map of pixel coordinates when `box` (left, top, right and bottom edges) is scaled to a new image."""
    x, y = width / (box[2] - box[0]), height / (box[3] - box[1])
    return np.array([[x, 0, (0.5 - box[0]) * x - 0.5], [0, y, (0.5 - box[1]) * y - 0.5], [0, 0, 1]])


def crop(
    image: Image.Image, intrinsics: np.ndarray, size: tuple[int, int], zoom: float = 1.0
) -> tuple[np.ndarray, np.ndarray]:
    """float32 pixels [H, W, 3] of the largest window with the shape of `size`, and their intrinsics.

    `size` is (height, width), and is turned to match the image. The window shrinks by a random factor of up to `zoom`.
    It is centred on the principal point as far as the image allows, since the model is not told where that lies.
    """
    height, width = size[::-1] if (image.height - image.width) * (size[0] - size[1]) < 0 else size
    scale = min(image.width / width, image.height / height) / random.uniform(1, zoom)
    extent = np.minimum(scale * np.array([width, height]), image.size)
    corner = (intrinsics[:2, 2] + 0.5 - extent / 2).clip(0, image.size - extent)
    box = (*corner.tolist(), *np.minimum(corner + extent, image.size).tolist())
    pixels = np.asarray(image.resize((width, height), Image.Resampling.LANCZOS, box), np.float32)
    return pixels, pixel_mapping(box, width, height) @ intrinsics


def resample_depth(depth: np.ndarray, source: np.ndarray, target: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """`depth`, taken with the intrinsics `source`, as seen with `target`. It is never blended, and 0 where unseen."""
    x, y, _ = np.floor(pixel_grid(*shape[:2]) @ (source @ np.linalg.inv(target)).T + 0.5).astype(int).transpose(2, 0, 1)
    inside = (x >= 0) & (x < depth.shape[1]) & (y >= 0) & (y < depth.shape[0])
    return np.where(inside, depth[y * inside, x * inside], 0)


def as_input(pixels: np.ndarray) -> torch.Tensor:
    """[H, W, 3] from 0 to 255, as [3, H, W] from -1 to 1."""
    return torch.from_numpy((pixels.transpose(2, 0, 1) / 127.5 - 1).astype(np.float32, order="C"))


def make_view(
    pixels: np.ndarray, depth: np.ndarray, intrinsics: np.ndarray, pose: np.ndarray, size: tuple[int, int]
) -> View:
    """A view in the original's format. One whose sides are those of `size` swapped is stored transposed."""
    true_shape = depth.shape
    if true_shape != tuple(size):
        pixels, depth, intrinsics = pixels.transpose(1, 0, 2), depth.T, intrinsics[[1, 0, 2]]
    valid = np.isfinite(depth) & (depth > 0)
    depth = np.where(valid, depth, 0)
    points = (pixel_grid(*size) * depth[..., None]) @ (pose[:3, :3] @ np.linalg.inv(intrinsics)).T + pose[:3, 3]
    floats = {"depthmap": depth, "camera_intrinsics": intrinsics, "camera_pose": pose, "pts3d": points}
    return {
        "img": as_input(pixels),
        **{name: torch.from_numpy(value.astype(np.float32, order="C")) for name, value in floats.items()},
        "valid_mask": torch.from_numpy(np.ascontiguousarray(valid)),
        "true_shape": torch.tensor(true_shape, dtype=torch.int32),
    }


def check_size(size: tuple[int, int]) -> None:
    if min(size) < 1:
        raise InputError(f"size must be a positive [height, width], not {list(size)}")
