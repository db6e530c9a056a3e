"""The runs in fixtures/release-*, each stopped at step 3 by that release, with where its unbroken run ended.

Every sample and every forward pass draws noise, so the weights agree only if the samples and the noise do.
`python tests/stored_runs.py` writes those of a new release.
"""

import contextlib
import json
import random
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
from orders import from_tar, point
from ranks import on_ranks
from toys import EVERYTHING, Averaged, Points, Regression, fit, rows, saved

import accel_train as at

FIXTURES = Path(__file__).resolve().parent / "fixtures"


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


class Growing(Regression):
    """Adds rows, keeps plain attributes and a generator, and has a loss that is a ratio of sums over the batch."""

    def __init__(self):
        super().__init__(width=3, dropout=0.2)
        self.offsets = torch.nn.Parameter(torch.zeros(1, 3))
        self.gain, self.centre, self.rng = 1.0, torch.zeros(3), np.random.default_rng(0)

    def predict(self, batch):
        return self.gain * super().predict(batch) + self.offsets.sum(0) + self.centre

    def loss(self, outputs, batch):
        return ((outputs - batch["y"]).square() * batch["mask"]).sum() / (outputs.abs().sum() + 1)

    def after_update(self):
        self.gain, self.centre = 0.9 * self.gain, self.centre + 0.1 * self.rng.normal()
        if self.global_step in (1, 5):
            self.edit_rows(["offsets"], append={"offsets": 0.1 * torch.randn(2, 3)})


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
    "shards": lambda: (noisy(), at.Shards(str(FIXTURES / "release-0.2/data/*.tar"), from_tar), {}),
    "stream": lambda: (noisy(), Shuffled(), {}),
    "stream-on-3": lambda: (noisy(), SplitByRank(), {}),
    "split-stream": lambda: (noisy(), SplitByRank(), {"stream_splits": "processes"}),
    "edits": lambda: (Growing(), Points(noisy=True), {"unfreeze": {"net.0": 2, "net.4": 5}, "ema": 0.5}),
    "sharded": lambda: (noisy(), Points(noisy=True), {"fsdp": {"modules": ["net.0", "net.4"]}, "ema": 0.5}),
}
PROCESSES = {"stream-on-3": 3, "split-stream": 3}
STORED = sorted(run.relative_to(FIXTURES).as_posix() for run in FIXTURES.glob("release-*/*") if run.name in RUNS)


def train(name, run_dir, stop_after=None):
    task, data, settings = RUNS[name]()
    if name == "phases":  # a bias before a BatchNorm has only rounding for a gradient, which Adam would blow up
        task.net[0].bias.requires_grad_(False)
    common = {"steps": 8, "micro_batch_size": 3, "log_every": 2, "keep": 1}
    fit(task, data, run_dir=run_dir, stop_after=stop_after, **common, **settings)


def train_on(count, *arguments):
    on_ranks(count, train, *arguments) if count > 1 else train(*arguments)


def write_release(folder):
    folder.mkdir()  # which refuses to write a release's runs again
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for name in sorted(RUNS.keys() - {"stream-on-3"}):  # only a stored run may leave its stream_splits out
            train_on(PROCESSES.get(name, 1), name, unbroken := f"{name}-unbroken")
            train_on(2 if name == "sharded" else PROCESSES.get(name, 1), name, name, 3)
            shutil.copytree(name, folder / name)
            files = {"weights": "model.safetensors"} | ({"ema": "ema.safetensors"} if "ema" in RUNS[name]()[2] else {})
            end = {key: {k: v.flatten().tolist() for k, v in saved(unbroken, f).items()} for key, f in files.items()}
            (folder / f"{unbroken}.json").write_text(json.dumps({"rows": rows(unbroken), **end}))


if __name__ == "__main__":
    import stored_runs  # so that the runs name its classes as the tests know them

    stored_runs.write_release(FIXTURES / f"release-{at.__version__.rpartition('.')[0]}")
