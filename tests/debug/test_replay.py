"""`replay`, against what the run itself saw at that step."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from plain import PAIRS, assert_same_state, logged
from ranks import on_ranks
from safetensors.torch import load_file
from torch import nn
from toys import Masked, Points, Regression, assert_identical, fit, trainer
from train.test_phases import LATE, Gan

import accel_train as at
from accel_train.cli import main

SETTINGS = {"steps": 12, "micro_batch_size": 3, "save_every": 4, "keep": 2, "log_every": 5}


def files(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("*")}


def new_trainer(**settings):
    return trainer(Masked(dropout=0.2, norm=True), Points(noisy=True), **SETTINGS | settings)


def replay_steps():
    return [new_trainer().replay(step) for step in (3, 11)]


def test_it_tells_what_the_run_saw_on_any_process_count_and_writes_nothing():
    running, seen, batches = new_trainer(), {}, []
    net = running.task.net
    hook = net.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0]))
    before = net[4].weight.detach().clone(), net[4].bias.detach().clone()
    for step in running.steps():
        moved = torch.cat([(now - then).flatten() for now, then in zip(net[4].parameters(), before, strict=True)])
        grad = torch.cat([parameter.grad.flatten() for parameter in net[4].parameters()])
        seen[step] = grad.norm().item(), moved.norm().item(), torch.cat(batches[-3:])
        before = net[4].weight.detach().clone(), net[4].bias.detach().clone()
    hook.remove()
    new_trainer(run_dir="each", log_every=1).fit()

    untouched, losses = files("run"), logged("train/loss", "each")
    in_notebook = [running.replay(step, save_batch=f"batch-{step}.safetensors") for step in (3, 11)]
    for account in [*in_notebook, *on_ranks(2, replay_steps)[1]]:
        grad_norm, update_norm, _ = seen[account.step]
        assert (account.loss, account.grad_norms["net.4"]) == pytest.approx((losses[account.step], grad_norm), rel=1e-4)
        assert account.update_norms["net.4"] == pytest.approx(update_norm, rel=1e-3)
        assert account.matches_log and account.first_nonfinite is None and not account.was_skipped
        assert [len(each.samples) for each in account.micro_batches] == [3, 3, 2]
    assert "exactly" in in_notebook[0].log_check and files("run") == untouched
    assert_same_state(running.task, at.load("run", Masked(dropout=0.2, norm=True)))
    batch = load_file("batch-11.safetensors")
    assert_identical(batch["x"], seen[11][2])
    assert in_notebook[1].samples == [f"point-{index}" for index in batch["index"]]


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt() * (1 + x)


class Fragile(Regression):
    """One value of sample 5 makes it fail, in the place that `how` names."""

    def __init__(self, how: str):
        super().__init__()
        self.how, self.root, self.mask, self.last = how, Root(), nn.Identity(), nn.Softmax(1)

    def predict(self, batch):
        self.mask(torch.tensor(-torch.inf))  # which harms nothing
        is_bad = (batch["index"] == 5)[:, None]
        y = self.net(batch["x"] / ~is_bad * 0 if self.how == "predict" else batch["x"])
        factor = {"forward": -1, "backward": 0, "overflow": 1e30}.get(self.how, 1)
        return self.last(self.root((y.square() + 1) * torch.where(is_bad, factor, 1)))

    def loss(self, outputs, batch):
        is_bad = (batch["index"] == 5)[:, None]
        return super().loss(outputs / ~is_bad if self.how == "loss" else outputs, batch)


@pytest.mark.parametrize(
    ("how", "place", "direction"),
    [
        ("batch", "batch", None),
        ("predict", "predict", "forward"),
        ("overflow", "root", "forward"),
        ("forward", "root", "forward"),
        ("backward", "root", "backward"),
        ("loss", "loss", "forward"),
    ],
)
def test_the_first_nonfinite_value_is_placed(how, place, direction):
    data = Points()
    data.x[5] *= torch.nan if how == "batch" else 1
    running = trainer(Fragile(how), data, steps=3, micro_batch_size=4, log_every=1)
    running.fit()
    step = next(step for step, count in logged("train/skipped_steps").items() if count)
    account = running.replay(step)
    assert (account.was_skipped, account.first_nonfinite, account.nonfinite_pass) == (True, place, direction)
    assert "point-5" in account.nonfinite_samples and len(account.nonfinite_samples) == (4 if how == "loss" else 1)
    assert not any(account.update_norms.values())
    assert running.replay(1 if step > 1 else 2).first_nonfinite is None


def test_the_warning_prints_a_command_that_works(capsys, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    Path("config.yaml").write_text(
        "task: {class_path: test_replay.Fragile, init_args: {how: backward}}\ntrain_data: toys.Points\n"
        "run_dir: my run\nsteps: 3\nbatch_size: 3\nmax_nonfinite_steps: 1"
    )
    assert main(["train", "config.yaml"]) == 1
    command = shlex.split(capsys.readouterr().err.partition("To see why, run: accel-train")[2])
    assert main([*command, "--json"]) == 0
    account = json.loads(capsys.readouterr().out)
    assert (account["step"], account["first_nonfinite"]) == (int(command[-1]), "root")
    assert account["grad_norms"] == {"net.0": None, "net.4": None} and account["loss"] > 0
    assert "point-5" in account["samples"] and len(account["samples"]) == 3
    assert main(command) == 0
    assert "is in the backward pass of root, on the samples point-5" in capsys.readouterr().out


def test_phases_and_a_damaged_checkpoint():
    running = trainer(Gan(), PAIRS, save_every=2, **LATE)
    running.fit()
    Path("run/checkpoints/step-00000004/model.safetensors").write_bytes(b"")
    account = running.replay(6)
    assert [each.phase for each in account.micro_batches] == ["main", "critic"] and account.matches_log
    assert account.micro_batches[1].terms["loss"] == pytest.approx(logged("train/critic/loss")[6])
    assert account.grad_norms.keys() == {"generator.0", "generator.3", "critic.0", "critic.2"}


def test_other_data_does_not_match_the_log_and_bad_input_is_refused():
    fit(Regression(), stop_after=4, log_every=1)
    account = trainer(Regression(), Points(seed=1), log_every=1).replay(2)
    assert account.matches_log is False and "does NOT match" in repr(account)
    running = trainer(Regression(), log_every=1)
    for step in (0, 6):
        with pytest.raises(at.InputError, match="has reached step 4"):
            running.replay(step)
    with pytest.raises(at.InputError, match="outside the run"):
        running.replay(2, save_batch="run/batch.safetensors")
    assert main(["replay", "run", "--step", "2"]) == 2
    shutil.rmtree("run")
    with pytest.raises(at.InputError, match="is not a run"):
        running.replay(2)
