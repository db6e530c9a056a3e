"""Initial weights with which the event encoder tells directions apart from the first step.

No weighted sum of events says which way an edge moves: only the energy in filters that are tilted in space and time
does. Random weights give almost no gradient towards those, and a small model goes on predicting zero flow.
"""

import math

import torch
from torch import nn

from accel_train.recipes.flow.model import Encoder


@torch.no_grad()
def start_as_motion_filters(encoder: Encoder) -> None:
    """Make the first layer drifting gratings (Adelson and Bergen, 1985), and the residual layers blurs, plus noise."""
    first = encoder.conv1.weight
    count, bins, size = len(first), first.shape[1] // 2, first.shape[2]
    t, y, x = torch.meshgrid(*(torch.arange(n) - (n - 1) / 2 for n in (bins, size, size)), indexing="ij")
    index = torch.arange(count).view(-1, 1, 1, 1)
    direction, phase = math.tau * (index // 2) / (count // 2), math.pi / 2 * (index % 2)
    gratings = torch.cos(0.8 * (x * direction.cos() + y * direction.sin()) - 0.7 * t + phase)
    gratings *= torch.exp(-(x**2 + y**2) / 10)
    gratings -= gratings.mean((2, 3), keepdim=True)
    first.mul_(0.05).add_(0.1 * torch.cat([gratings, -gratings], 1))

    for name, layer in encoder.named_modules():
        if isinstance(layer, nn.Conv2d) and name.startswith("layer"):
            outputs = torch.arange(layer.out_channels)
            layer.weight.mul_(0.2)[outputs, outputs % layer.in_channels] += 1 / layer.kernel_size[0]
