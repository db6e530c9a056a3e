"""`branch` and `skip_steps`."""

import json
from pathlib import Path

import pytest
import torch
from plain import logged
from ranks import on_ranks
from reporting.test_trackers import offline_runs
from torch.utils.data import default_collate
from toys import EVERYTHING, Averaged, Points, Regression, assert_identical, assert_same_run, fit, rows, saved, trainer
from train.test_run_control import SCORES, Scripted

import accel_train as at
from accel_train.cli import main

SETTINGS = EVERYTHING | {"steps": 12, "micro_batch_size": 2, "save_every": 4, "keep": 2, "log_every": 3, "ema": 0.8}


def branch_everywhere():
    running = trainer(Averaged(), Points(noisy=True), Points(5), eval_every=2, best_metric="val/loss", **SETTINGS)
    running.fit()
    for step in (1, 6, 8, 10, 12):  # before any checkpoint that is kept, at one, and after one
        new = running.branch(f"from-{step}", step)
        assert at.Run(new.run_dir).step == step and rows(new.run_dir) == [r for r in rows() if r["step"] <= step]
        new.fit()
        assert_same_run(new.run_dir, "run")


@pytest.mark.parametrize("count", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_with_no_changes_it_ends_with_the_originals_bits(count):
    on_ranks(count, branch_everywhere)
    assert at.Run("from-6").best_checkpoint.name == at.Run("run").best_checkpoint.name
    assert not list(Path().glob(".branching*"))


def test_plateau_goes_on_although_the_best_checkpoint_of_then_is_gone():
    script = {"score": lambda step, _: SCORES[step // 2]}
    settings = {"eval_every": 2, "best_metric": "val/loss", "plateau": {"patience": 2}, "keep_every": 10}
    running = trainer(Scripted(), None, Points(3), steps=30, log_every=1, schedules=script, **settings)
    running.fit()
    assert_same_run(running.branch("new", 11).fit().run_dir, "run")
    assert running.replay(19).matches_log


def test_skipped_steps_pass_over_their_batches_as_schedules_move_on():
    task, batches = Regression(), []
    task.predict = lambda batch: batches.append(batch["index"]) or task.net(batch["x"])
    fit(task, run_dir="all")
    run = fit(task := Regression(), skip_steps=[1, "3-4"], optimizer="SGD", lr=at.Linear(0.6), log_every=1)
    plain, data = Regression(), Points()
    for step in (2, 5, 6):
        batch = default_collate([data[index] for index in batches[step - 1].tolist()])
        plain.zero_grad()
        plain.loss(plain.predict(batch), batch).backward()
        torch.optim.SGD(plain.parameters(), 0.7 - 0.1 * step).step()
    torch.testing.assert_close(task.state_dict(), plain.state_dict())
    assert list(logged("train/loss")) == [2, 5, 6] and run.config["skip_steps"] == [1, 3, 4]
    assert json.loads((run.last_checkpoint / "manifest.json").read_text())["format_version"] == 3
    for bad in (0, "5-3", "1-1000000", "soon"):
        with pytest.raises(at.InputError, match="skip_steps"):
            at.TrainConfig(steps=9, skip_steps=[bad])


def branch_on_the_command_line():
    Path("config.yaml").write_text(
        "task: toys.Regression\ntrain_data: toys.Points\nepochs: 4\nbatch_size: 8\nlog_every: 2"
    )
    assert main(["train", "config.yaml", "--run_dir", "run", "--wandb"]) == 0
    changes = ["--lr", "0.01", "--steps", "9", "--skip_steps", "[7]"]
    assert main(["branch", "run", "new", "--step", "5", *changes]) == 0
    assert main(["train", "new", "--seed", "1"]) == 2  # which the branch was not given
    assert main(["train", "new"]) == 0
    assert main(["train", "config.yaml", "--run_dir", "by-hand", "--stop_after", "5"]) == 0
    assert main(["train", "by-hand", *changes, "--allow_changes"]) == 0


def test_the_command_takes_changes_and_the_branch_has_an_origin_and_a_wandb_run_of_its_own(capsys):
    on_ranks(1, branch_on_the_command_line)
    assert_same_run("new", "by-hand")
    assert len({run["run"][0].run_id for folder in ("run", "new") for run in offline_runs(folder)}) == 2
    assert main(["inspect", "new"]) == 0
    assert f"step 5 of {Path('run').absolute()}" in capsys.readouterr().out
    for words, message in (
        (["branch", "run", "new", "--step", "5"], "exists and is not empty"),
        (["branch", "run", "other", "--step", "5", "--steps", "4"], "would end before step 5"),
        (["branch", "run", "other", "--step", "5", "--lrr", "4"], "Did you mean 'lr'"),
        (["replay", "new", "--step", "3"], "was branched from step 5"),
    ):
        assert main(words) == 2 and message in capsys.readouterr().err
    assert not Path("other").exists()
    for number, old in enumerate(["run", at.Run("run").last_checkpoint]):
        assert main(["convert", old, f"converted-{number}"]) == 2
        assert "accel-train branch RUN NEW --step N" in capsys.readouterr().err


@pytest.mark.parametrize("log_every", [1, 5])
def test_a_task_with_other_starting_weights_is_refused(log_every):
    fit(Regression(), log_every=log_every)
    other = Regression()
    other.net[4].bias.data += 1
    with pytest.raises(at.InputError, match="not the old run's steps"):
        trainer(other, log_every=log_every).branch("new", 3)
    assert [path.name for path in Path().iterdir()] == ["run"]
    trainer(other, log_every=log_every).branch("new", 6)
    assert_identical(saved("new"), saved("run"))
