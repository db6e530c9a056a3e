import csv
import importlib
import runpy
import zipfile
from pathlib import Path

import numpy as np
import pytest
import trimesh
from scipy import ndimage

SCRIPT = Path(__file__).parents[2] / "benchmarks/furniture.py"


def test_furniture_is_turned_sized_credited_and_split_by_family():
    names = ["Chair", "Folding chairs with cushion", "Lamp", "Table", "Vase", "Bed", "Sofa", "Stool"]
    lines = ["license=CC0"]
    with zipfile.ZipFile("lib.sh3f", "w") as archive:
        for i, (name, sides) in enumerate(zip(names, [4, 5, 6, 7, 8, 9, 10, 4], strict=True), 1):
            archive.writestr(f"m{i}.obj", trimesh.creation.cone(1, 1, sides).export(file_type="obj"))  # tip at +z
            entry = {"name": name, "model": f"/m{i}.obj", "creator": "Zo\\u00eb", "width": 2, "height": 5, "depth": 3}
            lines += [f"{key}#{i}={value}" for key, value in (entry | {"modelRotation": "1 0 0 0 0 1 0 -1 0"}).items()]
        archive.writestr("PluginFurnitureCatalog.properties", "\r\n".join(lines))
        archive.writestr("LICENSE.TXT", "terms")
    Path("out").mkdir()
    runpy.run_path(str(SCRIPT))["prepare"](Path(), Path("out"))

    rows = list(csv.DictReader(Path("out/credits.csv").read_text("utf-8").splitlines()))
    assert {(row["creator"], row["licence"]) for row in rows} == {("Zoë", "CC0")}
    assert len({row["family"] for row in rows}) == 6
    assert len({(rows[i]["family"], Path(rows[i]["file"]).parent) for i in (0, 1, 7)}) == 1
    vertices = trimesh.load(Path("out", rows[0]["file"])).vertices
    assert np.allclose(np.ptp(vertices, axis=0), [2, 5, 3]) and np.allclose(vertices[vertices[:, 1] > 1], [[1, 5, 1.5]])


@pytest.mark.parametrize("steps", [1, 2, 4])
def test_the_baseline_is_scipys_closing_and_filling(monkeypatch, steps):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    points = np.random.default_rng(steps).normal(size=(400, 3))
    points *= [0.9, 0.7, 0.5] / np.linalg.norm(points, axis=1, keepdims=True)
    marked, cube = np.zeros((22, 22, 22), bool), np.ones((2 * steps + 1,) * 3)
    marked[tuple((10 * points + 11).astype(int).T)] = True
    grown = ndimage.binary_dilation(np.pad(marked, 6), cube)
    solid = ndimage.binary_erosion(ndimage.binary_fill_holes(grown), cube)[6:-6, 6:-6, 6:-6]
    field = importlib.import_module("triplane_rows").close_and_fill(points, radius=steps / 10, cells=22, level=0.5)
    assert np.array_equal(field((np.argwhere(np.ones_like(solid)) - 10.5) / 10) > 0, solid.ravel())
