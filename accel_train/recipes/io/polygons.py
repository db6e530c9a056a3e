"""Cutting polygons into triangles."""

from collections.abc import Sequence

import numpy as np

MAX_CORNERS = 10_000

Polygons = Sequence[Sequence[int]] | np.ndarray  # the vertex indices of each


@np.errstate(all="ignore")  # faces with non-finite corners are dropped later
def triangulate(vertices: np.ndarray, polygons: Polygons) -> np.ndarray:
    """Triangles [F, 3] that cover the polygons, concave ones too, and keep their orientation."""
    by_size: dict[int, list] = {}
    for polygon in polygons:
        by_size.setdefault(len(polygon), []).append(polygon)
    triangles = [np.empty((0, 3), np.int64)]
    for size, group in by_size.items():
        if size < 3:  # points and lines
            continue
        if size > MAX_CORNERS:
            raise ValueError(f"a face has {size} corners, and the limit is {MAX_CORNERS}. Export it as triangles.")
        corners = np.array(group, np.int64)
        if corners.min() < 0 or corners.max() >= len(vertices):
            raise ValueError(f"a face uses a vertex that is not among the file's {len(vertices)}")
        fans = np.stack([np.repeat(corners[:, :1], size - 2, 1), corners[:, 1:-1], corners[:, 2:]], -1)
        if size > 3:
            spokes = vertices[corners[:, 1:]] - vertices[corners[:, :1]]
            areas = np.cross(spokes[:, :-1], spokes[:, 1:])
            normals = areas.sum(1)
            for index in np.flatnonzero((np.einsum("ptx,px->pt", areas, normals) < 0).any(1)):  # the fan folds over
                fans[index] = corners[index][_clip_ears(vertices[corners[index]], normals[index])]
        triangles.append(fans.reshape(-1, 3))
    return np.concatenate(triangles)


def _clip_ears(corners: np.ndarray, normal: np.ndarray) -> np.ndarray:
    """Ear clipping, as positions [n - 2, 3] in the polygon. One that crosses itself still ends."""
    axis = np.abs(normal).argmax()
    flat = corners[:, (axis + 1) % 3] + 1j * np.sign(normal[axis]) * corners[:, (axis + 2) % 3]  # anticlockwise
    left = list(range(len(flat)))
    triangles = []
    at = misses = 0
    while len(left) > 2:
        at %= len(left)
        ear = [left[at - 1], left[at], left[(at + 1) % len(left)]]
        a, b, c = flat[ear]
        others = flat[left]
        covered = (others != a) & (others != b) & (others != c)
        for start, end in ((a, b), (b, c), (c, a)):
            covered &= ((others - start) * np.conj(end - start)).imag >= 0
        if misses >= len(left) or (((c - b) * np.conj(b - a)).imag > 0 and not covered.any()):
            triangles.append(ear)
            del left[at]
            misses = misses if misses > len(left) else 0  # once no ear is left, stop looking for one
        else:
            at, misses = at + 1, misses + 1
    return np.array(triangles)
