"""Sweet Home 3D's furniture as folders of meshes, for the triplane recipes, with their credits.

apt install sweethome3d-furniture
python benchmarks/furniture.py furniture   # writes train/, val/, test/, credits.csv and the licences
accel-train label furniture labels

Each model is turned and sized as its catalogue says, with +y up. Models stay in one split if one creator made them and
their names say the same kind of thing, or if they have the same numbers of vertices and faces.
"""

import argparse
import csv
import hashlib
import re
import tempfile
import zipfile
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from accel_train.mesh import Mesh
from accel_train.recipes.io.meshes import read_geometry
from accel_train.reporting.previews import write_obj

SHARES = {"train": 0.7, "val": 0.1, "test": 0.2}


def catalogue(archive):
    """The entries of a library, each with the library's licence."""
    text = archive.read("PluginFurnitureCatalog.properties").decode("latin-1")
    text = re.sub(r"\\u([0-9a-fA-F]{4})", lambda match: chr(int(match[1], 16)), text)
    entries = defaultdict(lambda: {"licence": re.search(r"(?m)^license=(.*)", text)[1].strip()})
    for key, number, value in re.findall(r"(?m)^(\w+)#(\d+)=(.*)", text):
        entries[number][key] = value.strip()
    return [entry for entry in entries.values() if "model" in entry]


def upright(archive, entry):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, Path(entry["model"]).name)
        path.write_bytes(archive.read(entry["model"].lstrip("/")))
        vertices, faces = read_geometry(path)
    used, faces = np.unique(faces, return_inverse=True)
    vertices = vertices[used] @ np.array(entry.get("modelRotation", "1 0 0 0 1 0 0 0 1").split(), float).reshape(3, 3).T
    size, span = np.array([entry[key] for key in ("width", "height", "depth")], float), np.ptp(vertices, axis=0)
    vertices = (vertices - vertices.min(0)) * size / np.where(span > 0, span, 1)
    return Mesh(vertices.astype(np.float32), faces.reshape(-1, 3))


def kind(name):
    """'window' for 'Double window 4 panes', and 'bowl' for 'Bowl with salad'."""
    head = re.split(r" (?:with|without|on|in|under|for|small|-|\d)", name.lower())[0]
    return head.split()[-1].removesuffix("s")


def splits_of(models):
    """Whole families go, the largest first, to the split that is furthest from its share."""
    families, first = DisjointSet(models), {}
    for name, (entry, mesh) in models.items():
        for key in ((entry["creator"], kind(entry["name"])), (len(mesh.vertices), len(mesh.faces))):
            families.merge(name, first.setdefault(key, name))
    chosen, counts = {}, Counter()
    for family in sorted(
        families.subsets(), key=lambda each: (-len(each), hashlib.sha256(min(each).encode()).digest())
    ):
        split = min(SHARES, key=lambda split: (counts[split] + len(family)) / SHARES[split])
        counts[split] += len(family)
        chosen |= dict.fromkeys(family, (split, min(family)))
    return chosen


def prepare(source, out):
    models = {}
    for library in sorted(source.glob("*.sh3f")):
        with zipfile.ZipFile(library) as archive:
            (out / f"{library.stem}-licence.txt").write_bytes(archive.read("LICENSE.TXT"))
            for number, entry in enumerate(catalogue(archive), 1):
                models[f"{library.stem}-{number}-{Path(entry['model']).stem}"] = entry, upright(archive, entry)
    splits = splits_of(models)
    with (out / "credits.csv").open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file)
        table.writerow(["file", "family", "name", "creator", "licence"])
        for name, (entry, mesh) in models.items():
            split, family = splits[name]
            write_obj(out / split / f"{name}.obj", mesh)
            table.writerow([f"{split}/{name}.obj", family, entry["name"], entry["creator"], entry["licence"]])
    for split in SHARES:
        families = [family for where, family in splits.values() if where == split]
        print(f"{split}: {len(families)} meshes in {len(set(families))} families")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--source", type=Path, default="/usr/share/sweethome3d/furniture")
    arguments = parser.parse_args()
    if not any(arguments.source.glob("*.sh3f")):
        parser.error(f"{arguments.source} has no .sh3f file. Install sweethome3d-furniture, or give --source.")
    if arguments.out.exists():
        parser.error(f"{arguments.out} exists. Remove it, or name a new folder.")
    arguments.out.mkdir(parents=True)
    prepare(arguments.source, arguments.out)
