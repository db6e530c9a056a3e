"""Promise 5: evaluation counts each sample once, and does not disturb training."""

import pytest
import torch
from ranks import Job, on_ranks
from toys import EVERYTHING, Averaged, Masked, Points, Regression, assert_identical, fit, rows, saved

import accel_train as at


class Rows(Regression):
    def evaluate(self, batch):
        assert not self.training and not torch.is_grad_enabled()
        assert list(self.sample_indices) == batch["index"].tolist()
        odd = batch["index"] % 2
        return {"index": batch["index"], "x": batch["x"], "odd": at.Mean((batch["index"] * odd).sum(), odd.sum())}


class Summary(Rows):
    def summarize(self, rows):
        return {"in_order": rows["index"].tolist() == list(range(len(rows["x"]))), "median": rows["x"][:, 0].median()}


def evaluate_all():
    sets = {"one": Points(1), "two": Points(2), "many": Points(71, noisy=True)}
    return [
        fit(kind(), val_data=sets, run_dir=None, steps=1, lr=0, eval_batch_size=size).metrics
        for kind, size in [(Rows, 4), (Rows, 7), (Summary, 4), (Masked, 4)]
    ]


@pytest.mark.parametrize("count", [1, 3])
def test_each_sample_counts_once(count):
    results = on_ranks(count, evaluate_all) if count > 1 else [evaluate_all()]
    for by_four, by_seven, summary, masked in results:
        assert [by_four[f"val/{name}/index"] for name in ("one", "two", "many")] == [0, 0.5, 35]
        assert [by_four[f"val/{name}/odd"] for name in ("one", "two", "many")] == [None, 1, 35]
        assert by_four["val/many/x"] == by_seven["val/many/x"]
        assert (summary["val/many/in_order"], summary["val/many/odd"]) == (1, 35)
        data = Points(2)
        assert summary["val/two/median"] == data.x[:, 0].min().item()
        error = (Masked().net(data.x) - data.y).square()
        assert masked["val/two/plain"] == pytest.approx(error.mean().item())


def test_the_default_is_the_loss_over_the_whole_set():
    task, data = Masked(), Points(30, seed=1)
    result = fit(task, val_data=data, eval_batch_size=4)
    assert result.metrics["val/loss"] == pytest.approx((task.net(data.x) - data.y).square()[data.mask].mean().item())


class Meddling(Averaged):
    def evaluate(self, batch):
        self.net[1].running_mean += 1
        return {"noise": torch.rand(len(batch["x"]))}

    def preview(self, batch):
        return {"a picture": torch.rand(3, 5, 7), "mesh": at.Mesh(torch.eye(3), [[0, 1, 2]])}


def test_evaluation_does_not_disturb_training(tmp_path):
    data = Points(noisy=True)
    fit(Averaged(), data, run_dir="alone", **EVERYTHING)
    fit(Meddling(), data, Points(5, noisy=True), eval_every=1, eval_at_start=True, **EVERYTHING)
    assert_identical(saved("run"), saved("alone"))
    assert [row["step"] for row in rows() if "val/noise" in row] == list(range(7))

    from PIL import Image

    assert Image.open(tmp_path / "run/previews/step-00000006-a-picture.png").size == (7, 5)
    assert (tmp_path / "run/previews/step-00000006-mesh.obj").read_text() == "v 1 0 0\nv 0 1 0\nv 0 0 1\nf 1 2 3\n"


def test_rows_must_be_one_per_sample():
    task = Regression()
    task.evaluate = lambda batch: {"flat": batch["x"].flatten()}
    with pytest.raises(ValueError, match="20 rows of 'flat' for 5 samples"):
        fit(task, val_data=Points(5))


@pytest.mark.parametrize("eval_every", [3, 6])
def test_a_failed_evaluation_costs_no_training_and_is_made_up_for(eval_every):
    task, settings = Regression(), {"val_data": Points(5), "eval_every": eval_every, "best_metric": "val/loss"}
    task.evaluate = lambda batch: 1 / 0
    with pytest.raises(ZeroDivisionError):
        fit(task, **settings)
    assert at.Run("run").step == eval_every
    for run_dir in ("run", "run", "unbroken"):
        fit(Regression(), run_dir=run_dir, **settings)
    assert rows() == rows("unbroken")
    assert at.Run("run").best_checkpoint.name == at.Run("unbroken").best_checkpoint.name


def fail_on_one_rank(method):
    task = Regression()
    setattr(task, method, lambda batch: {"x": 1 / 0 if 0 in batch["index"] else batch["index"]})
    fit(task, val_data=Points(9))


@pytest.mark.parametrize("method", ["evaluate", "preview"])
def test_a_failed_evaluation_on_one_of_two_processes_costs_no_training(method):
    job = Job(fail_on_one_rank, method, count=2)
    assert all(job.exit_codes()) and "ZeroDivisionError" in job.output
    assert at.Run("run").step == 6
