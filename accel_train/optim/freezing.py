"""Freezing weights, and the statistics of the norms that they belong to."""

import functools
from collections.abc import Iterable

from torch import Tensor, nn

from accel_train.runtime.joined import refuse_unjoined
from accel_train.runtime.names import Patterns, as_list, named_tensors, select, unwrap


def freeze(module: nn.Module, patterns: Patterns = "*", *, update_statistics: bool = False) -> list[str]:
    """Stop training what the patterns, or names in the module's `freeze_presets`, select. Returns the tensors' names.

    Call this before `accelerator.prepare` and before building the optimizer.

    Args:
        module: any module, wrapped or not.
        patterns: globs on a tensor's name, or on that of a module above it. One that matches nothing is an error.
        update_statistics: unless this is set, a BatchNorm with nothing left to train stays in eval mode for good.

    Example:
        >>> import torch, accel_train as at
        >>> net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 2))
        >>> at.freeze(net, "0")
        ['0.weight', '0.bias']
    """
    refuse_unjoined()
    presets = getattr(unwrap(module), "freeze_presets", {})
    hint = f" The presets are: {', '.join(presets)}." if presets else ""
    expanded = [pattern for word in as_list(patterns) for pattern in as_list(presets.get(word, word))]
    names = list(named_tensors(module))
    chosen = select(names, expanded, "freeze", hint)
    freeze_names(module, chosen, update_statistics)
    return [name for name in names if name in chosen]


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
            hold_in_eval(norm)
        elif is_held_in_eval(norm):
            release_from_eval(norm)
            norm.train(module.training)


def has_running_statistics(module: nn.Module) -> bool:
    """Whether this is a BatchNorm, an InstanceNorm or the like that keeps them."""
    return bool(vars(module).get("track_running_stats")) and hasattr(module, "running_mean")


def set_requires_grad(parameters: Iterable[Tensor], wanted: bool) -> None:
    for parameter in parameters:
        parameter.requires_grad = wanted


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


def hold_in_eval(norm: nn.Module) -> None:
    """Keep a module in eval mode, even after `.train()`."""
    vars(norm)["train"] = functools.partial(_stay_in_eval, norm)  # a partial survives deepcopy
    norm.eval()


def is_held_in_eval(norm: nn.Module) -> bool:
    return "train" in vars(norm)


def release_from_eval(norm: nn.Module) -> None:
    vars(norm).pop("train", None)


def _stay_in_eval(norm: nn.Module, mode: bool = True) -> nn.Module:
    return type(norm).train(norm, False)
