"""Scores of predictors with no network, on the validation sets of the tiny configs.

python benchmarks/baselines.py                # all of them; needs the `triplane` extra
python benchmarks/baselines.py flow pointmap  # or some
python benchmarks/baselines.py --meshes DIR   # the triplane ones, on a folder of meshes
"""

import argparse

import numpy as np
import skimage
import torch
import torch.nn.functional as F
from scipy import ndimage, spatial
from torch.utils.data import default_collate

import accel_train as at
from accel_train.config.files import read_config
from accel_train.config.specs import build
from accel_train.recipes.flow import MovingLayers
from accel_train.recipes.flow.replay import Replay
from accel_train.recipes.pointmap import geometry
from accel_train.recipes.triplane import Shapes
from accel_train.recipes.triplane.geometry import BOUND

TRAINING_PAIRS = 400  # that the median pointmap is taken over


def dataset(config, key="val_data"):
    return build(read_config(config)[key], key)


def first_samples(data, count=None):
    return default_collate([data[i] for i in range(count or len(data))])


def fill(cells, close=False):
    """Mark the cells that hold an input point, and fill what they enclose. `close` first seals gaps of a cell."""

    def field_of(batch):
        shell = np.zeros((cells,) * 3, bool)
        shell[tuple(in_cells(batch["surface"][0].numpy()).astype(int).clip(0, cells - 1).T)] = True
        shell, box = np.pad(shell, 2), np.ones((3, 3, 3) if close else (1, 1, 1))
        solid = ndimage.binary_erosion(ndimage.binary_fill_holes(ndimage.binary_dilation(shell, box)), box)
        density = solid - 0.5 * shell  # a cell that holds a point counts as half full
        return lambda points: ndimage.map_coordinates(density, (in_cells(points) + 1.5).T, order=1) - 0.500001

    def in_cells(points):
        return (points + BOUND) / (2 * BOUND) * cells

    return field_of


def hull(batch):
    planes = spatial.ConvexHull(batch["par_points"][0].numpy()).equations
    return lambda points: -(points @ planes[:, :3].T + planes[:, 3]).max(1)


def cube(batch):
    return lambda points: np.ones(len(points))


def occupancy(field_of, data, **options):
    def decode(field, points):
        return torch.from_numpy(field(points[0].numpy()))[None]

    return at.evaluate_occupancy(field_of, decode, data, batch_size=1, **options)


def triplane():
    for config, fields in {
        "triplane-vae-tiny": {"a full cube": cube, "fill, 32 cells": fill(32), "close and fill, 48": fill(48, True)},
        "triplane-diffusion-tiny": {"a full cube": cube, "the scan's convex hull": hull},
    }.items():
        yield f"{config}, IoU", {name: occupancy(field, dataset(config))["iou"] for name, field in fields.items()}


def meshes(root):
    """In the recipe's units, in which a shape has a length of 1 and not 2."""
    data = Shapes(root, partial_points=2048)
    for name, field in {"fill, 32 cells": fill(32), "close and fill, 64": fill(64, True), "hull": hull}.items():
        scores = occupancy(field, data, surface_metrics=True, mesh_resolution=65, distance=0.02)
        scaled = {"chamfer_l1": scores["chamfer_l1"] / 2, "chamfer": 1000 * scores["chamfer_l2"] / 4}
        yield f"{root}, {name}", {key: scores[key] for key in ("iou", "f_score", "normal_consistency")} | scaled


def true_points(pair):
    """Both views' points [B, N, 3] in the first camera's frame, and which are valid."""
    points, valid = (torch.cat([view[key].flatten(1, 2) for view in pair], 1) for key in ("pts3d", "valid_mask"))
    return geometry.in_camera(points, valid, pair[0]["camera_pose"]), valid


def is_portrait(pair):
    height, width = pair[0]["true_shape"].unbind(1)
    return height > width


def pointmap():
    training = first_samples(dataset("pointmap-tiny", "train_data"), TRAINING_PAIRS)
    points, valid = true_points(training)
    points = torch.where(valid[..., None], geometry.normalized(points, valid), torch.nan)
    portrait = is_portrait(training)
    medians = torch.stack([points[chosen].nanmedian(0).values for chosen in (~portrait, portrait)]).nan_to_num()

    pair = first_samples(dataset("pointmap-tiny"))
    truth, valid = true_points(pair)
    planes = [geometry.flat_plane(view["camera_intrinsics"], *view["img"].shape[2:]).flatten(1, 2) for view in pair]

    def point_error(points):
        errors = geometry.invariant_error(points, truth, valid)
        return sum(error.sum() / mask.sum() for error, mask in zip(errors.chunk(2, 1), valid.chunk(2, 1), strict=True))

    guesses = {"a flat plane": torch.cat(planes, 1), "the median training pointmap": medians[is_portrait(pair).long()]}
    yield "pointmap-tiny, point error", {name: point_error(points) for name, points in guesses.items()}


def best_fit(flow, basis):
    """The combination of `basis` [N, K] with the least endpoint error to `flow` [N, 2], by reweighted least squares."""
    weights = np.ones((len(flow), 1))
    for _ in range(100):
        fitted = basis @ np.linalg.solve(basis.T @ (weights * basis), basis.T @ (weights * flow))
        weights = 1 / np.linalg.norm(fitted - flow, axis=1, keepdims=True).clip(1e-6)
    return fitted


def endpoint_errors(flows):
    """Means over the finite pixels of `flows` [B, H, W, 2]. All but zero flow are read off each scene's true flow."""
    errors = {}
    for scene in flows:
        known = np.isfinite(scene).all(-1)
        truth, ones = scene[known], np.ones((known.sum(), 1))
        guesses = {
            "zero flow": 0,
            "one true vector for each scene, the median": np.median(truth, 0),
            "the best vector for each scene": best_fit(truth, ones),
            "the best affine motion for each scene": best_fit(truth, np.hstack([ones, np.argwhere(known)])),
        }
        for name, guess in guesses.items():
            errors.setdefault(name, []).append(np.linalg.norm(truth - guess, axis=1))
    return {name: np.concatenate(values).mean() for name, values in errors.items()}


def lucas_kanade(scenes, windows):
    """The EPE of ReplayFlow's corrections with no network. Each is followed by a median filter of the next window."""
    replay, flow = Replay(scenes["image1"], scenes["event_voxel"]), torch.zeros_like(scenes["flow_gt"][..., ::2, ::2])
    for step, window in enumerate(windows):
        evidence = replay.evidence(F.interpolate(flow, scale_factor=2, mode="bilinear"))
        flow += evidence[:, :2] if step < 4 else evidence[:, 4:6]  # by the early frame, and then by the last
        around = F.pad(flow, [window // 2] * 4, "reflect").unfold(2, window, 1).unfold(3, window, 1)
        flow = around.flatten(-2).median(-1).values
    return (F.interpolate(flow, scale_factor=2, mode="bilinear") - scenes["flow_gt"]).norm(dim=1).mean()


def flow():
    scenes, tuning = first_samples(dataset("flow-tiny")), first_samples(MovingLayers(32, (48, 48), seed=2))
    choices = [[first] * 6 + [last] * count for first in (9, 15) for last in (3, 5, 7) for count in (4, 12)]
    windows = min(choices, key=lambda windows: lucas_kanade(tuning, windows))
    fitted = endpoint_errors(scenes["flow_gt"].permute(0, 2, 3, 1).numpy())
    yield "flow-tiny, EPE", fitted | {f"Lucas-Kanade with median filters of {windows}": lucas_kanade(scenes, windows)}
    disparity = skimage.data.stereo_motorcycle()[2][4:496:8, 4:736:8] / 8
    motorcycle = np.dstack([-disparity, np.zeros_like(disparity)])
    yield "Middlebury's motorcycle at an eighth of its size, EPE", endpoint_errors(motorcycle[None])


RECIPES = {"triplane": triplane, "pointmap": pointmap, "flow": flow}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipes", nargs="*", metavar="RECIPE", help=f"any of {', '.join(RECIPES)}")
    parser.add_argument("--meshes", metavar="DIR")
    arguments = parser.parse_args()
    names = arguments.recipes or ([] if arguments.meshes else list(RECIPES))
    if unknown := [name for name in names if name not in RECIPES]:
        parser.error(f"there is no recipe {unknown[0]}. Choose from {', '.join(RECIPES)}.")
    for tables in [*(RECIPES[name]() for name in names), meshes(arguments.meshes) if arguments.meshes else ()]:
        for title, scores in tables:
            print(title)
            for label, score in scores.items():
                print(f"  {score:.4f}  {label}")
