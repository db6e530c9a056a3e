"""Scores of frozen features [N, D]. None of them draws a random number."""

import torch
import torch.nn.functional as F
from torch import Tensor


def held_out(labels: Tensor) -> Tensor:
    """Marks every fifth sample of each class, from its second on. Probes are fitted on the others."""
    order = labels.argsort(stable=True)
    ranks = torch.arange(len(labels), device=labels.device) - torch.searchsorted(labels[order], labels[order])
    return (ranks % 5 == 1)[order.argsort()]


def linear_probe(features: Tensor, labels: Tensor, queries: Tensor, strength: float, one_scale: bool = False) -> Tensor:
    """The classes of `queries`, by logistic regression on standardized features with a penalty of strength·‖W‖²/2.

    With `one_scale`, all features are divided by their mean spread, so that those that hardly vary stay small.
    """
    mean, spread = features.mean(0), features.std(0, correction=0).clamp(min=1e-6)
    if one_scale:
        spread = spread.mean()
    features, queries = (features - mean) / spread, (queries - mean) / spread
    # Along the principal axes, scaled by a bound on the curvature, L-BFGS finds the same optimum in far fewer steps.
    variances, axes = torch.linalg.eigh(features.T @ features)
    scales = (variances.clamp(min=0) / 20 + strength).rsqrt()
    features, queries = (
        F.pad(rows @ axes * scales, (0, 1), value=(20 / len(labels)) ** 0.5) for rows in (features, queries)
    )
    penalty = F.pad(strength * scales**2, (0, 1))[:, None]
    truth = F.one_hot(labels).to(features.dtype)
    weights = features.new_zeros(features.shape[1], truth.shape[1])

    def objective() -> Tensor:
        log_odds = (features @ weights).log_softmax(1)
        weights.grad = features.T @ (log_odds.exp() - truth) + penalty * weights
        return (penalty * weights**2).sum() / 2 - (log_odds * truth).sum()

    torch.optim.LBFGS(
        [weights], max_iter=300, history_size=10, tolerance_grad=1e-4, line_search_fn="strong_wolfe"
    ).step(objective)
    return (queries @ weights).argmax(1)


def tuned_linear_probe(features: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
    """`linear_probe` with the penalty that does best on a fifth of `features`."""
    check = held_out(labels)

    def hits(strength: float) -> int:
        return int((linear_probe(features[~check], labels[~check], features[check], strength) == labels[check]).sum())

    return linear_probe(features, labels, queries, max((1, 20, 400), key=hits))


def nearest_neighbours(features: Tensor, labels: Tensor, queries: Tensor, k: int = 20) -> Tensor:
    """The classes of `queries`, by a vote of the `k` nearest in cosine similarity s, each with weight exp(s / 0.07)."""
    mean = features.mean(0)
    features, queries = F.normalize(features - mean), F.normalize(queries - mean)
    classes, answers = int(labels.max()) + 1, []
    for chunk in queries.split(512):
        similarity, nearest = (chunk @ features.T).topk(min(k, len(features)))
        votes = F.one_hot(labels[nearest], classes) * (similarity / 0.07).exp()[..., None]
        answers.append(votes.sum(1).argmax(1))
    return torch.cat(answers)


def effective_rank(features: Tensor) -> float:
    """The number of directions in use (Roy and Vetterli, 2007): exp of the entropy of the centred singular values.

    It is 0 where all images have the same features.
    """
    values = torch.linalg.svdvals(features - features.mean(0))
    return float(torch.special.entr(values / values.sum()).sum().exp()) if values.sum() > 1e-9 else 0.0


def probe_scores(features: Tensor, labels: Tensor) -> dict[str, float]:
    """Accuracies on the held-out fifth. Negative labels mean none, and without two classes there is no score."""
    features, labels = features[labels >= 0], labels[labels >= 0].unique(return_inverse=True)[1]
    test = held_out(labels)
    if not test.any() or labels.max() == 0:
        return {}
    answers = {
        "probe_accuracy": tuned_linear_probe(features[~test], labels[~test], features[test]),
        "probe_accuracy_baseline": labels[~test].bincount().argmax(),
        "knn_accuracy": nearest_neighbours(features[~test], labels[~test], features[test]),
    }
    return {name: int((answer == labels[test]).sum()) / int(test.sum()) for name, answer in answers.items()}
