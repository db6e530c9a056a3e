"""The triplane recipes beside methods with no network, on furniture and on generated shapes.

A baseline gets the model's own input points. Its settings are chosen on shapes that are not scored: for furniture, on
the validation split and an eighth of the training split, because one family of cabinets dominates the first.
"""

import functools
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from rows import dataset, label, trained, tuned
from scipy import ndimage, spatial

import accel_train as at
from accel_train.recipes.triplane import Shapes
from accel_train.recipes.triplane.closings import closed_depths, margins
from accel_train.recipes.triplane.geometry import BOUND
from accel_train.recipes.triplane.label import label_folder
from accel_train.recipes.triplane.planes import plane_coordinates

SPARSE, DENSE = 2048, 20_000
TUNING_QUERIES = 20_000


def grown(cells, steps):
    """Dilation by a cube. SciPy's takes ten times as long."""
    for axis in range(3):
        cells, reach = np.moveaxis(cells, axis, 0), 0
        while shift := min(reach + 1, steps - reach):
            wider = cells.copy(order="K")
            wider[shift:] |= cells[:-shift]
            wider[:-shift] |= cells[shift:]
            cells, reach = wider, reach + shift
        cells = np.moveaxis(cells, 0, axis)
    return cells


def close_and_fill(points, radius, cells, level):
    """Grow the cells that hold a point by `radius`, fill what they enclose, and shrink the solid again."""
    per_unit = cells / (2 * BOUND)
    marked, steps = ((points + BOUND) * per_unit).astype(int), round(radius * per_unit)
    corner = marked.min(0) - steps - 1
    shell = np.zeros(marked.max(0) - corner + steps + 2, bool)
    shell[tuple((marked - corner).T)] = True
    solid = ~grown(ndimage.label(~grown(shell, steps))[0] == 1, steps)  # the first label is the corner's, outside

    def field(queries):
        places = ((queries + BOUND) * per_unit - corner - 0.5).T
        return ndimage.map_coordinates(solid.view(np.uint8), places, order=1, output=float) - level

    return field


def close_depth_maps(points, radius, cells):
    """What `encoder: closings` starts from: the solid between six closed depth maps."""
    depths = closed_depths(torch.from_numpy(points[None]), cells, [round(radius * cells / (2 * BOUND))])
    return lambda queries: (
        margins(depths, plane_coordinates(torch.from_numpy(queries[None]))).amin((0, 1, 2, 3)).numpy()
    )


def convex_hull(points):
    planes = spatial.ConvexHull(points, qhull_options="QJ").equations.astype(np.float32)  # a scan may be flat
    return lambda queries: -(queries @ planes[:, :3].T + planes[:, 3]).max(1)


RADII = (0.14, 0.03, 0.05, 0.07, 0.1, 0.18, 0.25, 0.5, 1.0)
METHODS = {
    "closing and filling": (
        close_and_fill,
        {"radius": RADII[:-2], "level": (0.75, 0.5, 0.95), "cells": (128, 48, 64, 192, 256, 384)},
    ),
    "closed depth maps": (close_depth_maps, {"radius": RADII, "cells": (48, 32, 64, 96, 128, 192)}),
    "the convex hull": (convex_hull, {}),
}


def occupancy(reconstruct, decode, data, with_surfaces):
    """A shape spans 2, so the F-score's distance is a hundredth of its length."""
    options = {"surface_metrics": True, "mesh_resolution": 129, "distance": 0.02} if with_surfaces else {}
    scores = at.evaluate_occupancy(reconstruct, decode, data, batch_size=1, bound=BOUND, **options)
    return {"IoU": scores["iou"]} | ({"F-score": scores["f_score"]} if with_surfaces else {})


def baseline(name, key, count, data, tuning, with_surfaces=False):
    method, choices = METHODS[name]

    def error(**settings):
        found = ((method(each[key][:count].numpy(), **settings)(each["points"].numpy()) > 0, each) for each in tuning)
        pairs = ((inside, each["labels"].numpy()) for inside, each in found)
        return -np.mean([(inside & truth).sum() / max(1, (inside | truth).sum()) for inside, truth in pairs])

    settings = tuned(error, choices)
    scores = occupancy(
        lambda batch: method(batch[key][0, :count].numpy(), **settings),
        lambda field, points: torch.from_numpy(field(points[0].numpy()))[None],
        data,
        with_surfaces,
    )
    return {f"{score} of {label(name, settings) if settings else name}": value for score, value in scores.items()}


def network(name, task, key, count, data, with_surfaces=False):
    task.surface_points = count
    scores = occupancy(lambda batch: task.encode(batch[key])[0], task.decode, data, with_surfaces)
    return {f"{score} of {name}": value for score, value in scores.items()}


def prepare(work):
    meshes, labels = work / "furniture", work / "labels"
    if not (labels / "report.json").exists():
        if not (meshes / "credits.csv").exists():
            subprocess.run([sys.executable, Path(__file__).with_name("furniture.py"), meshes], check=True)
        print(label_folder(meshes, labels), file=sys.stderr)
    return labels


def furniture_rows(work):
    labels = prepare(work)
    roots = "--train_data.root", labels, "--val_data.root", labels
    shapes = functools.partial(Shapes, labels, partial_points=SPARSE, surface_points=DENSE)
    few = {"queries": TUNING_QUERIES, "truth_points": 1}
    data, training = shapes(split="test"), shapes(split="train", **few)
    tuning = [*shapes(split="val", **few), *(training[index] for index in range(0, len(training), 8))]

    vae = trained(name := "triplane-vae-meshes", work, *roots)
    for count in (SPARSE, DENSE):
        scores = network(name, vae, "surface", count, data)
        for method in ("closing and filling", "closed depth maps"):
            scores |= baseline(method, "surface", count, data, tuning)
        yield f"Triplane VAE, {len(data)} pieces of furniture from {count:,} points", scores

    completion = trained(name := "triplane-completion-meshes", work, *roots)
    scores = network(name, completion, "par_points", SPARSE, data, with_surfaces=True)
    for method in ("the convex hull", "closed depth maps"):
        scores |= baseline(method, "par_points", SPARSE, data, tuning, with_surfaces=True)
    yield f"Shape completion, {len(data)} pieces of furniture from one view", scores


def generated_rows(work):
    vae, data = trained(name := "triplane-vae-tiny", work), dataset("triplane-diffusion-tiny")
    tuning, count = dataset("triplane-diffusion-tiny", seed=2, queries=TUNING_QUERIES), vae.surface_points
    tuning = [tuning[index] for index in range(len(tuning))]
    scores = network(name, vae, "surface", count, data)
    yield "Triplane VAE, generated shapes", scores | baseline("closing and filling", "surface", count, data, tuning)
    diffusion = trained(name := "triplane-diffusion-tiny", work, "--task.vae", work / "triplane-vae-tiny")
    scores = {f"IoU of {name}": at.evaluate(diffusion, data)["val/iou"]}
    yield "Diffusion, generated shapes", scores | baseline("the convex hull", "par_points", SPARSE, data, tuning)
