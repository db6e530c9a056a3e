"""Scores of predictors with no network, on the validation sets of the tiny configs.

python benchmarks/baselines.py                # all of them; needs the `triplane` extra
python benchmarks/baselines.py flow pointmap  # or some
"""

import argparse

import numpy as np
import skimage
import torch
from scipy import ndimage, spatial
from torch.utils.data import default_collate

from accel_train.config.files import read_config
from accel_train.config.specs import build
from accel_train.recipes.pointmap import geometry
from accel_train.recipes.triplane.geometry import BOUND

TRAINING_PAIRS = 400  # that the median pointmap is taken over


def dataset(config, key="val_data"):
    return build(read_config(config)[key], key)


def first_samples(data, count=None):
    return default_collate([data[i] for i in range(count or len(data))])


def flood_fill(surface, queries, resolution):
    """Which queries lie in the voxels that the surface points enclose. Voxels that hold a point count as half full."""

    def in_voxels(points):
        return (points + BOUND) / (2 * BOUND) * resolution

    shell = np.zeros((resolution,) * 3, bool)
    shell[tuple(in_voxels(surface).astype(int).clip(0, resolution - 1).T)] = True
    solid = ndimage.binary_fill_holes(shell) - 0.5 * shell
    return ndimage.map_coordinates(solid, (in_voxels(queries) - 0.5).T, order=1) > 0.5


def convex_hull(points, queries):
    """Which queries lie behind every face of the points' hull."""
    faces = spatial.ConvexHull(points).equations
    chunks = np.array_split(queries, 50)
    return np.concatenate([(chunk @ faces[:, :3].T + faces[:, 3] <= 0).all(1) for chunk in chunks])


def mean_ious(config, predictors):
    """Each predictor's IoU, averaged over shapes. A predictor maps a sample to which of its queries are inside."""
    data, ious = dataset(config), {name: [] for name in predictors}
    for i in range(len(data)):
        shape = {key: value.numpy() for key, value in data[i].items()}
        truth = shape["labels"] > 0
        for name, predict in predictors.items():
            inside = predict(shape)
            ious[name].append((inside & truth).sum() / (inside | truth).sum())
    return {name: np.mean(values) for name, values in ious.items()}


def full_cube(shape):
    return np.ones(len(shape["points"]), bool)


def triplane():
    fills = {
        "a full cube": full_cube,
        "flood fill of the input points, 32 voxels a side": lambda s: flood_fill(s["surface"], s["points"], 32),
        "flood fill of the input points, 48 voxels a side": lambda s: flood_fill(s["surface"], s["points"], 48),
    }
    yield "triplane-vae-tiny, IoU", mean_ious("triplane-vae-tiny", fills)
    hulls = {"a full cube": full_cube, "the scan's convex hull": lambda s: convex_hull(s["par_points"], s["points"])}
    yield "triplane-diffusion-tiny, IoU", mean_ious("triplane-diffusion-tiny", hulls)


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


def flow():
    scenes = first_samples(dataset("flow-tiny"))["flow_gt"].permute(0, 2, 3, 1).numpy()
    yield "flow-tiny and its stages, EPE", endpoint_errors(scenes)
    disparity = skimage.data.stereo_motorcycle()[2][4:496:8, 4:736:8] / 8
    motorcycle = np.dstack([-disparity, np.zeros_like(disparity)])
    yield "Middlebury's motorcycle at an eighth of its size, EPE", endpoint_errors(motorcycle[None])


RECIPES = {"triplane": triplane, "pointmap": pointmap, "flow": flow}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipes", nargs="*", metavar="RECIPE", help=f"any of {', '.join(RECIPES)}")
    names = parser.parse_args().recipes or list(RECIPES)
    if unknown := [name for name in names if name not in RECIPES]:
        parser.error(f"there is no recipe {unknown[0]}. Choose from {', '.join(RECIPES)}.")
    for name in names:
        for title, scores in RECIPES[name]():
            print(title)
            for predictor, score in scores.items():
                print(f"  {score:.3f}  {predictor}")
