"""Tensor names: seeing through wrappers, selecting by pattern, and finding a network's blocks."""

import itertools
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, nn

from accel_train.errors import InputError, suggest

Patterns = str | Iterable[str]
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)

# torch writes these into the keys of state dicts, and has no public names for them.
COMPILED_CHILD = "_orig_mod"
WRAPPER_SEGMENTS = (COMPILED_CHILD, "_checkpoint_wrapped_module")
EXTRA_STATE = "_extra_state"

MODULE_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
"""The attributes that torch keeps on every module, as against those that its author set."""


class Members(NamedTuple):
    """A module's own live tables, by name. An entry may be None."""

    parameters: dict[str, Any]
    buffers: dict[str, Any]
    modules: dict[str, Any]


def members(module: nn.Module) -> Members:
    # Private names: torch's public iterators hide an entry that is None, so they cannot tell how to put a table back.
    # They also take several times as long, and every step looks at all members.
    return Members(module._parameters, module._buffers, module._modules)


def forward_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """The live tables of the hooks that run before and after its forward pass."""
    # Private names: a library may add hooks in a forward pass and note that in a flag, so the two are undone together.
    return module._forward_pre_hooks, module._forward_hooks


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """The module inside, if this is a wrapper that plain names see through."""
    children = module._modules
    if not children:
        return None
    if isinstance(module, _PARALLEL):
        return module.module
    return next((children[name] for name in WRAPPER_SEGMENTS if name in children), None)


def all_members(module: nn.Module) -> list[Members]:
    """The tables of a module and of each one below it, once."""
    found, seen = [members(module)], {id(module)}
    for owner in found:
        for child in owner.modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(members(child))
    return found


def as_list(patterns: Patterns) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)


def matches(name: str, pattern: str) -> bool:
    """A pattern is a glob on the full name, or on the name of a module above it."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern.removesuffix('.')}.*")


def lineage(name: str) -> list[str]:
    """The names of the modules above a name, outermost first, and then the name itself."""
    return list(itertools.accumulate(name.split("."), lambda above, segment: f"{above}.{segment}"))


def matching(names: Iterable[str], patterns: Patterns) -> dict[str, set[str]]:
    """The names that each pattern matches. Patterns without wildcards, of which there may be many, are looked up."""
    found: dict[str, set[str]] = {pattern: set() for pattern in as_list(patterns)}
    globs = [pattern for pattern in found if pattern.endswith(".") or set(pattern) & set("*?[")]
    for name in names if found else ():
        for pattern in found.keys() & lineage(name):
            found[pattern].add(name)
        for pattern in globs:
            if matches(name, pattern):
                found[pattern].add(name)
    return found


def select(names: Iterable[str], patterns: Patterns, key: str, hint: str = "", *, is_strict: bool = True) -> set[str]:
    """The names that the patterns choose in turn. One that starts with "!" takes names out again, at first out of all.

    If `is_strict`, a pattern that matches nothing is an error.
    """
    names, patterns = list(names), as_list(patterns)
    found = matching(names, [pattern.removeprefix("!") for pattern in patterns])
    chosen = set(names if patterns and patterns[0].startswith("!") else ())
    for given in patterns:
        if is_strict and not found[pattern := given.removeprefix("!")]:
            depth = pattern.count(".") + 1
            known = (".".join(name.split(".")[:depth]) for name in names)
            further_in = [each for name in names for each in lineage(name) if each.endswith(f".{pattern}")]
            raise InputError(f"{key}: {pattern!r} matches nothing. {suggest(pattern, further_in or known)}{hint}")
        (chosen.difference_update if given.startswith("!") else chosen.update)(found[given.removeprefix("!")])
    return chosen


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside DDP and torch.compile."""
    if isinstance(module, _PARALLEL):
        return unwrap(module.module)
    compiled = dict(module.named_children()).get(COMPILED_CHILD)
    return module if compiled is None else unwrap(compiled)


def plain_namer(module: nn.Module) -> Callable[[str], str]:
    """A function that takes what wrappers add, at any depth, out of this module's tensor names."""
    wrapped = {f"{name}.module".lstrip(".") for name, child in module.named_modules() if isinstance(child, _PARALLEL)}

    def plain(name: str) -> str:
        if not wrapped and set(WRAPPER_SEGMENTS).isdisjoint(name.split(".")):
            return name
        segments, kept = name.split("."), []
        for end, segment in enumerate(segments, 1):
            is_parallel = segment == "module" and ".".join(segments[:end]) in wrapped
            if not is_parallel and segment not in WRAPPER_SEGMENTS:
                kept.append(segment)
        return ".".join(kept)

    return plain


def named_parameters(module: nn.Module, *, aliases: bool = False) -> dict[str, nn.Parameter]:
    """Parameters by plain name. A tied one appears once, or with `aliases` under each of its names."""
    plain = plain_namer(module)
    return {plain(name): parameter for name, parameter in module.named_parameters(remove_duplicate=not aliases)}


def named_tensors(module: nn.Module, *, buffers: bool = True) -> dict[str, Tensor]:
    """Parameters and then buffers, by plain name. A tied one appears under each of its names."""
    found: tuple[dict[str, Tensor], dict[str, Tensor]] = {}, {}
    pending = [(module, "")]  # a nested function that calls itself would be a cycle, which keeps the tensors alive
    while pending:
        owner, prefix = pending.pop()
        own = members(owner)
        for table, tensors in ((own.parameters, found[0]), (own.buffers, found[1])):
            for name, tensor in table.items():
                if tensor is not None:
                    tensors[prefix + name] = tensor
        for name, child in reversed(list(own.modules.items())):
            if child is not None:
                is_wrapped = name in WRAPPER_SEGMENTS or (name == "module" and isinstance(owner, _PARALLEL))
                pending.append((child, prefix if is_wrapped else f"{prefix}{name}."))
    return found[0] | found[1] if buffers else found[0]


def owners(module: nn.Module) -> dict[str, nn.Module]:
    """Each module by plain name. Where a wrapper and the module inside it share one, it is the inner one's."""
    plain = plain_namer(module)
    return {plain(path): owner for path, owner in module.named_modules(remove_duplicate=False)}


def transient_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The buffers that are not persistent, by plain name."""
    plain = plain_namer(module)
    return {
        plain(f"{path}.{name}".lstrip(".")): buffer
        for path, owner in module.named_modules()
        for name, buffer in members(owner).buffers.items()
        if name in owner._non_persistent_buffers_set  # a private name: torch has no way to ask
    }


def plain_state(module: nn.Module) -> dict[str, Any]:
    """The state dict by plain name."""
    plain = plain_namer(module)
    return {plain(name): value for name, value in module.state_dict().items()}


def blocks(module: nn.Module) -> list[str]:
    """The names of a network's repeated blocks: the entries of its outermost ModuleLists and uniform Sequentials.

    A network that has neither counts the entries of its first Sequential.
    """
    stacks: dict[str, list[str]] = {}
    mixed: dict[str, list[str]] = {}
    plain = plain_namer(module)
    for path, container in module.named_modules():
        if not isinstance(container, nn.ModuleList | nn.Sequential):
            continue
        prefix = f"{plain(path)}.".lstrip(".")
        if "" in stacks or any(f"{above}." in stacks for above in lineage(plain(path))):
            continue
        entries = {name: child for name, child in container.named_children() if _has_parameters(child)}
        kinds = {type(unwrap(child)) for child in entries.values()}
        if isinstance(container, nn.ModuleList) or (len(entries) > 1 and len(kinds) == 1):
            stacks[prefix] = list(entries)
        elif not mixed:
            mixed[prefix] = list(entries)
    return [prefix + name for prefix, entries in (stacks or mixed).items() for name in entries]


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None
