"""I-JEPA's multi-block masks. They depend on torch's CPU generator alone, which the Trainer seeds."""

import math
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from accel_train.errors import InputError

Grid = tuple[int, int]
_ATTEMPTS = 20


@dataclass(frozen=True)
class BlockMasks:
    """`targets` blocks to predict, and one context block with the targets cut out.

    A scale is a range of fractions of the image's area, and an aspect is a range of heights over widths.
    """

    targets: int
    target_scale: tuple[float, float]
    target_aspect: tuple[float, float]
    context_scale: tuple[float, float]
    min_keep: int

    def __post_init__(self) -> None:
        if self.targets < 1 or self.min_keep < 0:
            raise InputError(f"targets must be positive and min_keep 0 or more, not {self.targets} and {self.min_keep}")
        for name, limit in (("target_scale", 1), ("context_scale", 1), ("target_aspect", math.inf)):
            low, high = getattr(self, name)
            if not 0 < low <= high <= limit:
                raise InputError(f"{name} must be [low, high] with 0 < low <= high <= {limit}, not {[low, high]}")

    def draw(self, count: int, grid: Grid, generator: Generator | None = None) -> tuple[Tensor, Tensor]:
        """Ascending patch indices for `count` images: context [count, K] and targets [targets, count, T]."""
        room = math.prod(_block_size(grid, self.context_scale, (1, 1), 0))
        if room <= self.min_keep:
            raise InputError(
                f"on {grid[0]}×{grid[1]} patches a context block may have only {room}, but needs more than "
                f"min_keep = {self.min_keep}. Lower min_keep or patch_size, or use larger images."
            )
        for_target, for_context = torch.rand(2, generator=generator).tolist()
        target_size = _block_size(grid, self.target_scale, self.target_aspect, for_target)
        context_size = _block_size(grid, self.context_scale, (1, 1), for_context)
        targets = _place(self.targets * count, grid, target_size, generator).view(self.targets, count, -1)

        context = torch.zeros_like(targets[0])
        # Where the targets leave too little, they are let into the context one by one. The last round cannot fail.
        for removed in range(self.targets, -1, -1):
            short = context.sum(1) <= self.min_keep
            if not short.any():
                break
            tries = _place(count * _ATTEMPTS, grid, context_size, generator).view(count, _ATTEMPTS, -1)
            tries &= ~targets[:removed].any(0)[:, None]
            first_good = (tries.sum(2) > self.min_keep).byte().argmax(1)
            context[short] = tries[torch.arange(count), first_good][short]

        # All contexts are cut to the shortest by dropping patches at random.
        priority = context + 0.5 * torch.rand(context.shape, generator=generator)
        kept = priority.topk(int(context.sum(1).min())).indices.sort().values
        return kept, targets.nonzero()[:, 2].view(self.targets, count, -1)


def _block_size(grid: Grid, scale: tuple[float, float], aspect: tuple[float, float], u: float) -> Grid:
    area = int(grid[0] * grid[1] * (scale[0] + u * (scale[1] - scale[0])))
    ratio = aspect[0] + u * (aspect[1] - aspect[0])
    height, width = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
    return max(1, min(height, grid[0] - 1)), max(1, min(width, grid[1] - 1))


def _place(count: int, grid: Grid, size: Grid, generator: Generator | None) -> Tensor:
    """Blocks of one size, each anywhere on the grid, as bool [count, patches]."""
    spans = []
    for side, length in zip(grid, size, strict=True):
        offsets = torch.arange(side) - torch.randint(side - length + 1, (count, 1), generator=generator)
        spans.append((offsets >= 0) & (offsets < length))
    return (spans[0][:, :, None] & spans[1][:, None, :]).flatten(1)
