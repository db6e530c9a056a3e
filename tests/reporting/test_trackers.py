"""The real W&B client, offline, with its files read back; and TensorBoard."""

import json
import os
import shutil
import signal
import struct
from pathlib import Path

import pytest
import torch
import yaml
from ranks import Job, on_ranks
from toys import Points, Regression, fit, rows, trainer

import accel_train as at
from accel_train.cli import main
from accel_train.config.files import bundled


def records(path):
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, pending = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (room := 32768 - position % 32768) < 7:
            position += room
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        pending += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def offline_runs(folder="."):
    """Each offline file's records by kind, oldest first."""
    runs = []
    for path in sorted(Path(folder).rglob("offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns):
        runs.append({})
        for record in records(path):
            kind = record.WhichOneof("record_type")
            runs[-1].setdefault(kind, []).append(getattr(record, kind))
    return runs


@pytest.fixture
def wandb(monkeypatch):
    """The client in this process, which spares a test its import. `teardown` makes it read the environment anew."""
    import wandb

    monkeypatch.setenv("WANDB_CONSOLE", "off")
    yield wandb
    wandb.teardown()


class Showy(Regression):
    def evaluate(self, batch):
        return {"error": (self.predict(batch) - batch["y"]).abs().mean(1)}

    def preview(self, batch):
        return {"picture": torch.rand(8, 8), "shape": at.Mesh(torch.eye(3), [[0, 1, 2]])}


def tracked(**settings):
    fit(Showy(), val_data=Points(5), log_every=2, **{"wandb": True} | settings)


def tracked_fully():
    os.environ |= {"WANDB_PROJECT": "from-the-environment", "WANDB_API_KEY": "5ec2e7" * 6 + "abcd"}
    tracked(wandb={"tags": ["a"], "upload_best": True}, eval_every=3, best_metric="val/error", best_mode="min")


def test_one_run_for_two_processes_with_everything_in_it():
    on_ranks(2, tracked_fully)
    [run] = offline_runs()
    start, history = run["run"][0], [values(row.item) for row in run["history"]]
    assert (start.project, list(start.tags)) == ("from-the-environment", ["a"])
    assert values(start.config.update)["micro_batch_size"] == 4
    logged = [(r["step"], r["samples"], r["epoch"], r["train/loss"]) for r in history if "train/loss" in r]
    assert logged == [
        (r["step"], r["train/samples"], r["train/epoch"], r["train/loss"]) for r in rows() if "train/loss" in r
    ]
    assert [metric.step_metric for metric in run["metric"] if metric.glob_name == "*"] == ["step"]
    kinds = [history[-1][f"val/{name}._type"] for name in ("picture", "shape", "per_sample")]
    assert kinds == ["image-file", "object3D-file", "table-file"] and history[-1]["val/per_sample.nrows"] == 5
    summary = {key: value for record in run["summary"] for key, value in values(record.update).items()}
    errors = [row["val/error"] for row in rows() if "val/error" in row]
    assert [summary[f"{end}/val/error"] for end in ("best", "min", "max")] == [min(errors), min(errors), max(errors)]
    assert [a.manifest.contents[0].path for a in run["artifact"] if a.type == "model"] == ["model.safetensors"]
    assert not [path for path in Path().rglob("*") if path.is_file() and b"5ec2e75ec2e7" in path.read_bytes()]


def test_a_resumed_job_continues_the_run_and_keeps_replayed_steps(wandb):
    tracked(save_every=2, stop_after=4)
    shutil.rmtree("run/checkpoints/step-00000004")
    tracked()
    wandb.teardown()
    runs = offline_runs()
    assert len({run["run"][0].run_id for run in runs}) == 1
    steps = [[row["step"] for h in run["history"] if "train/loss" in (row := values(h.item))] for run in runs]
    assert steps == [[2, 4], [4, 6]]


def without_a_key():
    from accel_train.reporting import trackers

    os.environ |= {"HOME": os.getcwd(), "NETRC": "absent"}
    for name in ("WANDB_MODE", "WANDB_API_KEY"):
        os.environ.pop(name, None)
    assert not trackers._has_credentials()  # or the next line would go online
    tracked()


def test_with_no_key_it_goes_offline_and_says_so():
    job = Job(without_a_key)
    job.results()
    assert "no API key was found" in job.output and len(offline_runs()) == 1


def with_no_server():
    """The client's refusal is staged, so that nothing goes online."""
    import wandb

    from accel_train.reporting import trackers

    init = wandb.init

    def only_offline(**arguments):
        if arguments["mode"] != "offline":
            raise wandb.errors.CommError("no route")
        return init(**arguments)

    wandb.setup()
    del os.environ["WANDB_MODE"]
    wandb.init, trackers._has_credentials = only_offline, lambda: True
    tracked()


def test_if_it_cannot_start_online_it_goes_offline_and_says_so():
    job = Job(with_no_server)
    job.results()
    assert "could not start online (no route)" in job.output and len(offline_runs()[0]["history"]) >= 3


def stopped_by_a_signal():
    for step in trainer(Regression(), wandb=True).steps():
        if step == 2:
            os.kill(os.getpid(), signal.SIGTERM)


def test_a_run_that_a_signal_stops_is_preempted_and_one_that_ends_is_finished(wandb):
    assert Job(stopped_by_a_signal).exit_codes() == [128 + signal.SIGTERM]
    fit(Regression(), wandb=True)
    wandb.teardown()
    assert [("preempting" in run, run["exit"][0].exit_code) for run in offline_runs()] == [(True, 1), (False, 0)]


def test_a_failure_of_wandb_never_ends_training(wandb, capsys):
    tracked(run_dir="never-started", wandb="a/name?that:is#refused")
    for step in trainer(Regression(), wandb=True, log_every=1).steps():
        if step == 2:
            wandb.setup().most_recent_active_run.finish()
    said = capsys.readouterr().err
    assert "W&B could not start" in said and said.count("W&B failed to log") == 1
    assert at.Run("never-started").step == at.Run("run").step == 6


def test_each_trial_of_a_sweep_has_its_own_folder(wandb, monkeypatch):
    sweep = yaml.safe_load(bundled()["sweep/quickstart"].read_text())
    config = {"task": "toys.Regression", "train_data": "toys.Points", "steps": 1, "run_dir": "run"}
    Path("c.yaml").write_text(json.dumps(config | {"lr": {"class_path": "Cosine", "init_args": {"start": 1}}}))
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    for trial, value in (("aaa", 0.25), ("bbb", 0.5)):
        monkeypatch.setenv("WANDB_RUN_ID", trial)
        assert main(["train", "c.yaml", "--wandb=true", *(f"--{key}={value}" for key in sweep["parameters"])]) == 0
        wandb.teardown()
        assert rows(f"run-sweep/{trial}")[0]["train/lr"] == value
        assert offline_runs(f"run-sweep/{trial}")[0]["run"][0].run_id == trial


def with_own_tracker():
    from accelerate import Accelerator

    accelerator = Accelerator(log_with="wandb")
    accelerator.init_trackers("mine")
    fit(Regression(), accelerator=accelerator)
    accelerator.end_training()


def test_trackers_on_the_users_accelerator_get_the_numbers():
    Job(with_own_tracker).results()
    assert values(offline_runs()[0]["history"][0].item)["train/loss"] == rows()[0]["train/loss"]


def test_tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    tracked(wandb=False, tensorboard=True)
    events = EventAccumulator("run/tensorboard").Reload()
    expected = [(row["step"], pytest.approx(row["train/loss"])) for row in rows() if "train/loss" in row]
    assert [(event.step, event.value) for event in events.Scalars("train/loss")] == expected
    assert events.Tags()["images"] == ["val/picture"]
