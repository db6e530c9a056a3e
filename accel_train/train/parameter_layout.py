"""Noticing a parameter that was added, replaced, resized, frozen or unfrozen. Neither DDP nor an optimizer would."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from accel_train.errors import InputError, abridged
from accel_train.runtime.cells import refill
from accel_train.runtime.names import all_members, named_parameters

_TRAITS = operator.attrgetter("shape", "dtype", "requires_grad")
_SHAPE = operator.attrgetter("shape")
_REMEDY = "Start the next stage as a new run, with load_weights."


class ParametersChanged(InputError):
    """The parameters are no longer those that the run trains."""


class _Known(NamedTuple):
    parameter: nn.Parameter
    alias: Tensor  # which keeps its memory and shape
    is_trainable: bool


class ParameterLayout:
    """A module's parameters as they were when this was built."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._known = {name: _Known(p, p.detach(), p.requires_grad) for name, p in named_parameters(module).items()}
        self._parameters = _listed(module)
        self._traits = list(map(_TRAITS, self._parameters))
        self._trained = [parameter for parameter in self._parameters if parameter.requires_grad]
        self._shapes = list(map(_SHAPE, self._trained))
        self._tables = [table for own in all_members(module) for table in (own.parameters, own.modules)]
        self._entries = [dict(table) for table in self._tables]

    def is_unchanged(self) -> bool:
        """Quick enough for every step. It also notices a change to what is frozen, which `check` may then allow."""
        now = _listed(self.module)
        are_the_same = len(now) == len(self._parameters) and all(map(operator.is_, now, self._parameters))
        return are_the_same and list(map(_TRAITS, now)) == self._traits

    def unchanged(self) -> dict[str, nn.Parameter]:
        """The parameters that the module still has, in the shape that they had."""
        now = named_parameters(self.module)
        return {name: now[name] for name, known in self._known.items() if not _what_happened(known, now.get(name))}

    def check_shapes(self) -> None:
        """For just before an update: a fused optimizer would write past its moments."""
        if list(map(_SHAPE, self._trained)) != self._shapes:
            self.check()

    def check(self) -> list[str]:
        """Refuse any change to what trains. Returns the frozen parameters that are new, gone or resized."""
        now, changed = named_parameters(self.module), []
        switched = [n for n, (p, _, was) in self._known.items() if now.get(n) is p and p.requires_grad != was]
        if switched:
            raise ParametersChanged(
                f"{abridged(sorted(switched))} were frozen or unfrozen during the run, but what is frozen is fixed for "
                f"a run. {_REMEDY}"
            )
        for name in sorted(now.keys() | self._known.keys()):
            known, parameter = self._known.get(name), now.get(name)
            trains = (known is not None and known.is_trainable) or (parameter is not None and parameter.requires_grad)
            what = _what_happened(known, parameter)
            if what and trains:
                raise ParametersChanged(
                    f"{name} was {what} during the run, but a run trains a fixed set of weights. {_REMEDY}"
                )
            if what and what != "replaced":
                changed.append(name)
        return changed

    @contextlib.contextmanager
    def as_it_was(self) -> Iterator[None]:
        """Give the module its old parameters for a while, so that the last step can be saved in a form that resumes."""
        entries_now = [dict(table) for table in self._tables]
        resized = {k.parameter: k.parameter.data for k in self._known.values() if _is_resized(k, k.parameter)}
        aliases = {known.parameter: known.alias for known in self._known.values() if known.parameter in resized}
        self._assign(self._entries, aliases)
        try:
            yield
        finally:
            self._assign(entries_now, resized)

    def _assign(self, entries: list[dict[str, object]], data: dict[nn.Parameter, Tensor]) -> None:
        for table, members in zip(self._tables, entries, strict=True):
            refill(table, members)
        for parameter, tensor in data.items():
            parameter.data = tensor


def _listed(module: nn.Module) -> list[Tensor]:
    return [p for own in all_members(module) for p in own.parameters.values() if p is not None]


def _is_resized(known: _Known, parameter: Tensor) -> bool:
    return parameter.shape != known.alias.shape or parameter.dtype != known.alias.dtype


def _what_happened(known: _Known | None, parameter: Tensor | None) -> str | None:
    if known is None:
        return "added"
    if parameter is None:
        return "removed"
    if _is_resized(known, parameter):
        return "resized or cast"
    return None if parameter is known.parameter else "replaced"
