"""Older manifests are read as today's, and lose nothing. promises/test_stored_runs.py continues their runs."""

import functools
import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from plain import PAIRS, supervised
from torch.utils.data import Subset
from toys import Regression, assert_same_run, fit

import accel_train as at
from accel_train.checkpoint import format
from accel_train.checkpoint.manifest import Manifest
from accel_train.checkpoint.migrate import migrate
from accel_train.cli import main

FIXTURES = Path(__file__).parents[1] / "fixtures"
CHECKPOINTS = sorted(path.relative_to(FIXTURES).as_posix() for path in FIXTURES.glob("*/*/checkpoints/step-*"))


def entries_of(checkpoint):
    entries = json.loads((checkpoint / "manifest.json").read_text())
    return {key: value for key, value in entries.items() if key != "sha256"}


def is_within(old, new):
    if isinstance(old, dict):
        return isinstance(new, dict) and all(key in new and is_within(old[key], new[key]) for key in old)
    if isinstance(old, list):
        return isinstance(new, list) and len(old) == len(new) and all(map(is_within, old, new))
    return json.dumps(old) == json.dumps(new)


def test_every_fixture_keeps_its_entries_and_gains_those_of_a_new_run():
    today = entries_of(fit(Regression(), steps=1).last_checkpoint)
    assert today["format_version"] == 3 and migrate(today) == today and len(CHECKPOINTS) > 10
    for name in CHECKPOINTS:
        stored, manifest = entries_of(FIXTURES / name), format.read_manifest(FIXTURES / name)
        assert manifest.format_version == stored.pop("format_version"), name
        written = json.loads(json.dumps(manifest.to_json()))
        assert is_within({key: stored[key] for key in stored.keys() - {"reading", "reads_anew"}}, written), name
        assert written.keys() == today.keys() and written["format_version"] == 3, name
        assert written["settings"].keys() == today["settings"].keys(), name
        assert written["config"].keys() == today["config"].keys(), name
        assert Manifest.from_json(migrate(written)).to_json() == manifest.to_json(), name


@pytest.mark.parametrize(
    ("run", "held_norms"), [("format-1/run", None), ("release-0.2/plain", []), ("format-2/mix", ["net.1"])]
)
def test_only_a_run_of_release_0_1_has_yet_to_choose_its_held_norms(run, held_norms):
    assert format.read_manifest(FIXTURES / run / "checkpoints/step-00000003").held_norms == held_norms


@pytest.mark.parametrize(("run", "version"), [("format-1/run", 1), ("format-2/mix", 2)])
def test_inspect_shows_the_version_on_the_disk(run, version, capsys):
    shutil.copytree(FIXTURES / run, "run")
    assert main(["inspect", "run"]) == 0
    assert ["format", "version", str(version)] in [line.split() for line in capsys.readouterr().out.splitlines()]


class Given(at.Supervised):
    def __init__(self, model, loss_fn, arguments=None):
        super().__init__(model, loss_fn)


def as_release_0_1_stored(value):
    if isinstance(value, list):
        return [as_release_0_1_stored(item) for item in value]
    if isinstance(value, str):
        return value.replace(", 'decay_fraction': None", "")
    if not isinstance(value, dict):
        return value
    newer = {"$contents", "indices", "data", "decay_fraction", "held_norms", "ema", "optimizers", "skip_steps"}
    return {key: as_release_0_1_stored(item) for key, item in value.items() if key not in newer}


def test_what_release_0_1_did_not_record_is_no_change_and_all_else_is(capsys):
    def train(start=1.0, **settings):
        arguments = [torch.ones(2), at.Cosine(1.0), functools.partial(max, at.Linear(start)), at.TrainConfig(steps=1)]
        task = supervised(kind=functools.partial(Given, arguments=arguments))
        return fit(task, Subset(PAIRS, [3, 1, 2]), PAIRS, best_metric="val/loss", eval_every=2, **settings)

    checkpoint = train(stop_after=4).last_checkpoint
    older = as_release_0_1_stored(entries_of(checkpoint)) | {"format_version": 1}
    checksum = hashlib.sha256(json.dumps(older, sort_keys=True).encode()).hexdigest()
    (checkpoint / "manifest.json").write_text(json.dumps(older | {"sha256": checksum}))
    for changed in ({"start": 2.0}, {"ema": 0.9}):
        with pytest.raises(at.InputError, match="other settings"):
            train(**changed)
    train()
    train(run_dir="unbroken")
    assert_same_run("run", "unbroken")
    said = capsys.readouterr().err
    assert "warning" not in said and "with a change" not in said
