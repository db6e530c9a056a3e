"""Promises 1 and 4: a resumed run is the unbroken run, and the process count does not matter."""

import argparse
import shutil

import numpy as np
import pytest
import torch
from ranks import on_ranks
from toys import EVERYTHING, Averaged, Points, Regression, assert_identical, assert_same_run, fit, rows, saved, trainer

import accel_train as at


def everything(run_dir, norm=True, **settings):
    settings = {"steps": 9, "batch_size": 20, "micro_batch_size": 4, "log_every": 4, "eval_every": 3} | settings
    task = Averaged(width=300, norm=norm)
    fit(task, Points(170, noisy=True), Points(9, noisy=True), run_dir=run_dir, **EVERYTHING, **settings)


def broken_and_unbroken():
    everything("unbroken")
    for stop, workers in [(1, 0), (2, 2), (5, 1), (None, 0)]:
        everything("broken", stop_after=stop, workers=workers)


@pytest.mark.parametrize("count", [1, 4])
def test_stops_within_an_epoch_leave_no_trace(count):
    on_ranks(count, broken_and_unbroken)
    assert_same_run("broken", "unbroken")
    assert [row["step"] for row in rows("broken") if "train/loss" in row] == [4, 8, 9]


def continue_to(stop):
    everything("moved", norm=False, stop_after=stop)


def test_four_then_three_then_one_process():
    for count, stop in [(4, 3), (3, 6), (1, None)]:
        on_ranks(count, continue_to, stop)
    everything("alone", norm=False)
    torch.testing.assert_close(saved("moved"), saved("alone"), rtol=1e-4, atol=2e-5)
    assert rows("moved") == [pytest.approx(row, rel=1e-4) for row in rows("alone")]


def with_default_micro_batch(run_dir, stop):
    fit(Regression(dropout=0.3), run_dir=run_dir, stop_after=stop)


def test_an_open_micro_batch_size_is_kept_across_process_counts():
    on_ranks(2, with_default_micro_batch, "run", 3)
    with_default_micro_batch("run", None)
    fit(Regression(dropout=0.3), run_dir="alone", micro_batch_size=4)
    torch.testing.assert_close(saved("run"), saved("alone"))


def test_resuming_late_loads_only_the_samples_it_trains_on():
    class Counting(Points):
        loads = 0

        def __getitem__(self, index):
            self.loads += 1
            return super().__getitem__(index)

    task, data = Regression(), Counting()
    at.save_checkpoint("run", task, torch.optim.AdamW(task.parameters()), step=10**9)
    assert list(trainer(task, data, steps=10**9 + 2).steps()) == [10**9 + 1, 10**9 + 2]
    assert data.loads == 16


def test_rows_after_the_checkpoint_are_replaced(tmp_path):
    for name in ("run", "unbroken"):
        fit(Regression(), run_dir=name, log_every=1, save_every=3)
    shutil.rmtree(tmp_path / "run/checkpoints/step-00000006")
    with open("run/metrics.jsonl", "a") as file:
        file.write('{"step": 7, "train/lo')
    fit(Regression(), log_every=1, save_every=3)
    assert_same_run("run", "unbroken")


def test_leaving_the_loop_saves_and_the_same_trainer_goes_on():
    running = trainer(Averaged(), **EVERYTHING)
    for step in running.steps():
        if step == 2:
            break
    assert at.Run("run").step == 2
    suspended = running.steps()
    assert next(suspended) == 3
    running.fit()
    fit(Averaged(), run_dir="unbroken", **EVERYTHING)
    assert_same_run("run", "unbroken")


def leave_on_one_rank():
    running = trainer(Regression())
    for step in running.steps():
        if step == 2 and running.accelerator.process_index == 1:
            break
    return at.Run("run").step


def test_one_process_leaving_the_loop_stops_all():
    assert on_ranks(2, leave_on_one_rank) == [2, 2]


class Stateful(Regression):
    def __init__(self):
        super().__init__()
        self.state = {"calls": 0, 3: (np.arange(2), torch.zeros(2))}

    def predict(self, batch):
        self.state["calls"] += 1
        return super().predict(batch) * self.state["calls"]

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


def test_extra_state_is_carried_over():
    fit(Stateful(), stop_after=2)
    fit(task := Stateful())
    fit(Stateful(), run_dir="unbroken")
    assert_same_run("run", "unbroken")
    assert task.state["calls"] == 6 and task.state[3][0].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"lr": 0.01}, "lr: 0.05 -> 0.01"),
        ({"steps": 9}, "steps: 6 -> 9"),
        ({"seed": 1}, "seed"),
        ({"micro_batch_size": 2}, "micro_batch_size: 8 -> 2"),
        ({"precision": "bf16"}, "precision"),
        ({"freeze": "net.0"}, "freeze"),
        ({"optimizer": "SGD"}, "optimizer"),
        ({"optimizer": {"class_path": "AdamW", "init_args": {"eps": 0.1}}}, "optimizer.eps"),
        ({"data": Points(24)}, "train_data.length: 23 -> 24"),
        ({"task": Regression(dropout=0.5)}, "task.dropout: 0.0 -> 0.5"),
    ],
)
def test_changed_mathematics_needs_permission(change, named):
    fit(Regression(), stop_after=2)
    with pytest.raises(ValueError, match=f"{named}.*allow_changes"):
        fit(**{"task": Regression()} | change)
    with pytest.raises(ValueError, match=named):
        fit(**{"task": Regression(), "allow_changes": ["clip_norm"]} | change)
    assert fit(**{"task": Regression(), "allow_changes": True} | change).step == change.get("steps", 6)


def test_an_allowed_change_takes_effect():
    fit(Regression())
    before = saved("run")
    fit(Regression(), steps=8, lr=0.0, allow_changes=["steps", "lr"])
    assert at.Run("run").step == 8
    assert_identical(saved("run"), before)


def test_intervals_and_workers_may_change():
    fit(Regression(), stop_after=2)
    assert fit(Regression(), val_data=Points(), workers=1, log_every=1, eval_every=2, save_every=1, keep=1).step == 6


def test_a_finished_run_says_so_and_changes_nothing(tmp_path, capsys):
    def files():
        paths = (path for path in tmp_path.rglob("*") if path.name != ".accel_train.lock")  # which locking touches
        return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}

    fit(Regression())
    before, task = files(), Regression()
    fit(task, log_every=2)
    assert files() == before and "is finished" in capsys.readouterr().err
    assert_identical(dict(task.state_dict()), saved("run"))


@pytest.mark.parametrize("name", ["config.yaml", "checkpoints/notes.txt"])
def test_a_foreign_folder_is_left_alone(tmp_path, name):
    (tmp_path / "run" / name).parent.mkdir(parents=True)
    (tmp_path / "run" / name).write_text("mine")
    with pytest.raises(ValueError, match="not a run"):
        fit(Regression())
    assert [path.read_text() for path in (tmp_path / "run").rglob("*") if path.is_file()] == ["mine"]


def test_a_new_run_on_the_same_task_thaws_only_what_the_last_config_froze():
    task = Averaged()
    fit(task, freeze="net.1", **EVERYTHING)
    fit(task, run_dir="next", **EVERYTHING)
    assert [int(net[1].num_batches_tracked) for net in (task.net, task.average)] == [6, 6]
    assert task.net[1].weight.requires_grad and not task.average[1].weight.requires_grad


class Configured(Regression):
    def __init__(self, settings):
        super().__init__()


@pytest.mark.parametrize(
    "make", [lambda p: argparse.Namespace(p=p), lambda p: torch.nn.CrossEntropyLoss(label_smoothing=p)]
)
def test_a_change_inside_an_argument_is_noticed(make):
    for stop in (1, 2):
        fit(Configured(make(0.1)), stop_after=stop)
    with pytest.raises(ValueError, match=r"task\.settings"):
        fit(Configured(make(0.2)))
