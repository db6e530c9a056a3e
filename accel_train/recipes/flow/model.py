"""The networks that DCEIFlow and RAFT are made of. `width` scales every channel count of the published models."""

from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

STRIDE = 8
Norm = Literal["batch", "instance", "layer", "pixel"]


def channels(published: int, width: float) -> int:
    return max(4, round(published * width))


def _conv(inputs: int, outputs: int, size: int | tuple[int, int], stride: int = 1) -> nn.Conv2d:
    rows, columns = (size, size) if isinstance(size, int) else size
    return nn.Conv2d(inputs, outputs, (rows, columns), stride, padding=(rows // 2, columns // 2))


class PixelNorm(nn.Module):
    """Normalizes each position's channels by themselves, so that the result does not depend on the local contrast."""

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x.permute(0, 2, 3, 1), x.shape[1:2]).permute(0, 3, 1, 2)


def _norm(kind: Norm, width: int) -> nn.Module:
    """One group for each channel is `nn.InstanceNorm2d`, with a faster kernel."""
    if kind == "batch":
        return nn.BatchNorm2d(width)
    if kind == "pixel":
        return PixelNorm()
    return nn.GroupNorm({"instance": width, "layer": 1}[kind], width, affine=False)


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, norm: Norm) -> None:
        super().__init__()
        self.conv1, self.conv2 = _conv(inputs, outputs, 3, stride), _conv(outputs, outputs, 3)
        self.norm1, self.norm2 = _norm(norm, outputs), _norm(norm, outputs)
        self.norm3 = _norm(norm, outputs) if stride > 1 else None
        # Checkpoints hold this norm under both of its names.
        self.downsample = nn.Sequential(_conv(inputs, outputs, 1, stride), self.norm3) if self.norm3 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm1(self.conv1(x)).relu()
        return (self.downsample(x) + self.norm2(self.conv2(y)).relu()).relu()


class Encoder(nn.Module):
    """Features at an eighth of the resolution."""

    def __init__(self, inputs: int, outputs: int, width: float, norm: Norm) -> None:
        super().__init__()
        a, b, c = (channels(published, width) for published in (64, 96, 128))
        self.norm1 = _norm(norm, a)
        self.conv1 = _conv(inputs, a, 7, 2)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(Residual(before, after, stride, norm), Residual(after, after, 1, norm))
            for before, after, stride in ((a, a, 1), (a, b, 2), (b, c, 2))
        )
        self.conv2 = _conv(c, outputs, 1)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, x: Tensor) -> Tensor:
        return self.conv2(self.layer3(self.layer2(self.layer1(self.norm1(self.conv1(x)).relu()))))


class Fusion(nn.Module):
    """A stand-in for the second frame's features, from those of the first frame and the events."""

    def __init__(self, width: float) -> None:
        super().__init__()
        outer, inner = channels(256, width), channels(192, width)
        self.conv1, self.conv2, self.convo = _conv(outer, inner, 1), _conv(outer, inner, 1), _conv(2 * inner, outer, 3)

    def forward(self, image: Tensor, events: Tensor) -> Tensor:
        return image + self.convo(torch.cat([self.conv1(image), self.conv2(events)], 1).relu()).relu()


class Correlation:
    """The similarity of all pairs of positions in two feature maps, pooled to `levels` resolutions, in float32."""

    def __init__(self, first: Tensor, second: Tensor, levels: int, radius: int) -> None:
        _, depth, height, width = first.shape
        with torch.autocast(first.device.type, enabled=False):
            volume = first.float().flatten(2).mT @ second.float().flatten(2) / depth**0.5
        self.pyramid = [volume.view(-1, 1, height, width)]
        for _ in range(levels - 1):
            finer = self.pyramid[-1]
            self.pyramid.append(F.avg_pool2d(finer, [min(2, side) for side in finer.shape[2:]]))
        columns, rows, steps = (torch.arange(n, device=first.device) for n in (width, height, 2 * radius + 1))
        self.positions = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)
        self.offsets = torch.stack(torch.meshgrid(steps, steps, indexing="ij"), -1) - radius

    def __call__(self, flow: Tensor) -> Tensor:
        """Each level's window around where `flow` [B, 2, H, W] points, as [B, levels * (2 * radius + 1)², H, W]."""
        centres = (self.positions + flow.permute(0, 2, 3, 1)).reshape(-1, 1, 1, 2)
        windows = []
        for level, volume in enumerate(self.pyramid):
            x, y = (centres / 2**level + self.offsets).unbind(-1)
            # These are the same points as with aligned corners, but nothing is divided by zero on a side of one pixel.
            grid = torch.stack([(2 * x + 1) / volume.shape[3] - 1, (2 * y + 1) / volume.shape[2] - 1], -1)
            windows.append(F.grid_sample(volume, grid, align_corners=False).view(len(flow), *flow.shape[2:], -1))
        return torch.cat(windows, -1).permute(0, 3, 1, 2)


def matching_loss(first: Tensor, second: Tensor, flow: Tensor, valid: Tensor) -> Tensor:
    """The cross-entropy of picking each position's match among all positions of `second`, by their correlation.

    The true `flow` [B, 2, H, W] is in positions, and its target is shared bilinearly among the four around it.
    Positions that are not `valid` [B, H, W], or that move out of the map, count as 0.
    """
    correlation = Correlation(first, second, levels=1, radius=0)
    x, y = (correlation.positions + flow.permute(0, 2, 3, 1)).unbind(-1)
    inside = (x >= 0) & (x <= flow.shape[3] - 1) & (y >= 0) & (y <= flow.shape[2] - 1)
    errors = correlation.pyramid[0].logsumexp((1, 2, 3)).view_as(valid) - correlation(flow)[:, 0]
    return (errors * (valid & inside)).mean()


class MotionEncoder(nn.Module):
    def __init__(self, lookups: int, width: float, events: bool) -> None:
        super().__init__()
        c64, c128, c192, c256 = (channels(published, width) for published in (64, 128, 192, 256))
        self.convc1, self.convc2 = _conv(lookups, c256, 1), _conv(c256, c192, 3)
        self.conve1 = _conv(c256, c128, 1) if events else None
        self.conve2 = _conv(c128, c64, 3) if events else None
        self.convf1, self.convf2 = _conv(2, c128, 7), _conv(c128, c64, 3)
        self.conv = _conv(c192 + c64 * (1 + events), c128 - 2, 3)

    def encode_events(self, events: Tensor) -> Tensor:
        """What is the same in every iteration."""
        assert self.conve1 is not None and self.conve2 is not None
        return self.conve2(self.conve1(events).relu())

    def forward(self, correlation: Tensor, flow: Tensor, events: Tensor | None) -> Tensor:
        matches = self.convc2(self.convc1(correlation).relu())
        motion = self.convf2(self.convf1(flow).relu())
        features = [matches, motion] if events is None else [matches, events, motion]
        mixed = self.conv(torch.cat(features, 1).relu()).relu()
        return torch.cat([mixed, flow], 1)


class SeparableGru(nn.Module):
    """A convolutional GRU step along the rows, and another along the columns."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.convz1, self.convr1, self.convq1 = (_conv(3 * size, size, (1, 5)) for _ in range(3))
        self.convz2, self.convr2, self.convq2 = (_conv(3 * size, size, (5, 1)) for _ in range(3))

    def forward(self, hidden: Tensor, inputs: Tensor) -> Tensor:
        for z, r, q in ((self.convz1, self.convr1, self.convq1), (self.convz2, self.convr2, self.convq2)):
            both = torch.cat([hidden, inputs], 1)
            candidate = q(torch.cat([r(both).sigmoid() * hidden, inputs], 1)).tanh()
            hidden = hidden + z(both).sigmoid() * (candidate - hidden)
        return hidden


class FlowHead(nn.Module):
    def __init__(self, inputs: int, inner: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = _conv(inputs, inner, 3), _conv(inner, 2, 3)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.conv2(self.conv1(hidden).relu())


class UpdateBlock(nn.Module):
    """Refines the flow from zero, step by step. With events it upsamples bilinearly, and without them as RAFT does."""

    def __init__(self, lookups: int, width: float, events: bool) -> None:
        super().__init__()
        size, inner = channels(128, width), channels(256, width)
        self.encoder = MotionEncoder(lookups, width, events)
        self.gru = SeparableGru(size)
        self.flow_head = FlowHead(size, inner)
        self.mask = None if events else nn.Sequential(_conv(size, inner, 3), nn.ReLU(), _conv(inner, 9 * STRIDE**2, 1))

    def forward(
        self, look_up: Callable[[Tensor], Tensor], context: Tensor, events: Tensor | None, iterations: int
    ) -> Tensor:
        """Every iteration's flow at full resolution, as float32 [iterations, B, 2, H, W]."""
        hidden, context = context.chunk(2, 1)
        hidden, context = hidden.tanh(), context.relu()
        events = None if events is None else self.encoder.encode_events(events)
        flow = torch.zeros_like(hidden[:, :2], dtype=torch.float32)
        flows = []
        for _ in range(iterations):
            flow = flow.detach()
            hidden = self.gru(hidden, torch.cat([context, self.encoder(look_up(flow), flow, events)], 1))
            flow = flow + self.flow_head(hidden).float()
            flows.append(self._upsample(STRIDE * flow, hidden))
        return torch.stack(flows)

    def _upsample(self, flow: Tensor, hidden: Tensor) -> Tensor:
        if self.mask is None:
            return F.interpolate(flow.contiguous(), scale_factor=STRIDE, mode="bilinear", align_corners=True)
        count, _, height, width = flow.shape
        weights = (0.25 * self.mask(hidden).float()).reshape(count, 1, 9, STRIDE**2, height, width).softmax(2)
        neighbours = F.unfold(flow, 3, padding=1).view(count, 2, 9, 1, height, width)
        return F.pixel_shuffle((weights * neighbours).sum(2).flatten(1, 2), STRIDE)
