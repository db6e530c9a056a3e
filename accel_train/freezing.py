"""Weights that the optimizer leaves alone: frozen ones, and moving averages."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from accel_train.errors import InputError, abridged
from accel_train.names import Patterns, as_list, local, named_parameters, plain_namer, select, unwrap


def freeze(module: nn.Module, patterns: Patterns = "*", *, update_statistics: bool = False) -> list[str]:
    """Stop training what the patterns, or names in the module's `freeze_presets`, select. Returns the tensors' names.

    A BatchNorm that is left with nothing to train stays in eval mode, even after `.train()`, unless
    `update_statistics` is set. Call this before `accelerator.prepare` and before building the optimizer.
    """
    presets = getattr(unwrap(module), "freeze_presets", {})
    hint = f" The presets are: {', '.join(presets)}." if presets else ""
    expanded = [pattern for word in as_list(patterns) for pattern in as_list(presets.get(word, word))]
    names = list(_tensors(module))
    chosen = select(names, expanded, "freeze", hint)
    freeze_names(module, chosen, update_statistics)
    return [name for name in names if name in chosen]


def freeze_names(module: nn.Module, names: set[str], update_statistics: bool) -> None:
    """Freeze exactly these parameters and buffers."""
    chosen = {tensor for name, tensor in _tensors(module).items() if name in names}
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


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    plain = plain_namer(module)
    buffers = {plain(name): buffer for name, buffer in module.named_buffers(remove_duplicate=False)}
    return {**named_parameters(module, aliases=True), **buffers}


@torch.no_grad()
def ema_update(target: nn.Module, source: nn.Module, momentum: float | Tensor, *, buffers: bool = True) -> None:
    """target ← momentum · target + (1 − momentum) · source, by name, with no host read.

    Float buffers are averaged too and other buffers copied, unless `buffers` is false.
    """
    targets, sources = (_tensors(m) if buffers else named_parameters(m, aliases=True) for m in (target, source))
    if odd := [name for name in targets | sources if name not in targets or name not in sources]:
        raise InputError(f"ema_update needs two modules with the same tensors, but only one has {abridged(odd)}")
    if not isinstance(momentum, Tensor) and not 0 <= momentum <= 1:
        raise InputError(f"ema_update's momentum must lie between 0 and 1, not {momentum}")
    weight: Any = 1.0 - momentum
    pairs = {tensor: sources[name] for name, tensor in targets.items()}  # a tied tensor moves once
    learned = [(local(old), local(new).to(old.dtype)) for old, new in pairs.items() if new.requires_grad]
    if learned:
        weights = [weight] * len(learned) if isinstance(weight, Tensor) else weight
        torch._foreach_lerp_([old for old, _ in learned], [new for _, new in learned], weights)
    for old, new in ((local(old), local(new).to(old.dtype)) for old, new in pairs.items() if not new.requires_grad):
        # A mask may hold infinities, and between two of those lies NaN.
        old.copy_(torch.where(old == new, old, old.lerp(new, weight)) if old.is_floating_point() else new)
