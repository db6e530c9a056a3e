"""Global alignment (Wang et al., 2024, section 3.4): one scene and its cameras from the pointmaps of pairs.

It minimizes Σ confidence × ‖χ - σ P X‖ / σ over all pixels of all pairs. X is a pair's point, σ and P are that pair's
scale and rigid motion, and χ is the pixel's point in the world, which lies on its ray. The pairs, the cameras and the
depths are fitted in turn, each by reweighted least squares.

The paper does not divide by σ. Its cost then falls wherever the scene shrinks, which bends a long chain of pairs.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from accel_train.errors import InputError
from accel_train.recipes.pointmap.fitting import Cameras, Similarities, fit_similarities, reweighted
from accel_train.recipes.pointmap.pairs import Pair, Sample, centred_pixels, read_pairs, sample_pairs

_ROUNDS = 200  # at most
_TOLERANCE = 1e-5  # of a camera's change in one round: in radians, in log focal length, and relative to the scene


class Scene(NamedTuple):
    """What `align` finds, in float32 on the CPU. The world's frame is that of camera 0."""

    camera_to_world: Tensor  # [N, 4, 4], with OpenCV's axes
    focals: Tensor  # [N], in pixels
    points: Tensor | list[Tensor]  # [N, H, W, 3], or a list if the images differ in size
    confidence: Tensor | list[Tensor]  # likewise [N, H, W]: the highest that any pair gave


@torch.no_grad()
def align(pairs: Mapping[tuple[int, int], Sequence[Any]]) -> Scene:
    """Join the pointmaps of pairs of images into one scene, with a pose and a focal length for each image.

    The result has `camera_to_world` [N, 4, 4], `focals` [N], `points` [N, H, W, 3] and `confidence` [N, H, W].
    Pixels are taken to be square, and each principal point to lie at its image's centre.

    Args:
        pairs: `pairs[i, j]` is `(points_i, points_j, confidence_i, confidence_j)`, as tensors or arrays. Points are
            [H, W, 3] in camera i's frame, at any scale, and confidences [H, W] are weights of 0 or more.
            Images are numbered from 0, and the pairs must connect them all. One order of each pair is enough.

    Example:
        >>> import torch
        >>> from accel_train.recipes.pointmap import Rooms, align
        >>> views = Rooms(size=(16, 24)).walk(0, count=3, degrees=20)
        >>> def pair(*two):
        ...     pose = two[0]["camera_pose"]
        ...     return *((view["pts3d"] - pose[:3, 3]) @ pose[:3, :3] for view in two), *torch.ones(2, 16, 24)
        >>> scene = align({(i, i + 1): pair(views[i], views[i + 1]) for i in range(2)})
        >>> scene.points.shape, torch.allclose(scene.focals, views[0]["camera_intrinsics"][0, 0], rtol=1e-3)
        (torch.Size([3, 16, 24, 3]), True)
    """
    given, sizes = read_pairs(pairs)
    sample = sample_pairs(given, sizes)
    world, known = _grow(sample)
    motions = _place(sample.points.flatten(1, 2), world[sample.images].flatten(1, 2), _shared(sample, known).flatten(1))
    cameras, motions = _refine(sample, _first_cameras(sample, motions, world, known), motions, world)

    # Into camera 0's frame, and to the scale at which the factors on the pairs as they were given have a product of 1.
    scales = motions.scale / sample.units
    unit, back, origin = scales.log().mean().exp(), cameras.rotation[0], cameras.centre[0]
    motions = Similarities(scales / unit, back.T @ motions.rotation, (motions.shift - origin) @ back / unit)
    cameras = Cameras(cameras.focal, back.T @ cameras.rotation, (cameras.centre - origin) @ back / unit)
    poses = torch.eye(4).repeat(len(sizes), 1, 1)
    poses[:, :3, :3], poses[:, :3, 3] = cameras.rotation, cameras.centre
    points, confidence = zip(*(_fuse(i, given, motions, cameras) for i in range(len(sizes))), strict=True)
    join = torch.stack if len(set(sizes)) == 1 else list
    return Scene(poses, cameras.focal.float(), join(points), join(confidence))


def _shared(sample: Sample, known: Tensor) -> Tensor:
    """The weights [E, 2, P] of the pairs' points whose place in the world is `known` [N, P]."""
    return torch.minimum(sample.weights, known[sample.images])


def _place(source: Tensor, target: Tensor, confidence: Tensor) -> Similarities:
    weights = confidence
    for _ in range(10):
        motions = fit_similarities(source, target, weights)
        weights = reweighted(confidence, (motions.move(source) - target).norm(dim=-1))
    return motions


def _grow(sample: Sample) -> tuple[Tensor, Tensor]:
    """First points [N, P, 3] and their weights, from a spanning tree of the most confident pairs."""
    world, known = torch.zeros_like(sample.pixels), torch.zeros_like(sample.pixels[..., 0])
    strength = sample.weights.sum(2)
    best = strength.prod(1).argmax()
    world[sample.images[best]], known[sample.images[best]] = sample.points[best], sample.weights[best]
    known[:, -1] = 0  # the cameras' centres come later
    while not (placed := known.any(1)).all():
        shared = _shared(sample, known)
        usable = (shared.count_nonzero(2) >= 3) & ~placed[sample.images].flip(1)
        if not usable.any():
            joined, apart = (side.nonzero()[:, 0].tolist() for side in (placed, ~placed))
            raise InputError(
                f"the pairs do not connect images {apart} to images {joined}. Add a pair with one image of each group "
                "and confident points in both, or align each group by itself."
            )
        pair, side = divmod(int((usable * shared.sum(2) * strength.flip(1)).argmax()), 2)
        old, new = sample.images[pair, [side, 1 - side]]
        motion = _place(sample.points[pair, side][None], world[old][None], shared[pair, side][None])
        world[new] = motion.move(sample.points[pair, 1 - side][None])[0]
        known[new, :-1] = sample.weights[pair, 1 - side, :-1]
    return world, known


def _first_cameras(sample: Sample, motions: Similarities, world: Tensor, known: Tensor) -> Cameras:
    """A pair's frame is its first camera's. An image that comes first in no pair is located by its points."""
    strength, found = sample.weights.sum(2).prod(1), []
    for image, pixels in enumerate(sample.pixels):
        leads = sample.images[:, 0] == image
        if leads.any():
            pair = int((strength * leads).argmax())
            focal = _focal(pixels, sample.points[pair, 0], sample.weights[pair, 0], image)
            found.append(Cameras(focal, motions.rotation[pair], motions.shift[pair]))
        else:
            found.append(_locate(pixels[:-1], world[image, :-1], known[image, :-1]))
    return Cameras(*map(torch.stack, zip(*found, strict=True)))


def _focal(pixels: Tensor, points: Tensor, weights: Tensor, image: int) -> Tensor:
    """The weighted median of the focal lengths that each of a camera's own points asks for."""
    focals = pixels[:, :2].norm(dim=1) * points[:, 2] / points[:, :2].norm(dim=1)
    usable = focals.isfinite() & (focals > 0) & (weights > 0)
    if not usable.any():
        raise InputError(f"image {image} has no point in front of its camera. Give points with z forward, and y down.")
    focals, order = focals[usable].sort()
    mass = weights[usable][order].cumsum(0)
    return focals[torch.searchsorted(mass, mass[-1] / 2)]


def _locate(pixels: Tensor, points: Tensor, confidence: Tensor) -> Cameras:
    """The one camera that sees `points` at `pixels`. The search starts from planes of several tilts through them."""
    focal = 2 * pixels[:, :2].abs().max()
    rays = pixels / F.pad(focal.expand(2), (0, 1), value=1.0)
    tilts = torch.cartesian_prod(*torch.tensor([[-0.8, 0, 0.8]] * 2, dtype=rays.dtype))
    planes = rays / (1 + tilts @ rays[:, :2].T)[..., None]
    pixels, points, confidence = (each.expand(len(tilts), *each.shape) for each in (pixels, points, confidence))
    start = _place(planes, points, confidence)
    cameras = Cameras(focal.expand(len(tilts)), start.rotation, start.shift)
    for _ in range(30):
        distances = (cameras.nearest(pixels, points) - points).norm(dim=-1)
        cameras = cameras.improved(pixels, points, reweighted(confidence, distances))
    best = (confidence * (cameras.nearest(pixels, points) - points).norm(dim=-1)).sum(1).argmin()
    return Cameras(*(field[best] for field in cameras))


def _refine(sample: Sample, cameras: Cameras, motions: Similarities, world: Tensor) -> tuple[Cameras, Similarities]:
    images, source = sample.images.flatten(), sample.points.flatten(1, 2)
    confidence = sample.weights.flatten(0, 1)
    world = cameras.nearest(sample.pixels, world)
    for _ in range(_ROUNDS):
        moved = motions.move(source).view(len(images), -1, 3)
        scales = motions.scale.repeat_interleave(2)[:, None]
        weights = reweighted(confidence, (moved - world[images]).norm(dim=-1) / scales) / scales**2
        total = torch.zeros_like(world[..., 0]).index_add_(0, images, weights)
        means = torch.zeros_like(world).index_add_(0, images, moved * weights[..., None])
        means /= total.where(total > 0, 1)[..., None]
        before, cameras = cameras, cameras.improved(sample.pixels, means, total)
        world = cameras.nearest(sample.pixels, means)
        motions = fit_similarities(world[images].view_as(source), source, weights.view(len(source), -1)).inverse()
        if (_relative(cameras) - _relative(before)).abs().max() < _TOLERANCE:
            break
    return cameras, motions


def _relative(cameras: Cameras) -> Tensor:
    """The cameras as numbers [N, 13] that stay the same when the whole scene moves."""
    back = cameras.rotation[0]
    centres = (cameras.centre - cameras.centre[0]) @ back
    return torch.cat([cameras.focal.log()[:, None], (back.T @ cameras.rotation).flatten(1), centres], 1)


def _fuse(image: int, pairs: Sequence[Pair], motions: Similarities, cameras: Cameras) -> tuple[Tensor, Tensor]:
    """The points [H, W, 3] and confidence of all of an image's pixels. A point that no pair gave is NaN."""
    seen = [(e, pair, pair.images.index(image)) for e, pair in enumerate(pairs) if image in pair.images]
    points = torch.stack([pair.points[side] for _, pair, side in seen]).double()
    confidence = torch.stack([pair.confidence[side] for _, pair, side in seen]).double()
    size = points.shape[1:3]
    points = Similarities(*(field[[e for e, _, _ in seen]] for field in motions)).move(points.flatten(1, 2))
    camera, pixels = Cameras(*(field[image, None] for field in cameras)), centred_pixels(*size)[None]
    # Where no pair is confident, all count alike.
    trust = confidence.flatten(1).where(confidence.flatten(1).any(0), 1) * points.isfinite().all(-1)
    points = points.nan_to_num(0, 0, 0)
    world = camera.nearest(pixels, points.where(trust[..., None] > 0, torch.nan).nanmedian(0).values)
    for _ in range(10):
        weights = reweighted(trust, (points - world).norm(dim=-1))
        world = camera.nearest(pixels, (weights[..., None] * points).sum(0) / weights.sum(0)[:, None])
    return world.view(*size, 3).float(), confidence.amax(0).float()
