"""How close a predicted surface is to the true one: Chamfer distances, F-score and normal consistency."""

from __future__ import annotations

import math
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from accel_train.errors import InputError, require
from accel_train.mesh import Cloud, Mesh, area_vectors, as_array, sample_cloud, unit_vectors

POINTS = 100_000
_PATCH = 12  # the points from which a missing normal is estimated


class _Matches(NamedTuple):
    """For each point of one surface: how far the other's nearest point is, and |cos| of their normals' angle."""

    distances: np.ndarray
    cosines: np.ndarray


def surface_scores(predicted: Mesh, truth: Mesh, *, distance: float = 0.01, points: int = POINTS) -> dict[str, float]:
    """Compare two meshes in their own units, by random points on each and their nearest neighbours on the other.

    The same meshes always get the same scores. A prediction without area gets the worst scores that anything within
    the truth's bounding box could: every distance is that box's diagonal, and the other two scores are 0.
    It needs the `surfaces` extra.

    Args:
        predicted: a mesh, which may be open or empty.
        truth: a mesh with some area.
        distance: below which a point counts as matched, for the F-score.
        points: how many are drawn on each mesh.

    Returns:
        `chamfer_l1`, half the sum of both mean distances; `chamfer_l2`, the sum of both mean squared distances;
        `f_score`, the harmonic mean of the matched shares of both; and `normal_consistency`, the mean absolute cosine
        between the normals of nearest points, both ways.

    Example:
        >>> import torch, accel_train as at
        >>> floor = at.Mesh(torch.tensor([[0.0, 0, 0], [1, 0, 0], [0, 1, 0]]), [[0, 1, 2]])
        >>> ceiling = at.Mesh(floor.vertices + torch.tensor([0, 0, 0.5]), floor.faces)
        >>> {key: round(score, 3) for key, score in at.surface_scores(ceiling, floor, points=10_000).items()}
        {'chamfer_l1': 0.5, 'chamfer_l2': 0.5, 'f_score': 0.0, 'normal_consistency': 1.0}
    """
    if not isinstance(points, Integral) or points < 1:
        raise InputError(f"points must be a positive integer, not {points!r}")
    scores = compare(predicted, cloud_of_mesh(truth, points), distance)
    del scores["empty"]
    return scores


def check_distance(distance: float) -> None:
    if not 0 < distance < math.inf:
        raise InputError(f"distance must be positive and finite, not {distance}")


def compare(predicted: Mesh, truth: Cloud, distance: float) -> dict[str, float]:
    """`surface_scores` on as many points as the truth has, and `empty`: 1 for a prediction without area, else 0."""
    check_distance(distance)
    predicted = _checked(predicted, "the predicted mesh")
    if not area_vectors(predicted).any():
        diagonal = float(np.linalg.norm(np.ptp(truth.points, axis=0)))
        worst = {"chamfer_l1": diagonal, "chamfer_l2": 2 * diagonal**2, "f_score": 0.0, "normal_consistency": 0.0}
        return worst | {"empty": 1.0}
    cloud = sample_cloud(predicted, len(truth.points), np.random.default_rng(0))
    there, back = _match(cloud, truth), _match(truth, cloud)
    precision, recall = np.mean(there.distances < distance), np.mean(back.distances < distance)
    return {
        "chamfer_l1": float(there.distances.mean() + back.distances.mean()) / 2,
        "chamfer_l2": float(np.mean(there.distances**2) + np.mean(back.distances**2)),
        "f_score": float(2 * precision * recall / (precision + recall)) if precision + recall else 0.0,
        "normal_consistency": float(there.cosines.mean() + back.cosines.mean()) / 2,
        "empty": 0.0,
    }


def cloud_of_mesh(truth: Mesh, count: int = POINTS) -> Cloud:
    """Points on a true mesh, drawn independently of those that `compare` draws on the prediction."""
    truth = _checked(truth, "the true mesh")
    if not area_vectors(truth).any():
        raise InputError("the true mesh has no face with an area, so nothing can be compared with it. Leave it out.")
    return sample_cloud(truth, count, np.random.default_rng(1))


def cloud_of_points(points: Any, normals: Any = ()) -> Cloud:
    """A true surface that is known by points [N, 3]. Without normals, they are estimated."""
    points = _coordinates(points, "the true surface's points")
    normals = _coordinates(normals, "the true surface's normals")
    if not len(points) or len(normals) not in (0, len(points)):
        raise InputError(
            f"the true surface has {len(points)} points and {len(normals)} normals. "
            "Give some points, and either a normal for each or none."
        )
    return Cloud(points, unit_vectors(normals) if len(normals) else _estimate_normals(points))


def _estimate_normals(points: np.ndarray) -> np.ndarray:
    """The direction in which each point's neighbours spread least (Hoppe et al., 1992)."""
    _, neighbours = _tree(points).query(points, range(1, min(_PATCH, len(points)) + 1))
    patches = points[neighbours]
    patches -= patches.mean(1, keepdims=True)
    return np.linalg.eigh(patches.transpose(0, 2, 1) @ patches).eigenvectors[:, :, 0]


def _tree(points: np.ndarray) -> Any:
    """With these settings, queries from off the surface are twice as fast."""
    spatial = require("scipy.spatial", "surfaces")
    return spatial.KDTree(points, leafsize=32, balanced_tree=False, compact_nodes=False)


def _match(source: Cloud, target: Cloud) -> _Matches:
    """In an order that keeps neighbours together, which the cache makes several times as fast as a random one."""
    order = _tree(source.points).indices
    distances, nearest = _tree(target.points).query(source.points[order])
    cosines = (source.normals[order] * target.normals[nearest]).sum(1)
    return _Matches(distances, np.abs(cosines).clip(max=1))


def _coordinates(value: Any, name: str) -> np.ndarray:
    """Finite float64 [N, 3]."""
    array = np.asarray(value.detach().cpu().double() if isinstance(value, Tensor) else value, np.float64)
    if not array.size:
        return np.empty((0, 3))
    if array.ndim != 2 or array.shape[1] != 3:
        raise InputError(f"{name} must have the shape [N, 3], not {list(array.shape)}")
    if count := np.count_nonzero(~np.isfinite(array).all(1)):
        raise InputError(f"{count} of {name} are not finite. Remove them, or check what made them.")
    return array


def _checked(mesh: Mesh, name: str) -> Mesh:
    """The mesh in arrays. Anything with `vertices` and `faces` will do, such as trimesh's."""
    if not (hasattr(mesh, "vertices") and hasattr(mesh, "faces")):
        raise InputError(f"{name} is a {type(mesh).__name__}. Give an at.Mesh(vertices, faces).")
    vertices, faces = _coordinates(mesh.vertices, f"{name}'s vertices"), as_array(mesh.faces)
    if not faces.size:
        return Mesh(vertices, np.empty((0, 3), np.int64))
    if faces.ndim != 2 or faces.shape[1] != 3 or faces.dtype.kind not in "iu":
        raise InputError(
            f"{name}'s faces must be integers of shape [F, 3], not {faces.dtype} of shape {list(faces.shape)}. "
            "Cut polygons into triangles."
        )
    if faces.min() < 0 or faces.max() >= len(vertices):
        raise InputError(
            f"{name} has {len(vertices)} vertices, but its faces name {faces.min()} to {faces.max()}. Count from 0."
        )
    return Mesh(vertices, faces)
