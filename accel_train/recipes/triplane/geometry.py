"""The frame that shapes live in, and points on their surfaces.

A shape is centred, and its longest side spans [-1, 1]: original = point × scale + loc.
"""

from pathlib import Path

import numpy as np

from accel_train.errors import InputError
from accel_train.mesh import Mesh, sample_cloud

BOUND = 1.1  # queries fill the cube ±BOUND
NEAR_SPREADS = (0.015, 0.06)  # standard deviations of the near queries' distance from the surface


def frame_of(points: np.ndarray, name: Path | str) -> tuple[np.ndarray, float]:
    """The `loc` and `scale` that make these points span [-1, 1]."""
    low, high = points.min(0), points.max(0)
    scale = float((high - low).max() / 2)
    if not 0 < scale < np.inf:
        raise InputError(f"{name} has no size that can be measured: its points span {high - low}")
    return (low + high) / 2, scale


def sample_surface(mesh: Mesh, count: int, rng: np.random.Generator) -> np.ndarray:
    """Points [count, 3] in float32, uniform over the surface."""
    return sample_cloud(mesh, count, rng).points.astype(np.float32)


def near_queries(surface: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One query close to each of these surface points."""
    offsets = rng.normal(size=surface.shape) * rng.choice(NEAR_SPREADS, (len(surface), 1))
    return (surface + offsets).clip(-BOUND, BOUND).astype(np.float32)


def choose(available: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` random indices, with repeats only if there are too few."""
    return np.resize(rng.choice(available, min(count, available), replace=False), count)


def pick(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` of the points, in random order."""
    return points.take(choose(len(points), count, rng), 0)


def partial_scan(surface: np.ndarray, direction: np.ndarray) -> np.ndarray:
    """The surface points that a distant camera in `direction` sees: the nearest in each cell of a depth buffer."""
    axes = np.linalg.svd(direction[None])[2].astype(np.float32)
    depth = surface @ (-direction / np.linalg.norm(direction)).astype(np.float32)
    across = axes[1:] @ surface.T
    across -= across.min(1, keepdims=True)

    def cells(size: float) -> np.ndarray:
        column, row = (across / size).astype(np.int64)
        return row * (column.max() + 1) + column

    # About 16 points to a cell: with fewer, the far side shows through gaps in the near one.
    coarse = float(across.max()) / 16 + 1e-6
    size = coarse * np.sqrt(16 * np.count_nonzero(np.bincount(cells(coarse))) / len(surface))
    cell = cells(size)
    nearest = np.full(cell.max() + 1, np.inf, depth.dtype)
    np.minimum.at(nearest, cell, depth)
    return surface[depth <= nearest[cell] + 1.5 * size]
