"""Both Tasks through the command line, on runs that are just long enough to have learnt something."""

import contextlib
import csv
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image
from ranks import Job
from recipes.triplane_files import (
    CORNERS,
    QUADS,
    add_lasa_extras,
    box_shape,
    obj_text,
    ply_binary,
    rows,
    write,
    write_layout,
)

import accel_train as at
from accel_train.cli import main
from accel_train.recipes.triplane import GeneratedShapes, Shapes, TriplaneDiffusion

pytestmark = pytest.mark.slow
SHAPES = {name: box_shape(number, 1003 + number) for number, name in enumerate("abc")}
SMALL = {"surface_points": 1500, "near_queries": 16, "partial_points": 256}
FEW = "--val_data.count 3 --val_data.queries 4000 --val_data.truth_points 2000 --val_data.surface_points 2000"
VAE = (
    "--task.resolution 16 --task.channels 6 --task.width 16 --task.mesh_resolution 17 --train_data.surface_points 2000"
)
DIFFUSION = "--task.widths [16,16] --task.sampling_steps 4 --train_data.surface_points 2000"
SURFACE_KEYS = ["chamfer", "chamfer_l1", "chamfer_l2", "f_score", "normal_consistency", "empty"]


def run(command):
    assert main(command.split()) == 0


def evaluate(capsys, arguments):
    capsys.readouterr()
    run(f"eval {arguments} --json")
    return json.loads(capsys.readouterr().out)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The two tiny configs, smaller still, in their default folders."""
    with contextlib.chdir(tmp_path_factory.mktemp("triplane")):
        run(f"train triplane-vae-tiny --steps 120 {VAE} {FEW}")
        run(f"train triplane-diffusion-tiny --steps 1000 --task.ema_momentum 0.8 {DIFFUSION} {FEW}")
        return Path("runs/triplane-vae-tiny").absolute(), Path("runs/triplane-diffusion-tiny").absolute()


def test_both_learn_and_leave_previews(runs, capsys):
    vae, completion = (evaluate(capsys, folder) for folder in runs)
    assert vae["val/iou"] > 0.6 and vae["val/iou_baseline"] < 0.15
    assert completion["val/iou_vae"] == pytest.approx(vae["val/iou"])
    assert completion["val/iou"] > evaluate(capsys, f"{runs[1]} --val_data.wrong_scans true")["val/iou"] + 0.1
    for folder in runs:
        (picture,) = folder.glob("previews/*.png")
        red, _, blue = np.asarray(Image.open(picture), int).transpose(2, 0, 1)
        assert (blue > red + 50).mean() > 0.02  # predictions are blue


def test_the_vae_never_changes_and_its_folder_is_not_needed_later(runs, tmp_path):
    shutil.copytree(runs[0], "vae")
    run(f"train triplane-diffusion-tiny --steps 2 --task.vae vae --run_dir later {DIFFUSION} {FEW}")
    shutil.rmtree("vae")
    torch.testing.assert_close(at.load("later").vae.state_dict(), at.load(runs[0]).state_dict(), rtol=0, atol=0)
    run("eval later")


def test_fine_tuning_cannot_replace_the_vae(runs):
    task = TriplaneDiffusion(runs[0], [16, 16], "voxels", ema_momentum=0.5)
    at.load_weights(task, runs[1])
    assert torch.equal(task.denoiser.input.weight, at.load(runs[1]).denoiser.input.weight)
    task.vae.posterior.bias += 1
    with pytest.raises(at.InputError, match="another VAE"):
        at.load_weights(task, runs[1])


def test_scores_depend_on_neither_batch_size_nor_layout_nor_order(runs, tmp_path, capsys):
    tables = []
    for size, layout in enumerate(["vecset", "lasa", "onet"], 1):
        shapes = dict(reversed(SHAPES.items())) if layout == "onet" else SHAPES
        spec = {"root": str(write_layout(tmp_path / layout, layout, shapes)), "stored_scans": False, **SMALL}
        spec = json.dumps({"class_path": "accel_train.recipes.triplane.Shapes", "init_args": spec})
        options = f"--eval_batch_size {size} --task.surface_metrics true --out {layout}"
        assert main(["eval", str(runs[1]), "--val_data", spec, *options.split()]) == 0
        (table,) = Path(layout).glob("*.csv")
        found = csv.DictReader(table.read_text().splitlines())
        tables.append({(row["sample"], key): float(row[key]) for row in found for key in list(row)[2:]})
    assert tables[1] == pytest.approx(tables[0], rel=1e-3) and tables[2] == pytest.approx(tables[0], rel=1e-3)
    assert {key for _, key in tables[0]} == {"iou", "accuracy", "loss", "iou_baseline", "iou_vae", *SURFACE_KEYS}
    assert tables[0]["chair/b", "iou_baseline"] == pytest.approx(SHAPES["b"]["labels"].mean())


@pytest.mark.parametrize("which", [0, 1], ids=["vae", "completion"])
def test_a_sweep_finds_the_threshold_that_scores_best(runs, capsys, which):
    options = f"{runs[which]} --task.surface_metrics true"
    swept = evaluate(capsys, f"{options} --task.threshold_sweep [0.1,0.4,0.9]")
    single = {value: evaluate(capsys, f"{options} --task.threshold {value}") for value in (0.1, 0.4, 0.9)}
    ious = {value: scores["val/iou"] for value, scores in single.items()}
    assert {value: swept[f"val/iou_at_{value}"] for value in ious} == ious and len(set(ious.values())) == 3
    assert (swept["val/best_threshold"], swept["val/best_iou"]) == (max(ious, key=ious.get), max(ious.values()))
    assert len({scores["val/chamfer_l1"] for scores in single.values()}) == 3  # the meshes follow it too


def test_the_vae_scores_as_evaluate_occupancy_does_on_its_decoder(runs, capsys):
    vae = at.load(runs[0])
    data = GeneratedShapes(3, seed=1, queries=4000, truth_points=2000, surface_points=2000, category_names=True)
    options = {"surface_metrics": True, "mesh_resolution": 17, "distance": 0.02, "group_by": "category"}
    theirs = at.evaluate_occupancy(
        lambda batch: vae.encode(batch["surface"])[0], vae.decode, data, bound=1.1, **options
    )
    ours = evaluate(capsys, f"{runs[0]} --task.surface_metrics true --group_by category")
    for key, factor in {"iou": 1, "chamfer_l1": 2, "chamfer_l2": 4, "f_score": 1, "normal_consistency": 1}.items():
        assert factor * ours[f"val/{key}"] == pytest.approx(theirs[key], rel=1e-3)
    assert list(theirs["per_group"]) == ["chair", "animal", "pot"]
    by_category = {name: ours[f"val/iou_by_category/{name}"] for name in theirs["per_group"]}
    assert by_category == pytest.approx({name: row["iou"] for name, row in theirs["per_group"].items()}, rel=1e-3)


def print_scores(folders, out):
    for folder in folders:
        options = "--task.surface_metrics true --task.threshold_sweep [0.3,0.6] --val_data.count 5 --eval_batch_size 2"
        run(f"eval {folder} {options} --group_by category --json --out {out}/{folder.name}")


def test_scores_are_the_same_on_one_and_three_processes(runs):
    printed = []
    for count in (1, 3):
        job = Job(print_scores, runs, count, count=count)
        job.results()
        printed.append([json.loads(line) for line in job.output.splitlines() if line.startswith("{")])
    assert printed[0] == printed[1] and len(printed[0]) == 2
    assert all(scores["val/normal_consistency"] > 0.5 and "val/best_threshold" in scores for scores in printed[0])
    one, three = ([path.read_text() for path in sorted(Path(out).rglob("*.csv"))] for out in "13")
    assert one == three and len(one) == 4


def test_the_documented_adapter_scores_a_model_with_the_original_protocol(runs, tmp_path):
    vae = at.load(runs[0])
    shapes = {name: box_shape(number) for number, name in enumerate("abc")}
    add_lasa_extras(write_layout(tmp_path / "data/lasa", "lasa", shapes), shapes)

    class Model(torch.nn.Module):
        def prepare_sample_data(self, batch):
            return {"surface": batch["surface"]}

        def sample(self, inputs):
            return vae.encode(inputs["surface"], 8)[0]

    page = (Path(__file__).parents[2] / "docs/recipes/triplane-diffusion.md").read_text()
    (example,) = (
        block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "evaluate_occupancy" in block
    )
    model = Model()
    model.prepare_eval_data = lambda batch: {"samples": batch["points"], "labels": batch["labels"]}
    scope = {"model": model, "ae": vae}
    exec(example, scope)
    expected = []
    for index in range(3):
        sample = scope["data"][index]
        planes = torch.nn.functional.interpolate(
            model.sample({"surface": sample["surface"][None]}), (48, 16), mode="bilinear"
        )
        inside = vae.decode(planes, sample["points"][None])[0] >= 0
        expected.append(((inside & sample["labels"]).sum() / (inside | sample["labels"]).sum()).item())
    assert scope["scores"]["per_shape_iou"].tolist() == pytest.approx(expected) and min(expected) > 0.3


def test_a_reconstruction_lies_in_the_inputs_coordinates(runs, tmp_path):
    box = CORNERS * [300, 200, 150] + [1e4, 0, -500]
    for folder in ("one", "two"):
        write(tmp_path / folder / "é.OBJ", obj_text(box, QUADS))
    run(f"infer {runs[0]} one/é.OBJ two --out out --resolution 33")
    assert sorted(os.listdir("out")) == ["é-2.obj", "é-2.png", "é.obj", "é.png"]
    assert np.allclose(trimesh.load("out/é.obj").bounds, box[[0, -1]], atol=45)
    assert main(["infer", str(runs[0]), "out/é.obj", "--out", "out"]) != 0


def test_a_completion_is_the_same_from_any_format_and_in_any_unit(runs, tmp_path):
    scan = GeneratedShapes(3, seed=2, queries=1, truth_points=1, partial_points=500)[2]["par_points"].double().numpy()
    np.save("a.npy", scan)
    write(tmp_path / "b.XYZ", rows(scan * 1000 + 7))
    write(tmp_path / "c.ply", ply_binary(scan))
    run(f"infer {runs[1]} a.npy b.XYZ c.ply --out out --samples 2 --guidance 1.5")
    a, b, c, other = (
        trimesh.load(f"out/{name}.obj", process=False) for name in ("a.sample1", "b.sample1", "c.sample1", "a.sample2")
    )
    assert np.allclose(a.vertices * 1000 + 7, b.vertices, atol=0.1) and np.array_equal(a.vertices, c.vertices)
    assert a.volume > 0.1 and other.volume != a.volume and Image.open("out/a.png").width > 3 * 320


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train triplane-diffusion-tiny", "accel-train train triplane-vae-tiny"),
        ("train triplane-diffusion-tiny --task.vae {1}", "holds a TriplaneDiffusion"),
        ("train triplane-diffusion-tiny --task.vae {0} --train_data.partial_points 0", "partial_points"),
        ("train triplane-diffusion-tiny --task.vae {0} --task.categories [sofa]", "category other than sofa"),
        (
            "train triplane-diffusion-tiny --task.vae {0} --task.condition_dropout 0 --task.guidance 2",
            "condition_dropout",
        ),
        ("train triplane-vae-meshes --train_data.root nowhere --val_data.root nowhere", "no folder"),
        ("train triplane-vae-meshes --train_data.root empty --val_data.root empty", "found no shapes"),
        ("infer {1} nan.xyz --out runs", "nan.xyz: 1 of the points are not finite"),
        ("infer {1} nan.xyz --out runs --samples 0", "samples must be"),
    ],
)
def test_bad_input_gets_one_clear_line(runs, tmp_path, capsys, command, message):
    write(tmp_path / "nan.xyz", "0 0 0\n1 nan 1\n")
    (tmp_path / "empty").mkdir()
    assert main(command.format(*runs).split()) != 0
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not list(tmp_path.glob("runs/*"))


def test_cached_latents_are_the_encoded_ones_and_are_written_once(runs, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCEL_TRAIN_CACHE", str(tmp_path / "cache"))
    write_layout(tmp_path / "data", "labelled", SHAPES)
    data = Shapes(tmp_path / "data", training=True, turn=True, latents_from=runs[0], latent_copies=2, **SMALL)
    torch.manual_seed(0)
    batch = data.collate([data[0] for _ in range(12)])
    assert len(list((tmp_path / "cache").rglob("*.npy"))) == 2
    task = at.load(runs[1])
    mean, logvar = task.vae.encode(batch.pop("surface"), 8)
    torch.testing.assert_close((batch["triplane_mean"], batch["triplane_logvar"]), (mean, logvar), rtol=2e-3, atol=1e-3)
    with pytest.raises(at.InputError, match="another VAE"):
        task.predict(batch | {"vae_id": batch["vae_id"] + 1})
    assert (task.predict(batch)["clean"] - mean).div((logvar / 2).exp()).std().item() == pytest.approx(1, abs=0.05)


@pytest.fixture
def conditioned(runs, tmp_path):
    """A Task with every condition and no layer at zero, and a batch with one, two and three valid views."""
    add_lasa_extras(write_layout(tmp_path, "lasa", SHAPES), SHAPES)
    data = Shapes(tmp_path, views=3, queries=100, **SMALL)
    torch.manual_seed(0)
    task = TriplaneDiffusion(
        runs[0], [8, 8], categories=["sofa", "chair"], image_width=6, sampling_steps=2, condition_dropout=0.5
    )
    for parameter in task.denoiser.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return task, data.collate([data[index] for index in range(3)]), torch.randn(3, *task.latent_shape)


def test_each_condition_counts_and_padding_views_do_not(conditioned):
    task, batch, noise = conditioned
    expected, padding = task.sample(batch, noise), ~batch["valid_frames"][..., None, None]
    spoilt = {key: batch[key].masked_fill(padding, torch.nan) for key in ("image", "proj_mat")}
    assert torch.equal(task.sample(batch | spoilt, noise), expected)
    unpadded = {key: batch[key][:, :1] for key in ("image", "proj_mat", "valid_frames")}
    torch.testing.assert_close(task.sample(batch | unpadded, noise)[0], expected[0], atol=1e-3, rtol=0)
    for key in ("image", "par_points", "category_id"):
        assert not torch.allclose(task.sample(batch | {key: -batch[key]}, noise), expected, atol=1e-3)


def test_guidance_extrapolates_from_the_unconditional_model(conditioned):
    task, batch, noise = conditioned
    free, plain, strong = (task.sample(batch, noise, steps=1, guidance=weight) for weight in (0, 1, 3))
    torch.testing.assert_close(strong, free + 3 * (plain - free), atol=1e-4, rtol=0)
    others = {key: -batch[key] for key in ("image", "par_points", "category_id")}
    assert torch.equal(task.sample(batch | others, noise, steps=1, guidance=0), free)


@pytest.mark.parametrize(
    ("dropout", "image_dropout", "untrained"),
    [(0, 0, ()), (0, 1, ("image", "attention")), (1, 0, ("image", "attention", "category", "scan_encoder"))],
)
def test_dropout_cuts_off_its_conditions_in_bf16(conditioned, dropout, image_dropout, untrained):
    task, batch, _ = conditioned
    task.condition_dropout, task.image_dropout = dropout, image_dropout
    with torch.autocast("cpu", torch.bfloat16):
        outputs = task.predict(batch)
    assert outputs["denoised"].dtype == torch.float32
    task.loss(outputs, batch).backward()
    parts = task.denoiser.named_children()
    assert {name for name, part in parts if not any(p.grad.any() for p in part.parameters())} == set(untrained)
    assert all(parameter.grad is None for parameter in task.vae.parameters())


def test_samples_come_from_the_moving_average(runs, conditioned):
    task, (_, batch, noise) = at.load(runs[1]), conditioned
    before, average = task.sample(batch, noise), task.ema.input.bias.clone()
    task.denoiser.input.bias.data = average + 1
    assert torch.equal(task.sample(batch, noise), before)
    task.after_update()
    torch.testing.assert_close(task.ema.input.bias, average + 0.2)


def test_the_published_configs_take_steps_on_meshes_when_narrowed(tmp_path):
    write(tmp_path / "meshes/train/a.obj", obj_text(CORNERS, QUADS))
    write(tmp_path / "meshes/val/b.obj", obj_text(CORNERS * [1, 1, 0.5], QUADS))
    common = "--epochs 2 --batch_size 1 --micro_batch_size 1 --workers 0 --precision bf16 --task.mesh_resolution 9"
    for key in ("train_data", "val_data"):
        common += f" --{key}.root meshes --{key}.label_points 1000 --{key}.surface_points 200"
    run(f"train triplane-vae --task.resolution 16 --task.width 8 --task.unet_width 2 --task.channels 4 {common}")
    run(f"train triplane-diffusion --task.widths [8,8] --task.sampling_steps 2 {common}")
    task = at.load("runs/triplane-diffusion")
    assert task.denoiser.output[-1].weight.any() and task.latent_shape == (4, 24, 8)


def test_a_task_may_name_a_lasa_folder_or_its_category(runs, tmp_path):
    for folder in ("03001627", "future_chair"):
        add_lasa_extras(write_layout(tmp_path, "lasa", SHAPES, folder), SHAPES, folder)
    data = Shapes(tmp_path, queries=100, **SMALL)
    batch = data.collate([data[0], data[3]])
    for categories, chosen in ((["sofa", "chair"], [1, 1]), (["03001627", "chair"], [0, 1])):
        task = TriplaneDiffusion(runs[0], [8, 8], categories=categories)
        task._check_batch(batch)
        assert torch.equal(task._condition(task.denoiser, batch).category, task.denoiser.category.weight.T[chosen])
