"""The dataset of shapes on disk."""

from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path

import numpy as np

from accel_train.errors import InputError, require
from accel_train.recipes.io.arrays import list_npz, read_npy, read_npz
from accel_train.recipes.io.meshes import check_points, is_mesh, read_geometry
from accel_train.recipes.triplane.label import cached_labels
from accel_train.recipes.triplane.layouts import Entry, companion, find_shapes
from accel_train.recipes.triplane.samples import Shape, ShapeSamples
from accel_train.runtime.console import warn

spatial = require("scipy.spatial", "triplane")


@dataclass(eq=False)
class Shapes(ShapeSamples):
    """The shapes under a folder, in whichever layout it has. See `ShapeSamples` for the other options.

    Args:
        root: 3DShape2VecSet, LASA or Occupancy Networks data, the output of `label`, or meshes.
        split: the list or subfolder to read, where there are such. Default: train in training, else val.
        categories: the category folders to read. Default: all.
        views: posed image features for each sample, padded to this many (LASA only).
        stored_scans: use LASA's own partial scans where it lists any, and do not simulate them.
        label_points: for meshes, how many points of each kind to label and cache.

    Example:
        >>> from pathlib import Path
        >>> import numpy as np
        >>> from accel_train.recipes.triplane import Shapes
        >>> points = np.random.default_rng(0).uniform(-1, 1, (500, 3))
        >>> radii = np.linalg.norm(points, axis=1)
        >>> Path("shapes").mkdir()
        >>> np.savez("shapes/ball.npz", vol_points=points, vol_label=radii < 1, surface_points=points / radii[:, None])
        >>> shapes = Shapes("shapes", surface_points=100)
        >>> shapes.sample_name(0), shapes[0]["points"].shape, shapes[0]["surface"].shape
        ('ball', torch.Size([500, 3]), torch.Size([100, 3]))
    """

    root: Path
    _: KW_ONLY
    split: str | None = None
    categories: list[str] | None = None
    views: int = 0
    stored_scans: bool = True
    label_points: int = 100_000
    _entries: list[Entry] = field(init=False, repr=False)
    _has_surfaces: bool = field(init=False, repr=False)
    _feature_shape: tuple[int, ...] = field(init=False, repr=False, default=())

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.views <= 1000:
            raise InputError(f"views must be between 0 and 1,000, not {self.views}")
        root = Path(self.root).expanduser().absolute()
        split = self.split or ("train" if self.training else "val")
        entries = find_shapes(root, split, self.categories, prefer_json=bool(self.partial_points or self.views))
        meshes = [entry.path for entry in entries if is_mesh(entry.path)]
        labelled = dict(zip(meshes, cached_labels(meshes, self.label_points), strict=True))
        self._entries = [e._replace(path=path) for e in entries if (path := labelled.get(e.path, e.path))]
        if not self._entries:
            raise InputError(f"no mesh in {root} could be labelled. The warnings above say why.")

        # A file that is truncated or lacks a key is found now, and not hours into the run.
        surfaces = [_surface_file(entry.path) for entry in self._entries]
        missing = [path for path in surfaces if not path.exists()]
        self._has_surfaces = len(missing) < len(surfaces)
        if missing and self._has_surfaces:
            raise InputError(f"{missing[0]} is missing. Restore it, or take that shape off the split list.")
        if missing:
            warn(f"found no surface points such as {missing[0]}, so they are estimated, roughly, from the labels")
        if self.views:
            if not (first := next((entry for entry in self._entries if entry.images), None)):
                raise InputError(
                    f"{root} lists no images for {split!r}. Set views to 0, and the Task's image_width too."
                )
            self._feature_shape = _view(first, first.images[0])[0].shape
        self._shape(0)

    def __len__(self) -> int:
        return len(self._entries)

    def sample_name(self, index: int) -> str:
        return self._entries[index].name

    def _shape(self, index: int) -> Shape:
        entry = self._entries[index]
        path = entry.path
        normals_keys = () if self.training else ("normals", "surface_normals")  # only scores need them
        if _is_onet(path):  # its shapes span ±0.5, and it has no near queries
            points, labels = _queries(read_npz(path, "points", "occupancies"), "points", "occupancies", path)
            points, arrays = 2 * points, {}
        else:
            optional = ("near_points", "near_label", "surface_points", *normals_keys)
            arrays = read_npz(path, "vol_points", "vol_label", optional=optional)
            points, labels = _queries(arrays, "vol_points", "vol_label", path)
        near = _queries(arrays, "near_points", "near_label", path) if "near_points" in arrays else (points, labels)
        file, normals = path, None
        if "surface_points" in arrays:
            surface, normals = _points(arrays["surface_points"], path, "surface_points"), arrays.get("surface_normals")
        elif self._has_surfaces:
            file = _surface_file(path)
            arrays = read_npz(file, "points", optional=normals_keys)
            surface, normals = _points(arrays["points"], file, "points") * _scale(path), arrays.get("normals")
        else:
            surface = _between_labels(*near, path)
        if normals is None:
            return Shape(points, labels, *near, surface, entry.category)
        if normals.shape != surface.shape:
            raise InputError(f"{file} has {len(normals)} normals for {len(surface)} points. Make the file again.")
        return Shape(points, labels, *near, surface, entry.category, normals.astype(np.float32, copy=False))

    def _stored_scan(self, index: int, rng: np.random.Generator) -> np.ndarray | None:
        entry = self._entries[index]
        if not (self.stored_scans and entry.scans):
            return None
        listed = _extras(entry, "5_partial_points") / entry.scans[int(rng.integers(len(entry.scans)))]
        augmented = listed.with_name(f"aug7_{listed.name}")
        use_augmented = augmented.exists() and (not listed.exists() or (self.training and rng.random() < 0.5))
        file = augmented if use_augmented else listed
        return _points(read_geometry(file).vertices, file, "points") * _scale(entry.path)

    def _views(self, index: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        if not self.views:
            return {}
        entry = self._entries[index]
        count = min(len(entry.images), int(rng.integers(1, self.views + 1)) if self.training else self.views)
        image = np.zeros((self.views, *self._feature_shape), np.float32)
        projection = np.zeros((self.views, 4, 4), np.float32)
        for slot, chosen in enumerate(rng.permutation(len(entry.images))[:count].tolist()):
            image[slot], projection[slot] = _view(entry, entry.images[chosen], self._feature_shape)
        return {"image": image, "proj_mat": projection, "valid_frames": np.arange(self.views) < count}


def _is_onet(path: Path) -> bool:
    return path.name == "points.npz" and "vol_points" not in list_npz(path)


def _surface_file(path: Path) -> Path:
    """Where the surface points of this file of queries belong. Its own keys are checked on the way."""
    if _is_onet(path):
        list_npz(path, "points", "occupancies")
        return path.with_name("pointcloud.npz")
    names = list_npz(path, "vol_points", "vol_label")
    if {"near_points", "near_label"} & set(names):
        list_npz(path, "near_points", "near_label")
    return path if "surface_points" in names else companion(path.parent) / "4_pointcloud" / path.name


def _extras(entry: Entry, kind: str) -> Path:
    return companion(entry.path.parent) / kind / entry.path.stem


def _points(points: np.ndarray, path: Path, name: str) -> np.ndarray:
    return check_points(points.astype(np.float32, copy=False), path, name)


def _scale(path: Path) -> np.float32:
    """What brings the surface and the scans of this file of queries into the frame where it spans [-1, 1]."""
    if _is_onet(path):
        return np.float32(2)
    scale = read_npy(file := path.with_suffix(".npy"))
    if scale.size != 1 or not 0 < scale.item() < np.inf:
        raise InputError(f"{file} must hold one positive number, the shape's scale")
    return np.float32(scale.item())


def _queries(arrays: dict[str, np.ndarray], name: str, label_name: str, path: Path) -> tuple[np.ndarray, np.ndarray]:
    points, labels = _points(arrays[name], path, name), arrays[label_name].ravel()
    if labels.dtype == np.uint8 and len(points) != len(labels) == (len(points) + 7) // 8:
        labels = np.unpackbits(labels, count=len(points))
    if len(labels) != len(points):
        raise InputError(f"{path} has {len(labels)} {label_name} for {len(points)} {name}. Make the file again.")
    if labels.dtype != bool and not ((labels == 0) | (labels == 1)).all():
        raise InputError(f"{path}: {label_name} must be 0 or 1, but it spans {labels.min()} to {labels.max()}")
    return points, labels.astype(bool, copy=False)


def _between_labels(points: np.ndarray, labels: np.ndarray, path: Path) -> np.ndarray:
    """Points halfway between close neighbours of which one is inside and one outside."""
    if labels.all() or not labels.any():
        raise InputError(f"{path} has no surface points, and its labels are all alike. Take it off the split list.")
    inside, outside = points[labels], points[~labels]
    gaps, nearest = spatial.KDTree(outside).query(inside, range(1, min(8, len(outside)) + 1))
    rows, columns = np.nonzero(gaps <= max(gaps.min(), 3.3 / np.cbrt(len(points))))  # 1.5 times the points' spacing
    return (inside[rows] + outside[nearest[rows, columns]]) / 2


def _view(entry: Entry, image: str, shape: tuple[int, ...] | None = None) -> tuple[np.ndarray, np.ndarray]:
    """An image's features [tokens, width] and its projection [4, 4]."""
    features_file = _extras(entry, "7_img_features") / f"{Path(image).stem}.npz"
    matrix_file = _extras(entry, "8_proj_matrix") / f"{Path(image).stem}.npy"
    features, matrix = read_npz(features_file, "img_features")["img_features"], read_npy(matrix_file)
    for file, array, wanted in ((features_file, features, shape or features.shape[-2:]), (matrix_file, matrix, (4, 4))):
        if array.shape != wanted or not np.isfinite(array).all():
            raise InputError(f"{file} must hold finite values of shape {list(wanted)}. It has {list(array.shape)}.")
    return features, matrix
