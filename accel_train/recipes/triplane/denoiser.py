"""The diffusion network: a residual U-Net on triplanes that looks at a partial scan, posed images and a category."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_train.errors import InputError
from accel_train.recipes.triplane.geometry import BOUND
from accel_train.recipes.triplane.planes import RolloutConv, conv3x3, stack, unstack, zeroed

LARGEST_ATTENDING = 32  # the images are read at this resolution and below: the cost is cubic in it


class Views(NamedTuple):
    """Posed image features."""

    features: Tensor  # [B, V, width, patches, patches]
    projections: Tensor  # [B, V, 3, 4], to coordinates in which the image spans [-1, 1]
    valid: Tensor  # [B, V]


class Condition(NamedTuple):
    """What is known of a shape, encoded once for all the steps of a sampler."""

    scan: Tensor  # [3B, channels, R, R]
    category: Tensor | None  # [B, embedding]
    views: Views | None

    def only(self, keep: Tensor, keep_views: Tensor | bool = True) -> "Condition":
        """This condition for the samples where `keep` [B] is true, and none for the others."""
        return Condition(
            self.scan * keep[:, None].expand(-1, 3).reshape(-1, 1, 1, 1),
            None if self.category is None else self.category * keep[:, None],
            self.views and self.views._replace(valid=self.views.valid & (keep & keep_views)[:, None]),
        )


def patch_maps(tokens: Tensor) -> Tensor:
    """The square of patches in which tokens [B, V, T, width] end, as [B, V, width, side, side]."""
    side = math.isqrt(tokens.shape[2])
    return tokens[:, :, -side * side :].mT.unflatten(-1, (side, side))


def voxels_of(planes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The three planes, shaped to broadcast to voxels [B, C, z, y, x]."""
    xz, xy, yz = planes.unflatten(0, (-1, 3)).unbind(1)
    return xz[:, :, :, None], xy[:, :, None], yz[..., None]


def onto_planes(voxels: Tensor) -> Tensor:
    """Voxels [B, C, z, y, x], averaged over the axis that each plane lacks."""
    return torch.stack([voxels.mean(3), voxels.mean(2), voxels.mean(4)], 1).flatten(0, 1)


def _activation(width: int) -> nn.Module:
    # Unlike batch norm, this makes no sample depend on the others in its micro-batch.
    return nn.Sequential(nn.GroupNorm(math.gcd(width, max(1, min(32, width // 8))), width), nn.SiLU())


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, embedding: int) -> None:
        super().__init__()
        self.first = nn.Sequential(_activation(inputs), conv3x3(inputs, width))
        self.modulation = nn.Linear(embedding, 2 * width)
        self.activation = _activation(width)
        self.rollout = RolloutConv(width)
        zeroed(self.rollout.conv)
        self.shortcut = nn.Identity() if inputs == width else nn.Conv2d(inputs, width, 1)

    def forward(self, planes: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.modulation(embedding)[..., None, None].chunk(2, 1)
        return self.shortcut(planes) + self.rollout(self.activation(self.first(planes)) * (1 + scale) + shift)


class ViewAttention(nn.Module):
    """Each voxel attends over what the views show at its centre, and the result is averaged back onto the planes."""

    def __init__(self, width: int, view_width: int) -> None:
        super().__init__()
        self.query = nn.Sequential(_activation(width), nn.Conv2d(width, view_width, 1))
        self.out = nn.Conv2d(view_width, width, 1, bias=False)  # so that having no valid view adds exactly nothing

    def forward(self, planes: Tensor, views: Views) -> Tensor:
        size = planes.shape[-1]
        seen, visible = look_up(views, size)
        xz, xy, yz = voxels_of(self.query(planes))
        query = (xz + xy + yz).flatten(2)
        scores = (seen * query[:, None]).sum(2) / math.sqrt(seen.shape[2])
        weights = scores.float().masked_fill(~visible, -1e9).softmax(1) * visible
        voxels = (seen * weights[:, :, None]).sum(1).unflatten(2, (size, size, size))
        return planes + self.out(onto_planes(voxels))


def look_up(views: Views, size: int) -> tuple[Tensor, Tensor]:
    """Each view's features at the voxel centres [B, V, width, size³], and whether it sees them [B, V, size³]."""
    axis = ((torch.arange(size, device=views.valid.device) + 0.5) * 2 / size - 1) * BOUND
    centres = F.pad(torch.cartesian_prod(axis, axis, axis).flip(1), (0, 1), value=1)
    with torch.autocast(centres.device.type, enabled=False):  # half precision would be off by pixels
        projected = centres @ views.projections.mT
    depth = projected[..., 2:]
    grid = projected[..., :2] / torch.where(depth.abs() < 1e-6, 1e-6, depth)
    # A projection is only defined up to its sign, so "in front" is the side that the shape's centre is on.
    visible = views.valid[..., None] & (depth[..., 0] * views.projections[..., 2, 3:] > 0) & (grid.abs() <= 1).all(-1)
    grid = grid.clamp(-1, 1).flatten(0, 1)[:, None]
    seen = F.grid_sample(views.features.flatten(0, 1).float(), grid, padding_mode="border", align_corners=False)
    return seen[:, :, 0].unflatten(0, visible.shape[:2]), visible


class Denoiser(nn.Module):
    """F(x, ln σ / 4, condition) on triplanes [B, channels, 3R, R]. It starts at zero."""

    def __init__(
        self,
        channels: int,
        resolution: int,
        widths: Sequence[int],
        scan_encoder: nn.Module,
        scan_channels: int,
        categories: int,
        image_width: int,
        image_size: int,
    ) -> None:
        super().__init__()
        first, embedding = widths[0], 4 * widths[0]
        self.image_size = image_size
        self.scan_encoder = scan_encoder
        self.category = nn.Linear(categories, embedding, bias=False) if categories else None
        self.image = (
            nn.Sequential(nn.LayerNorm(image_width), nn.Linear(image_width, 2 * first)) if image_width else None
        )
        self.noise = nn.Sequential(nn.Linear(embedding, embedding), nn.SiLU(), nn.Linear(embedding, embedding))
        self.register_buffer("frequencies", torch.logspace(-0.5, 2, embedding // 2), persistent=False)

        self.input = conv3x3(channels, first)
        # The convolutions are shared, so only this tells the planes apart.
        self.position = nn.Parameter(torch.zeros(3, first, resolution, resolution))
        self.down = nn.ModuleList(
            Block(a, b, embedding) for a, b in zip([first + scan_channels, *widths], widths, strict=False)
        )
        self.downsample = nn.ModuleList(nn.Conv2d(width, width, 3, stride=2, padding=1) for width in widths[:-1])
        self.upsample = nn.ModuleList(conv3x3(width, width) for width in widths[:0:-1])
        self.middle = Block(widths[-1], widths[-1], embedding)
        self.up = nn.ModuleList()
        self.attention = nn.ModuleDict()
        for level in reversed(range(len(widths) - 1)):
            self.up.append(Block(widths[level + 1] + widths[level], widths[level], embedding))
            if image_width and resolution >> level <= LARGEST_ATTENDING:
                self.attention[str(resolution >> level)] = ViewAttention(widths[level], 2 * first)
        if image_width and not self.attention:
            raise InputError(f"images need a decoder level of at most {LARGEST_ATTENDING} cells. Add more `widths`.")
        self.output = nn.Sequential(nn.SiLU(), zeroed(conv3x3(first, channels)))

    def no_weight_decay(self) -> list[str]:
        return ["position"]

    def views(self, tokens: Tensor, projections: Tensor, valid: Tensor) -> Views:
        """From tokens [B, V, T, width] that end in a square of patches, and projections to pixels [B, V, 4, 4]."""
        assert self.image is not None
        side, valid = math.isqrt(tokens.shape[2]), valid.bool()
        tokens, projections = (torch.where(valid[..., None, None], x.float(), 0) for x in (tokens, projections))
        features = patch_maps(self.image(tokens[:, :, -side * side :]))
        depth = projections[..., 2:3, :]
        return Views(features, torch.cat([projections[..., :2, :] * (2 / self.image_size) - depth, depth], -2), valid)

    def forward(self, triplanes: Tensor, noise_level: Tensor, condition: Condition) -> Tensor:
        angles = noise_level[:, None] * self.get_buffer("frequencies")
        embedding = self.noise(torch.cat([angles.sin(), angles.cos()], 1))
        if condition.category is not None:
            embedding = embedding + condition.category
        embedding = F.silu(embedding)[:, None].expand(-1, 3, -1).flatten(0, 1)

        planes = (self.input(unstack(triplanes)).unflatten(0, (-1, 3)) + self.position).flatten(0, 1)
        skips = [self.down[0](torch.cat([planes, condition.scan], 1), embedding)]
        for level, downsample in enumerate(self.downsample, 1):
            skips.append(self.down[level](downsample(skips[-1]), embedding))
        planes = self.middle(skips.pop(), embedding)
        for upsample, block in zip(self.upsample, self.up, strict=True):
            planes = block(torch.cat([upsample(F.interpolate(planes, scale_factor=2)), skips.pop()], 1), embedding)
            if condition.views is not None and (size := str(planes.shape[-1])) in self.attention:
                planes = self.attention[size](planes, condition.views)
        return stack(self.output(planes))
