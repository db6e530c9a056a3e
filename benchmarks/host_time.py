"""The loop's own cost: our step over that of a bare Accelerate loop with fused AdamW.

The models are narrow and run on the CPU, so that the host is the bottleneck, as it is on a fast GPU.

    python benchmarks/host_time.py --processes 1 2
    python benchmarks/host_time.py mlp --processes 2 4 8
"""

import argparse
import contextlib
import copy
import io
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn
from torch.nn import functional as F

import accel_train as at

COLUMNS = ["processes", "case", "bare ms", "our ms", "ratio", "bare exchanges", "ours"]


class Case(NamedTuple):
    depth: int
    norm: type[nn.Module]
    batch_size: int  # of each process
    steps: int  # of each round
    has_ema: bool = False

    def model(self):
        layers = (nn.Sequential(nn.Linear(32, 32), self.norm(32), nn.GELU()) for _ in range(self.depth))
        return nn.Sequential(*layers)


CASES = {
    "mlp": Case(2, nn.Identity, 32, 50),
    "deep": Case(48, nn.LayerNorm, 8, 10),
    "batch-norm": Case(48, nn.BatchNorm1d, 8, 10),
    "ema": Case(48, nn.LayerNorm, 8, 10, has_ema=True),
    "wide-batch": Case(2, nn.Identity, 1024, 50),
}


class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.x, self.y = torch.randn(8192, 32), torch.randint(32, (8192,))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


class Averaged(at.Supervised):
    def __init__(self, model, loss_fn):
        super().__init__(model, loss_fn)
        self.average = copy.deepcopy(model)
        at.freeze(self.average)

    def after_update(self):
        at.ema_update(self.average, self.model, 0.99)


def bare_steps(case, data, accelerator):
    model = case.model()
    live = list(model.parameters())
    average = [parameter.detach().clone() for parameter in live]
    loader = torch.utils.data.DataLoader(data, case.batch_size, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(live, weight_decay=0, fused=True), loader)
    while True:
        for x, y in loader:
            accelerator.backward(F.cross_entropy(model(x), y))
            accelerator.clip_grad_norm_(live, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if case.has_ema:
                with torch.no_grad():
                    torch._foreach_lerp_(average, live, 0.01)
            yield


class Round(NamedTuple):
    """For one step: its time, and the exchanges over DDP's process group."""

    ms: float
    exchanges: float


def take_round(steps, count):
    def exchanges():
        return dist.group.WORLD._get_sequence_number_for_group() if dist.is_initialized() else 0

    start, before = time.perf_counter(), exchanges()
    for _ in itertools.islice(steps, count):
        pass
    return Round(1000 * (time.perf_counter() - start) / count, (exchanges() - before) / count)


def measure(case, accelerator, rounds):
    """The two loops take turns, so that both meet the same load on the machine."""
    data, count = Rows(), accelerator.num_processes
    task = (Averaged if case.has_ema else at.Supervised)(case.model(), F.cross_entropy)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        settings = {"steps": 10**6, "batch_size": case.batch_size * count, "clip_norm": 1.0, "save_every": None}
        trainer = at.Trainer(task, data, at.TrainConfig(run_dir=folder, **settings))
        loops = bare_steps(case, data, accelerator), trainer.steps()
        pairs = [[take_round(steps, case.steps) for steps in loops] for _ in range(1 + rounds)][1:]
        loops[1].close()
    bare_ms, our_ms = (statistics.mean(each.ms for each in rounds) for rounds in zip(*pairs, strict=True))
    bare, ours = pairs[-1]
    return [f"{number:.2f}" for number in (bare_ms, our_ms, our_ms / bare_ms)] + [
        f"{number:g}" for number in (bare.exchanges, ours.exchanges)
    ]


def print_row(cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def launch(count):
    """A single process gets no launcher, under which the bare loop would pay for DDP."""
    launcher = ["-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node", str(count)]
    command = [sys.executable, *(launcher if count > 1 else ()), *sys.argv, "--launched"]
    subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}, check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; default: all")
    parser.add_argument("--processes", nargs="+", type=int, default=[1])
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--launched", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.launched:
        print_row(COLUMNS)
        print_row(["---"] * len(COLUMNS))
        for count in arguments.processes:
            launch(count)
        return
    accelerator = Accelerator(cpu=True)
    for name in arguments.cases or CASES:
        torch.manual_seed(0)
        cells = measure(CASES[name], accelerator, arguments.rounds)
        if accelerator.is_main_process:
            print_row([accelerator.num_processes, name, *cells])
    accelerator.wait_for_everyone()


if __name__ == "__main__":
    main()
