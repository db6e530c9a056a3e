"""Optimizer groups: which parameters decay, and how fast each one learns."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from accel_train.errors import InputError, abridged
from accel_train.runtime.console import Rows, Tabular
from accel_train.runtime.names import (
    Patterns,
    as_list,
    blocks,
    lineage,
    matches,
    matching,
    named_parameters,
    plain_namer,
    select,
    unwrap,
)

NOTHING_TO_TRAIN = "there is nothing to train: every parameter is frozen, or the module has none"
COLUMNS = ["lr scale", "weight decay", "tensors", "values", "names"]
_INPUT_TABLES = ("*_token", "*_tokens", "*pos_embed*", "*position_embed*", "*patch_embed*")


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
    lr_scales: Mapping[str, float] | None = None,
    weight_decay_scales: Mapping[str, float] | None = None,
) -> ParameterGroups:
    """Group the trainable parameters, each once. A group's `lr_scale` takes effect through `apply_schedules`.

    Args:
        module: any module, wrapped or not.
        weight_decay: for all but 1-D tensors, biases, `no_decay`, and what any submodule's `no_weight_decay()` names.
        no_decay: patterns. A pattern is a glob on a parameter's name or on that of a module above it.
        layer_decay: of n layers, layer i learns at `layer_decay ** (n - 1 - i)`. They come from the module's
            `layer_patterns()`, or else are: the input side with tokens and position tables, each block, and the rest.
        lr_scales: factors by pattern, on top of layer decay. The last pattern that matches wins.
        weight_decay_scales: factors by pattern, in place of the exemptions. The last pattern that matches wins.

    Example:
        >>> import torch, accel_train as at
        >>> groups = at.parameter_groups(torch.nn.Linear(4, 2), weight_decay=0.05)
        >>> [(group["param_names"], group["weight_decay"]) for group in groups]
        [(['weight'], 0.05), (['bias'], 0.0)]
        >>> optimizer = torch.optim.AdamW(groups)
    """
    every = named_parameters(module, aliases=True)
    exempt = {every[name] for name in select(every, no_decay, "no_decay") | _own_exemptions(module, every)}
    lr_factors = _by_pattern(every, lr_scales or {}, "lr_scales")
    decay_factors = _by_pattern(every, weight_decay_scales or {}, "weight_decay_scales")
    depths = {} if layer_decay is None else _distances_from_output(module)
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
    if not groups:
        raise InputError(NOTHING_TO_TRAIN)
    return ParameterGroups(groups.values())


def _by_pattern(every: dict[str, nn.Parameter], factors: Mapping[str, float], key: str) -> dict[nn.Parameter, float]:
    if not all(factor >= 0 for factor in factors.values()):
        raise InputError(f"{key} must hold factors of 0 or more, not {dict(factors)}")
    return {every[name]: factor for pattern, factor in factors.items() for name in select(every, pattern, key)}


def _own_exemptions(module: nn.Module, every: dict[str, nn.Parameter]) -> set[str]:
    """Libraries such as timm list names that a given variant lacks, so these may match nothing."""
    plain = plain_namer(module)
    patterns = [
        f"{plain(path)}.{pattern}".lstrip(".")
        for path, child in module.named_modules()
        for pattern in getattr(child, "no_weight_decay", tuple)()
    ]
    return set().union(*matching(every, patterns).values())


def _distances_from_output(module: nn.Module) -> dict[str, int]:
    """For each parameter, how many layers lie after its own."""
    names = list(named_parameters(module, aliases=True))
    owners = {path: child for path, child in unwrap(module).named_modules() if hasattr(child, "layer_patterns")}
    if not owners:
        return _distances_by_blocks(module, names)
    trained = [path for path, owner in owners.items() if any(p.requires_grad for p in owner.parameters())]
    path = (trained or list(owners))[0]
    layers = list(owners[path].layer_patterns())
    distances = dict.fromkeys(names, 0)
    for index, patterns in enumerate(layers):
        patterns = [f"{path}.{pattern}".lstrip(".") for pattern in as_list(patterns)]
        distances |= dict.fromkeys(select(names, patterns, "layer_patterns()"), len(layers) - 1 - index)
    return distances


def _distances_by_blocks(module: nn.Module, names: list[str]) -> dict[str, int]:
    """Layer 0 is the input side, each block is a layer, and the last layer is all that follows the blocks."""
    stack = _trained_blocks(module)
    numbers = {block: number for number, block in enumerate(stack, 1)}
    last_layer = len(stack) + 1
    distances, layer = {}, 0
    for name in names:
        own_block = next((numbers[above] for above in lineage(name) if above in numbers), None)
        if own_block is not None:
            layer = own_block
        elif layer == len(stack):  # just past the last block; what lies between two blocks goes with the earlier
            layer = last_layer
        is_input_table = own_block is None and any(matches(name, pattern) for pattern in _INPUT_TABLES)
        distances[name] = last_layer if is_input_table else last_layer - layer
    return distances


def _trained_blocks(module: nn.Module) -> list[str]:
    """A frozen stack, such as an EMA's or a teacher's, does not stand between the trained one and its loss."""
    every = blocks(module)
    if not every:
        raise InputError("layer_decay found no list of blocks in the module. Define layer_patterns() on it.")
    trainable = [name for name, parameter in named_parameters(module).items() if parameter.requires_grad]
    stack_of = {block: block.rpartition(".")[0] for block in every}
    trained = {stack_of[block] for block, names in matching(trainable, every).items() if names}
    return [block for block in every if stack_of[block] in trained] or every
