"""Datasets for I-JEPA. A sample is `image`, normalized float32 [3, size, size], and `label`, which is -1 for none."""

import math
import random
from pathlib import Path
from typing import TypedDict

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from accel_train.errors import InputError
from accel_train.recipes.generated import Generated
from accel_train.recipes.io.images import as_rgb, find_images, read_image
from accel_train.recipes.jepa.arrays import read_arrays

MEAN = np.array([0.485, 0.456, 0.406], np.float32)
STD = np.array([0.229, 0.224, 0.225], np.float32)


class Sample(TypedDict):
    image: Tensor
    label: int


def normalize(pixels: np.ndarray) -> Tensor:
    """[H, W, 3] from 0 to 1, as the model's input."""
    return torch.from_numpy(((pixels - MEAN) / STD).transpose(2, 0, 1).astype(np.float32, order="C"))


def square(image: Image.Image, size: int, crop_scale: tuple[float, float] | None = None) -> Tensor:
    """The central square, or a random crop with `crop_scale` of the area and an aspect of 3/4 to 4/3, normalized."""
    side = min(image.size)
    box = ((image.width - side) / 2, (image.height - side) / 2, (image.width + side) / 2, (image.height + side) / 2)
    for _ in range(10 if crop_scale else 0):
        area = image.width * image.height * random.uniform(*crop_scale or (1, 1))
        aspect = (4 / 3) ** random.uniform(-1, 1)
        width, height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < width <= image.width and 0 < height <= image.height:
            left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
            box = (left, top, left + width, top + height)
            break
    return normalize(np.asarray(image.resize((size, size), Image.Resampling.BILINEAR, box), np.float32) / 255)


def _list_folder(root: Path) -> tuple[np.ndarray, np.ndarray]:
    """The images' paths below `root`, and their labels, which number the folders at the top."""
    names = [path.relative_to(root).as_posix() for path in find_images([root])]
    tops = [name.split("/")[0] if "/" in name else "" for name in names]
    classes = {top: label for label, top in enumerate(sorted(set(tops) - {""}))}
    # Arrays, because loader processes would each end up with a copy of a list of a million paths.
    return np.array(names), np.array([classes.get(top, -1) for top in tops])


class Images(Dataset[Sample]):
    """Images in a folder, an IDX file or an NPZ archive.

    Args:
        root: a folder, whose subfolders are the classes if it has any; or an IDX or NPZ file.
        size: the side of the square that each image becomes.
        crop_scale: for training, the range of a random crop's share of the area. Default: the central square.
        key: the name of the images in an NPZ archive, if it is not `images` or `x`.

    Example:
        >>> import numpy as np
        >>> from accel_train.recipes.jepa import Images
        >>> np.savez("digits.npz", images=np.zeros((2, 28, 28), np.uint8), labels=[7, 3])
        >>> sample = Images("digits.npz", size=32)[0]
        >>> sample["image"].shape, sample["label"]
        (torch.Size([3, 32, 32]), 7)
    """

    def __init__(
        self, root: Path, size: int = 224, crop_scale: tuple[float, float] | None = None, key: str | None = None
    ) -> None:
        if size < 1:
            raise InputError(f"size must be positive, not {size}")
        if crop_scale and not 0 < crop_scale[0] <= crop_scale[1] <= 1:
            raise InputError(f"crop_scale must be [low, high] with 0 < low <= high <= 1, not {list(crop_scale)}")
        self.root, self.size, self.crop_scale = Path(root), size, crop_scale
        self.pixels: np.ndarray | None = None  # of a file
        self.names = np.array([], str)  # of a folder's images
        if self.root.is_file():
            self.pixels, self.labels = read_arrays(self.root, key)
        else:
            self.names, self.labels = _list_folder(self.root)

    def __len__(self) -> int:
        return len(self.labels)

    def sample_name(self, index: int) -> str:
        return str(self.names[index]) if self.pixels is None else f"{self.root.name}[{index}]"

    def __getitem__(self, index: int) -> Sample:
        if self.pixels is None:
            image = read_image(self.root / self.names[index])
        else:
            image = as_rgb(Image.fromarray(self.pixels[index]))
        return {"image": square(image, self.size, self.crop_scale), "label": int(self.labels[index])}


class Patterns(Generated[Sample]):
    """Generated fabrics in eight classes: stripes in four directions, and checks and dots both upright and diagonal.

    Colours, spacing, offset, tilt and noise are random, so no single pixel says anything about the class.

    Args:
        count: how many images there are.
        size: the side of each, in pixels.
        seed: picks the samples. Sets with different seeds share none.

    Example:
        >>> from accel_train.recipes.jepa import Patterns
        >>> Patterns(count=10, size=16)[0]["image"].shape
        torch.Size([3, 16, 16])
    """

    def __init__(self, count: int = 100_000, size: int = 32, seed: int = 0) -> None:
        super().__init__(count, seed)
        self.points = np.indices((size, size), np.float32)

    def __getitem__(self, index: int) -> Sample:
        rng = self.generator(index)
        label = int(rng.integers(8))
        angle = math.pi / 4 * (label % 4) + rng.uniform(-0.15, 0.15)
        frequency = 2 * math.pi / rng.uniform(5, 9)
        y, x = self.points * frequency
        across = np.sin(x * math.cos(angle) + y * math.sin(angle) + rng.uniform(0, 2 * math.pi))
        along = np.sin(y * math.cos(angle) - x * math.sin(angle) + rng.uniform(0, 2 * math.pi))
        if label < 4:  # stripes
            wave = across
        elif label < 6:  # checks
            wave = 2 * across * along
        else:  # dots
            wave = across + along - 0.7
        ink = rng.uniform(0.2, 0.4, 3) * rng.choice([-1, 1])
        pixels = rng.uniform(0.4, 0.6, 3) + np.tanh(2 * wave)[..., None] * ink + rng.normal(0, 0.05, (*x.shape, 3))
        return {"image": normalize(pixels.clip(0, 1)), "label": label}
