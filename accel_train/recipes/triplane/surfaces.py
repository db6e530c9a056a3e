"""The surface scores of the Tasks, for shapes that are scaled to a length of 1."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from accel_train.mesh import Mesh
from accel_train.occupancy.surfaces import cloud_of_points, compare


def surface_rows(meshes: Iterable[Mesh], batch: Mapping[str, Any]) -> dict[str, Tensor]:
    """The scores of one mesh for each shape of the batch."""
    truths = batch.get("truth", batch["surface"])
    normals = batch.get("truth_normals", [()] * len(truths))
    rows = [_scores(*shape) for shape in zip(meshes, truths, normals, strict=True)]
    return {key: torch.tensor([row[key] for row in rows], device=truths[0].device) for key in rows[0]}


def _scores(mesh: Mesh, points: Tensor, normals: Tensor) -> dict[str, float]:
    truth = cloud_of_points(points / 2, normals)
    scores = compare(Mesh(mesh.vertices / 2, mesh.faces), truth, distance=0.01)
    squared = scores["chamfer_l2"]
    if scores["empty"]:  # `chamfer` alone takes an empty mesh for one point at the centre
        from_centre = (truth.points**2).sum(1)
        squared = float(from_centre.min() + from_centre.mean())
    return {"chamfer": 1000 * squared} | scores
