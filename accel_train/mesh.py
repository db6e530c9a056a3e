"""Triangle meshes, and points on them."""

from typing import Any, NamedTuple

import numpy as np
import torch


class Mesh(NamedTuple):
    """A triangle mesh, in arrays or tensors. `Task.preview` may return one.

    Args:
        vertices: [V, 3] positions.
        faces: [F, 3] indices of vertices, from 0.

    Example:
        >>> import torch, accel_train as at
        >>> triangle = at.Mesh(torch.eye(3), torch.tensor([[0, 1, 2]]))
        >>> len(triangle.faces)
        1
    """

    vertices: Any
    faces: Any


class Cloud(NamedTuple):
    """Points [N, 3] on a surface, and its unit normals there."""

    points: np.ndarray
    normals: np.ndarray


def as_array(value: Any) -> np.ndarray:
    """An array of a list, or of a tensor on any device. NumPy has no bfloat16, so float tensors become float32."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        return (value.float() if value.is_floating_point() else value).numpy()
    return np.asarray(value)


def area_vectors(mesh: Mesh) -> np.ndarray:
    """Each face's normal times its area, [F, 3], for a mesh in arrays."""
    a, b, c = mesh.vertices[mesh.faces.T]
    return np.cross(b - a, c - a) / 2


def unit_vectors(vectors: np.ndarray) -> np.ndarray:
    """Vectors [N, 3] at a length of 1. Those of length 0 stay so."""
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors / np.where(lengths > 0, lengths, 1)


def sample_cloud(mesh: Mesh, count: int, rng: np.random.Generator) -> Cloud:
    """`count` points, uniform over the surface of a mesh in arrays."""
    vectors = area_vectors(mesh)
    areas = np.cumsum(np.linalg.norm(vectors, axis=1))
    chosen = np.searchsorted(areas, rng.random(count) * areas[-1])
    weights = rng.dirichlet(np.ones(3), count)
    points = np.einsum("nc,ncx->nx", weights, mesh.vertices[mesh.faces[chosen]])
    return Cloud(points, unit_vectors(vectors[chosen]))
