from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from recipes.vision import bundled

import accel_train as at
from accel_train.recipes.triplane.inference import read_scan
from accel_train.recipes.triplane.strays import without_specks, without_strays


def table(count):
    """With legs so thin that they hold few of the points."""
    legs = [
        trimesh.creation.box((30, 700, 30)).apply_translation((x, -350, z)) for x in (-400, 400) for z in (-300, 300)
    ]
    mesh = trimesh.util.concatenate([trimesh.creation.box((1000, 40, 800)), *legs])
    return np.array(trimesh.sample.sample_surface(mesh, count, seed=0)[0])


RNG = np.random.default_rng(0)
STRAYS = {
    "one": [[4000, 0, 0]],
    "one close by": [[0, 150, 0]],
    "one absurdly far": [[1e30, 0, 0]],
    "a clump": RNG.normal(2000, 5, (50, 3)),
    "a halo of 3%": 3000 * trimesh.unitize(RNG.normal(size=(600, 3))),
}


@pytest.mark.parametrize("kind", STRAYS)
def test_strays_go_and_nothing_else(kind, capsys):
    cloud = table(20_000)
    assert np.array_equal(without_strays(np.insert(cloud, 77, STRAYS[kind], 0), "scan.ply"), cloud)
    assert f"scan.ply: left out {len(STRAYS[kind])} of" in capsys.readouterr().err


def test_clean_clouds_stay_whole(capsys):
    dense = table(20_000)
    for name, cloud in {
        **{f"{count} points": table(count) for count in (3, 30, 300, 2048)},
        "repeated points": table(300).repeat(20, 0),
        "a small part of its own": np.vstack([dense, RNG.normal(900, 20, (200, 3))]),
        "many small parts": (100 * np.indices((7, 7, 7)).reshape(3, -1, 1).T + RNG.random((12, 343, 3))).reshape(-1, 3),
    }.items():
        assert np.array_equal(without_strays(cloud, name), cloud), name
    assert not capsys.readouterr().err


def test_a_side_that_is_twenty_times_sparser_keeps_its_legs():
    dense = table(20_000)
    cloud = np.vstack([dense[dense[:, 0] < 0], dense[dense[:, 0] > 0][::20]])
    kept = without_strays(cloud, "scan")
    assert len(kept) > 0.998 * len(cloud) and kept[kept[:, 0] > 0, 1].min() < -600


def ball(radius, x):
    return trimesh.creation.icosphere(1, radius).apply_translation((x, 0, 0))


def test_specks_go_and_small_parts_stay():
    mesh = trimesh.util.concatenate([ball(0.02, -0.9), ball(0.5, 0), ball(0.04, 0.6), ball(0.06, 0.9)])
    vertices, faces = without_specks(at.Mesh(mesh.vertices, mesh.faces))
    expected = trimesh.util.concatenate([ball(0.5, 0), ball(0.06, 0.9)])
    assert np.array_equal(vertices, expected.vertices) and np.array_equal(faces, expected.faces)


def test_infer_is_not_changed_by_a_stray_point_and_writes_no_speck(monkeypatch):
    vae, seen = bundled("triplane-vae-tiny")[1].eval(), []
    mesh = trimesh.util.concatenate([ball(0.5, 0), ball(0.02, 0.9)])
    monkeypatch.setattr(vae, "mesh", lambda mean, _: seen.append(mean) or at.Mesh(mesh.vertices, mesh.faces))
    np.save("clean.npy", table(3000))
    np.save("stray.npy", np.vstack([table(3000), STRAYS["one"]]))
    vae.infer([Path("clean.npy"), Path("stray.npy")], Path("out"))
    assert torch.equal(*seen) and Path("out/clean.obj").read_text() == Path("out/stray.obj").read_text()
    assert len(trimesh.load("out/stray.obj").faces) == len(ball(0.5, 0).faces)


def test_a_partial_scan_keeps_a_patch_nearby():
    patch = np.vstack([table(2000), [[0, 150, 0]]])
    np.save("scan.npy", np.vstack([patch, STRAYS["one"]]))
    scan, (loc, scale) = read_scan(Path("scan.npy"), len(patch), normalized=False)
    assert np.allclose(np.sort(scan * scale + loc, 0), np.sort(patch, 0), atol=1e-3)
