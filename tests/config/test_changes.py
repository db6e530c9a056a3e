"""What has changed between two starts of a run is noticed, and never costs the best checkpoint."""

import argparse
import dataclasses
import functools

import numpy as np
import pytest
import torch
from plain import PAIRS, X, Y, mlp, seeded, supervised
from torch import nn
from torch.utils.data import ConcatDataset, TensorDataset, random_split
from toys import fit, saved_steps

import accel_train as at


class Given(at.Task):
    def __init__(self, argument):
        super().__init__()
        self.net = seeded()

    def predict(self, batch):
        return self.net(batch[0])

    def loss(self, outputs, batch):
        return nn.functional.mse_loss(outputs, batch[1])


@dataclasses.dataclass
class Options:
    weights: torch.Tensor


ARGUMENTS = {
    "list": lambda value: [value],
    "tensor": lambda value: torch.tensor([value]),
    "bf16 tensor": lambda value: torch.tensor([value], dtype=torch.bfloat16),
    "array": lambda value: np.array([value]),
    "dict by number": lambda value: {0: value},
    "dict by tuple": lambda value: {(0, 1): torch.tensor(value)},
    "dict by text": lambda value: {"cat": np.array([value])},
    "set": lambda value: {value, "text"},
    "dataclass": lambda value: Options(torch.tensor([value])),
    "namespace": lambda value: argparse.Namespace(weights=torch.tensor([value])),
    "loss module": lambda value: nn.CrossEntropyLoss(torch.tensor([value, 1.0])),
    "partial": lambda value: functools.partial(nn.functional.cross_entropy, weight=torch.tensor([value, 1.0])),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_changed_argument_is_refused_and_an_equal_one_is_not(name):
    make = ARGUMENTS[name]
    fit(Given(make(1.0)), PAIRS, stop_after=1)
    with pytest.raises(at.InputError, match=r"task\.argument"):
        fit(Given(make(9.0)), PAIRS)
    assert fit(Given(make(1.0)), PAIRS, stop_after=2).step == 2
    assert fit(Given(make(9.0)), PAIRS, allow_changes=["task.argument"]).step == 6


def test_changed_class_weights_of_a_loss_module_are_refused_or_used():
    def task(weight):
        return seeded(lambda: at.Supervised(mlp(), nn.CrossEntropyLoss(torch.tensor([weight, 1.0]))))

    fit(task(1.0), PAIRS, stop_after=1)
    with pytest.raises(at.InputError, match=r"task\.loss_fn holds other values"):
        fit(task(9.0), PAIRS)
    fit(allowed := task(9.0), PAIRS, allow_changes=["task.loss_fn"], stop_after=3)
    fit(resumed := task(9.0), PAIRS)
    assert allowed.loss_fn.weight.tolist() == resumed.loss_fn.weight.tolist() == [9.0, 1.0]


def test_a_changed_ratio_between_an_optimizers_own_groups_is_refused():
    def settings(ratio):
        def optimizer(groups):
            first, *rest = (parameter for group in groups for parameter in group["params"])
            return torch.optim.SGD([{"params": [first], "lr": ratio * 0.05}, {"params": rest}], lr=0.05)

        return {"optimizer": optimizer}

    fit(supervised(), PAIRS, stop_after=1, **settings(0.1))
    with pytest.raises(at.InputError, match=r"model\.0\.weight.*another share of lr"):
        fit(supervised(), PAIRS, **settings(0.5))
    assert fit(supervised(), PAIRS, **settings(0.1)).step == 6


def split(seed):
    return random_split(PAIRS, [12, 4], torch.Generator().manual_seed(seed))[0]


class Transformed:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


@pytest.mark.parametrize("wrap", [lambda data: data, Transformed, lambda data: ConcatDataset([PAIRS, data])])
def test_another_random_split_is_refused(wrap):
    fit(supervised(), wrap(split(1)), stop_after=2)
    with pytest.raises(at.InputError, match="Subset of other samples"):
        fit(supervised(), wrap(split(2)))
    assert fit(supervised(), wrap(split(1))).step == 6


BEST = {"steps": 8, "batch_size": 16, "optimizer": "SGD", "eval_every": 2, "save_every": 1, "keep": 1}


@pytest.mark.parametrize(
    "harder", [TensorDataset(X[:9], Y[:9] + 3), TensorDataset(X, Y + 3)], ids=["shorter", "as long"]
)
def test_a_best_score_on_other_val_data_no_longer_counts_but_keeps_its_checkpoint(harder, capsys):
    fit(supervised(), PAIRS, PAIRS, best_metric="val/loss", stop_after=4, **BEST)
    run = fit(supervised(), PAIRS, harder, best_metric="val/loss", **BEST)
    assert run.best_checkpoint == run.last_checkpoint
    assert saved_steps() == [4, 8]
    assert "no longer counts as the best" in capsys.readouterr().err


@pytest.mark.parametrize("between", [{}, {"best_metric": "val/loss", "best_mode": "min"}], ids=["no rule", "another"])
def test_a_resume_never_prunes_the_best_checkpoint(between):
    worst = {"best_metric": "val/loss", "best_mode": "max"}
    fit(supervised(), PAIRS, PAIRS, stop_after=3, **worst, **BEST)
    fit(supervised(), PAIRS, PAIRS, stop_after=6, **between, **BEST)
    assert saved_steps() == [2, 6]
    assert fit(supervised(), PAIRS, PAIRS, **worst, **BEST).best_checkpoint.name == "step-00000002"


def test_an_argument_that_gains_values_is_refused():
    fit(Given(nn.Parameter(torch.ones(1))), PAIRS, stop_after=1)
    with pytest.raises(at.InputError, match=r"task\.argument holds other values"):
        fit(Given(torch.ones(1)), PAIRS)


def test_the_evaluations_are_compared_only_between_two_starts_with_plateau():
    scored = {"best_metric": "val/loss", "allow_changes": ["plateau"]}
    fit(supervised(), PAIRS, PAIRS, eval_every=1, stop_after=1, **scored)
    fit(supervised(), PAIRS, PAIRS, eval_every=2, plateau={"patience": 1}, stop_after=2, **scored)
    with pytest.raises(at.InputError, match="eval_every: 2 -> 3"):
        fit(supervised(), PAIRS, PAIRS, eval_every=3, plateau={"patience": 1}, **scored)
    assert fit(supervised(), PAIRS, PAIRS, eval_every=3, **scored).step == 6
