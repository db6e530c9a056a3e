"""`save_frozen: false`: choosing what checkpoints leave out, so that the run can still be resumed."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from accel_train.checkpoint.left_out import differing
from accel_train.checkpoint.manifest import Manifest
from accel_train.config.describing import describe, digest, is_opaque
from accel_train.config.specs import check_arguments
from accel_train.data.seeds import derive_seed, seed_all, undisturbed
from accel_train.errors import abridged
from accel_train.runtime.compat import EXTRA_STATE
from accel_train.runtime.names import named_parameters, plain_state
from accel_train.training.job import Job
from accel_train.training.starting import load_starting_weights

_MOSTLY = 2 / 3
_MAX_REBUILT_BYTES = 2 * 2**30
_SEED_IT = "To resume, the Task must be built with the same values, so seed torch first if any of them start random."


def load_left_out(job: Job, saved: Manifest) -> None:
    """On a resume, apply `load_weights` again if checkpoints are to lack its tensors. Every process must call this."""
    if not job.config.load_weights:
        return
    is_new_choice = not job.config.save_frozen and not _has_chosen(saved)
    if is_new_choice or job.distributed.on_main(lambda: differing(saved.left_out, job.task)):
        job.distributed.main_first(lambda: load_starting_weights(job.task, job.config, []))


def choose_left_out(job: Job, saved: Manifest, notes: list[str]) -> dict[str, str]:
    """The hashes of all that does not train. Call this before a checkpoint is restored."""
    parameters = list(job.task.parameters())
    trained_bytes = _bytes(parameter for parameter in parameters if parameter.requires_grad)
    if job.config.save_frozen:
        if (share := 1 - trained_bytes / _bytes(parameters)) > _MOSTLY:
            notes.append(f"{share:.1%} of the weights are frozen. With save_frozen: false, checkpoints leave them out.")
        return {}
    if _has_chosen(saved):
        return saved.left_out
    trained = {name for name, p in named_parameters(job.task, aliases=True).items() if p.requires_grad}
    frozen = {
        name: value
        for name, value in plain_state(job.task).items()
        if isinstance(value, Tensor) and name not in trained and not name.endswith(EXTRA_STATE)
    }
    hashes, frozen_bytes = {name: digest(tensor) for name, tensor in frozen.items()}, _bytes(frozen.values())
    random = _differing_when_rebuilt(job, hashes, notes) if frozen_bytes <= _MAX_REBUILT_BYTES else None
    if random is None:
        notes.append(f"checkpoints leave out {frozen_bytes / 2**20:,.1f} MiB that do not train. {_SEED_IT}")
    elif _bytes(frozen[name] for name in random) <= min(trained_bytes, frozen_bytes / 10):
        return {name: known for name, known in hashes.items() if name not in random}  # such as the head that peft keeps
    else:
        looks_seeded = torch.initial_seed() < 2**32  # left to itself, torch takes 64 random bits
        lead = "" if looks_seeded else "warning: "
        notes.append(f"{lead}checkpoints leave out {abridged(random, 2)}, which differ in a new Task. {_SEED_IT}")
    return hashes


def _has_chosen(saved: Manifest) -> bool:
    return saved.config.get("save_frozen") is False


def _differing_when_rebuilt(job: Job, hashes: dict[str, str], notes: list[str]) -> list[str] | None:
    """What another start of the run would not get back. None if the Task cannot be built from its arguments."""
    arguments, kind = describe(job.task)["init_args"], type(job.task)
    if is_opaque(arguments):
        return None
    with undisturbed(job.distributed.device):
        # The command line builds a Task from the first of these seeds, and a script from one that we do not know.
        seed_all(derive_seed(job.config.seed, "task" if job.config.task else "another task"))
        try:
            twin = kind(**check_arguments(kind, arguments, "task", trusted=False))
            load_starting_weights(twin, job.config, [])
        except Exception as error:
            notes.append(f"a second Task could not be built to compare the frozen tensors with: {error!r}")
            return None
    return differing(hashes, twin)


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
