"""Flow from two images alone: scenes cut from photographs, and RAFT's options for learning to match."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from recipes.vision import batch_of, refusal, run, scores
from scipy.ndimage import gaussian_filter, map_coordinates
from toys import assert_same_run

from accel_train import InputError
from accel_train.recipes.flow import RAFT, MovingLayers, photographs
from accel_train.recipes.flow.model import matching_loss
from accel_train.recipes.flow.replay import FramePair
from accel_train.task import loss_terms


def write_photos(folder, count=3):
    Path(folder).mkdir(parents=True)
    for index in range(count):
        clouds = gaussian_filter(np.random.default_rng(index).standard_normal((256, 300, 3)), (6, 6, 0))
        Image.fromarray((120 + 40 * clouds / clouds.std()).clip(0, 255).astype(np.uint8)).save(f"{folder}/{index}.png")


def misfit(sample, source, target, flow):
    """The median difference between an image's green and the other's where `flow` points, at equal exposure."""
    where = np.indices(flow.shape[1:]) + flow.numpy()[::-1]
    moved, own = map_coordinates(sample[target][1].numpy(), where, order=1, cval=np.nan), sample[source][1].numpy()
    return np.nanmedian(abs(moved * np.nanmedian(own / moved) - own))


def test_photographs_move_along_the_true_flow():
    write_photos("photos")
    samples = list(MovingLayers(8, (48, 64), events=False, textures=Path("photos")))
    for source, target, key in (("image1", "image2", "flow_gt"), ("image2", "image1", "flow10_gt")):
        true, half = (np.mean([misfit(s, source, target, share * s[key]) for s in samples]) for share in (1, 0.5))
        assert true < 3 and half > 3 * true  # noise alone, with a deviation of at most 3 in each frame, stays below 3
    for sample, spotted in zip(samples, MovingLayers(8, (48, 64), events=False), strict=True):
        assert torch.equal(sample["flow_gt"], spotted["flow_gt"])
        assert sample["image1"].min() >= 0 and sample["image1"].max() <= 255


@pytest.mark.parametrize(
    ("mode", "size", "color"), [("L", (1, 1), 100), ("I;16", (900, 7), 25700), ("RGB", (40, 60), "#646464")]
)
def test_a_grey_photograph_of_any_kind_gives_grey_scenes(mode, size, color):
    Path("photos/deep").mkdir(parents=True)
    Image.new(mode, size, color).save("photos/deep/grey.png")
    Path("photos/credits.txt").write_text("not an image")
    batch = batch_of(MovingLayers(4, (13, 27), textures=Path("photos")), 4)
    assert 0.7 * 0.95 * 100 - 15 < batch["image2"].min() < batch["image2"].max() < 1.2 * 1.05 * 100 + 15
    assert batch["event_voxel"].shape == (4, 10, 13, 27)


def test_a_scene_does_not_depend_on_what_was_read_before(monkeypatch):
    write_photos("photos")
    expected = list(MovingLayers(5, (16, 16), textures=Path("photos")))[4]
    monkeypatch.setattr(photographs, "_CACHED", 1)
    data = MovingLayers(5, (16, 16), textures=Path("photos"))
    torch.testing.assert_close(data[4], expected, rtol=0, atol=0)
    assert len(data.photographs.cache) == 1


def test_bad_textures_are_refused_by_name(capsys):
    assert f"no file or folder {Path.cwd()}/photos/train" in refusal(capsys, "train", "flow-photos")
    Path("photos").mkdir()
    with pytest.raises(InputError, match="photos holds no images"):
        MovingLayers(textures=Path("photos"))
    Path("photos/cut.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(InputError, match=r"cannot read the image photos/cut\.jpg"):
        MovingLayers(textures=Path("photos"))[0]


def test_the_matching_loss_is_cross_entropy():
    first, second = torch.randn(2, 1, 9, 2, 3)
    flow = torch.tensor([[[1, 0.25, 1], [0, -1, 0]], [[1, 0, 0], [0, -0.5, -1]]])[None]
    valid = torch.tensor([[[True, True, True], [False, True, True]]])
    targets = torch.zeros(6, 6)  # position 2 leaves the map, and 3 is not valid
    targets[0, 4], targets[1, 1], targets[1, 2], targets[4, 0], targets[4, 3], targets[5, 2] = (
        1,
        0.75,
        0.25,
        0.5,
        0.5,
        1,
    )
    logits = torch.einsum("ci,cj->ij", first[0].flatten(1), second[0].flatten(1)) / 3
    torch.testing.assert_close(matching_loss(first, second, flow, valid), F.cross_entropy(logits, targets))


def test_the_task_matches_positions_eight_pixels_apart():
    first = 30 * torch.eye(8).view(1, 8, 2, 4)
    outputs = {"flows": torch.zeros(1, 1, 2, 16, 32), "features1": first, "features2": first.roll(1, 3)}

    def terms(right):
        flow = torch.tensor([right, 0.0]).view(1, 2, 1, 1).expand(1, 2, 16, 32)
        return RAFT(0.07, matching_weight=3).loss(outputs, {"flow_gt": flow, "flow_valid": torch.ones(1, 1, 16, 32)})

    assert float(terms(8)["matching_loss"]) == pytest.approx(0, abs=1e-3)
    assert float(terms(-8)["loss"]) == pytest.approx(4 + 3 * 0.75 * 900 / 8**0.5, rel=1e-5)


@pytest.mark.parametrize("error", [(0, 0), (0.8, 0), (-0.5, 0.7)])
@pytest.mark.parametrize("brighter", [0, 20])
def test_both_bands_corrections_lead_to_the_true_flow(error, brighter):
    y, x = np.indices((64, 80))
    waves = [110 + 40 * np.sin((x - 3 * t) / 2.5) + 40 * np.sin((y + 2 * t) / 2) + brighter * t for t in (0, 1)]
    images = torch.tensor(np.stack(waves)).float()[:, None, None].expand(2, 1, 3, 64, 80)
    flow = (torch.tensor([3.0, -2]) + torch.tensor(error)).view(1, 2, 1, 1).expand(1, 2, 8, 10)
    corrections = FramePair(*images)(flow).view(2, 4, 9, 8, 10)[:, :2, :, 2:-2, 2:-2].flatten(2).median(2).values
    torch.testing.assert_close(corrections, -torch.tensor([error, error]).float(), atol=0.1, rtol=0)


def test_only_lucas_kanade_sees_the_second_image_without_features():
    batch = batch_of(MovingLayers(1, (24, 32), events=False), 1)
    for lucas_kanade in (False, True):
        task = RAFT(0.07, iterations=2, lucas_kanade=lucas_kanade).eval().requires_grad_(False)
        task.fnet.conv2.weight.zero_()
        flows = [task.predict(batch | {"image2": batch[key]})["flows"] for key in ("image1", "image2")]
        assert torch.equal(*flows) != lucas_kanade


@pytest.mark.parametrize("size", [(1, 1), (13, 27)])
def test_blank_images_and_unknown_flow_stay_finite(size):
    task = RAFT(0.07, iterations=2, lucas_kanade=True, matching_weight=1)
    batch = batch_of(MovingLayers(2, size, events=False))
    batch["image1"][0], batch["image2"][0], batch["flow_gt"][1] = 0, 0, torch.nan
    with torch.autocast("cpu", torch.bfloat16):
        loss = loss_terms(task, batch)["loss"].value
    loss.backward()
    assert loss.isfinite() and all(p.grad.isfinite().all() for p in task.parameters())


@pytest.mark.parametrize("weight", [-1, float("nan"), float("inf")])
def test_a_bad_matching_weight_is_refused(weight):
    with pytest.raises(InputError, match="matching_weight"):
        RAFT(0.07, matching_weight=weight)


def test_the_config_resumes_exactly_after_its_photographs_move():
    write_photos("photos/train"), write_photos("photos/val", 1)
    short = ["--steps", 3, "--task.width", 0.07, "--train_data.size", "[24, 32]", "--val_data.count", 1]
    run("train", "flow-photos", *short, "--run_dir", "unbroken")
    run("train", "flow-photos", *short, "--run_dir", "run", "--stop_after", 1, "--workers", 1)
    Path("photos/train").rename("moved")
    run("train", "flow-photos", *short, "--run_dir", "run", "--train_data.textures", "moved")
    assert_same_run("run", "unbroken")
    assert {"train/matching_loss", "val/epe_one_vector"} < scores("run").keys()
