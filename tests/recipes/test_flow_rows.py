"""The data and the baselines of benchmarks/flow_rows.py."""

import importlib
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

from accel_train import InputError
from accel_train.recipes.flow import FlyingChairs2


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("flow_rows")


def test_a_stereo_pair_shrinks_with_its_disparity_and_both_methods_find_it(script):
    clouds = gaussian_filter(np.random.default_rng(0).standard_normal((323, 421, 3)), (12, 12, 0))
    scene = (128 + 40 * clouds / clouds.std()).clip(0, 255)
    disparity = np.full((323, 405), 16.0)
    disparity[:8] = np.nan
    script.write_pair(Path("pairs/wall"), scene[:, :-16], scene[:, 16:], disparity)
    batch = script.stacked(FlyingChairs2("pairs", "wall", events="none"))
    assert torch.equal(batch["image1"][..., 2:], batch["image2"][..., :-2])
    assert batch["flow_valid"].sum() == 39 * 50 and batch["flow_gt"][0, :, 5, 5].tolist() == [-2, 0]
    for method, _ in script.IMAGE_METHODS.values():
        assert script.epe(script.from_images(method, batch), batch) < 0.3


def test_motions_fitted_to_the_truth_by_hand(script):
    flow = torch.zeros(1, 2, 3, 4)
    flow[:, 0] = torch.tensor([1.0, 2, 3, 99])
    errors = script.fitted_to_truth({"flow_gt": flow, "flow_valid": (flow[:, :1] < 99).float()})
    assert list(errors.values()) == pytest.approx([0, 2 / 3, 2 / 3, 2], abs=1e-4)


def test_the_search_goes_on_until_no_setting_improves(script):
    def method(batch, a, b):
        return torch.tensor([a - b, b - 3.0]).view(1, 2, 1, 1) * torch.tensor([1, 2]).view(1, 2, 1, 1)

    batch = {"flow_gt": torch.zeros(1, 2, 1, 1), "flow_valid": torch.ones(1, 1, 1, 1)}
    assert script.best_settings(method, {"a": range(6), "b": range(6)}, batch) == {"a": 3, "b": 3}


def test_a_missing_aloe_names_its_package(script, monkeypatch):
    monkeypatch.setenv("OPENCV_DATA", "nowhere")
    with pytest.raises(InputError, match=r"nowhere/aloeL\.jpg.*opencv-doc"):
        next(script.rows(Path("work")))
