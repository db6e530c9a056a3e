"""From tokens to points and confidences, always in float32. `transposed` [B] marks the portraits of a batch."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DPT_PATCH_SIZE = 16
_LEVEL_WIDTHS = (96, 192, 384, 768)
_FUSED_WIDTH = 256
_PROJECTIONS = ("layer1_rn", "layer2_rn", "layer3_rn", "layer4_rn")


def transpose_patches(maps: Tensor, transposed: Tensor, size: int) -> Tensor:
    """Transpose the inside of each patch of `maps` [B, C, H, W], for the samples that are marked.

    With its tokens' rows and columns swapped too, a transposed image is then seen upright, as attention ignores order.
    """
    patches = maps.unflatten(3, (-1, size)).unflatten(2, (-1, size))
    return torch.where(transposed.view(-1, 1, 1, 1, 1, 1), patches.transpose(3, 5), patches).reshape(maps.shape)


def _as_map(tokens: Tensor, rows: int) -> Tensor:
    return tokens.mT.unflatten(2, (rows, -1))


def _points_and_confidence(maps: Tensor) -> tuple[Tensor, Tensor]:
    """[B, H, W, 3] and [B, H, W], from a head's four channels."""
    maps = maps.permute(0, 2, 3, 1)
    vectors = maps[..., :3].contiguous()
    length = vectors.norm(dim=-1, keepdim=True)
    return vectors * (length.expm1() / length.clamp(min=1e-8)), 1 + maps[..., 3].exp()


class LinearHead(nn.Module):
    """Each patch's pixels from its own token."""

    def __init__(self, width: int, patch_size: int) -> None:
        super().__init__()
        self.patch_size = patch_size
        self.proj = nn.Linear(width, 4 * patch_size**2)

    def forward(self, tokens: Tensor, rows: int, transposed: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(tokens.device.type, enabled=False):
            maps = F.pixel_shuffle(_as_map(self.proj(tokens.float()), rows), self.patch_size)
            return _points_and_confidence(transpose_patches(maps, transposed, self.patch_size))


def _upright(layer: nn.Module, maps: Tensor, transposed: Tensor) -> Tensor:
    """A convolution that sees every sample upright, since a transposed one gets the transposed kernel.

    Each sample is a group of one convolution, so a mixed batch needs neither a second pass nor a read from the device.
    """
    assert isinstance(layer, nn.Conv2d | nn.ConvTranspose2d)
    count = len(maps)
    weight = torch.where(transposed.view(-1, 1, 1, 1, 1), layer.weight.mT, layer.weight).flatten(0, 1)
    bias = None if layer.bias is None else layer.bias.repeat(count)
    convolve: Callable[..., Tensor] = F.conv_transpose2d if layer.transposed else F.conv2d
    grouped = convolve(maps.flatten(0, 1)[None], weight, bias, layer.stride, layer.padding, groups=count)
    return grouped[0].unflatten(0, (count, -1))


def _doubled(maps: Tensor) -> Tensor:
    return F.interpolate(maps, scale_factor=2, mode="bilinear", align_corners=True)


class _ResidualUnit(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))

    def forward(self, maps: Tensor, transposed: Tensor) -> Tensor:
        return maps + _upright(self.conv2, _upright(self.conv1, maps.relu(), transposed).relu(), transposed)


class _Fusion(nn.Module):
    """Adds one level to what the coarser ones gave, and doubles the size."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.out_conv = nn.Conv2d(width, width, 1)
        self.resConfUnit1, self.resConfUnit2 = _ResidualUnit(width), _ResidualUnit(width)

    def forward(self, level: Tensor, coarser: Tensor | None, transposed: Tensor) -> Tensor:
        if coarser is not None:  # which is one too large where this level has an odd side
            level = coarser[..., : level.shape[2], : level.shape[3]] + self.resConfUnit1(level, transposed)
        return self.out_conv(_doubled(self.resConfUnit2(level, transposed)))


class _DPT(nn.Module):
    def __init__(self, encoder_width: int, width: int) -> None:
        super().__init__()
        first, second, third, fourth = _LEVEL_WIDTHS
        fused, half = _FUSED_WIDTH, _FUSED_WIDTH // 2
        projections = nn.ModuleList(nn.Conv2d(level, fused, 3, padding=1, bias=False) for level in _LEVEL_WIDTHS)
        self.scratch = nn.ModuleDict(dict(zip(_PROJECTIONS, projections, strict=True)))
        self.scratch["layer_rn"] = projections  # the original's pickles have them under both names
        self.scratch.update({f"refinenet{number}": _Fusion(fused) for number in (1, 2, 3, 4)})
        self.scratch.get_submodule("refinenet4.resConfUnit1").requires_grad_(False)  # unused, but in every checkpoint
        convolutions = nn.Conv2d(fused, half, 3, padding=1), nn.Conv2d(half, half, 3, padding=1), nn.Conv2d(half, 4, 1)
        self.head = nn.ModuleDict(dict(zip("024", convolutions, strict=True)))
        self.act_postprocess = nn.ModuleList(
            [
                nn.ModuleList([nn.Conv2d(encoder_width, first, 1), nn.ConvTranspose2d(first, first, 4, 4)]),
                nn.ModuleList([nn.Conv2d(width, second, 1), nn.ConvTranspose2d(second, second, 2, 2)]),
                nn.ModuleList([nn.Conv2d(width, third, 1)]),
                nn.ModuleList([nn.Conv2d(width, fourth, 1), nn.Conv2d(fourth, fourth, 3, 2, padding=1)]),
            ]
        )

    def forward(self, taps: Sequence[Tensor], transposed: Tensor) -> Tensor:
        fused = None
        for number in (4, 3, 2, 1):
            widen, *resample = self.act_postprocess[number - 1].children()
            level = widen(taps[number - 1])
            for layer in (*resample, self.scratch[_PROJECTIONS[number - 1]]):
                level = _upright(layer, level, transposed)
            fused = self.scratch[f"refinenet{number}"](level, fused, transposed)
        assert fused is not None
        maps = _doubled(_upright(self.head["0"], fused, transposed))
        return self.head["4"](_upright(self.head["2"], maps, transposed).relu())


class DPTHead(nn.Module):
    """Fuses the tokens of four depths at four scales (Ranftl et al., 2021). The first are the encoder's."""

    def __init__(self, encoder_width: int, width: int) -> None:
        super().__init__()
        self.dpt = _DPT(encoder_width, width)

    def forward(self, taps: Sequence[Tensor], rows: int, transposed: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(transposed.device.type, enabled=False):
            return _points_and_confidence(self.dpt([_as_map(tokens.float(), rows) for tokens in taps], transposed))
