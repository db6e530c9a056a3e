"""Scoring an occupancy model on a dataset: each shape once, then the means over shapes and over groups of them."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from accel_train.data.collating import MicroBatch
from accel_train.data.datasets import check_dataset, name_samples
from accel_train.errors import InputError, suggest
from accel_train.evaluation.passes import Pass, Result
from accel_train.mesh import Cloud, Mesh, as_array
from accel_train.occupancy.extraction import check_resolution, extract_mesh
from accel_train.occupancy.iou import Decode, Thresholds, count_in_chunks, scores_of
from accel_train.occupancy.surfaces import check_distance, cloud_of_mesh, cloud_of_points, compare
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.joined import refuse_unjoined

if TYPE_CHECKING:
    from accelerate import Accelerator

_MARGIN = 0.02  # the least room around a true surface, as a share of its longest side


class _BatchResult(NamedTuple):
    """A batch's shapes. The lists are empty unless they were asked for."""

    counts: Tensor
    surfaces: list[dict[str, float]]
    groups: Tensor | Sequence[str | int]


def evaluate_occupancy(
    reconstruct: Callable[[Any], Any],
    decode: Decode,
    dataset: Any,
    *,
    accelerator: Accelerator | None = None,
    batch_size: int | None = None,
    chunk_size: int | None = None,
    workers: int = 0,
    seed: int = 0,
    threshold: float = 0.5,
    threshold_sweep: Sequence[float] = (),
    group_by: str | None = None,
    surface_metrics: bool = False,
    mesh_resolution: int = 257,
    bound: float | None = None,
    distance: float = 0.01,
) -> dict[str, Any]:
    """Score every shape of a dataset once. Every process must call this, with unwrapped models in eval mode.

    Args:
        reconstruct: a batch on the device → latents.
        decode: (latents, points [B, q, 3]) → logits [B, q].
        dataset: samples are dicts that hold `points` [Q, 3] and `labels` [Q].
        accelerator: gives the device, autocast and processes. Default: one that is built for the call.
        batch_size: shapes per call of `reconstruct`. Default: 8. With `surface_metrics` it is 1.
        chunk_size: queries per shape in one call of `decode`. Default: what suits the device.
        workers: loader processes.
        seed: each sample is seeded from this and its index, and each batch from its first sample.
        threshold: the probability from which a point counts as occupied. At 0.5, that is logit ≥ 0.
        threshold_sweep: more thresholds at which to measure the IoU, from the same logits.
        group_by: a key under which each sample holds a string or an integer, such as its category.
        surface_metrics: also compare each shape's mesh with its sample's `truth`, in the units of `points`. That is a
            `Mesh`, or points [N, 3] on the surface, whose normals are `truth_normals` or else estimated.
        mesh_resolution: points along each axis of the grid for those meshes.
        bound: that grid spans ±bound. Default: it spans the sample's `points` and its `truth`.
        distance: of the F-score.

    Returns:
        For each score, its mean over shapes as a float, and `per_shape_<score>`, a tensor in dataset order. The scores
        are `iou` and `accuracy`; `iou_at_<threshold>` for a sweep; and with `surface_metrics`, those of
        `surface_scores` and `empty`, which is 1 for a shape without a mesh. A sweep adds `best_threshold` and
        `best_iou`. `group_by` adds `per_group`, with each group's `count` and mean scores, and `group_mean_<score>`,
        in which all groups weigh the same.

    Example:
        >>> import torch, accel_train as at
        >>> balls = [{"points": points, "labels": points.norm(dim=1) <= 1} for points in torch.randn(3, 1000, 3)]
        >>> at.evaluate_occupancy(lambda batch: 1.0, lambda radius, points: radius - points.norm(dim=2), balls)["iou"]
        1.0
    """
    batch_size = _batch_size(batch_size, surface_metrics)
    thresholds = Thresholds(threshold, threshold_sweep)
    check_resolution("mesh_resolution", mesh_resolution)
    check_distance(distance)

    def score_surface(latents: Any, shapes: Mapping[str, Any]) -> dict[str, float]:
        truth = _true_surface(shapes)
        centre, reach = _box(shapes["points"][0], truth, bound)
        shift, scale = (torch.from_numpy(each).float().to(shapes["points"].device) for each in (centre, reach))
        mesh = extract_mesh(
            lambda latents, points: decode(latents, shift + scale * points),
            latents,
            resolution=mesh_resolution,
            bound=1.0,
            threshold=threshold,
            chunk_size=chunk_size,
            device=shift.device,
        )
        return compare(Mesh(centre + reach * mesh.vertices, mesh.faces), truth, distance)

    def measure(batch: MicroBatch) -> _BatchResult:
        shapes = batch.data
        if not isinstance(shapes, Mapping) or not {"points", "labels"} <= shapes.keys():
            raise InputError('each sample must be a dict with the keys "points" and "labels"')
        latents = reconstruct(shapes)
        return _BatchResult(
            count_in_chunks(decode, latents, shapes["points"], shapes["labels"], thresholds, chunk_size),
            [score_surface(latents, shapes)] if surface_metrics else [],
            [] if group_by is None else _groups(shapes, group_by),
        )

    refuse_unjoined()
    distributed = Distributed(accelerator)
    check_dataset(dataset, "the dataset", distributed)
    with distributed.active():
        results = Pass(distributed, batch_size, workers, seed=seed).over(dataset, measure)
    return _summary(results, thresholds, dataset)


def _batch_size(given: int | None, surface_metrics: bool) -> int:
    if given is None:
        return 1 if surface_metrics else 8
    if given < 1:
        raise InputError(f"batch_size must be positive, not {given}")
    if surface_metrics and given > 1:
        raise InputError(f"surface_metrics meshes one shape at a time, so batch_size cannot be {given}. Leave it out.")
    return given


def _true_surface(shapes: Mapping[str, Any]) -> Cloud:
    """That of a batch's only shape."""
    if "truth" not in shapes:
        raise InputError('surface_metrics needs the key "truth" in each sample: an at.Mesh, or points on the surface')
    truth = shapes["truth"]
    if isinstance(truth, Mesh):  # collated field by field
        if not isinstance(truth.vertices, Tensor) or not isinstance(truth.faces, Tensor):
            raise InputError('the Mesh in a sample\'s "truth" holds lists. Give it arrays or tensors.')
        return cloud_of_mesh(Mesh(truth.vertices[0], truth.faces[0]))
    if isinstance(truth[0], Mesh):
        return cloud_of_mesh(truth[0])
    return cloud_of_points(truth[0], shapes["truth_normals"][0] if "truth_normals" in shapes else ())


def _box(points: Tensor, truth: Cloud, bound: float | None) -> tuple[np.ndarray, np.ndarray]:
    """The centre and the half sides of the grid. It ends where the queries do, as a decoder is untrained beyond."""
    low, high = truth.points.min(0), truth.points.max(0)
    if bound is not None:
        if not (reach := np.abs([low, high]).max()) <= bound < np.inf:
            raise InputError(f"a true surface reaches {reach:.4g}, and does not fit bound={bound}. Leave bound out.")
        return np.zeros(3), np.full(3, float(bound))
    margin, queries = _MARGIN * (high - low).max(), as_array(points)
    low, high = np.minimum(low - margin, queries.min(0)), np.maximum(high + margin, queries.max(0))
    return (low + high) / 2, (high - low) / 2


def _groups(shapes: Mapping[str, Any], key: str) -> Tensor | Sequence[str | int]:
    if key not in shapes:
        raise InputError(f"group_by is {key!r}, but the samples have no such key. {suggest(str(key), shapes)}")
    groups = shapes[key]
    if isinstance(groups, Tensor):
        is_usable = groups.ndim == 1 and not groups.is_floating_point()
    else:
        is_usable = isinstance(groups, list | tuple) and all(isinstance(group, str | int) for group in groups)
    if not is_usable or len(groups) != len(shapes["points"]):
        raise InputError(f"group_by is {key!r}, so each sample must hold one string or integer under that key")
    return groups


def _summary(results: list[Result[_BatchResult]], thresholds: Thresholds, dataset: Any) -> dict[str, Any]:
    shapes = [index for result in results for index in result.samples]
    batches = [result.value for result in results]
    counts = torch.cat([batch.counts for batch in batches]).double()
    scores = scores_of(counts, thresholds, lambda rows: name_samples(dataset, sorted(shapes[row] for row in rows)))
    if surfaces := [row for batch in batches for row in batch.surfaces]:
        scores |= {key: counts.new_tensor([row[key] for row in surfaces]) for key in surfaces[0]}
    order = torch.tensor(shapes).argsort()
    scores = {key: values[order] for key, values in scores.items()}

    means = _means(scores)
    summary: dict[str, Any] = means | thresholds.best(means)
    if groups := [group for batch in batches for group in _as_list(batch.groups)]:
        summary |= _by_group(scores, [groups[row] for row in order.tolist()])
    return summary | {f"per_shape_{key}": values.float() for key, values in scores.items()}


def _as_list(groups: Tensor | Sequence[str | int]) -> list[str | int]:
    return groups.tolist() if isinstance(groups, Tensor) else list(groups)


def _means(scores: Mapping[str, Tensor]) -> dict[str, float]:
    return {key: values.mean().item() for key, values in scores.items()}


def _by_group(scores: Mapping[str, Tensor], groups: list[str | int]) -> dict[str, Any]:
    """The groups come in the order in which the dataset first has them."""
    members: dict[str | int, list[int]] = {}
    for row, group in enumerate(groups):
        members.setdefault(group, []).append(row)
    table = {
        group: {"count": len(rows)} | _means({key: values[rows] for key, values in scores.items()})
        for group, rows in members.items()
    }
    means = {f"group_mean_{key}": statistics.fmean(row[key] for row in table.values()) for key in scores}
    return means | {"per_group": table}
