"""A Task's `predict` on every sample of a dataset: into memory, or into files."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Generator
from pathlib import Path
from typing import Any

from accel_train.data.collating import MicroBatch
from accel_train.data.datasets import IndexedDataset
from accel_train.errors import InputError, RunError
from accel_train.evaluation.outputs import join_outputs, write_outputs
from accel_train.evaluation.passes import Pass, Result, evaluating
from accel_train.runtime.nested import map_tensors, tensors
from accel_train.task import Task, outputs_of

PART_BYTES = 64 * 2**20
PART_SAMPLES = 100_000  # for outputs that are mostly text
_STAGING = ".writing"


def predict_all(task: Task, one_pass: Pass, dataset: IndexedDataset) -> Any:
    """Every process must call this, and gets all outputs."""
    return join_outputs(list(_results(task, one_pass, dataset)))


def predict_into(folder: Path, task: Task, one_pass: Pass, dataset: IndexedDataset) -> list[Path]:
    """Every process must call this, and the main one writes. The files appear only once all are whole."""
    processes, staging = one_pass.processes, folder / _STAGING
    processes.on_main(lambda: _make_way(folder))
    names: list[str] = []
    with contextlib.closing(_results(task, one_pass, dataset)) as results:
        while part := _next_part(results):
            names.append(f"part-{len(names):05d}")
            processes.on_main(lambda: _write(staging / names[-1], part))
            part.clear()
    processes.on_main(lambda: _move_up(staging))
    return [folder / f"{name}.safetensors" for name in names]


def check_is_free(folder: Path) -> None:
    if folder.is_file() or (folder.is_dir() and any(not path.name.startswith(".") for path in folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder. Delete it, or choose another for the outputs.")


def _results(task: Task, one_pass: Pass, dataset: IndexedDataset) -> Generator[Result[Any], None, None]:
    def call(batch: MicroBatch) -> Any:
        with task._looking_at(batch.draw.indices):
            return map_tensors(lambda tensor: tensor.detach().clone(), outputs_of(task, batch.data))

    with evaluating(task, one_pass.processes):
        yield from one_pass.each(dataset, call)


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


def _write(stem: Path, part: list[Result[Any]]) -> None:
    try:
        write_outputs(stem, part)
    except OSError as error:
        raise RunError(f"could not write {stem}: {error}. Free some space, then run it again.") from error


def _move_up(staging: Path) -> None:
    for path in list(staging.iterdir()):
        path.rename(staging.parent / path.name)
    staging.rmdir()
