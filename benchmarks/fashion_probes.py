"""Linear probes on Fashion-MNIST with 1% and 10% of the labels: a run's features, untrained ones, and raw pixels.

python benchmarks/fashion_probes.py runs/jepa-fashion               # scored on all 10,000 test images
python benchmarks/fashion_probes.py runs/jepa-fashion --validation  # for choosing settings; reads no test image

Labelled images are drawn from the first 50,000 training images, equally from each class. Each kind of features gets the
penalty that does best on the last 10,000, and pixels also the better of two scalings.
"""

import argparse
from itertools import product
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import accel_train as at
from accel_train.config.files import read_config
from accel_train.config.specs import build
from accel_train.recipes.jepa import Images
from accel_train.recipes.jepa.probes import linear_probe

POOL = 50_000
DRAWS = {600: 5, 6000: 1}  # of each number of labels


def read(path):
    batch = next(iter(DataLoader(Images(path, size=28), batch_size=60_000)))
    return batch["image"], batch["label"]


def labelled(labels):
    """Indices [6000] in which the classes take turns, so that each stretch of 600 has 60 of each."""
    order = torch.randperm(POOL, generator=torch.Generator().manual_seed(0))
    return torch.stack([order[labels[order] == label][:600] for label in range(10)], 1).flatten()


def accuracy(known, asked, count, draw, setting):
    features, labels = (each[draw * count : (draw + 1) * count] for each in known)
    return float((linear_probe(features, labels, asked[0], *setting) == asked[1]).float().mean())


def score(name, encode, splits, strengths, one_scale=(False,)):
    with torch.no_grad():
        known, validation, *test = [(torch.cat([encode(x) for x in images.split(200)]), y) for images, y in splits]
    for count, draws in DRAWS.items():
        tried = {each: accuracy(known, validation, count, 0, each) for each in product(strengths, one_scale)}
        best = max(tried, key=tried.get)
        found = [accuracy(known, test[0] if test else validation, count, draw, best) for draw in range(draws)]
        mean, each = sum(found) / draws, " ".join(f"{value:.4f}" for value in found)
        print(f"{name:24} {count:5} labels  {mean:.4f}  ({each}; penalty and one scale: {best})", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--root", type=Path, default="/usr/share/datasets/fashion-mnist")
    arguments = parser.parse_args()
    images, labels = read(arguments.root / "train-images-idx3-ubyte.gz")
    splits = [(images[part], labels[part]) for part in (labelled(labels), slice(POOL, None))]
    if not arguments.validation:
        splits.append(read(arguments.root / "t10k-images-idx3-ubyte.gz"))

    torch.manual_seed(0)
    trained, untrained = at.load(arguments.run), build(read_config("jepa-fashion")["task"], "task")
    score("raw pixels", lambda images: images[:, 0].flatten(1), splits, (10, 30, 100, 300), (False, True))
    for name, task in {"trained": trained.eval(), "untrained": untrained.eval()}.items():
        score(f"{name}, grid of 4", lambda images, task=task: task.features(images, grid=4), splits, (3, 30))
        score(f"{name}, mean", task.features, splits, (0.01, 0.1, 1))
