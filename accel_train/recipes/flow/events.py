"""Event streams: simulating them, and binning them into voxels."""

import numpy as np
import torch
import torch.nn.functional as F

from accel_train.recipes.colors import LUMA
from accel_train.recipes.io.events import Events

BINS = 5


def voxelize(events: Events, height: int, width: int) -> np.ndarray:
    """float32 [2 * BINS, H, W], rises first: each event is shared between the two bins nearest to its time.

    Reversing the channels gives the voxels of the stream played backwards, in which every rise is a fall.
    """
    x, y, t, p = events
    if not len(t):
        return np.zeros((2 * BINS, height, width), np.float32)
    # Subtracted before any rounding: floats cannot tell nanoseconds since 1970 apart.
    t = t.astype(np.float64 if t.dtype.kind == "f" else np.int64)
    elapsed = (t - t.min()).astype(np.float64)
    position = (BINS - 1) * elapsed / (elapsed.max() or 1)
    earlier = np.minimum(position.astype(np.int64), BINS - 2)
    cells = ((earlier + BINS * (p <= 0)) * height + y.astype(np.int64)) * width + x.astype(np.int64)
    share, size = position - earlier, 2 * BINS * height * width
    voxels = np.bincount(cells, 1 - share, size) + np.bincount(cells + height * width, share, size)
    return voxels.astype(np.float32).reshape(-1, height, width)


def simulate(images: np.ndarray, flow: np.ndarray, threshold: float) -> Events:
    """The events of an ideal sensor between two `images` [2, H, W, 3], from 0 to 255, with times from 0 to 1.

    Frames in between blend both images, moved along `flow` [2, H, W]. A pixel fires whenever its log brightness
    has moved by `threshold` since it last fired (Gehrig et al., 2020).
    """
    height, width = flow.shape[1:]
    steps = int(np.clip(np.ceil(abs(flow).max()), BINS - 1, 32))
    grey = torch.from_numpy(images @ LUMA).float()[:, None]
    to_unit = torch.tensor([2 / width, 2 / height])
    still = F.affine_grid(torch.eye(2, 3)[None], [1, 1, height, width], align_corners=False)
    motion = torch.from_numpy(flow).permute(1, 2, 0) * to_unit

    def log_brightness(time: float) -> np.ndarray:
        grids = torch.cat([still - time * motion, still + (1 - time) * motion])
        first, second = F.grid_sample(grey, grids, padding_mode="border", align_corners=False).numpy()
        return np.log((1 - time) * first + time * second + 5).ravel() / threshold  # 5 keeps black from flickering

    level = before = log_brightness(0)
    found = []
    for step in range(steps):
        after = log_brightness((step + 1) / steps)
        crossings = np.trunc(after - level)
        firing = crossings.nonzero()[0]
        counts = abs(crossings[firing]).astype(np.int64)
        pixels = firing.repeat(counts)
        signs = np.sign(crossings[pixels])
        crossed = level[pixels] + signs * (np.arange(len(pixels)) - (counts.cumsum() - counts).repeat(counts) + 1)
        fraction = abs(crossed - before[pixels]) / abs(after - before)[pixels].clip(1e-9)
        found.append((pixels, (step + fraction.clip(0, 1)) / steps, signs))
        level, before = level + crossings, after
    pixels, t, p = map(np.concatenate, zip(*found, strict=True))
    return Events(pixels % width, pixels // width, t, p)
