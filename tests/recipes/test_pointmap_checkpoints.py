"""The DPT head, several resolutions in one run, and what the original's checkpoints say of their model."""

import argparse
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from recipes.vision import assert_continues, assert_near, batch_of, bundled, refusal, run, scores, trained_optimizer
from safetensors.torch import save_file
from torch.utils.data import default_collate
from toys import assert_same_run

import accel_train as at
from accel_train.config.describing import describe
from accel_train.config.files import read_config
from accel_train.recipes.pointmap import Co3D, DUSt3R, PosedFrames, Rooms, heads
from accel_train.task import loss_terms

CONFIG = {
    **{"enc_embed_dim": 16, "enc_depth": 1, "enc_num_heads": 2, "dec_embed_dim": 16, "dec_depth": 4},
    **{"dec_num_heads": 2, "head_type": "dpt", "pos_embed": "RoPE100", "output_mode": "pts3d"},
    **{"depth_mode": ["exp", -math.inf, math.inf], "conf_mode": ["exp", 1, math.inf], "img_size": [512, 512]},
}
CALL = (
    "AsymmetricCroCo3DStereo(pos_embed='RoPE100', img_size=(512, 512), head_type='dpt', output_mode='pts3d', "
    "depth_mode=('exp', -inf, inf), conf_mode=('exp', 1, float('inf')), enc_embed_dim=16, enc_depth=1, "
    "enc_num_heads=2, dec_embed_dim=16, dec_depth=4, dec_num_heads=2)"
)


@pytest.fixture
def narrow(monkeypatch):
    """The published head has 20 million values whatever the model's size."""
    monkeypatch.setattr(heads, "_LEVEL_WIDTHS", (3, 4, 5, 6))
    monkeypatch.setattr(heads, "_FUSED_WIDTH", 8)


def small(encoder=(16, 1, 2), decoder=(16, 4, 2), head="dpt", **options):
    return DUSt3R(16, encoder, decoder, head=head, **options)


def test_the_published_dpt_model_has_its_size():
    with torch.device("meta"):
        task = bundled("pointmap-512-dpt")[1]
    parameters = list(task.parameters())
    assert (sum(p.numel() for p in parameters), len(parameters), len(task.state_dict())) == (571_171_208, 1001, 1009)


@pytest.mark.parametrize("name", ["pointmap-tiny", "pointmap-224", "pointmap-512", "pointmap-512-dpt"])
def test_the_configs_leave_no_trainable_parameter_without_a_gradient(name, narrow):
    values = read_config(name)
    task = small(head=values["task"]["init_args"].get("head", "linear"))
    at.freeze(task, values["freeze"])
    loss_terms(task, batch_of(Rooms(2, (16, 32))))["loss"].value.backward()
    assert [name for name, p in task.named_parameters() if p.requires_grad and p.grad is None] == []


def test_dpt_sees_the_portraits_of_a_mixed_batch_upright(narrow):
    task, wide, tall = small(), torch.randn(1, 3, 48, 80), torch.randn(1, 3, 80, 48)
    images, shapes = torch.cat([wide, tall.mT]), torch.tensor([[48, 80], [80, 48]])
    mixed = task.predict([{"img": images, "true_shape": shapes}, {"img": images.flip(0), "true_shape": shapes.flip(0)}])
    for i, pair in enumerate([(wide, tall), (tall, wide)]):
        for view, upright in enumerate(task.predict([{"img": image} for image in pair])):
            for name, value in upright.items():
                assert_near(mixed[view][name][i], value[0].transpose(0, 1) if i != view else value[0], 1e-5)


def test_dpt_swaps_pairs_and_keeps_float32(narrow):
    task, samples = small(swap=True), list(Rooms(2, (16, 32), portrait=0.5))
    swapped = loss_terms(task, default_collate(samples))["loss"].value
    task.swap = False
    assert_near(swapped, loss_terms(task, default_collate(samples + [p[::-1] for p in samples]))["loss"].value, 1e-5)
    arguments = [torch.randn(1, 2, 16)] * 4, 1, torch.tensor([False])
    exact = task.downstream_head1(*arguments)
    with torch.autocast("cpu", torch.bfloat16):
        assert all(map(torch.equal, task.downstream_head1(*arguments), exact))
    with pytest.raises(at.InputError, match="patch_size of 16"):
        DUSt3R(8, (16, 1, 2), (16, 4, 2), head="dpt")


@pytest.mark.parametrize("frozen", [pytest.param("none", marks=pytest.mark.slow), "encoder"])
def test_a_dpt_checkpoint_converts_and_continues(frozen, narrow):
    task, samples = small().requires_grad_(True), list(Rooms(2, (16, 32), portrait=0.5))
    at.freeze(task, frozen)  # the original leaves the unused tensors in its optimizer
    trained = [p for p in task.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if (p.ndim == 1) == exempt], "weight_decay": 0 if exempt else 0.05}
        for exempt in (False, True)
    ]
    optimizer = trained_optimizer(task, groups, default_collate(samples))
    checkpoint = {"model": task.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 2}
    checkpoint["args"] = argparse.Namespace(model=CALL)
    assert_continues(task, optimizer, samples, checkpoint, weight_decay=0.05, freeze=["mask", frozen])
    run(
        "eval",
        "new",
        "--val_data",
        "{class_path: recipes.vision.Repeated, init_args: {path: samples.pt}}",
        *("--config", "config.yaml"),
    )


def write_folder(task, encoding="utf-8", **changes):
    Path("hub").mkdir(exist_ok=True)
    save_file({name: t for name, t in task.state_dict().items() if ".layer_rn." not in name}, "hub/model.safetensors")
    Path("hub/config.json").write_text(json.dumps(CONFIG | changes, indent=1), encoding, newline="\r\n")


@pytest.mark.parametrize("source", ["hub", "hub/model.safetensors", "old.pth"])
def test_a_wrong_number_of_heads_is_refused(source, narrow, capsys):
    theirs = small()
    write_folder(theirs, "utf-8-sig")
    torch.save({"model": theirs.state_dict(), "args": argparse.Namespace(model=CALL)}, "old.pth")
    right = small()
    assert not at.load_weights(right, source).missing and not capsys.readouterr().err
    torch.testing.assert_close(right.state_dict(), theirs.state_dict(), rtol=0, atol=0)

    wrong = small(decoder=(16, 4, 4))
    with pytest.raises(at.InputError, match=r"Set task.decoder to \[16, 4, 2\]"):
        at.load_weights(wrong, source, strict=False)
    assert not torch.equal(wrong.decoder_embed.weight, theirs.decoder_embed.weight)
    assert at.load_weights(wrong, source, include="enc_*").loaded  # which the decoder's heads do not concern
    Path("c.yaml").write_text(yaml.safe_dump({"task": describe(small(encoder=(16, 1, 1))), "steps": 1}))
    assert "task.encoder to [16, 1, 2]" in refusal(capsys, "convert", source, "new", "--config", "c.yaml")


def test_a_hub_names_config_is_checked_too(narrow, monkeypatch, capsys):
    write_folder(small())
    repository, commit = Path("cache/models--someone--dust3r"), "0" * 40
    for folder in ("refs", "snapshots"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    snapshot = Path("hub").rename(repository / "snapshots" / commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("cache").absolute()))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(at.InputError, match=r"Set task\.encoder"):
        at.load_weights(small(encoder=(16, 1, 4)), "someone/dust3r")
    (snapshot / "config.json").unlink()
    assert at.load_weights(small(), "someone/dust3r").loaded and "only shapes are checked" in capsys.readouterr().err


def test_other_differences_from_a_config_json(narrow, capsys):
    write_folder(small(head="linear"), head_type="linear")
    assert all(name.startswith("downstream") for name in at.load_weights(small(), "hub", strict=False).missing)
    assert "set task.head to linear" in capsys.readouterr().err
    with pytest.raises(at.InputError, match="missing"):
        at.load_weights(small(decoder=(16, 5, 2), head="linear"), "hub")
    assert "set task.decoder to [16, 4, 2]" in capsys.readouterr().err
    for key, value in {"pos_embed": "cosine", "depth_mode": ["linear", -math.inf, math.inf], "conf_mode": None}.items():
        write_folder(small(), **{key: value})
        with pytest.raises(at.InputError, match=f"trained with {key}"):
            at.load_weights(small(), "hub")
    Path("hub/config.json").write_text('{"enc_depth": ')
    with pytest.raises(at.InputError, match=r"config\.json is not JSON"):
        at.load_weights(small(), "hub")


def test_a_checkpoints_constructor_call_is_not_run(narrow):
    call = "Model(enc_num_heads=open('ran', 'w'))"
    torch.save({"model": small().state_dict(), "args": argparse.Namespace(model=call)}, "old.pth")
    with pytest.raises(at.InputError, match="cannot be read"):
        at.load_weights(small(), "old.pth")
    assert not Path("ran").exists()


def write_two_datasets():
    camera, rng = np.array([[40, 0, 24], [0, 40, 18], [0, 0, 1]]), np.random.default_rng(0)
    for folder in ("co3d/cup/1/images", "co3d/cup/1/depths", "co3d/cup/1/masks", "scans"):
        Path(folder).mkdir(parents=True)
    np.savetxt("scans/intrinsics.txt", camera)
    for split in ("train", "test"):
        Path(f"co3d/selected_seqs_{split}.json").write_text('{"cup": {"1": [1, 2]}}')
    for name in ("frame000001", "frame000002"):
        image, depth = Image.fromarray(rng.integers(0, 255, (36, 48, 3), np.uint8)), Image.new("I;16", (48, 36), 2000)
        for path in (f"co3d/cup/1/images/{name}.jpg", f"co3d/cup/1/masks/{name}.png", f"scans/{name}.color.png"):
            image.save(path)
        for path in (f"co3d/cup/1/depths/{name}.jpg.geometric.png", f"scans/{name}.depth.png"):
            depth.save(path)
        np.savez(f"co3d/cup/1/images/{name}.npz", camera_pose=np.eye(4), camera_intrinsics=camera, maximum_depth=3.0)
        np.savetxt(f"scans/{name}.pose.txt", np.eye(4))


def test_a_step_mixes_the_datasets_at_one_size():
    class Watching(DUSt3R):
        def predict(self, batch):
            seen.append((tuple(batch[0]["img"].shape[2:]), frozenset(batch[0]["dataset"])))
            return super().predict(batch)

    write_two_datasets()
    seen, sizes = [], [(8, 16), (16, 16), (16, 24)]
    mix = at.Mix({"co3d": Co3D("co3d", sizes=sizes), "scans": PosedFrames("scans", sizes=sizes)})
    at.Trainer(Watching(8, (8, 1, 1), (8, 1, 1)), mix, at.TrainConfig(steps=12, batch_size=4, micro_batch_size=2)).fit()
    shapes, sources = zip(*seen[-24:], strict=True)
    assert shapes[::2] == shapes[1::2] and set(shapes) == set(sizes)
    assert frozenset({"Co3D", "PosedFrames"}) in sources
    assert not hasattr(Co3D("co3d"), "set_step")  # which would change how a run is stored


@pytest.mark.slow
def test_the_dpt_config_trains_and_resumes_exactly(narrow):
    write_two_datasets()
    options = "--task.encoder [16,1,2] --task.decoder [16,2,2] --val_data.root co3d --val_data.size [16,32] --steps 3"
    options += " --batch_size 2 --micro_batch_size 2 --compile false --precision fp32 --lr 1e-3"
    for name in ("co3d", "scans"):
        options += f" --train_data.datasets.{name}.root {name} --train_data.datasets.{name}.sizes [[16,32],[32,32]]"
    for more in ("unbroken --workers 0", "run --workers 1 --stop_after 2", "run --workers 0"):
        run("train", "pointmap-512-dpt", *f"{options} --run_dir {more}".split())
    assert_same_run("run", "unbroken")
    assert math.isfinite(scores("run")["val/point_error"])
