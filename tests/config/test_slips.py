"""The slips of a first config are answered with what to write."""

from pathlib import Path

import pytest
import torch
from toys import Regression, fit

import accel_train as at
from accel_train.cli import main
from accel_train.config.specs import check_arguments

GOOD = "task: toys.Regression\ntrain_data: toys.Points\nsteps: 1\n"


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        (GOOD + "learning_rate: 0.1\n", "Did you mean 'lr'?"),
        (GOOD + "batch_size:16\nlr: 0.1\n", "line 4: could not find expected ':'. Put a space after the colon."),
        (GOOD + "freeze: ['0.weight']\n", "Did you mean 'net.0.weight'?"),
        (GOOD.replace("toys.Regression", "{class_path: toys.Regression, width: 8}"), "go under init_args"),
    ],
)
def test_in_a_file(text, answer, capsys):
    Path("mine.yaml").write_text(text)
    assert main(["train", "mine.yaml"]) != 0
    assert answer in capsys.readouterr().err


def test_in_its_name(capsys):
    Path("mine.yaml").write_text(GOOD)
    assert main(["train", "mine.yml"]) != 0
    assert "Did you mean 'mine.yaml'?" in capsys.readouterr().err


def test_a_switch_with_no_annotation_is_not_turned_on_by_a_misspelt_false():
    def build(augment=False):
        pass

    assert check_arguments(build, {"augment": "false"}, "data") == {"augment": False}
    assert check_arguments(build, {"augment": "strong"}, "data") == {"augment": "strong"}
    with pytest.raises(at.InputError, match=r"data\.augment must be true or false, not 'flase'"):
        check_arguments(build, {"augment": "flase"}, "data")


def test_samples_of_different_sizes():
    with pytest.raises(RuntimeError, match=r"give the dataset a collate\(samples\) method"):
        fit(Regression(), [torch.zeros(size) for size in range(1, 9)])


def test_one_sample_left_over_for_a_batch_norm():
    with pytest.raises(ValueError, match="a micro_batch_size that leaves none over"):
        fit(Regression(norm=True), micro_batch_size=7)
