"""DisCo's own networks: checkpoints in the original's layout load, convert, continue and are scored."""

import argparse
import json
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml
from recipes.triplane_files import add_lasa_extras, box_shape, ply_binary, write, write_layout
from recipes.vision import assert_near, bundled, refusal, run, trained_optimizer
from safetensors.torch import load_file
from toys import assert_same_run, saved

import accel_train as at
from accel_train.config.files import read_config
from accel_train.recipes.triplane import Shapes, TriplaneDiffusion, TriplaneVAE
from accel_train.recipes.triplane.disco_denoiser import DisCoDenoiser

VAE = {"channels": 2, "resolution": 16, "width": 8, "blocks": 2, "unet_width": 4, "unet_depth": 2, "network": "disco"}
DIFFUSION = {"widths": [8, 8, 8], "image_width": 6, "scan_channels": 4, "scan_unet": [4, 2], "network": "disco"}
DIFFUSION |= {"sampling_steps": 2}
POINTS = {"surface_points": 200, "near_queries": 16, "partial_points": 64, "truth_points": 200, "views": 3}
SHAPES = {name: box_shape(number) for number, name in enumerate("ab")}


def test_the_published_models_have_their_sizes():
    arguments = read_config("triplane-diffusion-disco")["task"]["init_args"]
    with torch.device("meta"):
        vae = bundled("triplane-vae-disco")[1]
        task = TriplaneDiffusion(**arguments | {"vae": {"init_args": vae.init_args, "fingerprint": "0"}})
    assert [sum(p.numel() for p in net.parameters()) for net in (vae, task.denoiser)] == [24_972_961, 124_638_336]


def test_the_vae_reads_one_image_with_aligned_corners():
    vae = TriplaneVAE(**VAE)
    basis = vae.state_dict()["point_embedder.basis"]
    assert basis.shape == (3, 24) and basis.count_nonzero() == 24 and basis[1, 8 + 3] == pytest.approx(8 * math.pi)
    vae.decoder.unet, reads = torch.nn.Identity(), []
    vae.decoder.fc_c[0].register_forward_pre_hook(lambda _, inputs: reads.append(inputs[0]))
    halved = torch.randn(1, 2, 24, 8)
    vae.decode(halved, torch.tensor([[[-5.0, -5, -5], [5, -5, 5]]]))
    xz, xy, yz = F.interpolate(halved, scale_factor=2, mode="bilinear")[0].chunk(3, 1)
    corners = [[xz[:, 0, 0], xy[:, 0, 0], yz[:, 0, 0]], [xz[:, -1, -1], xy[:, 0, -1], yz[:, -1, 0]]]
    torch.testing.assert_close(reads[0][0], torch.stack([torch.cat(row) for row in corners]), atol=1e-3, rtol=0)


def test_the_log_variance_is_clamped_for_the_loss_alone(lasa):
    vae, batch = TriplaneVAE(**VAE), Shapes.collate(list(lasa))
    torch.nn.init.constant_(vae.encoder.logvar_fc.bias, 200.0)
    assert vae.encode(batch["surface"])[1].min() > 100
    assert vae.loss(vae.predict(batch), batch)["kl"].item() == pytest.approx(math.exp(20) / 2, rel=1e-4)


@pytest.fixture
def lasa():
    add_lasa_extras(write_layout(Path("lasa"), "lasa", SHAPES), SHAPES)
    return Shapes("lasa", **POINTS)


def write_config(name, task, arguments, **settings):
    def shapes(**more):
        return {"class_path": "accel_train.recipes.triplane.Shapes", "init_args": {"root": "lasa"} | POINTS | more}

    task = {"class_path": f"accel_train.recipes.triplane.{task}", "init_args": arguments | {"mesh_resolution": 9}}
    config = {"task": task, "train_data": shapes(training=True, queries=32), "val_data": shapes()}
    Path(name).write_text(yaml.safe_dump(config | {"steps": 4, "batch_size": 2, "lr": 1e-3} | settings))


def write_original(path, task, network, batch, order=lambda name: 0):
    """A checkpoint after three updates, with one group of parameters in the original's order."""
    parameters = dict(sorted(network.named_parameters(), key=lambda item: order(item[0])))
    optimizer = trained_optimizer(task, list(parameters.values()), batch)
    weights = {name: network.state_dict()[name] for name in sorted(network.state_dict(), key=order)}
    torch.save({"model": weights, "optimizer": optimizer.state_dict(), "epoch": 2, "args": argparse.Namespace()}, path)
    return {name: optimizer.state[parameter] for name, parameter in parameters.items()}


def vae_order(name):
    starts = ["point_embedder", "encoder", *(f"decoder.{x}" for x in ("unet", "fc_c", "fc_p", "fc_out", "blocks"))]
    return [name.startswith(start) for start in starts].index(True)


@pytest.fixture
def vae(lasa):
    """The Task whose checkpoint was converted to the run `vae`, and its optimizer's state."""
    torch.manual_seed(0)
    task = TriplaneVAE(**VAE)
    state = write_original("vae.pth", task, task, Shapes.collate(list(lasa)), vae_order)
    write_config("vae.yaml", "TriplaneVAE", VAE)
    run("convert", "vae.pth", "vae", "--config", "vae.yaml")
    return task.eval(), state


def assert_goes_on(folder, config, state, lead=""):
    """The run has the file's moments, and its next step is Adam's fourth with them."""

    def moments(step):
        stored = load_file(f"{folder}/checkpoints/step-{step:08}/optimizer.safetensors")
        return [torch.cat([stored[f"{lead}{name}/{key}"].flatten() for name in state]) for key in keys]

    keys = "exp_avg", "exp_avg_sq"
    torch.testing.assert_close(moments(3), [torch.cat([s[key].flatten() for s in state.values()]) for key in keys])
    before, (old_mean, old_square) = saved(folder), moments(3)
    run("train", config, "--run_dir", folder, "--weight_decay", 0, "--val_data", "null")
    after, (mean, square) = saved(folder), moments(4)
    gradient = (mean - 0.9 * old_mean) / 0.1
    assert_near(square, 0.999 * old_square + 0.001 * gradient**2, 1e-4)
    moved = torch.cat([(before[lead + name] - after[lead + name]).flatten() for name in state])
    assert_near(moved, 1e-3 * mean / (1 - 0.9**4) / ((square / (1 - 0.999**4)).sqrt() + 1e-8), 1e-3)


def evaluated(capsys, *words):
    capsys.readouterr()
    run("eval", *words, "--json")
    return json.loads(capsys.readouterr().out)


def test_a_vae_checkpoint_loads_is_scored_and_continues(vae, lasa, capsys):
    theirs, state = vae
    ours, batch = TriplaneVAE(**VAE), Shapes.collate(list(lasa))
    at.load_weights(ours, "vae.pth")
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    with torch.no_grad():
        logits = theirs.decode(theirs.encode(batch["surface"])[0], batch["points"])
    threshold = logits.median() + 1e-4
    inside, labels = logits >= threshold, batch["labels"]
    iou = ((inside & labels).sum(1) / (inside | labels).sum(1)).mean().item()
    options = "--config", "vae.yaml", "--task.threshold", threshold.sigmoid().item()
    assert iou > 0 and evaluated(capsys, "vae", *options)["val/iou"] == pytest.approx(iou, abs=2e-3)
    assert_goes_on("vae", "vae.yaml", state)

    with pytest.raises(at.InputError, match="does not fit"):
        at.load_weights(TriplaneVAE(**VAE | {"network": "default"}), "vae.pth")
    assert "set task.network to disco" in capsys.readouterr().err


@pytest.mark.slow
def test_a_diffusion_checkpoint_loads_is_scored_and_continues(vae, lasa, capsys):
    theirs = TriplaneDiffusion(Path("vae"), **DIFFUSION)
    state = write_original("dm.pth", theirs, theirs.denoiser, Shapes.collate(list(lasa)))
    assert {name.split(".")[0] for name in state} == {"denoise_model", "par_points_encoder"}
    averaged = TriplaneDiffusion(Path("vae"), **DIFFUSION, ema_momentum=0.9)
    at.load_weights(averaged, "dm.pth")
    for network in (averaged.denoiser, averaged.ema):
        torch.testing.assert_close(network.state_dict(), theirs.denoiser.state_dict(), rtol=0, atol=0)

    write_config("dm.yaml", "TriplaneDiffusion", DIFFUSION | {"vae": "vae"})
    run("convert", "dm.pth", "averaged", "--config", "dm.yaml", "--task.ema_momentum", 0.9)
    run("convert", "dm.pth", "dm", "--config", "dm.yaml")
    expected = at.evaluate(theirs, lasa, batch_size=1)
    for folder, more in (("dm", []), ("averaged", ["--task.ema_momentum", 0.9])):
        found = evaluated(capsys, folder, "--config", "dm.yaml", *more)
        assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-3)
    assert_goes_on("dm", "dm.yaml", state, "denoiser.")
    torch.testing.assert_close(at.load("dm").vae.state_dict(), vae[0].state_dict(), rtol=0, atol=0)

    run("export", "dm", "back.safetensors", "--module", "denoiser")
    assert load_file("back.safetensors").keys() == torch.load("dm.pth", weights_only=False)["model"].keys()
    run("infer", "dm", write(Path("scan.ply"), ply_binary(SHAPES["a"]["surface"])), "--out", "out")
    assert Path("out/scan.obj").exists()
    options = "--config", "dm.yaml", "--task.network", "default"
    assert "Set task.network to disco" in refusal(capsys, "convert", "dm.pth", "other", *options)


@pytest.mark.slow
def test_a_disco_run_resumes_exactly_and_averages_its_batch_norms(vae):
    more = {"vae": "vae", "ema_momentum": 0.5, "image_dropout": 0.5, "categories": ["sofa", "chair"]}
    write_config("dm.yaml", "TriplaneDiffusion", DIFFUSION | more, steps=2, val_data=None)
    for words in ("unbroken", "run --stop_after 1", "run"):
        run("train", "dm.yaml", "--run_dir", *words.split())
    assert_same_run("run", "unbroken")
    assert saved("run")["ema.denoise_model.input_layer.1.running_mean"].abs().min() > 0


def test_the_image_attention_is_multi_head_attention_over_the_views():
    """Node by node, with torch's own module."""
    torch.manual_seed(0)
    network = DisCoDenoiser(2, 8, [8, 16, 8], 2, 1, (2, 1), 0, image_width=6, image_size=224)
    sampler, planes, tokens = (
        network.denoise_model.up_residual_conv1.img_sampler,
        torch.randn(16, 6, 2),
        torch.randn(2, 17, 6),
    )
    camera = torch.tensor([[90.0, 9, 112, 448], [0, 120, 112, 448], [0, 0, 1, 4], [0, 0, 0, 1]])
    views = network.views(tokens[None], camera.expand(1, 2, 4, 4), torch.tensor([[1.0, 0]]))
    tokens[1] = 0

    def code(number):
        return torch.tensor([f(number * 1e4 ** (-j / 8)) for j in range(8) for f in (math.sin, math.cos)])

    def read(layer, view, point):
        column, row, depth = ((camera, torch.eye(4))[view] @ point)[:3]
        place = 3 * (torch.stack([row, column]) / depth / 223).clamp(0, 1)
        weights = (1 - (torch.cartesian_prod(*[torch.arange(4)] * 2) - place).abs()).clamp(min=0).prod(1)
        return sum(weight * (layer(tokens[view, 1 + n]) + code(n)) for n, weight in enumerate(weights))

    (xz, xy, yz), expected = planes.chunk(3, 1), torch.zeros(3, 2, 2, 16)
    for number, (a, b, c) in enumerate(torch.cartesian_prod(*[torch.arange(2)] * 3).tolist()):
        point = torch.tensor([*(1.10001 * (2 * i - 1) for i in (a, b, c)), 1])
        query = sampler.q(torch.cat([xz[:, c, a], xy[:, b, a], yz[:, c, b]])) + code(number)
        keys, values = (torch.stack([read(layer, view, point) for view in (0, 1)]) for layer in (sampler.k, sampler.v))
        for place in ((0, c, a), (1, b, a), (2, c, b)):
            expected[place] += sampler.cross_attn(query[None], keys, values)[0][0] / 2
    assert_near(sampler(planes[None], views)[0], sampler.proj_out(expected).flatten(0, 1).movedim(-1, 0), 1e-5)


@pytest.mark.parametrize("change", [{"encoder": "voxels"}, {"depth_basis": True}, {"unet_depth": 0}, {"network": "x"}])
def test_options_that_disco_lacks_are_refused(change):
    with pytest.raises(at.InputError, match="network"):
        TriplaneVAE(**VAE | change)
