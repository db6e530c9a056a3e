"""What earlier releases stored opens whole, and continues. Never regenerate a fixture: if one fails, mend the code."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import stored_runs
import torch
from orders import from_tar, plain, point
from toys import Points, Regression, assert_identical, fit, rows, saved, trainer

import accel_train as at
from accel_train.cli import main

FIXTURES = stored_runs.FIXTURES


@pytest.mark.parametrize("name", ["format-1", "format-1-triplane"])
def test_a_format_1_fixture_resumes(name, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")  # its noise is a CPU's
    shutil.copytree(FIXTURES / name / "run", tmp_path / "run")
    assert json.loads((tmp_path / "run/checkpoints/step-00000003/manifest.json").read_text())["format_version"] == 1
    assert_identical(dict(at.load("run").state_dict()), saved("run"))
    if name == "format-1-triplane" and torch.backends.cpu.get_cpu_capability() == "AVX512":
        # The fixture's CPU lacked that. The last bit of a product in NumPy can decide which points a shape gets.
        monkeypatch.setenv("OPENBLAS_CORETYPE", "Haswell")  # which only a new process reads
        subprocess.run([sys.executable, "-m", "accel_train", "train", "run"], check=True)
    else:
        assert main(["train", "run"]) == 0
    assert_ends_as(json.loads((FIXTURES / name / "unbroken.json").read_text()))


def assert_ends_as(expected):
    assert rows() == [pytest.approx(row, rel=1e-4) for row in expected["rows"]]
    for key, tensor in saved("run").items():
        assert tensor.flatten().tolist() == pytest.approx(expected["weights"][key], rel=1e-3, abs=1e-5)


class Counter:
    def __init__(self):
        self.updates = torch.zeros(())

    def state_dict(self):
        return {"updates": self.updates}

    def load_state_dict(self, state):
        self.updates = state["updates"]


class OfFormat2(Regression):
    """Has a helper, and a norm that was frozen by hand."""

    def __init__(self):
        super().__init__(width=3, norm=True)
        self.net[1].requires_grad_(False).eval()
        self.counter = Counter()

    def loss(self, outputs, batch):
        return {"loss": super().loss(outputs, batch), "updates": self.counter.updates}

    def after_update(self):
        self.counter.updates += 1


def train_format_2(name, run_dir, stop=None):
    if name == "stream":
        data, settings = (point(index) for index in range(100)), {}
    else:
        sources = {
            "shards": at.Shards(
                FIXTURES / "format-2/points.tar",
                lambda sample: 1 / 0 if sample["__key__"] == "k2" else from_tar(sample),
            ),
            "weighted": at.Weighted(plain(5), range(5)),
            "buckets": at.Buckets(plain(9), list("abcabcabc")),
        }
        data, settings = at.Mix(sources, same_source=True), {"max_unreadable_samples": 1}
    return fit(OfFormat2(), data, run_dir=run_dir, stop_after=stop, micro_batch_size=3, log_every=2, keep=1, **settings)


@pytest.mark.parametrize("name", ["mix", "stream"])
def test_a_format_2_fixture_resumes(name, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    shutil.copytree(FIXTURES / "format-2" / name, "run")
    manifest = json.loads(Path("run/checkpoints/step-00000003/manifest.json").read_text())
    assert manifest["format_version"] == 2 and {"helpers", "held_norms", "data_state"} <= manifest.keys()
    train_format_2(name, "run")
    assert_ends_as(json.loads((FIXTURES / f"format-2/{name}-unbroken.json").read_text()))


def train_with_phases(run_dir, stop=None):
    head = {"parameters": "net.4", "phase": "head", "optimizer": "SGD", "schedules": {"momentum": 0.5}, "every": 2}
    settings = {"optimizers": {"head": head}, "ema": 0.7, "freeze": ["net.0.weight"], "save_frozen": False, "keep": 1}
    settings |= {"best_metric": "val/loss_ema", "best_mode": "max", "plateau": {"patience": 1}, "patience": 4}
    task = Regression(width=3, dropout=0.2)
    return fit(task, None, Points(4), run_dir=run_dir, stop_after=stop, log_every=2, eval_every=1, **settings)


def test_the_format_2_fixture_with_phases_resumes(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    shutil.copytree(FIXTURES / "format-2/phases", "run")
    manifest = json.loads(Path("run/checkpoints/step-00000003/manifest.json").read_text())
    assert {"optimizers", "phases", "phase_sums", "ema", "progress", "left_out"} <= manifest.keys()
    assert train_with_phases("run").step == 5
    assert_ends_as(json.loads((FIXTURES / "format-2/phases-unbroken.json").read_text()))


@pytest.mark.parametrize("run", stored_runs.STORED)
def test_a_run_of_a_release_goes_on_with_the_same_samples_and_noise(run, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    shutil.copytree(FIXTURES / run, "run")
    assert at.Run("run").step == 3
    name = Path(run).name
    stored_runs.train_on(stored_runs.PROCESSES.get(name, 1), name, "run")
    expected = json.loads((FIXTURES / f"{run}-unbroken.json").read_text())
    assert_ends_as(expected)
    for key, values in expected.get("ema", {}).items():
        assert saved("run", "ema.safetensors")[key].flatten().tolist() == pytest.approx(values, rel=1e-3, abs=1e-5)


def test_an_old_run_on_shards_keeps_its_lanes_when_it_is_taken_again_from_the_start(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    shutil.copytree(FIXTURES / "release-0.2/shards", "run")
    task, data, _ = stored_runs.RUNS["shards"]()
    assert trainer(task, data, steps=8, micro_batch_size=3, log_every=2).replay(2).matches_log
