import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from recipes.vision import (
    assert_continues,
    batch_of,
    bundled,
    refusal,
    run,
    scores,
    trained_optimizer,
    write_chairs,
)
from torch.utils.data import default_collate
from toys import saved

import accel_train as at
from accel_train.recipes.flow import RAFT, DCEIFlow, FlyingChairs2, MovingLayers
from accel_train.recipes.flow.scores import flow_colors, flow_scores
from accel_train.recipes.io.flow import read_flow
from accel_train.task import loss_terms

SMALL = ["--task.width", 0.07, "--task.iterations", 2, "--batch_size", 2, "--workers", 0]
CHAIRS = [*SMALL, "--train_data.root", ".", "--val_data.root", ".", "--train_data.crop", "[16, 24]", "--epochs", 2]


def test_published_sizes_and_schedule():
    with torch.device("meta"):
        (config, task), raft = bundled("flow-chairs"), bundled("flow-raft")[1]
    assert [sum(p.numel() for p in model.parameters()) for model in (task, raft)] == [7_066_080, 5_257_536]
    optimizer = torch.optim.AdamW([torch.zeros(1)])
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-4, 20)
    for step in range(20):
        group = optimizer.param_groups[0]
        assert (config.lr(step, 20), config.schedules["beta1"](step, 20)) == pytest.approx(
            (group["lr"], group["betas"][0])
        )
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize(("model", "size"), list(itertools.product([DCEIFlow, RAFT], [(1, 1), (13, 27), (64, 64)])))
def test_any_size_no_events_and_unknown_flow_stay_finite(model, size):
    task, batch = model(0.07, iterations=2), batch_of(MovingLayers(1, size), 1)
    for key in ("event_voxel", "reversed_event_voxel"):
        batch[key].zero_()
    batch["flow_gt"][..., 0, 0], batch["flow10_gt"][..., 0, 0] = torch.nan, torch.inf
    terms = loss_terms(task, batch)
    terms["loss"].value.backward()
    assert all(term.value.isfinite() for term in terms.values())
    assert all(p.grad.isfinite().all() for p in task.parameters())
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        flows = task.eval().predict(batch)["flows"]
    assert flows.shape == (2, 1, 2, *size) and flows.dtype == torch.float32 and flows.isfinite().all()


def test_the_flow_state_keeps_small_steps_under_bf16():
    task = DCEIFlow(0.07, iterations=7).eval()
    last = task.update_block.flow_head.conv2
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        last.weight.zero_()
        last.bias.fill_(1 + 2**-7)  # exact in bf16, unlike its multiples
        flow = task.predict(batch_of(MovingLayers(1, (16, 16)), 1))["flows"][-1]
    assert torch.allclose(flow, torch.tensor(8 * 7 * (1 + 2**-7)), rtol=1e-6)


def test_convex_upsampling_takes_the_neighbour_that_the_mask_names():
    block, flow = RAFT(0.07).update_block, torch.randn(1, 2, 3, 4)
    with torch.no_grad():
        block.mask[2].weight.zero_()
        bias = block.mask[2].bias.zero_().view(3, 3, 8, 8)
        bias[1, 1, :, :4] = bias[1, 2, :, 4:] = 400  # the left half of a cell is itself, and the right its neighbour
        fine = block._upsample(flow, torch.zeros(1, 9, 3, 4))
    expected = F.pad(flow.repeat_interleave(8, 2).repeat_interleave(8, 3)[..., 4:], (0, 4))
    torch.testing.assert_close(fine, expected)


def test_one_way_loss_by_hand():
    flows = torch.stack([torch.zeros(1, 2, 1, 4), torch.ones(1, 2, 1, 4)])
    batch = {
        "flow_gt": torch.tensor([2.0, 3, 9, 300]).expand(1, 2, 1, 4),
        "flow_valid": torch.tensor([[[[1, 0.5, 0.4, 1]]]]),
    }
    outputs = {"flows": flows, "stand_in2": torch.ones(3), "features2": torch.full((3,), 1.5)}
    terms = DCEIFlow(0.07, bidirectional=False).loss(outputs, batch)
    assert [terms[key] for key in ("flow_loss", "feature_loss", "loss")] == pytest.approx(
        [0.8 * 5 / 4 + 3 / 4, 0.5, 6.75]
    )


def test_metrics_by_hand():
    truth = torch.tensor([[0.0, 0, 6, 60, 7], [1, 2, 8, 80, 7]]).view(1, 2, 1, 5)
    flow = truth + torch.tensor([[0.5, 2, 4, 4, 99], [0, 0, 0, 0, 0]]).view(1, 2, 1, 5)
    result = {
        name: mean.value.item() for name, mean in flow_scores(flow, truth, torch.arange(5).view(1, 1, 5) < 4).items()
    }
    assert result == {"epe": 2.625, "epe_baseline": 28.25, "1px": 0.25, "3px": 0.5, "5px": 1, "ol": 50, "F1": 25}


def test_the_colour_wheel_is_middleburys():
    flow = torch.tensor([[0.0, 1, 0, -1, 0], [0, 0, 1, 0, -1]])[:, None]
    expected = [[255, 255, 255], [255, 0, 0], [255, 229, 0], [0, 209, 255], [88, 0, 255]]
    assert np.allclose(255 * flow_colors(flow, 1)[:, 0].T, expected, atol=1)


def test_presets():
    images, events = {"fnet", "cnet"}, {"enet", "fusion"}
    presets = {"encoder": images | events, "allencoder": images | events, "event": events, "imageencoder": images}
    presets |= {
        "eventencoder": {"enet"},
        "eventfusion": {"fusion"},
        "raft": images | {"update_block"},
        "update": {"update_block"},
    }
    task = DCEIFlow(0.07)
    for preset, parts in presets.items():
        at.freeze(task.requires_grad_(), preset)
        assert all(p.requires_grad != (name.split(".")[0] in parts) for name, p in task.named_parameters())
    with pytest.raises(at.InputError, match="imageencoder, raft, update"):
        at.freeze(task, "evnet")
    with pytest.raises(at.InputError, match="presets are"):
        at.freeze(RAFT(0.07), "event")


def test_the_stages_freeze_and_thaw(capsys):
    write_chairs("train", 2, (24, 32))
    write_chairs("val", 1, (24, 32))
    run("train", "flow-raft", *CHAIRS)
    run("train", "flow-stage1", *CHAIRS, "--stop_after", 1)
    halfway = saved("runs/flow-stage1")
    run("train", "flow-stage1", *CHAIRS)
    run("train", "flow-stage2", *CHAIRS, "--lr", 1e-4)
    raft, first, second = (saved(f"runs/flow-{name}") for name in ("raft", "stage1", "stage2"))
    new = ("enet.", "fusion.", "update_block.encoder.conve", "update_block.encoder.conv.")
    assert raft["cnet.norm1.num_batches_tracked"] == 2
    for name, value in first.items():
        if not name.startswith(new):
            assert torch.equal(value, raft[name]) and torch.equal(value, halfway[name])
        elif value.ndim > 1:
            assert not torch.equal(value, halfway[name])
        if value.ndim > 1:
            assert 0 < (second[name] - value).abs().max() < 3e-4
    assert second["cnet.norm1.num_batches_tracked"] == 2 + 2 * 2  # two steps, in both directions
    assert {"train/flow_loss", "train/feature_loss"} < scores("runs/flow-stage2").keys()

    frames = ["val/0000000-img_0.png", "val/0000000-img_1.png"]
    run("infer", "runs/flow-raft", *frames, "--out", "out")
    with torch.no_grad():
        expected = at.load("runs/flow-raft").predict(batch_of(FlyingChairs2(".", "val"), 1))["flows"][-1, 0]
    assert np.allclose(read_flow(Path("out/0000000-img_0.flo"))[0], expected, atol=1e-4)
    assert "train RAFT" in refusal(capsys, "infer", "runs/flow-stage2", *frames, "--out", "out")


def test_scores_pool_valid_pixels_and_infer_agrees():
    write_chairs("train", 2, (24, 32))
    write_chairs("val", 3, (21, 30))
    with Path("val/0000002-flow_01.flo").open("r+b") as file:
        file.seek(12)
        file.write(np.full(1000, np.nan, "<f4").tobytes())
    run("train", "flow-chairs", *CHAIRS, "--run_dir", "run")
    events = sorted(Path("events_val").iterdir())
    run("infer", "run", *sorted(Path("val").glob("*img_0.png")), *events, "--out", "out")
    flows = np.stack([read_flow(path)[0] for path in sorted(Path("out").glob("*.flo"))])
    batch = batch_of(FlyingChairs2(".", "val"), 3)
    errors, valid = np.linalg.norm(flows - batch["flow_gt"].numpy(), axis=1), batch["flow_valid"][:, 0] > 0
    assert valid.sum() == 3 * 21 * 30 - 500
    assert scores("run")["val/epe"] == pytest.approx(errors[valid].mean(), rel=1e-4)
    assert scores("run")["val/emasked_epe"] == pytest.approx(
        errors[valid & batch["event_voxel"].any(1)].mean(), rel=1e-4
    )
    assert len(list(Path("out").glob("*.png"))) == 3 and list(Path("run/previews").glob("*.png"))


def test_a_flow_checkpoint_converts_and_continues():
    torch.manual_seed(0)
    task, samples = DCEIFlow(0.07, iterations=1), list(MovingLayers(1, (32, 32)))
    optimizer = trained_optimizer(task, task.parameters(), default_collate(samples), weight_decay=1e-4)
    weights = {f"module.{name}": value for name, value in task.state_dict().items()}
    checkpoint = {"model": weights, "optimizer": optimizer.state_dict(), "lr_scheduler": {"last_epoch": 3}, "index": 3}
    assert_continues(task, optimizer, samples, checkpoint, weight_decay=1e-4, weight_decay_scales={"*": 1})


def test_one_vector_is_each_samples_median_over_its_valid_pixels():
    x = torch.tensor([[1.0, 1, 4, 99, 99], [7, 7, 7, 7, 9], [5, 6, 7, 8, 9]])
    y = torch.tensor([[2.0, 2, 6, 99, 99], [0, 0, 0, 0, 0], [5, 6, 7, 8, 9]])
    valid = torch.arange(5) < torch.tensor([[3], [5], [0]])
    batch = batch_of(MovingLayers(3, (1, 5)), 3) | {
        "flow_gt": torch.stack([x, y], 1)[:, :, None],
        "flow_valid": valid.view(3, 1, 1, 5).float(),
        "event_valid": (torch.arange(5) >= 2).float().expand(3, 1, 1, 5),
    }
    with torch.no_grad():
        results = DCEIFlow(0.07, iterations=1).eval().evaluate(batch)
    assert results["epe_one_vector"].value.item() == pytest.approx((5 + 2) / 8)
    assert results["emasked_epe_one_vector"].value.item() == pytest.approx(2 / 4)


def test_pixel_norm_removes_each_positions_contrast():
    features, contrast = torch.randn(2, 16, 3, 5), 1 + 9 * torch.rand(2, 1, 3, 5)
    expected = (features - features.mean(1, keepdim=True)) / features.std(1, correction=0, keepdim=True)
    norm = DCEIFlow(0.25, event_norm="pixel").enet.norm1
    torch.testing.assert_close(norm(contrast * features), expected, rtol=1e-3, atol=1e-3)
