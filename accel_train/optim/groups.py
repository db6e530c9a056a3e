"""Optimizer groups: which parameters decay, and how fast each one learns."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from accel_train.errors import InputError, abridged
from accel_train.optim.layers import distances_from_output
from accel_train.runtime.console import Rows, Tabular
from accel_train.runtime.joined import refuse_unjoined
from accel_train.runtime.names import Patterns, matching, named_parameters, plain_namer, select

NOTHING_TO_TRAIN = "there is nothing to train: every parameter is frozen, or the module has none"
COLUMNS = ["lr scale", "weight decay", "tensors", "values", "names"]


class ParameterGroups(Tabular, list[dict[str, Any]]):
    """A list of groups for any torch optimizer, which prints as a summary."""

    def _table(self) -> tuple[list[str], Rows]:
        return COLUMNS, list(map(summary_of, self))


def summary_of(group: Mapping[str, Any]) -> list[object]:
    """A group's cells under `COLUMNS`."""
    return [
        f"{group['lr_scale']:.4g}",
        f"{group['weight_decay']:.4g}",
        len(group["params"]),
        f"{sum(parameter.numel() for parameter in group['params']):,}",
        abridged(group["param_names"], 3),
    ]


def parameter_groups(
    module: nn.Module,
    weight_decay: float = 0.0,
    *,
    no_decay: Patterns = (),
    layer_decay: float | None = None,
    layers: Patterns = (),
    lr_scales: Mapping[str, float] | None = None,
    weight_decay_scales: Mapping[str, float] | None = None,
) -> ParameterGroups:
    """Group the trainable parameters, each once. A group's `lr_scale` takes effect through `apply_schedules`.

    Args:
        module: any module, wrapped or not.
        weight_decay: for all but 1-D tensors, biases, `no_decay`, and what any submodule's `no_weight_decay()` names.
        no_decay: patterns. A pattern is a glob on a parameter's name or on that of a module above it.
        layer_decay: each block of the backbone learns at this times the rate of the next, and its input side comes
            before the first. All that follows the blocks or lies outside the backbone learns at the full rate.
        layers: patterns of those blocks, from input to output, where they cannot be told from the module.
        lr_scales: factors by pattern, on top of layer decay. The last pattern that matches wins.
        weight_decay_scales: factors by pattern, in place of the exemptions. The last pattern that matches wins.

    Example:
        >>> import torch, accel_train as at
        >>> groups = at.parameter_groups(torch.nn.Linear(4, 2), weight_decay=0.05)
        >>> [(group["param_names"], group["weight_decay"]) for group in groups]
        [(['weight'], 0.05), (['bias'], 0.0)]
        >>> optimizer = torch.optim.AdamW(groups)
    """
    refuse_unjoined()
    every = named_parameters(module, aliases=True)
    exempt = {every[name] for name in select(every, no_decay, "no_decay") | _own_exemptions(module, every)}
    lr_factors = _by_pattern(every, lr_scales or {}, "lr_scales")
    decay_factors = _by_pattern(every, weight_decay_scales or {}, "weight_decay_scales")
    if layers and layer_decay is None:
        raise InputError("layers only tells layer_decay the blocks. Set layer_decay too, or leave layers out.")
    if not any(parameter.requires_grad for parameter in every.values()):
        raise InputError(NOTHING_TO_TRAIN)
    depths = {} if layer_decay is None else distances_from_output(module, layers)
    groups: dict[tuple[float, float], dict[str, Any]] = {}
    for name, parameter in named_parameters(module).items():
        if not parameter.requires_grad:
            continue
        decays = not (parameter.ndim <= 1 or name.rpartition(".")[2] == "bias" or parameter in exempt)
        decay_scale = decay_factors.get(parameter, float(decays))
        lr_scale = lr_factors.get(parameter, 1.0) * (1.0 if layer_decay is None else layer_decay ** depths[name])
        fields = {"lr_scale": lr_scale, "weight_decay": weight_decay * decay_scale, "weight_decay_scale": decay_scale}
        group = groups.setdefault((lr_scale, decay_scale), {"params": [], "param_names": [], **fields})
        group["params"].append(parameter)
        group["param_names"].append(name)
    return ParameterGroups(groups.values())


def _by_pattern(every: dict[str, nn.Parameter], factors: Mapping[str, float], key: str) -> dict[nn.Parameter, float]:
    if not all(factor >= 0 for factor in factors.values()):
        raise InputError(f"{key} must hold factors of 0 or more, not {dict(factors)}")
    found = {pattern: names or select(every, pattern, key) for pattern, names in matching(every, factors).items()}
    return {every[name]: factor for pattern, factor in factors.items() for name in found[pattern]}


def _own_exemptions(module: nn.Module, every: dict[str, nn.Parameter]) -> set[str]:
    """Libraries such as timm list names that a given variant lacks, so these may match nothing."""
    plain = plain_namer(module)
    patterns = [
        f"{plain(path)}.{pattern}".lstrip(".")
        for path, child in module.named_modules()
        for pattern in getattr(child, "no_weight_decay", tuple)()
    ]
    return set().union(*matching(every, patterns).values())
