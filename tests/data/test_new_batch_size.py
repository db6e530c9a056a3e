"""A run goes on with another batch size: its data, noise, counts and schedules go on from what it has really seen."""

import itertools
import math
from collections import Counter

import pytest
import torch
from orders import ORDERS, Seeing, plain, point, seen, write_files
from plain import logged
from toys import Points, Regression, assert_same_run, fit, rows, trainer

import accel_train as at

CHANGES = [(3, 11), (8, 4), (10, 14)]  # up to which step, and the batch size
SIZES = 3 * [11] + 5 * [4] + 2 * [14]


def seen_with_changes(make):
    return [
        index
        for stop, size in CHANGES
        for index in seen(make(), steps=10, stop_after=stop, batch_size=size, allow_changes=True)
    ]


class Counting:
    def __iter__(self):
        return map(point, range(30))


@pytest.mark.parametrize("make", [lambda: plain(23), Counting, ORDERS["weighted"], ORDERS["tar"]])
def test_the_samples_go_on_as_if_nothing_had_changed(make):
    write_files()
    assert seen_with_changes(make) == seen(make(), run_dir="unbroken", steps=8, batch_size=11)[: sum(SIZES)]


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("buckets", [range(n, 40, 3) for n in range(3)]),
        ("mixed shards", [range(37), range(100, 121), range(1000, 1005)]),
        ("same source", [range(37), *(range(1000 + n, 1040, 3) for n in range(3))]),
    ],
)
def test_each_source_and_bucket_goes_on_in_its_own_epoch(name, parts):
    def make():
        buckets = at.Buckets(plain(40, 0 if name == "buckets" else 1000), [index % 3 for index in range(40)])
        if name == "mixed shards":
            return at.Mix({"tar": ORDERS["tar"](), "rows": ORDERS["parquet"](), "a": plain(5, 1000)})
        return buckets if name == "buckets" else at.Mix({"tar": ORDERS["tar"](), "b": buckets}, same_source=True)

    write_files()
    drawn = seen_with_changes(make)
    for start, stop in itertools.pairwise([0, *itertools.accumulate(SIZES)]):
        counts = Counter(drawn[:stop])
        assert all(max(counts[i] for i in part) - min(counts[i] for i in part) <= 1 for part in parts)
        assert name == "mixed shards" or any(set(drawn[start:stop]) <= set(part) for part in parts)
    if name != "buckets":
        assert logged("train/epoch/tar")[10] == sum(index < 37 for index in drawn) / 37


class Drawing(Seeing):
    def predict(self, batch):
        self.seen.append([torch.rand(()).item(), *batch["x"][:, 3].tolist()])
        return self.net(batch["x"])


def test_no_noise_comes_twice():
    noise = []
    for stop, size, micro in [(4, 8, 2), (7, 4, 4), (9, 4, 1), (12, 4, 4)]:
        settings = {"stop_after": stop, "batch_size": size, "micro_batch_size": micro, "allow_changes": True}
        fit(task := Drawing(), plain(5), steps=12, **settings)
        noise += [value for drawn in task.seen for value in drawn]
    assert len(set(noise)) == len(noise) == (16 + 3 + 8 + 3) + 64


def test_epochs_samples_intervals_and_schedules_count_what_was_seen(capsys):
    def train(run_dir, stops):
        for stop, size in stops:
            schedules = {"own": lambda step, total: list(range(total))[step]}
            settings = {"lr": at.Cosine(1.0, warmup_epochs=2), "schedules": schedules, "eval_every_epochs": 1}
            settings |= {"stop_after": stop, "batch_size": size, "allow_changes": ["batch_size", "micro_batch_size"]}
            fit(Regression(), Points(16), Points(2), run_dir=run_dir, epochs=4, log_every=1, **settings)

    train("run", [(5, 4), (7, 8), (None, 2)])
    assert "21 steps, 4 epochs" in capsys.readouterr().err
    after = list(itertools.accumulate(5 * [4] + 2 * [8] + 14 * [2]))
    before = [0, *after[:-1]]
    assert list(logged("train/samples").values()) == after
    assert list(logged("train/epoch").values()) == [samples / 16 for samples in after]
    assert list(logged("val/loss")) == [4, 7, 13, 21]
    wanted = [n / 32 if n < 32 else (1 + math.cos(math.pi * (n - 32) / 32)) / 2 for n in before]
    assert list(logged("train/lr").values()) == pytest.approx(wanted)
    assert list(logged("train/own").values()) == [samples // 4 for samples in before]
    train("resumed", [(5, 4), (6, 8), (7, 8), (9, 2), (None, 2)])
    assert_same_run("resumed", "run")


def test_in_a_run_of_steps_only_a_warm_up_in_epochs_goes_by_samples():
    for stop, size in [(2, 4), (5, 8), (None, 2)]:
        settings = {"stop_after": stop, "batch_size": size, "allow_changes": True, "log_every": 1}
        fit(Regression(), Points(24), steps=8, lr=at.Linear(1.0, warmup_epochs=1), **settings)
    assert list(logged("train/lr").values()) == pytest.approx([0, 4 / 24, 8 / 24, 16 / 24, 1, 0.75, 0.5, 0.25])


@pytest.mark.slow
def test_replay_and_branch_take_each_step_at_the_size_that_it_had():
    def at_size(size, **settings):
        settings |= {"epochs": 2, "batch_size": size, "log_every": 1, "keep": 1, "allow_changes": True}
        return trainer(Seeing(dropout=0.2), ORDERS["tar"](), lr=at.Cosine(0.1), **settings)

    write_files()
    batches = []
    for stop, size in [(2, 11), (5, 4), (None, 14)]:
        (running := at_size(size, stop_after=stop)).fit()
        batches += running.task.seen
    for step in (2, 4, 8):
        replayed = at_size(14).replay(step)
        assert [name.rpartition(" k")[2] for name in replayed.samples] == list(map(str, batches[step - 1]))
        assert replayed.matches_log
    assert_same_run(at_size(14).branch("late", 7).fit().run_dir, "run")
    at_size(14).branch("early", 3, batch_size=4, stop_after=5).fit()
    assert rows("early") == rows()[:5]
    assert at_size(14).branch("wider", 3).fit().metrics["train/samples"] == 2 * 11 + 4 + 4 * 14
