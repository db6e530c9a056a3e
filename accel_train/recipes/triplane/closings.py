"""A triplane whose first channels are depths, so that a wall can be far thinner than a cell.

Seen along an axis, a cloud gives two depth maps: how far its points reach in each direction. A morphological closing
fills the gaps between the points, and the solid between all six maps is a guess at the shape. A small radius leaves
holes and a large one fills hollows, so the planes hold the maps of several. Their other channels are learned, and say
where to trust which, and what to add or carve away.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_train.errors import InputError
from accel_train.recipes.triplane.networks import FIRST_LOGVAR, ResidualMLP
from accel_train.recipes.triplane.planes import bins, cells, conv3x3, plane_coordinates, read, unstack, zeroed

STRIDE = 3  # plane cells to a voxel of the U-Net
ORDERS = 4  # terms of the cosine series that a learned field has along a plane's depth
_LOGIT_GAIN = 4
_USUAL_POINTS = 2048
_DETAIL_INPUTS = 7  # of a point's features, which are pooled in the planes' cells too
_FIRST_DEPTH_LOGVAR = -14.0  # far less noise than a thin wall is thick


def closed_depths(points: Tensor, resolution: int, radii: Sequence[int]) -> Tensor:
    """From points [B, N, 3], planes [3B, 2K, R, R]: the largest depth for each radius, then the largest negated one.

    The cube spans [-1, 1], and a cell that holds nothing has -1 in both.
    """
    coordinates = plane_coordinates(points)
    depths = torch.stack([coordinates[..., 2], -coordinates[..., 2]], 1)
    maps = depths.new_full((len(depths), 2, resolution**2), -1)
    maps = maps.scatter_reduce(2, cells(coordinates, resolution)[:, None].expand_as(depths), depths, "amax")
    maps = maps.unflatten(2, (resolution, resolution))
    closed = [-_largest_within(-_largest_within(F.pad(maps, [2 * r] * 4, value=-1), r), r) for r in radii]
    return torch.stack(closed, 2).flatten(1, 2)


def _largest_within(maps: Tensor, radius: int) -> Tensor:
    """Max pooling with a stride of 1 and no padding. Doubling the window is many times faster on a CPU."""
    for axis in (-1, -2):
        window = 1
        while shift := min(window, 2 * radius + 1 - window):
            length = maps.shape[axis] - shift
            maps, window = torch.maximum(maps.narrow(axis, 0, length), maps.narrow(axis, shift, length)), window + shift
    return maps


def margins(depths: Tensor, coordinates: Tensor) -> Tensor:
    """How far each of `plane_coordinates` lies within each map: [B, 3 planes, 2 directions, K, N]."""
    index = cells(coordinates, depths.shape[-1])[:, None].expand(-1, depths.shape[1], -1)
    forward, backward = depths.flatten(2).gather(2, index).chunk(2, 1)
    depth = coordinates[:, None, :, 2]
    return torch.stack([forward - depth, backward + depth], 1).unflatten(0, (-1, 3))


def _solids(depths: Tensor) -> Tensor:
    """Roughly the share of each cell [B, K, z, y, x] that lies between the six maps."""
    size = depths.shape[-1]
    centres = torch.arange(size, device=depths.device) - (size - 1) / 2
    outside = []
    for maps, axis in zip((depths * (size / 2)).unflatten(0, (-1, 3)).unbind(1), (3, 2, 4), strict=True):
        forward, backward = maps.unsqueeze(axis).chunk(2, 1)
        offsets = (forward - backward) / 2 - centres.view(size, *[1] * (4 - axis))
        outside.append(offsets.abs_().sub_((forward + backward + 1) / 2))
    return outside[0].clamp_(min=outside[1]).clamp_(min=outside[2]).neg_().clamp_(0, 1)


def _pooled(features: Tensor, index: Tensor, size: int) -> Tensor:
    """The means [B, size, C + 1] of features [B, N, C] and of 1 by index [B, N], times the root of the density."""
    features = F.pad(features.float(), (0, 1), value=1)
    sums = features.new_zeros(len(features), size, features.shape[-1])
    sums = sums.scatter_add(1, index[..., None].expand_as(features), features)
    return sums / (sums[..., -1:].detach().clamp(min=1) * (index.shape[1] / _USUAL_POINTS)).sqrt()


def _placing(within: Tensor) -> Tensor:
    """From `margins`, [B, 5K, N]: how deep in each solid a point is, at three scales, and how thick it is there."""
    inside, thickness = within.amin((1, 2)), within.sum(2).amin(1)
    return torch.cat([200 * inside, 50 * inside, 10 * inside, 20 * thickness, 3 * thickness], 1).tanh()


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv3d(width, width, 3, padding=1)

    def forward(self, voxels: Tensor) -> Tensor:
        return voxels + self.conv(voxels.relu())


class _Levels(nn.Module):
    """Adds what the coarser levels of a 3D U-Net make of the voxels."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        outer, inner, *deeper = widths
        self.layers = nn.Sequential(
            *(nn.ReLU(), nn.Conv3d(outer, inner, 2, 2), _Residual(inner)),
            *([_Levels(widths[1:])] if deeper else []),
            *(_Residual(inner), nn.GroupNorm(1, inner), nn.ReLU(), nn.ConvTranspose3d(inner, outer, 2, 2)),
        )

    def forward(self, voxels: Tensor) -> Tensor:
        return voxels + self.layers(voxels)


class ClosingEncoder(nn.Module):
    """Points [B, N, 3] to a posterior [3B, 2 × channels, R, R].

    Its mean is the closed depths, and then the fields of a 3D U-Net. Each channel has one learned variance.
    """

    def __init__(self, channels: int, resolution: int, radii: Sequence[int], width: int, depth: int) -> None:
        super().__init__()
        self.resolution, self.radii = resolution, list(radii)
        learned = channels - 2 * len(radii)
        if not radii or not all(0 <= radius <= resolution for radius in radii):
            raise InputError(f"radii must list numbers of cells from 0 to the resolution, not {list(radii)}")
        if learned % ORDERS or learned < ORDERS * (len(radii) + 1):
            usable = 2 * len(radii) + ORDERS * (len(radii) + 1)
            raise InputError(f"with {len(radii)} radii, channels must be {usable} plus a multiple of {ORDERS}")
        if depth < 2 or width <= _DETAIL_INPUTS or resolution % (STRIDE * 2 ** (depth - 1)):
            raise InputError(
                f"encoder closings needs a unet_depth of 2 or more, a unet_width above {_DETAIL_INPUTS}, and a "
                f"resolution that is a multiple of {STRIDE} x 2^(unet_depth - 1)"
            )
        self.logvar = nn.Parameter(torch.tensor([_FIRST_DEPTH_LOGVAR] * 2 * len(radii) + [FIRST_LOGVAR] * learned))
        self.stem = nn.Linear(STRIDE**3 * len(radii), width)
        self.pointnet = nn.Sequential(nn.Linear(5 * len(radii) + 3, width), nn.ReLU(), nn.Linear(width, width - 1))
        self.detail = nn.Sequential(conv3x3(learned + _DETAIL_INPUTS + 1, 16), nn.ReLU(), zeroed(conv3x3(16, learned)))
        widths = [width + level * width // 2 for level in range(depth)]
        self.unet = nn.Sequential(_Levels(widths), _Residual(width), nn.ReLU())
        self.fields = nn.Linear(width, learned // ORDERS)
        size = resolution // STRIDE
        cosines = ((torch.arange(size)[:, None] + 0.5) * (torch.pi / size) * torch.arange(ORDERS)).cos()
        self.register_buffer("to_series", cosines / cosines.square().sum(0), persistent=False)

    def forward(self, points: Tensor) -> Tensor:
        size, depths = self.resolution // STRIDE, closed_depths(points, self.resolution, self.radii)
        coordinates = plane_coordinates(points)
        xyz = coordinates[1::3]
        offsets = ((xyz + 1) * (size / 2)).frac() * 2 - 1
        features = self.pointnet(torch.cat([_placing(margins(depths, coordinates)).mT, offsets], 2))
        voxels = _pooled(features, bins(xyz[..., 2], size) * size**2 + cells(xyz, size), size**3)
        blocks = _solids(depths).view(len(points), -1, *[size, STRIDE] * 3).permute(0, 2, 4, 6, 1, 3, 5, 7).flatten(4)
        voxels = voxels.unflatten(1, [size] * 3) + self.stem(blocks)
        fields = self.fields(self.unet(voxels.movedim(4, 1)).movedim(1, 4)).movedim(4, 1)
        columns = torch.stack([fields.movedim(3, 4), fields.movedim(2, 4), fields], 1).flatten(0, 1)  # depth comes last
        series = (columns @ self.get_buffer("to_series")).movedim(4, 2).flatten(1, 2)
        series = series.contiguous(memory_format=torch.channels_last)
        series = F.interpolate(series, scale_factor=STRIDE, mode="bilinear")
        for_planes = features[:, None, :, :_DETAIL_INPUTS].expand(-1, 3, -1, -1).flatten(0, 1)
        seen = _pooled(for_planes, cells(coordinates, self.resolution), self.resolution**2)
        seen = seen.unflatten(1, depths.shape[2:]).movedim(3, 1)
        mean = torch.cat([depths, series + self.detail(torch.cat([series, seen], 1))], 1)
        return torch.cat([mean, self.logvar[:, None, None].expand_as(mean)], 1)


class ClosingDecoder(nn.Module):
    """A vote of the closed solids. `features` runs once for a triplane, and `logits` for any number of queries."""

    def __init__(self, channels: int, closings: int, width: int, blocks: int) -> None:
        super().__init__()
        self.closings = closings
        self.fc_c = nn.Linear(3 * (channels - 2 * closings) + 5 * closings, width)
        self.blocks = nn.Sequential(*(ResidualMLP(width, width) for _ in range(blocks)))
        self.fc_out = nn.Linear(width, closings + 1)

    def features(self, triplanes: Tensor) -> Tensor:
        return unstack(triplanes)

    def logits(self, features: Tensor, points: Tensor) -> Tensor:
        coordinates, count = plane_coordinates(points), self.closings
        placing = _placing(margins(features[:, : 2 * count], coordinates))
        orders = torch.arange(ORDERS, device=points.device)[:, None]
        series = read(features[:, 2 * count :], coordinates).unflatten(1, (-1, ORDERS))
        terms = series * (orders * (torch.pi / 2 * (coordinates[:, None, None, :, 2] + 1))).cos()
        hidden = self.fc_c(torch.cat([terms.reshape(len(points), -1, points.shape[1]), placing], 1).mT)
        fields = terms[:, : count + 1].sum(2).unflatten(0, (-1, 3)).sum(1)
        weights = self.fc_out(self.blocks(hidden).relu()).mT + fields
        return _LOGIT_GAIN * ((placing[:, :count] * (weights[:, :count] + 1 / count)).sum(1) + weights[:, count])
