"""Leaving out what floats apart from a shape: stray points of a scan, and specks of a predicted mesh."""

from pathlib import Path

import numpy as np

from accel_train.errors import require
from accel_train.mesh import Mesh, area_vectors
from accel_train.runtime.console import warn

sparse = require("scipy.sparse", "triplane")
csgraph = require("scipy.sparse.csgraph", "triplane")
spatial = require("scipy.spatial", "triplane")

_STRAY_GROUP = 0.005  # the largest share of a cloud that one group of strays may have
_ALL_STRAYS = 0.05  # and all groups together
_SPECK = 0.01  # of the largest piece's area


def without_strays(points: np.ndarray, name: Path | str, gap: float = 0.08) -> np.ndarray:
    """`points` [N, 3] in their order, less small groups that lie apart from the rest.

    Apart is farther than `gap` times the cloud's size, and than its own spacing explains.
    """
    low, high = np.quantile(points, [_ALL_STRAYS, 1 - _ALL_STRAYS], axis=0)
    size = float((high - low).max())
    if len(points) * _ALL_STRAYS < 1 or not size > 0:
        return points
    distinct = np.unique(points, axis=0)
    reach = max(gap * size, 1.5 * float(np.quantile(_spacing(distinct, distinct[:: len(distinct) // 2000 + 1]), 0.9)))
    while True:
        groups = _groups(points, reach)
        stray = np.bincount(groups)[groups] <= max(1, _STRAY_GROUP * len(points))
        if stray.mean() <= _ALL_STRAYS:
            break
        reach *= 2  # so many are the shape itself, as when it was scanned in lines
    if stray.any():  # A thin part that is sparsely sampled has gaps, which the spacing beside them explains.
        shape = np.unique(points[~stray], axis=0)
        distances, nearest = spatial.KDTree(shape).query(points[stray])
        stray &= ~np.isin(groups, groups[stray][distances <= _spacing(shape, shape[nearest])])
    if stray.any():
        warn(f"{name}: left out {stray.sum():,} of {len(points):,} points, which lie apart from the rest")
    return points[~stray]


def _spacing(cloud: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The distance from each of these points of the cloud to its eighth neighbour."""
    return spatial.KDTree(cloud).query(points, [min(9, len(cloud))])[0][:, 0]


def _groups(points: np.ndarray, reach: float) -> np.ndarray:
    """A number for each point, which those share that are joined by hops of about `reach`."""
    cells, cell_of = np.unique(np.floor(points.astype(float) / (reach / 3)), axis=0, return_inverse=True)
    return _components(len(cells), spatial.KDTree(cells).query_pairs(3.5, output_type="ndarray"))[cell_of.ravel()]


def without_specks(mesh: Mesh) -> Mesh:
    """A mesh in arrays, less the pieces that are tiny beside its largest."""
    if not len(mesh.faces):
        return mesh
    piece = _components(len(mesh.vertices), np.vstack([mesh.faces[:, :2], mesh.faces[:, 1:]]))[mesh.faces[:, 0]]
    areas = np.bincount(piece, np.linalg.norm(area_vectors(mesh), axis=1))
    used, faces = np.unique(mesh.faces[areas[piece] >= _SPECK * areas.max()], return_inverse=True)
    return Mesh(mesh.vertices[used], faces.reshape(-1, 3))


def _components(count: int, links: np.ndarray) -> np.ndarray:
    graph = sparse.coo_array((np.ones(len(links), bool), tuple(links.T)), shape=(count, count))
    return csgraph.connected_components(graph, directed=False)[1]
