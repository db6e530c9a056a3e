"""`evaluate` with no Trainer, what reaches `summarize`, scores by class and by group, and `trainer.log`."""

import csv
import json
import math
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from plain import assert_same_state
from ranks import on_ranks
from reporting.test_trackers import offline_runs, values
from toys import Masked, Points, Regression, assert_same_run, fit, rows, trainer

import accel_train as at
from accel_train.cli import main

PROJECT = """
import torch, toys
import accel_train as at

KINDS = ["chair", "=1+1", "chair", "lamp, tall", "chair"]

class Things(toys.Points):
    def __getitem__(self, index):
        return super().__getitem__(index) | {"kind": KINDS[index % 5]}

class Scored(toys.Regression):
    def evaluate(self, batch):
        error = (self.predict(batch) - batch["y"]).abs()
        return {
            "error": error.mean(1),
            "caption": [f"-{index}" for index in batch["index"]],
            "errors": error,
            "boxes": [{"n": index} for index in batch["index"]],
            "masked": at.Mean((error * batch["mask"]).sum(), batch["mask"].sum()),
        }

    def summarize(self, rows):
        return {"error": rows["error"].mean()}
"""
CONFIG = """
task: scored_project.Scored
train_data: toys.Points
val_data: scored_project.Things
run_dir: run
steps: 4
micro_batch_size: 4
ema: 0.5
eval_every: 1
best_metric: val/error_by_kind
best_mode: max
group_by: kind
"""


@pytest.fixture
def project(monkeypatch):
    Path("scored_project.py").write_text(PROJECT)
    Path("config.yaml").write_text(CONFIG)
    monkeypatch.syspath_prepend(".")
    import scored_project

    return scored_project


def score_the_run():
    return [at.evaluate("run", **choice) for choice in ({}, {"best": True}, {"ema": True})]


def test_a_run_scores_as_its_log_and_the_command_say_on_any_process_count(project, capsys):
    assert main(["train", "config.yaml"]) == 0
    capsys.readouterr()
    assert main(["eval", "run", "--json"]) == 0
    printed, (newest, best, ema) = json.loads(capsys.readouterr().out), score_the_run()
    logged = {row["step"]: row for row in rows() if "val/error" in row}
    assert newest == printed == {key: value for key, value in logged[4].items() if not key.endswith("_ema")}
    assert best["val/error_by_kind"] == max(row["val/error_by_kind"] for row in logged.values()) and best["step"] < 4
    assert ema["val/error"] == logged[4]["val/error_ema"]
    assert on_ranks(3, score_the_run) == [[newest, best, ema]] * 3
    in_memory = at.evaluate(at.load(at.Run("run")), project.Things(), batch_size=4, group_by="kind")
    assert in_memory | {"step": 4} == newest


def test_a_task_in_memory_is_left_as_it_was_and_progress_is_shown(capsys):
    task, data = Masked(norm=True, dropout=0.5), Points(30)
    task.net[3].eval()
    generator = torch.get_rng_state()
    scores = at.evaluate(task, {"all": data, "two": Points(2)}, batch_size=4, workers=1)
    assert torch.equal(generator, torch.get_rng_state()) and task.training and not task.net[3].training
    assert_same_state(task, Masked(norm=True))
    error = (task.eval().net(data.x) - data.y).square()
    assert scores["val/all/loss"] == pytest.approx(error[data.mask].mean().item()) and "val/two/plain" in scores
    assert "scoring 30 samples" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((torch.nn.Tanh(), Points()), {}, "neither a Task nor a run"),
        ((Regression(),), {}, "there is no val_data"),
        ((Regression(), Points()), {"best": True}, "Give the run"),
        ((Regression(), Points()), {"batch_size": 0}, "batch_size must be positive"),
        ((Regression(), Points()), {"group_by": "indx"}, "has 'indx' for each sample. Did you mean 'index'"),
        ((Regression(), Points()), {"group_by": "x"}, "one text or whole number"),
        ((Regression(), Points()), {"group_by": "index"}, "needs a score for each sample"),
        (("nowhere", Points()), {}, "does not exist"),
    ],
)
def test_bad_input_is_refused(arguments, options, message):
    with pytest.raises(at.InputError, match=message):
        at.evaluate(*arguments, **options)


class Detector(Regression):
    def evaluate(self, batch):
        indices = batch["index"].tolist()
        return {
            "caption": [f"number {index}" for index in indices],
            "name": np.array([f"n{index}" for index in indices]),
            "boxes": [{"boxes": torch.full((index % 3, 4), index).half(), "label": "cat"} for index in indices],
            "padded": batch["index"][:, None].expand(-1, 1 + max(indices)),
            "nested": torch.nested.nested_tensor([torch.ones(index + 1) for index in indices], layout=torch.jagged),
        }

    def summarize(self, rows):
        every = range(11)
        assert (rows["caption"], rows["name"]) == ([f"number {i}" for i in every], [f"n{i}" for i in every])
        boxes = [torch.full((index % 3, 4), float(index)) for index in every]
        torch.testing.assert_close([each["boxes"] for each in rows["boxes"]], boxes)
        assert [row[0] for row in rows["padded"]] == [len(row) - 1 for row in rows["nested"]] == list(every)
        return {"map": {"50": 0.5}, "recall": torch.tensor([0.25, torch.nan, 0.75])}


def detect():
    return at.evaluate(Detector(), at.Buckets(Points(11), list("abcabcabcab")), batch_size=3)


@pytest.mark.parametrize("count", [1, 3])
def test_text_boxes_and_ragged_tensors_reach_summarize_in_dataset_order(count):
    for scores in on_ranks(count, detect):
        assert math.isnan(scores.pop("val/recall/1"))
        assert scores == {"val/map/50": 0.5, "val/recall": 0.5, "val/recall/0": 0.25, "val/recall/2": 0.75}


def test_without_summarize_numbers_are_averaged_and_objects_are_warned_of(capsys):
    task = Regression()
    task.evaluate = lambda batch: {"index": batch["index"].tolist(), "text": batch["more"][0], "sets": [{1}] * 4}
    assert at.evaluate(task, Points(8), batch_size=4) == {"val/index": 3.5}
    assert "evaluate()'s sets cannot be averaged" in capsys.readouterr().err
    with pytest.raises(at.InputError, match="4 rows of 'sets' for 3 samples"):
        at.evaluate(task, Points(7), batch_size=4)


class Segmenter(Regression):
    def evaluate(self, batch):
        truth, guess = batch["y"].argmax(1), self.predict(batch).argmax(1)
        both = torch.bincount(truth[truth == guess], minlength=4)
        either = torch.bincount(truth, minlength=4) + torch.bincount(guess, minlength=4) - both
        return {"iou": 100 * at.Mean(both, either), "share": at.Mean(both, len(truth))}


def segment():
    return at.evaluate(Segmenter(), Points(200), batch_size=7)


@pytest.mark.parametrize("count", [1, 3])
def test_a_vector_mean_scores_each_class_as_scikit_learn_does(count):
    from sklearn.metrics import jaccard_score

    data, scores = Points(200), on_ranks(count, segment)[-1]
    truth, guess = data.y.argmax(1), Segmenter().net(data.x).argmax(1)
    expected = 100 * jaccard_score(truth, guess, average=None)
    assert [scores[f"val/iou/{number}"] for number in range(3)] == pytest.approx(expected) and expected.any()
    assert math.isnan(scores["val/iou/3"]) and scores["val/iou"] == pytest.approx(expected.mean())
    assert scores["val/share"] == pytest.approx((truth == guess).float().mean().item() / 4)


def test_a_vector_mean_that_is_not_by_class_is_refused():
    task = Regression()
    task.evaluate = lambda batch: {"error": at.Mean(batch["x"][:, 0], 1)}
    with pytest.raises(at.InputError, match="another length in each batch"):
        at.evaluate(task, Points(7), batch_size=4)
    task.loss = lambda outputs, batch: at.Mean(outputs.sum(0), 3)
    with pytest.raises(at.InputError, match=r"must be a scalar.* Only evaluate\(\)"):
        fit(task)


class WithMetrics(Regression):
    def __init__(self):
        import torchmetrics

        super().__init__()
        self.auroc = torchmetrics.AUROC("multiclass", num_classes=3)
        self.in_a_dict = {"confusion": torchmetrics.ConfusionMatrix("multiclass", num_classes=3)}

    def evaluate(self, batch):
        for metric in (self.auroc, self.in_a_dict["confusion"]):
            metric.update(self.predict(batch).softmax(1), batch["y"].argmax(1))
        return {}

    def summarize(self, rows):
        return {"auroc": self.auroc.compute(), "confusion": self.in_a_dict["confusion"].compute()}


def score_twice():
    task = WithMetrics()
    return [at.evaluate(task, Points(60), batch_size=size) for size in (7, 40)]


@pytest.mark.slow
def test_torchmetrics_in_a_dict_and_with_an_idle_process_gives_the_whole_sets_value():
    from sklearn.metrics import confusion_matrix, roc_auc_score

    data = Points(60)
    truth, chances = data.y.argmax(1), Regression().net(data.x).softmax(1).detach()
    counts = confusion_matrix(truth, chances.argmax(1))
    expected = {f"val/confusion/{i}/{j}": count for (i, j), count in np.ndenumerate(counts)}
    expected["val/auroc"] = roc_auc_score(truth, chances, multi_class="ovr")
    assert on_ranks(3, score_twice) == [[pytest.approx(expected)] * 2] * 3

    class Unsummarized(Regression):
        evaluate = WithMetrics.evaluate

    task = Unsummarized()
    task.auroc, task.in_a_dict = WithMetrics().auroc, WithMetrics().in_a_dict
    with pytest.raises(at.InputError, match=r"only compute\(\) in summarize\(rows\) gives the whole set's value"):
        at.evaluate(task, data)


def read_csv(path):
    return list(csv.reader(Path(path).read_text().splitlines()))


def train_tracked():
    assert main(["train", "config.yaml", "--wandb", "--eval_every", "4"]) == 0


def test_the_table_by_group_is_pandas_and_goes_to_the_terminal_csv_and_wandb(project, capsys):
    on_ranks(1, train_tracked)
    in_training = read_csv("run/evaluations/step-00000004-val-by-kind.csv")
    assert Path("run/evaluations/step-00000004-val_ema-by-kind.csv").exists()
    assert main(["eval", "run", "--out", "tables"]) == 0
    said, data = capsys.readouterr(), project.Things()
    error = (at.load("run").net(data.x) - data.y).abs().mean(1).tolist()
    by_kind = pandas.Series(error).groupby([project.KINDS[index % 5] for index in range(23)])
    expected = [*by_kind.mean(), np.mean(error), by_kind.mean().mean()]

    header, *table = read_csv("tables/step-00000004-val-by-kind.csv")
    assert header == ["kind", "samples", "error"] and [header, *table] == in_training
    assert [row[0] for row in table] == ["'=1+1", "chair", "lamp, tall", "mean over samples", "mean over groups"]
    assert [int(row[1]) for row in table] == [*by_kind.size(), 23, 23]
    assert [float(row[2]) for row in table] == pytest.approx(expected)
    assert f"mean over groups   23       {expected[-1]:.4g}" in said.out
    assert at.Run("run").metrics["val/error_by_kind/chair"] == pytest.approx(expected[1])
    assert "chair" not in repr(at.Run("run"))

    header, _, second, *_ = read_csv("tables/step-00000004-val.csv")
    assert header == ["index", "sample", "kind", "error", "caption"] and (second[2], second[4]) == ("'=1+1", "'-1")
    assert "are not one number or text a sample: errors, boxes, masked" in said.err

    [file] = Path("run").rglob("val/by_kind*.table.json")
    assert [row[2] for row in json.loads(file.read_text())["data"]] == pytest.approx(expected)


def log_my_own(run_dir, stop):
    running = trainer(Regression(), None, Points(3), run_dir=run_dir, stop_after=stop, log_every=2, wandb=True)
    with pytest.raises(at.InputError, match="needs a step"):
        running.log({"early": 1})
    for step in running.steps():
        running.log({"mine/square": torch.tensor([step**2]), "is_odd": np.bool_(step % 2)})
    running.log({"test/accuracy": 0.5} if stop is None else {})


def log_in_unbroken_and_resumed_runs():
    for run_dir, stop in (("unbroken", None), ("run", 3), ("run", None)):
        log_my_own(run_dir, stop)


def test_log_adds_to_the_steps_row_once_and_reaches_wandb():
    on_ranks(2, log_in_unbroken_and_resumed_runs)
    assert_same_run("run", "unbroken")
    history = at.Run("run").history
    assert [(row["mine/square"], row["is_odd"]) for row in history] == [(n * n, n % 2) for n in range(1, 7)]
    assert {"train/loss", "val/loss", "test/accuracy"} <= history[-1].keys()
    [tracked] = offline_runs("unbroken")
    sent = [values(record.item) for record in tracked["history"]]
    assert [(row["step"], row["mine/square"]) for row in sent if "is_odd" in row] == [(n, n * n) for n in range(1, 7)]


@pytest.mark.parametrize(
    ("given", "message"),
    [({"train/loss": 0}, "the run itself"), ({"a": torch.ones(2)}, "one number"), ({"step": 1}, "any name but")],
)
def test_log_refuses_what_would_spoil_the_record(given, message):
    running = trainer(Regression())
    with pytest.raises(at.InputError, match=message):
        for _ in running.steps():
            running.log(given)


def test_a_batch_of_pictures_becomes_a_grid():
    from PIL import Image

    pictures = torch.randint(255, (5, 3, 6, 7), dtype=torch.uint8)
    task = Regression()
    task.preview = lambda batch: {
        "batch": pictures,
        "last": pictures.movedim(1, 3),
        "list": [*pictures],
        "grey": pictures[:, 0],
    }
    fit(task, None, Points(3), steps=1)
    grids = {path.stem[14:]: np.array(Image.open(path)) for path in Path("run/previews").iterdir()}
    assert grids["batch"].shape == (13, 23, 3) and (grids["batch"][7:, 8:15] == pictures[4].movedim(0, 2).numpy()).all()
    assert (grids["batch"] == grids["last"]).all() and (grids["batch"] == grids["list"]).all()
    assert (grids["grey"] == grids["batch"][..., 0]).all()


def test_a_config_from_a_file():
    Path("mine.yaml").write_text("epochs: 2\nlr: {class_path: Cosine, init_args: {start: 1e-2}}\n")
    config = at.TrainConfig.from_file(Path("mine.yaml"), steps=5, seed=3)
    assert config == at.TrainConfig(steps=5, seed=3, lr=at.Cosine(0.01))
    assert at.TrainConfig.from_file("jepa-tiny").task["class_path"].endswith("IJEPA")
    assert at.TrainConfig.from_file(fit(Regression(), lr=at.Cosine(0.01))).lr == config.lr
    with pytest.raises(at.InputError, match=r"unknown key sed\. Did you mean 'seed'"):
        at.TrainConfig.from_file("mine.yaml", sed=3)
