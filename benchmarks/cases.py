"""The ViTs whose steps compare.py times on a GPU."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F


@dataclass(frozen=True)
class Case:
    batch_size: int
    steps: int
    warmup_steps: int
    width: int
    depth: int = 12
    image_size: int = 224
    lr: float = 3e-4
    clip_norm: float = 1.0
    weight_decay: float = 0.05

    @property
    def total_steps(self):
        return self.warmup_steps + self.steps

    def model(self):
        torch.manual_seed(0)
        return Vit(self)

    def data(self, device):
        """Already on the device, so that the loops are timed and not the disk."""
        torch.manual_seed(1)
        inputs = torch.randn(4 * self.batch_size, 3, self.image_size, self.image_size)
        return Pairs(inputs.to(device), inputs.flatten(1)[:, :10].argmax(1).to(device))


CASES = {
    "vit-trial": Case(4, 3, 2, width=64, depth=1, image_size=32),  # only to try the scripts
    "vit-ti": Case(64, 60, 12, width=192),
    "vit-b": Case(128, 40, 12, width=768),
}


class Pairs(torch.utils.data.Dataset):
    def __init__(self, *tensors):
        self.tensors = tensors

    def __len__(self):
        return len(self.tensors[0])

    def __getitem__(self, index):
        return self.tensors[0][index], self.tensors[1][index]


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv, self.proj = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Vit(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.patches = nn.Conv2d(3, case.width, 16, 16)
        self.positions = nn.Parameter(0.02 * torch.randn(1, (case.image_size // 16) ** 2, case.width))
        self.blocks = nn.Sequential(*(Block(case.width) for _ in range(case.depth)))
        self.head = nn.Sequential(nn.LayerNorm(case.width), nn.Linear(case.width, 1000))

    def forward(self, images):
        return self.head(self.blocks(self.patches(images).flatten(2).transpose(1, 2) + self.positions).mean(1))
