import argparse
import json
import random
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import torch
import trimesh
from PIL import Image
from recipes.vision import assert_continues, assert_near, batch_of, bundled, refusal, run, trained_optimizer
from scipy.ndimage import map_coordinates
from scipy.spatial.transform import Rotation
from torch.utils.data import default_collate
from toys import saved

import accel_train as at
from accel_train.recipes.pointmap import Co3D, DUSt3R, PosedFrames, Rooms
from accel_train.task import loss_terms

CAMERA = np.array([[70, 0, 37.2], [0, 66, 31.4], [0, 0, 1]])


def small(**options):
    torch.manual_seed(0)
    return DUSt3R(4, (16, 2, 2), (16, 2, 2), **options)


def test_published_size():
    for name in ("pointmap-224", "pointmap-512"):
        with torch.device("meta"):
            parameters = list(bundled(name)[1].parameters())
        assert (sum(p.numel() for p in parameters), len(parameters)) == (532_342_784, 877)


def test_transposed_portraits_are_seen_upright_in_a_mixed_batch():
    task = small()
    wide, tall = torch.randn(1, 3, 8, 12), torch.randn(1, 3, 12, 8)
    shapes = torch.tensor([[8, 12], [12, 8]])
    images = torch.cat([wide, tall.mT])
    mixed = task.predict([{"img": images, "true_shape": shapes}, {"img": images.flip(0), "true_shape": shapes.flip(0)}])
    for i, pair in enumerate([(wide, tall), (tall, wide)]):
        for view, upright in enumerate(task.predict([{"img": image} for image in pair])):
            for name, value in upright.items():
                assert_near(mixed[view][name][i], value[0].transpose(0, 1) if i != view else value[0], 1e-5)


def test_swapping_is_training_on_both_orders():
    samples = list(Rooms(2, (8, 12), portrait=0.5))
    samples[0][1]["valid_mask"][:3] = False
    both = default_collate(samples + [pair[::-1] for pair in samples])
    swapping, batch = small(swap=True), default_collate(samples)
    assert_near(loss_terms(swapping, batch)["loss"].value, loss_terms(small(), both)["loss"].value, 1e-5)
    assert swapping.counts(batch) == small().counts(both) == [4 * 96 - 36] * 2


@pytest.mark.parametrize("empty", [[0], [1], [0, 1]])
def test_views_without_valid_pixels_stay_finite_and_extra_keys_untouched(empty):
    task, batch = small(), batch_of(Rooms(2, (8, 12)))
    for view in empty:
        batch[view]["valid_mask"][:] = False
        batch[view]["pts3d"][:] = torch.nan
    batch[0] |= {"corres": torch.arange(3), "label": ["a", "b"]}
    before = [dict(view) for view in batch]
    loss = loss_terms(task, batch)["loss"].value
    loss.backward()
    assert (loss == 0) == (len(empty) == 2)
    assert all(p.grad.isfinite().all() for name, p in task.named_parameters() if name != "mask_token")
    assert all(mean.value.isfinite() for mean in task.evaluate(batch).values())
    assert all(
        view.keys() == old.keys() and view[key] is old[key]
        for view, old in zip(batch, before, strict=True)
        for key in old
    )
    assert batch[0]["corres"].tolist() == [0, 1, 2]


def test_heads_compute_in_float32_under_bf16():
    task, tokens = small(), torch.randn(1, 6, 16)
    exact = task.downstream_head1(tokens, 2, torch.tensor([False]))
    with torch.autocast("cpu", torch.bfloat16):
        assert all(map(torch.equal, task.downstream_head1(tokens, 2, torch.tensor([False])), exact))
        assert loss_terms(task, batch_of(Rooms(2, (8, 12))))["loss"].value.dtype == torch.float32


def in_first_camera(pair):
    inverse = np.linalg.inv(pair[0]["camera_pose"].numpy())
    return [view["pts3d"].numpy()[view["valid_mask"]] @ inverse[:3, :3].T + inverse[:3, 3] for view in pair]


def test_point_error_and_its_baseline_against_numpy():
    task, pairs = small().eval(), list(Rooms(3, (8, 12)))
    for pair in pairs:
        pair[1]["valid_mask"].view(-1)[: random.choice([7, 31])] = False  # an odd count has one median
    batch = default_collate(pairs)
    with torch.no_grad():
        first, second = task.predict(batch)
        result = task.evaluate(batch)

    def centred(points):
        spread = np.median(np.linalg.norm(points - np.median(points, 0), axis=1))
        return points - [0, 0, np.median(points[:, 2])], spread

    plane = np.stack([*np.meshgrid(np.arange(12) - 5.5, np.arange(8) - 3.5), np.ones((8, 12))], -1)
    guesses = {
        "point_error": (first["pts3d"].numpy(), second["pts3d_in_other_view"].numpy()),
        "point_error_baseline": ([plane] * 3, [plane] * 3),
    }
    for name, maps in guesses.items():
        errors = []
        for i, pair in enumerate(pairs):
            guess, spread = centred(np.concatenate([maps[v][i][pair[v]["valid_mask"]] for v in (0, 1)]))
            truth, true_spread = centred(np.concatenate(in_first_camera(pair)))
            errors.append(np.linalg.norm(guess * true_spread / spread - truth, axis=1))
        expected = np.concatenate([e[:96] for e in errors]).mean() + np.concatenate([e[96:] for e in errors]).mean()
        assert result[name].value == pytest.approx(expected, rel=1e-4)


def test_layer_decay_and_presets():
    task = small()
    scales = {n: g["lr_scale"] for g in at.parameter_groups(task, layer_decay=0.5) for n in g["param_names"]}
    layers = {
        "mask_token": 0,
        "patch_embed": 0,
        "enc_blocks.0": 1,
        "enc_blocks.1": 2,
        "enc_norm": 2,
        "decoder_embed": 2,
    }
    layers |= {
        "dec_blocks.0": 3,
        "dec_blocks2.0": 3,
        "dec_blocks.1": 4,
        "dec_blocks2.1": 4,
        "dec_norm": 4,
        "downstream": 5,
    }
    assert scales == {
        n: 0.5 ** (5 - i) for n, _ in task.named_parameters() for start, i in layers.items() if n.startswith(start)
    }
    for preset, parts in {
        "none": set(),
        "mask": {"mask_token"},
        "encoder": {"mask_token", "patch_embed", "enc_blocks"},
    }.items():
        assert {name.split(".")[0] for name in at.freeze(small(), preset)} == parts


def test_croco_weights_start_both_decoders():
    task = small()
    croco = {
        n: torch.randn_like(v) for n, v in task.state_dict().items() if not n.startswith(("dec_blocks2", "downstream"))
    }
    torch.save({"model": croco | {"prediction_head.weight": torch.zeros(3)}}, "croco.pth")
    report = at.load_weights(task, "croco.pth", strict=False)
    assert all(name.startswith("downstream_head") for name in report.missing)
    assert all(torch.equal(value, croco[f"dec_blocks.{name}"]) for name, value in task.dec_blocks2.state_dict().items())


def project(points, view):
    """The (column, row) at which a view stores world points, and their depth."""
    inverse = np.linalg.inv(view["camera_pose"].double().numpy())
    pixels = (points @ inverse[:3, :3].T + inverse[:3, 3]) @ view["camera_intrinsics"].double().numpy().T
    return pixels[:, :2] / pixels[:, 2:], pixels[:, 2]


def sample_at(values, pixels):
    return map_coordinates(values.numpy(), pixels.T[::-1], order=1, cval=np.nan)


def test_generated_views_agree_on_depth_and_colour():
    for first, second in Rooms(6, (48, 64), portrait=0.5):
        pixels, depth = project(first["pts3d"].numpy().reshape(-1, 3), second)
        assert first["valid_mask"].all() and first["img"].shape == (3, 48, 64)
        assert np.nanmedian(abs(sample_at(second["depthmap"], pixels) / depth - 1)) < 1e-3
        assert np.nanmedian(abs(sample_at(second["img"][1], pixels) - first["img"][1].numpy().ravel())) < 0.02


def wall(number, width=80, height=60, camera=CAMERA):
    """A picture of the plane z = 2, whose red and green are the world's x and y; its depth; and the pose."""
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = Rotation.from_rotvec([0.05, -0.04 * number, 0.1]).as_matrix(), [0.1 * number, 0, 0.1]
    rays = np.stack([*np.meshgrid(range(width), range(height)), np.ones((height, width))], -1)
    rays = rays @ np.linalg.inv(camera).T @ pose[:3, :3].T
    depth = (2 - pose[2, 3]) / rays[..., 2]
    return Image.fromarray((127.5 + 60 * (rays * depth[..., None] + pose[:3, 3])).round().astype(np.uint8)), depth, pose


def assert_on_the_wall(view, tolerance=0.012):
    valid = view["valid_mask"]
    points, colors = view["pts3d"][valid], view["img"].permute(1, 2, 0)[valid] * 127.5 / 60
    assert (points[:, 2] - 2).abs().max() < 0.02
    assert (points - colors)[:, :2].abs().mean() < tolerance and (points - colors)[:, :2].mean(
        0
    ).abs().max() < tolerance / 3
    assert np.allclose(project(points.numpy(), view)[0], valid.nonzero().flip(1), atol=1e-3)


def write_frame(pattern, image, depth, pose):
    paths = [
        Path(pattern.format(kind) + suffix) for kind, suffix in (("color", ".png"), ("depth", ".png"), ("pose", ".txt"))
    ]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
    image.save(paths[0])
    Image.fromarray((1000 * depth).round().astype(np.uint16)).save(paths[1])
    np.savetxt(paths[2], pose)


@pytest.mark.parametrize("shape", [(80, 60), (60, 80)])
@pytest.mark.parametrize("size", [(16, 24), (24, 16), (20, 20), (96, 128)])
def test_crops_and_resizes_keep_the_intrinsics_right(shape, size):
    for i in range(2):
        write_frame(f"seq-01/frame-{i:06}.{{}}", *wall(i, *shape))
    random.seed(0)
    for pair in PosedFrames("seq-01", size=size, intrinsics=(70, 66, 37.2, 31.4), zoom=1.5):
        assert pair[0]["instance"] != pair[1]["instance"]
        for view in pair:
            assert view["img"].shape[1:] == size and view["valid_mask"].all()
            assert view["true_shape"].tolist() == sorted(size, reverse=shape[1] > shape[0])
            assert_on_the_wall(view)


def test_scannet_layout_with_its_own_depth_camera_and_lost_poses(capsys):
    depth_camera = np.array([[40, 0, 20], [0, 40, 15], [0, 0, 1]])
    for i in (8, 9, 10, 11):
        image, _, pose = wall(i - 9)
        depth = wall(i - 9, 40, 30, depth_camera)[1]
        depth[10:15, 10:15] = 65.535
        write_frame(f"scans/scene0/{{}}/{i}", image, depth, np.full((4, 4), -np.inf) if i == 11 else pose)
    with pytest.raises(at.InputError, match=r"intrinsics\.txt"):
        PosedFrames("scans")
    Path("scans/scene0/intrinsic").mkdir()
    for name, camera in (("color", CAMERA), ("depth", depth_camera)):
        np.savetxt(f"scans/scene0/intrinsic/intrinsic_{name}.txt", np.pad(camera, (0, 1)) + np.diag([0, 0, 0, 1]))
    data = PosedFrames("scans", size=(24, 32), max_gap=1)
    assert "11.png" in capsys.readouterr().err
    assert [data.sample_name(i) for i in range(len(data))] == [f"scene0/color/{i}.png" for i in (8, 9, 10)]
    assert data[2][1]["instance"] == "color/9.png" and 0.6 < data[2][0]["valid_mask"].float().mean() < 0.9
    assert_on_the_wall(data[2][0])


def test_split_lists_and_bad_frames():
    for name in ("seq-01/a", "seq-01/b", "seq-02/a", "seq-02/b"):
        write_frame(f"chess/{name}.{{}}", *wall(0))
    np.savetxt("chess/camera-intrinsics.txt", CAMERA)
    Path("split.txt").write_text("sequence2\r\n\r\n", "utf-16")
    data = PosedFrames("chess", "split.txt")
    assert [pair[0]["label"] for pair in data] == ["seq-02"] * 2
    Image.new("L", (80, 60)).save("chess/seq-02/a.depth.png")
    with pytest.raises(at.InputError, match=r"a\.depth\.png is not a 16-bit"):
        data[0]
    np.savetxt("chess/seq-01/b.pose.txt", wall(3)[2].T)
    with pytest.raises(at.InputError, match=r"b\.pose\.txt is not a rigid pose"):
        PosedFrames("chess")
    Path("split.txt").write_text("seq-03")
    with pytest.raises(at.InputError, match=r"line 1: .* no folder 'seq-03'"):
        PosedFrames("chess", "split.txt")


def test_co3d_layout():
    Path("selected_seqs_test.json").write_text(json.dumps({"cup": {"12_34": [1, 5], "alone": [1]}}), "utf-8-sig")
    for part in ("images", "depths", "masks"):
        Path("cup/12_34", part).mkdir(parents=True)
    for number in (1, 5):
        (image, depth, pose), name = wall(number // 2), f"frame{number:06}"
        image.save(f"cup/12_34/images/{name}.jpg", quality=100, subsampling=0)
        np.savez(f"cup/12_34/images/{name}.npz", camera_pose=pose, camera_intrinsics=CAMERA, maximum_depth=3.0)
        Image.fromarray((depth / 3 * 65535).astype(np.uint16)).save(f"cup/12_34/depths/{name}.jpg.geometric.png")
        Image.fromarray(np.uint8([25, 26]).repeat(40)[None].repeat(60, 0)).save(f"cup/12_34/masks/{name}.png")
    for masked in (0, 1):
        data = Co3D(".", "test", (24, 32), mask_background=masked)
        assert len(data) == 2
        for view in data[0]:
            assert view["valid_mask"].float().mean() == 1 - masked / 2 and view["valid_mask"][:, 16:].all()
            assert_on_the_wall(view)
    with pytest.raises(at.InputError, match=r"selected_seqs_train\.json"):
        Co3D(".")


def test_reprojection_on_a_real_stereo_pair():
    left, right, disparity = skimage.data.stereo_motorcycle()
    focal, cx, cy, offset, baseline = 994.978, 311.193, 254.877, 31.086, 0.193001
    depth = focal * baseline / (disparity + offset)  # 0 where the disparity is infinite
    pair = []
    for i, image in enumerate((left, right)):  # The two cameras differ, so each is a sequence.
        pose = np.eye(4)
        pose[0, 3] = i * baseline
        write_frame(f"{i}/a.{{}}", Image.fromarray(image), depth, pose)
        for path in list(Path(str(i)).iterdir()):
            path.with_name(f"b{path.name}").symlink_to(path.name)
        random.seed(i)
        pair.append(
            PosedFrames(str(i), size=(160, 224), intrinsics=(focal, focal, cx + i * offset, cy), zoom=1.4)[0][0]
        )
    valid = pair[0]["valid_mask"]
    pixels = project(pair[0]["pts3d"][valid].numpy(), pair[1])[0]

    def mismatch(shift):
        return np.nanmedian(abs(sample_at(pair[1]["img"][1], pixels + shift) - pair[0]["img"][1][valid].numpy()))

    assert mismatch(0) < 0.7 * mismatch([1, 0])
    assert all(mismatch(0) < mismatch(shift) for shift in ([0.3, 0], [-0.3, 0], [0, 0.3], [0, -0.3]))


def test_train_in_micro_batches_and_infer(capsys):
    quick = ["--steps", 2, "--batch_size", 3, "--val_data.count", 2, "--task.swap", "true", "--layer_decay", 0.9]
    for split in (1, 3):
        run("train", "pointmap-tiny", "--run_dir", split, "--micro_batch_size", split, "--optimizer", "SGD", *quick)
    torch.testing.assert_close(saved("1"), saved("3"), atol=1e-6, rtol=0)
    assert list(Path("1/previews").glob("*.png"))

    Image.new("RGB", (90, 50), (255, 0, 9)).save("a.png")
    Image.new("L", (40, 70), 77).save("b.png")
    run("infer", "1", "a.png", "b.png", "--out", "out")
    cloud = trimesh.load("out/a-b.ply", process=False)
    assert np.array_equal(cloud.colors[:, :3], np.repeat([[255, 0, 9], [77, 77, 77]], 32 * 48, 0))
    images = torch.tensor([255, 0, 9.0]).view(1, 3, 1, 1).expand(1, 3, 32, 48), torch.full((1, 3, 48, 32), 77.0)
    with torch.no_grad():
        expected = at.load("1").predict([{"img": image / 127.5 - 1} for image in images])[1]["pts3d_in_other_view"]
    assert np.allclose(cloud.vertices[32 * 48 :], expected.reshape(-1, 3), atol=1e-4)
    assert "two or more" in refusal(capsys, "infer", "1", "a.png", "--out", "out")
    assert "min_confidence" in refusal(capsys, "infer", "1", "a.png", "b.png", "--out", "out", "--min_confidence", 1e9)


def test_a_pointmap_checkpoint_converts_and_continues():
    task, samples = small(), list(Rooms(2, (8, 12)))
    groups = [
        {"params": [p for p in task.parameters() if (p.ndim == 1) == exempt], "weight_decay": 0 if exempt else 0.05}
        for exempt in (False, True)
    ]
    optimizer = trained_optimizer(task, groups, default_collate(samples), betas=(0.9, 0.95))
    checkpoint = {"model": task.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 2, "best_so_far": 1.0}
    checkpoint["args"] = argparse.Namespace(model="AsymmetricCroCo3DStereo(pos_embed='RoPE100')")
    adamw = {"class_path": "AdamW", "init_args": {"betas": [0.9, 0.95]}}
    assert_continues(task, optimizer, samples, checkpoint, weight_decay=0.05, optimizer=adamw)
