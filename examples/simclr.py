"""SimCLR (Chen et al., 2020) with a batch of 256 in micro-batches of 32. Every picture meets all 255 others.

No label is used in training. The score is that of a nearest-neighbour classifier that has 50 labelled pictures.

Data: scikit-learn's copy of the UCI optical digits (Alpaydin and Kaynak, 1998).
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import accel_train as at

LABELLED = 50


def distorted(pictures):
    """Shifted, turned, stretched and noisy. The second pass over a micro-batch draws the same numbers."""
    count, device = len(pictures), pictures.device
    warp = torch.eye(2, 3, device=device) + 0.12 * torch.randn(count, 2, 3, device=device)
    moved = F.grid_sample(pictures, F.affine_grid(warp, pictures.shape, align_corners=False), align_corners=False)
    return moved * (0.6 + 0.8 * torch.rand(count, 1, 1, 1, device=device)) + 0.15 * torch.randn_like(moved)


def nearest_neighbour(features, labels):
    """The accuracy with the labels of 50 of the pictures, as a mean over seven choices of those."""
    features, scores = F.normalize(features), []
    for choice in range(7):
        is_known = torch.arange(len(labels)) // LABELLED == choice
        nearest = (features[~is_known] @ features[is_known].T).argmax(1)
        scores.append((labels[is_known][nearest] == labels[~is_known]).float().mean())
    return sum(scores) / len(scores)


class SimCLR(at.Task):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.GELU(), nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.GELU()),
            *(nn.Flatten(), nn.Linear(512, 128), nn.LayerNorm(128), nn.GELU(), nn.Linear(128, 16)),
        )

    def predict(self, batch):
        return [F.normalize(self.encoder(distorted(batch[0]))) for _ in range(2)]

    def batch_loss(self, views):  # each is [256, 16], whatever the micro-batch size and the number of processes
        both = torch.cat(views)
        similarity = (both @ both.T / 0.5).fill_diagonal_(-torch.inf)
        return F.cross_entropy(similarity, torch.arange(len(both), device=both.device).roll(len(both) // 2))

    def evaluate(self, batch):
        return {"features": self.encoder(batch[0]), "pixels": batch[0].flatten(1), "label": batch[1]}

    def summarize(self, rows):
        accuracy, baseline = (nearest_neighbour(rows[key], rows["label"]) for key in ("features", "pixels"))
        return {"accuracy": accuracy, "accuracy_baseline": baseline}


def main(steps, out):
    digits = load_digits()
    pictures, labels = torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)
    config = at.TrainConfig(
        run_dir=out,
        steps=steps,
        batch_size=256,
        micro_batch_size=32,
        lr=at.Cosine(5e-3, warmup_fraction=0.1),
        eval_at_start=True,
    )
    torch.manual_seed(0)
    val = TensorDataset(pictures[1400:], labels[1400:])
    run = at.Trainer(SimCLR(), TensorDataset(pictures[:1400]), config, val_data=val).fit()
    learnt, pixels, untrained = run.metrics["val/accuracy"], run.metrics["val/accuracy_baseline"], run.history[0]
    print(f"accuracy: {learnt:.3f} with SimCLR, {pixels:.3f} on raw pixels, {untrained['val/accuracy']:.3f} untrained")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--out", default="runs/simclr")
    main(**vars(parser.parse_args()))
