"""A discarded forward pass, watched for anything that a CUDA graph would freeze or could not hold."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from accel_train.data.seeds import undisturbed
from accel_train.runtime.attributes import host_state, put_back
from accel_train.runtime.compat import BUFFER_TABLE
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.gate import Gate
from accel_train.runtime.host_reads import HostReads, noting_waits
from accel_train.runtime.nested import graph_nodes, leaves, map_leaves, parameters_among
from accel_train.task import Task, loss_terms


class Rehearsal(NamedTuple):
    """Why the Task cannot be captured on a batch, if it cannot, and the parameters that its loss depends on."""

    obstacle: str | None
    used: set[Tensor]


def rehearse(task: Task, distributed: Distributed, data: Any) -> Rehearsal:
    """Run the Task's forward pass and `after_update` on a copy of the batch, and leave no trace of it."""
    for leaf in leaves(data):
        if leaf is not None and not isinstance(leaf, Tensor | str | int | float):
            return Rehearsal(f"the batch holds a {type(leaf).__name__}, which a graph cannot be fed", set())
    device, modules = distributed.device, list(task.modules())
    looks_at_text: list[str] = []
    text = _watched_text(looks_at_text)
    always = torch.ones((), dtype=torch.bool, device=device)

    def stand_in(leaf: object) -> object:
        if isinstance(leaf, Tensor):
            return leaf.clone()
        return text(leaf) if isinstance(leaf, str) else leaf

    def run_once() -> set[Tensor]:
        with distributed.accelerator.autocast():
            loss = loss_terms(task, map_leaves(stand_in, data))["loss"]
        if hasattr(task, "after_update"):
            Gate(list(task.parameters())).call_unless(always, task.after_update)  # type: ignore[arg-type]
        return parameters_among(graph_nodes([part.total for part in loss.parts]))

    with put_back(task), undisturbed(device):
        run_once()  # so that caches which are filled on first use do not count as changing state
        attributes, generators = host_state(modules), _generator_states(device)
        reads = HostReads()
        with noting_waits(device, reads.found), reads:
            used = run_once()
        changed = [key.name for key, now in host_state(modules).items() if now != attributes.get(key)]
        drawn = [name for name, now in _generator_states(device).items() if now != generators[name]]

    obstacle = None
    if reads.found:
        obstacle = f"the Task reads a value on the host ({reads.found[0]})"
    elif drawn:
        obstacle = f"the Task draws from {drawn[0]} generator in its forward pass"
    elif changed[:1] == [BUFFER_TABLE]:
        obstacle = "the Task assigns a new buffer in its forward pass"
    elif changed:
        obstacle = f"the Task changes its attribute {changed[0]!r} in its forward pass"
    elif looks_at_text:
        obstacle = "the Task looks at the text in its batch"
    return Rehearsal(obstacle, used)


def _watched_text(looks: list[str]) -> type[str]:
    """A kind of str that notes when it is compared, hashed or taken apart."""

    def noting(name: str) -> Callable[..., Any]:
        def method(self: str, *args: Any, **kwargs: Any) -> Any:
            looks.append(name)
            return getattr(str, name)(self, *args, **kwargs)

        return method

    special = ("eq", "ne", "lt", "gt", "hash", "contains", "getitem", "iter", "len", "add", "format", "str")
    names = [f"__{name}__" for name in special] + [name for name in vars(str) if not name.startswith("_")]
    return type("text", (str,), {name: noting(name) for name in names})


def _generator_states(device: torch.device) -> dict[str, object]:
    """The states of the generators that live on the host, which a graph does not advance."""
    _, numpy_key, *numpy_position = np.random.get_state()
    return {
        "Python's": random.getstate(),
        "NumPy's": (np.asarray(numpy_key).tobytes(), numpy_position),
        "torch's CPU": None if device.type == "cpu" else torch.get_rng_state().tolist(),
    }
