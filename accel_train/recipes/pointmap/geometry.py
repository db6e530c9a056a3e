"""DUSt3R's loss and test metric. Points are [B, N, 3] and `valid` is bool [B, N], with both views along N."""

import torch
from torch import Tensor


def in_camera(points: Tensor, valid: Tensor, pose: Tensor) -> Tensor:
    """World points in the frame of the camera with `pose` [B, 4, 4]. Invalid ones, which may be NaN, become 0."""
    offsets = torch.where(valid[..., None], points - pose[:, None, :3, 3], 0)
    # Not a matrix product, which autocast or TensorFloat-32 would round.
    return (torch.linalg.inv_ex(pose[:, :3, :3]).inverse[:, None] * offsets[:, :, None]).sum(-1)


def normalized(points: Tensor, valid: Tensor) -> Tensor:
    """Each pair's valid points divided by their mean distance from the origin, and 0 for the others."""
    points = torch.where(valid[..., None], points, 0)
    scale = points.norm(dim=-1).sum(1) / valid.sum(1).clamp(min=1)
    return points / scale.clamp(min=1e-8)[:, None, None]


def _centred(points: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """The points with their median depth subtracted, and their median distance from their median."""
    points = torch.where(valid[..., None], points, torch.nan)
    median = points.nanmedian(1, keepdim=True).values
    spread = (points - median).norm(dim=-1).nanmedian(1).values
    return points - median * points.new_tensor([0, 0, 1]), spread[:, None, None]


def invariant_error(points: Tensor, truth: Tensor, valid: Tensor) -> Tensor:
    """Distances [B, N] in the truth's units, once scale and depth are matched by medians. 0 where invalid."""
    (points, spread), (truth, true_spread) = _centred(normalized(points, valid), valid), _centred(truth, valid)
    return torch.where(valid, (points * true_spread / spread.clamp(1e-3, 1e3) - truth).norm(dim=-1), 0)


def flat_plane(intrinsics: Tensor, height: int, width: int) -> Tensor:
    """The points [B, H, W, 3] that a camera would see on a wall at depth 1."""
    rows, columns = (torch.arange(side, device=intrinsics.device) for side in (height, width))
    inverse = torch.linalg.inv(intrinsics.float())[:, None, None]
    return inverse[..., 0] * columns[:, None] + inverse[..., 1] * rows[:, None, None] + inverse[..., 2]
