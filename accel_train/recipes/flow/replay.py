"""Matching an image with later frames, with no weights.

Moved back along the right flow, later frames match the image, and what is left over tells the flow's error (Lucas and
Kanade, 1981). `FramePair` is given the later frame. `Replay` rebuilds two from the events: each event is one step of
log brightness, so their running sum gives them.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from accel_train.recipes.colors import LUMA
from accel_train.recipes.flow.events import BINS

_AROUND = (-4, 0, 4)  # pixels from each coarse position, at which the evidence is read
_LAST_BINS = (1, BINS - 1)  # of each frame: an early one still matches at a large error, and a late one is precise
CHANNELS = 4 * len(_LAST_BINS) * len(_AROUND) ** 2


class LucasKanade:
    """How well a flow maps each of the grey images `first` [B, T, H, W] to its partner in `later`.

    `times` says what share of the flow has passed at each of `later`.
    """

    def __init__(self, first: Tensor, later: Tensor, times: Sequence[float]) -> None:
        self.first, self.later, self.times = _with_slopes(first), _with_slopes(later), times
        self.size = height, width = first.shape[2:]
        self.pixel = 2 / (width - 1), 2 / (height - 1)

    @torch.no_grad()
    def __call__(self, flow: Tensor) -> Tensor:
        """The evidence [B, CHANNELS, h, w] around the positions of a coarse `flow` [B, 2, h, w], which is in pixels."""
        evidence = self.evidence(F.interpolate(flow, self.size, mode="bilinear", align_corners=True))
        x, y = _positions(flow)
        grids = [torch.stack([x + i * self.pixel[0], y + j * self.pixel[1]], -1) for j in _AROUND for i in _AROUND]
        grid = torch.cat(grids).expand(len(flow), -1, -1, -1)
        read = F.grid_sample(evidence, grid, padding_mode="border", align_corners=True)
        return read.reshape(len(flow), CHANNELS, *flow.shape[2:])

    def evidence(self, flow: Tensor) -> Tensor:
        """At half the resolution of `flow` [B, 2, H, W], for each frame: a correction, the texture and the misfit."""
        columns, rows = _positions(flow)
        found = []
        for time, first, frame in zip(self.times, self.first.unbind(1), self.later.unbind(1), strict=True):
            grid = torch.stack(
                [columns + time * self.pixel[0] * flow[:, 0], rows + time * self.pixel[1] * flow[:, 1]], -1
            )
            moved, seen = F.grid_sample(frame, grid, align_corners=True), (grid.abs().amax(-1) <= 1)[:, None]
            t = (moved - first)[:, 0] * seen[:, 0]
            x, y = ((moved + first)[:, 1:] * seen * (time / 2)).unbind(1)
            trust = 1 / (1 + (t / 0.5) ** 2)  # less where a pixel is covered up, or far from its match
            sums = torch.stack([x * x, x * y, y * y, x * t, y * t, t * t], 1) * trust[:, None]
            xx, xy, yy, xt, yt, tt = F.avg_pool2d(F.avg_pool2d(sums, 2), 3, 1, 1).unbind(1)
            damping = 0.02 * (xx + yy) + 1e-4
            xx, yy = xx + damping, yy + damping
            determinant = xx * yy - xy * xy
            correction = (xy * yt - yy * xt) / determinant, (xy * xt - xx * yt) / determinant
            found += [*correction, determinant.log() / 6 + 2, 4 * tt.sqrt()]
        return torch.stack(found, 1)


class Replay(LucasKanade):
    """For an `image` [B, 3, H, W] from 0 to 255 and its `voxels` [B, 2 * BINS, H, W]."""

    def __init__(self, image: Tensor, voxels: Tensor) -> None:
        rises, falls = voxels.float().chunk(2, 1)
        sums = (rises - falls).cumsum(1)
        first = torch.log(_grey(image) + 5)  # 5 keeps black from counting as infinitely dark
        later = first + threshold(first, sums[:, -1:]) * torch.stack([sums[:, last] for last in _LAST_BINS], 1)
        super().__init__(first.expand_as(later), later, [min(1, (last + 0.5) / (BINS - 1)) for last in _LAST_BINS])


class FramePair(LucasKanade):
    """For two images [B, 3, H, W] from 0 to 255, each as its coarse and its fine detail."""

    def __init__(self, first: Tensor, second: Tensor) -> None:
        super().__init__(_bands(first), _bands(second), [1, 1])


def _grey(image: Tensor) -> Tensor:
    red, green, blue = (image[:, i, None].float() * float(share) for i, share in enumerate(LUMA))
    return red + green + blue


def _bands(image: Tensor) -> Tensor:
    """[B, 2, H, W]. The coarse band still matches at a large error. Neither holds the mean brightness."""
    sharp = _grey(image) / 32
    soft = _blurred(_blurred(sharp, 5), 5)
    return torch.cat([soft - _blurred(soft, 15), sharp - soft], 1)


def _blurred(maps: Tensor, side: int) -> Tensor:
    rows = F.avg_pool2d(F.pad(maps, [side // 2] * 4, "replicate"), (1, side), 1)
    return F.avg_pool2d(rows, (side, 1), 1)


def threshold(first: Tensor, total: Tensor) -> Tensor:
    """The step of log brightness [B, 1, 1, 1] that one event stands for, from the image's and the events' `total`.

    Motion keeps an image as sharp as it was, and only one step other than 0 gives ‖∇(first + step × total)‖ = ‖∇first‖.
    """
    image, change = (torch.cat(torch.gradient(each, dim=(2, 3)), 1) for each in (first, total))
    shared, own = ((change * each).sum((1, 2, 3), keepdim=True) for each in (image, change))
    return (-2 * shared / own.clamp(min=1e-6)).clamp(min=0)


def _with_slopes(frames: Tensor) -> Tensor:
    """[B, T, H, W] as [B, T, 3, H, W]: the values, and their slopes to the right and down."""
    return torch.stack([frames, *torch.gradient(frames, dim=(3, 2))], 2)


def _positions(maps: Tensor) -> tuple[Tensor, ...]:
    """The x and the y [H, W] of each position of `maps` [B, C, H, W], from -1 to 1."""
    rows, columns = (torch.linspace(-1, 1, side, device=maps.device) for side in maps.shape[2:])
    return torch.meshgrid(columns, rows, indexing="xy")
