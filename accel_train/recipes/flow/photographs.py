"""Textures for generated scenes, cut from a folder of photographs."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import ImageOps
from torch import Tensor

from accel_train.recipes.io.images import find_images, read_image

_SIDE = 256  # of the central square of a photograph, which is also used at a half and a quarter of that
_CACHED = 512  # photographs, at 260 kB each


class Photographs:
    """The images under `folder`, at any depth. Each is read when a scene first needs it."""

    def __init__(self, folder: Path) -> None:
        self.paths = find_images([Path(folder)])
        self.cache: dict[int, list[Tensor]] = {}

    def _sizes(self, index: int) -> list[Tensor]:
        """One photograph as uint8 [3, side, side] in three sizes."""
        if index in self.cache:
            return self.cache[index]
        square = ImageOps.fit(read_image(self.paths[index]), (_SIDE, _SIDE))
        sizes = [torch.from_numpy(np.array(square.reduce(factor))).permute(2, 0, 1) for factor in (1, 2, 4)]
        if len(self.cache) < _CACHED:
            self.cache[index] = sizes
        return sizes

    def paint(self, rng: np.random.Generator, points: np.ndarray, front: np.ndarray, layers: int) -> np.ndarray:
        """Colours [2, H, W, 3] from 0 to 255, where each pixel shows the point x + iy of the layer that is in `front`.

        A layer gets a photograph, which is turned, scaled, recoloured and repeated in mirror image. The frames then get
        their own exposure and noise, as a camera's do.
        """
        images = np.zeros((*front.shape, 3), np.float32)
        for layer in range(layers):
            texture = self._sizes(int(rng.integers(len(self.paths))))[rng.integers(3)]
            pose = np.exp(complex(rng.uniform(-0.5, 0.2), rng.uniform(0, 7))) * 2 / texture.shape[-1]
            where = points[front == layer] * pose + complex(*rng.uniform(-1, 1, 2))
            grid = torch.from_numpy(np.stack([where.real, where.imag], -1)).float()[None, None]
            colors = F.grid_sample(texture[None].float(), grid, padding_mode="reflection", align_corners=False)
            images[front == layer] = colors[0, rng.permutation(3), 0].T.numpy() * rng.uniform(0.7, 1.2, 3)
        exposure = rng.uniform(0.95, 1.05, (2, 1, 1, 1)).astype(np.float32)
        return (exposure * images + rng.uniform(0, 3) * rng.standard_normal(images.shape, np.float32)).clip(0, 255)
