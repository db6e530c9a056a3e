"""Linear probes on Fashion-MNIST with 1% and 10% of the labels: a run's features, untrained ones, and raw pixels.

Labelled images are drawn from the first 50,000 training images, equally from each class. Each kind of features gets the
penalty that does best on the last 10,000, and pixels also the better of two scalings. All test images are scored.
"""

from functools import partial
from itertools import product
from pathlib import Path

import torch
from rows import trained
from torch.utils.data import DataLoader

from accel_train.config.files import read_config
from accel_train.config.specs import build
from accel_train.recipes.jepa import Images
from accel_train.recipes.jepa.probes import linear_probe

ROOT = Path("/usr/share/datasets/fashion-mnist")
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
    """The accuracy with each number of labels, by a label that tells the draws and the chosen setting."""
    with torch.no_grad():
        known, validation, test = [(torch.cat([encode(x) for x in images.split(200)]), y) for images, y in splits]
    for count, draws in DRAWS.items():
        tried = {each: accuracy(known, validation, count, 0, each) for each in product(strengths, one_scale)}
        best = max(tried, key=tried.get)
        found = [accuracy(known, test, count, draw, best) for draw in range(draws)]
        each = " ".join(f"{value:.4f}" for value in found)
        yield f"{name}, {count} labels ({each}; penalty and one scale: {best})", sum(found) / draws


def rows(work):
    tasks = {"jepa-fashion": trained("jepa-fashion", work)}
    torch.manual_seed(0)
    tasks["untrained"] = build(read_config("jepa-fashion")["task"], "task").eval()
    images, labels = read(ROOT / "train-images-idx3-ubyte.gz")
    splits = [(images[part], labels[part]) for part in (labelled(labels), slice(POOL, None))]
    splits.append(read(ROOT / "t10k-images-idx3-ubyte.gz"))
    scores = {}
    for name, task in tasks.items():
        scores.update(score(f"{name}, grid of 4", partial(task.features, grid=4), splits, (3, 30)))
        scores.update(score(f"{name}, mean", task.features, splits, (0.01, 0.1, 1)))
    scores.update(
        score("raw pixels", lambda images: images[:, 0].flatten(1), splits, (10, 30, 100, 300), (False, True))
    )
    yield "I-JEPA, accuracy of a linear probe on Fashion-MNIST", scores
