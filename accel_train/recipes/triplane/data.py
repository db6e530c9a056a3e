"""The dataset of shapes on disk."""

from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from itertools import compress
from pathlib import Path

import numpy as np

from accel_train.errors import InputError, abridged, require, suggest
from accel_train.recipes.io.arrays import Listed, check_keys, list_npz, read_npy, read_npz
from accel_train.recipes.io.meshes import check_points, is_mesh, read_geometry
from accel_train.recipes.triplane.categories import LASA_FOLDERS
from accel_train.recipes.triplane.label import SHELL_THICKNESS, Labelling, OpenSurfaces, cached_labels
from accel_train.recipes.triplane.layouts import Entry, companion, find_shapes, is_lasa, is_onet
from accel_train.recipes.triplane.samples import Shape, ShapeSamples, category_id
from accel_train.recipes.triplane.splits import Split
from accel_train.runtime.console import warn

spatial = require("scipy.spatial", "triplane")


@dataclass(eq=False)
class Shapes(ShapeSamples):
    """The shapes under a folder, in whichever layout it has. See `ShapeSamples` for the other options.

    Args:
        root: 3DShape2VecSet, LASA or Occupancy Networks data, the output of `label`, or meshes.
        split: the name of the lists or folders to read, or a list's path. Default: train in training, else val.
        categories: the categories, or their folders, to read. Default: all.
        category_map: the category of each folder that is not one of its own. It is laid over LASA's.
        views: posed image features for each sample, padded to this many. Shapes without any are left out.
        stored_scans: use LASA's own partial scans, and leave out the shapes without one. Otherwise simulate them.
        label_points: for meshes, how many points of each kind to label and cache.
        open_surfaces: for meshes. "fill" closes holes; "shell" takes sheets for thin walls.
        shell_thickness: how far such a wall reaches to either side of the surface.
        skip_doubtful: leave out the meshes that were too open to be filled with confidence.
        estimate_surfaces: where the data has no surface points at all, take rough ones from the labels.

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
    category_map: dict[str, str] | None = None
    views: int = 0
    stored_scans: bool = True
    label_points: int = 100_000
    open_surfaces: OpenSurfaces = "fill"
    shell_thickness: float = SHELL_THICKNESS
    skip_doubtful: bool = False
    estimate_surfaces: bool = False
    _merged: dict[str, str] = field(init=False, repr=False)
    _entries: list[Entry] = field(init=False, repr=False)
    _checksums: list[int] = field(init=False, repr=False)
    _has_surfaces: bool = field(init=False, repr=False)
    _feature_shape: tuple[int, ...] = field(init=False, repr=False, default=())

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.views <= 1000:
            raise InputError(f"views must be between 0 and 1,000, not {self.views}")
        root = Path(self.root).expanduser().absolute()
        name = self.split or ("train" if self.training else "val")
        split = Split(name, is_default=not self.split, prefers_json=bool(self.partial_points or self.views))
        self._merged = (LASA_FOLDERS if is_lasa(root) else {}) | (self.category_map or {})
        entries = find_shapes(root, split, self.categories, self._merged)
        folders = dict.fromkeys(entry.folder for entry in entries)
        for folder in self.category_map or ():
            if folder not in folders and not self.categories:
                raise InputError(
                    f"category_map names {folder!r}, but no shape in {root} is from it. Correct it or take it out. "
                    + suggest(folder, folders)
                )
        entries = self._labelled(self._complete(entries, root), root)

        # A file that is truncated or lacks a key is found now, and not hours into the run.
        listings = {entry.path: list_npz(entry.path) for entry in entries}
        self._entries = self._sure(entries, ["doubtful" in listings[entry.path] for entry in entries], root)
        for entry in self._entries:
            _check_queries(entry.path, listings[entry.path])
        surfaces = [_surface_file(entry.path, listings[entry.path]) for entry in self._entries]
        missing = [path for path in surfaces if not path.exists()]
        self._has_surfaces = len(missing) < len(surfaces)
        if missing and self._has_surfaces:
            raise InputError(f"{missing[0]} is missing. Restore it, or take that shape off the split list.")
        if missing and not self.estimate_surfaces:
            raise InputError(
                f"found no surface points such as {missing[0]}. Add them, or set estimate_surfaces to take rough ones "
                "from the labels, which the model is also scored against."
            )
        first = self._entries[0]
        if self.training and "near_points" not in listings[first.path]:
            warn(f"{first.path} has no queries near the surface, so volume queries take their place")
        if self.views:
            self._feature_shape = _view(first, first.extras.images[0])[0].shape
        self._shape(0)
        self._checksums = [_checksum(listings[entry.path]) for entry in self._entries]

    @property
    def _is_for_evaluation(self) -> bool:
        return not self.training and not self.split

    def _shape_key(self, index: int) -> int:
        return self._checksums[index]

    def _complete(self, entries: list[Entry], root: Path) -> list[Entry]:
        """Those that have the scans and images that are asked for."""
        needs_scans = bool(self.partial_points and self.stored_scans)
        if needs_scans and not any(entry.extras.scans for entry in entries):
            needs_scans = False
            if is_lasa(root):
                raise InputError(
                    f"{root} lists no scans. To simulate them from the true surfaces, set stored_scans to false."
                )
        if needs_scans:
            remedy = "Set stored_scans to false to simulate all scans."
            entries = _without(entries, [not entry.extras.scans for entry in entries], f"list no scan. {remedy}", root)
        if self.views:
            remedy = "To do without, set views to 0, and the Task's image_width too."
            entries = _without(
                entries, [not entry.extras.images for entry in entries], f"list no images. {remedy}", root
            )
        return entries

    def _labelled(self, entries: list[Entry], root: Path) -> list[Entry]:
        """With each mesh replaced by its labels."""
        how = Labelling(self.label_points, self.open_surfaces, self.shell_thickness)
        meshes = [entry.path for entry in entries if is_mesh(entry.path)]
        if self.open_surfaces == "shell" and not meshes:
            raise InputError(f"open_surfaces changes nothing, as {root} holds labels. Give it to `accel-train label`.")
        labelled = dict(zip(meshes, cached_labels(meshes, how), strict=True))
        entries = [entry._replace(path=path) for entry in entries if (path := labelled.get(entry.path, entry.path))]
        if not entries:
            raise InputError(f"no mesh in {root} could be labelled. The warnings above say why.")
        return entries

    def _sure(self, entries: list[Entry], is_doubtful: list[bool], root: Path) -> list[Entry]:
        """Without the doubtful ones, or else with a warning of them."""
        reason = "are doubtful: too open to be filled. If they are made of sheets, label with open_surfaces shell."
        if self.skip_doubtful:
            return _without(entries, is_doubtful, reason, root)
        if any(is_doubtful):
            warn(f"{_counted(entries, is_doubtful, root)} {reason} To leave them out, set skip_doubtful.")
        return entries

    def __len__(self) -> int:
        return len(self._entries)

    def sample_name(self, index: int) -> str:
        return self._entries[index].name

    def _shape(self, index: int) -> Shape:
        entry = self._entries[index]
        path = entry.path
        normals_keys = () if self.training else ("normals", "surface_normals")  # only scores need them
        if is_onet(path):  # its shapes span ±0.5, and it has no near queries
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
            file = _surface_file(path, arrays)
            arrays = read_npz(file, "points", optional=normals_keys)
            surface, normals = _points(arrays["points"], file, "points") * _scale(path), arrays.get("normals")
        else:
            surface = _between_labels(*near, path)
        category = self._merged.get(entry.folder, entry.folder)
        is_merged = category_id(category) != category_id(entry.folder) and entry.folder not in (self.category_map or ())
        shape = Shape(points, labels, *near, surface, category, folder=entry.folder if is_merged else "")
        if normals is None:
            return shape
        if normals.shape != surface.shape:
            raise InputError(f"{file} has {len(normals)} normals for {len(surface)} points. Make the file again.")
        return shape._replace(normals=normals.astype(np.float32, copy=False))

    def _stored_scan(self, index: int, rng: np.random.Generator) -> np.ndarray | None:
        entry = self._entries[index]
        scans = entry.extras.scans
        if not (self.stored_scans and scans):
            return None
        listed = _extras(entry, "5_partial_points") / scans[int(rng.integers(len(scans)))]
        augmented = listed.with_name(f"aug7_{listed.name}")
        use_augmented = self.training and augmented.exists() and (not listed.exists() or rng.random() < 0.5)
        file = augmented if use_augmented else listed
        return _points(read_geometry(file).vertices, file, "points") * _scale(entry.path)

    def _views(self, index: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        if not self.views:
            return {}
        entry = self._entries[index]
        images = entry.extras.images
        count = min(len(images), int(rng.integers(1, self.views + 1)) if self.training else self.views)
        image = np.zeros((self.views, *self._feature_shape), np.float32)
        projection = np.tile(np.eye(4, dtype=np.float32), (self.views, 1, 1))  # the original divides by its padding
        for slot, chosen in enumerate(rng.permutation(len(images))[:count].tolist()):
            image[slot], projection[slot] = _view(entry, images[chosen], self._feature_shape)
        return {"image": image, "proj_mat": projection, "valid_frames": np.arange(self.views) < count}


def _counted(entries: list[Entry], marked: list[bool], root: Path) -> str:
    names = [entry.name for entry in compress(entries, marked)]
    return f"{len(names)} of the {len(entries)} shapes in {root} ({abridged(names, 3)})"


def _without(entries: list[Entry], marked: list[bool], reason: str, root: Path) -> list[Entry]:
    """The entries that are not marked. The others are counted in a warning."""
    if all(marked):
        raise InputError(f"{_counted(entries, marked, root)} {reason}")
    if any(marked):
        warn(f"left out: {_counted(entries, marked, root)} {reason}")
    return [entry for entry, is_marked in zip(entries, marked, strict=True) if not is_marked]


def _checksum(listing: Mapping[str, Listed]) -> int:
    return hash(frozenset(listing.items()))


def _check_queries(path: Path, keys: Collection[str]) -> None:
    check_keys(path, keys, *(("points", "occupancies") if is_onet(path) else ("vol_points", "vol_label")))
    if "near_points" in keys or "near_label" in keys:
        check_keys(path, keys, "near_points", "near_label")


def _surface_file(path: Path, keys: Collection[str]) -> Path:
    """Where the surface points of a file of queries with these keys belong."""
    if is_onet(path):
        return path.with_name("pointcloud.npz")
    return path if "surface_points" in keys else companion(path.parent) / "4_pointcloud" / path.name


def _extras(entry: Entry, kind: str) -> Path:
    return companion(entry.path.parent) / kind / entry.path.stem


def _points(points: np.ndarray, path: Path, name: str) -> np.ndarray:
    return check_points(points.astype(np.float32, copy=False), path, name)


def _scale(path: Path) -> np.float32:
    """What brings the surface and the scans of this file of queries into the frame where it spans [-1, 1]."""
    if is_onet(path):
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
