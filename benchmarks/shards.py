"""Samples per second from tar files of JPEGs, beside webdataset, and the time to the first batch late in a run."""

import argparse
import functools
import io
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import webdataset
from PIL import Image

import accel_train as at
from accel_train.data.datasets import order_of
from accel_train.data.loader import Loader
from accel_train.data.order import Layout, Plan
from accel_train.runtime.console import text_table

BATCH = 64


def write_files(folder, files, samples, side):
    noise = np.random.default_rng(0)
    pictures = []
    for _ in range(64):
        coarse = Image.fromarray(noise.integers(0, 256, (side // 8, side // 8, 3), dtype=np.uint8))
        coarse.resize((side, side), Image.Resampling.BICUBIC).save(encoded := io.BytesIO(), "JPEG", quality=90)
        pictures.append(encoded.getvalue())
    for number in range(files):
        with open(folder / f"{number:03d}.tar", "wb") as file, webdataset.TarWriter(file) as writer:
            for index in range(samples):
                writer.write({"__key__": f"{number}-{index}", "jpg": pictures[index % 64], "cls": index % 1000})
    return sorted(map(str, folder.glob("*.tar")))


def decoded(sample):
    return torch.from_numpy(np.array(Image.open(io.BytesIO(sample["jpg"])))), int(sample["cls"])


def undecoded(sample):
    return len(sample["jpg"]), int(sample["cls"])


def ours(urls, transform, workers, steps, start=0):
    """The loader that the Trainer uses, from the dataset's construction on."""
    shards, layout = at.Shards(urls, transform, cache_dir=Path(urls[0]).parent / "cache"), Layout(0, BATCH, BATCH)
    specs = Plan(layout).specs(order_of(shards, layout), start, start + steps)
    with Loader(shards, specs, torch.device("cpu"), workers) as loader:
        return sum(len(batch.data[1]) for batch in loader)


def theirs(urls, transform, workers, steps):
    """As its README advises: shards and samples shuffled, and batches made in the workers."""
    stream = webdataset.WebDataset(urls, shardshuffle=100).shuffle(1000).map(transform)
    loader = torch.utils.data.DataLoader(stream, BATCH, num_workers=workers)
    return sum(len(labels) for _, labels in itertools.islice(loader, steps))


def seconds(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=8)
    parser.add_argument("--samples", type=int, default=1024, help="in each file")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    steps, rows = arguments.files * arguments.samples // BATCH, []
    for side, transform in [(256, decoded), (64, decoded), (256, undecoded)]:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            urls = write_files(Path(folder), arguments.files, arguments.samples, side)
            indexing_s, _ = seconds(functools.partial(ours, urls, transform, 0, 1))
            for workers in (0, 2):
                runs = [functools.partial(loop, urls, transform, workers, steps) for loop in (ours, theirs)]
                rates = [[count / s for s, count in map(seconds, runs)] for _ in range(arguments.repeats)]
                medians = [f"{statistics.median(column):,.0f}" for column in zip(*rates, strict=True)]
                ratio = statistics.median(mine / other for mine, other in rates)
                rows.append([f"{side} px, {transform.__name__}", workers, *medians, f"{ratio:.2f}"])
            firsts = [functools.partial(ours, urls, transform, 0, 1, start) for start in (0, 10**6)]
            early, late = (statistics.median(seconds(first)[0] for _ in range(15)) for first in firsts)
            print(f"{side} px, {transform.__name__}: indexing {indexing_s:.2f} s; ", end="")
            print(f"first batch at step 1 after {1e3 * early:.0f} ms, at step 1,000,001 after {1e3 * late:.0f} ms")
    print(text_table(["JPEGs", "workers", "Shards", "webdataset", "ratio"], rows))


if __name__ == "__main__":
    main()
