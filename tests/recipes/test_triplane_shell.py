"""Meshes of sheets, doubtful meshes, and files that only look like meshes."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest
import trimesh
from recipes.triplane_files import CORNERS, QUADS, TRIANGLES, obj_text, off_text, write

from accel_train import InputError, Mesh
from accel_train.cli import main
from accel_train.recipes.triplane import Shapes, TriplaneVAE
from accel_train.recipes.triplane.shell import Shell

BOX = off_text(CORNERS, QUADS)
WALLS = np.delete(TRIANGLES, [5, 11], 0)
TRAY = off_text(CORNERS, [*WALLS, *WALLS[:, ::-1]])  # open at z = 1, and double-sided as ModelNet's sheets are


def label(*options):
    assert main(["label", "in", "out", "--points", "4000", "--workers", "1", *options]) == 0
    return {entry["mesh"]: entry for entry in json.loads(Path("out/report.json").read_text())["meshes"]}


def distance_to_tray(points):
    sides = [CORNERS[quad] for quad in QUADS[:5]]
    return np.min([np.linalg.norm(points - points.clip(side.min(0), side.max(0)), axis=1) for side in sides], axis=0)


@pytest.mark.parametrize(("options", "thickness"), [((), 0.02), (("--shell_thickness", "0.07"), 0.07)])
def test_a_tray_has_walls_only(options, thickness):
    write(Path("in/tray.off"), TRAY)
    assert label("--open_surfaces", "shell", *options)["tray.off"]["status"] == "ok"
    arrays = np.load("out/tray.npz")
    for kind in ("vol", "near"):
        distances, labels = distance_to_tray(arrays[f"{kind}_points"]), arrays[f"{kind}_label"]
        assert labels[distances < thickness].all()
        assert not labels[distances > 2 * thickness].any()  # the grid may round off an inner corner
        assert (labels == (distances <= thickness)).mean() > 0.99
    surface, normals = arrays["surface_points"], arrays["surface_normals"]
    assert np.allclose(distance_to_tray(surface), thickness, atol=1e-5)
    assert np.allclose(distance_to_tray(surface - thickness * normals), 0, atol=1e-5)
    inner_area = 4 * (2 - 2 * thickness) * (2 - thickness) + (2 - 2 * thickness) ** 2
    outer_area = 20 + 14 * np.pi * thickness  # with eight rounded edges, and four rims
    assert (np.abs(surface) < 1).all(1).mean() == pytest.approx(inner_area / (inner_area + outer_area), abs=0.03)


@pytest.mark.parametrize(
    ("options", "distance"), [({}, 0), ({"open_surfaces": "shell", "shell_thickness": 0.07}, 0.07)]
)
def test_infer_shows_the_encoder_the_surface_that_labelling_would(options, distance):
    vae = TriplaneVAE(channels=2, resolution=8, width=8, blocks=1, unet_depth=0, surface_points=500)
    seen = []
    vae.encoder.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0].numpy()))
    vae.infer([write(Path("tray.off"), TRAY)], Path("out"), resolution=9, **options)
    [surface] = seen
    assert distance_to_tray(surface) == pytest.approx([distance] * 500, abs=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_loose_sheets_enclose_a_space_whichever_way_they_face(seed):
    rng = np.random.default_rng(seed)
    thickness, radius = rng.uniform((0.04, 0.5), (0.1, 0.95))
    ball = trimesh.creation.icosphere(3, radius)
    shrunk = 0.9 * ball.triangles + 0.1 * ball.triangles_center[:, None]  # with cracks between all faces
    faces = rng.permuted(np.arange(shrunk.size // 3).reshape(-1, 3), axis=1)
    points = rng.uniform(-1.1, 1.1, (5000, 3))
    beyond = np.linalg.norm(points, axis=1) - radius - thickness
    inside = Shell(Mesh(shrunk.reshape(-1, 3), faces), thickness).contains(points)
    assert inside[beyond < -0.01].all() and not inside[beyond > 0].any()


def test_one_flat_sheet_is_too_thin_to_fill_but_makes_a_shell(capsys):
    write(Path("in/sheet.obj"), obj_text(CORNERS, QUADS[:1]))
    with pytest.raises(InputError, match="no mesh"):
        Shapes("in", label_points=4000)
    assert "--open_surfaces shell" in capsys.readouterr().err
    for thickness in (0.1, 0.05):  # each has labels of its own in the cache
        sample = Shapes("in", label_points=4000, open_surfaces="shell", shell_thickness=thickness)[0]
        beside = (sample["points"].abs() - sample["points"].new_tensor([0, 1, 1])).clamp(min=0).norm(dim=1)
        assert sample["labels"].equal(beside <= thickness)


def test_a_doubtful_mesh_is_warned_of_at_every_read_and_can_be_left_out(capsys):
    write(Path("in/tray.off"), TRAY)
    write(Path("in/box.off"), BOX)
    assert "--open_surfaces shell" in label()["tray.off"]["reason"]
    for root in ("in", "in", "out"):  # new, cached, and labelled beforehand
        capsys.readouterr()
        assert len(Shapes(root, label_points=1000)) == 2
        printed = capsys.readouterr().err
        assert "1 of the 2 shapes" in printed and "(tray" in printed and "open_surfaces shell" in printed
        sure = Shapes(root, label_points=1000, skip_doubtful=True)
        assert len(sure) == 1 and sure.sample_name(0).startswith("box") and "left out: 1 of" in capsys.readouterr().err

    entry = label("--skip_doubtful", "true")["tray.off"]
    assert (entry["status"], entry["output"]) == ("doubtful", None)
    assert len(Shapes("out")) == 1
    with pytest.raises(InputError, match="open_surfaces changes nothing"):
        Shapes("out", open_surfaces="shell")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"open_surfaces": "wall"}, "fill or shell"),
        ({"shell_thickness": 0.05}, "Set open_surfaces to shell"),
        ({"open_surfaces": "shell", "shell_thickness": 0.0}, "between 0.005 and 0.1"),
    ],
)
def test_options_that_make_no_sense_are_refused(options, message):
    write(Path("in/box.off"), BOX)
    with pytest.raises(InputError, match=message):
        Shapes("in", **options)


def test_every_file_that_looks_like_a_mesh_has_a_line(capsys):
    unread = {"a.FBX": "", "b/c.dae": "", "d.off.gz": gzip.compress(BOX.encode()), "e": BOX}
    unread["f.txt"] = "# by me\n" + obj_text(CORNERS, QUADS)
    for name, content in (unread | {"a.off": BOX, "a.mtl": "", "README": "OFF files", "notes.txt": "v 2"}).items():
        write(Path("in", name), content)
    entries = label()
    statuses = {name: entry["status"] for name, entry in entries.items()}
    assert statuses == {"a.off": "ok"} | dict.fromkeys(unread, "unreadable") and entries["a.off"]["output"] == "a.npz"
    assert "1 of 6 meshes" in capsys.readouterr().out
    assert len(Shapes("in", label_points=1000)) == 1 and "left out 5 meshes" in capsys.readouterr().err
