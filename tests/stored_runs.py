"""The runs in fixtures/release-0.2, each stopped at step 3 by that release, with where its unbroken run ended.

Every sample and every forward pass draws noise, so the weights agree only if the samples and the noise do.
"""

import random
from pathlib import Path

import numpy as np
import torch
from orders import from_tar, point
from toys import EVERYTHING, Averaged, Points, Regression, fit

import accel_train as at

FOLDER = Path(__file__).parent / "fixtures/release-0.2"


class Curriculum(Points):
    """Holds generators of its own, and hears of epochs and steps."""

    def __init__(self):
        super().__init__(noisy=True)
        self.rng, self.generator, self.epoch, self.step = np.random.default_rng(), torch.Generator(), 0, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def set_step(self, step):
        self.step = step

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        noise = 0.3 * (torch.randn(4, generator=self.generator) + float(self.rng.normal()))
        return sample | {"x": sample["x"] + noise + 0.1 * self.epoch + 0.05 * self.step}


class Shuffled(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield from map(point, random.sample(range(21), 21))


class SplitByRank(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield from map(point, range(torch.distributed.get_rank(), 29, torch.distributed.get_world_size()))


def noisy():
    return Regression(width=3, dropout=0.2)


def with_phases():
    head = {"parameters": "net.4", "phase": "head", "optimizer": "SGD", "schedules": {"momentum": 0.5}, "every": 2}
    return Regression(width=3, dropout=0.2, norm=True), Points(noisy=True), {"optimizers": {"head": head}, "ema": 0.7}


RUNS = {
    "plain": lambda: (Averaged(width=3, norm=False), Points(noisy=True), EVERYTHING),
    "generators": lambda: (noisy(), Curriculum(), {}),
    "phases": with_phases,
    "frozen": lambda: (noisy(), Points(noisy=True), {"freeze": ["net.0"], "save_frozen": False, "ema": 0.5}),
    "shards": lambda: (noisy(), at.Shards(str(FOLDER / "data/*.tar"), from_tar), {}),
    "stream": lambda: (noisy(), Shuffled(), {}),
    "stream-on-3": lambda: (noisy(), SplitByRank(), {}),
}
PROCESSES = {"stream-on-3": 3}


def train(name, run_dir, stop_after=None):
    task, data, settings = RUNS[name]()
    if name == "phases":  # a bias before a BatchNorm has only rounding for a gradient, which Adam would blow up
        task.net[0].bias.requires_grad_(False)
    common = {"steps": 8, "micro_batch_size": 3, "log_every": 2, "keep": 1}
    fit(task, data, run_dir=run_dir, stop_after=stop_after, **common, **settings)
