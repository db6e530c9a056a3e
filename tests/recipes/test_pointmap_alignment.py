import json
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image
from recipes.vision import refusal, run
from scipy.spatial.transform import Rotation

import accel_train as at
from accel_train.recipes.pointmap import DUSt3R, Rooms, align


class World:
    """Cameras that look every way, each with its own focal length and a surface of its own in front of it."""

    def __init__(self, count, sizes=((24, 32),), relief=1.0, seed=0):
        self.rng = rng = np.random.default_rng(seed)
        self.rotations = Rotation.concatenate([Rotation.identity(), Rotation.random(count - 1, rng)])
        self.centres = np.vstack([np.zeros(3), rng.normal(size=(count - 1, 3))])
        self.focals, self.points = rng.uniform(20, 50, count), []
        for i in range(count):
            height, width = sizes[i % len(sizes)]
            y, x = np.indices((height, width)) - np.reshape([height - 1, width - 1], (2, 1, 1)) / 2
            depth = 3 + relief * (np.sin(x / 4 + i) + y / 12)
            local = np.dstack([x * depth / self.focals[i], y * depth / self.focals[i], depth])
            self.points.append(local @ self.rotations[i].as_matrix().T + self.centres[i])

    def pairs(self, keys, noise=0.0, wrong=0.0, reach=5):
        pairs = {}
        for i, j in keys:
            scale, maps = np.exp(2 * self.rng.normal()), []
            for image in (i, j):
                points = (self.points[image] - self.centres[i]) @ self.rotations[i].as_matrix()
                points += noise * np.linalg.norm(points, axis=2, keepdims=True) * self.rng.normal(size=points.shape)
                bad = self.rng.random(points.shape[:2]) < wrong
                points[bad] = reach * self.rng.normal(size=(bad.sum(), 3))
                maps.append((scale * points, np.where(bad, 1.0, 5.0)))
            pairs[i, j] = [maps[0][0], maps[1][0], maps[0][1], maps[1][1]]
        return pairs

    def assert_found(self, scene, degrees, share):
        poses = scene.camera_to_world.double().numpy()
        assert np.degrees((Rotation.from_matrix(poses[:, :3, :3]) * self.rotations.inv()).magnitude()).max() < degrees
        assert scene.focals.numpy() == pytest.approx(self.focals, rel=share)
        found, truth = (np.vstack([np.reshape(each, (-1, 3)) for each in maps]) for maps in (scene.points, self.points))
        scale = np.nanmedian(np.linalg.norm(truth, axis=1) / np.linalg.norm(found, axis=1))
        assert np.nanmedian(np.linalg.norm(scale * found - truth, axis=1)) < 3 * share  # at a depth of 3
        assert np.abs(scale * poses[:, :3, 3] - self.centres).max() < 3 * share


GRAPHS = {
    "all pairs": list(permutations(range(4), 2)),
    "a chain": [(0, 1), (1, 2), (2, 3)],
    "a star, whose tips lead no pair": [(2, 0), (2, 1), (2, 3)],
}


@pytest.mark.parametrize("graph", GRAPHS)
def test_exact_pairs_give_the_exact_scene(graph):
    world = World(4)
    scene = align(world.pairs(GRAPHS[graph]))
    assert (scene.camera_to_world.shape, scene.points.shape) == ((4, 4, 4), (4, 24, 32, 3))
    world.assert_found(scene, 1e-3, 1e-4)


@pytest.mark.parametrize("reach", [5, 5000])
@pytest.mark.parametrize("graph", GRAPHS)
def test_noise_and_wrong_points(graph, reach):
    world = World(4)
    world.assert_found(align(world.pairs(GRAPHS[graph], 0.01, 0.1, reach)), 1, 0.02)


def test_flat_walls_do_not_trade_distance_for_focal_length():
    world = World(3, relief=0)
    world.assert_found(align(world.pairs(permutations(range(3), 2), 0.01, 0.1)), 1, 0.02)


def test_other_pairs_outvote_the_most_confident_one():
    """The spanning tree takes that pair, so only the joint optimization can mend it."""
    world = World(4)
    pairs = world.pairs(GRAPHS["all pairs"], 0.002)
    first, second, *confidence = pairs[0, 1]
    pairs[0, 1] = first, second @ Rotation.from_euler("y", 20, True).as_matrix(), *(1.2 * each for each in confidence)
    world.assert_found(align(pairs), 1, 0.02)


@pytest.mark.slow
def test_a_long_chain_does_not_bend():
    world = World(12, sizes=[(32, 48)])
    world.assert_found(align(world.pairs([(i, i + 1) for i in range(11)], 0.01, 0.1)), 1, 0.02)


def test_the_scales_have_a_product_of_one():
    views = Rooms(size=(8, 12)).walk(0, 3, 40)
    pairs = {}
    for (i, j), scale in {(0, 1): 2, (1, 2): 8}.items():
        pose = views[i]["camera_pose"]
        pairs[i, j] = *(scale * (views[k]["pts3d"] - pose[:3, 3]) @ pose[:3, :3] for k in (i, j)), *torch.ones(2, 8, 12)
    pose = views[0]["camera_pose"]
    truth = (torch.stack([view["pts3d"] for view in views]) - pose[:3, 3]) @ pose[:3, :3]
    torch.testing.assert_close(align(pairs).points, 4 * truth, atol=1e-3, rtol=0)


def test_images_of_several_sizes_with_unknown_points():
    world = World(3, sizes=[(64, 80), (12, 8)])
    pairs = world.pairs([(0, 1), (1, 0), (1, 2)])
    for key, side, rows in (((0, 1), 0, 20), ((1, 0), 1, 2)):
        pairs[key][side][:rows], pairs[key][side + 2][:rows] = np.nan, 0
    scene = align(pairs)
    world.assert_found(scene, 1e-3, 1e-4)
    assert scene.points[0][:2].isnan().all() and scene.points[0][2:].isfinite().all()
    assert scene.confidence[0][:, 0].tolist() == [0] * 2 + [5] * 62


def test_pairs_that_do_not_connect():
    pairs = World(4).pairs([(0, 1), (2, 3), (1, 2)])
    pairs[1, 2][3][:] = 0
    for keys, message in {
        ((0, 1), (2, 3)): r"do not connect images \[., .\] to images \[., .\]",
        ((0, 1), (2, 3), (1, 2)): r"do not connect images \[., .\] to images \[., .\]",
        ((2, 3),): "do not connect image 0 to any other",
    }.items():
        with pytest.raises(at.InputError, match=message):
            align({key: pairs[key] for key in keys})


def test_bad_pairs_are_named():
    good = a, b, c, d = World(2).pairs([(0, 1)])[0, 1]
    for message, pairs in {
        "at least one": {},
        "two different images": {(1, 1): good},
        "two pointmaps": {(0, 1): (a, c, b, d)},
        "one size": {(0, 1): good, (1, 0): (b[1:], a, d[1:], c)},
        "negative": {(0, 1): (a, b, -c, d)},
        "points that are not finite": {(0, 1): (a * np.nan, b, c, d)},
        "at one place": {(0, 1): (a, 0 * b, c, d)},
        "in front of": {(0, 1): (-a, -b, c, d)},
    }.items():
        with pytest.raises(at.InputError, match=message):
            align(pairs)


def test_pairs_are_predicted_as_one_at_a_time():
    task, images = DUSt3R(4, (16, 1, 2), (16, 1, 2)).eval(), [torch.randn(3, 8, 12), *torch.randn(2, 3, 12, 8)]
    pairs = task.predict_pairs(images, neighbours=1)
    assert set(pairs) == {(0, 1), (1, 0), (1, 2), (2, 1)}
    for key, maps in pairs.items():
        first, second = task.predict([{"img": images[i][None]} for i in key])
        expected = first["pts3d"], second["pts3d_in_other_view"], first["conf"], second["conf"]
        torch.testing.assert_close(maps, [each[0] for each in expected])


def test_infer_writes_the_cameras_of_the_files(tmp_path, monkeypatch):
    """With a perfect network. The files are larger than the model's input, and one is a portrait that gets cropped."""
    world, task = World(3, sizes=[(8, 12), (12, 8)]), DUSt3R(4, (16, 1, 2), (16, 1, 2), image_size=(8, 12))
    pairs = {key: list(map(torch.tensor, maps)) for key, maps in world.pairs(permutations(range(3), 2)).items()}
    for key, maps in pairs.items():
        for image, confidence in zip(key, maps[2:], strict=True):
            confidence[0] = 1 if image == 2 else 5
    monkeypatch.setattr(task, "predict_pairs", lambda images, neighbours: pairs)
    for i, size in enumerate([(120, 80), (40, 90), (24, 16)]):
        Image.new("RGB", size, (i, 0, 200)).save(tmp_path / f"{i}.png")
    cloud, cameras = task.infer([tmp_path], tmp_path / "out", min_confidence=2)

    cameras, cloud = json.loads(cameras.read_text()), trimesh.load(cloud, process=False)
    assert [Path(camera["image"]).name for camera in cameras] == ["0.png", "1.png", "2.png"]
    assert [camera["focal"] for camera in cameras] == pytest.approx(world.focals * [10, 5, 2], rel=1e-3)
    assert cloud.colors[:, 0].tolist() == [0] * 96 + [1] * 96 + [2] * 84
    poses = np.array([camera["camera_to_world"] for camera in cameras])
    scale = np.linalg.norm(world.centres) / np.linalg.norm(poses[:, :3, 3])
    assert np.allclose(poses[:, :3, :3], world.rotations.as_matrix(), atol=1e-4)
    truth = np.vstack([each.reshape(-1, 3) for each in (*world.points[:2], world.points[2][1:])])
    assert np.allclose(scale * cloud.vertices, truth, atol=1e-3)


@pytest.mark.slow
def test_infer_on_a_folder_from_the_command_line(capsys):
    run("train", "pointmap-tiny", "--run_dir", "run", "--steps", 2, "--val_data.count", 1)
    Path("photos").mkdir()
    for i, view in enumerate(Rooms().walk(0, 3, 20)):
        Image.fromarray((127.5 * (view["img"] + 1)).byte().permute(1, 2, 0).numpy()).save(f"photos/{i}.png")
    run("infer", "run", "photos", "--out", "out", "--size", "[8, 16]")
    points = trimesh.load("out/scene.ply", process=False).vertices
    assert points.shape == (3 * 8 * 16, 3) and np.isfinite(points).all()
    assert np.isfinite([camera["camera_to_world"] for camera in json.loads(Path("out/cameras.json").read_text())]).all()
    assert "min_confidence" in refusal(capsys, "infer", "run", "photos", "--out", "out", "--min_confidence", 1e9)
    assert "neighbours" in refusal(capsys, "infer", "run", "photos", "--out", "out", "--neighbours", 0)
