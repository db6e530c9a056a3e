"""What tracing the loss adds to a step of a small ViT in four micro-batches.

It times the Trainer's step over the same step with the loss called untraced and weighted by its share, in turns.
"""

import contextlib
import io
import statistics
import tempfile
import time

import torch
from torch import nn
from torch.nn import functional as F

import accel_train as at

ROUNDS = 150
LOSSES = {
    "a plain mean": lambda logits, labels: (logits - F.one_hot(labels, 10)).square().mean(),
    "cross-entropy": F.cross_entropy,
    "a masked mean": lambda logits, labels: logits.logsumexp(1)[labels > 2].mean(),
}


class ViT(nn.Module):
    def __init__(self, width=96):
        super().__init__()
        self.embed, self.head = nn.Conv2d(3, width, 8, 8), nn.Linear(width, 10)
        options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(width, 3, 4 * width, **options) for _ in range(4)))

    def forward(self, images):
        return self.head(self.blocks(self.embed(images).flatten(2).transpose(1, 2)).mean(1))


def steps(loss_fn, folder, is_traced):
    data = torch.utils.data.TensorDataset(torch.rand(512, 3, 32, 32), torch.randint(10, (512,)))
    config = at.TrainConfig(run_dir=folder, steps=10**6, batch_size=64, micro_batch_size=16, save_every=None)
    trainer = at.Trainer(at.Supervised(ViT(), loss_fn), data, config)
    next(loop := trainer.steps())
    if not is_traced:  # as a batch that is not split runs
        objective = trainer._state.engine.objective
        objective.splits_loss, objective.module._compute = False, at.task.loss_terms
    return loop


def seconds(loop):
    start = time.perf_counter()
    next(loop)
    return time.perf_counter() - start


torch.set_num_threads(1)
for name, loss_fn in LOSSES.items():
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        traced, plain = (steps(loss_fn, f"{folder}/{is_traced}", is_traced) for is_traced in (True, False))
        pairs = [(seconds(traced), seconds(plain)) for _ in range(ROUNDS)]
        plain.close(), traced.close()
    ratio, step_s = statistics.median(a / b for a, b in pairs), statistics.median(b for _, b in pairs)
    print(f"{name}: {ratio - 1:+.1%} on a step of {1000 * step_s:.0f} ms")
