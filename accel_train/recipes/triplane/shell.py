"""The solid that a mesh of sheets stands for: all that lies close to its surface, and all that this wall encloses."""

import itertools

import numpy as np

from accel_train.errors import require
from accel_train.mesh import Cloud, Mesh

pcu = require("point_cloud_utils", "triplane")
ndimage = require("scipy.ndimage", "triplane")

_CORNERS = np.array(list(itertools.product((0, 1), repeat=3)))
_BLOCK = 8  # nodes along the side of the coarsest blocks in which the wall is looked for


class Shell:
    """For a mesh within [-1, 1]. The wall reaches `thickness` to either side of the surface.

    The outside is flooded on a grid whose spacing is the thickness, so that no step can jump the wall.
    """

    def __init__(self, mesh: Mesh, thickness: float) -> None:
        self.mesh = Mesh(np.ascontiguousarray(mesh.vertices, np.float64), np.ascontiguousarray(mesh.faces, np.int32))
        self.thickness = thickness
        self._size = _BLOCK * int(np.ceil((2 / thickness + 8) / _BLOCK))  # with free nodes all round the wall
        self._middle = self._size // 2
        regions, _ = ndimage.label(~self._wall())
        self._is_outside = regions == regions[0, 0, 0]

    def contains(self, points: np.ndarray) -> np.ndarray:
        return self._is_enclosed(points) | (np.linalg.norm(self._offsets(points), axis=1) <= self.thickness)

    def sample(self, count: int, rng: np.random.Generator) -> Cloud:
        """Points on the outside of the solid, nearly uniform: those of a thin layer round it, moved onto it."""
        border = np.argwhere(ndimage.maximum_filter(self._is_outside, 3) & ~ndimage.minimum_filter(self._is_outside, 3))
        points, normals = np.empty((2, 0, 3))
        while len(points) < count:
            drawn = self._positions(rng.choice(border, count) + rng.uniform(-0.5, 0.5, (count, 3)))
            offsets = self._offsets(drawn)
            distances = np.linalg.norm(offsets, axis=1)
            kept = (distances > self.thickness) & (distances < 1.5 * self.thickness) & ~self._is_enclosed(drawn)
            outwards = offsets[kept] / distances[kept, None]
            points = np.concatenate([points, (drawn - offsets)[kept] + self.thickness * outwards])
            normals = np.concatenate([normals, outwards])
        return Cloud(points[:count], normals[:count])

    def _wall(self) -> np.ndarray:
        """Which nodes lie in the wall. Blocks of nodes are halved for as long as they may reach it."""
        side = _BLOCK
        starts = side * np.argwhere(np.ones([self._size // side] * 3))
        while True:
            radius = (side - 1) / 2
            distances = np.linalg.norm(self._offsets(self._positions(starts + radius)), axis=1)
            starts = starts[distances <= self.thickness * (1 + np.sqrt(3) * radius)]
            if side == 1:
                break
            side //= 2
            starts = (starts[:, None] + side * _CORNERS).reshape(-1, 3)
        wall = np.zeros([self._size] * 3, bool)
        wall[tuple(starts.T)] = True
        return wall

    def _is_enclosed(self, points: np.ndarray) -> np.ndarray:
        """Whether the flood has reached no corner of each point's cell."""
        cells = np.floor(points / self.thickness + self._middle).astype(np.int64).clip(0, self._size - 2)
        return ~np.any([self._is_outside[tuple((cells + corner).T)] for corner in _CORNERS], axis=0)

    def _positions(self, nodes: np.ndarray) -> np.ndarray:
        return (nodes - self._middle) * self.thickness

    def _offsets(self, points: np.ndarray) -> np.ndarray:
        """To each point from the nearest point of the mesh."""
        _, faces, weights = pcu.closest_points_on_mesh(np.ascontiguousarray(points, np.float64), *self.mesh)
        return points - np.einsum("nc,ncx->nx", weights, self.mesh.vertices[self.mesh.faces[faces]])
