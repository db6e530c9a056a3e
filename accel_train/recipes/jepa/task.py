"""The I-JEPA Task."""

import copy
import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from accel_train.errors import InputError, suggest
from accel_train.mean import Mean
from accel_train.optim.ema import ema_update
from accel_train.recipes.io.folders import spare_inputs
from accel_train.recipes.io.images import find_images, read_image
from accel_train.recipes.jepa.data import MEAN, STD, square
from accel_train.recipes.jepa.masks import BlockMasks
from accel_train.recipes.jepa.model import Encoder, Predictor, pick, resize_positions
from accel_train.recipes.jepa.probes import effective_rank, probe_scores
from accel_train.recipes.sheets import sheet
from accel_train.reporting.previews import write_png
from accel_train.runtime.files import writing
from accel_train.task import Task


class Size(NamedTuple):
    width: int
    depth: int
    heads: int
    mlp_width: int
    predictor_depth: int


SIZES = {
    "vit_tiny": Size(192, 12, 3, 768, 6),
    "vit_small": Size(384, 12, 6, 1536, 6),
    "vit_base": Size(768, 12, 12, 3072, 6),
    "vit_large": Size(1024, 24, 16, 4096, 12),
    "vit_huge": Size(1280, 32, 16, 5120, 12),
    "vit_giant": Size(1408, 40, 16, 6144, 16),
}
_SHOWN = 8


class IJEPA(Task):
    """An encoder and a predictor that learn to match a moving average of the encoder on hidden blocks of an image.

    A batch has `image` [B, 3, H, W] and, for the probes, `label` [B]. Masks are drawn here, unless the batch brings
    `context_indices` [B, K] and `target_indices` [B, blocks, T]. The config's `schedules` must give `ema_momentum`.

    Args:
        model: vit_tiny to vit_giant.
        image_size: the size of the position tables, and of images in `infer`. Batches may have another.
        patch_size: the side of a patch, in pixels.
        width: of the encoder. Default: the model's.
        depth: the encoder's blocks. Default: the model's.
        heads: of attention, in both networks. Default: the model's.
        predictor_width: of the predictor.
        predictor_depth: the predictor's blocks. Default: the model's.
        targets: the number of blocks to predict in each image.
        target_scale: the range of a target's share of the image.
        target_aspect: the range of a target's height over its width.
        context_scale: the range of the context's share, before the targets are cut out of it.
        min_keep: a context has more patches than this.
        probe_pixels: also fit the linear probe to raw pixels, for comparison. Meant for small images.

    Example:
        >>> import torch
        >>> from accel_train.recipes.jepa import IJEPA
        >>> task = IJEPA(image_size=32, patch_size=4, width=24, depth=1, heads=2, predictor_width=8)
        >>> task.features(torch.randn(5, 3, 32, 32)).shape
        torch.Size([5, 24])
    """

    def __init__(
        self,
        model: str = "vit_base",
        image_size: int = 224,
        patch_size: int = 16,
        width: int | None = None,
        depth: int | None = None,
        heads: int | None = None,
        predictor_width: int = 384,
        predictor_depth: int | None = None,
        targets: int = 4,
        target_scale: tuple[float, float] = (0.15, 0.2),
        target_aspect: tuple[float, float] = (0.75, 1.5),
        context_scale: tuple[float, float] = (0.85, 1.0),
        min_keep: int = 10,
        probe_pixels: bool = False,
    ) -> None:
        super().__init__()
        if model not in SIZES:
            raise InputError(f"there is no model {model!r}. {suggest(model, SIZES)}")
        if not 0 < patch_size <= image_size or image_size % patch_size:
            raise InputError(f"image_size must be a multiple of patch_size, but they are {image_size} and {patch_size}")
        usual = SIZES[model]
        mlp_width = 4 * width if width else usual.mlp_width
        width, depth, heads = width or usual.width, depth or usual.depth, heads or usual.heads
        self.image_size, self.probe_pixels = image_size, probe_pixels
        self.masks = BlockMasks(targets, target_scale, target_aspect, context_scale, min_keep)
        self.side = image_size // patch_size
        self.encoder = Encoder(self.side, patch_size, width, depth, heads, mlp_width)
        self.predictor = Predictor(self.side, width, predictor_width, predictor_depth or usual.predictor_depth, heads)
        self.target_encoder = copy.deepcopy(self.encoder).requires_grad_(False)

    @torch.compiler.disable
    def _indices(self, batch: Mapping[str, Tensor], grid: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """Their lengths change with each batch, which compiled code has to be told."""
        count, device = len(batch["image"]), batch["image"].device
        if "context_indices" in batch:
            seen, hidden = batch["context_indices"], batch["target_indices"].transpose(0, 1)
        elif self.training:
            seen, hidden = self.masks.draw(count, grid)
        else:  # One mask for all, so that the loss does not depend on how the set is split into batches.
            seen, hidden = self.masks.draw(1, grid, torch.Generator().manual_seed(0))
        seen, hidden = seen.to(device, non_blocking=True), hidden.to(device, non_blocking=True)
        return _mark_dynamic(seen.expand(count, -1), 1), _mark_dynamic(hidden.expand(-1, count, -1), 2)

    def predict(self, batch: Any) -> dict[str, Tensor]:
        """`context` [B, K, D], `prediction` and `target` [blocks * B, T, D], and the images' `features` [B, D]."""
        if not isinstance(batch, Mapping) or "image" not in batch:
            raise InputError('IJEPA needs samples of the form {"image": tensor}, with a "label" for the probes')
        images = batch["image"]
        grid = self.encoder.patch_embed.grid(images)
        seen, hidden = self._indices(batch, grid)
        with torch.no_grad():
            tokens = self.target_encoder(images).float()
            target = pick(F.layer_norm(tokens, tokens.shape[-1:]), hidden).flatten(0, 1)
        context = self.encoder(images, seen)
        prediction = self.predictor(context, seen, hidden, grid)
        return {"context": context, "prediction": prediction, "target": target, "features": tokens.mean(1)}

    def loss(self, outputs: Mapping[str, Tensor], batch: Any) -> Tensor:
        return F.smooth_l1_loss(outputs["prediction"].float(), outputs["target"])

    def after_update(self) -> None:
        ema_update(self.target_encoder, self.encoder, self.scheduled["ema_momentum"])

    def features(self, images: Tensor, grid: int = 1) -> Tensor:
        """The mean of the target encoder's tokens, float32 [B, D], for normalized images [B, 3, H, W].

        With a `grid`, the means of grid × grid regions follow each other row by row, which keeps where things are.
        """
        patches = self.encoder.patch_embed.grid(images)
        if not 1 <= grid <= min(patches):
            raise InputError(f"grid must be from 1 to {min(patches)}, the patches along a side, not {grid}")
        tokens = self.target_encoder(images).float()
        if grid == 1:
            return tokens.mean(1)
        return F.adaptive_avg_pool2d(tokens.mT.unflatten(2, patches), grid).permute(0, 2, 3, 1).flatten(1)

    def evaluate(self, batch: Any) -> dict[str, Tensor | Mean]:
        outputs = self.predict(batch)
        count = len(batch["image"])
        rows: dict[str, Tensor | Mean] = {"loss": Mean(self.loss(outputs, batch) * count, count)}
        rows["features"] = outputs["features"]
        if "label" in batch:
            rows["label"] = batch["label"]
        if self.probe_pixels:
            rows["pixels"] = batch["image"].flatten(1)
        return rows

    def summarize(self, rows: Mapping[str, Tensor]) -> dict[str, float]:
        device = self.encoder.pos_embed.device if self.encoder.pos_embed.is_cuda else "cpu"
        features = rows["features"].to(device, torch.float64)
        if not features.isfinite().all():
            return {"effective_rank": math.nan, "feature_std": math.nan}
        scores = {
            "effective_rank": effective_rank(features),
            "feature_std": float(features.std(0, correction=0).mean()),
        }
        if "label" in rows:
            labels = rows["label"].to(device, torch.int64)
            scores |= probe_scores(features, labels)
            if "pixels" in rows and "probe_accuracy" in scores:
                scores["pixel_probe_accuracy"] = probe_scores(rows["pixels"].to(features), labels)["probe_accuracy"]
        return scores

    def adapt_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Interpolate position tables to this image size, and start a missing target as a copy of the encoder."""
        copies = {f"target_{name}": value for name, value in weights.items() if name.startswith("encoder.")}
        return {
            name: resize_positions(value.float(), (self.side, self.side)) if name.endswith("pos_embed") else value
            for name, value in (copies | dict(weights)).items()
        }

    def preview(self, batch: Any) -> dict[str, Tensor]:
        """Rows of images: as they are, the context alone, the targets alone, and the patch features as colours."""
        images = batch["image"][:_SHOWN]
        grid = self.encoder.patch_embed.grid(images)
        seen, hidden = self.masks.draw(len(images), grid, torch.Generator().manual_seed(0))
        pictures, colors = self._pictures(images)
        rows = [pictures]
        for indices in (seen, hidden.transpose(0, 1).flatten(1)):
            visible = torch.zeros(len(images), math.prod(grid)).scatter(1, indices, 1).view(-1, 1, *grid)
            rows.append(torch.where(F.interpolate(visible, pictures.shape[2:]) > 0, pictures, 0.5))
        return {"masks_and_features": sheet([*rows, colors])}

    def _pictures(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The images, and the three principal components of their tokens, as CPU [B, 3, H, W] from 0 to 1."""
        tokens = self.target_encoder(images).cpu().double().nan_to_num()
        centred = (tokens - tokens.mean((0, 1))).flatten(0, 1)
        components = centred @ torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -3:]
        colors = (components / components.std(0, correction=0).clamp(min=1e-9)).sigmoid().float()
        colors = colors.view(len(images), *self.encoder.patch_embed.grid(images), 3).permute(0, 3, 1, 2)
        pictures = images.cpu().float() * torch.from_numpy(STD)[:, None, None] + torch.from_numpy(MEAN)[:, None, None]
        return pictures, F.interpolate(colors, images.shape[2:])

    def infer(
        self, inputs: list[Path], out: Path, size: int | None = None, batch_size: int = 32, grid: int = 1
    ) -> list[Path]:
        """Write features.npz, with `features` [N, D] and `paths` [N], for images or folders of them.

        Args:
            size: the side to which images are scaled. Default: the Task's image_size.
            batch_size: images per forward pass.
            grid: join the features of grid × grid regions, in place of one mean over the image.
        """
        size = self.image_size if size is None else size
        if size < 1 or batch_size < 1:
            raise InputError(f"size and batch_size must be positive, not {size} and {batch_size}")
        paths, written = find_images(inputs), [out / "features.npz", out / "features.png"]
        spare_inputs(written, paths)

        def load(start: int, count: int) -> Tensor:
            images = [square(read_image(path), size) for path in paths[start : start + count]]
            return torch.stack(images).to(self.encoder.pos_embed.device)

        features = torch.cat([self.features(load(i, batch_size), grid).cpu() for i in range(0, len(paths), batch_size)])
        with writing(written[0]) as file:
            np.savez(file, features=features.numpy(), paths=[str(path) for path in paths])
        write_png(written[1], sheet(self._pictures(load(0, _SHOWN))))
        return written


def _mark_dynamic(tensor: Tensor, dim: int) -> Tensor:
    """Tell compiled code that this length changes from call to call. Where nothing compiles, it costs no import."""
    if "torch._dynamo" in sys.modules:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)  # torch's documented way, which has no public name
    return tensor
