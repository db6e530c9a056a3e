"""The closings encoder against SciPy and closed forms, and both Tasks that use it through the command line."""

from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from scipy import ndimage
from toys import assert_same_run, rows

import accel_train as at
from accel_train.cli import main
from accel_train.recipes.triplane import TriplaneCompletion, TriplaneVAE
from accel_train.recipes.triplane.closings import ClosingEncoder, _solids, closed_depths, margins
from accel_train.recipes.triplane.planes import plane_coordinates

SMALL = {"encoder": "closings", "radii": [1, 2], "channels": 16, "resolution": 12, "unet_depth": 2, "unet_width": 8}
SMALL |= {"width": 8, "blocks": 1, "halve_probability": 0}


def box_surface(half_sides, count=6000):
    points, _ = trimesh.sample.sample_surface(trimesh.creation.box(2 * np.array(half_sides)), count, seed=0)
    return torch.from_numpy(points[None]).float()


@pytest.mark.parametrize("radius", [0, 1, 2, 5, 12])
def test_the_maps_are_scipys_grey_closing_of_the_extreme_depths(radius):
    points = np.random.default_rng(radius).uniform(-1.1, 1.1, (60, 3)).astype(np.float32)
    found = closed_depths(torch.from_numpy(points[None]), 12, [3, radius])[:, 1::2]
    for plane, (column, row, depth) in enumerate([(0, 2, 1), (0, 1, 2), (1, 2, 0)]):
        for direction, sign in enumerate((1, -1)):
            extremes, cell = np.full((12, 12), -1.0), ((points + 1.1) / 2.2 * 12).astype(int)
            np.maximum.at(extremes, (cell[:, row], cell[:, column]), sign * points[:, depth] / 1.1)
            closed = ndimage.grey_closing(np.pad(extremes, 30, constant_values=-1), 2 * radius + 1)[30:-30, 30:-30]
            np.testing.assert_allclose(found[plane, direction], closed, atol=1e-6)


@pytest.mark.parametrize("thin", [0, 1, 2])
def test_a_wall_a_tenth_of_a_cell_thick_is_kept_exactly(thin):
    half = torch.tensor([0.01, 0.62, 0.87]).roll(thin)
    queries = (torch.rand(1, 5000, 3, generator=torch.Generator().manual_seed(0)) * 4 - 2) * half
    depths = closed_depths(box_surface(half.tolist(), 40_000), 12, [1])
    inside = margins(depths, plane_coordinates(queries)).amin((1, 2, 3)) > 0
    assert torch.equal(inside, (queries.abs() < half).all(2))


def test_the_unet_sees_the_share_of_each_cell_that_a_box_fills():
    half, edges = [0.3, 0.62, 0.87], np.linspace(-1.1, 1.1, 13)
    x, y, z = (np.diff(edges.clip(-side, side)) / (2.2 / 12) for side in half)
    solid = _solids(closed_depths(box_surface(half), 12, [1]))[0, 0]
    np.testing.assert_allclose(solid, np.minimum(np.minimum(z[:, None, None], y[:, None]), x), atol=1e-5)


def test_a_samples_planes_do_not_depend_on_its_batch_or_on_the_order_of_its_points():
    encoder, points = ClosingEncoder(16, 12, [1, 2], 8, 2), torch.rand(3, 200, 3) * 2 - 1
    torch.testing.assert_close(encoder(points)[3:6], encoder(points[1:2].flip(1)))


def test_the_iou_term_is_one_minus_the_soft_iou_of_each_shape():
    outputs = {"logits": torch.tensor([[50.0, 50, -50, 0]]), "mean": torch.zeros(1, 1), "logvar": torch.zeros(1, 1)}
    batch = {"labels": torch.tensor([[True, False]]), "near_labels": torch.tensor([[True, True]])}
    plain, weighted = (TriplaneVAE(**SMALL, iou_weight=weight).loss(outputs, batch) for weight in (0, 2))
    assert weighted["soft_iou"] == pytest.approx(1.5 / (4 + 1)) and "soft_iou" not in plain
    assert weighted["loss"] == pytest.approx(plain["loss"] + 2 * 0.7)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"halve_probability": 0.5}, "set halve_probability to 0"),
        ({"radii": []}, "radii must list"),
        ({"radii": [1, -2]}, "radii must list"),
        ({"channels": 18}, "channels must be 16 plus a multiple of 4"),
        ({"resolution": 16}, "multiple of 3"),
        ({"unet_depth": 0}, "unet_depth of 2 or more"),
    ],
)
def test_bad_sizes_are_refused(change, message):
    with pytest.raises(at.InputError, match=message):
        TriplaneVAE(**SMALL | change)


def test_completion_sees_the_scan_and_never_the_whole_surface():
    task = TriplaneCompletion(**SMALL).eval()
    batch = {"points": torch.rand(1, 9, 3), "near_points": torch.rand(1, 9, 3), "surface": box_surface([1, 1, 1])}
    with pytest.raises(at.InputError, match="partial_points"):
        task.predict(batch)
    scan = box_surface([0.5, 0.2, 1])
    assert torch.equal(task.predict(batch | {"par_points": scan})["mean"], task.encode(scan)[0])


@pytest.mark.slow
@pytest.mark.parametrize("config", ["triplane-vae-meshes", "triplane-completion-meshes"])
def test_the_configs_learn_resume_and_infer(config, capsys):
    shapes = "--{0}_data.class_path accel_train.recipes.triplane.GeneratedShapes --{0}_data.partial_points 512"
    shapes += " --{0}_data.surface_points 512 --{0}_data.near_queries 256"
    options = f"{shapes.format('train')} --train_data.training true {shapes.format('val')} --val_data.seed 1 "
    options += "--val_data.count 4 --val_data.queries 5000 --task.resolution 12 --task.mesh_resolution 17 --steps 80 "
    options += "--task.radii [1,2,3,6] --task.surface_points 512 --batch_size 2 --eval_at_start true"
    for more in ("--run_dir unbroken", "--run_dir run --stop_after 40", "--run_dir run"):
        assert main(f"train {config} {options} {more}".split()) == 0
    assert_same_run("run", "unbroken")
    before, after = (row["val/loss"] for row in rows() if "val/loss" in row)
    assert after < 0.9 * before

    np.save("box.npy", box_surface([3, 2, 1])[0].numpy() + 10)
    assert main(["infer", "run", "box.npy", "--out", "out"]) == 0
    np.testing.assert_allclose(trimesh.load("out/box.obj").bounds, [[7, 8, 9], [13, 12, 11]], atol=0.6)
    assert Path("out/box.png").exists()
    if "completion" in config:
        assert main(["train", "triplane-diffusion-tiny", "--task.vae", "run"]) == 2
        assert "holds a TriplaneCompletion" in capsys.readouterr().err
