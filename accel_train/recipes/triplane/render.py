"""Shaded pictures of meshes and point clouds, without OpenGL."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from accel_train.errors import require
from accel_train.mesh import Mesh, area_vectors

pcu = require("point_cloud_utils", "triplane")
spatial = require("scipy.spatial", "triplane")

TRUTH, PREDICTION, SCAN = (0.74, 0.76, 0.8), (0.3, 0.56, 0.92), (0.96, 0.6, 0.25)
_HALF_VIEW = 1.5
_LIGHT = np.array([-0.45, 0.65, 0.61])


def _camera(azimuth: float, elevation: float = 0.4) -> np.ndarray:
    """Rows: right, up and towards the camera. Up is +y."""
    right = np.array([np.cos(azimuth), 0, -np.sin(azimuth)])
    towards = np.array([np.sin(azimuth) * np.cos(elevation), np.sin(elevation), np.cos(azimuth) * np.cos(elevation)])
    return np.stack([right, np.cross(towards, right), towards])


def _cast_rays(mesh: Mesh, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The pixels that a mesh covers, and its normals there."""
    x, y = np.meshgrid(*[((np.arange(size) + 0.5) * 2 / size - 1) * _HALF_VIEW] * 2)
    origins = np.stack([x.ravel(), -y.ravel(), np.full(x.size, 4.0)], 1)
    directions = np.tile([0.0, 0.0, -1.0], (len(origins), 1))
    face, _, distance = pcu.ray_mesh_intersection(mesh.vertices, mesh.faces.astype(np.int32), origins, directions)
    pixels = np.flatnonzero(np.isfinite(distance))
    return pixels, area_vectors(mesh)[face[pixels]]


def _splat(points: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The same for points, drawn as discs that just close the gaps between them."""
    points = np.unique(points, axis=0)
    tree, neighbours = spatial.KDTree(points), range(1, min(12, len(points)) + 1)
    pixel_size = 2 * _HALF_VIEW / size
    radius = np.clip(0.8 * np.median(tree.query(points[:: len(points) // 500 + 1], neighbours)[0][:, -1]), 0, 0.04)
    reach = int(radius / pixel_size) + 1
    places = (points[:, :2] * [1, -1] + _HALF_VIEW) / pixel_size
    nearest, owner = np.full(size * size, -np.inf), np.full(size * size, -1)
    for offset in np.mgrid[-reach : reach + 1, -reach : reach + 1].reshape(2, -1).T:
        corner = np.floor(places) + offset
        rise = max(radius, 0.71 * pixel_size) ** 2 - ((corner + 0.5 - places) ** 2).sum(1) * pixel_size**2
        shown = np.flatnonzero((rise > 0) & ((corner >= 0) & (corner < size)).all(1))
        pixel, height = (corner[shown] @ [1, size]).astype(np.int64), points[shown, 2] + np.sqrt(rise[shown])
        np.maximum.at(nearest, pixel, height)
        owner[pixel[height == nearest[pixel]]] = shown[height == nearest[pixel]]
    pixels = np.flatnonzero(owner >= 0)
    visible, which = np.unique(owner[pixels], return_inverse=True)
    patches = points[tree.query(points[visible], neighbours)[1]]
    patches -= patches.mean(1, keepdims=True)
    return pixels, np.linalg.eigh(patches.transpose(0, 2, 1) @ patches)[1][which, :, 0]


def render(shape: Mesh | np.ndarray, colour: tuple[float, ...], size: int = 192, azimuth: float = 0.6) -> Tensor:
    """A picture [3, size, size] of a mesh or of points [N, 3] that lie within ±1.1."""
    is_mesh = isinstance(shape, Mesh)
    vertices = np.asarray(shape.vertices if isinstance(shape, Mesh) else shape, np.float64) @ _camera(azimuth).T
    fine = 2 * size if is_mesh else size  # averaged down, for smooth edges
    picture = np.ones((fine * fine, 3), np.float32)
    if len(vertices):
        pixels, normals = (
            _cast_rays(Mesh(vertices, shape.faces), fine) if isinstance(shape, Mesh) else _splat(vertices, fine)
        )
        normals *= np.where(normals[:, 2:] < 0, -1, 1) / np.linalg.norm(normals, axis=1, keepdims=True).clip(1e-30)
        picture[pixels] = np.outer(0.3 + 0.6 * (normals @ _LIGHT).clip(0) + 0.18 * normals[:, 2], colour).clip(0, 1)
    return F.avg_pool2d(torch.from_numpy(picture.T.reshape(3, fine, fine)), fine // size)
