"""Shapes that need no download: furniture, mugs, animals, aeroplanes, chains and clusters, with exact labels."""

from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.random import Generator
from torch import Tensor

from accel_train.recipes.generated import Generated
from accel_train.recipes.triplane import solids
from accel_train.recipes.triplane.geometry import BOUND, near_queries
from accel_train.recipes.triplane.samples import Shape, ShapeSamples
from accel_train.recipes.triplane.solids import Kind, Solid

Vector = tuple[float, float, float] | np.ndarray

_SIDES = (-1, 1)


def _solid(kind: Kind, centre: Vector, radii: Vector | float, along: Vector = (0, 0, 1)) -> Solid:
    """A solid with these half-sizes, whose own z axis points `along`."""
    z = np.array(along) / np.linalg.norm(along)
    x = np.eye(3)[2 if abs(z[0]) > 0.9 else 0]
    x = (x - (x @ z) * z) / np.sqrt(1 - (x @ z) ** 2)
    y = np.array([z[1] * x[2] - z[2] * x[1], z[2] * x[0] - z[0] * x[2], z[0] * x[1] - z[1] * x[0]])
    return Solid(kind, np.array(centre, float), np.stack([x, y, z], 1) * radii)


def _rod(start: Vector, end: Vector, radius: float, kind: Kind = "cylinder") -> Solid:
    along = np.subtract(end, start)
    return _solid(kind, np.add(start, end) / 2, (radius, radius, np.linalg.norm(along) / 2), along)


def _legs(rng: Generator, x: float, z: float, height: float) -> list[Solid]:
    radius, splay = rng.uniform(0.09, 0.15), rng.uniform(1, 1.25)
    kind: Kind = "box" if rng.random() < 0.5 else "cylinder"
    corners = [(i * (x - 1.3 * radius), k * (z - 1.3 * radius)) for i, k in product(_SIDES, _SIDES)]
    return [_rod((a, 0, c), (a * splay, -height, c * splay), radius, kind) for a, c in corners]


def _table(rng: Generator) -> list[Solid]:
    depth, thickness, height = rng.uniform((0.5, 0.08, 0.8), (1, 0.16, 1.5))
    if rng.random() < 0.6:
        return [_solid("box", (0, 0, 0), (1, thickness, depth)), *_legs(rng, 1, depth, height)]
    top, foot = _rod((0, -thickness, 0), (0, thickness, 0), 1), _solid("ball", (0, -height, 0), (0.6, 0.18, 0.6))
    return [top, _rod((0, 0, 0), (0, -height, 0), rng.uniform(0.12, 0.3)), foot]


def _chair(rng: Generator) -> list[Solid]:
    width, depth, thickness, height, back, lean = rng.uniform(
        (0.5, 0.5, 0.09, 0.4, 0.4, 0), (1, 0.7, 0.18, 1, 0.65, 0.3)
    )
    rest = _solid("box", (0, back, thickness - depth - lean * back), (width, back, thickness), (0, lean, 1))
    arms = [_solid("box", (side * width, 0.25, 0), (0.11, 0.25, depth * 0.95)) for side in _SIDES]
    seat = _solid("box", (0, 0, 0), (width, thickness, depth))
    return [seat, rest, *_legs(rng, width, depth, height), *arms[: 2 * rng.integers(2)]]


def _pot(rng: Generator) -> list[Solid]:
    radius, height, handle = rng.uniform((0.45, 0.5, 0.45), (0.75, 0.8, 0.6))
    grip = _solid("ring", (radius + handle / 4, 0, 0), (handle, handle, 1.2 * handle))
    if rng.random() < 0.5:
        return [_rod((0, -height, 0), (0, height, 0), radius), grip]
    spout = _rod((-radius / 2, -0.1, 0), (-radius - 0.45, rng.uniform(0.2, 0.6), 0), 0.13)
    return [_solid("ball", (0, 0, 0), (radius, height, radius)), grip, spout, _solid("ball", (0, height, 0), 0.17)]


def _animal(rng: Generator) -> list[Solid]:
    length, girth, height, neck, head = rng.uniform((0.6, 0.3, 0.5, 0.2, 0.2), (0.9, 0.5, 1, 0.9, 0.34))
    skull, tip = (length + 0.15, neck, 0), (-length - 0.35, rng.uniform(-0.3, 0.5), 0)
    body = [_solid("ball", (0, 0, 0), (length, girth, girth)), _solid("ball", skull, (1.4 * head, head, head))]
    limbs = [_rod((0.6 * length, 0, 0), skull, 0.16), _rod((-0.7 * length, 0, 0), tip, 0.09)]
    return [*body, *limbs, *_legs(rng, 0.75 * length, 0.85 * girth, height)]


def _aeroplane(rng: Generator) -> list[Solid]:
    girth, span, chord, sweep = rng.uniform((0.17, 0.4, 0.18, 0), (0.28, 0.55, 0.3, 0.6))
    wings = [
        _solid("box", (-sweep * span / 2, 0, side * span * 0.8), (chord, 0.07, span), (-sweep, 0, side))
        for side in _SIDES
    ]
    tail = [_solid("ball", (-0.8, 0.2, 0), (0.17, 0.33, 0.08)), _solid("ball", (-0.82, 0, 0), (0.16, 0.08, 0.45))]
    return [_solid("ball", (0, 0, 0), (1, girth, girth)), *wings, *tail]


def _chain(rng: Generator) -> list[Solid]:
    along, one, other = np.linalg.qr(rng.normal(size=(3, 3)))[0]
    return [_solid("ring", 0.95 * link * along, 1, (one, other)[link % 2]) for link in range(rng.integers(1, 4))]


def _cluster(rng: Generator) -> list[Solid]:
    kinds: list[Kind] = ["box", "ball", "cylinder", "ring"]
    centres = np.cumsum(rng.normal(0, 0.28, (rng.integers(2, 6), 3)), 0)
    chosen = [kinds[rng.integers(4)] for _ in centres]
    union = []
    for kind, centre in zip(chosen, centres, strict=True):
        radii = rng.uniform(0.5, 0.8) if kind == "ring" else rng.uniform(0.12, 0.6, 3)
        union.append(_solid(kind, centre, radii, rng.normal(size=3)))
    return union


_FAMILIES = (_chair, _animal, _pot, _chain, _aeroplane, _table, _cluster)


@dataclass(eq=False)
class GeneratedShapes(Generated[dict[str, Tensor]], ShapeSamples):
    """Shapes that need no download, each a function of `seed` and its index.

    The categories are chair, animal, pot, chain, aeroplane, table and cluster.
    See `ShapeSamples` for the other options.

    Args:
        count: how many shapes there are.
        seed: picks the samples. Sets with different seeds share none.

    Example:
        >>> from accel_train.recipes.triplane import GeneratedShapes
        >>> shapes = GeneratedShapes(count=10, training=True, queries=500, surface_points=1000)
        >>> shapes.sample_name(0), shapes[0]["points"].shape, shapes[0]["labels"].dtype
        ('chair-0', torch.Size([500, 3]), torch.bool)
    """

    count: int = 100_000
    seed: int = 0

    def __post_init__(self) -> None:
        Generated.__init__(self, self.count, self.seed)
        super().__post_init__()

    def _shape_key(self, index: int) -> tuple[int, int]:
        return self.seed, index

    def _category(self, index: int) -> str:
        return _FAMILIES[index % len(_FAMILIES)].__name__.lstrip("_")

    def sample_name(self, index: int) -> str:
        return f"{self._category(index)}-{index}"

    def _union(self, index: int) -> list[Solid]:
        return solids.normalized(_FAMILIES[index % len(_FAMILIES)](self.generator(index)))

    def _shape(self, index: int) -> Shape:
        union = self._union(index)
        (rng,) = self.generator(index).spawn(1)
        points = rng.uniform(-BOUND, BOUND, (self.query_count, 3)).astype(np.float32)
        surface = solids.surface(union, max(self.surface_points, 0 if self.training else self.truth_points), rng)
        near = near_queries(np.resize(surface, (self.near_queries, 3)), rng)
        inside = solids.level(union, np.concatenate([points, near])) > 0
        return Shape(points, inside[: len(points)], near, inside[len(points) :], surface, self._category(index))
