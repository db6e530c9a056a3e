"""Triplanes, and the layers that work on them.

A triplane is [B, C, 3R, R]: the planes xz, xy and yz stacked along the height, each with its first axis as columns.
Layers take it *unstacked*, as [3B, C, R, R], so that no convolution or resize leaks from one plane into the next.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_train.recipes.triplane.geometry import BOUND


def unstack(triplanes: Tensor) -> Tensor:
    return triplanes.unflatten(2, (3, -1)).transpose(1, 2).flatten(0, 1)


def stack(planes: Tensor) -> Tensor:
    return planes.unflatten(0, (-1, 3)).transpose(1, 2).flatten(2, 3)


def resize(triplanes: Tensor, resolution: int) -> Tensor:
    """Bilinear, with corners not aligned."""
    if triplanes.shape[-1] == resolution:
        return triplanes
    return stack(F.interpolate(unstack(triplanes), (resolution, resolution), mode="bilinear"))


def plane_coordinates(points: Tensor, bound: float = BOUND) -> Tensor:
    """Points [B, N, 3] as (column, row, depth) of each plane, [3B, N, 3], with the cube spanning [-1, 1]."""
    x, y, z = (points / bound).unbind(-1)
    return torch.stack([torch.stack(axes, -1) for axes in ((x, z, y), (x, y, z), (y, z, x))], 1).flatten(0, 1)


def bins(coordinates: Tensor, count: int) -> Tensor:
    """Which of `count` equal parts of [-1, 1] each value falls in."""
    return ((coordinates + 1) * (count / 2)).long().clamp(0, count - 1)


def cells(coordinates: Tensor, resolution: int) -> Tensor:
    """The row-major cell [3B, N] under each of `plane_coordinates`."""
    return bins(coordinates[..., 1], resolution) * resolution + bins(coordinates[..., 0], resolution)


def read(planes: Tensor, coordinates: Tensor, align_corners: bool = False) -> Tensor:
    """Bilinear reads [3B, C, N] at `plane_coordinates`."""
    grid = coordinates[:, None, :, :2]
    return F.grid_sample(planes.to(grid.dtype), grid, padding_mode="border", align_corners=align_corners)[:, :, 0]


def fourier_features(points: Tensor, frequencies: int) -> Tensor:
    """Sines, then cosines, of 2^j·π·x, axis by axis: [..., 6 × frequencies]."""
    angles = (points[..., None] * (torch.pi * 2.0 ** torch.arange(frequencies, device=points.device))).flatten(-2)
    return torch.cat([angles.sin(), angles.cos()], -1)


def conv3x3(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def zeroed(layer: nn.Conv2d | nn.Linear) -> nn.Module:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def start_for_relu(network: nn.Module) -> None:
    """With torch's default weights, the signal fades over many plain convolutions."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")


def with_profiles(planes: Tensor) -> Tensor:
    """Each plane's channels, then the other two planes' profiles along its columns and along its rows."""
    xz, xy, yz = planes.unflatten(0, (-1, 3)).unbind(1)
    by_column = torch.stack([xy.mean(2), xz.mean(2), xy.mean(3)], 1).flatten(0, 1)[:, :, None]
    by_row = torch.stack([yz.mean(3), yz.mean(2), xz.mean(3)], 1).flatten(0, 1)[:, :, :, None]
    return torch.cat([planes, by_column.expand_as(planes), by_row.expand_as(planes)], 1)


class RolloutConv(nn.Module):
    """Convolves each plane with the other two, averaged over the axis that it lacks (Wang et al., 2023)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = conv3x3(3 * width, width)

    def forward(self, planes: Tensor) -> Tensor:
        return self.conv(with_profiles(planes))


def _stage(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(
        conv3x3(inputs, width), nn.ReLU(), RolloutConv(width), nn.ReLU(), conv3x3(width, width), nn.ReLU()
    )


class UNet(nn.Module):
    """`depth` levels, whose width doubles from `base`, with a roll-out convolution in every stage."""

    def __init__(self, inputs: int, outputs: int, base: int, depth: int) -> None:
        super().__init__()
        widths = [base * 2**level for level in range(depth)]
        self.down = nn.ModuleList(map(_stage, [inputs, *widths], widths))
        self.upsample = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.up = nn.ModuleList(_stage(2 * width, width) for width in widths[-2::-1])
        self.out = nn.Conv2d(base, outputs, 1)
        start_for_relu(self)

    def forward(self, planes: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for stage in self.down:
            skips.append(stage(F.max_pool2d(skips[-1], 2) if skips else planes))
        planes = skips.pop()
        for upsample, stage in zip(self.upsample, self.up, strict=True):
            planes = stage(torch.cat([upsample(planes), skips.pop()], 1))
        return self.out(planes)
