"""Freezing weights, and the statistics of the norms that they belong to."""

import contextlib
import functools
import glob
from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor, nn

from accel_train.runtime.joined import refuse_unjoined
from accel_train.runtime.names import Patterns, as_list, named_parameters, named_tensors, select, unwrap


def freeze(module: nn.Module, patterns: Patterns = "*", *, update_statistics: bool = False) -> list[str]:
    """Stop training what the patterns, or names in the module's `freeze_presets`, select. Returns the tensors' names.

    Call this before `accelerator.prepare` and before building the optimizer.

    Args:
        module: any module, wrapped or not.
        patterns: globs on a tensor's name, or on that of a module above it. One that matches nothing is an error.
        update_statistics: unless this is set, a BatchNorm stays in eval mode while it has nothing to train.

    Example:
        >>> import torch, accel_train as at
        >>> net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 2))
        >>> at.freeze(net, "0")
        ['0.weight', '0.bias']
    """
    refuse_unjoined()
    chosen = _chosen(module, patterns, "freeze")
    freeze_names(module, chosen, update_statistics)
    return [name for name in named_tensors(module) if name in chosen]


def _chosen(module: nn.Module, patterns: Patterns, key: str) -> set[str]:
    """The names of parameters and buffers, with each preset standing for what its own patterns choose."""
    presets, names = getattr(unwrap(module), "freeze_presets", {}), list(named_tensors(module))
    hint = f" The presets are: {', '.join(presets)}." if presets else ""
    expanded: list[str] = []
    for word in as_list(patterns):
        if (preset := word.removeprefix("!")) in presets:
            lead = word.removesuffix(preset)
            expanded += [lead + glob.escape(name) for name in sorted(select(names, presets[preset], key, hint))]
        else:
            expanded.append(word)
    return select(names, expanded, key, hint)


def stages(module: nn.Module, unfreeze: Mapping[str, int]) -> dict[str, int]:
    """The step of each parameter and buffer that `unfreeze` names. The last pattern that matches wins."""
    steps: dict[str, int] = {}
    for pattern, step in unfreeze.items():
        names = _chosen(module, pattern.removeprefix("!"), "unfreeze")
        steps = {name: first for name, first in steps.items() if name not in names}
        steps |= {} if pattern.startswith("!") else dict.fromkeys(sorted(names), step)
    return steps


def stage_of_each(module: nn.Module, unfreeze: Mapping[str, int]) -> dict[str, int]:
    """`stages` for the parameters that can train, each under its first name."""
    every = named_tensors(module)
    steps = {every[name]: step for name, step in stages(module, unfreeze).items()}
    able = ((name, p) for name, p in named_parameters(module).items() if p.is_floating_point() or p.is_complex())
    return {name: steps[parameter] for name, parameter in able if parameter in steps}


def freeze_names(module: nn.Module, names: set[str], update_statistics: bool) -> None:
    """Freeze exactly these parameters and buffers."""
    chosen = {tensor for name, tensor in named_tensors(module).items() if name in names}
    for tensor in chosen:
        if isinstance(tensor, nn.Parameter):
            tensor.requires_grad_(False)
            tensor.grad = None
    for norm in module.modules():
        if not has_running_statistics(norm):
            continue
        own = [*norm.parameters(), *norm.buffers()]
        if chosen.isdisjoint(own) or any(tensor.requires_grad for tensor in own):
            continue
        if not update_statistics:
            hold_in_eval(norm, until=_weights_near(norm, module))
        elif is_held_in_eval(norm):
            release_from_eval(norm)
            norm.train(module.training)


def has_running_statistics(module: nn.Module) -> bool:
    """Whether this is a BatchNorm, an InstanceNorm or the like that keeps them."""
    return bool(vars(module).get("track_running_stats")) and hasattr(module, "running_mean")


@contextlib.contextmanager
def requiring_grad(parameters: Iterable[Tensor], wanted: bool) -> Iterator[None]:
    """Each gets its own setting back afterwards."""
    before = [(parameter, parameter.requires_grad) for parameter in parameters]
    try:
        for parameter, _ in before:
            parameter.requires_grad = wanted
        yield
    finally:
        for parameter, was in before:
            parameter.requires_grad = was


def norms_frozen_by_hand(root: nn.Module) -> list[str]:
    """Norms whose eval mode looks deliberate: they have nothing to train, or the module around them is training."""
    names = []
    for path, parent in root.named_modules():
        for name, norm in parent.named_children():
            if not has_running_statistics(norm) or norm.training or is_held_in_eval(norm):
                continue
            weights = list(norm.parameters()) or list(parent.parameters())
            if parent.training or (weights and not any(weight.requires_grad for weight in weights)):
                names.append(f"{path}.{name}".lstrip("."))
    return names


def hold_in_eval(norm: nn.Module, until: nn.Module | None = None) -> None:
    """Keep a module in eval mode, even after `.train()`, unless its weights are frozen now and train by then.

    `thaw_norms` ends the hold once a parameter of `until` trains.
    """
    is_frozen = not _trains(norm)
    vars(norm)["train"] = functools.partial(_stay_in_eval, norm, is_frozen, until)  # a partial survives deepcopy
    norm.eval()


def thaw_norms(root: nn.Module) -> None:
    """Let the norms that were frozen with their weights update their statistics again, where those train."""
    for norm in filter(will_thaw, root.modules()):
        release_from_eval(norm)
        norm.train(root.training)


def will_thaw(norm: nn.Module) -> bool:
    until = vars(norm)["train"].args[-1] if is_held_in_eval(norm) else None
    return until is not None and _trains(until)


def is_held_in_eval(norm: nn.Module) -> bool:
    return getattr(vars(norm).get("train"), "func", None) is _stay_in_eval


def release_from_eval(norm: nn.Module) -> None:
    vars(norm).pop("train", None)


def _stay_in_eval(norm: nn.Module, was_frozen: bool, until: nn.Module | None, mode: bool = True) -> nn.Module:
    return type(norm).train(norm, mode and was_frozen and _trains(norm))


def _weights_near(norm: nn.Module, root: nn.Module) -> nn.Module | None:
    """The norm, or for one without weights the module around it, if all of that is frozen."""
    if next(norm.parameters(), None) is not None:
        return norm
    parent = next((module for module in root.modules() if any(child is norm for child in module.children())), None)
    return None if parent is None or _trains(parent) else parent


def _trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
