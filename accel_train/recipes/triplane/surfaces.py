"""Meshes from an occupancy field, and their distance from the truth."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from accel_train.errors import InputError, require
from accel_train.evaluation.occupancy import queries_at_once
from accel_train.recipes.triplane.geometry import BOUND, sample_surface
from accel_train.reporting.previews import Mesh

measure = require("skimage.measure", "triplane")
spatial = require("scipy.spatial", "triplane")

MAX_RESOLUTION = 1025


def check_resolution(name: str, resolution: int) -> None:
    if not 3 <= resolution <= MAX_RESOLUTION:
        raise InputError(f"{name} must be between 3 and {MAX_RESOLUTION}, not {resolution}")


def extract_mesh(field: Callable[[Tensor], Tensor], resolution: int, device: torch.device) -> Mesh:
    """The closed surface at which `field(points [Q, 3])` crosses zero, by marching cubes. It may have no faces."""
    axis = torch.linspace(-BOUND, BOUND, resolution, device=device)
    volume = np.full((resolution + 2,) * 3, -1e3, np.float32)  # an empty border closes what touches the cube
    for slab, xs in enumerate(axis.split(thickness := max(1, queries_at_once(device) // resolution**2))):
        logits = field(torch.cartesian_prod(xs, axis, axis)).float().cpu().numpy()
        volume[1 + slab * thickness :][: len(xs), 1:-1, 1:-1] = logits.reshape(-1, resolution, resolution)
    if np.isnan(volume.max()):
        raise InputError("the decoder gave NaN logits. Check its weights.")
    if volume.max() <= 0:
        return Mesh(np.empty((0, 3)), np.empty((0, 3), np.int64))
    vertices, faces, _, _ = measure.marching_cubes(volume, 0.0, gradient_direction="ascent")
    return Mesh((vertices.astype(np.float64) - 1) * (2 * BOUND / (resolution - 1)) - BOUND, faces.astype(np.int64))


def surface_scores(mesh: Mesh, truth: np.ndarray, rng: np.random.Generator) -> tuple[float, float]:
    """Chamfer L2 × 1000 and F-score at 0.01, for shapes of size 1, on as many points as `truth` [N, 3] has.

    An empty mesh gets an F-score of 0, and the Chamfer distance of a point at the centre.
    """
    points = sample_surface(mesh, len(truth), rng) if len(mesh.faces) else np.zeros((1, 3))
    tree = partial(spatial.KDTree, leafsize=32, balanced_tree=False, compact_nodes=False)  # twice as fast off a surface
    there, back = tree(truth).query(points)[0] / 2, tree(points).query(truth)[0] / 2
    precision, recall = np.mean(there < 0.01), np.mean(back < 0.01)
    f_score = 2 * precision * recall / (precision + recall) if len(mesh.faces) and precision + recall else 0.0
    return float(1000 * (np.mean(there**2) + np.mean(back**2))), float(f_score)
