"""Which parameters a run trains, and noticing when that changes. Neither DDP nor an optimizer would."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from accel_train.checkpoint.encoding import encode
from accel_train.checkpoint.manifest import Edits
from accel_train.config.describing import JsonObject
from accel_train.errors import InputError, abridged
from accel_train.optim.freezing import stage_of_each, thaw_norms
from accel_train.optim.scheduling import ScheduledOptimizer
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.names import all_members, named_parameters
from accel_train.runtime.sharding import local
from accel_train.runtime.tensors import as_bytes, is_dense

_FORM = operator.attrgetter("shape", "dtype")
_TRAINS = operator.attrgetter("requires_grad")
_SWITCHES_TO_RECORD = 100
_CHECKSUM_DTYPES = {1: torch.uint8, 2: torch.int16}


class Trained:
    """The optimizers hold each parameter that trains, has trained in this run, or is to be unfrozen.

    So one that is frozen again keeps its state, as in a plain loop, and switching it needs no rebuild.
    """

    def __init__(self, task: nn.Module, unfreeze: dict[str, int]) -> None:
        self._task = task
        self._stages = stage_of_each(task, unfreeze)
        self._by_config = {name for name, parameter in named_parameters(task).items() if parameter.requires_grad}
        self._held_by_config = self._by_config | self._stages.keys()
        self._held = set(self._held_by_config)
        self.edits = Edits()
        self.note()

    def note(self) -> None:
        """Take the Task as it is now for known."""
        self.known = {name: (p, _FORM(p)) for name, p in named_parameters(self._task).items()}
        self._held = {name for name, (p, _) in self.known.items() if p.requires_grad or name in self._held}
        self.held = [p for name, (p, _) in self.known.items() if name in self._held]
        self.outsiders = [p for name, (p, _) in self.known.items() if name not in self._held]
        self._listed = _listed(self._task)
        self._forms = list(map(_FORM, self._listed))
        self.note_switches()

    def note_switches(self) -> None:
        """Take those for known that a forward pass has made."""
        self._switches = list(map(_TRAINS, self._listed))

    def has_changed(self) -> bool:
        """Quick enough for every step."""
        return self.has_other_parameters() or list(map(_TRAINS, self._listed)) != self._switches

    def has_other_parameters(self) -> bool:
        now = _listed(self._task)
        are_the_same = len(now) == len(self._listed) and all(map(operator.is_, now, self._listed))
        return not are_the_same or self.is_resized()

    def is_resized(self) -> bool:
        return list(map(_FORM, self._listed)) != self._forms

    def switched_on(self) -> list[str]:
        """The parameters that no optimizer holds, though they train or a pass has given them a gradient."""
        if not any(p.requires_grad or p.grad is not None for p in self.outsiders):
            return []
        others = ((name, p) for name, (p, _) in self.known.items() if name not in self._held)
        return [name for name, p in others if p.requires_grad or p.grad is not None]

    def hold(self, names: Iterable[str]) -> None:
        self._held.update(names)

    def unfreeze(self, step: int) -> None:
        """The stages that begin after `step` finished steps, or earlier."""
        if due := [name for name, first in self._stages.items() if first <= step]:
            self._stages = {name: first for name, first in self._stages.items() if first > step}
            self._by_config.update(due)
            self.switch(dict.fromkeys(due, True))
            self.note_switches()

    def switch(self, switches: dict[str, bool]) -> None:
        parameters = named_parameters(self._task)
        for name in switches.keys() & parameters.keys():
            parameters[name].requires_grad_(switches[name])
        thaw_norms(self._task)

    def agreed_switches(self, distributed: Distributed) -> dict[str, bool]:
        """Refuse unless all processes have made the same changes. Every process must call this."""
        now, before = named_parameters(self._task), dict(zip(self._listed, self._switches, strict=True))
        switches = {name: p.requires_grad for name, p in now.items() if before.get(p) not in (None, p.requires_grad)}
        if distributed.world_size > 1:
            mine: JsonObject = {name: "was removed" for name in self.known if name not in now}
            mine |= {name: f"has requires_grad {trains}" for name, trains in switches.items()}
            mine |= {name: _described(p) for name, p in now.items() if not self._is_known(name, p)}
            _refuse_disagreement(distributed.distinct(mine))
        return switches

    def record(self, step: int, switches: dict[str, bool] | None) -> None:
        """What the user's loop has done after a step, for `replay`. None is for what cannot be done again."""
        is_recorded = len(self.edits.by_loop) < _SWITCHES_TO_RECORD
        entry = [step, switches if is_recorded else None]
        self.edits = dataclasses.replace(self.edits, by_loop=[*self.edits.by_loop, entry])

    def adopt_groups(self, optimizers: list[ScheduledOptimizer]) -> None:
        """A new parameter that the user has put into an optimizer stays there, with the fields of its group."""
        names = {p: name for name, p in named_parameters(self._task).items() if name not in self._held}
        groups = {
            names[parameter]: {"optimizer": each.settings.name, "fields": encode(each.own_fields(group), "", {})}
            for each in optimizers
            for group in each.inner.param_groups
            for parameter in group["params"]
            if parameter in names
        }
        self.hold(groups)
        self.edits = dataclasses.replace(self.edits, groups=self.edits.groups | groups)

    def state_dict(self) -> Edits:
        now = named_parameters(self._task).items()
        switches = {name: p.requires_grad for name, p in now if p.requires_grad != (name in self._by_config)}
        return dataclasses.replace(self.edits, switches=switches, held=sorted(self._held - self._held_by_config))

    def load_state_dict(self, edits: Edits, step: int) -> None:
        """For a Task that has the checkpoint's parameters."""
        self.edits = edits
        self.unfreeze(step - 1)
        self.switch({name: name in self._by_config for name in named_parameters(self._task)} | edits.switches)
        self.hold(edits.held)

    def _is_known(self, name: str, parameter: Tensor) -> bool:
        return name in self.known and self.known[name][0] is parameter and self.known[name][1] == _FORM(parameter)


def _listed(module: nn.Module) -> list[Tensor]:
    return [p for own in all_members(module) for p in own.parameters.values() if p is not None]


def _described(parameter: Tensor) -> str:
    """With a checksum that is summed on the device, and has no rounding."""
    values = local(parameter.detach())
    words = (
        as_bytes(values).view(_CHECKSUM_DTYPES.get(values.element_size(), torch.int32)) if is_dense(values) else None
    )
    checksum = 0 if words is None else int(words.sum()) % 16**8
    return f"has the shape {list(parameter.shape)}, requires_grad {parameter.requires_grad} and checksum {checksum:08x}"


def _refuse_disagreement(by_rank: list[JsonObject]) -> None:
    for rank, other in enumerate(by_rank):
        if names := [name for name in by_rank[0] | other if by_rank[0].get(name) != other.get(name)]:
            first, second = (each.get(names[0], "is unchanged") for each in (by_rank[0], other))
            raise InputError(
                f"the processes have changed {abridged(names)} in different ways: {names[0]} {first} on process 0, and "
                f"{second} on process {rank}. Make the same change on each, and decide on it from what they share, "
                "such as the weights, their gradients and the global generators."
            )
