"""Every recipe's tiny config resumes exactly, and trains the same on one process and on two."""

import pytest
import torch
from ranks import on_ranks
from toys import assert_same_run, rows, saved

from accel_train.cli import main
from accel_train.config.files import bundled

FEW_POINTS = (
    "--val_data.queries 500 --val_data.truth_points 500 --val_data.surface_points 1000 --task.mesh_resolution 9"
)
SMALLER = {
    "triplane-vae-tiny": f"--val_data.count 3 {FEW_POINTS}",
    "triplane-diffusion-tiny": f"--val_data.count 3 {FEW_POINTS} --task.vae vae --task.sampling_steps 2",
    "jepa-tiny": "--val_data.count 65 --eval_at_start false",
    "pointmap-tiny": "--val_data.count 5 --task.swap true",
    "flow-tiny": "--val_data.count 3 --task.bidirectional true --freeze [] --task.feature_weight 0.1",
}
# With Adam's usual epsilon, a gradient that is nothing but rounding, as of a bias before a norm, takes full-size steps.
SHORT = "--steps 4 --batch_size 4 --micro_batch_size 2 --eval_batch_size 2 --log_every 3 --optimizer.eps 1e-3"


def train(config, run_dir, *options):
    assert main(["train", config, "--run_dir", run_dir, *SMALLER[config].split(), *SHORT.split(), *options]) == 0


def test_no_recipe_is_left_out():
    assert set(SMALLER) == {name for name in bundled() if name.endswith("-tiny")}


@pytest.mark.parametrize("config", SMALLER)
def test_exact_resume_and_two_processes(config):
    if "--task.vae" in SMALLER[config]:
        train("triplane-vae-tiny", "vae")
    train(config, "unbroken")
    train(config, "run", "--stop_after", "2", "--workers", "1")
    halfway = saved("run")
    train(config, "run")
    assert_same_run("run", "unbroken")

    on_ranks(2, train, config, "two")
    one, two = (
        {n: t for n, t in saved(run).items() if "running_" not in n and "tracked" not in n} for run in ("run", "two")
    )
    torch.testing.assert_close(two, one, rtol=1e-4, atol=1e-5)
    assert max((one[name] - halfway[name]).abs().max() for name in one) > 1e-4
    has_batch_norm = len(one) < len(halfway)  # whose statistics, and so the scores, come from one process's share
    compared = slice(-1 if has_batch_norm else None)
    assert rows("two")[compared] == [pytest.approx(row, rel=1e-3, abs=1e-4) for row in rows("run")[compared]]
