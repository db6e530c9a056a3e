import json
import os
import shutil
import signal
import struct
from pathlib import Path

import numpy as np
import pytest
import trimesh
from recipes.triplane_files import (
    CORNERS,
    QUADS,
    TRIANGLES,
    obj_text,
    off_text,
    ply_binary,
    ply_text,
    stl_text,
    write,
)

from accel_train import InputError
from accel_train.cli import main
from accel_train.mesh import area_vectors
from accel_train.recipes.io.meshes import read_geometry
from accel_train.recipes.triplane import Shapes
from accel_train.recipes.triplane.label import label_folder

HALF, CENTRE = np.array([2, 1, 0.5]), np.array([10, -20, 30])
BOX = CORNERS * HALF + CENTRE
MIXED = [*QUADS[:5], *TRIANGLES[[5, 11]]]
BINARY_STL = b"solid".ljust(80) + struct.pack("<I", 12)
BINARY_STL += b"".join(struct.pack("<12fH", 0, 0, 0, *BOX[face].ravel(), 0) for face in TRIANGLES)
TEXTS = {"obj": obj_text(BOX, MIXED), "off": off_text(BOX, MIXED), "ply": ply_text(BOX, MIXED)}
TEXTS["stl"] = stl_text(BOX, TRIANGLES)


def label(tmp_path, name, content, points=4000):
    """The labels, the queries in the mesh's own coordinates, and the mesh's line of the report."""
    write(tmp_path / "in" / name, content)
    label_folder(tmp_path / "in", tmp_path / "out", points=points)
    (entry,) = json.loads((tmp_path / "out/report.json").read_text())["meshes"]
    arrays = np.load(tmp_path / "out" / entry["output"])
    points = np.concatenate([arrays["vol_points"], arrays["near_points"]]) * arrays["scale"] + arrays["loc"]
    return np.concatenate([arrays["vol_label"], arrays["near_label"]]), points, entry


def in_box(points, centre=CENTRE, half=HALF):
    return (np.abs(points - centre) < half).all(1)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *((f"a.{kind.upper()}", text) for kind, text in TEXTS.items()),
        ("a.stl", BINARY_STL),
        ("a.ply", ply_binary(BOX, MIXED)),
        ("a.ply", ply_binary(BOX, TRIANGLES, ">")),
        ("a.off", TEXTS["off"].replace("OFF\n", "# made by me\nOFF")),
        ("a.obj", obj_text(BOX, QUADS - 9).replace("f -8 ", "f -8/1/1 \\\n") + "v 1e9 0 0 # unused\nl 1 2\n"),
    ],
    ids=lambda value: value if len(value) < 9 else "",
)
def test_every_format_gives_the_exact_inside(tmp_path, name, content):
    labels, points, entry = label(tmp_path, name, content)
    assert (labels == in_box(points)).all()
    assert (entry["status"], entry["confidence"], entry["watertight"]) == ("ok", 1, True)


def test_a_glb_scene_keeps_its_transforms(tmp_path):
    scene = trimesh.Scene()
    for shift in (0, 5):
        scene.add_geometry(
            trimesh.creation.box((2, 2, 2)), transform=trimesh.transformations.translation_matrix([shift, 0, 0])
        )
    labels, points, _ = label(tmp_path, "a.glb", scene.export(file_type="glb"))
    assert (labels == (in_box(points, 0, 1) | in_box(points, [5, 0, 0], 1))).all()


@pytest.mark.parametrize("kind", TEXTS)
@pytest.mark.parametrize(
    ("encoding", "ending"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-32", "\n"), ("cp1252", "\r")]
)
def test_text_reads_the_same_however_it_was_saved(tmp_path, kind, encoding, ending):
    clean = read_geometry(write(tmp_path / f"a.{kind}", TEXTS[kind]))
    text = TEXTS[kind].replace("\n", " # café\n\n", 1).replace("\n", ending)
    saved = read_geometry(write(tmp_path / f"b.{kind}", text.encode(encoding)))
    assert np.array_equal(saved.vertices, clean.vertices) and np.array_equal(saved.faces, clean.faces)


@pytest.mark.parametrize(
    "text",
    [
        "1.5 2 3\n4 5 -6e0\n",
        "# scan\n2\n1.5\t2\t3\t255\n\n4\t5\t-6\t0",
        "x,y,z\n1.5,2,3\n4, 5, -6\n",
        "My scan\n1,5;2;3\n4;5;-6\n;;\n",
        "1,5 2 3\n4 5 -6,0\n",
        ',"Z","X","Y"\n0,3,1.5,2\n1,-6,4,5\n',
    ],
)
def test_point_tables(tmp_path, text):
    assert read_geometry(write(tmp_path / "a.xyz", text)).vertices.tolist() == [[1.5, 2, 3], [4, 5, -6]]


@pytest.mark.parametrize("text", ["1,2,3\n1,002.5,2,3\n", "x,y,z\n,2,3\n4,5,6\n", "1 2 3\n4 5\n", "1 2 3\n4 five 6\n"])
def test_a_doubtful_row_is_refused_by_its_line(tmp_path, text):
    with pytest.raises(InputError, match=r"a\.xyz, line 2"):
        read_geometry(write(tmp_path / "a.xyz", text))


def test_faces_under_another_name_are_not_taken_for_a_point_cloud(tmp_path):
    with pytest.raises(InputError, match=r"a\.ply: its faces have no list named vertex_indices"):
        read_geometry(write(tmp_path / "a.ply", TEXTS["ply"].replace("vertex_indices", "corners")))


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_the_file_holds_the_shape_in_a_unit_frame(tmp_path, unit):
    label(tmp_path, "a.obj", obj_text(BOX * unit + 1e7 * unit, QUADS))
    arrays = np.load(tmp_path / "out/a.npz")
    assert np.allclose(arrays["loc"] / unit - 1e7, CENTRE) and arrays["scale"] / unit == pytest.approx(2)
    assert 1.099 < np.abs(arrays["vol_points"]).max() <= np.float32(1.1)
    assert (arrays["vol_label"] == in_box(arrays["vol_points"], 0, HALF / 2)).all()
    on_side = np.isclose(np.abs(arrays["surface_points"]), HALF / 2)
    assert on_side.any(1).all() and np.allclose(on_side.mean(0), np.array([1, 2, 4]) / 7, atol=0.03)


@pytest.mark.parametrize("seed", range(6))
def test_seams_flips_and_doubles_are_repaired(tmp_path, seed):
    rng = np.random.default_rng(seed)
    ring = trimesh.creation.torus(2, 0.8, 12, 6)
    right, _, _ = label(tmp_path, "a.obj", obj_text(ring.vertices, ring.faces))
    faces = np.where(rng.random((144, 1)) < seed / 5, ring.faces[:, ::-1], ring.faces)
    faces = rng.permutation(np.concatenate([faces, faces[:20], faces[: 144 if seed % 2 else 30, ::-1]]))
    soup = ring.vertices[faces].reshape(-1, 3) + rng.normal(0, 1e-6, (faces.size, 3))
    labels, _, entry = label(tmp_path, "a.obj", obj_text(soup, [*np.arange(len(soup)).reshape(-1, 3), [0, 0, 1]]))
    assert (labels != right)[:4000].sum() <= 1 and right.any()
    assert entry["watertight"] and entry["repairs"]["doubled_faces"] == len(faces) - 144
    assert entry["repairs"]["welded_vertices"] == len(soup) - 72 and entry["repairs"]["degenerate_faces"] == 1


@pytest.mark.parametrize(
    ("centre", "half", "inverted", "combine"),
    [
        (0, 0.5, True, np.logical_xor),  # a cavity
        (0, 0.5, False, np.logical_or),  # a core
        (0.8, 0.7, True, np.logical_or),  # overlapping and inside out
        ([2, 0, 0], 1, False, np.logical_or),  # face to face
    ],
)
@pytest.mark.parametrize("mirrored", [1, -1])
def test_two_parts(tmp_path, centre, half, inverted, combine, mirrored):
    faces = np.concatenate([QUADS, 8 + QUADS[:, :: -1 if inverted else 1]])[:, ::mirrored]
    labels, points, entry = label(tmp_path, "a.obj", obj_text([*CORNERS, *(CORNERS * half + centre)], faces))
    assert (labels == combine(in_box(points, 0, 1), in_box(points, centre, half))).all()
    assert entry["confidence"] == 1


@pytest.mark.parametrize("seed", range(5))
def test_a_concave_polygon_is_covered_exactly(tmp_path, seed):
    rng = np.random.default_rng(seed)
    angles, radii = np.arange(14) * 2 * np.pi / 14, rng.uniform(0.2, 1, 14)
    star = np.stack([radii * np.cos(angles), radii * np.sin(angles), 0 * angles], 1)
    star = star @ np.linalg.qr(rng.normal(size=(3, 3)))[0]
    mesh = read_geometry(write(tmp_path / "a.off", off_text(star, [range(14)])))
    area = (radii * np.roll(radii, 1)).sum() * np.sin(angles[1]) / 2
    assert np.linalg.norm(area_vectors(mesh), axis=1).sum() == pytest.approx(area)


def test_an_open_box_is_filled_and_flagged(tmp_path):
    labels, points, entry = label(tmp_path, "a.obj", obj_text(CORNERS, QUADS[1:]))
    assert (labels == in_box(points, 0, 1)).mean() > 0.99
    assert (entry["status"], entry["open_edges"]) == ("doubtful", 4)


def test_the_command_mirrors_folders_and_goes_on_past_broken_files(tmp_path, capsys):
    good = {"a.obj": "obj", "A.STL": "stl", "sub dir/thé 1.5.OFF": "off", "sub dir/a.ply": "ply"}
    broken = {
        "empty.obj": "",
        "cut.stl": BINARY_STL[:-20],
        "cut.ply": ply_binary(BOX, MIXED)[:-5],
        "cut.off": TEXTS["off"][:-16],
        "huge.ply": TEXTS["ply"].replace("vertex 8", "vertex 99999999999"),
        "noise.glb": bytes(range(256)),
        "range.obj": obj_text(BOX, QUADS + 1),
        "cloud.ply": ply_text(BOX),
        "thin.obj": obj_text(CORNERS * [1, 1, 1e-4], QUADS),
    }
    for name, content in ({name: TEXTS[kind] for name, kind in good.items()} | broken | {"._a.obj": "x"}).items():
        write(tmp_path / "in" / name, content)
    assert main(["label", "in", "out", "--points", "2000", "--workers", "2"]) == 0
    printed = capsys.readouterr()
    assert "4 of 13" in printed.out and all(name in printed.err for name in broken)
    written = {path.relative_to(tmp_path / "out").as_posix() for path in (tmp_path / "out").rglob("*.*")}
    assert written == {"a.obj.npz", "A.STL.npz", "sub dir/thé 1.5.npz", "sub dir/a.npz", "report.json"}
    statuses = {
        entry["mesh"]: entry["status"] for entry in json.loads((tmp_path / "out/report.json").read_bytes())["meshes"]
    }
    assert statuses == dict.fromkeys(good, "ok") | dict.fromkeys(broken, "unreadable") | {"thin.obj": "too_thin"}


@pytest.mark.parametrize("is_old_report", [False, True])
def test_labels_whose_mesh_is_gone_are_never_read_and_those_from_elsewhere_stay(is_old_report):
    def label_and_read(meshes):
        label_folder(Path(meshes), Path("out"), points=1000, workers=1)
        shapes = Shapes("out")
        return [shapes.sample_name(index) for index in range(len(shapes))]

    for name in ("in/broken", "in/good", "in/removed", "more/other"):
        write(Path(f"{name}.off"), TEXTS["off"])
    assert label_and_read("in") == ["broken", "good", "removed"]
    if is_old_report:
        write(
            Path("out/report.json"), json.dumps({"meshes": json.loads(Path("out/report.json").read_text())["meshes"]})
        )
    Path("in/removed.off").unlink()
    write(Path("in/broken.off"), "OFF\n")
    assert label_and_read("in") == ["good"] and Path("out/removed.npz.stale").exists()
    assert label_and_read("more") == label_and_read("more/other.off") == ["good", "other"]
    write(Path("in/good.obj"), obj_text(CORNERS, QUADS))  # which changes the name of good.off's labels
    assert label_and_read("in") == ["good.obj", "good.off", "other"]


def be_killed(*_, how):
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_worker_is_told_of_in_one_line(monkeypatch, capsys):
    monkeypatch.setattr("accel_train.recipes.triplane.label._label", be_killed)
    for name in "ab":
        write(Path(f"in/{name}.off"), TEXTS["off"])
    assert main(["label", "in", "out", "--workers", "2"]) == 1
    assert "error: a labelling worker was killed" in capsys.readouterr().err


def test_it_fails_only_if_nothing_is_left(tmp_path):
    write(tmp_path / "in/notes.txt", "")
    with pytest.raises(InputError, match="found no OBJ"):
        label_folder(tmp_path / "in", tmp_path / "out")
    write(tmp_path / "in/a.obj", "v 1 2\n")
    with pytest.raises(InputError, match="no mesh"):
        label_folder(tmp_path / "in", tmp_path / "out")
    assert "line 1" in (tmp_path / "out/report.json").read_text()


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "a.obj").open("wb") as file:
        file.truncate(2**31 + 1)
    with pytest.raises(InputError, match="limit is 2 GiB"):
        read_geometry(tmp_path / "a.obj")


def test_awkward_real_meshes(tmp_path, test_data):
    (tmp_path / "in").mkdir()
    meshes = test_data / "meshes"
    for path in (*(meshes / "awkward").iterdir(), meshes / "train/blobby.off", meshes / "val/elephant.off"):
        shutil.copy(path, tmp_path / "in")
    label_folder(tmp_path / "in", tmp_path / "out", points=20_000, workers=1)
    labels = {path.stem: np.load(path)["vol_label"] for path in (tmp_path / "out").glob("*.npz")}
    assert labels["double-torus-example"].any() and "sword-quad-dominant" not in labels
    assert (labels["blobby-shuffled"] == labels["blobby"]).all()
    holed, whole = labels["elephant-with-holes"], labels["elephant"]
    assert (holed & whole).sum() / (holed | whole).sum() >= 0.98
