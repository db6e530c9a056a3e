"""The networks of DisCo's VAE (Liu et al., 2024), under the names that its checkpoints use.

Unlike ours, they convolve and resize a triplane as one 3R × R image, and their weights depend on that.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_train.recipes.triplane import networks, planes
from accel_train.recipes.triplane.planes import conv3x3, stack, unstack, zeroed

BOUND = 1.10001


def resize(triplanes: Tensor, resolution: int) -> Tensor:
    if triplanes.shape[-1] == resolution:
        return triplanes
    return F.interpolate(triplanes, (3 * resolution, resolution), mode="bilinear")


def _coordinates(points: Tensor) -> Tensor:
    """`plane_coordinates` in a slightly larger cube, whose far faces are moved just inside."""
    shares = planes.plane_coordinates(points, BOUND) / 2 + 0.5
    return 2 * torch.where(shares >= 1, 0.99999, shares).clamp(min=0) - 1


class PointEmbedder(nn.Module):
    """The frequencies of `fourier_features` as a matrix: unused, but in every checkpoint."""

    def __init__(self, frequencies: int) -> None:
        super().__init__()
        octaves = torch.pi * 2.0 ** torch.arange(frequencies)
        self.register_buffer("basis", (torch.eye(3)[..., None] * octaves).flatten(1))


class _ResidualMLP(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.fc_0, self.fc_1 = nn.Linear(inputs, width), zeroed(nn.Linear(width, width))
        self.shortcut = nn.Identity() if inputs == width else nn.Linear(inputs, width, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        return self.shortcut(features) + self.fc_1(self.fc_0(features.relu()).relu())


class RolloutConv(planes.RolloutConv):
    def forward(self, triplanes: Tensor) -> Tensor:
        return self.conv(stack(planes.with_profiles(unstack(triplanes))))


class _Stage(nn.Module):
    def __init__(self, inputs: int, width: int, is_upward: bool = False) -> None:
        super().__init__()
        if is_upward:
            self.upconv = nn.ConvTranspose2d(inputs, width, 2, 2)
        self.conv1, self.Rollout_conv, self.conv2 = conv3x3(inputs, width), RolloutConv(width), conv3x3(width, width)

    def forward(self, triplanes: Tensor, skip: Tensor | None = None) -> Tensor:
        if skip is not None:
            triplanes = torch.cat([self.upconv(triplanes), skip], 1)
        return self.conv2(self.Rollout_conv(self.conv1(triplanes).relu()).relu()).relu()


class UNet(nn.Module):
    def __init__(self, inputs: int, outputs: int, base: int, depth: int) -> None:
        super().__init__()
        widths = [base * 2**level for level in range(depth)]
        self.down_convs = nn.ModuleList(map(_Stage, [inputs, *widths], widths))
        self.up_convs = nn.ModuleList(_Stage(2 * width, width, is_upward=True) for width in widths[-2::-1])
        self.conv_final = nn.Conv2d(base, outputs, 1)
        planes.start_for_relu(self)

    def forward(self, triplanes: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for stage in self.down_convs:
            skips.append(stage(F.max_pool2d(skips[-1], 2) if skips else triplanes))
        triplanes = skips.pop()
        for stage in self.up_convs:
            triplanes = stage(triplanes, skips.pop())
        return self.conv_final(triplanes)


class PointEncoder(networks.PointEncoder):
    """Points [B, N, 3] through a U-Net, to planes [3B, its outputs, R, R]."""

    block, coordinates = _ResidualMLP, staticmethod(_coordinates)

    def __init__(self, channels: int, resolution: int, width: int, blocks: int, frequencies: int, unet: UNet) -> None:
        super().__init__(channels, resolution, width, blocks, frequencies)
        self.unet = unet

    def forward(self, points: Tensor) -> Tensor:
        return unstack(self.unet(stack(super().forward(points))))


class Encoder(PointEncoder):
    """Points to planes that hold the posterior's mean, and then its log-variance."""

    def __init__(self, channels: int, resolution: int, width: int, blocks: int, frequencies: int, unet: UNet) -> None:
        super().__init__(channels, resolution, width, blocks, frequencies, unet)
        self.mean_fc, self.logvar_fc = (nn.Conv2d(2 * channels, channels, 1) for _ in range(2))
        assert self.logvar_fc.bias is not None
        nn.init.constant_(self.logvar_fc.bias, networks.FIRST_LOGVAR)

    def forward(self, points: Tensor) -> Tensor:
        features = super().forward(points)
        return torch.cat([self.mean_fc(features), self.logvar_fc(features)], 1)


class Decoder(networks.Decoder):
    block, coordinates, aligns_corners = _ResidualMLP, staticmethod(_coordinates), True

    def features(self, triplanes: Tensor) -> Tensor:
        return unstack(self.unet(triplanes))
