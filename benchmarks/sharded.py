"""Each rank's private memory and time when a model of 300M parameters is sharded among four CPU ranks. Linux only.

`python benchmarks/sharded.py` starts a run from a config, and then resumes it. Memory is the peak of RssAnon, which
leaves mapped files out, sampled every 5 ms.
"""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import accel_train as at
from accel_train.cli.train import build_trainer
from accel_train.runtime.distributed import Distributed

RANKS, WIDTH, DEPTH = 4, 2048, 72


class Wide(at.Task):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH)))

    def predict(self, batch: torch.Tensor) -> torch.Tensor:
        return self.blocks(batch)

    def loss(self, outputs: torch.Tensor, batch: torch.Tensor) -> torch.Tensor:
        return (outputs - batch).square().mean()


def data() -> torch.Tensor:
    return torch.randn(16, WIDTH)


def private_mib() -> float:
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


@contextlib.contextmanager
def measured(name: str) -> Iterator[None]:
    peaks, done, start = [private_mib()], threading.Event(), time.perf_counter()

    def watch() -> None:
        while not done.wait(0.005):
            peaks.append(private_mib())

    (watcher := threading.Thread(target=watch)).start()
    yield
    done.set()
    watcher.join()
    dist.all_gather_object(every := [0.0] * RANKS, max(peaks))
    if dist.get_rank() == 0:
        figures = " ".join(f"{peak:6,.0f}" for peak in every)
        ratio, seconds = max(every) / min(every), time.perf_counter() - start
        print(f"{name:<30}{figures} MiB  largest/smallest {ratio:.2f}  {seconds:.0f} s")


def on_each_rank(run_dir: str, stop: int) -> None:
    spec = {"task": {"class_path": "sharded.Wide"}, "train_data": {"class_path": "sharded.data"}}
    config = at.TrainConfig(**spec, run_dir=run_dir, steps=2, stop_after=stop, batch_size=RANKS, fsdp=True, keep=1)
    distributed = Distributed(shards=True)
    with measured("fresh start and a step" if stop == 1 else "resume and a step"):
        steps = build_trainer(config, distributed).steps()
        next(steps)
    with measured("save"):
        list(steps)
    distributed.leave()


if __name__ == "__main__":
    if len(sys.argv) > 1:
        on_each_rank(sys.argv[1], int(sys.argv[2]))
    else:
        print(
            f"{DEPTH * WIDTH * (WIDTH + 1) / 1e6:.0f}M parameters, which take {DEPTH * WIDTH**2 * 4 / 2**20:,.0f} MiB"
        )
        launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**20)  # or glibc keeps the memory of each unit that was gathered
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
        with tempfile.TemporaryDirectory() as folder:
            for stop in "12":
                subprocess.run([*launch, f"--nproc-per-node={RANKS}", __file__, f"{folder}/run", stop], check=True)
