"""`save_frozen: false`: tensors that a checkpoint holds only as hashes, because the Task is built with them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from accel_train.checkpoint.format import MODEL, Contents
from accel_train.config.describing import digest
from accel_train.errors import InputError, abridged
from accel_train.runtime.names import (
    plain_state,
)
from accel_train.runtime.sharding import unsharded


class LeftOut(NamedTuple):
    """Stands in a state dict for a tensor of which only the hash is known."""

    digest: str


def without_unchanged(contents: Contents) -> Contents:
    """Drop the tensors that still have the hash that `left_out` gives them, and the hashes of the others."""
    weights = contents.tensors[MODEL]
    unchanged = {
        name: known
        for name, known in contents.manifest.left_out.items()
        if digest(weights.get(name)) == known or (name not in weights and name in contents.first_rows)
    }
    kept = {name: tensor for name, tensor in weights.items() if name not in unchanged}
    manifest = dataclasses.replace(contents.manifest, left_out=unchanged)
    return dataclasses.replace(contents, manifest=manifest, tensors=contents.tensors | {MODEL: kept})


def differing(hashes: Mapping[str, str], module: nn.Module) -> list[str]:
    """The names for which the module has no tensor with this hash."""
    state = plain_state(module) if hashes else {}
    return [name for name, known in hashes.items() if name not in state or digest(unsharded(state[name])) != known]


def check_left_out(contents: Contents, module: nn.Module) -> None:
    if names := differing(contents.manifest.left_out, module):
        raise InputError(
            f"{contents.path} was saved with save_frozen: false, so it takes {abridged(names)} from the Task, but this "
            "one has other values than the run began with. Build it from the same pretrained weights, dtype and seed, "
            "or leave it to load(run) to build."
        )


def filled_in(weights: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Each `LeftOut` becomes the module's own tensor of that name if it has the hash, and is dropped if not."""
    filled = {}
    for name, value in weights.items():
        if not isinstance(value, LeftOut):
            filled[name] = value
        elif isinstance(own.get(name), Tensor) and digest(own[name]) == value.digest:
            filled[name] = own[name]
    return filled
