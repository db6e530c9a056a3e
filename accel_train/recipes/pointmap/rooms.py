"""Generated pairs with exact geometry: rooms with balls and boxes, drawn by casting one ray per pixel."""

import math

import numpy as np

from accel_train.recipes.generated import Generated
from accel_train.recipes.pointmap import views
from accel_train.recipes.pointmap.views import View

# Vectors lie along the first axis here: rays are [3, N]. The world's y axis points down, and the floor is y = 0.
Hit = tuple[np.ndarray, np.ndarray]


class Rooms(Generated[tuple[View, View]]):
    """Two views of a chequered room with a few objects, from cameras that are up to 25° apart around it.

    Args:
        count: how many pairs there are.
        size: [height, width].
        portrait: the share of the pairs that is taken with those sides swapped.
        seed: picks the samples. Sets with different seeds share none.

    Example:
        >>> from accel_train.recipes.pointmap import Rooms
        >>> first, second = Rooms(count=10, size=(32, 48))[0]
        >>> first["img"].shape, second["pts3d"].shape
        (torch.Size([3, 32, 48]), torch.Size([32, 48, 3]))
    """

    def __init__(
        self, count: int = 100_000, size: tuple[int, int] = (32, 48), portrait: float = 0.0, seed: int = 0
    ) -> None:
        super().__init__(count, seed)
        views.check_size(size)
        self.size, self.portrait = size, portrait

    def __getitem__(self, index: int) -> tuple[View, View]:
        rng = self.generator(index)
        size, intrinsics = self._lens(rng)
        heading = rng.uniform(0, 2 * math.pi)
        poses = np.stack([_camera(rng, heading), _camera(rng, heading + math.radians(rng.uniform(-25, 25)))])
        first, second = self._views(rng, size, intrinsics, poses)
        return first, second

    def walk(self, index: int, count: int, degrees: float) -> list[View]:
        """`count` views of one room, from cameras that are spread evenly over an arc of `degrees` around it."""
        rng = self.generator(index)
        size, intrinsics = self._lens(rng)
        headings = rng.uniform(0, 2 * math.pi) + np.linspace(0, math.radians(degrees), count)
        return self._views(rng, size, intrinsics, np.stack([_camera(rng, heading) for heading in headings]))

    def _lens(self, rng: np.random.Generator) -> tuple[tuple[int, int], np.ndarray]:
        height, width = self.size[::-1] if rng.random() < self.portrait else self.size
        focal = max(self.size) * rng.uniform(0.8, 1.0)
        return (height, width), np.array([[focal, 0, (width - 1) / 2], [0, focal, (height - 1) / 2], [0, 0, 1]])

    def _views(
        self, rng: np.random.Generator, size: tuple[int, int], intrinsics: np.ndarray, poses: np.ndarray
    ) -> list[View]:
        # A ray's z is 1 in its camera, so the distance along it is the depth.
        rays = np.linalg.inv(intrinsics) @ views.pixel_grid(*size).reshape(-1, 3).T
        directions = np.hstack(list(poses[:, :3, :3] @ rays)).astype(np.float32)
        origins = poses[:, :3, 3].T.repeat(math.prod(size), 1).astype(np.float32)
        depth, colors = _render(rng, origins, directions)
        depth, pixels = depth.reshape(-1, *size), colors.T.reshape(-1, *size, 3)
        return [views.make_view(pixels[i], depth[i], intrinsics, pose, self.size) for i, pose in enumerate(poses)]


def _camera(rng: np.random.Generator, heading: float) -> np.ndarray:
    """A pose that looks from the side `heading` at about the middle of the room."""
    position = np.array([math.cos(heading), 0, math.sin(heading)]) * rng.uniform(2.6, 3.2) - [0, rng.uniform(1, 1.8), 0]
    forward = rng.uniform(-0.3, 0.3, 3) - [0, 0.6, 0] - position
    down = np.array([0, 1, 0]) + rng.uniform(-0.1, 0.1, 3)
    z = forward / np.linalg.norm(forward)
    y = down - (down @ z) * z
    y /= np.linalg.norm(y)
    pose = np.eye(4)
    pose[:3] = np.stack([np.cross(y, z), y, z, position], 1)
    return pose


def _box(origins: np.ndarray, directions: np.ndarray, centre: np.ndarray, half: np.ndarray, inside: bool) -> Hit:
    """The distance at which each ray meets an upright box (infinite for a miss), and the normal there."""
    inverse = 1 / np.where(directions == 0, 1e-12, directions)
    middle, reach = (centre - origins) * inverse, half * abs(inverse)
    enter, leave = (middle - reach).max(0), (middle + reach).min(0)
    if inside:
        distance, faces = leave, middle + reach == leave
    else:
        distance = np.where((enter > 0) & (enter < leave), enter, np.inf)
        faces = middle - reach == enter
    return distance, -np.sign(directions) * faces


def _ball(origins: np.ndarray, directions: np.ndarray, centre: np.ndarray, radius: float) -> Hit:
    offsets = origins - centre
    a, b, c = (directions**2).sum(0), (offsets * directions).sum(0), (offsets**2).sum(0) - radius**2
    discriminant = b * b - a * c
    distance = (-b - np.sqrt(abs(discriminant))) / a
    return np.where((discriminant > 0) & (distance > 0), distance, np.inf), (offsets + distance * directions) / radius


def _render(rng: np.random.Generator, origins: np.ndarray, directions: np.ndarray) -> Hit:
    """The depth [N] and colour [3, N] that each ray sees in a random room."""

    def vector(low: list[float], high: list[float]) -> np.ndarray:
        return rng.uniform(low, high).astype(np.float32)[:, None]

    half = vector([3.3, 1.5, 3.3], [4.5, 2, 4.5])
    depth, normals = _box(origins, directions, half * np.array([[0], [-1], [0]], np.float32), half, inside=True)
    albedo = rng.uniform(0.3, 1, (3, 3)).astype(np.float32) @ abs(normals)
    for _ in range(rng.integers(2, 5)):
        half, centre = vector([0.3] * 3, [0.7] * 3), vector([-1.2, 0, -1.2], [1.2, 0, 1.2])
        centre[1] = -half[1]
        if rng.random() < 0.5:
            distance, normal = _box(origins, directions, centre, half, inside=False)
        else:
            distance, normal = _ball(origins, directions, centre, half[1, 0])
        nearer = distance < depth
        depth, normals = np.where(nearer, distance, depth), np.where(nearer, normal, normals)
        albedo = np.where(nearer, vector([0.1] * 3, [1] * 3), albedo)
    points = origins + depth * directions
    checks = np.tanh(4 * np.sin(points * rng.uniform(2, 4) + vector([0] * 3, [6] * 3))).prod(0)
    light = (normals * vector([-0.5, -0.8, -0.5], [0.5, -0.5, 0.5])).sum(0)
    return depth, (255 * albedo * (0.85 + 0.15 * checks) * (0.65 + 0.35 * light)).clip(0, 255)
