"""IoU and accuracy of each shape from an occupancy decoder's logits, at one threshold or several."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from accel_train.errors import InputError

Decode = Callable[[Any, Tensor], Tensor]


def queries_at_once(device: torch.device, chunk_size: int | None = None, shapes: int = 1) -> int:
    """Per shape, unless `chunk_size` says: a CPU decodes fastest what fits its cache, and a GPU a lot at once."""
    if chunk_size is None:
        return max(1, (2**14 if device.type == "cpu" else 2**19) // shapes)
    if chunk_size < 1:
        raise InputError(f"chunk_size must be positive, not {chunk_size}")
    return chunk_size


def logit_of(threshold: float, name: str = "threshold") -> float:
    """The logit at which the probability of being inside is `threshold`."""
    if not isinstance(threshold, Real) or not 0 < threshold < 1:
        raise InputError(f"{name} must be a probability above 0 and below 1, not {threshold!r}. A logit of 0 is 0.5.")
    return math.log(threshold / (1 - threshold))


class Thresholds:
    """The threshold of `iou` and `accuracy`, and those of a sweep, each of which adds a score `iou_at_<threshold>`."""

    def __init__(self, threshold: float = 0.5, sweep: Sequence[float] = ()) -> None:
        if isinstance(sweep, str) or not isinstance(sweep, Iterable):
            raise InputError(f"threshold_sweep must be a list of probabilities, such as [0.3, 0.4, 0.5], not {sweep!r}")
        values = sweep.tolist() if isinstance(sweep, Tensor) else list(sweep)
        for value in values:
            logit_of(value, "each of threshold_sweep")
        # Six digits, so that a key does not show the rounding errors of a linspace, and names the value that was used.
        self.sweep = {f"iou_at_{value:.6g}": float(f"{value:.6g}") for value in sorted(values)}
        self.threshold = threshold
        self.logits = [logit_of(value) for value in (threshold, *self.sweep.values())]

    def best(self, means: Mapping[str, float]) -> dict[str, float]:
        """The sweep's `best_threshold` and `best_iou`, from the mean scores. Of equals, the nearest to 0.5 wins."""
        if not self.sweep:
            return {}
        key = max(self.sweep, key=lambda key: (means[key], -abs(self.sweep[key] - 0.5)))
        return {"best_threshold": self.sweep[key], "best_iou": means[key]}


def _count(logits: Tensor, labels: Tensor, thresholds: Thresholds) -> Tensor:
    """Per shape and threshold: intersection, union, queries and NaN logits, as int64 [B, T, 4]."""
    logits, labels = (x[..., 0] if x.ndim == 3 and x.shape[-1] == 1 else x for x in (logits, labels))
    if logits.shape != labels.shape or logits.ndim < 2 or not logits.shape[1]:
        raise InputError(
            f"logits and labels must both be [shapes, queries], not {list(logits.shape)} and {list(labels.shape)}"
        )
    logits, labels = logits.flatten(1), labels.flatten(1)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))  # 16 bits would round the threshold
    true = labels if labels.dtype == torch.bool else labels > 0.5
    broken = logits.amax(1).isnan().long()
    queries = torch.full_like(broken, logits.shape[1])
    by_threshold = []
    for level in thresholds.logits:
        predicted = logits >= level
        by_threshold.append(torch.stack([(predicted & true).sum(1), (predicted | true).sum(1), queries, broken], dim=1))
    return torch.stack(by_threshold, dim=1)


def count_in_chunks(
    decode: Decode, latents: Any, points: Tensor, labels: Tensor, thresholds: Thresholds, chunk_size: int | None = None
) -> Tensor:
    """The counts from which `scores_of` works, with a row for each shape. Each query is decoded once."""
    if not isinstance(points, Tensor):
        raise InputError("the shapes of a batch have different numbers of queries. Use a batch size of 1.")
    if points.ndim != 3 or points.shape[:2] != labels.shape[:2]:
        raise InputError(
            f"points must be [shapes, queries, 3] with one label each, not {list(points.shape)} "
            f"with labels {list(labels.shape)}"
        )
    chunk_size = queries_at_once(points.device, chunk_size, len(points))
    counts = points.new_zeros((len(points), len(thresholds.logits), 4), dtype=torch.int64)
    for queries, truth in zip(points.split(chunk_size, 1), labels.split(chunk_size, 1), strict=True):
        counts += _count(decode(latents, queries), truth, thresholds)
    return counts


def scores_of(
    counts: Tensor, thresholds: Thresholds, name: Callable[[list[int]], str] = lambda rows: f"{rows} of the batch"
) -> dict[str, Tensor]:
    """Each shape's scores. `name` says which shapes some rows are, for an error."""
    both, either, queries, broken = counts.unbind(2)
    if broken.any():
        rows = broken[:, 0].nonzero()[:, 0].tolist()
        raise InputError(f"NaN logits for shapes {name(rows)}. Check the decoder's weights.")
    iou, *swept = torch.where(either == 0, 1.0, both / either).unbind(1)
    accuracy = (queries - either + both) / queries
    return {"iou": iou, "accuracy": accuracy[:, 0]} | dict(zip(thresholds.sweep, swept, strict=True))


def occupancy_scores(logits: Tensor, labels: Tensor, *, threshold: float = 0.5) -> dict[str, Tensor]:
    """Per-shape `iou` and `accuracy` [B] from logits and 0/1 labels [B, Q].

    An empty union scores 1, and a NaN logit is an error.

    Args:
        logits: one for each of the Q queries of B shapes.
        labels: true, or above 0.5, where a query is inside.
        threshold: the probability from which a query counts as occupied. At 0.5, that is logit ≥ 0.

    Example:
        >>> import torch, accel_train as at
        >>> at.occupancy_scores(torch.tensor([[2.0, 1.0, -1.0, -3.0]]), torch.tensor([[1, 0, 0, 0]]))
        {'iou': tensor([0.5000]), 'accuracy': tensor([0.7500])}
    """
    thresholds = Thresholds(threshold)
    return scores_of(_count(logits, labels, thresholds), thresholds)


def score_shapes(
    decode: Decode, shapes: Iterable[tuple[Any, Tensor, Tensor]], thresholds: Thresholds
) -> dict[str, Tensor]:
    """The scores of shapes, each its latents, points [Q, 3] and labels [Q], with one host read for all."""
    by_shape = [
        count_in_chunks(decode, latents, points[None], labels[None], thresholds) for latents, points, labels in shapes
    ]
    return scores_of(torch.cat(by_shape), thresholds)
