"""The real W&B client, offline, with its files read back; and TensorBoard."""

import argparse
import inspect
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
from accel_train.config.settings import WandbOptions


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
        if kind in (1, 4) and position <= len(data):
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
    axes = {metric.name: metric.step_metric for metric in run["metric"]}
    assert axes["train/loss"] == axes["val/error"] == "step"
    kinds = [history[-1][f"val/{name}._type"] for name in ("picture", "shape", "per_sample")]
    assert kinds == ["image-file", "object3D-file", "table-file"] and history[-1]["val/per_sample.nrows"] == 5
    summary = {key: value for record in run["summary"] for key, value in values(record.update).items()}
    errors = [row["val/error"] for row in rows() if "val/error" in row]
    assert [summary[f"{end}/val/error"] for end in ("best", "min", "max")] == [min(errors), min(errors), max(errors)]
    assert [a.manifest.contents[0].path for a in run["artifact"] if a.type == "model"] == ["model.safetensors"]
    assert not [path for path in Path().rglob("*") if path.is_file() and b"5ec2e75ec2e7" in path.read_bytes()]


def charted(runs, key):
    return [(row["step"], row[key]) for run in runs for h in run.get("history", ()) if key in (row := values(h.item))]


def recorded(key):
    return [(row["step"], row[key]) for row in rows() if key in row]


def until_killed(ballast, is_killed):
    import wandb

    running = trainer(Showy(), val_data=Points(5), log_every=1, eval_every=2, save_every=3, wandb=True)
    for step in running.steps():
        wandb.log({"ballast": "x" * ballast}, step=step)
        if step == 5 and is_killed:
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.parametrize("ballast", [1, 20_000])  # which has the client write out none of its rows, or some
def test_after_a_kill_each_step_is_charted_once_and_no_row_takes_anothers_place(ballast):
    assert Job(until_killed, ballast, True).exit_codes() == [-signal.SIGKILL]
    Job(until_killed, ballast, False).results()
    runs = offline_runs()
    assert len({file.name for file in Path().rglob("*.wandb")}) == 1 and runs[1]["run"][0].resume
    for key in ("train/loss", "val/error"):
        assert charted(runs, key) == recorded(key)
    own_steps = [row.step.num for run in runs for row in run.get("history", ())]
    assert own_steps == sorted(set(own_steps))


@pytest.mark.parametrize("changes", [{}, {"lr": 0.01, "allow_changes": True}])
def test_repeated_steps_are_left_out_unless_they_differ_which_makes_a_new_run(wandb, changes):
    tracked(save_every=2, stop_after=4)
    shutil.rmtree("run/checkpoints/step-00000004")
    tracked(**changes)
    wandb.teardown()
    runs = offline_runs()
    last_id = Path("run/wandb-id").read_text().strip()
    same = [run for run in runs if run["run"][0].run_id == last_id]
    assert len(same) == (1 if changes else 2) and charted(same, "train/loss") == recorded("train/loss")


def test_the_users_calls_arguments_and_media_reach_the_run(wandb):
    from matplotlib.figure import Figure

    class Talking(Regression):
        def loss(self, outputs, batch):
            wandb.run.summary["seen"] = True  # from the first step on
            return super().loss(outputs, batch)

    data = torch.utils.data.Subset(Points(), range(20))
    data.access_token, data.root = "5ec2e7", Path("/data")
    options = {"config": argparse.Namespace(dataset="v2"), "notes": "a note", "job_type": "trial"}
    options["settings"] = wandb.Settings(host="mine")
    running = trainer(Talking(), data, Points(3), wandb=options, log_every=1, steps=3)
    for step in running.steps():
        wandb.log({"mine": -step}, step=step)
        if step == 1:
            wandb.watch(running.task.net, log="gradients", log_freq=1)
            wandb.log_artifact("run/config.yaml", name="settings")
            media = {
                "picture": torch.rand(3, 8, 8),
                "mesh": at.Mesh(torch.eye(3), [[0, 1, 2]]),
                "figure": Figure((1, 1)),
            }
            running.log(media | {"text": "a cat", "histogram": wandb.Histogram([1, 2]), "number": 2})
    assert wandb.run is None
    wandb.teardown()
    [run] = offline_runs()
    start, history = run["run"][0], [values(row.item) for row in run["history"]]
    assert (start.notes, start.job_type, start.host) == ("a note", "trial", "mine")
    config = values(start.config.update) | {k: v for each in run["config"] for k, v in values(each.update).items()}
    inner = {"0": {"class": "Points", "length": 23, "noisy": False}}
    assert config["train_data"] == {"class": "Subset", "length": 20, "root": "/data", "datasets": inner}
    assert (config["dataset"], config["val_data"]["length"], config["steps"]) == ("v2", 3, 3)
    assert [(row["_step"], row["mine"]) for row in history if "mine" in row] == [(n, -n) for n in (1, 2, 3)]
    assert charted([run], "train/loss") == recorded("train/loss")
    [first] = (row for row in history if "text" in row)
    kinds = [first[f"{name}._type"] for name in ("picture", "figure", "mesh", "histogram")]
    assert kinds == ["image-file", "image-file", "object3D-file", "histogram"] and first["text"] == "a cat"
    assert any(key.startswith("gradients/") for row in history for key in row)
    assert "settings" in [artifact.name for artifact in run["artifact"]]
    assert Path("run/previews/step-00000001-log-text.txt").read_text() == "a cat"


def test_every_argument_of_init_is_an_option(wandb):
    assert inspect.signature(wandb.init).parameters.keys() <= vars(WandbOptions()).keys()


def test_the_users_open_run_gets_the_log_and_stays_open(wandb):
    with wandb.init(project="mine", config={"lr": "theirs"}) as mine:
        tracked(stop_after=4)
        tracked()
        assert wandb.run is mine and (mine.config["lr"], mine.config["steps"]) == ("theirs", 6)
        mine.log({"afterwards": 1})
    wandb.teardown()
    [run] = offline_runs()
    assert charted([run], "train/loss") == recorded("train/loss") and "afterwards" in values(run["history"][-1].item)


def test_a_mistake_in_the_first_step_leaves_the_folder_usable(wandb):
    with pytest.raises(RuntimeError, match="unreadable"):
        fit(Regression(), Points(broken=list(range(23))), wandb=True)
    assert wandb.run is None and fit(Regression()).step == 6


def without_a_key():
    from accel_train.reporting import wandb_run

    os.environ |= {"HOME": os.getcwd(), "NETRC": "absent"}
    for name in ("WANDB_MODE", "WANDB_API_KEY"):
        os.environ.pop(name, None)
    assert not wandb_run._has_credentials()  # or the next line would go online
    tracked()


def test_with_no_key_it_goes_offline_and_says_so():
    job = Job(without_a_key)
    job.results()
    assert "no API key was found" in job.output and len(offline_runs()) == 1


def with_no_server():
    """The client's refusal is staged, so that nothing goes online."""
    import wandb

    from accel_train.reporting import wandb_run

    init = wandb.init

    def only_offline(**arguments):
        if arguments["mode"] != "offline":
            raise wandb.errors.CommError("no route")
        return init(**arguments)

    wandb.setup()
    del os.environ["WANDB_MODE"]
    wandb.init, wandb_run._has_credentials = only_offline, lambda: True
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


def with_own_tracker(is_asked_for):
    from accelerate import Accelerator

    accelerator = Accelerator(log_with="wandb")
    accelerator.init_trackers("mine")
    fit(Regression(), accelerator=accelerator, wandb=is_asked_for)
    accelerator.end_training()


@pytest.mark.parametrize("is_asked_for", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_trackers_on_the_users_accelerator_get_the_numbers_once(is_asked_for):
    Job(with_own_tracker, is_asked_for).results()
    assert charted(offline_runs(), "train/loss") == recorded("train/loss")


def test_tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    tracked(wandb=False, tensorboard=True)
    events = EventAccumulator("run/tensorboard").Reload()
    expected = [(row["step"], pytest.approx(row["train/loss"])) for row in rows() if "train/loss" in row]
    assert [(event.step, event.value) for event in events.Scalars("train/loss")] == expected
    assert events.Tags()["images"] == ["val/picture"]
