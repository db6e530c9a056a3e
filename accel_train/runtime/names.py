"""Tensor names: seeing through wrappers, and selecting by pattern."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from accel_train.errors import InputError, suggest

Patterns = str | Iterable[str]
WRAPPER_SEGMENTS = ("_orig_mod", "_checkpoint_wrapped_module")
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def as_list(patterns: Patterns) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)


def matches(name: str, pattern: str) -> bool:
    """A pattern is a glob on the whole name, or on the name of a module above it."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern.removesuffix('.')}.*")


def select(names: Iterable[str], patterns: Patterns, key: str, hint: str = "") -> set[str]:
    """The names that match any pattern. A pattern that matches none is an error."""
    names, chosen = list(names), set()
    for pattern in as_list(patterns):
        if not (found := {name for name in names if matches(name, pattern)}):
            depth = pattern.count(".") + 1
            known = (".".join(name.split(".")[:depth]) for name in names)
            raise InputError(f"{key}: {pattern!r} matches nothing. {suggest(pattern, known)}{hint}")
        chosen |= found
    return chosen


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside DDP and torch.compile."""
    while isinstance(module, _PARALLEL) or "_orig_mod" in module._modules:
        module = module.get_submodule("module" if isinstance(module, _PARALLEL) else "_orig_mod")
    return module


def plain_namer(module: nn.Module) -> Callable[[str], str]:
    """A function that takes what wrappers add, at any depth, out of this module's tensor names."""
    inner = {f"{name}.module".lstrip(".") for name, part in module.named_modules() if isinstance(part, _PARALLEL)}

    def plain(name: str) -> str:
        parts = name.split(".")
        wrapped = [i for i, part in enumerate(parts) if part == "module" and ".".join(parts[: i + 1]) in inner]
        return ".".join(part for i, part in enumerate(parts) if part not in WRAPPER_SEGMENTS and i not in wrapped)

    return plain


def named_parameters(module: nn.Module, *, aliases: bool = False) -> dict[str, nn.Parameter]:
    """Parameters by plain name. A tied one appears once, or with `aliases` under each of its names."""
    plain = plain_namer(module)
    return {plain(name): parameter for name, parameter in module.named_parameters(remove_duplicate=not aliases)}


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers by plain name. A tied one appears under each of its names."""
    plain = plain_namer(module)
    buffers = {plain(name): buffer for name, buffer in module.named_buffers(remove_duplicate=False)}
    return {**named_parameters(module, aliases=True), **buffers}


def plain_state(module: nn.Module) -> dict[str, Any]:
    """The state dict by plain name."""
    plain = plain_namer(module)
    return {plain(name): value for name, value in module.state_dict().items()}


def is_sharded(tensor: Tensor) -> bool:
    """Whether this is a DTensor, asked without the cost of importing that class."""
    return hasattr(tensor, "full_tensor")


def local(tensor: Tensor) -> Tensor:
    """This process's part of a tensor that may be sharded."""
    return getattr(tensor, "_local_tensor", tensor)
