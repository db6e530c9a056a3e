"""Every recipe and kind of training trains, evaluates, saves and resumes on CUDA, with only the documented waits.

Each runs on the pretend device, which patches torch and so gets a process of its own, and with `-m gpu` on a real one.
"""

import collections
import contextlib
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from plain import PAIRS, supervised
from pretend_cuda import pretend_cuda
from ranks import Job
from torch import nn
from toys import (
    EVERYTHING,
    Averaged,
    Masked,
    Points,
    Regression,
    TwoMasks,
    assert_identical,
    assert_same_run,
    fit,
    rows,
    saved,
)

import accel_train as at
from accel_train.cli import main
from accel_train.data.order import stream
from accel_train.train.engine import Engine

can_pretend = pytest.mark.skipif(
    sys.platform != "linux" or not torch.__version__.startswith("2.13") or torch.version.cuda is not None,
    reason="the pretend device patches the CPU build of torch 2.13 for Linux",
)
DEVICES = [pytest.param("pretend", marks=can_pretend), pytest.param("real", marks=pytest.mark.gpu)]
pytestmark = pytest.mark.slow
PRECISIONS = ("bf16", "fp16")


@contextlib.contextmanager
def real_cuda():
    waits, show = collections.Counter(), warnings.showwarning

    def note(message, category, filename, line, *rest):
        if "synchronizing CUDA operation" in str(message):
            waits[f"{filename}:{line}"] += 1
        else:
            show(message, category, filename, line, *rest)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", ".*synchronizing CUDA operation")
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        yield waits


def waits_of_the_third_step(device, train):
    """The first step sets much up. `train` must stop after the third."""
    take_step, by_step = Engine.step, {}
    with pretend_cuda() if device == "pretend" else real_cuda() as waits:

        def watched(engine, batch, step, *arguments):
            assert all(parameter.is_cuda for parameter in engine.task.parameters())
            before = waits.copy()
            results = take_step(engine, batch, step, *arguments)
            by_step[step + 1] = waits - before
            return results

        with mock.patch.object(Engine, "step", watched):
            train()
    return dict(by_step[3])


class Critic(at.Task):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = Regression(dropout=0.1).net, nn.Linear(3, 1)
        nn.init.ones_(self.critic.weight), nn.init.zeros_(self.critic.bias)

    def predict(self, batch):
        return self.critic(self.generator(batch["x"])), self.critic(batch["y"])

    def loss(self, outputs, batch):
        fake, real = (nn.functional.softplus(logits) for logits in outputs)
        return (fake - real).mean() if getattr(self, "phase", "main") == "critic" else -fake.mean()


class Contrastive(Regression):
    loss = at.Task.loss

    def predict(self, batch):
        return self.net(batch["x"]), batch["y"]

    def batch_loss(self, outputs):
        logits = outputs[0] @ outputs[1].T
        return (logits.logsumexp(1) - logits.diagonal()).mean()


class SometimesEmpty(Masked):
    def loss(self, outputs, batch):
        return at.Mean(0.0, 0) if len(outputs) == 3 else super().loss(outputs, batch)["loss"]


class Inside(Regression):
    def loss(self, outputs, batch):
        error = (outputs - batch["y"]).square()
        return ((error * batch["mask"]).sum() / batch["mask"].sum().clamp(min=1) + error.mean()).sqrt()


class Reading(Regression):
    def loss(self, outputs, batch):
        return super().loss(outputs, batch) * (batch["y"].sum().item() != 0)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield from (Points()[index] for index in range(23))


KINDS = {
    "after_update": lambda: (Averaged(), Points(noisy=True), EVERYTHING | {"micro_batch_size": 4}),
    "counts": lambda: (TwoMasks(), Points(), {"activation_checkpointing": ["net.0"]}),
    "two masks": lambda: (Inside(), Points(), {}),
    "empty mean": lambda: (SometimesEmpty(), Points(), {}),
    "phases": lambda: (Critic(), Points(), {"optimizers": {"c": {"parameters": "critic", "phase": "critic"}}}),
    "batch_loss": lambda: (Contrastive(dropout=0.1), Points(), {"clip_norm": 1.0}),
    "ema": lambda: (Regression(norm=True), Points(), {"ema": 0.9, "best_metric": "val/loss_ema", "patience": 9}),
    "save_frozen": lambda: (Regression(), Points(), {"freeze": ["net.0"], "save_frozen": False}),
    "orders": lambda: (Regression(), at.Mix({"a": Points(), "b": at.Weighted(Points(5), [1, 2, 3, 4, 5])}), {}),
    "stream": lambda: (Regression(), Stream(), {}),
    "muon": lambda: (
        Regression(),
        Points(),
        {"optimizers": {"m": {"parameters": "net.4.weight", "optimizer": "Muon"}}},
    ),
    "host read": lambda: (Reading(), Points(), {}),
}
# Whether to call a hook or an optimizer that is not fused is read on the host. The third shows that a wait is seen.
WAITING_LINES = {"after_update": 1, "muon": 1, "host read": 1}


def try_kind(device, kind):
    def train(run_dir, precision, stop_after):
        task, data, settings = KINDS[kind]()
        usual = {"steps": 5, "micro_batch_size": 3, "eval_every": 2, "precision": precision, "stop_after": stop_after}
        fit(task, data, Points(5), run_dir=run_dir, **usual | settings)

    for precision in PRECISIONS:

        def train_twice(precision=precision):
            for run_dir, stop_after in ((f"{precision}-unbroken", None), (precision, 3), (precision, None)):
                train(run_dir, precision, stop_after)

        waits = waits_of_the_third_step(device, train_twice)
        assert len(waits) == WAITING_LINES.get(kind, 0), waits
        assert_same_run(precision, f"{precision}-unbroken")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_kind_of_training(device, kind):
    Job(try_kind, device, kind).results()


class Accumulating(Regression):
    """Has buffers that are written in place, and one that is replaced."""

    def __init__(self):
        super().__init__(norm=True)
        self.register_buffer("total", torch.zeros(4))

    def predict(self, batch):
        self.total = self.total + batch["x"].mean(0)
        return super().predict(batch)


def skip_on_the_device(device):
    def train(**settings):
        data = Points(40)
        data.x[stream(0, 40, 16, 17)[0]] = torch.nan
        fit(Accumulating(), data, steps=5, ema=0.5, **settings)

    def train_three_times():
        train(run_dir="before", stop_after=2)
        train(stop_after=3)
        train(run_dir="after", stop_after=4)

    assert waits_of_the_third_step(device, train_three_times) == {}
    for file in ("model.safetensors", "optimizer.safetensors", "ema.safetensors"):
        assert_identical(saved("run", file), saved("before", file))
    assert not torch.equal(saved("after")["total"], saved("before")["total"])


@pytest.mark.parametrize("device", DEVICES)
def test_a_step_is_skipped_with_no_wait_and_no_trace(device):
    Job(skip_on_the_device, device).results()


FEW = "--val_data.queries 500 --val_data.truth_points 500 --val_data.surface_points 1000 --task.mesh_resolution 9"
POINTS = f"{FEW} --val_data.count 2"
LASA = f"{FEW} --train_data.root lasa --val_data.root unseen --train_data.surface_points 500 --workers 0 --lr 1e-3"
RECIPES = {
    "vae": f"triplane-vae-tiny {POINTS} --task.encoder points --task.unet_depth 2 --task.unet_width 4 "
    "--train_data.surface_points 500",
    "closings": f"triplane-vae-tiny {POINTS} --task.encoder closings --task.radii [1] --task.channels 10 "
    "--task.resolution 12 --task.unet_depth 2 --task.unet_width 8 --task.halve_probability 0 --task.iou_weight 1",
    "diffusion": f"triplane-diffusion-tiny {POINTS} --task.vae vae --task.sampling_steps 2 --task.ema_momentum 0.9 "
    "--task.guidance 2 --task.surface_metrics true",
    "jepa": "jepa-tiny --val_data.count 20 --eval_batch_size 20 --eval_at_start false",
    "pointmap": "pointmap-tiny --val_data.count 2 --task.swap true",
    "flow": "flow-tiny --val_data.count 2 --task.bidirectional true --freeze [] --task.feature_weight 0.1",
    "raft": "flow-tiny --val_data.count 2 --task accel_train.recipes.flow.RAFT --task.width 0.25 --task.iterations 2 "
    "--freeze [] --train_data.events false --val_data.events false",
    "dpt": "pointmap-tiny --val_data.count 2 --task.swap true --task.head dpt --task.patch_size 16",
    "disco vae": f"triplane-vae-disco {LASA} --task.channels 2 --task.resolution 16 --task.width 8 --task.blocks 2 "
    "--task.unet_width 4 --task.unet_depth 2",
    "disco diffusion": f"triplane-diffusion-disco {LASA} --task.vae vae --task.widths [8,8,8] --task.image_width 6 "
    "--task.scan_channels 4 --task.scan_unet [4,2] --task.sampling_steps 2 --task.categories [chair]",
}


def train_recipe(recipe, run_dir, options):
    config, _, own = RECIPES[recipe].partition(" ")
    words = f"train {config} --run_dir {run_dir} --steps 4 --batch_size 2 --micro_batch_size 1 {own} {options}"
    assert main(words.split()) == 0


def try_recipe(device, recipe, precision):
    if recipe == "dpt":  # at their published widths, the heads hold 40 million values
        from accel_train.recipes.pointmap import heads

        heads._LEVEL_WIDTHS, heads._FUSED_WIDTH = (3, 4, 5, 6), 8

    def train():
        train_recipe(recipe, "run", f"--precision {precision} --stop_after 3")
        train_recipe(recipe, "run", f"--precision {precision}")

    has_after_update = recipe == "jepa" or recipe.endswith("diffusion")
    assert len(waits_of_the_third_step(device, train)) == has_after_update
    assert at.Run("run").step == 4 and any(key.startswith("val/") for key in rows()[-1])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe(device, recipe, precision):
    needs_shapes = recipe.endswith(("vae", "diffusion"))
    for module in ("trimesh", "skimage") if needs_shapes else ("PIL",):
        pytest.importorskip(module)
    if recipe.startswith("disco"):
        from recipes.triplane_files import add_lasa_extras, box_shape, write_layout

        for root, seeds in (("lasa", (0, 1)), ("unseen", (2, 3))):
            shapes = {f"box{seed}": box_shape(seed) for seed in seeds}
            add_lasa_extras(write_layout(Path(root), "lasa", shapes), shapes)
    if recipe.endswith("diffusion"):
        Job(train_recipe, recipe.replace("diffusion", "vae"), "vae", "--steps 1").results()
    Job(try_recipe, device, recipe, precision).results(timeout_s=400)


def use_the_thin_modules(device):
    with pretend_cuda() if device == "pretend" else contextlib.nullcontext():
        net = supervised().model.to(torch.device("cuda", 0))
        optimizer = torch.optim.AdamW(at.parameter_groups(net, weight_decay=0.1))
        net(PAIRS[:][0].to(torch.device("cuda", 0))).sum().backward()
        optimizer.step()
        at.save_checkpoint("run", net, optimizer, step=1, background=True)
        at.load_checkpoint("run", other := supervised().model)
        assert all(torch.equal(a.cpu(), b) for a, b in zip(net.parameters(), other.parameters(), strict=True))


@pytest.mark.parametrize("device", DEVICES)
def test_a_plain_loop_saves_in_the_background(device):
    Job(use_the_thin_modules, device).results()
