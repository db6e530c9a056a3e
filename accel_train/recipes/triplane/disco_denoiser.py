"""DisCo's diffusion network (Liu et al., 2024), under the names that its checkpoints use."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_train.errors import InputError
from accel_train.recipes.triplane.denoiser import Condition, Views, onto_planes, patch_maps, voxels_of
from accel_train.recipes.triplane.disco_vae import BOUND, PointEmbedder, PointEncoder, RolloutConv, UNet
from accel_train.recipes.triplane.planes import conv3x3, stack, unstack, zeroed

_EMBEDDING, _HEADS = 256, 8
_POINT_WIDTH, _POINT_BLOCKS = 128, 5
_PATCHES = 16 * 16  # of an image in the published model


def _angles(positions: Tensor, width: int) -> Tensor:
    """[N, width / 2], for a sinusoidal code of that width."""
    return positions[:, None] * (torch.arange(0, width, 2, device=positions.device) * (-math.log(1e4) / width)).exp()


def _with_positions(values: Tensor) -> Tensor:
    """Values [..., N, width] plus a code of each one's number."""
    angles = _angles(torch.arange(values.shape[-2], device=values.device), values.shape[-1])
    return values + torch.stack([angles.sin(), angles.cos()], -1).flatten(1)


def _activated(width: int, layer: nn.Module) -> nn.Module:
    return nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(), layer)


class _ImageSampler(nn.Module):
    """Each node of a grid attends over what the views show there, and the result is averaged back onto the planes."""

    def __init__(self, width: int, image_width: int) -> None:
        super().__init__()
        if width % _HEADS:
            raise InputError(f"DisCo's image attention has {_HEADS} heads, which must divide its width, not {width}")
        self.k, self.q, self.v = (nn.Linear(inputs, width) for inputs in (image_width, 3 * width, image_width))
        # Only its weights are used: CUDA's attention kernels do not take a batch of every node.
        self.cross_attn = nn.MultiheadAttention(width, _HEADS)
        self.proj_out = nn.Linear(width, width)

    def _projected(self, values: Tensor, part: int) -> Tensor:
        """Queries (0), keys (1) or values (2) [..., N, width] with their position code, as attention takes them."""
        weight, bias = self.cross_attn.in_proj_weight.chunk(3)[part], self.cross_attn.in_proj_bias.chunk(3)[part]
        return F.linear(_with_positions(values), weight, bias)

    def forward(self, triplanes: Tensor, views: Views) -> Tensor:
        size = triplanes.shape[-1]
        nodes = torch.cat(torch.broadcast_tensors(*voxels_of(unstack(triplanes))), 1)
        query = self._projected(self.q(nodes.permute(0, 4, 3, 2, 1).flatten(1, 3)), 0).mT  # in the order x, y, z
        tokens = torch.where(views.valid[..., None, None], views.features.flatten(3).mT, 0)
        # Projecting the patches before they are read gives the same as projecting every read, at less cost.
        maps = patch_maps(torch.cat([self._projected(self.k(tokens), 1), self._projected(self.v(tokens), 2)], -1))
        grid = _node_pixels(views.projections, size).flatten(0, 1)[:, None]
        seen = F.grid_sample(maps.flatten(0, 1).float(), grid, padding_mode="border", align_corners=True)
        keys, values = seen.reshape(*maps.shape[:2], 2, _HEADS, -1, size**3).unbind(2)
        scores = (keys * query.unflatten(1, (_HEADS, -1))[:, None]).sum(3, keepdim=True) / math.sqrt(keys.shape[3])
        attended = (scores.softmax(1) * values).sum(1).flatten(1, 2)
        planes = onto_planes(attended.unflatten(2, (size, size, size)).transpose(2, 4))
        return self.proj_out(self.cross_attn.out_proj(stack(planes).movedim(1, -1))).movedim(-1, 1)


def _node_pixels(projections: Tensor, size: int) -> Tensor:
    """Where each view sees the nodes [B, V, size³, 2]. As in the original, those behind the camera count too."""
    axis = torch.linspace(-BOUND, BOUND, size, device=projections.device)
    with torch.autocast(axis.device.type, enabled=False):  # half precision would be off by pixels
        projected = F.pad(torch.cartesian_prod(axis, axis, axis), (0, 1), value=1) @ projections.mT
    return (projected[..., :2] / projected[..., 2:]).nan_to_num().clamp(-1, 1)


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, image_width: int = 0) -> None:
        super().__init__()
        self.conv_block = _activated(inputs, conv3x3(inputs, width))
        self.out_layer = _activated(width, conv3x3(width, width))
        self.conv_skip = nn.Sequential(conv3x3(inputs, width), nn.BatchNorm2d(width))
        self.roll_out_conv = _activated(width, RolloutConv(width))
        self.img_sampler = _ImageSampler(width, image_width) if image_width else None
        self.down_conv = nn.Conv2d(width, width, 3, stride, padding=1)
        self.map_layer0, self.map_layer1 = nn.Linear(_EMBEDDING, width), nn.Linear(width, width)

    def forward(self, triplanes: Tensor, embedding: Tensor, views: Views | None = None) -> Tensor:
        shift = F.silu(self.map_layer1(F.silu(self.map_layer0(embedding))))[..., None, None]
        triplanes = self.roll_out_conv(self.out_layer(self.conv_block(triplanes) + shift) + self.conv_skip(triplanes))
        if self.img_sampler is not None:
            triplanes = triplanes + self.img_sampler(triplanes, views)
        return self.down_conv(triplanes)


class _ResidualUNet(nn.Module):
    def __init__(
        self, channels: int, resolution: int, widths: Sequence[int], scan_channels: int, categories: int, images: int
    ) -> None:
        super().__init__()
        first, skips = widths[0], [widths[0] + scan_channels, *widths[1:-1]]
        self.input_layer = nn.Sequential(conv3x3(channels, first), nn.BatchNorm2d(first), nn.ReLU())
        self.input_layer.append(conv3x3(first, first))
        self.input_skip = nn.Sequential(conv3x3(channels, first))
        self.par_conv = nn.Sequential(conv3x3(scan_channels, scan_channels))
        self.down_names = [*(f"residual_conv_{number}" for number in range(1, len(skips))), "bridge"]
        for name, inputs, width in zip(self.down_names, skips, widths[1:], strict=True):
            self.add_module(name, _Block(inputs, width, stride=2))
        for number, level in enumerate(reversed(range(len(skips))), 1):
            below = widths[level + 1]
            self.add_module(f"upsample_{number}", nn.ModuleDict({"upsample": nn.ConvTranspose2d(below, below, 2, 2)}))
            block = _Block(below + skips[level], widths[level], stride=1, image_width=images if level else 0)
            self.add_module(f"up_residual_conv{number}", block)
        # The norm runs along each row of cells, and not over the channels.
        self.output_layer = nn.Sequential(nn.LayerNorm(resolution), zeroed(nn.Conv2d(first, channels, 1, bias=False)))
        self.cat_emb = nn.Linear(categories, _EMBEDDING) if categories else None

    def forward(self, triplanes: Tensor, embedding: Tensor, scan: Tensor, views: Views | None) -> Tensor:
        skips = [torch.cat([self.input_layer(triplanes) + self.input_skip(triplanes), self.par_conv(scan)], 1)]
        for name in self.down_names:
            skips.append(getattr(self, name)(skips[-1], embedding))
        triplanes = skips.pop()
        for number, skip in enumerate(reversed(skips), 1):
            doubled = getattr(self, f"upsample_{number}").upsample(triplanes)
            triplanes = getattr(self, f"up_residual_conv{number}")(torch.cat([doubled, skip], 1), embedding, views)
        return self.output_layer(triplanes)


class DisCoDenoiser(nn.Module):
    """What `Denoiser` is to a Task, with DisCo's layers. `scan_unet` is a width and a depth."""

    def __init__(
        self,
        channels: int,
        resolution: int,
        widths: Sequence[int],
        scan_channels: int,
        scan_frequencies: int,
        scan_unet: tuple[int, int],
        categories: int,
        image_width: int,
        image_size: int,
    ) -> None:
        super().__init__()
        if len(widths) < (least := 3 if image_width else 2):
            raise InputError(f"DisCo's network needs {least} or more widths here, not {list(widths)}")
        if min(scan_unet) < 1 or resolution % 2 ** (scan_unet[1] - 1):
            raise InputError(f"scan_unet must be a width and a depth that fits {resolution} cells, not {scan_unet}")
        self.image_width, self.image_size = image_width, image_size
        self.denoise_model = _ResidualUNet(channels, resolution, widths, scan_channels, categories, image_width)
        self.point_embedder = PointEmbedder(scan_frequencies)
        unet = UNet(scan_channels, scan_channels, *scan_unet)
        self.par_points_encoder = PointEncoder(
            scan_channels, resolution, _POINT_WIDTH, _POINT_BLOCKS, scan_frequencies, unet
        )

    @property
    def scan_encoder(self) -> nn.Module:
        return self.par_points_encoder

    @property
    def category(self) -> nn.Module | None:
        return self.denoise_model.cat_emb

    def views(self, tokens: Tensor, projections: Tensor, valid: Tensor) -> Views:
        """As `Denoiser.views`. Invalid views are attended to as well, as zeros under an identity projection."""
        valid, identity = valid.bool(), torch.eye(4, device=projections.device)
        projections = torch.where(valid[..., None, None], projections.float(), identity)
        depth = projections[..., 2:3, :]
        across = projections[..., :2, :] * (2 / (self.image_size - 1)) - depth
        return Views(patch_maps(tokens.float()), torch.cat([across, depth], -2), valid)

    def forward(self, triplanes: Tensor, noise_level: Tensor, condition: Condition) -> Tensor:
        angles = _angles(noise_level, _EMBEDDING)
        embedding = torch.cat([angles.cos(), angles.sin()], 1)
        if condition.category is not None:
            embedding = embedding + condition.category
        views = condition.views
        if self.image_width and views is None:  # one view of padding gives what any number of them would
            blank = triplanes.new_zeros(len(triplanes), 1, _PATCHES, self.image_width)
            views = self.views(blank, blank.new_zeros(4, 4), blank[..., 0, 0])
        return self.denoise_model(triplanes, embedding, stack(condition.scan), views)
