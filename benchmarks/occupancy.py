"""`evaluate_occupancy` beside a per-shape loop with `.item()`, at 100,000 queries a shape."""

import statistics
import time

import torch
from torch import nn

import accel_train as at

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
mlp = nn.Sequential(nn.Linear(24, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1, bias=False)).to(device)
points = torch.rand(256 if device == "cuda" else 32, 100_000, 3) * 2 - 1
shapes = [{"planes": torch.randn(3, 8, 32, 32), "points": p, "labels": p.norm(dim=1) < 0.8} for p in points]


def decode(planes, queries):
    pairs = queries[..., ::2], queries[..., :2], queries[..., 1:]
    reads = [nn.functional.grid_sample(planes[:, i], p[:, None], align_corners=True) for i, p in enumerate(pairs)]
    return mlp(torch.cat(reads, 1)[:, :, 0].mT)[..., 0]


@torch.no_grad()
def per_shape():
    ious, accuracies = [], []
    for shape in torch.utils.data.DataLoader(shapes):
        inside, labels = decode(shape["planes"].to(device), shape["points"].to(device)) >= 0, shape["labels"].to(device)
        ious.append(((inside & labels).sum() / (inside | labels).sum()).item())
        accuracies.append((inside == labels).float().mean().item())
    return statistics.mean(ious)


def ours():
    return at.evaluate_occupancy(lambda batch: batch["planes"], decode, shapes)["iou"]


times, scores = {per_shape: [], ours: []}, {}
for _ in range(6):
    for function, record in times.items():
        start = time.perf_counter()
        scores[function] = function()
        record.append((time.perf_counter() - start) * 1000 / len(shapes))
assert abs(scores[ours] - scores[per_shape]) < 1e-4, scores
loop_ms, our_ms = (statistics.median(record[1:]) for record in times.values())
print(f"{device}, ms per shape, medians of 5: loop {loop_ms:.2f}, ours {our_ms:.2f}, {loop_ms / our_ms:.2f}x as fast")
