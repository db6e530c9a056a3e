"""Checkpoints written by plain PyTorch and Accelerate, in the layouts of other trainers."""

import argparse
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from ranks import Job
from torch.utils.data import default_collate
from toys import Points, Regression, assert_identical, fit, saved

from accel_train.cli import main
from accel_train.data.order import stream

CONFIG = """
task: {class_path: toys.Regression, init_args: {width: 4}}  # so that shapes alone cannot tell the tensors apart
train_data: {class_path: toys.Points, init_args: {length: 16}}
epochs: 4
batch_size: 8
lr: 0.05
run_dir: run
"""


def train(task, optimizer, steps):
    data = Points(16)
    for step in steps:
        batch = default_collate([data[index] for index in stream(0, 16, step * 8, step * 8 + 8)[0]])
        optimizer.zero_grad()
        task.loss(task.predict(batch), batch).backward()
        optimizer.step()


def write_with_accelerate(task, optimizer):
    accelerator = Accelerator()
    accelerator.prepare(task, optimizer)
    accelerator.save_state("old")


@pytest.mark.parametrize("layout", ["mae", "exempt first", "one group", "index", "accelerate"])
def test_converted_training_goes_on_as_plain_pytorch_would(layout):
    task = Regression(4)
    parameters = list(task.parameters())
    groups = [{"params": parameters[::2]}, {"params": parameters[1::2]}]
    groups = {"mae": groups, "exempt first": groups[::-1]}.get(layout, parameters)
    optimizer = torch.optim.AdamW(groups, lr=0.05, weight_decay=0)
    train(task, optimizer, range(4))
    if layout == "accelerate":
        Job(write_with_accelerate, task, optimizer).results()
    elif layout == "index":
        weights = torch.nn.DataParallel(task).state_dict()
        scheduler = torch.optim.lr_scheduler.OneCycleLR(torch.optim.AdamW(parameters), 1.0, total_steps=9)
        state = scheduler.state_dict() | {"anneal_func": scheduler.get_lr}  # a bound method, as old releases stored
        torch.save({"model": weights, "optimizer": optimizer.state_dict(), "lr_scheduler": state, "index": 2}, "old")
    else:
        rest = {"epoch": 1, "scaler": {}, "args": argparse.Namespace(model="print('never run')")}
        torch.save({"model": task.state_dict(), "optimizer": optimizer.state_dict(), **rest}, "old")
    Path("c.yaml").write_text(CONFIG)
    assert main(["convert", "old", "weights"]) == 0
    assert_identical(saved("weights"), dict(task.state_dict()))
    assert main(["convert", "old", "run", "--config", "c.yaml"]) == 0
    assert [path.name for run in ("run", "weights") for path in Path(run).glob("*/step-*")] == ["step-00000004"] * 2
    assert main(["train", "c.yaml"]) == 0
    train(task, optimizer, range(4, 8))
    torch.testing.assert_close(saved("run"), dict(task.state_dict()))


def test_an_unknown_grouping_is_refused_and_leaves_nothing(capsys):
    task = Regression(4)
    parameters = list(task.parameters())
    optimizer = torch.optim.AdamW([{"params": parameters[:3]}, {"params": parameters[3:]}])
    train(task, optimizer, [0])
    torch.save({"model": task.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 0}, "old.pth")
    Path("c.yaml").write_text(CONFIG)
    assert main(["convert", "old.pth", "run", "--config", "c.yaml"]) != 0
    assert "groups of [3, 1]" in capsys.readouterr().err and not Path("run").exists()


@pytest.mark.parametrize("own", ["first", "first/checkpoints/step-00000006"])
def test_a_run_of_our_own_is_refused_as_it_would_lose_its_step_and_optimizer(own, capsys):
    fit(Regression(), run_dir="first")
    assert main(["convert", own, "run"]) == 2
    assert "accel-train branch" in capsys.readouterr().err and not Path("run").exists()
