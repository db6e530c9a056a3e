"""Freezing weights, and the statistics of the norms that they belong to."""

import functools

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from accel_train.runtime.names import Patterns, as_list, named_tensors, select, unwrap


def freeze(module: nn.Module, patterns: Patterns = "*", *, update_statistics: bool = False) -> list[str]:
    """Stop training what the patterns, or names in the module's `freeze_presets`, select. Returns the tensors' names.

    A BatchNorm that is left with nothing to train stays in eval mode, even after `.train()`, unless
    `update_statistics` is set. Call this before `accelerator.prepare` and before building the optimizer.
    """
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
        if isinstance(norm, _NormBase) and norm.track_running_stats:
            own = [*norm.parameters(), *norm.buffers()]
            if chosen.isdisjoint(own) or any(tensor.requires_grad for tensor in own):
                continue
            if not update_statistics:
                vars(norm)["train"] = functools.partial(_stay_in_eval, norm)  # a partial survives deepcopy
                norm.training = False
            elif vars(norm).pop("train", None):
                norm.train(module.training)


def _stay_in_eval(norm: nn.Module, mode: bool = True) -> nn.Module:
    return type(norm).train(norm, False)
