"""The input of global alignment: checking the pairs, and choosing the pixels that the cameras are fitted to."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from accel_train.errors import InputError
from accel_train.recipes.pointmap.views import pixel_grid

_PIXELS = (768, 4096)  # of each image: the fewer the pairs, the more
_PIXELS_OF_ALL_PAIRS = 300_000
_CENTRE_SHARE = 0.02  # the weight of a pair's origin, relative to that of all its first image's points


class Pair(NamedTuple):
    images: tuple[int, int]
    points: tuple[Tensor, Tensor]
    confidence: tuple[Tensor, Tensor]


class Sample(NamedTuple):
    """P pixels of each of N images, and what E pairs say of them, in float64.

    The last pixel stands for the camera's own centre, which is the origin of each pair that the image leads.
    Without it, a camera that faces a flat wall could step back and zoom in at no cost.
    """

    images: Tensor  # [E, 2]
    pixels: Tensor  # [N, P, 3]
    points: Tensor  # [E, 2, P, 3], divided by `units`
    weights: Tensor  # [E, 2, P]
    units: Tensor  # [E]


def centred_pixels(height: int, width: int) -> Tensor:
    """(x, y, 1) from the image's centre, as float64 [H * W, 3]."""
    return torch.from_numpy(pixel_grid(height, width) - [(width - 1) / 2, (height - 1) / 2, 0]).flatten(0, 1)


def read_pairs(pairs: Mapping[tuple[int, int], Sequence[Any]]) -> tuple[list[Pair], list[tuple[int, ...]]]:
    """The pairs that have confident points in both images, and each image's (height, width)."""
    if not isinstance(pairs, Mapping) or not pairs:
        raise InputError(
            "pairs must be a dict with at least one (i, j): (points_i, points_j, confidence_i, confidence_j)"
        )
    checked = sorted((_checked(key, value) for key, value in pairs.items()), key=lambda pair: pair.images)
    sizes: dict[int, tuple[int, ...]] = {}
    for pair in checked:
        for image, confidence in zip(pair.images, pair.confidence, strict=True):
            if sizes.setdefault(image, tuple(confidence.shape)) != confidence.shape:
                raise InputError(
                    f"image {image} is {list(confidence.shape)} in pair {pair.images}, but {list(sizes[image])} in "
                    "another. Give it one size in all its pairs."
                )
    usable = [pair for pair in checked if all(each.count_nonzero() >= 3 for each in pair.confidence)]
    used = {image for pair in usable for image in pair.images}
    if (alone := next((image for image in range(max(sizes) + 1) if image not in used), None)) is not None:
        raise InputError(
            f"the pairs do not connect image {alone} to any other. Number the images from 0 without gaps, and give "
            "each a pair with confident points in both of its images."
        )
    return usable, [sizes[image] for image in range(len(sizes))]


def _checked(key: Any, value: Sequence[Any]) -> Pair:
    numbers = isinstance(key, tuple) and all(isinstance(image, Integral) and int(image) >= 0 for image in key)
    if not numbers or len(key) != 2 or key[0] == key[1]:
        raise InputError(f"a pair's key must be (i, j), the numbers of two different images from 0, not {key!r}")
    maps = [torch.as_tensor(each).detach().cpu() for each in value]
    shapes = [list(each.shape) for each in maps]
    if len(maps) != 4 or any(len(shapes[i + 2]) != 2 or shapes[i] != [*shapes[i + 2], 3] for i in range(2)):
        raise InputError(
            f"pair {key} must hold two pointmaps [H, W, 3] and then their confidences [H, W], not {shapes}"
        )
    for points, confidence in zip(maps[:2], maps[2:], strict=True):
        if not (confidence.isfinite() & (confidence >= 0)).all():
            raise InputError(f"pair {key} has confidences that are negative or not finite. Use 0 for unknown points.")
        if not (points.isfinite().all(-1) | (confidence == 0)).all():
            raise InputError(f"pair {key} has points that are not finite. Give those a confidence of 0.")
    return Pair((int(key[0]), int(key[1])), (maps[0], maps[1]), (maps[2], maps[3]))


def sample_pairs(pairs: Sequence[Pair], sizes: Sequence[tuple[int, ...]]) -> Sample:
    votes = [torch.zeros(size) for size in sizes]
    for pair in pairs:
        for image, confidence in zip(pair.images, pair.confidence, strict=True):
            votes[image] += (confidence > 0) / confidence.count_nonzero()  # so that a pair with few points keeps some
    fewest, most = _PIXELS
    count = min(max(fewest, _PIXELS_OF_ALL_PAIRS // len(pairs)), most, max(each.numel() for each in votes))
    generator, chosen = torch.Generator().manual_seed(0), []
    for each in votes:
        drawn = each.flatten().multinomial(min(count, int(each.count_nonzero())), generator=generator)
        chosen.append(drawn[torch.arange(count) % len(drawn)])
    pixels = torch.stack([centred_pixels(*size)[indices] for size, indices in zip(sizes, chosen, strict=True)])

    def of_chosen(pair: Pair, maps: tuple[Tensor, Tensor]) -> Tensor:
        return torch.stack([each.flatten(0, 1)[chosen[i]].double() for i, each in zip(pair.images, maps, strict=True)])

    weights = torch.stack([of_chosen(pair, pair.confidence) for pair in pairs])
    points = torch.stack([of_chosen(pair, pair.points) for pair in pairs]).where(weights[..., None] > 0, torch.nan)
    distances = (points - points.nanmedian(2, keepdim=True).values).norm(dim=-1)
    spread = distances.nanmedian(2, keepdim=True).values
    for pair, each in zip(pairs, spread, strict=True):
        if not (each > 0).all():
            raise InputError(f"most of an image's points in pair {pair.images} lie at one place. Leave that pair out.")
    # One wrong point could otherwise outweigh all others, by lying far enough away.
    weights = (weights * (4 * spread / distances).clamp(max=1) ** 3).nan_to_num(0)
    units = points.norm(dim=-1).flatten(1).nanmedian(1).values
    weights = F.pad(weights, (0, 1))
    weights[:, 0, -1] = _CENTRE_SHARE * weights[:, 0].sum(1)
    points, pixels = (F.pad(each, (0, 0, 0, 1)) for each in (points.nan_to_num(0) / units.view(-1, 1, 1, 1), pixels))
    return Sample(torch.tensor([pair.images for pair in pairs]), pixels, points, weights, units)
