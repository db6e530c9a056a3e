"""What an edit of rows costs: its time beside a step's, and the process's memory over many edits. Linux only.

python benchmarks/rebuild.py
accelerate launch --multi_gpu --num_processes 2 benchmarks/rebuild.py
"""

import argparse
import re
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import accel_train as at

WIDTHS = {"means": 3, "scales": 3, "rotations": 4, "colours": 3, "opacities": 1}


class Rows(at.Task):
    """Its loss is about the cheapest that reaches every row, so that no renderer's time flatters the edit."""

    def __init__(self, rows):
        super().__init__()
        self.splats = nn.ParameterDict({name: nn.Parameter(torch.rand(rows, width)) for name, width in WIDTHS.items()})

    def predict(self, batch):
        return batch * sum(rows.square().mean() for rows in self.splats.values())

    def loss(self, outputs, batch):
        return outputs.mean()

    def replace_some(self):
        keep = torch.rand(len(self.splats.means), device=self.splats.means.device) > 0.05
        self.edit_rows("splats", keep, {f"splats.{name}": rows.detach()[~keep] for name, rows in self.splats.items()})


def private_mib():
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def main(rows, edits, out):
    """Every second step follows an edit. Its time holds the edit, the rebuild and the step itself."""
    task, times, memory = Rows(rows), [], []
    config = at.TrainConfig(run_dir=out, steps=2 * edits + 3, batch_size=8, ema=0.99, save_every=None, log_every=1000)
    trainer = at.Trainer(task, torch.ones(8), config)
    for step in trainer.steps():
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter())
        if step % 2 and step < 2 * edits:
            memory.append(private_mib())
            task.replace_some()
    edited, plain = (statistics.median(times[i + 1] - times[i] for i in range(first, 2 * edits, 2)) for first in (0, 1))
    say = trainer.accelerator.print
    say(f"a step: {1000 * plain:.0f} ms; an edit: {1000 * (edited - plain):.0f} ms, or {edited / plain - 1:.1f} steps")
    fifths = [statistics.median(part.tolist()) for part in torch.tensor(memory).chunk(5)]
    say(f"private MiB, the median of each fifth of {edits} edits:", *(f"{mib:.0f}" for mib in fifths))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--edits", type=int, default=150)
    with tempfile.TemporaryDirectory() as folder:
        main(**vars(parser.parse_args()), out=f"{folder}/run")
