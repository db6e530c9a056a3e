"""A Task's `predict` on every sample of a dataset: into memory, or into files."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import shutil
from collections.abc import Generator
from pathlib import Path
from typing import Any

from torch import Tensor

from accel_train.data.collating import MicroBatch
from accel_train.data.datasets import IndexedDataset
from accel_train.errors import InputError
from accel_train.evaluation.outputs import is_ambiguous, join_outputs, write_outputs
from accel_train.evaluation.passes import Pass, Result, evaluating
from accel_train.runtime.nested import map_tensors, tensors
from accel_train.task import Task, outputs_of

PART_BYTES = 64 * 2**20
PART_SAMPLES = 100_000  # for outputs that are mostly text
_STAGING = ".writing"


def predict_all(task: Task, one_pass: Pass, dataset: IndexedDataset) -> Any:
    """Every process must call this, and gets all outputs."""
    results = list(_results(task, one_pass, dataset))
    return join_outputs(results, _probe(task, one_pass, dataset, results[0]))


def predict_into(folder: Path, task: Task, one_pass: Pass, dataset: IndexedDataset) -> list[Path]:
    """Every process must call this, and the main one writes. The files appear only once all are whole."""
    distributed, staging = one_pass.distributed, folder / _STAGING
    distributed.on_main(lambda: _make_way(folder))
    names: list[str] = []
    probe: Result[Any] | None = None
    with contextlib.closing(_results(task, one_pass, dataset)) as results:
        while part := _next_part(results):
            if not names:
                probe = _probe(task, one_pass, dataset, part[0])
            names.append(f"part-{len(names):05d}")
            distributed.on_main(functools.partial(write_outputs, staging / names[-1], part, probe))
            part.clear()
    distributed.on_main(lambda: _move_up(staging))
    return [folder / f"{name}.safetensors" for name in names]


def check_is_free(folder: Path) -> None:
    if folder.is_file() or (folder.is_dir() and any(not path.name.startswith(".") for path in folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder. Delete it, or choose another for the outputs.")


def _results(task: Task, one_pass: Pass, dataset: IndexedDataset) -> Generator[Result[Any], None, None]:
    with evaluating(task, one_pass.distributed):
        yield from one_pass.each(dataset, functools.partial(_outputs, task))


def _outputs(task: Task, batch: MicroBatch) -> Any:
    with task._looking_at(batch.spec.indices):
        return map_tensors(lambda tensor: tensor.detach().clone(), outputs_of(task, batch.data))


def _probe(task: Task, one_pass: Pass, dataset: IndexedDataset, first: Result[Any]) -> Result[Any] | None:
    """One more batch, of another size, if the first cannot show which lists and axes go by sample."""
    size, available = len(first.samples), len(one_pass.stretches(dataset)[0])
    if not is_ambiguous(first) or available == 1:
        return None
    other = dataclasses.replace(one_pass, batch_size=size + 1 if size <= 2 and size < available else size - 1)

    def outputs(batch: MicroBatch) -> Result[Any]:
        return Result(batch.spec.indices, map_tensors(Tensor.cpu, _outputs(task, batch)))

    try:
        with evaluating(task, one_pass.distributed):
            probe = other.first(dataset, outputs, "predict")
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"a list or an axis of predict()'s outputs is as long as the batch, {size}, and may or may not go by "
            f"sample. A batch of {other.batch_size}, which would tell, failed: {error}. Return only tensors that have "
            "the samples on their first axis, and choose an eval_batch_size that no other axis has."
        ) from error
    return one_pass.distributed.on_main(lambda: probe)


def _next_part(results: Generator[Result[Any], None, None]) -> list[Result[Any]]:
    part, size, samples = [], 0, 0
    for result in results:
        part.append(result)
        size += sum(tensor.numel() * tensor.element_size() for tensor in tensors(result.value))
        samples += len(result.samples)
        if size >= PART_BYTES or samples >= PART_SAMPLES:
            break
    return part


def _make_way(folder: Path) -> None:
    check_is_free(folder)
    shutil.rmtree(folder / _STAGING, ignore_errors=True)  # which a stopped call has left
    try:
        (folder / _STAGING).mkdir(parents=True)
    except OSError as error:
        raise InputError(f"cannot write to {folder} ({error.strerror}). Choose another folder.") from error


def _move_up(staging: Path) -> None:
    for path in list(staging.iterdir()):
        path.rename(staging.parent / path.name)
    staging.rmdir()
