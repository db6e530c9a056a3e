"""A plain scalar of `evaluate` that is a ratio of sums has the value that it would have on the whole set."""

import pytest
import torch
from ranks import on_ranks
from torch.nn import functional as F
from torch.utils.data import default_collate
from toys import Points, Regression, notes

import accel_train as at


class Scored(Regression):
    calls = notes

    def __init__(self, function):
        super().__init__()
        self.function = function

    def evaluate(self, batch):
        self.calls.append((len(batch["x"]), torch.overrides.has_torch_function([batch["x"]])))
        return self.function((self.predict(batch) - batch["y"]).abs(), batch["mask"])


def ratios(error, mask):
    hits = (error < 0.8) & mask
    return {
        "masked": error[mask].mean(),
        "as a number": error[mask].mean().item(),
        "pck": 100 * hits.sum() / mask.sum().clamp(min=1),
        "pck in Python": hits.sum().item() / (mask.sum().item() + 1e-9),
        "mean IoU": (hits.sum(0) / ((error < 0.8) | mask).sum(0)).mean(),
        "rmse": F.mse_loss(error, 0 * error).sqrt(),
        "plain": error.mean(),
    }


def compare(batch_size):
    task, data = Scored(ratios), Points()
    scores = at.evaluate(task, data, batch_size=batch_size)
    whole = {f"val/{name}": float(value) for name, value in task.evaluate(default_collate(list(data))).items()}
    assert scores == pytest.approx(whole, rel=1e-5)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("batch_size", [2, 3, 4, 22])
def test_the_batch_size_does_not_matter(batch_size):
    compare(batch_size)


def test_in_batches_of_one_a_scalar_is_the_samples_own_score():
    task, data = Scored(lambda error, mask: {"psnr": -10 * error.square().mean().log10()}), Points()
    each = [task.evaluate(default_collate([sample]))["psnr"] for sample in data]
    assert at.evaluate(task, data, batch_size=1)["val/psnr"] == pytest.approx(torch.stack(each).mean().item())


def test_the_number_of_processes_does_not_matter():
    on_ranks(3, compare, 2)


def test_it_may_stand_beside_the_loss_terms():
    class Both(Regression):
        def loss(self, outputs, batch):
            return (outputs - batch["y"])[batch["mask"]].square().mean()

        def evaluate(self, batch):
            return {**super().evaluate(batch), "size": self.predict(batch)[batch["mask"]].abs().mean()}

    assert at.evaluate(Both(), Points(), batch_size=2) == pytest.approx(at.evaluate(Both(), Points(), batch_size=23))


def test_any_other_scalar_is_the_mean_of_the_batches():
    def others(error, mask):
        return {
            "median": error.median(),
            "count": mask.sum(),
            "by a count that was read": error.sum() / int(mask.numel()),
            "by way of NumPy": error.mean() / torch.tensor(error.numpy().max()),
        }

    task, data = Scored(others), Points(12)
    batches = [task.evaluate(default_collate([data[i] for i in range(first, first + 4)])) for first in (0, 4, 8)]
    means = {f"val/{name}": sum(float(batch[name]) for batch in batches) / 3 for name in batches[0]}
    assert at.evaluate(task, data, batch_size=4) == pytest.approx(means)


def test_each_batch_is_seen_once_and_without_a_ratio_only_the_first_is_traced():
    at.evaluate(task := Scored(lambda error, mask: {"error": error}), Points(10), batch_size=4)
    assert task.calls == [(4, True), (4, False), (2, False)]
