"""Finding the shapes under a folder: 3DShape2VecSet, LASA, Occupancy Networks, `label`'s output or plain meshes."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from accel_train.errors import InputError, abridged, suggest
from accel_train.recipes.io.arrays import list_npz
from accel_train.recipes.io.folders import files_under
from accel_train.recipes.io.meshes import MESH_FORMATS, is_mesh, is_unread_mesh
from accel_train.recipes.io.splits import find_split
from accel_train.recipes.triplane.splits import Extras, Split, choose_list, is_list, read_list, split_folders
from accel_train.runtime.console import warn

# The folder of a layout's queries, and the one beside it that holds surfaces, scans and images.
_COMPANIONS = {"ShapeNetV2_point": "ShapeNetV2_watertight", "occ_data": "other_data"}
# A shape's file within a folder of its own: in Occupancy Networks, ShapeNetCore v2 and ShapeNetCore v1.
_WITHIN_SHAPE = re.compile(r"/points\.npz$|/models/model_normalized\.\w+$|(?<=[0-9a-f]{20})/model\.\w+$")


class Entry(NamedTuple):
    """Where a shape lies. `path` is an .npz file of queries, or a mesh, and `folder` names its category's folder."""

    name: str
    folder: str
    path: Path
    extras: Extras = Extras()


def companion(folder: Path) -> Path:
    """The folder with the surfaces, scans and images of a category's folder of queries."""
    other = _COMPANIONS.get(folder.parent.name)
    return folder.parent.parent / other / folder.name if other else folder


def is_lasa(root: Path) -> bool:
    return "occ_data" in (root.name, root.parent.name) or (root / "occ_data").is_dir()


def is_onet(path: Path) -> bool:
    return path.name == "points.npz" and "vol_points" not in list_npz(path)


def find_shapes(root: Path, split: Split, categories: Sequence[str] | None, merged: Mapping[str, str]) -> list[Entry]:
    """The shapes of a split in these categories. `merged` gives the category of folders that are not their own."""
    if not root.is_dir():
        raise InputError(f"there is no folder {root}. Check the path.")
    base = next((root / name for name in _COMPANIONS if (root / name).is_dir()), root)
    empty: list[Path] = []
    if split.is_file:
        path = find_split(Path(split.name), root)
        entries = list(_listed(path, base, base))
        empty += [] if entries else [path]
    else:
        base, places = _in_split(base, split)
        listing = sorted(place for place in places if place.is_dir())
        entries = _unlisted([place for place in places if not place.is_dir()], base)
        names = {folder: folder.relative_to(base).parts[0] for folder in listing if folder != base}
        wanted = _wanted(categories, [*names.values(), *(entry.folder for entry in entries)], merged) if names else ()
        for folder in listing:
            if folder == base or names[folder] in wanted:
                path = choose_list(_lists(folder), split, folder)
                entries += (listed := list(_listed(path, folder, base)))
                empty += [] if listed else [path]
    if not entries:
        what = f"{abridged(empty)} lists none" if empty else f"it has no .npz, {MESH_FORMATS} file"
        raise InputError(f"found no shapes in {root} for the split {split.name!r}: {what}")
    if empty:
        warn(f"these split lists are empty: {abridged(empty)}")
    wanted = _wanted(categories, [entry.folder for entry in entries], merged)
    return [entry for entry in entries if entry.folder in wanted]


def _wanted(categories: Sequence[str] | None, folders: Sequence[str], merged: Mapping[str, str]) -> set[str]:
    """The folders that `categories` name, by their own name or by their category's."""
    names = {folder: (merged.get(folder, folder), folder) for folder in folders}
    known = [name for both in names.values() for name in both]
    for name in categories or ():
        if name not in known:
            raise InputError(f"there is no category {name!r}. {suggest(name, known)}")
    return {folder for folder, both in names.items() if not categories or set(both) & set(categories)}


def _in_split(base: Path, split: Split) -> tuple[Path, list[Path]]:
    """The folder from which shapes are named, and the split's files. A folder with lists stands for all in it."""
    places = list(files_under(base, stop_at=_lists))
    within = split_folders(places, base, split)
    is_split_at_top = any(folder.parent == base for folder in within.values())
    listing = [] if is_split_at_top else [place for place in places if place.is_dir() and place not in within]
    if not within and not listing:
        if not split.is_default and not any(map(split.is_called, base.parts)):
            raise InputError(
                f"{base} has no folder or list for the split {split.name!r}. To read all its shapes, leave `split` out."
            )
        return base, places

    chosen = [place for place, folder in within.items() if split.is_called(folder.name)]
    if not chosen and not listing:
        known = abridged(sorted({folder.name for folder in within.values()}))
        raise InputError(f"{base} has folders for the splits {known}, but none for {split.name!r}. Set `split` to one.")
    if stray := _shape_files([place for place in places if place not in within]):
        warn(f"left out {len(stray)} shapes that lie in no split's folder and beside no list: {abridged(stray, 3)}")
    folders = {within[place] for place in chosen}
    if is_split_at_top and len(folders) == 1 and (only := folders.pop()).parent == base:
        return only, chosen  # whose subfolders are the categories
    return base, chosen + listing


def _lists(folder: Path) -> list[Path]:
    places = [place for place in dict.fromkeys([companion(folder), folder]) if place.is_dir()]
    return [path for place in places for path in place.iterdir() if is_list(path)]


def _listed(path: Path, folder: Path, base: Path) -> Iterator[Entry]:
    """The shapes that a list names under `folder`."""
    index: dict[str, list[Path]] | None = None
    for name, extras in read_list(path).items():
        usual = (folder / f"{name}.npz", folder / name / "points.npz", folder / name)
        if not (files := [file for file in usual if os.path.isfile(file)][:1]):
            index = _by_any_name(folder) if index is None else index
            files = index.get(name, [])
            files = [file for file in files if file.with_suffix("") == folder / name][-1:] or files
        if not files:
            raise InputError(f"{path} lists {name!r}, but there is no {usual[0]}, {usual[1]} or mesh of that name.")
        if len(files) > 1:
            raise InputError(f"{path} lists {name!r}, which fits {abridged(files, 3)}. List more of its path.")
        yield _entry(files[0], base)._replace(extras=extras)


def _by_any_name(folder: Path) -> dict[str, list[Path]]:
    """The shapes under a folder by every stretch of their paths: `id`, `id/models`, `models/model_normalized`..."""
    files = list(files_under(folder))
    stored: dict[str, list[Path]] = defaultdict(list)
    meshes: dict[str, list[Path]] = defaultdict(list)
    for file in [*filter(_is_stored, files), *filter(is_mesh, files)]:
        parts = file.relative_to(folder).with_suffix("").parts
        for name in {"/".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end)}:
            (meshes if is_mesh(file) else stored)[name].append(file)
    return meshes | stored


def _is_stored(file: Path) -> bool:
    """Whether it may hold a shape's queries, and is not one of the files that go with them."""
    is_surface = file.stem == "pointcloud" or file.parent.name == "4_pointcloud"
    return file.suffix == ".npz" and not is_surface and file.parent.name != "img_choy2016"


def _shape_files(files: Sequence[Path]) -> list[Path]:
    """Occupancy files if there are any, since the meshes beside them are most likely their sources; else meshes."""
    owned = {file.parent for file in files if is_onet(file)}  # all else in such a folder belongs to its shape
    stored = [file for file in filter(_is_stored, files) if file.name == "points.npz" or owned.isdisjoint(file.parents)]
    return stored or list(filter(is_mesh, files))


def _unlisted(files: Sequence[Path], base: Path) -> list[Entry]:
    shapes = _shape_files(files)
    stems = {file.stem for file in shapes}
    unlabelled = [file for file in files if is_mesh(file) and not {file.stem, file.name} & stems]
    unpaired = [file for file in files if file.name == "pointcloud.npz" and not file.with_stem("points").exists()]
    for passed, reason in (
        (list(filter(is_unread_mesh, files)), f"meshes that are not {MESH_FORMATS} files"),
        (unlabelled, "meshes, since there are .npz files and these have none"),
        (unpaired, "shapes without a points.npz"),
    ):
        if passed:
            warn(f"left out {len(passed)} {reason}: {abridged(passed, 3)}")
    return [_entry(file, base) for file in shapes]


def _entry(file: Path, base: Path) -> Entry:
    name = _WITHIN_SHAPE.sub("", file.relative_to(base).as_posix()).removesuffix(".npz")
    return Entry(name, name.partition("/")[0] if "/" in name else base.name, file)
