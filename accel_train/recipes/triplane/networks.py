"""From points to planes, and from planes to occupancy logits."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from accel_train.recipes.triplane.planes import (
    bins,
    cells,
    conv3x3,
    fourier_features,
    plane_coordinates,
    read,
    unstack,
    zeroed,
)

FIRST_LOGVAR = -6.0  # of a new posterior: at a variance of 1, noise drowns the first steps


class ResidualMLP(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(nn.ReLU(), nn.Linear(inputs, width), nn.ReLU(), zeroed(nn.Linear(width, width)))
        self.shortcut = nn.Identity() if inputs == width else nn.Linear(inputs, width, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        return self.shortcut(features) + self.branch(features)


class _OnPoints(nn.Module):
    """The parts in which DisCo's networks differ from ours."""

    block: Callable[[int, int], nn.Module] = ResidualMLP
    coordinates: Callable[[Tensor], Tensor] = staticmethod(plane_coordinates)
    aligns_corners = False


class PointEncoder(_OnPoints):
    """A PointNet that pools within plane cells (Peng et al., 2020): points [B, N, 3] to planes [3B, channels, R, R]."""

    def __init__(self, channels: int, resolution: int, width: int, blocks: int = 5, frequencies: int = 8) -> None:
        super().__init__()
        self.resolution, self.frequencies = resolution, frequencies
        self.fc_pos = nn.Linear(6 * frequencies, 2 * width)
        self.blocks = nn.ModuleList(self.block(2 * width, width) for _ in range(blocks))
        self.fc_c = nn.Linear(width, channels)

    def _pool(self, features: Tensor, cell: Tensor, how: str) -> Tensor:
        features = features[:, None].expand(-1, 3, -1, -1).flatten(0, 1)
        empty = features.new_zeros(len(features), self.resolution**2, features.shape[-1])
        return empty.scatter_reduce(1, cell.expand_as(features), features, how, include_self=False)

    def forward(self, points: Tensor) -> Tensor:
        cell = cells(self.coordinates(points), self.resolution)[..., None]
        features = self.fc_pos(fourier_features(points, self.frequencies))
        for number, block in enumerate(self.blocks):
            if number:
                around = self._pool(features, cell, "amax").gather(1, cell.expand(-1, -1, features.shape[-1]))
                features = torch.cat([features, around.unflatten(0, (-1, 3)).sum(1)], -1)
            features = block(features)
        planes = self._pool(self.fc_c(features).float(), cell, "mean")  # half precision miscounts a crowded cell
        return planes.transpose(1, 2).unflatten(2, (self.resolution, self.resolution))


class VoxelEncoder(nn.Module):
    """Marks the depths at which each cell has a point, and convolves that. Points cost it almost nothing."""

    def __init__(self, channels: int, resolution: int, width: int, depths: int) -> None:
        super().__init__()
        self.resolution, self.depths = resolution, depths
        self.layers = nn.Sequential(conv3x3(2 * depths, width), nn.ReLU(), nn.Conv2d(width, channels, 1))

    def forward(self, points: Tensor) -> Tensor:
        coordinates = plane_coordinates(points)
        voxel = cells(coordinates, self.resolution) * self.depths + bins(coordinates[..., 2], self.depths)
        hit = points.new_zeros(len(voxel), self.resolution**2 * self.depths).scatter_(1, voxel, 1.0)
        hit = hit.unflatten(1, (self.resolution, self.resolution, self.depths))
        passed = hit.cumsum(-1)
        between = (passed > 0) & (passed - hit < passed[..., -1:])  # from a cell's first point to its last
        return self.layers(torch.cat([hit, between.to(hit.dtype)], -1).permute(0, 3, 1, 2))


class Decoder(_OnPoints):
    """`features` runs once for a triplane, and `logits` for any number of queries."""

    def __init__(
        self, channels: int, width: int, blocks: int, frequencies: int, unet: nn.Module | None, depth_basis: bool
    ) -> None:
        super().__init__()
        self.frequencies, self.depth_basis = frequencies, depth_basis
        self.unet = unet or nn.Identity()
        self.fc_p = nn.Linear(6 * frequencies, width)
        self.fc_c = nn.ModuleList(nn.Linear(3 * channels, width) for _ in range(blocks))
        self.blocks = nn.ModuleList(self.block(width, width) for _ in range(blocks))
        self.fc_out = nn.Linear(width, 1)

    def features(self, triplanes: Tensor) -> Tensor:
        return self.unet(unstack(triplanes))

    def logits(self, features: Tensor, points: Tensor) -> Tensor:
        coordinates = self.coordinates(points)
        reads = read(features, coordinates, self.aligns_corners)
        if self.depth_basis:  # a cell's channels are a cosine series of the occupancy along its depth
            orders = torch.arange(reads.shape[1], device=reads.device)[:, None]
            reads = reads * (orders * (torch.pi / 2 * (coordinates[:, None, :, 2] + 1))).cos()
        reads = reads.reshape(len(points), -1, points.shape[1]).transpose(1, 2).contiguous()
        hidden = self.fc_p(fourier_features(points, self.frequencies))
        for project, block in zip(self.fc_c, self.blocks, strict=True):
            hidden = block(hidden + project(reads))
        logits = self.fc_out(hidden.relu())[..., 0]
        return logits + reads.sum(-1) if self.depth_basis else logits
