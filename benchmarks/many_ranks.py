"""One rank's host time and traffic in jobs of 8, 256 and 4,096 ranks, simulated in one process.

torch's fake process group, a private interface, returns from each collective at once. So this shows what the Trainer's
own work and messages grow with, and nothing of a network. Each rank has the same share of the batch at every size.
"""

import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import accel_train as at

STEPS, PER_RANK, WIDTH = 100, 4, 4096  # each of 4,096 ranks has a row
received = [0]  # bytes, over the host's groups


def pretend(ranks: int, rank: int) -> None:
    """Every other rank is taken to say what this one does."""
    import torch.testing._internal.distributed.fake_pg

    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
    dist.init_process_group("fake", rank=rank, world_size=ranks, store=dist.HashStore())
    new_group, all_reduce = dist.new_group, dist.all_reduce

    def all_gather_object(values: list[Any], value: Any, group: Any = None) -> None:
        values[:] = [pickle.loads(data) for data in [pickle.dumps(value)] * ranks]
        received[0] += len(pickle.dumps(value)) * ranks

    def gather(tensor: torch.Tensor, shares: list[torch.Tensor], *_: Any, **__: Any) -> None:
        for share in shares:
            share.copy_(tensor)
        received[0] += tensor.nbytes * ranks

    def gather_object(report: Any, reports: list[Any], *_: Any) -> None:
        all_gather_object(reports, report)
        reports[:] = [report and (f"{number}-{report[0]}", *report[1:]) for number, report in enumerate(reports)]

    def counted_all_reduce(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        received[0] += tensor.nbytes
        return all_reduce(tensor, *args, **kwargs)

    dist.new_group = lambda *args, backend=None, **kwargs: new_group(*args, **kwargs)
    dist.all_gather_object, dist.gather, dist.gather_object = all_gather_object, gather, gather_object
    dist.all_reduce = counted_all_reduce


def measure(ranks: int) -> None:
    pretend(ranks, rank=0)
    net = nn.Linear(8, WIDTH)
    task, data = at.Supervised(net, nn.functional.mse_loss), [(torch.zeros(8), torch.zeros(WIDTH))] * 64
    with tempfile.TemporaryDirectory() as folder:
        config = at.TrainConfig(run_dir=f"{folder}/run", steps=STEPS, batch_size=PER_RANK * ranks, lr=0.0, fsdp=True)
        marks = [(time.process_time(), 0)]
        for _ in at.Trainer(task, data, config).steps():
            marks.append((time.process_time(), received[0]))
        marks.append((time.process_time(), received[0]))
    costs = [(b[0] - a[0], b[1] - a[1]) for a, b in zip(marks, marks[1:], strict=False)]  # noqa: RUF007
    step = tuple(map(statistics.median, zip(*costs[2:49], strict=True)))
    parts = {"start": costs[0], "step": step, "step with a report": costs[49], "save": costs[-1]}
    figures = (f"{name} {seconds * 1000:,.1f} ms {size / 1024:,.1f} KiB" for name, (seconds, size) in parts.items())
    print(f"{ranks:>6,} ranks:", ";  ".join(figures), flush=True)
    os._exit(0)  # a fake group has nothing to close


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure(int(sys.argv[1]))
    for ranks in (8, 256, 4096):
        subprocess.run([sys.executable, __file__, str(ranks)], check=True)
