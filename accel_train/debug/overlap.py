"""The check that no validation sample is trained on."""

from __future__ import annotations

import math
import time
import uuid
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from accel_train.data.datasets import IndexedDataset, Located, count_of, locate, name_samples
from accel_train.data.loader import Loader
from accel_train.data.order import evaluation_spec
from accel_train.data.reader import ReadOptions
from accel_train.data.seeds import undisturbed
from accel_train.debug.findings import Finding, Outcome
from accel_train.debug.sandbox import Sandbox
from accel_train.debug.traces import PLAIN, fingerprint
from accel_train.runtime.nested import leaves

MAX_LOCATED = 2_000_000
READING_S = 4  # for each side
_CHECK = "overlap"
_REMEDY = "Split the data before training, with a seed."


def check_overlap(sandbox: Sandbox) -> Finding:
    """By the place that a sample has in a dataset that both are cut from, and by the values of some samples."""
    if sandbox.samples is None:
        return Finding(_CHECK, Outcome.NOTE, "not tried, as a stream has no samples to look up")
    places = set(_places(sandbox.train_data))
    for prefix, dataset in sandbox.val_sets.items():
        if shared := [index for index, place in enumerate(_places(dataset)) if place in places]:
            return _failure(prefix, dataset, shared, "are also training samples")
    trained = dict(_contents(sandbox, sandbox.train_data, READING_S))
    contents, read = set(trained.values()), 0
    for prefix, dataset in sandbox.val_sets.items():
        own = dict(_contents(sandbox, dataset, READING_S / len(sandbox.val_sets)))
        read += len(own)
        if shared := [index for index, content in own.items() if content in contents]:
            return _failure(prefix, dataset, shared, "have the values of training samples")
    compared = f"{read:,} validation and {len(trained):,} of {count_of(sandbox.train_data):,} training samples"
    return Finding(_CHECK, Outcome.OK, f"none found among {compared}")


def _failure(prefix: str, dataset: IndexedDataset, shared: list[int], how: str) -> Finding:
    samples = name_samples(dataset, shared, limit=3)
    return Finding(_CHECK, Outcome.FAILED, f"the {prefix} samples {samples} {how}. {_REMEDY}")


def _places(dataset: IndexedDataset) -> Iterator[tuple[int, int]]:
    """For each sample, the innermost dataset that holds it, and its index there."""
    for index in range(min(count_of(dataset), MAX_LOCATED)):
        inner = Located(dataset, index)
        while (further := locate(inner.dataset, inner.index)) is not None:
            inner = further
        yield id(inner.dataset), inner.index


def _contents(sandbox: Sandbox, dataset: IndexedDataset, budget_s: float) -> Iterator[tuple[int, str]]:
    """A fingerprint of each sample, from the first on, for as long as the time lasts."""
    specs = (evaluation_spec([index]) for index in range(count_of(dataset)))
    cpu, deadline = torch.device("cpu"), time.monotonic() + budget_s
    options = ReadOptions(collate=_of_its_arrays)
    with undisturbed(cpu), Loader(dataset, specs, cpu, min(sandbox.config.workers, 1), options=options) as loader:
        for content, spec in loader:
            if spec.size:
                yield spec.indices[0], content
            if time.monotonic() > deadline:
                return


def _of_its_arrays(samples: object) -> str:
    """An index, a name or a label says little, so where a sample has arrays, only they count."""
    arrays = [leaf for leaf in leaves(samples) if isinstance(leaf, Tensor | np.ndarray) and math.prod(leaf.shape) > 1]
    if arrays or all(isinstance(leaf, PLAIN | None) for leaf in leaves(samples)):
        return fingerprint(arrays or samples)
    return uuid.uuid4().hex  # it holds objects that cannot be compared
