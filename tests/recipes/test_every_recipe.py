"""Every recipe's tiny config resumes exactly, and trains the same on one process and on two."""

import pytest
import torch
from ranks import on_ranks
from toys import assert_same_run, rows, saved

from accel_train.cli import main
from accel_train.config.files import bundled

FEW_POINTS = (
    "--val_data.queries 200 --val_data.truth_points 200 --val_data.surface_points 300 --train_data.surface_points 300 "
    "--task.mesh_resolution 9 --val_data.count 3"
)
SMALLER = {
    "triplane-vae-tiny": f"{FEW_POINTS} --task.surface_points 300 --task.resolution 16 --task.channels 4",
    "triplane-diffusion-tiny": f"{FEW_POINTS} --task.vae vae --task.sampling_steps 2 --task.widths [8,16]",
    "jepa-tiny": "--val_data.count 65 --eval_at_start false",
    "pointmap-tiny": "--val_data.count 5 --task.swap true",
    "flow-tiny": "--val_data.count 3 --task.bidirectional true --freeze [] --task.feature_weight 0.1 "
    "--task.width 0.125 --train_data.size [24,32] --val_data.size [24,32]",
}
# With Adam's usual epsilon, a gradient that is nothing but rounding, as of a bias before a norm, takes full-size steps.
SHORT = "--steps 4 --batch_size 4 --micro_batch_size 2 --eval_batch_size 2 --log_every 3 --optimizer.eps 1e-3"


def train(config, run_dir, *options):
    assert main(["train", config, "--run_dir", run_dir, *SMALLER[config].split(), *SHORT.split(), *options]) == 0


def test_no_recipe_is_left_out():
    assert set(SMALLER) == {name for name in bundled() if name.endswith("-tiny")}


def train_vae_for(config):
    if "--task.vae" in SMALLER[config]:
        train("triplane-vae-tiny", "vae", "--stop_after", "1")


@pytest.mark.parametrize("config", SMALLER)
def test_exact_resume(config):
    train_vae_for(config)
    train(config, "unbroken")
    train(config, "run", "--stop_after", "2", "--workers", "1")
    halfway = saved("run")
    train(config, "run")
    assert_same_run("run", "unbroken")
    assert max((tensor - halfway[name]).abs().max() for name, tensor in weights("run").items()) > 1e-4


def weights(run):
    return {name: t for name, t in saved(run).items() if "running_" not in name and "tracked" not in name}


def train_each(folder):
    for config in SMALLER:
        train(config, f"{folder}/{config}")


@pytest.mark.slow
def test_two_processes_train_as_one_does():
    train_vae_for("triplane-diffusion-tiny")
    train_each("one"), on_ranks(2, train_each, "two")
    for config in SMALLER:
        one, two = f"one/{config}", f"two/{config}"
        torch.testing.assert_close(weights(two), weights(one), rtol=1e-4, atol=1e-5)
        has_batch_norm = len(weights(one)) < len(saved(one))  # whose statistics come from one process's share
        compared = slice(-1 if has_batch_norm else None)
        assert rows(two)[compared] == [pytest.approx(row, rel=1e-3, abs=1e-4) for row in rows(one)[compared]], config
