"""Images and labels that come as arrays: IDX files, such as MNIST's, and NPZ archives."""

from pathlib import Path

import numpy as np

from accel_train.errors import InputError
from accel_train.recipes.io.arrays import list_npz, read_npz
from accel_train.recipes.io.idx import MAX_BYTES, read_idx


def _read_idx_pair(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    labels = path.with_name(path.name.replace("images", "labels").replace("idx3", "idx1").replace("idx4", "idx1"))
    return read_idx(path), read_idx(labels) if labels != path and labels.exists() else None


def _read_npz_pair(path: Path, key: str | None) -> tuple[np.ndarray, np.ndarray | None]:
    names = list(list_npz(path, max_bytes=MAX_BYTES))
    if not key:
        usual = [name for name in ("images", "x", "X") if name in names]
        key = usual[0] if usual else None
    if not key and len(names) == 1:
        key = names[0]
    if key is None or key not in names:
        raise InputError(f"{path} holds the arrays {names}. Set the dataset's `key` to the one with the images.")
    partners = (key.replace("images", "labels"), "y" + key[1:], "labels", "y")
    label_key = next((name for name in partners if name != key and name in names), None)
    if label_key is None:
        return read_npz(path, key, max_bytes=MAX_BYTES)[key], None
    arrays = read_npz(path, key, label_key, any_dtype=[label_key], max_bytes=MAX_BYTES)
    return arrays[key], arrays[label_key]


def read_arrays(path: Path, key: str | None) -> tuple[np.ndarray, np.ndarray]:
    """uint8 images [N, H, W] or [N, H, W, 3 | 4], and their int64 labels [N], which are -1 where there are none."""
    images, labels = _read_npz_pair(path, key) if path.suffix.lower() == ".npz" else _read_idx_pair(path)
    images = _as_images(images, path)
    if labels is None:
        return images, np.full(len(images), -1)
    if labels.size != len(images):
        raise InputError(f"{path} has {len(images)} images but labels of shape {labels.shape}. Give one for each.")
    labels = labels.ravel()
    if labels.dtype.kind not in "iu":
        _, labels = np.unique(labels, return_inverse=True)
    return images, labels.astype(np.int64)


def _as_images(array: np.ndarray, path: Path) -> np.ndarray:
    if array.ndim == 4 and array.shape[3] not in (1, 3, 4):
        array = array.transpose(0, 2, 3, 1)
    if (
        array.ndim < 3
        or array.shape[3:] not in ((), (1,), (3,), (4,))
        or not array.size
        or array.dtype.kind not in "buif"
    ):
        raise InputError(
            f"{path} must hold numbers as [N, H, W], [N, H, W, C] or [N, C, H, W], with 1, 3 or 4 channels"
        )
    if array.dtype != np.uint8:
        low, high = array.min(), array.max()
        if array.dtype.name == "uint16" and high > 255:
            white = 65535
        elif high <= 1:
            white = 1
        else:
            white = 255
        if not 0 <= low <= high <= white:
            raise InputError(f"{path} has pixels from {low} to {high}. Scale them to 0 to 1, or to 0 to 255.")
        array = (array * np.float32(255 / white)).round().astype(np.uint8)
    return array[..., 0] if array.shape[3:] == (1,) else array
