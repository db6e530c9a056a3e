"""Which shapes belong to a split: by the folders that they lie in, or by lists."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from accel_train.errors import InputError, abridged
from accel_train.recipes.io.files import MAX_BYTES, reading
from accel_train.recipes.io.splits import read_split
from accel_train.recipes.io.text import read_text

_USUAL_SPLITS = ("train", "val", "test")
_SPELLINGS = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
_JSON_ENDING = "_par_img.json"


class Split(NamedTuple):
    """The split to read. `prefers_json` says that LASA's scans or images are wanted, which only its JSON lists name."""

    name: str
    is_default: bool
    prefers_json: bool

    @property
    def is_file(self) -> bool:
        return self.name.lower().endswith((".lst", ".txt", ".csv", ".json"))

    def is_called(self, name: str) -> bool:
        return _plain(name) == _plain(self.name)


class Extras(NamedTuple):
    """What a split list says of a shape besides its name: LASA's file names."""

    scans: Sequence[str] = ()
    images: Sequence[str] = ()


def _plain(name: str) -> str:
    return _SPELLINGS.get(name.lower(), name.lower())


def split_folders(places: Sequence[Path], base: Path, split: Split) -> dict[Path, Path]:
    """For each file, or folder with lists, that lies in a folder named after a split: that folder.

    "train" is also a category of ShapeNet, so a name counts first of all where another split's stands beside it.
    """
    names = {*_USUAL_SPLITS, _plain(split.name)}
    candidates = {}
    names_within = defaultdict(set)
    for place in places:
        parts = place.parts[len(base.parts) :]
        candidates[place] = [base.joinpath(*parts[: i + 1]) for i, part in enumerate(parts) if _plain(part) in names]
        for folder in candidates[place]:
            names_within[folder.parent].add(_plain(folder.name))
    lone_names_count = not split.is_default or len(set().union(*names_within.values())) > 1
    found = {}
    for place, folders in candidates.items():
        if among_others := [folder for folder in folders if len(names_within[folder.parent]) > 1]:
            found[place] = among_others[0]
        elif folders and lone_names_count and not place.is_dir():
            found[place] = folders[-1]
    return found


def is_list(path: Path) -> bool:
    return path.name.lower().endswith((".lst", _JSON_ENDING)) and not path.name.startswith(".")


def choose_list(lists: Sequence[Path], split: Split, folder: Path) -> Path:
    by_name = {path.name.lower(): path for path in lists}
    full = split.name.lower()
    plain = re.sub("^(highres|lowres)_", "", full)  # only LASA's real categories have these prefixes
    tables = [f"{name}{_JSON_ENDING}" for name in (full, plain, f"highres_{plain}", f"lowres_{plain}")]
    texts = [f"{full}.lst", f"{plain}.lst"]
    for name in [*tables, *texts] if split.prefers_json or plain != full else [*texts, *tables]:
        if name in by_name:
            return by_name[name]
    raise InputError(
        f"{folder} has no list for the split {split.name!r}, only {abridged(by_name)}. Set `split` to one."
    )


def read_list(path: Path) -> dict[str, Extras]:
    """The shapes of a list by name, in order."""
    if path.suffix.lower() != ".json":
        return {entry.name.removesuffix(".npz"): Extras() for entry in read_split(path, MAX_BYTES)}
    with reading(path):
        rows = json.loads(read_text(path, MAX_BYTES))
    if not isinstance(rows, list) or not all(isinstance(row, dict) and "model_id" in row for row in rows):
        raise InputError(f"{path} must hold a list of objects, each with the key model_id")
    listed = {}
    for row in rows:
        extras = Extras(row.get("partial_filenames") or [], row.get("image_filenames") or [])
        if not all(isinstance(names, list) and all(isinstance(name, str) for name in names) for names in extras):
            raise InputError(f"{path}: partial_filenames and image_filenames of {row['model_id']} must list file names")
        listed[str(row["model_id"])] = extras
    return listed
