"""A config means what its writer meant, and a stored run builds only what was asked for."""

import json
from pathlib import Path
from typing import Any

import pytest
import torch
import yaml
from toys import Points, Regression

import accel_train as at
from accel_train.checkpoint import format
from accel_train.cli import main
from accel_train.config.files import dump_config, override, parse_options, read_config
from accel_train.config.settings import config_from
from accel_train.config.specs import build, build_resolved


class Base:
    def __init__(self, language="en", flip=True):
        self.inherited = language, flip


class Options(Base):
    def __init__(
        self,
        augment=False,
        pretrained=True,
        maybe=None,
        more: dict[str, Any] | None = None,
        mode="on",
        split: str | None = None,
        **rest,
    ):
        super().__init__(**{name: rest.pop(name) for name in ("language", "flip") if name in rest})
        self.given = augment, pretrained, maybe, mode, split, rest | {"more": more}


class Plain(torch.optim.SGD):
    def __init__(self, params, lr=0.1, nesterov=True):
        super().__init__(params, lr, nesterov=nesterov)


def test_yes_and_no_are_switches_unless_text_is_wanted_and_stay_so_in_the_stored_config():
    Path("c.yaml").write_text(f"""
steps: 1
optimizer: {{class_path: {__name__}.Plain, init_args: {{nesterov: no}}}}
train_data:
  class_path: {__name__}.Options
  init_args:
    {{augment: &a no, mode: *a, split: no, language: no, flip: Off, quoted: "no", more: {{on: [yes]}}, maybe: off,
      inner: {{class_path: {__name__}.Options, init_args: {{augment: no, mode: no}}}}}}
""")
    config = config_from(override(read_config("c.yaml"), parse_options(["--train_data.pretrained", "off"])))
    assert config.optimizer["init_args"]["nesterov"] is False
    first, resolved = build_resolved(config.train_data, "train_data")
    Path("stored.yaml").write_text(dump_config(resolved))
    for built in (first, build(read_config("stored.yaml"), "train_data")):
        assert built.given[-1].pop("inner").given[:4] == (False, True, None, "no")
        assert built.given == (False, False, False, "no", "no", {"quoted": "no", "more": {"on": [True]}})
        assert built.inherited == ("no", False) and type(built.given[3]) is str


def pairs(note="made", length=8):
    Path(note).touch()
    points = Points(length)
    return torch.utils.data.TensorDataset(points.x, points.y)


def train_from_parts():
    linear = {"class_path": "torch.nn.Linear", "init_args": {"in_features": 4, "out_features": 3}}
    task = {"class_path": "Supervised", "init_args": {"model": linear, "loss_fn": "torch.nn.functional.mse_loss"}}
    data = f"{__name__}.pairs"
    Path("c.yaml").write_text(yaml.dump({"task": task, "train_data": data, "val_data": data, "steps": 2}))
    assert main(["train", "c.yaml", "--run_dir", "run"]) == 0


def test_eval_builds_the_functions_and_classes_that_train_did(capsys):
    train_from_parts()
    capsys.readouterr()
    for options, length in (([], 8), (["--val_data.length", "5"], 5)):
        assert main(["eval", "run", "--json", *options]) == 0
        x, y = pairs(length=length).tensors
        expected = (at.load("run").model(x) - y).square().mean().item()
        assert json.loads(capsys.readouterr().out)["val/loss"] == pytest.approx(expected)


def test_a_run_from_elsewhere_calls_no_function_until_its_config_is_named(monkeypatch, capsys):
    Path("c.yaml").write_text(f"task: {__name__}.OnPairs\ntrain_data: &d {__name__}.pairs\nval_data: *d\nsteps: 1")
    assert main(["train", "c.yaml", "--run_dir", "run"]) == 0
    with monkeypatch.context() as patch:
        patch.setenv("ACCEL_TRAIN_CACHE", "another user's")
        Path("made").unlink()
        assert main(["eval", "run"]) == 2 and not Path("made").exists()
        assert main(["eval", "run", "--config", "run/config.yaml"]) == main(["eval", "run"]) == 0
    manifest = format.read_manifest(checkpoint := at.Run("run").last_checkpoint)
    manifest.config["val_data"]["init_args"]["note"] = "not asked for"
    format.replace_manifest(checkpoint, manifest)
    assert main(["eval", "run"]) == 2 and not Path("not asked for").exists()
    assert capsys.readouterr().err.count("may only name") == 2


class OnPairs(at.Supervised):
    def __init__(self):
        super().__init__(Regression().net, torch.nn.functional.mse_loss)
