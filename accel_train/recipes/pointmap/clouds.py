"""Showing pointmaps as pictures."""

import torch
from torch import Tensor


def depth_colors(depth: Tensor, valid: Tensor) -> Tensor:
    """[3, N] for normalized depths [N]: yellow up close, blue from twice the mean distance, black if invalid."""
    far = (depth.nan_to_num() / 2).clamp(0, 1)
    return torch.stack([(1.5 - 2 * far).clamp(0, 1), 1 - 0.9 * far, far]) * valid
