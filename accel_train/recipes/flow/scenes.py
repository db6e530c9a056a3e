"""Generated scenes with exact flow: textured layers that shift, turn and grow in front of a moving background."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from accel_train.errors import InputError
from accel_train.recipes.flow.events import simulate, voxelize
from accel_train.recipes.flow.photographs import Photographs
from accel_train.recipes.flow.samples import SIMULATED, Sample, make_sample
from accel_train.recipes.generated import Generated

_TEXELS = 48


class MovingLayers(Generated[Sample]):
    """A background and two or three blobs, each with its own texture and motion, with flow in both directions.

    Args:
        count: how many scenes there are.
        size: [height, width].
        motion: the background's greatest shift along each axis, in pixels. Blobs add up to 60% of it.
        events: whether to simulate events, which RAFT does not need.
        seed: picks the samples. Sets with different seeds share none.
        textures: a folder of photographs to cut the layers from. Without one, they get random spots.

    Example:
        >>> from accel_train.recipes.flow import MovingLayers
        >>> sample = MovingLayers(count=10, size=(32, 48))[0]
        >>> sample["flow_gt"].shape, sample["event_voxel"].shape
        (torch.Size([2, 32, 48]), torch.Size([10, 32, 48]))
    """

    def __init__(
        self,
        count: int = 100_000,
        size: tuple[int, int] = (64, 64),
        motion: float = 5.0,
        events: bool = True,
        seed: int = 0,
        textures: Path | None = None,
    ) -> None:
        super().__init__(count, seed)
        if min(size) < 1 or not 0 <= motion < 1000:
            raise InputError(f"size must be positive and motion from 0 to 1000, not {list(size)} and {motion}")
        self.size, self.motion, self.events = size, motion, events
        self.photographs = None if textures is None else Photographs(textures)

    def __getitem__(self, index: int) -> Sample:
        # Points are complex numbers, x + iy, so that one product turns and scales.
        rng = self.generator(index)
        height, width = self.size
        pixels = (np.arange(width) + 1j * np.arange(height)[:, None]).astype(np.complex64)
        layers = int(rng.integers(3, 5))

        def draw(x: tuple[float, float], y: tuple[float, float]) -> np.ndarray:
            return (rng.uniform(*x, layers) + 1j * rng.uniform(*y, layers)).astype(np.complex64)[:, None, None]

        centre = draw((0, width), (0, height))
        shift = self.motion * draw((-1, 1), (-1, 1))
        shift[1:] = shift[0] + 0.6 * shift[1:]  # the camera moves everything
        turn = np.exp(draw((-1, 1), (-1, 1)) * min(0.3, 0.5 * self.motion / max(self.size)))
        outline = np.exp(draw((1.3, 2), (0, 7))) / min(self.size)
        power, squash = rng.choice([1, 2, 4], layers), rng.uniform(0.7, 1.4, layers).astype(np.float32)

        # Where each pixel of each frame lies on each layer, and which layer is in front there.
        local = np.stack([pixels - centre, (pixels - centre - shift) / turn], 1)
        front = np.zeros((2, height, width), np.int64)
        for layer in range(1, layers):
            point, n = local[layer] * outline[layer], int(power[layer])
            front[abs(point.real * squash[layer]) ** n + abs(point.imag / squash[layer]) ** n < 1] = layer
        seen = np.take_along_axis(local, front[None], 0)[0]
        forward = seen[0] * turn.ravel()[front[0]] + (centre + shift).ravel()[front[0]] - pixels
        backward = seen[1] + centre.ravel()[front[1]] - pixels

        if self.photographs:
            images = self.photographs.paint(rng, seen, front, layers)
        else:
            images = _paint(rng, seen * np.exp(draw((-2.1, -1.2), (0, 7))).ravel()[front], front, layers)
        flows = [(np.stack([flow.real, flow.imag]), np.ones(self.size, bool)) for flow in (forward, backward)]
        voxels = voxelize(simulate(images, flows[0][0], rng.uniform(0.08, 0.2)), *self.size) if self.events else None
        return make_sample(images, flows, voxels) | ({SIMULATED: torch.tensor(1.0)} if self.events else {})


def _paint(rng: np.random.Generator, texels: np.ndarray, front: np.ndarray, layers: int) -> np.ndarray:
    """Colours [2, H, W, 3] from 0 to 255: each layer's random texture, repeated in mirror image, at `texels`."""
    noise = rng.standard_normal((layers, 4, _TEXELS, _TEXELS), np.float32)
    spots = (
        rng.uniform(0.5, 1.5, (layers, 1, 1, 1)) * noise[:, :1]
        + 0.3 * noise[:, 1:]
        + rng.normal(0, 0.6, (layers, 3, 1, 1))
    )
    atlas = torch.from_numpy(spots).float().permute(1, 0, 2, 3).reshape(1, 3, layers * _TEXELS, _TEXELS)
    last = _TEXELS - 1
    x, y = (abs(axis % (2 * last) - last) for axis in (texels.real, texels.imag))
    grid = np.stack([x / last, (y + _TEXELS * front) / (layers * _TEXELS - 1)], -1).astype(np.float32) * 2 - 1
    colors = F.grid_sample(atlas.expand(2, -1, -1, -1), torch.from_numpy(grid), align_corners=True)
    return (255 * (1.5 * (4 * colors).tanh() + 0.3 * colors).sigmoid()).permute(0, 2, 3, 1).numpy()
