"""Contact sheets for previews."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor


def sheet(rows: Iterable[Iterable[Tensor]]) -> Tensor:
    """Rows of pictures [3, H, W] from 0 to 1, of any sizes, as one picture on white."""
    grid = [[picture.float().cpu() for picture in row] for row in rows]
    height, width = (2 + max(picture.shape[axis] for row in grid for picture in row) for axis in (1, 2))
    padded = [[F.pad(p, (0, width - p.shape[2], 0, height - p.shape[1]), value=1) for p in row] for row in grid]
    return torch.cat([torch.cat(row, 2) for row in padded], 1)
