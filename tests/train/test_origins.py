"""A Task that one run has trained, and the next is given. tests/project/test_notebooks.py interrupts a real kernel."""

import itertools

import pytest
import torch
from toys import Regression, assert_same_run, fit, trainer

import accel_train as at


def test_a_run_that_starts_from_a_trained_network_names_its_origin(capsys):
    net, pairs = torch.nn.Linear(2, 1), [(torch.ones(2), torch.ones(1))]

    def cell(**settings):
        return fit(at.Supervised(net, torch.nn.MSELoss()), pairs, **{"run_dir": None} | settings)

    first = cell()
    assert first.origin is None and "not new" not in capsys.readouterr().err
    second = cell(lr=1e-5, stop_after=2)
    assert f"step 6 of {first.run_dir}" in capsys.readouterr().err
    second = cell(lr=1e-5, run_dir=second.run_dir)
    assert (second.origin.run, second.origin.step) == (str(first.run_dir), 6) and str(first.run_dir) in str(second)
    labels = [text.get_text() for text in at.plot_runs([first, second]).axes[0].get_legend().get_texts()]
    assert labels == [first.run_dir.name, f"{second.run_dir.name}\nfrom step 6 of {first.run_dir.name}"]
    net.reset_parameters()
    assert cell().origin is None


@pytest.mark.parametrize("changes", [{}, {"lr": 0.01}])
def test_an_unfinished_run_goes_on_if_its_cell_is_unchanged(changes):
    task = Regression(dropout=0.2)
    stopped = trainer(task, run_dir=None)
    list(itertools.islice(stopped.steps(), 3))
    run = fit(task, run_dir=None, **changes)
    if changes:
        assert (run.origin.run, run.origin.step) == (str(stopped.run_dir), 3)
    else:
        assert run.run_dir == stopped.run_dir and run.origin is None
        assert_same_run(run.run_dir, fit(Regression(dropout=0.2)).run_dir)
        assert fit(task, run_dir=None).origin.run == str(run.run_dir)


def test_the_origin_of_a_run_at_a_url():
    task = Regression()
    first = fit(task, run_dir="memory://origins/first")
    fit(task, run_dir="memory://origins/second")
    assert at.Run("memory://origins/second").origin.run == first.run_dir


def test_a_loaded_task_has_its_run_as_origin():
    first = fit(Regression())
    assert fit(at.load(first.run_dir), run_dir="second").origin.run == str(first.run_dir)
