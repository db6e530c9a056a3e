"""`save_frozen: false`: which tensors checkpoints may leave out, because they can be had again."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor

from accel_train.checkpoint.left_out import differing
from accel_train.checkpoint.manifest import Manifest
from accel_train.checkpoint.tasks import apply_sources, found_in_sources
from accel_train.config.describing import describe, digest, is_opaque
from accel_train.config.settings import TrainConfig, weight_sources
from accel_train.config.specs import build, check_arguments
from accel_train.data.seeds import derive_seed, seed_all, undisturbed
from accel_train.errors import abridged
from accel_train.optim.freezing import stage_of_each
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.names import EXTRA_STATE, named_parameters, plain_state
from accel_train.runtime.sharding import mesh_of, unsharded
from accel_train.runtime.tensors import is_storable
from accel_train.task import Task

T = TypeVar("T")
_MOSTLY = 2 / 3


def choose_left_out(
    task: Task, config: TrainConfig, distributed: Distributed, saved: Manifest, notes: list[str]
) -> tuple[dict[str, str], int | None]:
    """The hashes of those tensors, and the seed to build a Task from. Every process must call this, before a resume."""
    parameters, staged = list(task.parameters()), stage_of_each(task, config.unfreeze)
    trained_bytes = _bytes(parameter for parameter in parameters if parameter.requires_grad)
    if config.save_frozen:
        later = _bytes(p for n, p in named_parameters(task).items() if n in staged and not p.requires_grad)
        if (share := 1 - (trained_bytes + later) / _bytes(parameters)) > _MOSTLY:
            percent = f"{min(share, 0.999):.1%}"
            notes.append(f"{percent} of the weights are frozen. With save_frozen: false, checkpoints leave them out.")
        return {}, None
    if has_chosen(saved):
        return saved.left_out, saved.task_seed
    trained = {name for name, p in named_parameters(task, aliases=True).items() if p.requires_grad}
    frozen = {
        name: value
        for name, value in plain_state(task).items()
        if isinstance(value, Tensor) and is_storable(value) and name not in trained and not name.endswith(EXTRA_STATE)
    }
    hashes = on_main_unless_sharded(task, distributed, lambda: {n: digest(unsharded(t)) for n, t in frozen.items()})
    sizes = {name: _bytes([tensor]) for name, tensor in frozen.items()}
    return distributed.on_main(lambda: _rebuildable(task, config, distributed.device, hashes, sizes, notes))


def on_main_unless_sharded(task: Task, distributed: Distributed, function: Callable[[], T]) -> T:
    """For work on the Task's full tensors, which takes every process once they are sharded."""
    return distributed.on_main(function) if mesh_of(task) is None else function()


def _rebuildable(
    task: Task,
    config: TrainConfig,
    device: torch.device,
    hashes: dict[str, str],
    sizes: dict[str, int],
    notes: list[str],
) -> tuple[dict[str, str], int]:
    seed, trained_bytes = _seed_of_the_task(config), _bytes(p for p in task.parameters() if p.requires_grad)

    def apart(seed: int) -> set[str] | None:
        twin = _built_again(task, config, device, seed, notes)
        return None if twin is None else set(differing(hashes, twin))

    kept = apart(derive_seed(seed, "another"))  # a few random tensors are saved, so that a Task of any seed loads them
    if kept and sum(sizes[name] for name in kept) > trained_bytes:
        kept = apart(seed)
    if kept is None:
        kept = hashes.keys() - found_in_sources(hashes, weight_sources(config)).keys()
        remedy = "Build the model in the Task's constructor from plain arguments, or name its weights in load_weights."
    else:
        remedy = "They start random: call torch.manual_seed just before you build the Task."
    if (size := sum(sizes[name] for name in kept)) > trained_bytes:
        names = abridged((name for name in hashes if name in kept), 2)
        notes.append(f"checkpoints hold {names} ({size / 2**20:,.1f} MiB), which could not be had again. {remedy}")
    return {name: known for name, known in hashes.items() if name not in kept}, seed


def has_chosen(saved: Manifest) -> bool:
    return saved.config.get("save_frozen") is False


def _seed_of_the_task(config: TrainConfig) -> int:
    """The command line's, or the one that a script has given to torch. Left to itself, torch takes 64 random bits."""
    is_seeded = not config.task and torch.initial_seed() < 2**32
    return torch.initial_seed() if is_seeded else derive_seed(config.seed, "task")


def _built_again(task: Task, config: TrainConfig, device: torch.device, seed: int, notes: list[str]) -> Task | None:
    """As `load` would build it. None if that cannot be done."""
    arguments, kind = describe(task)["init_args"], type(task)
    if is_opaque(arguments) and (config.task is None or is_opaque(config.task)):
        return None
    with undisturbed(device):
        seed_all(seed)
        try:
            if is_opaque(arguments):
                twin = build(config.task, "task", Task, trusted=True)
            else:
                twin = kind(**check_arguments(kind, arguments, "task", trusted=False))
            apply_sources(twin, weight_sources(config))
        except Exception as error:
            notes.append(f"a second Task could not be built to compare the frozen tensors with: {error!r}")
            return None
    return twin


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
