"""Other trainers' checkpoints: weights, progress, and optimizer state that is keyed by position."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from accel_train.checkpoint.folder import RunFolder
from accel_train.checkpoint.format import EXTRA, MANIFEST, MODEL, OPTIMIZER, Contents
from accel_train.checkpoint.manifest import Manifest
from accel_train.checkpoint.sources import (
    WEIGHT_KEYS,
    read_pickle,
    read_stated,
    read_weights,
    state_dicts_in,
    strip_wrappers,
    weights_in,
)
from accel_train.checkpoint.state import collect, restore_module
from accel_train.config.describing import JsonObject
from accel_train.config.optimizers import MAIN
from accel_train.errors import InputError
from accel_train.optim.groups import parameter_groups
from accel_train.optim.state import placed
from accel_train.runtime.console import warn
from accel_train.runtime.names import matches, named_parameters, plain_state


@dataclass
class ForeignCheckpoint:
    """What another trainer's file holds."""

    path: Path
    weights: dict[str, Tensor]
    optimizer: Mapping[str, Any] | None = None
    epochs: float | None = None  # finished
    steps: int | None = None
    scaler: Mapping[str, Any] | None = None

    def updates(self) -> int | None:
        """The number of updates, as the file or its optimizer counted them."""
        counts = [int(state["step"]) for state in (self.optimizer or {}).get("state", {}).values() if "step" in state]
        return max(counts, default=None) if self.steps is None else self.steps


def read_foreign(path: Path) -> ForeignCheckpoint:
    """Recognise the layout by its keys."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a local file or folder.")
    if path.is_dir() and ((path / MANIFEST).exists() or RunFolder(path).is_run()):
        raise InputError(
            f"{path} is accel_train's own, and needs no converting. To go on from it in a new run, use "
            "`accel-train branch RUN NEW --step N`. To take its weights alone, use load_weights."
        )
    if path.is_dir():
        if several := sorted(path.glob("model_1.*")) + sorted(path.glob("pytorch_model_1.*")):
            raise InputError(f"{path} holds several models, such as {several[0].name}. Give each to load_weights.")
        optimizer, scaler = (
            read_pickle(p) if p.exists() else None for p in (path / "optimizer.bin", path / "scaler.pt")
        )
        return ForeignCheckpoint(path, strip_wrappers(read_weights(path)), optimizer, scaler=scaler)
    if path.suffix == ".safetensors":
        return ForeignCheckpoint(path, strip_wrappers(read_weights(path)))
    saved = read_pickle(path)
    source = ForeignCheckpoint(path, strip_wrappers(weights_in(saved, path)))
    keys = state_dicts_in(saved).keys()
    if keys & set(WEIGHT_KEYS) and (others := sorted(keys - set(WEIGHT_KEYS))):
        warn(f"{path} also holds {', '.join(others)}, which is not converted. load_weights reads it, given as prefix.")
    optimizers = [saved.get(key) for key in ("optimizer", "opt", "optimizer_state_dict")]
    optimizers += saved.get("optimizer_states", [])[:1]  # Lightning
    source.optimizer = next((o for o in optimizers if isinstance(o, Mapping) and "param_groups" in o), None)
    source.scaler = saved.get("scaler") if isinstance(saved.get("scaler"), Mapping) else None
    source.steps = next((int(saved[key]) for key in ("global_step", "step") if _is_number(saved.get(key))), None)
    if _is_number(saved.get("index")):
        source.epochs = float(saved["index"])
    elif _is_number(saved.get("epoch")):
        # MAE-style loops store the last finished epoch, from 0. I-JEPA, and a final file, store the count.
        source.epochs = float(saved["epoch"]) + ("opt" not in saved and source.optimizer is not None)
    return source


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__") and not isinstance(value, Tensor) and not getattr(value, "ndim", 0)


def _origin(source: ForeignCheckpoint) -> JsonObject:
    return {"file": source.path.name, "epochs": source.epochs}


def convert_weights(source: ForeignCheckpoint, step: int | None) -> Contents:
    """The checkpoint that can be made without a Task."""
    if source.optimizer:
        warn("the optimizer's state is stored by position, and needs the Task to get names. Pass --config to keep it.")
    if step is None and source.updates() is None and source.epochs:
        raise InputError(f"{source.path} counts {source.epochs:g} epochs, and no steps. Give --config or --step.")
    step = (source.updates() or 0) if step is None else step
    manifest = Manifest(step=step, converted=_origin(source))
    return Contents(manifest, {MODEL: source.weights, OPTIMIZER: {}, EXTRA: {}})


def convert_for_task(
    source: ForeignCheckpoint,
    task: nn.Module,
    optimizer: Optimizer,
    step: int | None,
    steps_per_epoch: Callable[[], float],
) -> Contents:
    """The checkpoint from which this Task and optimizer go on. Epochs count first, so schedules keep their place."""
    current = plain_state(task)
    aliases = named_parameters(task, aliases=True)
    lead, weights = _aligned_with(source.weights, task)
    if weights.keys() != current.keys() and hasattr(task, "adapt_weights"):  # as when the file lacks a frozen network
        lead, weights = _aligned_with(task.adapt_weights(dict(source.weights)), task)  # type: ignore[operator]
    if hasattr(task, "check_source_config"):
        fitting = [name for name in weights if name in current and weights[name].shape == current[name].shape]
        task.check_source_config(read_stated(source.path), fitting)  # type: ignore[operator]
    restore_module(Contents(Manifest(step=0), {MODEL: weights, EXTRA: {}}), task)

    if step is None:
        step = source.updates() or 0
        if source.epochs is not None and source.steps is None:
            step = round(source.epochs * steps_per_epoch())
    if source.optimizer:
        # A file whose names are sorted, as safetensors', no longer shows the order of the parameters.
        order = list(aliases) if source.path.is_dir() else [name for name in weights if name in aliases]
        first_names: dict[nn.Parameter, str] = {}
        for name in order:
            first_names.setdefault(aliases[name], name)
        _load_optimizer_state(
            source, {name: parameter for parameter, name in first_names.items()}, task, optimizer, lead
        )
    contents = collect(task, {MAIN: optimizer} if source.optimizer else {}, step)
    scaler = dict(source.scaler) if source.scaler else None
    manifest = dataclasses.replace(contents.manifest, converted=_origin(source), scaler=scaler)
    return dataclasses.replace(contents, manifest=manifest)


def _aligned_with(given: dict[str, Tensor], task: nn.Module) -> tuple[str, dict[str, Tensor]]:
    """The start of the names under which the weights fit best, and the weights so named, with what a file may omit."""
    current, aliases = plain_state(task), named_parameters(task, aliases=True)
    owners = [f"{name}.".lstrip(".") for name, _ in task.named_modules() if name.count(".") < 2]
    lead = max(owners, key=lambda owner: sum(owner + name in current for name in given))
    weights = {lead + name: tensor for name, tensor in given.items()}
    stored = {aliases[name]: weights[name] for name in weights if name in aliases}
    weights |= {name: stored[p] for name, p in aliases.items() if p in stored}  # tied ones may be stored once
    weights |= {n: t for n, t in current.items() if n not in weights and matches(n, "*num_batches_tracked")}
    return lead, weights


def _load_optimizer_state(
    source: ForeignCheckpoint, every: dict[str, nn.Parameter], task: nn.Module, optimizer: Optimizer, lead: str
) -> None:
    saved = source.optimizer or {}
    groups, states = saved["param_groups"], saved["state"]
    if missing := [key for key in ("betas", "momentum") if (key in groups[0]) != (key in optimizer.defaults)]:
        raise InputError(f"{source.path} is from another kind of optimizer than the config's: they differ in {missing}")

    def fits(candidate: list[list[str]]) -> bool:
        return [len(names) for names in candidate] == [len(group["params"]) for group in groups] and all(
            name in every and all(value.shape == every[name].shape for value in _moments(states.get(position, {})))
            for names, group in zip(candidate, groups, strict=True)
            for name, position in zip(names, group["params"], strict=True)
        )

    grouping = next(filter(fits, _groupings(every, task, groups, lead)), None)
    if grouping is None:
        raise InputError(
            f"the optimizer state in {source.path}, in groups of {[len(group['params']) for group in groups]}, fits no "
            "known grouping of the Task's parameters. Freeze in the config what was frozen then, or convert without "
            "--config to take the weights alone."
        )
    for names, group in zip(grouping, groups, strict=True):
        for name, position in zip(names, group["params"], strict=True):
            if every[name].requires_grad and (state := dict(states.get(position, {}))):
                if "step" in state:  # a plain int in old releases
                    state["step"] = torch.tensor(float(state["step"]))
                optimizer.state[every[name]] = placed(state, every[name], counts_on_host=True)


def _moments(state: Mapping[str, Any]) -> list[Tensor]:
    return [value for value in state.values() if isinstance(value, Tensor) and value.ndim]


def _groupings(
    every: dict[str, nn.Parameter], task: nn.Module, groups: list[dict[str, Any]], lead: str
) -> Iterator[list[list[str]]]:
    """The ways in which trainers are known to have grouped these parameters, the likeliest first."""
    if all("param_names" in group for group in groups):
        yield [[lead + name for name in strip_wrappers(dict.fromkeys(group["param_names"]))] for group in groups]
    ours = {name: g["weight_decay_scale"] for g in parameter_groups(task) for name in g["param_names"]}
    rules: list[Callable[[str], bool]] = [
        lambda name: every[name].ndim <= 1 or name.endswith(".bias"),
        lambda name: every[name].ndim <= 1 or "bias" in name,
        lambda name: not ours.get(name, every[name].ndim > 1),
    ]
    trainable = [name for name, parameter in every.items() if parameter.requires_grad]
    networks = {name.split(".")[0] for name in trainable}
    pools = [trainable, [name for name in every if name.split(".")[0] in networks], list(every)]
    for names, is_exempt in itertools.product(pools, rules):
        yield [names]
        decayed, exempt = [n for n in names if not is_exempt(n)], [n for n in names if is_exempt(n)]
        yield [decayed, exempt] if groups[0].get("weight_decay") else [exempt, decayed]
        yield [decayed, exempt] if names[0] in decayed else [exempt, decayed]
        # One pair of groups for each network: all the decayed ones, then all the exempt ones.
        yield [group for half in (decayed, exempt) for group in _split(half, lambda name: name.split(".")[0])]
        if len({group.get("lr_scale", 1) for group in groups}) > 1:  # layer decay, in first-seen order
            scales = {n: g["lr_scale"] for g in parameter_groups(task, layer_decay=0.5) for n in g["param_names"]}
            yield _split(names, lambda name: (scales.get(name), is_exempt(name)))  # noqa: B023


def _split(names: list[str], key: Callable[[str], object]) -> list[list[str]]:
    groups: dict[object, list[str]] = {}
    for name in names:
        groups.setdefault(key(name), []).append(name)
    return list(groups.values())
