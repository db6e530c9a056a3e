"""The default scores of a Task with a `batch_loss`: that loss, among as many samples as meet in training."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from accel_train.data.datasets import IndexedDataset
from accel_train.data.seeds import derive_seed, seed_all
from accel_train.evaluation.passes import Pass, Result
from accel_train.mean import Sums
from accel_train.runtime.joining import Piece, join
from accel_train.runtime.nested import map_tensors
from accel_train.task import Task, outputs_of, terms_of


def batch_loss_scores(task: Task, one_pass: Pass, dataset: IndexedDataset, batch_size: int) -> dict[str, float]:
    """The mean of each loss term over consecutive batches, whatever the size of the pass's own."""
    one_pass = dataclasses.replace(one_pass, stretch_size=batch_size)
    stretch_of = {index: number for number, stretch in enumerate(one_pass.stretches(dataset)) for index in stretch}
    batches: dict[int, list[Result[Any]]] = {}
    for result in one_pass.over(dataset, lambda batch: map_tensors(torch.clone, outputs_of(task, batch.data))):
        batches.setdefault(stretch_of[result.samples[0]], []).append(result)

    @torch.no_grad()
    def score() -> dict[str, float]:
        sums, device = Sums(), one_pass.distributed.device
        for number, results in batches.items():
            pieces = [Piece.of(outputs, len(samples)) for samples, outputs in results]
            outputs = pieces[0].refill(results[0].value, join(pieces))
            size = sum(piece.size for piece in pieces)
            seed_all(derive_seed(one_pass.seed, "batch_loss", number), device)
            for name, term in terms_of(task, map_tensors(lambda tensor: tensor.to(device), outputs), None).items():
                for position, (total, count) in enumerate(term.parts):
                    weight = size if count is None else 1
                    sums.add(name, position, float(total) * weight, float(size if count is None else count))
        return sums.means()

    return one_pass.alone(score, "batch_loss")
