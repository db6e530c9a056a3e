"""Loading some or all of a module's weights, with an account of what happened to each."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from accel_train.checkpoint.left_out import LeftOut, filled_in
from accel_train.checkpoint.modules import compare, copy_into
from accel_train.checkpoint.sources import read_stated, read_weights, strip_wrappers
from accel_train.errors import InputError, abridged, suggest
from accel_train.optim.freezing import freeze_names
from accel_train.runtime.console import Rows, Tabular
from accel_train.runtime.joined import refuse_unjoined
from accel_train.runtime.names import (
    EXTRA_STATE,
    Patterns,
    as_list,
    matches,
    named_tensors,
    plain_namer,
    plain_state,
    select,
    unwrap,
)
from accel_train.runtime.sharding import local, mesh_of
from accel_train.runtime.snapshot import in_mode
from accel_train.runtime.tensors import is_dense


@dataclass(repr=False)
class LoadReport(Tabular):
    """The module's names: `loaded`, `missing` from the file, `unexpected` in it, and `mismatched` in shape."""

    loaded: list[str]
    missing: list[str]
    unexpected: list[str]
    mismatched: list[str]

    def _table(self) -> tuple[list[str], Rows]:
        return ["", "tensors", "names"], [[kind, len(names), abridged(names)] for kind, names in vars(self).items()]


def load_weights(
    module: nn.Module,
    path: str | os.PathLike[str],
    *,
    into: str = "",
    prefix: str = "",
    include: Patterns = (),
    exclude: Patterns = (),
    rename: Mapping[str, str] | None = None,
    strict: bool = True,
    freeze: bool = False,
    copy: bool = True,
) -> LoadReport:
    """Copy weights into a module. If this fails, nothing has changed; it always fails when nothing matches.

    Args:
        module: any module, wrapped or not. Its `adapt_weights(weights)`, if it has one, sees the weights first.
            Its `check_source_config(stated, loaded)` gets the source's config.json or `args`, and the names that fit.
        path: a run, a checkpoint, a safetensors file, a sharded one's folder or index, a `.pth`, or a Hub name.
        into: the submodule that receives the weights.
        prefix: take only what lies under this name in the file, and drop it from the names.
        include: patterns of the only names to load, after renaming and relative to `into`.
        exclude: patterns of names to leave out. What is not included, or excluded, does not count as missing.
        rename: {old: new} for the start of names, in whole segments. The first rule that applies is used.
        strict: fail if anything is missing, unexpected or of another shape.
        freeze: freeze exactly what was loaded.
        copy: if false, only match the names, which with `freeze` freezes them as they are.

    Returns:
        A report with the lists `loaded`, `missing`, `unexpected` and `mismatched`, which prints as a table.

    Example:
        >>> import torch, accel_train as at
        >>> torch.save(torch.nn.Linear(4, 8).state_dict(), "trunk.pth")
        >>> model = torch.nn.ModuleDict({"encoder": torch.nn.Linear(4, 8), "head": torch.nn.Linear(8, 2)})
        >>> at.load_weights(model, "trunk.pth", into="encoder", freeze=True).loaded
        ['encoder.weight', 'encoder.bias']
    """
    refuse_unjoined()
    target = _submodule(module, into)
    with in_mode(target, training=True):  # as a new module is
        report = _load(target, path, prefix, include, exclude, rename or {}, strict, copy)
    if freeze:
        freeze_names(target, set(report.loaded), update_statistics=False)
    lead = f"{into}." if into else ""
    return LoadReport(**{kind: [lead + name for name in names] for kind, names in vars(report).items()})


def _load(
    target: nn.Module,
    path: str | os.PathLike[str],
    prefix: str,
    include: Patterns,
    exclude: Patterns,
    rename: Mapping[str, str],
    strict: bool,
    copy: bool,
) -> LoadReport:
    current = plain_state(target)
    lead = f"{prefix.rstrip('.')}." if prefix else ""
    mesh = None if hasattr(target, "adapt_weights") else mesh_of(target)
    weights = strip_wrappers(read_weights(path, prefix, mesh), {lead + name for name in current})
    if prefix:
        chosen = select(weights, prefix, f"prefix for {path}")
        weights = strip_wrappers({n.removeprefix(lead): weights[n] for n in weights if n in chosen}, current)
    weights = _renamed(weights, rename)
    offered, weights = weights, filled_in(weights, current)
    if hasattr(target, "adapt_weights"):
        weights = target.adapt_weights(weights)  # type: ignore[operator]
    comparison = compare(target, weights)
    weights, tied = comparison.values, _identities(target, comparison.expected)
    current = comparison.expected
    names = list(current | weights)
    wanted = select(names, include, "include") if as_list(include) else set(names)
    wanted -= select(names, exclude, "exclude")
    shared = [name for name in current if name in weights and name in wanted]
    mismatched = [name for name in shared if comparison.differs_in_shape(name)]
    loaded = [name for name in shared if name not in mismatched]
    filled = {tied[name] for name in loaded}  # a tied tensor may be stored under one of its names
    absent = [name for name in current if name in wanted and name not in weights]
    missing = [name for name in absent if tied[name] not in filled and not is_optional(name)]
    unexpected = [name for name in weights if name in wanted and name not in current]

    if copy and hasattr(target, "check_source_config"):
        target.check_source_config(read_stated(path), loaded)  # type: ignore[operator]
    if unknown := [name for name in missing if name in offered and isinstance(offered[name], LeftOut)]:
        raise InputError(
            f"{path} was saved with save_frozen: false and lacks {abridged(unknown)}, for which the module has other "
            "values than that run. Load the weights that it started from first, or exclude those names."
        )
    if not loaded:
        raise InputError(
            f"nothing in {path} matches the module. The file has {abridged(weights, 3)}; the module has "
            f"{abridged(current, 3)}. Check the sizes, or line the names up with into, prefix or rename."
        )
    shapes = [f"{n} ({list(weights[n].shape)} in the file, {list(current[n].shape)} here)" for n in mismatched]
    problems = {"missing": missing, "unexpected": unexpected, "of another shape": shapes}
    if strict and any(problems.values()):
        found = "; ".join(f"{kind}: {abridged(names)}" for kind, names in problems.items() if names)
        raise InputError(f"{path} does not fit the module ({found}). Exclude those names, or set strict to false.")
    if copy:
        _check_ties(loaded, weights, tied, path)
        copy_into(target, {name: weights[name] for name in loaded})
    return LoadReport(loaded, missing, unexpected, mismatched)


def _submodule(module: nn.Module, name: str) -> nn.Module:
    plain = plain_namer(module)
    submodules = {plain(path): child for path, child in module.named_modules(remove_duplicate=False)}
    if name not in submodules:
        raise InputError(f"into: the module has no submodule {name!r}. {suggest(name, filter(None, submodules))}")
    return unwrap(submodules[name])


def _renamed(weights: dict[str, Any], rules: Mapping[str, str]) -> dict[str, Any]:
    rules = {old.rstrip("."): new.rstrip(".") for old, new in rules.items()}
    renamed, used = {}, set()
    for name, value in weights.items():
        old = next((old for old in rules if not old or name == old or name.startswith(f"{old}.")), None)
        if old is not None:
            used.add(old)
            name = ".".join(filter(None, [rules[old], name.removeprefix(old).lstrip(".")]))
        if name in renamed:
            raise InputError(f"rename: two tensors would both be called {name!r}. Rename the other one too.")
        renamed[name] = value
    for old in rules.keys() - used:
        raise InputError(f"rename: no name starts with {old!r}. {suggest(old, (n.split('.')[0] for n in weights))}")
    return renamed


def _identities(module: nn.Module, state: dict[str, Any]) -> dict[str, object]:
    """For each name, something that is equal for tied tensors alone."""
    tensors = named_tensors(module)

    def identity(name: str, value: Any) -> object:
        has_memory = type(value) is Tensor and is_dense(value) and value.numel() and not value.is_meta
        if has_memory:
            return value.data_ptr(), value.shape
        return id(tensors[name]) if name in tensors else name

    return {name: identity(name, value) for name, value in state.items()}


def is_optional(name: str) -> bool:
    """State that files of weights alone do not carry."""
    return matches(name, "*num_batches_tracked") or name.endswith(EXTRA_STATE)


def _check_ties(names: list[str], weights: dict[str, Any], tied: dict[str, object], path: object) -> None:
    first: dict[object, str] = {}
    for name in names:
        other = first.setdefault(tied[name], name)
        if (
            other != name
            and isinstance(weights[name], Tensor)
            and not torch.equal(local(weights[name]), local(weights[other]))
        ):
            raise InputError(f"{other} and {name} are tied in the module, but differ in {path}. Exclude one of them.")
