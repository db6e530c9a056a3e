import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from recipes.triplane_files import (
    CORNERS,
    QUADS,
    add_lasa_extras,
    box_shape,
    obj_text,
    save,
    write,
    write_layout,
)

from accel_train import InputError
from accel_train.recipes.triplane import GeneratedShapes, Shapes, solids
from accel_train.recipes.triplane.geometry import partial_scan
from accel_train.recipes.triplane.solids import Solid

SHAPES = {name: box_shape(number) for number, name in enumerate(["b 1", "é", "a.2"])}
SMALL = {"surface_points": 300, "near_queries": 16}


def as_set(points):
    return set(map(tuple, np.asarray(points).tolist()))


@pytest.mark.parametrize("layout", ["vecset", "lasa", "onet", "labelled"])
def test_every_layout_gives_the_stored_shape(tmp_path, layout):
    data = Shapes(write_layout(tmp_path / "data", layout, SHAPES), partial_points=50, stored_scans=False, **SMALL)
    alone = Shapes(write_layout(tmp_path / "one", "labelled", {"x": SHAPES["é"]}), partial_points=50, **SMALL)[0]
    samples = {data.sample_name(i).removeprefix("chair/"): data[i] for i in range(len(data))}
    assert samples.keys() == SHAPES.keys()
    for name, sample in samples.items():
        assert as_set(sample["points"]) == as_set(SHAPES[name]["points"])
        assert (sample["labels"].numpy() == (np.abs(sample["points"].numpy()) < SHAPES[name]["half"]).all(1)).all()
        assert as_set(sample["par_points"]) < as_set(sample["truth"]) == as_set(SHAPES[name]["surface"])
    assert all(torch.equal(alone[key], samples["é"][key]) for key in alone)


@pytest.mark.parametrize("inner", ["ShapeNetV2_point", "ShapeNetV2_point/chair"])
def test_the_root_may_lie_inside_the_layout(tmp_path, inner):
    root = write_layout(tmp_path, "vecset", SHAPES)
    assert torch.equal(Shapes(root / inner, **SMALL)[1]["surface"], Shapes(root, **SMALL)[1]["surface"])


def test_split_lists_and_categories(tmp_path):
    for category in ("chair", "table"):
        write_layout(tmp_path, "onet", SHAPES, category)
    write(tmp_path / "table/val.lst", "# ours\r\n\r\né.npz \r\nb 1 # good\r\né\r\n".encode("utf-16"))
    tables = Shapes(tmp_path, categories=["table"])
    assert [tables.sample_name(i) for i in range(len(tables))] == ["table/é", "table/b 1"]
    assert (len(Shapes(tmp_path)), len(Shapes(tmp_path, training=True))) == (5, 6)
    with pytest.raises(InputError, match="Did you mean 'table'"):
        Shapes(tmp_path, categories=["tabel"])
    with pytest.raises(InputError, match="no list for the split 'test'"):
        Shapes(tmp_path, split="test")
    write(tmp_path / "table/val.lst", "gone\n")
    with pytest.raises(InputError, match=r"val\.lst lists 'gone'"):
        Shapes(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"vol_label": None}, "lacks the key vol_label"),
        ({"near_label": None}, "lacks the key near_label"),
        ({"vol_label": np.ones(5, bool)}, "5 vol_label for 1003 vol_points"),
        ({"vol_label": np.linspace(-1, 1, 1003)}, "must be 0 or 1"),
        ({"near_points": np.full((1003, 3), np.inf)}, "not finite"),
        ({"vol_points": np.zeros((1003, 2))}, r"shape \[N, 3\]"),
        ({"vol_points": np.array([{}], object)}, "not a plain array"),
        ({}, "truncated"),
    ],
)
def test_a_bad_file_is_named(tmp_path, change, message):
    path = write_layout(tmp_path, "vecset", SHAPES) / "ShapeNetV2_point/chair/é.npz"
    save(path, **{key: value for key, value in (dict(np.load(path)) | change).items() if value is not None})
    if not change:
        path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match=message) as error:
        Shapes(tmp_path)[1]
    assert str(path) in str(error.value)


def test_surfaces_are_estimated_only_if_there_are_none_at_all_and_on_request(tmp_path):
    shapes = {name: box_shape(number, 30_000) for number, name in enumerate("ab")}
    write_layout(tmp_path, "onet", shapes)
    (tmp_path / "chair/b/pointcloud.npz").unlink()
    with pytest.raises(InputError, match=r"b/pointcloud\.npz is missing"):
        Shapes(tmp_path)
    (tmp_path / "chair/a/pointcloud.npz").unlink()
    with pytest.raises(InputError, match="set estimate_surfaces"):
        Shapes(tmp_path)
    distances = (np.abs(Shapes(tmp_path, estimate_surfaces=True)[0]["surface"].numpy()) - shapes["a"]["half"]).max(1)
    assert np.abs(distances).mean() < 0.025


def test_stored_normals_stay_with_their_points(tmp_path):
    write(tmp_path / "meshes/box.obj", obj_text(CORNERS, QUADS))
    sample = Shapes(tmp_path / "meshes", label_points=1000, truth_points=500, **SMALL)[0]
    side = sample["truth"].abs().argmax(1, keepdim=True)
    assert torch.allclose(sample["truth_normals"], sample["truth"] * torch.zeros(500, 3).scatter(1, side, 1.0))

    root = write_layout(tmp_path / "onet", "onet", SHAPES)
    file, surface = root / "chair/é/pointcloud.npz", SHAPES["é"]["surface"]
    save(file, points=surface / 2, normals=-surface)
    data = Shapes(root, category_names=True, **SMALL)
    batch = data.collate([data[0], data[1]])
    assert len(batch["truth_normals"][0]) == 0 and torch.equal(batch["truth_normals"][1], -batch["truth"][1])
    assert batch["category"] == ["chair", "chair"]
    save(file, points=surface / 2, normals=surface[:5])
    with pytest.raises(InputError, match=r"pointcloud\.npz has 5 normals for 4000 points"):
        data[1]


def test_memory_does_not_grow_with_the_shapes_read(tmp_path):
    data = Shapes(write_layout(tmp_path, "labelled", {str(i): box_shape(i, 10_000) for i in range(20)}), **SMALL)
    tracemalloc.start()
    for index in range(20):
        data[index]
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < (tmp_path / "chair/0.npz").stat().st_size


def test_meshes_are_labelled_once_and_outside_their_folder(tmp_path, capsys):
    mesh = write(tmp_path / "in/val/a.obj", obj_text(CORNERS * [1, 0.5, 0.31], QUADS))
    files = {mesh, write(tmp_path / "in/val/broken.obj", "f 1 2 3"), write(tmp_path / "in/train/b.obj", "")}
    cache = Path(os.environ["ACCEL_TRAIN_CACHE"])
    data = Shapes(tmp_path / "in", label_points=1001)
    assert len(data) == 1 and "broken.obj" in capsys.readouterr().err
    assert set((tmp_path / "in").rglob("*.*")) == files
    (cached,) = cache.rglob("*-1001-*.npz")
    written = cached.stat().st_mtime_ns
    Shapes(tmp_path / "in", label_points=1001)
    assert cached.stat().st_mtime_ns == written
    write(mesh, obj_text(CORNERS * [1, 0.5, 0.75], QUADS))
    assert Shapes(tmp_path / "in", label_points=1001)[0]["surface"][:, 2].max() == pytest.approx(0.75)


def test_stored_scans_and_padded_views(tmp_path):
    add_lasa_extras(write_layout(tmp_path, "lasa", SHAPES, "arkit_chair"), SHAPES, "arkit_chair")
    (lists := tmp_path / "occ_data/arkit_chair").joinpath("val_par_img.json").rename(lists / "highres_val_par_img.json")
    sample = Shapes(tmp_path, views=3, partial_points=50, **SMALL)[1]
    assert as_set(sample["par_points"]) < as_set(SHAPES["é"]["surface"]) and (sample["par_points"][:, 0] > 0).all()
    assert sample["valid_frames"].tolist() == [True, True, False] and sample["image"].shape == (3, 17, 6)
    assert sorted(sample["proj_mat"][:, 0, 3].tolist()) == [0, 448, 449]
    wrong = Shapes(tmp_path, partial_points=50, wrong_scans=True, **SMALL)[0]
    assert torch.equal(wrong["par_points"], sample["par_points"])
    assert as_set(wrong["points"]) == as_set(SHAPES["b 1"]["points"])


@pytest.mark.parametrize("seed", range(4))
def test_augmentation_moves_everything_together(tmp_path, seed):
    add_lasa_extras(write_layout(tmp_path, "lasa", SHAPES), SHAPES)
    samples = []
    for options in ({}, {"turn": True, "stretch": 0.3}):
        torch.manual_seed(seed)
        samples.append(Shapes(tmp_path, training=True, views=1, partial_points=50, **SMALL, **options)[0])
    plain, moved = samples
    half = moved["surface"].abs().amax(0)
    assert half.max() == pytest.approx(1) and not torch.equal(plain["points"], moved["points"])
    assert torch.equal(moved["labels"], (moved["points"].abs() < half - 1e-6).all(1))
    before, after = (torch.nn.functional.pad(s["par_points"], (0, 1), value=1) @ s["proj_mat"][0].T for s in samples)
    torch.testing.assert_close(before, after)


def test_a_scan_of_a_sphere_is_the_near_half():
    rng = np.random.default_rng(0)
    sphere = rng.normal(size=(20_000, 3)).astype(np.float32)
    sphere /= np.linalg.norm(sphere, axis=1, keepdims=True)
    direction = np.array([1, -2, 2]) / 3
    facing = partial_scan(sphere, 3 * direction) @ direction
    assert (facing < -0.2).mean() < 0.002
    assert (facing > 0.5).sum() > 0.99 * (sphere @ direction > 0.5).sum()


@pytest.mark.parametrize(("kind", "volume"), [("box", 8), ("ball", 4.189), ("cylinder", 6.283), ("ring", 0.9253)])
def test_solids_have_their_textbook_volumes(kind, volume):
    points = np.random.default_rng(0).uniform(-1, 1, (200_000, 3))
    inside = solids.level([Solid(kind, np.full(3, 0.1), np.diag([0.9, 0.5, 0.8]))], points) > 0
    assert 8 * inside.mean() == pytest.approx(volume * 0.36, rel=0.03)


def test_a_stretched_solid_is_sampled_by_area():
    points = solids.surface([Solid("cylinder", np.zeros(3), np.diag([1, 1, 0.25]))], 20_000, np.random.default_rng(0))
    assert np.isclose(np.abs(points[:, 2]), 0.25).mean() == pytest.approx(2 / 3, abs=0.01)  # 2π of 3π


def test_generated_shapes_span_the_frame_and_their_labels_fit_their_surfaces():
    data = GeneratedShapes(14, seed=3, queries=4000, truth_points=3000, **SMALL)
    for index in range(14):
        sample = data[index]
        low, high = sample["truth"].aminmax(dim=0)
        assert 1.9 < (high - low).max() <= 2.001 and (low + high).abs().max() < 0.1
        # Between a query inside and any query outside there must be surface.
        inside, outside = sample["points"][sample["labels"]], sample["points"][~sample["labels"]]
        assert (torch.cdist(inside, sample["truth"]).amin(1) < torch.cdist(inside, outside).amin(1) + 0.1).all()
        assert len(inside) > 40
    other = GeneratedShapes(14, seed=4, queries=4000, truth_points=3000, **SMALL)
    assert torch.equal(data[13]["truth"], sample["truth"]) and not torch.equal(other[13]["truth"], sample["truth"])
