"""The mesh of an occupancy field, from few queries: a coarse grid finds the surface, and the fine one follows it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np
import torch

from accel_train.errors import InputError, require
from accel_train.mesh import Mesh
from accel_train.occupancy.iou import Decode, logit_of, queries_at_once
from accel_train.runtime.nested import tensors

MAX_RESOLUTION = 1025
_SURE = 1e3  # the logit that stands for certainty

# From grid indices [N, 3] to logits [N], less that of the threshold.
_Field = Callable[[np.ndarray], np.ndarray]


def check_resolution(name: str, resolution: int) -> None:
    if not isinstance(resolution, Integral) or not 3 <= resolution <= MAX_RESOLUTION:
        raise InputError(f"{name} must be between 3 and {MAX_RESOLUTION}, and an integer, not {resolution}")


@torch.no_grad()
def extract_mesh(
    decode: Decode,
    latents: Any,
    *,
    resolution: int = 257,
    coarse_resolution: int = 65,
    bound: float = 1.1,
    threshold: float = 0.5,
    chunk_size: int | None = None,
    device: torch.device | str | None = None,
) -> Mesh:
    """The surface of one shape by marching cubes, with the fine grid decoded only near that surface.

    Each connected piece of the result is the one that the dense grid gives, however thin its parts. A separate piece
    or a cavity that holds no point of the coarse grid may be missing. It needs the `surfaces` extra.

    Args:
        decode: (latents, points [1, q, 3]) → logits [1, q], as for `evaluate_occupancy`.
        latents: of one shape. They are only passed on to `decode`.
        resolution: points along each axis of the fine grid.
        coarse_resolution: the same for the grid that is decoded everywhere. At `resolution` or more, nothing is missed.
        bound: the grids span ±bound. A shape that reaches further is cut off there, and closed.
        threshold: the probability of being inside at which the surface lies.
        chunk_size: the most queries in one call of `decode`. Default: what suits the device.
        device: of the queries. Default: that of the first tensor in `latents`, or else the CPU.

    Returns:
        A closed mesh in NumPy arrays, facing outwards. It has no faces if nothing is inside.

    Example:
        >>> import accel_train as at
        >>> ball = at.extract_mesh(lambda radius, points: radius - points.norm(dim=2), 0.5, resolution=129)
        >>> print(ball.vertices.max(0).round(3))
        [0.5 0.5 0.5]
    """
    measure = require("skimage.measure", "surfaces")
    check_resolution("resolution", resolution)
    check_resolution("coarse_resolution", coarse_resolution)
    if not 0 < bound < math.inf:
        raise InputError(f"bound must be positive and finite, not {bound}")
    level = logit_of(threshold)
    if device is None:
        device = next((tensor.device for tensor in tensors(latents)), "cpu")
    axis = torch.linspace(-bound, bound, resolution, device=device)
    at_once = queries_at_once(axis.device, chunk_size)

    def field(indices: np.ndarray) -> np.ndarray:
        chunks = torch.from_numpy(indices).to(axis.device).split(at_once)
        logits = torch.cat([_logits(decode, latents, axis[chunk]) for chunk in chunks]).cpu().numpy()
        if np.isnan(logits).any():
            raise InputError("the decoder gave NaN logits. Check its weights.")
        return np.nan_to_num(logits - level, posinf=_SURE, neginf=-_SURE)

    volume = _volume(field, resolution, min(coarse_resolution, resolution), at_once)
    if volume.max() <= 0:
        return Mesh(np.empty((0, 3)), np.empty((0, 3), np.int64))
    vertices, faces, _, _ = measure.marching_cubes(volume, 0.0, gradient_direction="ascent")
    spacing = 2 * bound / (resolution - 1)
    return Mesh((vertices.astype(np.float64) - 1) * spacing - bound, faces.astype(np.int64))


def _logits(decode: Decode, latents: Any, points: torch.Tensor) -> torch.Tensor:
    logits = decode(latents, points[None])
    if logits.numel() != len(points):
        raise InputError(
            f"decode gave logits of shape {list(logits.shape)} for points of shape {[1, *points.shape]}. "
            "Give it the latents of one shape, and return one logit for each point."
        )
    return logits.flatten().float()


def _volume(field: _Field, resolution: int, coarse_resolution: int, at_once: int) -> np.ndarray:
    """The fine grid inside an empty border, exact at the corners of every cell that the surface crosses."""
    coarse_axis = np.linspace(0, resolution - 1, coarse_resolution).round().astype(np.int64)
    coarse = _decode_everywhere(field, coarse_axis, at_once)
    nearest = np.abs(np.arange(resolution)[:, None] - coarse_axis).argmin(1)
    nearest = np.concatenate([[0], nearest + 1, [coarse_resolution + 1]])  # the border stays one point thick
    volume = np.pad(coarse, 1, constant_values=-_SURE).take(nearest, 2).take(nearest, 1).take(nearest, 0)
    if coarse_resolution < resolution:
        is_guess = np.pad(np.ones((resolution,) * 3, bool), 1)
        is_guess[np.ix_(*[coarse_axis + 1] * 3)] = False
        _follow_surface(field, volume, is_guess)
    return volume


def _decode_everywhere(field: _Field, axis: np.ndarray, at_once: int) -> np.ndarray:
    """In slabs, since the indices of a large grid would take six times the memory of its logits."""
    size = len(axis)
    values = np.empty((size,) * 3, np.float32)
    thickness = max(1, at_once // size**2)
    for first in range(0, size, thickness):
        slab = slice(first, first + thickness)
        indices = np.stack(np.meshgrid(axis[slab], axis, axis, indexing="ij"), axis=-1)
        values[slab] = field(indices.reshape(-1, 3)).reshape(-1, size, size)
    return values


def _follow_surface(field: _Field, volume: np.ndarray, is_guess: np.ndarray) -> None:
    """Decode guesses in place, until no cell with a guess at a corner has corners both inside and outside.

    Such a cell is either one from the start, or has a corner whose guess proves to be on the wrong side.
    """
    size = len(volume)
    neighbours = np.array(list(itertools.product((-1, 0, 1), repeat=3))) @ [size**2, size, 1]
    due = np.flatnonzero(_near_other_side(volume > 0) & is_guess)
    values, is_guess = volume.reshape(-1), is_guess.reshape(-1)
    while len(due):
        logits = field(np.stack(np.unravel_index(due, volume.shape), axis=1) - 1)
        wrong = due[(logits > 0) != (values[due] > 0)]
        values[due] = logits
        is_guess[due] = False
        found = []
        for step in neighbours:
            near = wrong + step
            found.append(near[is_guess[near]])
            is_guess[near] = False  # so that the next step does not find them again
        due = np.sort(np.concatenate(found))


def _near_other_side(is_inside: np.ndarray) -> np.ndarray:
    """Whether any of a point's 26 neighbours is on the other side. Nothing is promised of the grid's border."""
    size = len(is_inside)
    # Shifts of the flat grid take a tenth of the time of scipy.ndimage's filters.
    flat = is_inside.reshape(-1)
    return (_dilated(flat, size) & _dilated(~flat, size)).reshape(is_inside.shape)


def _dilated(flat: np.ndarray, size: int) -> np.ndarray:
    for step in (1, size, size**2):
        wider = flat.copy()
        wider[step:] |= flat[:-step]
        wider[:-step] |= flat[step:]
        flat = wider
    return flat
