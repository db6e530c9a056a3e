"""Weighted, Mix and Buckets, the promises for every order, and what a dataset may ask to be told."""

import json
import random
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from orders import ORDERS, Generated, Seeing, indices, plain, point, seen, write_files
from ranks import on_ranks
from torch.utils.data import Subset, default_collate
from toys import Points, Regression, assert_same_run, fit, rows, saved

import accel_train as at
from accel_train.cli import main

SETTINGS = {"steps": 9, "batch_size": 11, "micro_batch_size": 3, "log_every": 2, "eval_every": 4, "eval_batch_size": 4}
COUNTS = {"mix": 28, "mixed shards": 63, "same source": 77}


def train(name, run_dir, **settings):
    task = Seeing(dropout=0.2)
    fit(task, ORDERS[name](), ORDERS[name](), run_dir=run_dir, **SETTINGS, **settings)
    return task.seen


def train_each():
    return {name: train(name, f"three-{name}") for name in ORDERS}


@pytest.mark.parametrize("name", ORDERS)
def test_a_resumed_run_ends_with_the_same_bits(name):
    write_files()
    unbroken = train(name, "unbroken")
    most = 2 if name in ("mixed shards", "same source") else 0  # forks are slow, and these two hold each kind of file
    pieces = [train(name, "run", stop_after=stop, workers=workers) for stop, workers in [(2, 0), (5, most), (None, 0)]]
    assert [batch for piece in pieces for batch in piece] == unbroken
    assert_same_run("run", "unbroken")
    manifest = json.loads((at.Run("run").last_checkpoint / "manifest.json").read_text())
    assert manifest["format_version"] == 3 and manifest["data_state"]["stretches"] == [[9, 11, 3]]
    assert (rows()[-1]["val/count"], rows()[-1]["val/in_order"]) == (COUNTS.get(name, len(ORDERS[name]())), 1)


@pytest.mark.parametrize("name", ORDERS)
def test_the_batches_do_not_depend_on_the_micro_batch_size(name):
    write_files()
    whole, split = (
        seen(ORDERS[name](), run_dir=f"run-{size}", steps=4, batch_size=11, micro_batch_size=size) for size in (None, 3)
    )
    assert whole == split


@pytest.mark.slow
def test_three_processes_see_the_same_samples_and_score_each_once():
    write_files()
    by_rank = on_ranks(3, train_each)
    for name in ORDERS:
        alone = train(name, f"one-{name}")
        assert sorted(batch for rank in by_rank for batch in rank[name]) == sorted(alone)
        torch.testing.assert_close(saved(f"three-{name}"), saved(f"one-{name}"), rtol=1e-4, atol=1e-5)
        assert rows(f"three-{name}") == [pytest.approx(row, rel=1e-4) for row in rows(f"one-{name}")]


FIRST_INDICES = {
    "weighted": [8, 17, 8, 16, 16, 16, 21, 17, 12, 20, 22, 17, 19, 17, 22, 22, 13, 7, 7, 21],
    "classes": [0, 5, 0, 2, 0, 2, 16, 4, 0, 15, 22, 3, 12, 5, 22, 20, 0, 0, 0, 15],
    "buckets": [2, 26, 5, 8, 38, 29, 14, 17, 19, 4, 1, 34, 13, 37, 28, 25, 17, 8, 26, 20],
    "mix": [20, 3, 24, 1, 10, 24, 0, 25, 24, 4, 27, 19, 15, 2, 12, 20, 21, 1, 27, 18],
    "tar": [4, 2, 32, 30, 14, 12, 16, 21, 7, 29, 33, 3, 10, 19, 11, 15, 20, 16, 9, 10],
    "parquet": [3, 8, 11, 7, 12, 17, 14, 15, 9, 6, 10, 5, 20, 19, 18, 13, 6, 2, 1, 7],
    "mixed shards": [26, 37, 17, 46, 4, 52, 28, 61, 11, 16, 47, 20, 56, 29, 0, 59, 12, 33, 38, 31],
    "same source": [26, 17, 11, 16, 8, 3, 36, 0, 44, 53, 41, 65, 68, 74, 50, 56, 39, 60, 72, 57],
}


@pytest.mark.parametrize("name", ORDERS)
def test_each_order_is_part_of_the_format(name):
    """Stored runs continue from these numbers. Never change them."""
    write_files()
    dataset = ORDERS[name]()
    assert indices(dataset, 0, 16) + indices(dataset, 8 * 10**9, 8 * 10**9 + 4) == FIRST_INDICES[name]


@pytest.mark.parametrize("name", ORDERS)
def test_any_stretch_is_the_same_however_it_is_entered(name):
    write_files()
    chooser, dataset = random.Random(0), ORDERS[name]()
    every = indices(dataset, 0, 300)
    assert every != indices(dataset, 0, 300, seed=1)
    for _ in range(8):
        start, stop = sorted(chooser.sample(range(300), 2))
        assert indices(dataset, start, stop) == every[start:stop]


def assert_frequencies(drawn, chances):
    counts = np.bincount(drawn, minlength=len(chances))
    expected = len(drawn) * np.asarray(chances) / np.sum(chances)
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 5 * np.sqrt(expected)).all()


def test_samples_come_up_by_their_weight():
    weights = [float(index % 7 * (index % 300 < 150)) for index in range(700)]
    assert_frequencies(drawn := indices(at.Weighted(plain(700), weights), 0, 200_000), weights)
    for form in (np.array, torch.tensor):
        assert indices(at.Weighted(plain(700), form(weights)), 0, 2000) == drawn[:2000]


def test_classes_come_up_equally_often_and_weights_apply_within_them():
    data = plain(6)
    data.targets = ["cat", "cat", "cat", "dog", "dog", "eel"]
    assert_frequencies(indices(at.Weighted(data, classes="targets"), 0, 60_000), [2, 2, 2, 3, 3, 6])
    assert_frequencies(indices(at.Weighted(data, [1, 1, 4, 0, 9, 1], classes="targets"), 0, 60_000), [1, 1, 4, 0, 6, 6])
    assert_frequencies(indices(at.Weighted(Subset(data, [5, 0, 1]), classes="targets"), 0, 60_000), [2, 1, 1])


def test_a_hugging_face_column_gives_the_classes():
    import datasets

    table = datasets.Dataset.from_list([point(index) | {"label": int(index == 19)} for index in range(20)])
    drawn = seen(at.Weighted(table.with_format("torch"), classes="label"), steps=25)
    assert 70 < drawn.count(19) < 130


def test_a_mix_keeps_its_shares_after_any_step_and_each_source_walks_its_epochs():
    chooser = random.Random(0)
    for _ in range(30):
        lengths = {f"s{n}": chooser.randint(1, 30) for n in range(chooser.randint(1, 6))}
        weights = {name: chooser.choice([0, 1e-3, 1, chooser.random()]) for name in lengths} | {"s0": 0.3}
        same_source, size = chooser.random() < 0.5, chooser.randint(1, 9)
        mix = at.Mix(
            {name: [(name, i) for i in range(n)] for name, n in lengths.items()}, weights, same_source=same_source
        )
        drawn = [mix[index] for index in indices(mix, 0, 60 * size, batch_size=size)]
        for step in range(1, 61):
            assert not same_source or len({name for name, _ in drawn[(step - 1) * size : step * size]}) == 1
            counts, unit = Counter(name for name, _ in drawn[: step * size]), size if same_source else 1
            for name, weight in weights.items():
                assert abs(counts[name] - step * size * weight / sum(weights.values())) <= len(lengths) * unit
                own = Counter(index for source, index in drawn[: step * size] if source == name)
                assert max(own.values(), default=0) - min(own[index] for index in range(lengths[name])) <= 1


def test_a_mix_logs_each_sources_epochs_and_names_the_source_of_a_bad_sample():
    mix = at.Mix({"few": Points(4), "many": Points(40)}, {"few": 1, "many": 1}, length=16)
    metrics = fit(Regression(), mix, epochs=3).metrics
    assert [metrics[f"train/{key}"] for key in ("epoch", "epoch/few", "epoch/many")] == [3, 6, 0.6]
    with pytest.raises(RuntimeError, match=r"sample 6 \(many: point-2\): KeyError"):
        fit(Regression(), at.Mix({"few": Points(4), "many": Points(8, broken=[2])}), run_dir="broken")


class Tagged(Generated):
    def collate(self, samples):
        return default_collate(samples) | {"index": [self.first] * len(samples)}


def test_sources_that_differ_in_form_need_same_source():
    sources = {"a": Tagged(5, first=100), "b": Tagged(5, first=200), "c": plain(5)}
    with pytest.raises(ValueError, match="same_source"):
        fit(Regression(), at.Mix(sources))
    assert set(seen(at.Mix(sources, same_source=True))) == {100, 200, 0, 1, 2, 3, 4}


def test_a_step_has_one_bucket_and_buckets_come_up_by_size():
    keys = [(4, 3)] * 3000 + [(1, 1)] * 1500 + [(16, 9)] * 5
    random.Random(0).shuffle(keys)
    drawn = indices(at.Buckets(plain(len(keys)), keys), 0, 8 * len(keys))
    steps = [{keys[index] for index in drawn[start : start + 8]} for start in range(0, len(drawn), 8)]
    assert all(len(step) == 1 for step in steps)
    counts = Counter(step.pop() for step in steps)
    assert all(abs(counts[key] - size) <= 2 for key, size in Counter(keys).items())
    square = [index for index in drawn if keys[index] == (1, 1)]
    assert sorted(square[:1500]) == [index for index, key in enumerate(keys) if key == (1, 1)]


def test_evaluation_keeps_buckets_apart():
    ragged = [torch.ones(1 + index % 3) * index for index in range(10)]
    task = Regression()
    task.evaluate = lambda batch: {"value": batch[:, 0]}
    task.summarize = lambda rows: {"in_order": rows["value"].tolist() == list(range(10))}
    assert fit(task, val_data=at.Buckets(ragged, list(map(len, ragged)))).metrics["val/in_order"] == 1


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda changed: at.Weighted(plain(4), [1, 1, 1, 1 + changed]), "train_data.weights differ"),
        (lambda changed: at.Weighted(plain(4), classes=[0, 1, 1, changed]), "train_data.classes differ"),
        (lambda changed: at.Buckets(plain(4), ["a", "b", "b", "ab"[changed]]), "train_data.keys differ"),
        (lambda changed: at.Mix({"a": plain(2), "b": plain(2)}, {"a": 1, "b": 1 + changed}), r"weights\.a: 0\.5"),
        (lambda changed: at.Mix({"a": plain(2)}, same_source=bool(changed)), "same_source"),
        (lambda changed: at.Mix({"a": at.Weighted(plain(2), [1, 1 + changed])}), r"a\.weights differ"),
        (lambda changed: at.Weighted(plain(2), [1, 2]) if changed else plain(2), "shuffle.*Weighted"),
    ],
)
def test_a_resume_notices_another_order(make, named):
    fit(Regression(), make(0), stop_after=1)
    fit(Regression(), make(0), stop_after=2)
    with pytest.raises(ValueError, match=named):
        fit(Regression(), make(1))
    assert fit(Regression(), make(1), allow_changes=["train_data"]).step == 6


YAML = """
task: orders.Seeing
train_data:
  class_path: Mix
  init_args:
    weights: {files: 2, points: 1}
    datasets:
      files: {class_path: Shards, init_args: {urls: "data/part-{000..003}.tar", transform: orders.from_tar}}
      points:
        class_path: Weighted
        init_args: {dataset: {class_path: orders.Generated, init_args: {length: 3}}, weights: [1, 2, 3]}
val_data:
  class_path: Buckets
  init_args: {dataset: {class_path: orders.Generated, init_args: {length: 4}}, keys: [a, b, a, b]}
run_dir: run
steps: 6
"""


def test_they_work_in_a_config_file(capsys):
    write_files()
    Path("c.yaml").write_text(YAML)
    assert main(["train", "c.yaml", "--run_dir", "unbroken"]) == main(["train", "c.yaml", "--stop_after", "2"]) == 0
    assert main(["train", "run", "--train_data.weights.files", "3"]) == 2
    Path("data").rename("moved")
    moved = ["--train_data.datasets.files.urls", "moved/*.tar", "--train_data.datasets.files.cache_gb", "1"]
    assert main(["train", "run", *moved]) == 0
    assert_same_run("run", "unbroken")
    capsys.readouterr()
    assert main(["eval", "run", "--json"]) == 0 and json.loads(capsys.readouterr().out)["val/count"] == 4


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: at.Weighted(plain(2)), "weights or classes"),
        (lambda: at.Weighted(plain(2), [1]), "1 entries for 2 samples"),
        (lambda: at.Weighted(plain(2), [1, -1]), "0 or more"),
        (lambda: at.Weighted(plain(2), [1, np.nan]), "finite"),
        (lambda: at.Weighted(plain(2), [0, 0]), "not all 0"),
        (lambda: at.Weighted(plain(2), classes="lenght"), "Did you mean 'length'"),
        (lambda: at.Buckets(plain(2), [1.0, np.nan]), "no value"),
        (lambda: at.Buckets(plain(5000), np.arange(5000) / 7), "Round them"),
        (lambda: at.Buckets(at.Weighted(plain(2), [1, 2]), [1, 2]), "undo the order"),
        (lambda: fit(Regression(), at.Mix({"a": ORDERS["buckets"]()})), "only with same_source"),
        (lambda: fit(Regression(), Subset(ORDERS["weighted"](), [1, 2])), "Put Weighted outside"),
        (lambda: at.Mix([plain(2)]), "dict of datasets"),
        (lambda: at.Mix({"a": plain(2)}, {"b": 1}), "exactly the keys a"),
        (lambda: len(at.Mix({"a": plain(2), "b": []})), "'b' is empty"),
        (lambda: at.Mix({"a": iter([1])}), "only iterable"),
        (lambda: fit(Regression(), {"test": plain(2), "train": plain(2)}), r"keys test, train.*data\['train'\].*Mix"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(at.InputError, match=message):
        make()


def test_a_dataset_dict_gets_the_same_message():
    import datasets

    with pytest.raises(at.InputError, match=r"DatasetDict with the keys train.*data\['train'\]"):
        fit(Regression(), datasets.DatasetDict(train=datasets.Dataset.from_dict({"x": [1]})))


@pytest.mark.slow
def test_a_hundred_million_samples_take_little_memory():
    length = 10**8
    labels = np.zeros(length, np.uint8)
    labels[::1000] = 1
    tracemalloc.start()
    mix = at.Mix(
        {"a": at.Weighted(plain(length), classes=labels), "b": at.Buckets(plain(length), labels)}, same_source=True
    )
    drawn = seen(mix, steps=200)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * 2**20
    assert 300 < sum(index % 1000 == 0 for index in drawn) < 500


class Curriculum(Generated):
    epoch = step = None

    def set_epoch(self, epoch):
        self.epoch, self.shift = epoch, random.random()

    def set_step(self, step):
        self.step = step

    def __getitem__(self, index):
        return point(index) | {
            "index": torch.tensor([self.first, self.epoch, self.step, self.shift], dtype=torch.float64)
        }


class AtOnce(Curriculum):
    def __getitems__(self, indices):
        return [
            {
                "x": torch.ones(4),
                "y": torch.ones(3),
                "index": torch.tensor([0, self.epoch, self.step, self.shift], dtype=torch.float64),
            }
            for _ in indices
        ]


@pytest.mark.parametrize("kind", [Curriculum, AtOnce])
def test_a_dataset_is_told_the_epoch_and_the_step_of_each_sample(kind):
    told = seen(Subset(kind(10), range(10)), micro_batch_size=4)
    assert [row[1:3] for row in told] == [[position // 10, position // 8] for position in range(48)]
    first, rest = (
        seen(Subset(kind(10), range(10)), run_dir="b", micro_batch_size=4, workers=2, stop_after=n) for n in (3, None)
    )
    assert first + rest == told


def test_each_source_is_told_its_own_epoch():
    told = seen(at.Mix({"a": Curriculum(3, first=0), "b": Curriculum(20, first=1)}, {"a": 1, "b": 1}))
    for source, length in enumerate([3, 20]):
        assert [epoch for first, epoch, *_ in told if first == source] == [n // length for n in range(24)]


def test_collate_fn_takes_the_place_of_the_datasets():
    task, config = Seeing(), at.TrainConfig(steps=1, batch_size=2)
    collate = lambda samples: default_collate(samples) | {"index": torch.full((len(samples),), 7)}  # noqa: E731
    run = at.Trainer(task, Tagged(4), config, val_data=Tagged(3), collate_fn=collate).fit()
    assert task.seen == [[7, 7]] and run.metrics["val/sum"] == 21


def with_bad_samples(run_dir, limit=2, **settings):
    data = Points(23, noisy=True, broken=[4, 9])
    return seen(
        data, run_dir=run_dir, max_unreadable_samples=limit, steps=9, micro_batch_size=2, log_every=3, **settings
    )


def test_unreadable_samples_are_replaced_named_and_counted(capsys):
    drawn, wanted = with_bad_samples("unbroken"), indices(Points(), 0, 72)
    assert [a == b for a, b in zip(drawn, wanted, strict=True)] == [index not in (4, 9) for index in wanted]
    assert not {4, 9} & set(drawn) and rows("unbroken")[-1]["train/unreadable_samples"] == 2
    assert sorted(line.split()[6] for line in capsys.readouterr().err.splitlines() if "stands in" in line) == [
        "(point-4):",
        "(point-9):",
    ]
    with_bad_samples("run", stop_after=4, workers=2), with_bad_samples("run")
    assert_same_run("run", "unbroken")
    assert sorted(index for rank in on_ranks(2, with_bad_samples, "two") for index in rank) == sorted(drawn)
    assert rows("two")[-1]["train/unreadable_samples"] == 2


def test_one_too_many_stops_the_run_and_a_higher_limit_continues_it():
    for _ in range(2):
        with pytest.raises((ValueError, RuntimeError), match="max_unreadable_samples"):
            with_bad_samples("run", limit=1)
    with_bad_samples("run"), with_bad_samples("unbroken")
    torch.testing.assert_close(saved("run"), saved("unbroken"), rtol=0, atol=0)


def test_a_replacement_comes_from_the_same_bucket_and_evaluation_takes_none():
    data = at.Buckets(Points(24, broken=[3]), [index % 2 for index in range(24)])
    drawn = seen(data, max_unreadable_samples=1, steps=9)
    assert all(len({index % 2 for index in drawn[start : start + 8]}) == 1 for start in range(0, 72, 8))
    with pytest.raises(RuntimeError, match="point-3"):
        fit(Regression(), val_data=data, run_dir="scored", max_unreadable_samples=1)


class Stepped(list):
    def set_step(self, step):
        self.step = step


def test_validation_on_an_object_that_training_changes_is_refused():
    data, other = (Stepped(map(point, range(8))) for _ in range(2))
    with pytest.raises(at.InputError, match="shares an object with train_data"):
        fit(Regression(), data, val_data=Subset(data, range(4)))
    assert fit(Regression(), data, val_data=Subset(other, range(4)), steps=1).step == 1


def test_a_hugging_face_column_is_read_past_the_datasets_transform():
    import datasets

    labels = [int(index == 0) for index in range(20)]
    data = datasets.Dataset.from_dict({"index": range(20), "label": labels})
    data.set_transform(lambda rows: torch.utils.data.default_collate([point(index) for index in rows["index"]]))
    by_list = seen(at.Weighted(data, classes=labels), run_dir="list", steps=3)
    assert seen(at.Weighted(data, classes="label"), steps=3) == by_list
