"""Scoring shapes by occupancy: IoU and accuracy per shape, then the mean over shapes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from accel_train.data.collating import MicroBatch
from accel_train.data.datasets import check_dataset, name_samples
from accel_train.errors import InputError
from accel_train.evaluation.passes import Pass, in_dataset_order
from accel_train.runtime.processes import Processes

if TYPE_CHECKING:
    from accelerate import Accelerator

Decode = Callable[[Any, Tensor], Tensor]


def queries_at_once(device: torch.device) -> int:
    """A CPU decodes fastest what fits its cache, and a GPU a lot at once."""
    return 2**14 if device.type == "cpu" else 2**19


def _tally(logits: Tensor, labels: Tensor) -> Tensor:
    """Per shape: intersection, union, queries and NaN logits, as int64 [B, 4]."""
    logits, labels = (x[..., 0] if x.ndim == 3 and x.shape[-1] == 1 else x for x in (logits, labels))
    if logits.shape != labels.shape or logits.ndim < 2 or not logits.shape[1]:
        raise InputError(
            f"logits and labels must both be [shapes, queries], not {list(logits.shape)} and {list(labels.shape)}"
        )
    logits, labels = logits.flatten(1), labels.flatten(1)
    predicted = logits >= 0
    true = labels if labels.dtype == torch.bool else labels > 0.5
    both, either = (predicted & true).sum(1), (predicted | true).sum(1)
    return torch.stack([both, either, torch.full_like(both, logits.shape[1]), logits.amax(1).isnan().long()], dim=1)


def _tally_in_chunks(decode: Decode, latents: Any, points: Tensor, labels: Tensor, chunk_size: int | None) -> Tensor:
    if not isinstance(points, Tensor):
        raise InputError("the shapes of a batch have different numbers of queries. Use a batch size of 1.")
    if points.ndim != 3 or points.shape[:2] != labels.shape[:2]:
        raise InputError(
            f"points must be [shapes, queries, 3] with one label each, not {list(points.shape)} "
            f"with labels {list(labels.shape)}"
        )
    if chunk_size is None:
        chunk_size = max(1, queries_at_once(points.device) // len(points))
    elif chunk_size < 1:
        raise InputError(f"chunk_size must be positive, not {chunk_size}")
    tally = points.new_zeros((len(points), 4), dtype=torch.int64)
    for queries, truth in zip(points.split(chunk_size, 1), labels.split(chunk_size, 1), strict=True):
        tally += _tally(decode(latents, queries), truth)
    return tally


def _scores(tally: Tensor, name: Callable[[list[int]], str] = lambda rows: f"{rows} of the batch") -> dict[str, Tensor]:
    both, either, queries, broken = tally.unbind(1)
    if broken.any():
        raise InputError(f"NaN logits for shapes {name(broken.nonzero()[:, 0].tolist())}. Check the decoder's weights.")
    return {"iou": torch.where(either == 0, 1.0, both / either), "accuracy": (queries - either + both) / queries}


def occupancy_scores(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Per-shape `iou` and `accuracy` [B] from logits and 0/1 labels [B, Q].

    Occupied means logit ≥ 0, an empty union scores 1, and a NaN logit is an error.

    Args:
        logits: one for each of the Q queries of B shapes.
        labels: true, or above 0.5, where a query is inside.

    Example:
        >>> import torch, accel_train as at
        >>> at.occupancy_scores(torch.tensor([[2.0, 1.0, -1.0, -3.0]]), torch.tensor([[1, 0, 0, 0]]))
        {'iou': tensor([0.5000]), 'accuracy': tensor([0.7500])}
    """
    return _scores(_tally(logits, labels))


def score_shapes(decode: Decode, shapes: Iterable[tuple[Any, Tensor, Tensor]]) -> dict[str, Tensor]:
    """`occupancy_scores` of shapes, each its latents, points [Q, 3] and labels [Q], with one host read for all."""
    tallies = [
        _tally_in_chunks(decode, latents, points[None], labels[None], None) for latents, points, labels in shapes
    ]
    return _scores(torch.cat(tallies))


def evaluate_occupancy(
    reconstruct: Callable[[Any], Any],
    decode: Decode,
    dataset: Any,
    *,
    accelerator: Accelerator | None = None,
    batch_size: int = 8,
    chunk_size: int | None = None,
    workers: int = 0,
    seed: int = 0,
) -> dict[str, Any]:
    """Score every shape of a dataset once. Every process must call this, with unwrapped models in eval mode.

    Args:
        reconstruct: a batch on the device → latents.
        decode: (latents, points [B, q, 3]) → logits [B, q].
        dataset: samples are dicts that hold `points` [Q, 3] and `labels` [Q].
        accelerator: gives the device, autocast and processes. Default: one that is built for the call.
        batch_size: shapes per call of `reconstruct`.
        chunk_size: queries per shape in one call of `decode`. Default: what suits the device.
        workers: loader processes.
        seed: each sample is seeded from this and its index, and each batch from its first sample.

    Returns:
        The floats `iou` and `accuracy`, and the tensors `per_shape_iou` and `per_shape_accuracy` in dataset order.

    Example:
        >>> import torch, accel_train as at
        >>> balls = [{"points": points, "labels": points.norm(dim=1) <= 1} for points in torch.randn(3, 1000, 3)]
        >>> at.evaluate_occupancy(lambda batch: 1.0, lambda radius, points: radius - points.norm(dim=2), balls)["iou"]
        1.0
    """
    if batch_size < 1:
        raise InputError(f"batch_size must be positive, not {batch_size}")

    def tally_batch(batch: MicroBatch) -> Tensor:
        shapes = batch.data
        if not isinstance(shapes, Mapping) or not {"points", "labels"} <= shapes.keys():
            raise InputError('each sample must be a dict with the keys "points" and "labels"')
        return _tally_in_chunks(decode, reconstruct(shapes), shapes["points"], shapes["labels"], chunk_size)

    processes = Processes(accelerator)
    check_dataset(dataset, "the dataset", processes)
    with processes.active():
        results = Pass(processes, batch_size, workers, seed=seed).over(dataset, tally_batch)
    shapes = sorted(index for result in results for index in result.samples)
    tally = in_dataset_order(results, torch.cat([result.value for result in results])).double()
    scores = _scores(tally, lambda rows: name_samples(dataset, (shapes[row] for row in rows)))
    means = {key: values.mean().item() for key, values in scores.items()}
    return means | {f"per_shape_{key}": values.float() for key, values in scores.items()}
