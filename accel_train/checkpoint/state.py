"""Collecting a checkpoint's contents from live modules and optimizers, and restoring a module from them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from accel_train.checkpoint.attributes import AsBuilt, Change
from accel_train.checkpoint.encoding import decode, encode
from accel_train.checkpoint.format import EXTRA, MODEL, OPTIMIZER, Contents
from accel_train.checkpoint.helpers import collect_helpers, find_helpers, restore_helpers
from accel_train.checkpoint.left_out import check_left_out
from accel_train.checkpoint.manifest import Manifest, SavedOptimizer
from accel_train.checkpoint.modules import Comparison, changed_buffers, compare, copy_into, set_buffer
from accel_train.checkpoint.optimizers import collect_optimizer, parameter_names
from accel_train.checkpoint.outline import Outline, check_modules, form_of, reshape
from accel_train.config.describing import JsonObject, describe, digest
from accel_train.config.optimizers import MAIN
from accel_train.errors import InputError, abridged
from accel_train.optim.wrappers import Modes
from accel_train.runtime import nested
from accel_train.runtime.names import (
    EXTRA_STATE,
    named_parameters,
    plain_state,
    unwrap,
)
from accel_train.runtime.snapshot import in_mode
from accel_train.runtime.tensors import copy_of, is_storable
from accel_train.task import Task

if TYPE_CHECKING:
    from accel_train.runtime.distributed import Distributed


def collect(
    module: nn.Module,
    optimizers: Mapping[str, Optimizer],
    step: int,
    extra: Any = None,
    distributed: Distributed | None = None,
) -> Contents:
    """The state as it is now. Its tensors are the live ones, not copies.

    With `distributed`, every process must call this, and each one's plain attributes are kept.
    """
    tensors: dict[str, dict[str, Tensor]] = {MODEL: {}, OPTIMIZER: {}, EXTRA: {}}
    encoded_state = {}
    for name, value in plain_state(module).items():
        if isinstance(value, Tensor) and is_storable(value) and not name.endswith(EXTRA_STATE):
            tensors[MODEL][name] = value
        else:
            encoded_state[name] = encode(value, name, tensors[EXTRA])
    helpers = collect_helpers(module, tensors[EXTRA], but=optimizers.values())
    parameters, task = named_parameters(module), unwrap(module)
    attributes = _changes_by_rank(task, distributed)
    changes, built = [Change(**change) for change in (attributes or [[]])[0]], AsBuilt.if_known(task)
    outline = Outline.of(task).since(built.outline)
    saved = {
        name: _collect_with_average(module, optimizer, tensors, lead="" if name == MAIN else f"{name}:")
        for name, optimizer in optimizers.items()
    }
    manifest = Manifest(
        step=step,
        extra=encode(extra, "extra", tensors[EXTRA]),
        module_state=encoded_state,
        helpers=helpers,
        attributes=encode(attributes, "$attributes", tensors[EXTRA]),
        constants=built.constants(changes) if isinstance(task, Task) else {},
        outline=outline._asdict() if any(outline) else {},
        training=task.training,
        parameters=list(parameters),
        task=describe(task) if isinstance(task, Task) else None,
        optimizer=saved.pop(MAIN, None),
        optimizers=saved,
    )
    for file in tensors.values():
        for name, tensor in file.items():
            _check_storable(name, tensor)
    frozen = frozenset(name for name, parameter in parameters.items() if not parameter.requires_grad)
    return Contents(manifest, tensors, frozen)


def attribute_changes(task: nn.Module) -> list[Change]:
    """What differs from the Task as it was built, outside its state dict and its helpers."""
    helpers = find_helpers(task)
    return AsBuilt.if_known(task).changes(task, [helpers[name] for name in collect_helpers(task, {})])


def _changes_by_rank(task: nn.Module, distributed: Distributed | None) -> list[list[Any]]:
    """A change that a process shares with the main one is given by its number there."""
    mine: list[Change] = []

    def find() -> list[str]:
        mine.extend(attribute_changes(task))
        return [_fingerprint(change) for change in mine] if distributed and distributed.world_size > 1 else []

    fingerprints = distributed.together(find) if distributed else [find()]
    main = [change._asdict() for change in mine]
    if distributed is None or all(each == fingerprints[0] for each in fingerprints):
        return [main] if main else []
    numbers = {fingerprint: number for number, fingerprint in enumerate(fingerprints[0])}
    own = [numbers.get(each, change) for each, change in zip(fingerprints[distributed.rank], main, strict=True)]
    return [main, *distributed.gather(nested.map_tensors(lambda tensor: copy_of(tensor, on_host=True), own))[1:]]


def _fingerprint(change: Change) -> str:
    tensors: dict[str, Tensor] = {}
    return digest([encode(list(change), "", tensors), *map(digest, tensors.values())])


def _restore_attributes(contents: Contents, task: nn.Module, distributed: Distributed | None) -> list[str]:
    """Each process gets its own, or all get the main one's if there is another number of them now."""
    by_rank = decode(contents.manifest.attributes, contents.tensors[EXTRA]) or [[]]
    own = by_rank[distributed.rank if distributed and distributed.world_size == len(by_rank) else 0]
    changes = [Change(**(by_rank[0][each] if isinstance(each, int) else each)) for each in own]
    built = AsBuilt.of(task) if isinstance(task, Task) else AsBuilt(nn.Module())
    return built.apply(task, changes)


def _collect_with_average(
    module: nn.Module, optimizer: Optimizer, tensors: dict[str, dict[str, Tensor]], lead: str
) -> SavedOptimizer:
    """With an optimizer that has modes, the model's file gets the average, as that is what users load and export."""
    modes, weights = Modes(optimizer), None
    if modes.is_training:
        names = parameter_names(module, optimizer)
        with modes.averaged():
            averages = {parameter: parameter.detach().clone() for parameter in names}
        for name, parameter in named_parameters(module, aliases=True).items():
            if parameter in averages and name in tensors[MODEL]:
                tensors[MODEL][name] = averages[parameter]
        weights = encode(
            {name: parameter for parameter, name in names.items()}, f"{lead}$training_weights", tensors[OPTIMIZER]
        )
    saved = collect_optimizer(module, optimizer, tensors[OPTIMIZER], tensors[EXTRA], lead)
    return dataclasses.replace(saved, training_weights=weights)


def _check_storable(name: str, tensor: Tensor) -> None:
    if tensor.is_meta:
        raise InputError(f"{name} is on the meta device, and has no values to save. Build or load it first.")


def module_state(contents: Contents) -> dict[str, Any]:
    """The saved state dict: tensors, and any module's extra state."""
    extra = {name: decode(value, contents.tensors[EXTRA]) for name, value in contents.manifest.module_state.items()}
    return contents.tensors[MODEL] | extra


def restore_module(contents: Contents, module: nn.Module, *, resize: bool = False) -> list[str]:
    """Load all of the module's state, or fail without changing any. Returns sentences on what finds no place.

    Parameters take the form that training gave them, and the very Task that was saved also its buffers. With `resize`,
    all tensors take their saved shapes.
    """
    with in_mode(module, contents.manifest.training):
        check_left_out(contents, module)
        return restore_checked(contents, module, resize=resize)


def restore_checked(
    contents: Contents, module: nn.Module, distributed: Distributed | None = None, *, resize: bool = False
) -> list[str]:
    """`restore_module`, for a module that is in the saved mode and has the tensors that were left out."""
    manifest, task = contents.manifest, unwrap(module)
    check_modules(task, manifest.outline.get("modules", {}))
    own = {name: value for name, value in plain_state(module).items() if name in manifest.left_out}
    comparison = compare(module, module_state(contents) | own)
    saved, expected = comparison
    forms = _forms_to_take(manifest, task, comparison, resize)
    ties = Outline.of(task).parameters.items() if forms else ()
    for name in [*forms, *(alias for alias, first in ties if isinstance(first, str) and first in forms)]:
        expected.pop(name, None)
        expected.update({name: saved[name]} if name in saved else {})
    is_same_task = isinstance(task, Task) and describe(task) == manifest.task
    takes_buffers = is_same_task or resize or bool(manifest.outline)
    changed = changed_buffers(module, comparison, set(manifest.parameters) | forms.keys()) if takes_buffers else []
    expected.update({name: saved[name] for name in changed})
    problems = {
        "it lacks": [name for name in expected if name not in saved and not name.endswith(EXTRA_STATE)],
        "it also has": [name for name in saved if name not in expected],
        "shapes differ for": [name for name in expected if name in saved and comparison.differs_in_shape(name)],
    }
    if found := [f"{words} {abridged(names)}" for words, names in problems.items() if names]:
        raise InputError(
            f"the checkpoint does not fit the module: {'; '.join(found)}. "
            "To take the weights that do fit, start a new run with load_weights and strict: false."
        )
    del comparison, expected, own  # a tensor on the meta device cannot be filled while it has aliases
    unplaced = _restore_attributes(contents, task, distributed)  # first, as extra state may replace what it finds
    reshape(task, forms)
    for name in changed:
        set_buffer(module, name, saved[name])
    copy_into(module, saved)
    unplaced += restore_helpers(manifest.helpers, contents.tensors[EXTRA], module)
    sentences = [f"the module has no place for the saved state of {abridged(unplaced)}"] if unplaced else []
    is_main = distributed is None or distributed.is_main
    if is_same_task and is_main and (others := other_constants(manifest.constants, AsBuilt.of(task))):
        sentences.append(
            f"the Task's {abridged(others)}, which no checkpoint holds, have other values than in that run (a random "
            "tensor needs a seed, or has to be a persistent buffer)"
        )
    return sentences


def _forms_to_take(manifest: Manifest, task: nn.Module, comparison: Comparison, resize: bool) -> JsonObject:
    """Those that training had given the parameters by then. One that it has changed only since goes back."""
    built, now = AsBuilt.if_known(task).outline.parameters, Outline.of(task).parameters
    forms = {
        name: built.get(name)
        for name in built | now
        if _without_dtype(built.get(name)) != _without_dtype(now.get(name))
    }
    forms = {name: form for name, form in forms.items() if (form is None) == (name not in comparison.values)}
    for name, parameter in named_parameters(task).items():
        if name in comparison.values and name in now and (resize or name in forms):
            forms[name] = form_of(comparison.values[name], like=parameter)
    wanted = forms | manifest.outline.get("parameters", {})
    return {name: form for name, form in wanted.items() if form != now.get(name)}


def _without_dtype(form: Any) -> Any:
    return form[0] if isinstance(form, list) else form


def other_constants(constants: dict[str, list[float]], built: AsBuilt) -> list[str]:
    """Beyond what another machine or dtype rounds."""
    now = built.constants([])
    pairs = ((name, then, now.get(name, then)) for name, then in constants.items())
    return [name for name, a, b in pairs if len(a) == len(b) and not np.allclose(a, b, rtol=0.02, atol=1e-3)]
