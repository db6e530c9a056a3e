"""Flow's loss, metrics and colours. Flow is [B, 2, H, W], and masks are [B, H, W]."""

import math

import torch
from torch import Tensor

from accel_train.mean import Mean

# Middlebury's wheel (Baker et al., 2011): six colours, and the steps from each to the next.
_WHEEL = (((1, 0, 0), 15), ((1, 1, 0), 6), ((0, 1, 0), 4), ((0, 1, 1), 11), ((0, 0, 1), 13), ((1, 0, 1), 6))


def length(flow: Tensor) -> Tensor:
    return torch.hypot(*flow.unbind(-3))


def known(truth: Tensor, flags: Tensor, limit: float = 1e9) -> tuple[Tensor, Tensor]:
    """The true flow with 0 where it is invalid, and where it is valid: flagged from 0.5, and shorter than `limit`."""
    valid = (flags.reshape_as(truth[:, 0]) >= 0.5) & (length(truth.float()) < limit)
    return torch.where(valid[:, None], truth.float(), 0), valid


def sequence_loss(flows: Tensor, truth: Tensor, valid: Tensor, gamma: float) -> Tensor:
    """The L1 errors of `flows` [K, B, 2, H, W], later ones weighted more. Invalid pixels count as errors of 0."""
    weights = gamma ** torch.arange(len(flows) - 1, -1, -1, device=flows.device)
    return (weights * ((flows - truth).abs() * valid[:, None]).mean((1, 2, 3, 4))).sum()


def masked_mean(values: Tensor, mask: Tensor, by_frame: bool = False) -> Mean:
    """Over all pixels, or `by_frame` over the means of the frames that have any."""
    values = torch.where(mask, values, 0)
    if not by_frame:
        return Mean(values.sum(), mask.sum())
    pixels = mask.sum((1, 2))
    return Mean((values.sum((1, 2)) / pixels.clamp(min=1)).sum(), pixels.count_nonzero())


def flow_scores(flow: Tensor, truth: Tensor, mask: Tensor, by_frame: bool = False) -> dict[str, Mean]:
    """The endpoint error, the shares below 1, 3 and 5 px, outliers in percent, and the error of zero flow."""
    error, distance = length(flow - truth), length(truth)
    values = {
        "epe": error,
        "epe_baseline": distance,
        **{f"{limit}px": error < limit for limit in (1, 3, 5)},
        "ol": 100 * (error > 3),
        "F1": 100 * ((error > 3) & (error > 0.05 * distance)),
    }
    return {name: masked_mean(value, mask, by_frame) for name, value in values.items()}


def one_vector_error(truth: Tensor, mask: Tensor, by_frame: bool = False) -> Mean:
    """The endpoint error of one vector for each sample: the median of each component of its true flow within `mask`."""
    median = torch.where(mask[:, None], truth, torch.nan).flatten(2).nanquantile(0.5, dim=2)
    return masked_mean(length(truth - median[..., None, None]), mask, by_frame)


def flow_colors(flow: Tensor, longest: float) -> Tensor:
    """[3, H, W] for flow [2, H, W]: the direction as hue, fading from full colour at `longest` to white at rest."""
    corners = torch.tensor([color for color, _ in _WHEEL], dtype=torch.float32)
    wheel = torch.cat(
        [
            start.lerp(end, torch.arange(steps)[:, None] / steps)
            for start, end, (_, steps) in zip(corners, corners.roll(-1, 0), _WHEEL, strict=True)
        ]
    )
    flow = flow.float().cpu().nan_to_num()
    position = torch.atan2(flow[1], flow[0]) % math.tau / math.tau * (len(wheel) - 1)
    hue = wheel[position.long()].lerp(wheel.roll(-1, 0)[position.long()], position.frac()[..., None])
    return 1 - (length(flow) / max(longest, 1e-6)).clamp(max=1) * (1 - hue.permute(2, 0, 1))


def event_colors(voxels: Tensor) -> Tensor:
    """[3, H, W] for voxels [C, H, W]: red for rises and blue for falls, on white."""
    rises, falls = ((half.sum(0) / 3).tanh() for half in voxels.float().chunk(2))
    return torch.stack([1 - falls, 1 - torch.maximum(rises, falls), 1 - rises])
