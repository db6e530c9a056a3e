"""Showing pointmaps: as a PLY file, and as pictures."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor


def write_ply(path: Path, points: np.ndarray, colors: np.ndarray) -> None:
    """Write `points` [N, 3] with `colors` [N, 3] from 0 to 255, in binary."""
    vertices = np.empty(len(points), [("point", "<f4", 3), ("color", "u1", 3)])
    vertices["point"], vertices["color"] = points, colors.round()
    header = [
        "ply",
        "format binary_little_endian 1.0",
        f"element vertex {len(points)}",
        *(f"property float {axis}" for axis in "xyz"),
        *(f"property uchar {channel}" for channel in ("red", "green", "blue")),
        "end_header\n",
    ]
    path.write_bytes("\n".join(header).encode() + vertices.tobytes())


def depth_colors(depth: Tensor, valid: Tensor) -> Tensor:
    """[3, N] for normalized depths [N]: yellow up close, blue from twice the mean distance, black if invalid."""
    far = (depth.nan_to_num() / 2).clamp(0, 1)
    return torch.stack([(1.5 - 2 * far).clamp(0, 1), 1 - 0.9 * far, far]) * valid
