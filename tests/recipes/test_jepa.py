import gzip
import itertools
import math
import random
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from ranks import Job
from recipes.vision import assert_continues, batch_of, bundled, refusal, run, scores, trained_optimizer
from safetensors.torch import load_file, save_file
from scipy.optimize import minimize
from scipy.special import log_softmax
from torch.utils.data import default_collate
from toys import saved

import accel_train as at
from accel_train.recipes.jepa import IJEPA, Images, Patterns
from accel_train.recipes.jepa.masks import BlockMasks
from accel_train.recipes.jepa.probes import effective_rank, held_out, linear_probe, nearest_neighbours, probe_scores

SMALL = {
    "patch_size": 4,
    "width": 16,
    "depth": 1,
    "heads": 2,
    "predictor_width": 8,
    "predictor_depth": 1,
    "min_keep": 2,
}
MASKS = BlockMasks(4, (0.15, 0.2), (0.75, 1.5), (0.85, 1.0), 10)
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 8), np.uint8)


def size(module):
    return sum(p.numel() for p in module.parameters()), len(list(module.parameters()))


def test_published_sizes_and_schedules():
    with torch.device("meta"):
        config, huge = bundled("jepa-vit-h14")
        base, giant = bundled("jepa-vit-b16")[1], IJEPA("vit_giant")
    assert (size(huge.encoder), size(huge.predictor)) == ((630_762_240, 389), (22_377_728, 152))
    assert size(base.encoder)[0] == 12 * (12 * 768**2 + 13 * 768) + (3 * 16**2 + 1 + 196 + 2) * 768
    assert giant.encoder.blocks[39].mlp.fc1.weight.shape == (6144, 1408)
    lr = config.lr.in_steps(0.5)  # 20 steps of warm-up
    assert (lr(0, 100), config.weight_decay(0, 100)) == pytest.approx((2.4e-4, 0.0400888))
    assert (lr(59, 100), config.weight_decay(59, 100)) == pytest.approx((5.005e-4, 0.2756231))
    assert config.schedules["ema_momentum"](50, 100) == pytest.approx(0.998)


def test_masks_are_blocks_outside_the_context_and_reach_every_patch():
    torch.manual_seed(0)
    in_context, in_target = set(), set()
    for _ in range(20):
        context, targets = MASKS.draw(16, (14, 14))
        assert context.shape[1] > 10 and (context.diff() > 0).all() and (targets.diff() > 0).all()
        assert not (context[None, :, :, None] == targets[:, :, None]).any()
        height, width = (axis.amax(2) - axis.amin(2) + 1 for axis in (targets // 14, targets % 14))
        assert (height * width == targets.shape[2]).all() and 25 <= targets.shape[2] <= 48
        in_context |= set(context.flatten().tolist())
        in_target |= set(targets.flatten().tolist())
    assert in_context == in_target == set(range(196))


def test_cutting_contexts_favours_no_row():
    torch.manual_seed(0)
    rows = torch.cat([MASKS.draw(64, (14, 14))[0].flatten() // 14 for _ in range(10)])
    assert rows.float().mean() == pytest.approx(6.5, abs=0.2)


def test_masks_terminate_on_any_grid():
    for grid, scale, min_keep in itertools.product(
        [(1, 1), (2, 5), (4, 4), (5, 5)], [(0.01, 0.01), (1, 1)], [0, 3, 10]
    ):
        masks = BlockMasks(4, scale, (0.75, 1.5), (0.85, 1.0), min_keep)
        if grid == (5, 5) or min_keep < {(1, 1): 1, (2, 5): 3, (4, 4): 9}[grid]:
            context, targets = masks.draw(3, grid)
            assert context.shape[1] > min_keep and targets.shape[2] > 0
        else:
            with pytest.raises(at.InputError, match="Lower min_keep"):
                masks.draw(3, grid)


def test_positions_are_interpolated_for_other_sizes():
    small, large = IJEPA(image_size=16, **SMALL), IJEPA(image_size=32, **SMALL)
    batch = {"image": torch.randn(2, 3, 24, 40)}
    assert small.loss(small.predict(batch), batch).isfinite()
    save_file({f"encoder.{name}": value for name, value in small.encoder.state_dict().items()}, "small.safetensors")
    at.load_weights(large, "small.safetensors", exclude=["predictor"])
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(large.features(images), small.features(images))
    # The first channel is the sine of the column.
    columns = large.encoder.pos_embed[0, :, 0].view(8, 8)[:, 1:7]
    assert torch.allclose(columns, (torch.arange(1, 7) / 2 - 0.25).sin(), atol=0.1)
    with pytest.raises(at.InputError, match="patch size 4"):
        small.features(torch.zeros(1, 3, 18, 16))


@pytest.mark.parametrize("one_scale", [False, True])
def test_the_linear_probe_is_logistic_regression(one_scale):
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 3, 90)
    features, queries = rng.normal(size=(90, 4)) * [1, 9, 0.1, 3] + labels[:, None] * 0.1, rng.normal(size=(300, 4))
    spread = features.std(0).mean() if one_scale else features.std(0)
    x, q = (np.c_[(part - features.mean(0)) / spread, np.ones(len(part))] for part in (features, queries))

    def objective(weights):
        return 3 * (weights[:12] ** 2).sum() / 2 - log_softmax(x @ weights.reshape(5, 3), 1)[range(90), labels].sum()

    expected = (q @ minimize(objective, np.zeros(15)).x.reshape(5, 3)).argmax(1)
    with torch.no_grad():
        assert np.array_equal(linear_probe(*map(torch.from_numpy, (features, labels, queries)), 3, one_scale), expected)


def test_probes_score_only_what_they_were_not_fitted_to():
    torch.manual_seed(0)
    labels = torch.arange(4).repeat_interleave(50)  # sorted by class, as a folder tree is
    assert labels[held_out(labels)].bincount().tolist() == [10] * 4
    noise = torch.randn(200, 200, dtype=torch.float64)
    assert max(probe_scores(noise, labels).values()) < 0.45
    informative = probe_scores(noise[:, :4] + 9 * torch.eye(4)[labels], 7 * labels)
    assert informative == {"probe_accuracy": 1, "knn_accuracy": 1, "probe_accuracy_baseline": 0.25}
    assert probe_scores(noise, torch.full((200,), -1)) == {}


def test_a_grid_of_features_holds_each_regions_mean():
    task = IJEPA(image_size=16, patch_size=4, width=8, depth=1, heads=2, predictor_width=8, predictor_depth=1)
    images = torch.randn(3, 3, 16, 24)
    regions = task.target_encoder(images).view(3, 2, 2, 2, 3, 8).mean((2, 4))
    torch.testing.assert_close(task.features(images, grid=2), regions.flatten(1))
    with pytest.raises(at.InputError, match="grid must be from 1 to 4"):
        task.features(images, grid=5)
    Image.new("RGB", (20, 20)).save("a.png")
    assert np.load(task.infer([Path("a.png")], Path("out"), grid=4)[0])["features"].shape == (1, 16 * 8)


def test_one_near_neighbour_outvotes_two_far_ones():
    features = torch.tensor([[2.0, 0], [-1, 1], [-1, -1]])
    assert nearest_neighbours(features, torch.tensor([1, 0, 0]), torch.tensor([[1, 0.1], [-1, 0]])).tolist() == [1, 0]


def test_effective_rank_counts_directions():
    axes = torch.eye(8, dtype=torch.float64)[:3]
    assert effective_rank(torch.cat([axes, -axes]) + 5) == pytest.approx(3)
    assert effective_rank(torch.ones(6, 8, dtype=torch.float64)) == 0


def write_idx(name, array, opener=open):
    with opener(name, "wb") as file:
        file.write(struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype("u1").tobytes())


def write_tree():
    for i, pixels in enumerate(PIXELS):
        Path("tree", "ab"[i // 3], "deep").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(Path("tree", "ab"[i // 3], "deep", f"{i}.PNG"))
    Path("tree/.DS_Store").touch()
    Path("tree/a/notes.txt").touch()


def test_folders_and_arrays_give_the_same_samples():
    labels = np.arange(6) // 3
    write_tree()
    write_idx("x-images-idx3-ubyte.gz", PIXELS, gzip.open)
    write_idx("x-labels-idx1-ubyte.gz", labels, gzip.open)
    np.savez("plain.npz", images=PIXELS, labels=labels)
    np.savez("keras.npz", x_test=PIXELS[:, None].repeat(3, 1) / 255, y_test=np.array([*"aaabbb"]), x_train=PIXELS[:1])
    mean, std = (np.array(values)[:, None, None] for values in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    for root, key in (("tree", None), ("x-images-idx3-ubyte.gz", None), ("plain.npz", None), ("keras.npz", "x_test")):
        batch = batch_of(Images(root, 8, key=key), 6)
        assert np.allclose(batch["image"], (PIXELS[:, None] / 255 - mean) / std, atol=1e-5)
        assert batch["label"].tolist() == labels.tolist()
    assert [sample["label"] for sample in Images("tree/a/deep", 8)] == [-1] * 3
    with pytest.raises(at.InputError, match="`key`"):
        Images("keras.npz")


def test_damaged_arrays_are_named():
    write_idx("whole", PIXELS)
    np.savez("whole.npz", PIXELS)
    np.savez("short.npz", images=PIXELS, labels=[1])
    np.savez("signed.npz", PIXELS - 9.0)
    Path("cut").write_bytes(Path("whole").read_bytes()[:-1])
    Path("cut.gz").write_bytes(gzip.compress(Path("whole").read_bytes())[:-20])
    Path("cut.npz").write_bytes(Path("whole.npz").read_bytes()[:-30])
    Path("vast").write_bytes(struct.pack(">HBB3I", 0, 8, 3, 2**31, 2**31, 9))
    for name in ("cut", "cut.gz", "cut.npz", "vast", "short.npz", "signed.npz", "absent"):
        with pytest.raises(at.InputError, match=name):
            Images(name)


def test_random_crops_cover_the_range_of_areas():
    ramp = np.indices((250, 250)).transpose(1, 2, 0)[..., [0, 1, 1]]
    np.savez("ramp.npz", ramp[None].astype(np.uint8))
    random.seed(0)
    data = Images("ramp.npz", 50, crop_scale=(0.3, 1))
    areas = [math.prod(np.ptp(data[0]["image"].numpy(), (1, 2))[:2] * [0.229, 0.224] * 255 / 245) for _ in range(100)]
    assert 0.28 < min(areas) < 0.35 and 0.85 < max(areas) < 1.02


def test_train_evaluate_export_and_infer(capsys):
    quick = [
        "--steps",
        2,
        "--batch_size",
        4,
        "--val_data.count",
        60,
        "--schedules.ema_momentum",
        0.75,
        "--keep",
        "null",
    ]
    run("train", "jepa-tiny", "--run_dir", "run", "--save_every", 1, *quick)
    before, after = (load_file(path) for path in sorted(Path("run/checkpoints").glob("step-*/model.safetensors")))
    name = "encoder.blocks.0.attn.qkv.weight"
    assert not torch.equal(after[name], before[name])
    torch.testing.assert_close(
        after[f"target_{name}"], 0.75 * before[f"target_{name}"] + 0.25 * after[name], atol=1e-7, rtol=0
    )
    assert list(Path("run/previews").glob("*.png"))

    task = at.load("run")
    with torch.no_grad():
        rows = task.evaluate(batch_of(Patterns(60, seed=1), 60))
    expected = task.summarize(rows) | {"loss": rows["loss"].value.item()}
    assert {"probe_accuracy", "knn_accuracy", "effective_rank"} < expected.keys()
    assert {key: scores("run")[f"val/{key}"] for key in expected} == pytest.approx(expected, rel=1e-4)

    run("export", "run", "encoder.safetensors", "--module", "encoder")
    assert torch.equal(load_file("encoder.safetensors")[name.removeprefix("encoder.")], saved("run")[name])

    write_tree()
    run("infer", "run", "tree", "--out", "out", "--batch_size", 4)
    with np.load("out/features.npz") as written, torch.no_grad():
        assert np.allclose(written["features"], task.features(batch_of(Images("tree", 32), 6)["image"]), atol=1e-5)
        assert Path(written["paths"][5]).name == "5.PNG"
    Path("tree/b/broken.jpg").write_text("not an image")
    assert "broken.jpg" in refusal(capsys, "infer", "run", "tree", "--out", "out")


def test_a_jepa_checkpoint_converts_and_continues():
    torch.manual_seed(0)
    task = IJEPA(image_size=16, **SMALL)
    masks = {"context_indices": torch.arange(8), "target_indices": torch.arange(8, 16).view(2, 4)}
    samples = [sample | masks for sample in Patterns(2, 16)]
    groups = [
        {
            "params": [p for name, p in network.named_parameters() if ("bias" in name or p.ndim == 1) == exempt],
            "weight_decay": 0 if exempt else 0.4,
        }
        for exempt in (False, True)
        for network in (task.encoder, task.predictor)
    ]
    optimizer = trained_optimizer(task, groups, default_collate(samples))
    checkpoint = {
        part: {f"module.{name}": value for name, value in network.state_dict().items()}
        for part, network in task.named_children()
    } | {"opt": optimizer.state_dict(), "scaler": None, "epoch": 3, "loss": 0.1, "batch_size": 2, "world_size": 1}
    assert_continues(task, optimizer, samples, checkpoint, weight_decay=0.4, schedules={"ema_momentum": 0.99})


def compile_and_count_graphs():
    from torch._dynamo.utils import counters

    task = IJEPA(image_size=32, patch_size=4, width=24, depth=1, heads=2, predictor_width=8, predictor_depth=1)
    data = [{"image": image} for image in torch.randn(16, 3, 32, 32)]
    config = at.TrainConfig(steps=15, batch_size=4, compile="aot_eager", schedules={"ema_momentum": 0.9})
    return [counters["stats"]["unique_graphs"] for _ in at.Trainer(task, data, config).steps()]


@pytest.mark.slow
def test_masks_of_new_lengths_are_not_compiled_again():
    [graphs] = Job(compile_and_count_graphs).results()
    assert graphs[0] == graphs[-1] > 0
