"""The DUSt3R Task."""

from collections.abc import Collection, Mapping, Sequence
from itertools import permutations
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from accel_train.errors import InputError
from accel_train.mean import Mean
from accel_train.recipes.io.folders import spare_inputs
from accel_train.recipes.io.images import find_images
from accel_train.recipes.io.ply import write_ply
from accel_train.recipes.pointmap import geometry, original, views
from accel_train.recipes.pointmap.clouds import depth_colors
from accel_train.recipes.pointmap.heads import DPT_PATCH_SIZE, DPTHead, LinearHead, transpose_patches
from accel_train.recipes.pointmap.photos import read_photo, write_scene
from accel_train.recipes.pointmap.views import View
from accel_train.recipes.sheets import sheet
from accel_train.recipes.transformer import Block, DecoderBlock, PatchEmbed, Rotary, grid_positions, layer_norm
from accel_train.reporting.previews import write_png
from accel_train.task import Task

Outputs = tuple[dict[str, Tensor], dict[str, Tensor]]
_LABELS = ("pts3d", "valid_mask", "camera_pose")


def _transposed(view: View) -> Tensor:
    """bool [B]: which images are stored transposed, as portraits in a landscape batch are."""
    images = view["img"]
    if "true_shape" not in view:
        return images.new_zeros(len(images), dtype=torch.bool)
    return view["true_shape"][:, 0] != images.shape[2]


class _Encoded(NamedTuple):
    """A batch of images after the encoder."""

    features: Tensor  # [B, N, encoder width]
    tokens: Tensor  # [B, N, decoder width]
    positions: Tensor  # [B, N, 2], in the upright image
    transposed: Tensor  # [B]


class DUSt3R(Task):
    """A shared encoder and two decoders that attend to each other, giving both views' points in camera 1's frame.

    A batch is two views: dicts with `img` [B, 3, H, W] from -1 to 1, `pts3d` [B, H, W, 3] in the world's frame,
    `valid_mask`, `camera_pose` and, for evaluation, `camera_intrinsics`. `true_shape` marks transposed portraits.

    Args:
        patch_size: the side of a patch, in pixels.
        encoder: width, depth and heads.
        decoder: width, depth and heads.
        swap: also train on each pair in the other order. The encoder still runs once.
        confidence_weight: the weight of -ln(confidence) in the loss.
        image_size: [height, width] to which `infer` scales images.
        head: `linear` makes each patch from its own token. `dpt` is convolutional, and needs a patch_size of 16.

    Example:
        >>> import torch
        >>> from accel_train.recipes.pointmap import DUSt3R
        >>> task = DUSt3R(patch_size=8, encoder=(16, 1, 2), decoder=(16, 1, 2))
        >>> first, second = task.predict([{"img": torch.zeros(1, 3, 16, 24)}] * 2)
        >>> first["pts3d"].shape, second["conf"].shape
        (torch.Size([1, 16, 24, 3]), torch.Size([1, 16, 24]))
    """

    freeze_presets: Mapping[str, Sequence[str]] = {
        "none": [],
        "mask": ["mask_token"],
        "encoder": ["mask_token", "patch_embed", "enc_blocks"],
    }

    def __init__(
        self,
        patch_size: int = 16,
        encoder: tuple[int, int, int] = (1024, 24, 16),
        decoder: tuple[int, int, int] = (768, 12, 12),
        swap: bool = False,
        confidence_weight: float = 0.2,
        image_size: tuple[int, int] = (224, 224),
        head: Literal["linear", "dpt"] = "linear",
    ) -> None:
        super().__init__()
        for name, sizes in (("encoder", encoder), ("decoder", decoder)):
            if min(*sizes, patch_size) < 1 or sizes[0] % (4 * sizes[2]):
                raise InputError(
                    f"{name} must be [width, depth, heads], with a width that 4 × heads divides, and patch_size "
                    f"positive: got {list(sizes)} and {patch_size}"
                )
        if head not in ("linear", "dpt"):
            raise InputError(f"head must be linear or dpt, not {head!r}")
        if head == "dpt" and (patch_size != DPT_PATCH_SIZE or decoder[1] < 2):
            raise InputError(
                f"the dpt head needs a patch_size of {DPT_PATCH_SIZE} and two or more decoder blocks, "
                f"not {patch_size} and {decoder[1]}"
            )
        self._sizes, self._head_kind = {"encoder": encoder, "decoder": decoder}, head
        self.swap, self.confidence_weight, self.image_size = swap, confidence_weight, image_size
        encoder_width, encoder_depth, encoder_heads = encoder
        width, depth, heads = decoder
        self.encoder_head_width = encoder_width // encoder_heads
        self.decoder_head_width = width // heads

        self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, width))  # unused, but in every checkpoint
        self.patch_embed = PatchEmbed(patch_size, encoder_width)
        self.enc_blocks = nn.ModuleList(Block(encoder_width, encoder_heads) for _ in range(encoder_depth))
        self.enc_norm = layer_norm(encoder_width)
        self.decoder_embed = nn.Linear(encoder_width, width)
        self.dec_blocks = nn.ModuleList(DecoderBlock(width, heads) for _ in range(depth))
        self.dec_norm = layer_norm(width)
        self.dec_blocks2 = nn.ModuleList(DecoderBlock(width, heads) for _ in range(depth))
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
                nn.init.xavier_uniform_(layer.weight.flatten(1))
                nn.init.zeros_(layer.bias)
        self.downstream_head1, self.downstream_head2 = (
            DPTHead(encoder_width, width) if head == "dpt" else LinearHead(width, patch_size) for _ in range(2)
        )

    def _encode(self, view: View) -> _Encoded:
        images, transposed = view["img"], _transposed(view)
        positions = grid_positions(*self.patch_embed.grid(images), images.device)
        positions = torch.where(transposed[:, None, None], positions.flip(1), positions)
        rotary = Rotary(positions, self.encoder_head_width)
        x = self.patch_embed(transpose_patches(images, transposed, self.patch_embed.patch_size))
        for block in self.enc_blocks:
            x = block(x, rotary)
        features = self.enc_norm(x)
        return _Encoded(features, self.decoder_embed(features), positions, transposed)

    def _head_input(self, features: Tensor, layers: list[Tensor]) -> Tensor | list[Tensor]:
        """What a head reads, from the encoder's output and that of each block of a decoder."""
        last, depth = self.dec_norm(layers[-1]), len(layers)
        if self._head_kind == "linear":
            return last
        return [features, layers[depth // 2 - 1], layers[3 * depth // 4 - 1], last]

    def _with_swapped(
        self, first: Sequence[Tensor], second: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        if not (self.swap and self.training):
            return first, second
        pairs = list(zip(first, second, strict=True))
        return [torch.cat([a, b]) for a, b in pairs], [torch.cat([b, a]) for a, b in pairs]

    def _views(self, batch: Any, *keys: str) -> tuple[View, View]:
        if not isinstance(batch, Sequence) or len(batch) != 2 or not all(key in view for view in batch for key in keys):
            raise InputError(f"DUSt3R needs samples that are pairs of dicts, each with {', '.join(keys)}")
        if self.swap and self.training and batch[0][keys[0]].shape != batch[1][keys[0]].shape:
            raise InputError(
                "swap needs both views of a pair to be stored at one size. Crop them alike, or turn it off."
            )
        return batch[0], batch[1]

    def predict(self, batch: Any) -> Outputs:
        """`{pts3d, conf}` and `{pts3d_in_other_view, conf}`. In training with `swap`, the swapped pairs follow."""
        pair = self._views(batch, "img")
        one, two = (_Encoded(*fields) for fields in self._with_swapped(*map(self._encode, pair)))
        return self._decode(one, two, pair)

    def _decode(self, one: _Encoded, two: _Encoded, pair: tuple[View, View]) -> Outputs:
        rotary_x, rotary_y = (Rotary(view.positions, self.decoder_head_width) for view in (one, two))
        x, y = one.tokens, two.tokens
        layers_x, layers_y = [], []
        for first, second in zip(self.dec_blocks, self.dec_blocks2, strict=True):
            x, y = first(x, y, rotary_x, rotary_y), second(y, x, rotary_y, rotary_x)
            layers_x.append(x)
            layers_y.append(y)
        rows_x, rows_y = (self.patch_embed.grid(view["img"])[0] for view in pair)
        points_x, confidence_x = self.downstream_head1(self._head_input(one.features, layers_x), rows_x, one.transposed)
        points_y, confidence_y = self.downstream_head2(self._head_input(two.features, layers_y), rows_y, two.transposed)
        return {"pts3d": points_x, "conf": confidence_x}, {"pts3d_in_other_view": points_y, "conf": confidence_y}

    def _truth(self, batch: Any) -> tuple[Tensor, Tensor]:
        """Both views' points [B, N, 3] in camera 1's frame, and which are valid."""
        first, second = ([view[key] for key in _LABELS] for view in self._views(batch, *_LABELS))
        (points1, valid1, pose1), (points2, valid2, _) = self._with_swapped(first, second)
        valid = _join(valid1, valid2).bool()
        return geometry.in_camera(_join(points1, points2).float(), valid, pose1.float()), valid

    def counts(self, batch: Any) -> list[Tensor]:
        first, second = self._with_swapped(*([view["valid_mask"]] for view in self._views(batch, "valid_mask")))
        return [first[0].count_nonzero(), second[0].count_nonzero()]

    def loss(self, outputs: Outputs, batch: Any) -> dict[str, Mean]:
        """`loss`, and the `distance` between normalized points that it weights. Each is a sum over the two views."""
        truth, valid = self._truth(batch)
        distance = (geometry.normalized(_points(outputs), valid) - geometry.normalized(truth, valid)).norm(dim=-1)
        confidence = _join(outputs[0]["conf"], outputs[1]["conf"])
        loss = confidence * distance - self.confidence_weight * confidence.log()
        return {"loss": _sum_of_views(loss, valid, outputs), "distance": _sum_of_views(distance, valid, outputs)}

    def evaluate(self, batch: Any) -> dict[str, Mean]:
        outputs, (truth, valid) = self.predict(batch), self._truth(batch)
        pair = self._views(batch, "img", "camera_intrinsics")
        plane = _join(*(geometry.flat_plane(view["camera_intrinsics"], *view["img"].shape[2:]) for view in pair))
        return self.loss(outputs, batch) | {
            name: _sum_of_views(geometry.invariant_error(points, truth, valid), valid, outputs)
            for name, points in (("point_error", _points(outputs)), ("point_error_baseline", plane))
        }

    def layer_patterns(self) -> list[list[str]]:
        encoder = [[f"enc_blocks.{i}"] for i in range(len(self.enc_blocks))]
        decoder = [[f"dec_blocks.{i}", f"dec_blocks2.{i}"] for i in range(len(self.dec_blocks))]
        encoder[-1] += ["enc_norm", "decoder_embed"]
        decoder[-1] += ["dec_norm"]
        return [["mask_token", "patch_embed"], *encoder, *decoder, ["downstream_head1", "downstream_head2"]]

    def adapt_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """CroCo has one decoder, from which both of ours start."""
        if any(name.startswith("dec_blocks2.") for name in weights):
            return dict(weights)
        first = {name: value for name, value in weights.items() if name.startswith("dec_blocks.")}
        return dict(weights) | {name.replace("dec_blocks.", "dec_blocks2."): value for name, value in first.items()}

    def check_source_config(self, stated: Mapping[str, Any], loaded: Collection[str]) -> None:
        """No tensor's shape shows the number of heads, so a wrong one would load."""
        original.check_stated(stated, loaded, self._sizes, self._head_kind)

    def preview(self, batch: Any) -> dict[str, Tensor]:
        """One row per pair. For each view: the image, and the predicted and true depth in camera 1's frame."""
        outputs, (truth, valid) = self.predict(batch), self._truth(batch)
        depths = [geometry.normalized(points, valid)[..., 2] for points in (_points(outputs), truth)]
        rows: list[list[Tensor]] = [[] for _ in truth[:6]]
        for view, half in zip(batch, _halves(outputs), strict=True):
            for i, row in enumerate(rows):
                image = view["img"][i].float() / 2 + 0.5
                pictures = [image, *(depth_colors(depth[i, half], valid[i, half]).view_as(image) for depth in depths)]
                row += [picture.mT if _transposed(view)[i] else picture for picture in pictures]
        return {"depth": sheet(rows)}

    def infer(
        self,
        inputs: list[Path],
        out: Path,
        size: tuple[int, int] | None = None,
        min_confidence: float = 0.0,
        neighbours: int = 19,
    ) -> list[Path]:
        """Write a coloured PLY of the images' points, in the first camera's frame and at an unknown scale.

        More than two images are aligned into scene.ply, and cameras.json gives each one's pose and focal length.

        Args:
            size: [height, width] to which all are cropped and scaled. Default: the Task's image_size.
            min_confidence: leave out points with less. Confidences start at 1.
            neighbours: each image is paired, in both orders, with this many that follow it.
        """
        paths, size = find_images(inputs), size or self.image_size
        if len(paths) < 2:
            raise InputError(f"a point cloud is made from two or more images, but {len(paths)} was given")
        if neighbours < 1:
            raise InputError(f"neighbours must be 1 or more, not {neighbours}")
        views.check_size(size)
        stem = f"{paths[0].stem}-{paths[1].stem}"
        names = (f"{stem}.ply", f"{stem}.png") if len(paths) == 2 else ("scene.ply", "cameras.json")
        written = [out / name for name in names]
        spare_inputs(written, paths)
        photos = [read_photo(path, size) for path in paths]
        if len(photos) == 2:
            self._write_pair(written, [photo.pixels for photo in photos], min_confidence)
        else:
            pairs = self.predict_pairs([views.as_input(photo.pixels) for photo in photos], neighbours)
            write_scene(written, photos, pairs, min_confidence)
        return written

    @torch.no_grad()
    def predict_pairs(self, images: Sequence[Tensor], neighbours: int = 19) -> dict[tuple[int, int], list[Tensor]]:
        """The input of `align`, on the CPU, for images [3, H, W] from -1 to 1. Each is encoded once."""
        singles = [{"img": image[None].to(self.mask_token.device)} for image in images]
        encoded, pairs = [self._encode(view) for view in singles], {}
        for i, j in permutations(range(len(images)), 2):
            if abs(i - j) <= neighbours:
                first, second = self._decode(encoded[i], encoded[j], (singles[i], singles[j]))
                maps = first["pts3d"], second["pts3d_in_other_view"], first["conf"], second["conf"]
                pairs[i, j] = [each[0].cpu() for each in maps]
        return pairs

    def _write_pair(self, written: list[Path], pixels: list[np.ndarray], min_confidence: float) -> None:
        pair = [{"img": views.as_input(image)[None].to(self.mask_token.device)} for image in pixels]
        outputs = self.predict(pair)
        points, confidence = _points(outputs), _join(outputs[0]["conf"], outputs[1]["conf"])
        kept = confidence >= min_confidence
        if not kept.any():
            raise InputError(
                f"no point has a confidence of {min_confidence}. Set min_confidence below {confidence.max():.3g}."
            )
        colors = np.concatenate([image.reshape(-1, 3) for image in pixels])
        write_ply(written[0], points[kept].cpu().numpy(), colors[kept[0].cpu().numpy()])
        depth = depth_colors(geometry.normalized(points, kept)[0, :, 2], kept[0])
        images = [view["img"][0] / 2 + 0.5 for view in pair]
        rows = [[image, depth[:, half].view_as(image)] for image, half in zip(images, _halves(outputs), strict=True)]
        write_png(written[1], sheet(rows))


def _join(first: Tensor, second: Tensor) -> Tensor:
    """Two views' maps [B, H, W, ...] as one list of pixels [B, N, ...]."""
    return torch.cat([first.flatten(1, 2), second.flatten(1, 2)], 1)


def _points(outputs: Outputs) -> Tensor:
    return _join(outputs[0]["pts3d"], outputs[1]["pts3d_in_other_view"])


def _halves(outputs: Outputs) -> tuple[slice, slice]:
    """Where each view lies in a joined list of pixels."""
    border = outputs[0]["conf"][0].numel()
    return slice(border), slice(border, None)


def _sum_of_views(values: Tensor, valid: Tensor, outputs: Outputs) -> Mean:
    first, second = (
        Mean(torch.where(valid, values, 0)[:, half].sum(), valid[:, half].sum()) for half in _halves(outputs)
    )
    return first + second
