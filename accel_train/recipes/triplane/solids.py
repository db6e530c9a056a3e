"""Unions of boxes, balls, cylinders and rings, with exact insides and surfaces."""

import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from accel_train.recipes.triplane.geometry import frame_of, pick

Kind = Literal["box", "ball", "cylinder", "ring"]
TUBE = 0.25  # a ring's tube, beside an outer radius of 1
_POOL = 2**17
_AREAS = {"box": 24, "ball": 4 * np.pi, "cylinder": 6 * np.pi, "ring": 4 * np.pi**2 * (1 - TUBE) * TUBE}


class Solid(NamedTuple):
    """A unit solid under `point ↦ axes @ point + centre`. Cylinders and rings turn about their z axis."""

    kind: Kind
    centre: np.ndarray
    axes: np.ndarray


def level(solids: Sequence[Solid], points: np.ndarray) -> np.ndarray:
    """For points [N, 3], a value that is positive inside the union and negative outside."""
    columns = np.ascontiguousarray(points.T, np.float32)
    lowest = np.full(len(points), np.inf, np.float32)
    for kind, centre, axes in solids:
        x2, y2, z2 = np.square(np.linalg.inv(axes).astype(np.float32) @ (columns - centre.astype(np.float32)[:, None]))
        if kind == "ring":
            value = (np.square(np.sqrt(x2 + y2) - (1 - TUBE)) + z2) / TUBE**2
        elif kind == "ball":
            value = x2 + y2 + z2
        elif kind == "box":
            value = np.maximum(np.maximum(x2, y2), z2)
        else:
            value = np.maximum(x2 + y2, z2)
        np.minimum(lowest, value, out=lowest)
    return 1 - lowest


def normalized(solids: Sequence[Solid]) -> list[Solid]:
    """The same union, centred, with its longest side spanning [-1, 1]."""
    corners = []
    for kind, centre, axes in solids:
        spatial, flat = np.linalg.norm(axes, axis=1), np.linalg.norm(axes[:, :2], axis=1)
        reaches = {"box": np.abs(axes).sum(1), "ball": spatial, "cylinder": flat + np.abs(axes[:, 2])}
        reach = reaches.get(kind, (1 - TUBE) * flat + TUBE * spatial)
        corners += [centre - reach, centre + reach]
    loc, scale = frame_of(np.array(corners), "a generated shape")
    return [Solid(kind, (centre - loc) / scale, axes / scale) for kind, centre, axes in solids]


@functools.cache
def _unit_surface(kind: Kind) -> tuple[np.ndarray, np.ndarray]:
    """Uniform points on a unit solid and their normals, both [3, _POOL]."""
    rng = np.random.default_rng(0)
    angle = rng.uniform(0, 2 * np.pi, _POOL)
    outwards, up = np.stack([np.cos(angle), np.sin(angle), 0 * angle]), np.array([[0], [0], [1]])
    side, height = rng.choice([-1, 1], _POOL), rng.uniform(-1, 1, _POOL)
    if kind == "box":
        normals = np.eye(3)[:, rng.integers(3, size=_POOL)] * side
        points = np.where(normals, normals, rng.uniform(-1, 1, (3, _POOL)))
    elif kind == "ball":
        points = normals = np.sqrt(1 - height**2) * outwards + height * up
    elif kind == "cylinder":
        on_cap = rng.random(_POOL) < 1 / 3
        points = np.where(on_cap, np.sqrt(np.abs(height)) * outwards + side * up, outwards + height * up)
        normals = np.where(on_cap, side * up, outwards)
    else:
        around = rng.uniform(0, 2 * np.pi, 2 * _POOL)
        around = around[rng.random(2 * _POOL) < 1 - TUBE + TUBE * np.cos(around)][:_POOL]  # the outer side is larger
        normals = np.cos(around) * outwards + np.sin(around) * up
        points = (1 - TUBE) * outwards + TUBE * normals
    return points.astype(np.float32), normals.astype(np.float32)


def surface(solids: Sequence[Solid], count: int, rng: np.random.Generator) -> np.ndarray:
    """Points [count, 3], uniform over the outside of the union, in random order."""
    # At normal n, a map enlarges area by |cofactors @ n|. So draw for the largest factor, and reject down from it.
    cofactors = [np.linalg.det(solid.axes) * np.linalg.inv(solid.axes).T for solid in solids]
    largest = [np.linalg.norm(matrix, axis=0).max() for matrix in cofactors]  # their columns are orthogonal
    shares = np.array([_AREAS[solid.kind] for solid in solids]) * largest
    found: list[np.ndarray] = []
    while (missing := count - sum(map(len, found))) > 0:
        sizes = rng.multinomial(min(2 * missing + 500, _POOL), shares / shares.sum())
        for (kind, centre, axes), matrix, limit, size in zip(solids, cofactors, largest, sizes, strict=True):
            start = rng.integers(_POOL - size + 1)
            points, normals = (pool[:, start : start + size] for pool in _unit_surface(kind))
            kept = np.square(matrix.astype(np.float32) @ normals).sum(0) > np.square(rng.random(size) * limit)
            found.append((axes @ points.compress(kept, 1) + centre[:, None]).T.astype(np.float32))
        fresh = np.concatenate(found[-len(solids) :])
        found[-len(solids) :] = [fresh.compress(level(solids, fresh) < 1e-3, 0)]
    return pick(np.concatenate(found), count, rng)
