"""Optimizer groups: which parameters decay, and how fast each one learns."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from accel_train.errors import InputError, abridged
from accel_train.runtime.console import Rows, Tabular
from accel_train.runtime.names import Patterns, as_list, matches, named_parameters, plain_namer, select, unwrap

_INPUT_TABLES = ("*_token", "*_tokens", "*pos_embed*", "*position_embed*", "*patch_embed*")


class ParameterGroups(Tabular, list[dict[str, Any]]):
    """A list of groups for any torch optimizer, which prints as a summary."""

    def _table(self) -> tuple[list[str], Rows]:
        return ["lr scale", "weight decay", "tensors", "values", "names"], [
            [
                f"{group['lr_scale']:.4g}",
                f"{group['weight_decay']:.4g}",
                len(group["params"]),
                f"{sum(parameter.numel() for parameter in group['params']):,}",
                abridged(group["param_names"], 3),
            ]
            for group in self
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
        raise InputError("there is nothing to train: every parameter is frozen, or the module has none")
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
        for path, part in module.named_modules()
        for pattern in getattr(part, "no_weight_decay", tuple)()
    ]
    return {name for name in every for pattern in patterns if matches(name, pattern)}


def blocks(module: nn.Module) -> list[str]:
    """The names of a network's repeated blocks: the entries of its outermost ModuleLists and uniform Sequentials."""
    stacks: dict[str, list[str]] = {}
    mixed: dict[str, list[str]] = {}
    plain = plain_namer(module)
    for path, part in module.named_modules():
        path = plain(path)
        if isinstance(part, nn.ModuleList | nn.Sequential) and not any(f"{path}.".startswith(s) for s in stacks):
            entries = {name: child for name, child in part.named_children() if any(True for _ in child.parameters())}
            alike = len(entries) > 1 and len({type(unwrap(child)) for child in entries.values()}) == 1
            found = stacks if alike or isinstance(part, nn.ModuleList) else mixed
            found[f"{path}.".lstrip(".")] = list(entries)
    stacks = stacks or dict(list(mixed.items())[:1])
    return [prefix + name for prefix, entries in stacks.items() for name in entries]


def _distances_from_output(module: nn.Module) -> dict[str, int]:
    names = list(named_parameters(module, aliases=True))
    owners = [(path, part) for path, part in unwrap(module).named_modules() if hasattr(part, "layer_patterns")]
    owners.sort(key=lambda owner: not any(parameter.requires_grad for parameter in owner[1].parameters()))
    if owners:
        path, owner = owners[0]
        layers: list[Any] = list(owner.layer_patterns())
        distances = dict.fromkeys(names, 0)
        for index, patterns in enumerate(layers):
            patterns = [f"{path}.{p}".lstrip(".") for p in as_list(patterns)]
            distances |= dict.fromkeys(select(names, patterns, "layer_patterns()"), len(layers) - 1 - index)
        return distances
    if not (stack := blocks(module)):
        raise InputError("layer_decay found no list of blocks in the module. Define layer_patterns() on it.")
    # A wholly frozen stack, such as an EMA's or a teacher's, does not stand between the trained one and its loss.
    trainable = [name for name, parameter in named_parameters(module).items() if parameter.requires_grad]
    live = {block.rpartition(".")[0] for block in stack if any(name.startswith(f"{block}.") for name in trainable)}
    stack = [block for block in stack if block.rpartition(".")[0] in live] or stack
    distances, layer = {}, 0
    for name in names:
        inside = next((i + 1 for i, block in enumerate(stack) if name.startswith(f"{block}.")), None)
        layer = inside or (layer + 1 if layer == len(stack) else layer)
        is_table = inside is None and any(matches(name, pattern) for pattern in _INPUT_TABLES)
        distances[name] = len(stack) + 1 - (0 if is_table else layer)
    return distances
