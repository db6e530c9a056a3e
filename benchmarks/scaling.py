"""Time per unit and peak memory at ten times the steps, samples and queries, each in a process of its own."""

import contextlib
import io
import multiprocessing
import resource
import tempfile
import time

import torch

import accel_train as at
from accel_train.runtime.console import text_table


class Generated(torch.utils.data.Dataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.full((64,), index % 10 / 10), index % 10


def train(steps, samples):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
        task = at.Supervised(model, torch.nn.functional.cross_entropy)
        for step in at.Trainer(task, Generated(samples), at.TrainConfig(run_dir=folder, steps=steps + 50)).steps():
            if step == 50:
                start = time.perf_counter()
        return (time.perf_counter() - start) / steps


def score(queries):
    decoder = torch.nn.Sequential(torch.nn.Linear(3, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))
    shapes = [{"points": torch.rand(queries, 3), "labels": torch.ones(queries, dtype=torch.bool)}] * 16
    start = time.perf_counter()
    at.evaluate_occupancy(lambda batch: None, lambda _, points: decoder.to(points.device)(points), shapes, batch_size=1)
    return (time.perf_counter() - start) / (16 * queries / 1000)


def measure(function, *arguments):
    return f"{function(*arguments) * 1000:.3f}", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


if __name__ == "__main__":
    jobs = {
        "2,000 steps, 1M samples": (train, 2000, 10**6),
        "20,000 steps, 1M samples": (train, 20_000, 10**6),
        "2,000 steps, 10M samples": (train, 2000, 10**7),
        "100,000 queries a shape": (score, 10**5),
        "1M queries a shape": (score, 10**6),
    }
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = [[name, *pool.apply(measure, job)] for name, job in jobs.items()]
    print(text_table(["job", "ms per step or 1,000 queries", "peak MiB"], rows))
