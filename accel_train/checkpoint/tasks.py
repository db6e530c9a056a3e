"""Getting the trained Task back from a checkpoint."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from accel_train.checkpoint import format
from accel_train.checkpoint.encoding import in_storable_parts
from accel_train.checkpoint.left_out import differing
from accel_train.checkpoint.manifest import Manifest
from accel_train.checkpoint.shards import open_tensors
from accel_train.checkpoint.sources import read_weights
from accel_train.checkpoint.state import module_state, restore_module
from accel_train.checkpoint.weights import load_weights
from accel_train.config.describing import JsonObject, digest, is_opaque
from accel_train.config.settings import WeightSource, config_from, weight_sources
from accel_train.config.specs import CannotImport, build
from accel_train.config.trust import configured_task
from accel_train.data.seeds import derive_seed, seed_all, undisturbed
from accel_train.errors import InputError
from accel_train.optim.ema import averaged_vectors
from accel_train.runtime.console import warn
from accel_train.runtime.names import plain_state
from accel_train.runtime.tensors import copy_of, is_storable
from accel_train.task import Task, enter_phase
from accel_train.train.origins import note_loading


def load(path: str | os.PathLike[str], task: Task | None = None, *, best: bool = False, ema: bool = False) -> Task:
    """The trained Task of a checkpoint, or of a run's newest or `best` one, in eval mode.

    Args:
        path: a run's folder, or one of its checkpoints.
        task: a Task to fill. Without one it is rebuilt on the CPU, which takes an importable class and plain arguments.
        best: take the weights that won by `best_metric`, which are the average's if that is its score.
        ema: take the average that the config's `ema` kept, in place of the weights that train.

    Example:
        >>> import torch, accel_train as at
        >>> def new_task():
        ...     return at.Supervised(torch.nn.Linear(2, 1), torch.nn.functional.mse_loss)
        >>> trained, pairs = new_task(), [(torch.ones(2), torch.ones(1))]
        >>> run = at.Trainer(trained, pairs, at.TrainConfig(steps=5)).fit()
        >>> torch.equal(at.load(run.run_dir, new_task()).model.weight, trained.model.weight.cpu())
        True
    """
    contents = open_weights(path, best, ema)
    task = rebuild_task(contents.manifest.task, contents) if task is None else task
    restore(contents, task)
    note_loading(task, contents.path, contents.manifest.step)
    return task.eval()


def open_weights(path: str | os.PathLike[str], best: bool, ema: bool) -> format.Contents:
    """A checkpoint whose model has the weights that were asked for."""
    contents = open_tensors(path, [format.MODEL, format.EXTRA, *[format.EMA] * (ema or best)], best=best)
    if not ema and not (best and _is_best_by_ema(contents.manifest)):
        return contents
    if contents.manifest.ema is None:
        raise InputError(f"{contents.path} holds no average of the weights. A run keeps one if `ema` is set.")
    weights, averages = dict(contents.tensors[format.MODEL]), contents.tensors[format.EMA]
    weights |= averaged_vectors(averages, weights)
    for name, first_name in ({name: name for name in averages} | contents.manifest.ema.aliases).items():
        if name in weights:
            weights[name] = averages[first_name].to(weights[name].dtype, copy=name != first_name)
    return dataclasses.replace(contents, tensors=contents.tensors | {format.MODEL: weights})


def _is_best_by_ema(manifest: Manifest) -> bool:
    if manifest.best is None or manifest.ema is None:
        return False
    return manifest.best.metric.endswith("_ema") if manifest.best.is_of_ema is None else manifest.best.is_of_ema


def rebuild_task(spec: JsonObject | None, contents: format.Contents) -> Task:
    """Where the checkpoint has left tensors out, the Task is built from the seed that it had."""
    checkpoint, manifest = contents.path, contents.manifest
    configured = configured_task(manifest)
    spec = configured if is_opaque(spec) else spec
    if not spec or is_opaque(spec) or "<locals>" in spec["class_path"]:
        raise InputError(
            f"{checkpoint} does not say how to build its Task: that takes an importable class and plain arguments. "
            "Build it yourself, with load(path, task=...) in Python or --config FILE on the command line."
        )
    try:
        with undisturbed(torch.device("cpu")) if manifest.left_out else contextlib.nullcontext():
            if manifest.left_out:
                seed = manifest.task_seed
                seed_all(derive_seed(manifest.config["seed"], "task") if seed is None else seed)
            return build(spec, "task", Task, trusted=configured is not None)
    except CannotImport as error:
        raise InputError(f"{error} Or pass the Task in: load(path, task=...).") from error


def restore(contents: format.Contents, task: Task) -> None:
    """Load a Task's state, and the scheduled values and the phase that its evaluation saw."""
    manifest = contents.manifest
    if manifest.config.get("load_weights") and differing(manifest.left_out, task):
        apply_sources(task, _sources(manifest))
    for warning in restore_module(contents, task):
        warn(warning)
    if isinstance(task, Task):
        task.scheduled.fill(manifest.scheduled, next(task.parameters(), torch.empty(0)).device)
        task.scheduled.step = manifest.step
        if manifest.phases:
            enter_phase(task, manifest.phases[0])


def portable_weights(contents: format.Contents, lead: str, trained_task: Callable[[], Task]) -> dict[str, Tensor]:
    """The checkpoint's weights as one safetensors file holds them, with those under `lead` that it has left out."""
    manifest, weights = contents.manifest, dict(contents.tensors[format.MODEL])
    lacking = {name: known for name, known in manifest.left_out.items() if name.startswith(lead)}
    found = found_in_sources(lacking, _sources(manifest)) if lacking else {}
    if lacking.keys() - found.keys():
        found |= plain_state(trained_task())
    weights |= {name: copy_of(found[name], on_host=True).contiguous() for name in lacking}
    for name, value in module_state(contents).items():
        if isinstance(value, Tensor) and not is_storable(value):
            weights |= in_storable_parts(name, value)
    return weights


def apply_sources(task: Task, sources: list[WeightSource]) -> None:
    for source in sources:
        load_weights(task, **vars(dataclasses.replace(source, freeze=False)))


def found_in_sources(hashes: Mapping[str, str], sources: list[WeightSource]) -> dict[str, Tensor]:
    """For each name, a tensor with its hash, if the files hold one under any name."""
    offered = (value for source in sources for value in read_weights(source.path, source.prefix).values())
    by_hash = {digest(value): value for value in offered if isinstance(value, Tensor)}
    return {name: by_hash[known] for name, known in hashes.items() if known in by_hash}


def _sources(manifest: Manifest) -> list[WeightSource]:
    stored = {"load_weights": manifest.config.get("load_weights"), "steps": 1}
    return weight_sources(config_from(stored, trusted=False))
