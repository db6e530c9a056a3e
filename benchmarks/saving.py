"""How long a save blocks training, beside `accelerator.save_state`, and how much host memory it adds."""

import argparse
import statistics
import tempfile
import time

import psutil
import torch
from accelerate import Accelerator

from accel_train.checkpoint.folder import RunFolder
from accel_train.checkpoint.state import collect
from accel_train.checkpoint.writer import Writer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--layers", type=int, default=72 if torch.cuda.is_available() else 12, help="of 4M parameters each")
arguments = parser.parse_args()

accelerator = Accelerator()
model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(arguments.layers))).to(accelerator.device)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), fused=True))
model(torch.ones(1, 2048, device=accelerator.device)).sum().backward()
optimizer.step()
size = 3 * sum(parameter.nbytes for parameter in model.parameters())
process, ours, theirs = psutil.Process(), [], []

with tempfile.TemporaryDirectory(dir=".") as path:
    folder = RunFolder(path)
    writer, before, peak = Writer(folder, is_main=True), process.memory_info().rss, 0
    for step in range(6):
        start = time.perf_counter()
        writer.start(
            writer.snapshot(collect(model, {"main": optimizer}, step)), lambda: folder.prune(1), in_background=True
        )
        ours.append(time.perf_counter() - start)
        while writer._thread.is_alive():
            peak = max(peak, process.memory_info().rss - before)
            time.sleep(0.005)
        writer.wait()
        start = time.perf_counter()
        accelerator.save_state(f"{path}/accelerate-{step}")
        theirs.append(time.perf_counter() - start)

stall, reference = statistics.median(ours[1:]), statistics.median(theirs[1:])
print(f"{size / 2**30:.2f} GiB of state on {accelerator.device.type}; medians of 5")
print(f"ours {stall:.3f} s (the first, which allocates the buffers: {ours[0]:.3f} s)")
print(f"save_state {reference:.3f} s; ours is 1/{reference / stall:.1f} of that")
print(f"extra host memory: {peak / size:.2f} copies of the state")
