"""A Task's outline: which parameters and modules it has. A checkpoint holds how training has changed that."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import nn

from accel_train.errors import InputError, abridged
from accel_train.runtime.names import members, named_parameters, owners

_Form = Any  # [shape, dtype], the name of the parameter that it is tied to, or None if there is no such parameter


class Outline(NamedTuple):
    """Each parameter's form and each module's class, by plain name."""

    parameters: dict[str, _Form]
    modules: dict[str, str | None]

    @classmethod
    def of(cls, module: nn.Module) -> Outline:
        first_names = {parameter: name for name, parameter in named_parameters(module).items()}
        parameters = {
            name: _form(parameter) if first_names[parameter] == name else first_names[parameter]
            for name, parameter in named_parameters(module, aliases=True).items()
            if not nn.parameter.is_lazy(parameter)
        }
        return cls(parameters, {path: _class_name(each) for path, each in owners(module).items() if path})

    def since(self, earlier: Outline) -> Outline:
        """The entries that differ."""
        pairs = zip(self, earlier, strict=True)
        return Outline(
            *({key: now.get(key) for key in then | now if now.get(key) != then.get(key)} for now, then in pairs)
        )


def check_modules(module: nn.Module, wanted: dict[str, str | None]) -> None:
    """A checkpoint holds no code, so it cannot make the modules that training has added or exchanged."""
    present = Outline.of(module).modules if wanted else {}
    if others := [f"{path} ({kind or 'none'})" for path, kind in wanted.items() if present.get(path) != kind]:
        raise InputError(
            f"training has changed the modules {abridged(others)}, which a checkpoint cannot build. "
            "Make the same change to the Task before you load or resume it."
        )


def reshape(module: nn.Module, forms: dict[str, _Form]) -> None:
    """Give parameters these forms, with no values yet. One that stays untied remains the same object."""
    by_path, present = owners(module), Outline.of(module).parameters if forms else {}
    device = next(module.parameters(), torch.empty(0)).device
    for name, form in sorted(forms.items(), key=lambda item: isinstance(item[1], str)):  # ties last
        path, _, own_name = name.rpartition(".")
        if form == present.get(name) or path not in by_path:
            continue
        table = members(by_path[path]).parameters
        vars(by_path[path]).pop(own_name, None)  # a plain None that stood in for it
        if form is None:
            table[own_name] = None
        elif isinstance(form, str):
            table[own_name] = named_parameters(module, aliases=True)[form]
        else:
            empty = torch.empty(form[0], dtype=getattr(torch, form[1]), device=device)
            if isinstance(present.get(name), list):
                table[own_name].data, table[own_name].grad = empty, None
            else:
                table[own_name] = nn.Parameter(empty, empty.is_floating_point() or empty.is_complex())


def form_of(tensor: torch.Tensor, like: torch.Tensor) -> _Form:
    """The shape of one tensor, with the dtype of another."""
    return [list(tensor.shape), _form(like)[1]]


def _form(tensor: torch.Tensor) -> _Form:
    return [list(tensor.shape), str(tensor.dtype).removeprefix("torch.")]


def _class_name(module: nn.Module) -> str:
    """FSDP puts a class of its own in front."""
    return next(kind for kind in type(module).__mro__ if not kind.__module__.startswith("torch.distributed")).__name__
