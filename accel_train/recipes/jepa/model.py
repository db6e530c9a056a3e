"""I-JEPA's encoder and predictor."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_train.errors import InputError
from accel_train.recipes.transformer import Block, PatchEmbed, grid_positions, layer_norm


def position_table(side: int, width: int) -> nn.Parameter:
    """Sines and cosines of each token's column, then of its row, as [1, side², width].

    It is a frozen parameter and not a buffer, because the original's optimizer state counts it as one.
    """
    if width % 4:
        raise InputError(f"the position table needs a width that 4 divides, not {width}")
    frequencies = 10_000 ** -(torch.arange(width // 4, dtype=torch.float64) / (width // 4))
    angles = grid_positions(side, side).flip(1)[..., None] * frequencies
    return nn.Parameter(torch.cat([angles.sin(), angles.cos()], -1).flatten(1)[None].float(), requires_grad=False)


def resize_positions(table: Tensor, grid: tuple[int, int]) -> Tensor:
    """A square position table, interpolated to `grid`."""
    side = math.isqrt(table.shape[1])
    if grid == (side, side):
        return table
    return F.interpolate(table.mT.unflatten(2, (side, side)), grid, mode="bicubic").flatten(2).mT


def pick(tokens: Tensor, indices: Tensor) -> Tensor:
    """Of `tokens` [B or 1, N, D], those at `indices` [..., B, K], as [..., B, K, D]."""
    tokens = tokens.expand(*indices.shape[:-1], -1, -1)
    return tokens.gather(-2, indices[..., None].expand(*indices.shape, tokens.shape[-1]))


def _initialize(network: nn.Module, blocks: nn.ModuleList) -> None:
    depths = {
        layer: depth
        for depth, block in enumerate(blocks, 1)
        for layer in (block.get_submodule("attn.proj"), block.get_submodule("mlp.fc2"))
    }
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
            nn.init.normal_(layer.weight, std=0.02 / math.sqrt(2 * depths[layer]) if layer in depths else 0.02)
            nn.init.zeros_(layer.bias)


class Encoder(nn.Module):
    """A vision transformer without a class token."""

    def __init__(self, side: int, patch_size: int, width: int, depth: int, heads: int, mlp_width: int) -> None:
        super().__init__()
        self.pos_embed = position_table(side, width)
        self.patch_embed = PatchEmbed(patch_size, width)
        self.blocks = nn.ModuleList(Block(width, heads, mlp_width) for _ in range(depth))
        self.norm = layer_norm(width)
        _initialize(self, self.blocks)

    def forward(self, images: Tensor, indices: Tensor | None = None) -> Tensor:
        """Tokens [B, N, width] of images of any size. With `indices` [B, K], only those patches are seen."""
        positions = resize_positions(self.pos_embed, self.patch_embed.grid(images))
        x = self.patch_embed(images) + positions
        if indices is not None:
            x = pick(x, indices)
        for block in self.blocks:
            x = block(x)
        return self.norm(x)


class Predictor(nn.Module):
    """A narrow transformer that fills in each target block from the context."""

    def __init__(self, side: int, encoder_width: int, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.predictor_pos_embed = position_table(side, width)
        self.predictor_embed = nn.Linear(encoder_width, width)
        self.predictor_blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.predictor_norm = layer_norm(width)
        self.predictor_proj = nn.Linear(width, encoder_width)
        _initialize(self, self.predictor_blocks)

    def forward(self, context: Tensor, seen: Tensor, hidden: Tensor, grid: tuple[int, int]) -> Tensor:
        """From tokens `context` at `seen` [B, K], those at `hidden` [blocks, B, T], as [blocks * B, T, D]."""
        positions = resize_positions(self.predictor_pos_embed, grid)
        known = self.predictor_embed(context) + pick(positions, seen)
        wanted = self.mask_token + pick(positions, hidden)
        x = torch.cat([known.expand(len(hidden), -1, -1, -1), wanted], 2).flatten(0, 1)
        for block in self.predictor_blocks:
            x = block(x)
        return self.predictor_proj(self.predictor_norm(x[:, seen.shape[1] :]))
