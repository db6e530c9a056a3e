"""Finding the shapes under a folder: 3DShape2VecSet, LASA, Occupancy Networks, `label`'s output or plain meshes."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from accel_train.errors import InputError, abridged, suggest
from accel_train.recipes.io.files import MAX_BYTES, reading
from accel_train.recipes.io.folders import files_under
from accel_train.recipes.io.meshes import MESH_FORMATS, is_mesh
from accel_train.recipes.io.splits import read_split
from accel_train.recipes.io.text import read_text

# The folder of a layout's queries, and the one beside it that holds surfaces, scans and images.
_COMPANIONS = {"ShapeNetV2_point": "ShapeNetV2_watertight", "occ_data": "other_data"}
_JSON_ENDING = "_par_img.json"


class Entry(NamedTuple):
    """Where a shape lies. `path` is an .npz file of queries, or a mesh. `scans` and `images` are LASA's file names."""

    name: str
    category: str
    path: Path
    scans: Sequence[str] = ()
    images: Sequence[str] = ()


class _Extras(NamedTuple):
    """What a split list says of a shape besides its name."""

    scans: Sequence[str] = ()
    images: Sequence[str] = ()


def companion(folder: Path) -> Path:
    """The folder with the surfaces, scans and images of a category's folder of queries."""
    other = _COMPANIONS.get(folder.parent.name)
    return folder.parent.parent / other / folder.name if other else folder


def find_shapes(root: Path, split: str, categories: Sequence[str] | None, prefer_json: bool) -> list[Entry]:
    """The shapes of a split. With neither split lists nor folders named after splits, every shape under `root`."""
    if not root.is_dir():
        raise InputError(f"there is no folder {root}. Check the path.")
    base = next((root / name for name in _COMPANIONS if (root / name).is_dir()), root)
    if (base / "train").is_dir() and any((base / name).is_dir() for name in ("val", "test")) and not _lists(base):
        if not (base / split).is_dir():
            raise InputError(f"{base} has a folder for each split, but none for {split!r}. Set `split` to one of them.")
        base = base / split

    if _lists(base):
        folders = [base]
    else:
        folders = [folder for folder in sorted(base.iterdir()) if folder.is_dir() and _lists(folder)]
    if folders:
        folders = [folder for folder in folders if folder == base or folder.name in _wanted(categories, folders)]
        entries = [entry for folder in folders for entry in _listed(folder, base, split, prefer_json)]
    else:
        entries = list(_unlisted(base))
    if categories:
        wanted = _wanted(categories, [Path(entry.category) for entry in entries])
        entries = [entry for entry in entries if entry.category in wanted]
    if not entries:
        what = f"its {split} lists are empty" if folders else f"it has no .npz, {MESH_FORMATS} file"
        raise InputError(f"found no shapes in {root}: {what}")
    return entries


def _wanted(categories: Sequence[str] | None, folders: Sequence[Path]) -> set[str]:
    known = dict.fromkeys(folder.name for folder in folders)
    for name in categories or ():
        if name not in known:
            raise InputError(f"there is no category {name!r}. {suggest(name, known)}")
    return set(categories or known)


def _lists(folder: Path) -> dict[str, Path]:
    """A folder's split lists, by lower-case name."""
    places = [place for place in dict.fromkeys([companion(folder), folder]) if place.is_dir()]
    files = (path for place in places for path in place.iterdir() if not path.name.startswith("."))
    return {path.name.lower(): path for path in files if path.name.lower().endswith((".lst", _JSON_ENDING))}


def _listed(folder: Path, base: Path, split: str, prefer_json: bool) -> Iterator[Entry]:
    lists = _lists(folder)
    plain = re.sub("^(highres|lowres)_", "", split.lower())  # only LASA's real categories have these prefixes
    tables = [f"{name}{_JSON_ENDING}" for name in (split.lower(), plain, f"highres_{plain}", f"lowres_{plain}")]
    texts = [f"{split.lower()}.lst", f"{plain}.lst"]
    names = [*tables, *texts] if prefer_json or plain != split.lower() else [*texts, *tables]
    if not (path := next((lists[name] for name in names if name in lists), None)):
        raise InputError(f"{folder} has no list for the split {split!r}, only {abridged(lists)}. Set `split` to one.")
    meshes: dict[str, Path] | None = None
    listed = _read_json(path) if path.suffix.lower() == ".json" else _read_list(path)
    for name, extras in listed.items():
        candidates = (folder / f"{name}.npz", folder / name / "points.npz", folder / name)
        if not (file := next((file for file in candidates if file.is_file()), None)):
            if meshes is None:
                meshes = {_name(file, folder): file for file in files_under(folder) if is_mesh(file)}
            if not (file := meshes.get(name)):
                raise InputError(f"{path} lists {name!r}, but there is no {candidates[0]}, {candidates[1]} or mesh.")
        yield _entry(file, base)._replace(scans=extras.scans, images=extras.images)


def _read_list(path: Path) -> dict[str, _Extras]:
    return {entry.name.removesuffix(".npz"): _Extras() for entry in read_split(path, MAX_BYTES)}


def _read_json(path: Path) -> dict[str, _Extras]:
    with reading(path):
        rows = json.loads(read_text(path, MAX_BYTES))
    if not isinstance(rows, list) or not all(isinstance(row, dict) and "model_id" in row for row in rows):
        raise InputError(f"{path} must hold a list of objects, each with the key model_id")
    return {
        str(row["model_id"]): _Extras(row.get("partial_filenames", ()), row.get("image_filenames", ())) for row in rows
    }


def _unlisted(base: Path) -> Iterator[Entry]:
    """Occupancy files if there are any, since the meshes beside them are most likely their sources; else meshes."""
    files = list(files_under(base))
    stored = [file for file in files if file.suffix == ".npz" and "pointcloud" not in (file.stem, file.parent.name[2:])]
    return (_entry(file, base) for file in stored or filter(is_mesh, files))


def _name(file: Path, base: Path) -> str:
    return file.relative_to(base).with_suffix("").as_posix()


def _entry(file: Path, base: Path) -> Entry:
    if file.name == "points.npz" and file.parent != base:  # a folder for each shape
        shape = file.parent
    elif is_mesh(file):
        shape = file
    else:
        shape = file.with_suffix("")
    relative = shape.relative_to(base)
    category = relative.parts[0] if len(relative.parts) > 1 else base.name
    return Entry(relative.as_posix(), category, file)
