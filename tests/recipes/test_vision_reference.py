"""Outputs, losses and gradients against those of the original implementations."""

import pytest
from recipes.vision import assert_near, grad_norm, load_in_order, reference_case

from accel_train.recipes.flow import DCEIFlow
from accel_train.recipes.jepa import IJEPA
from accel_train.recipes.pointmap import DUSt3R

pytestmark = pytest.mark.reference


def test_jepa_matches_the_original(test_data):
    sizes, weights, case = reference_case(test_data, "jepa")
    task = IJEPA(**sizes)
    load_in_order(task, weights)
    batch = {
        "image": case["image"],
        "context_indices": case["given.context_indices"],
        "target_indices": case["given.target_indices"].transpose(0, 1),
    }
    outputs = task.predict(batch)
    loss = task.loss(outputs, batch)
    loss.backward()
    for name in ("context", "prediction", "target"):
        assert_near(outputs[name], case[f"expected.{name}"], 1e-4)
    assert_near(loss, case["expected.loss"], 1e-4)
    assert_near(grad_norm(task), case["expected.grad_norm"], 1e-3)


def test_pointmap_matches_the_original(test_data):
    assert_pointmap_matches(*reference_case(test_data, "pointmap"), "linear")


@pytest.mark.slow
def test_the_dpt_head_matches_the_original(test_data):
    assert_pointmap_matches(*reference_case(test_data, "pointmap-dpt"), "dpt", "true_shape")


def assert_pointmap_matches(sizes, weights, case, head, *more_given):
    task = DUSt3R(sizes["patch_size"], sizes["encoder"], sizes["decoder"], head=head)
    load_in_order(task, weights)
    batch = [
        {key: case[f"{view}.{key}"] for key in ("img", "pts3d")}
        | {key: case[f"given.{view}.{key}"] for key in ("camera_pose", "valid_mask", *more_given)}
        for view in ("view1", "view2")
    ]
    outputs = task.predict(batch)
    loss = task.loss(outputs, batch)["loss"].value
    loss.backward()
    for name in ("view1.pts3d", "view1.conf", "view2.pts3d_in_other_view", "view2.conf"):
        assert_near(outputs[name.startswith("view2")][name[6:]], case[f"expected.{name}"], 1e-4)
    assert_near(loss, case["expected.loss"], 1e-4)
    assert_near(grad_norm(task), case["expected.grad_norm"], 1e-3)


@pytest.mark.slow
def test_flow_matches_the_original(test_data):
    sizes, weights, case = reference_case(test_data, "flow")
    task = DCEIFlow(iterations=sizes["iterations"])
    load_in_order(task, weights)
    outputs = task.predict(case)
    terms = task.loss(outputs, case)
    terms["loss"].backward()
    assert_near(outputs["flows"][-1, ..., ::8, ::8], case["expected.flow"], 1e-3)
    assert_near(outputs["backward_flows"][-1, ..., ::8, ::8], case["expected.backward_flow"], 1e-3)
    assert_near(terms["loss"], case["expected.loss"], 1e-4)
    assert_near(terms["epe"].value, case["expected.epe"], 1e-4)
    assert_near(grad_norm(task), case["expected.grad_norm"], 1e-3)
