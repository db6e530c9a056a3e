import numpy as np
import pytest
import torch
from recipes.vision import batch_of

from accel_train.recipes.flow import MovingLayers, ReplayFlow
from accel_train.recipes.flow.events import simulate, voxelize
from accel_train.recipes.flow.replay import CHANNELS, Replay, threshold
from accel_train.task import loss_terms

SHIFT = torch.tensor([2.0, -1.0]).view(1, 2, 1, 1)


def waves(step):
    """A grey image that moves by SHIFT, and the voxels of a sensor with that `step`."""
    y, x = np.indices((40, 56))
    frames = [120 + 50 * np.sin((x - 2 * t) / 2.5) + 50 * np.sin((y + t) / 2) for t in (0, 1)]
    images = np.stack(frames)[..., None].repeat(3, 3).astype(np.float32)
    voxels = voxelize(simulate(images, SHIFT[0].expand(2, 40, 56).numpy(), step), 40, 56)
    return torch.from_numpy(images[:1]).permute(0, 3, 1, 2), torch.from_numpy(voxels)[None]


@pytest.mark.parametrize("step", [0.01, 0.04])
def test_the_sensors_step_is_found(step):
    image, voxels = waves(step)
    total = (voxels[:, :5] - voxels[:, 5:]).sum(1, keepdim=True)
    assert float(threshold((image[:, :1] + 5).log(), total)) == pytest.approx(step, rel=0.1)


@pytest.mark.parametrize("error", [(0, 0), (0.8, 0), (-0.5, 0.7)])
def test_each_frames_correction_leads_to_the_true_flow(error):
    flow = (SHIFT + torch.tensor(error).view(1, 2, 1, 1)).expand(1, 2, 5, 7)
    evidence = Replay(*waves(0.01))(flow)
    assert evidence.shape == (1, CHANNELS, 5, 7)
    corrections = evidence.view(2, 4, 9, 5, 7)[:, :2, :, 1:-1, 1:-1].flatten(2).median(2).values
    torch.testing.assert_close(corrections, -torch.tensor([error, error]).float(), atol=0.2, rtol=0)


@pytest.mark.parametrize("size", [(1, 1), (13, 27)])
def test_a_blank_image_of_any_size_with_no_events_stays_finite(size):
    task, batch = ReplayFlow(0.07, iterations=2), batch_of(MovingLayers(1, size), 1)
    batch["event_voxel"].zero_(), batch["image1"].zero_()
    loss_terms(task, batch)["loss"].value.backward()
    assert all(p.grad.isfinite().all() for p in task.parameters())
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        flows = task.eval().predict(batch)["flows"]
    assert flows.shape == (2, 1, 2, *size) and flows.dtype == torch.float32 and flows.isfinite().all()


def test_the_second_image_and_the_true_flow_are_not_read():
    task, batch = ReplayFlow(0.07, iterations=2).eval(), batch_of(MovingLayers(2, (16, 24)), 2)
    alone = task.predict({key: batch[key][:1] for key in ("image1", "event_voxel")})["flows"]
    torch.testing.assert_close(alone, task.predict(batch)["flows"][:, :1], atol=1e-4, rtol=0)
