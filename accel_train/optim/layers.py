"""Which layer of a backbone each parameter belongs to, for layer decay."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from types import SimpleNamespace
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from accel_train.errors import InputError, abridged
from accel_train.runtime.names import Patterns, as_list, lineage, named_parameters, plain_namer, select, unwrap

_HEAD = re.compile(r"(^|[._])(heads?|neck|decoder|classifier|predictor|projector)\d*([._]|$)")
_INPUT_TABLE = re.compile(r"_tokens?(\.|$)|pos_embed|position_embed|patch_embed")
_NUMBERED_STAGE = re.compile(r"(^|\.)((layer|stage|block)s?_?)?\d+$")
_REMEDY = "Name the backbone's blocks in `layers`, from input to output"


def distances_from_output(module: nn.Module, layers: Patterns = ()) -> dict[str, int]:
    """For each parameter's name, how many layers lie after its own. That is 0 for all outside the backbone."""
    network = _Network(module)
    if layers := as_list(layers):
        return network.around(network.blocks_matching(layers))
    if owners := [path for path, child in network.modules.items() if hasattr(child, "layer_patterns")]:
        return network.as_declared(_preferring(network.trains, owners)[0])
    stacks = network.backbone_stacks()
    if owner := [path for path in _above(stacks[0]) if _is_timms(network.modules[path])]:
        return network.as_in_timm(owner[-1])
    return network.around([block for stack in stacks for block in network.blocks_in(stack)])


class _Network:
    """A module's parameters, and the submodules that have any, by plain name."""

    def __init__(self, module: nn.Module) -> None:
        plain = plain_namer(module)
        self.parameters = named_parameters(module, aliases=True)
        holders = {path for name in self.parameters for path in _above(name)[:-1]}
        every = {plain(path): unwrap(child) for path, child in module.named_modules(remove_duplicate=False)}
        self.modules = {path: child for path, child in every.items() if path in holders}
        self.children: dict[str, list[str]] = {path: [] for path in self.modules}
        for path in filter(None, self.modules):
            self.children[_parent(path)].append(path)
        marked = [path for path, child in self.modules.items() if _is_marked(path, child)]
        self.backbones = [path for path in marked if not any(path in _above(other)[:-1] for other in marked)]

    def trains(self, path: str) -> bool:
        return any(parameter.requires_grad for parameter in self.modules[path].parameters())

    # Finding the blocks

    def blocks_matching(self, patterns: list[str]) -> list[str]:
        """The outermost modules that match. A list that cannot be a block itself stands for its entries."""
        chosen = {path for name in select(self.parameters, patterns, "layers") for path in lineage(name)}
        found: list[str] = []
        for pattern in patterns:
            for path in self.modules:
                if path in chosen and fnmatchcase(path, pattern) and not set(found).intersection(lineage(path)):
                    found.append(path)
        if not found:
            raise InputError(f"layers: {abridged(patterns)} must match modules, not single parameters. {_REMEDY}.")
        lists = (nn.ModuleList, nn.Sequential) if len(found) == 1 else nn.ModuleList
        entries = (self.children[path] if isinstance(self.modules[path], lists) else [path] for path in found)
        return [block for blocks in entries for block in blocks if block in chosen]

    def backbone_stacks(self) -> list[str]:
        """The backbone's list of blocks, or its numbered stages. Refuses where there is more than one reading."""
        every = [path for path in self._stacks("") if not _HEAD.search(path.removeprefix(self._backbone_of(path)))]
        if not every:
            raise InputError(f"layer_decay found no list of blocks outside the module's heads. {_REMEDY}.")
        marked = _preferring(lambda path: any(above in self.backbones for above in _above(path)), every)
        readings: dict[str, list[str]] = {}
        for path in _preferring(self._holds_blocks, marked):
            readings.setdefault(re.sub(r"\d+$", "*", path) if _NUMBERED_STAGE.search(path) else path, []).append(path)
        names = _preferring(lambda name: any(map(self.trains, readings[name])), list(readings))
        if not any(map(self.trains, readings[names[0]])):  # a frozen teacher, or a backbone that is yet to train?
            names += [path for path in every if self._holds_blocks(path) and self.trains(path)]
        if len(names) > 1:
            example = f"{names[0]}.*".lstrip(".")
            raise InputError(
                f"layer_decay cannot tell which of {abridged(names)} is the backbone. {_REMEDY}, such as [{example!r}]."
            )
        return readings[names[0]]

    def blocks_in(self, stack: str) -> Iterator[str]:
        """A stage of a hierarchical network counts for as many blocks as it has."""
        for entry in self.children[stack]:
            lists = [entry] if isinstance(self.modules[entry], nn.Sequential) else []
            lists += [path for path in (f"{entry}.blocks", f"{entry}.layers") if path in self.modules]
            yield from next((self.children[path] for path in lists if self._holds_blocks(path)), [entry])

    def _stacks(self, path: str) -> list[str]:
        """The outermost lists of blocks. A list of other things counts only if there is none of those inside it."""
        module, entries = self.modules[path], self.children[path]
        inner = [stack for entry in entries for stack in self._stacks(entry)]
        if _is_timms(module):
            return [path]
        if not _is_list(module) or any(path in _above(backbone)[:-1] for backbone in self.backbones):
            return inner
        if self._holds_blocks(path) and len(entries) > 1:
            return [path]
        return (
            [path]
            if (self._holds_blocks(path) or len(entries) > 1) and not any(map(self._holds_blocks, inner))
            else inner
        )

    def _holds_blocks(self, path: str) -> bool:
        """Whether this is a list of modules of one kind that have layers of their own, as against an MLP or a stem."""
        module, entries = self.modules[path], self.children[path]
        is_uniform = len({type(self.modules[entry]) for entry in entries}) == 1
        return _is_timms(module) or (_is_list(module) and is_uniform and all(self.children[e] for e in entries))

    def _backbone_of(self, path: str) -> str:
        return next((above for above in _above(path) if above in self.backbones), "")

    # Numbering the layers

    def as_declared(self, path: str) -> dict[str, int]:
        owner: Any = self.modules[path]
        layers = list(owner.layer_patterns())
        distances = dict.fromkeys(self.parameters, 0)
        for number, patterns in enumerate(layers, 1):
            patterns = [re.sub("^!?", rf"\g<0>{path}." if path else r"\g<0>", each) for each in as_list(patterns)]
            distances |= dict.fromkeys(select(self.parameters, patterns, "layer_patterns()"), len(layers) - number)
        return distances

    def as_in_timm(self, path: str) -> dict[str, int]:
        """Its models say how they are grouped. One more name stands for a head, which the model itself may lack."""
        from timm.models import group_parameters

        owner: Any = self.modules[path]
        named = SimpleNamespace(named_parameters=lambda: [*named_parameters(owner).items(), ("head", None)])
        numbers = group_parameters(named, owner.group_matcher(coarse=False), reverse=True)  # type: ignore[arg-type]
        last = max(numbers.values())
        return self._with_the_rest({f"{path}.{name}".lstrip("."): last - n for name, n in numbers.items()}, path)

    def around(self, blocks: list[str]) -> dict[str, int]:
        """The backbone's input side is one layer, then comes each block, and what follows them is the last layer."""
        root, place = self._root(blocks), {block: len(blocks) - number for number, block in enumerate(blocks)}
        names = [name for name in self.parameters if root in _above(name)]
        owners = [next(filter(place.__contains__, lineage(name)), None) for name in names]
        following, distances, earlier = list(dict.fromkeys(filter(None, owners))), {}, None
        for name, block in zip(names, owners, strict=True):
            own = name.removeprefix(root)
            if block is not None:
                if block != earlier:
                    earlier = following.pop(0)
                distances[name] = place[block]
            elif earlier is not None and following:  # such as a downsampling, which goes with a block of its own stage
                distances[name] = place[max(earlier, following[0], key=lambda near: len(_shared([near, name])))]
            elif (earlier is None or _INPUT_TABLE.search(own)) and not _HEAD.search(own):
                distances[name] = len(blocks) + 1
        return self._with_the_rest(distances, root)

    def _root(self, blocks: list[str]) -> str:
        """The backbone: the smallest module that has the blocks and a stem before them."""
        holder = _shared(list(map(_parent, blocks)))
        order = {path: number for number, path in enumerate(self.modules)}
        first = min(blocks, key=order.__getitem__)
        for root in reversed(_above(self._backbone_of(holder) or holder)):
            before = (path for path in self.modules if order[path] < order[first] and path not in _above(first))
            if any(root in _above(path) and not _HEAD.search(path.removeprefix(root)) for path in before):
                return root
        return ""

    def _with_the_rest(self, distances: dict[str, int], root: str) -> dict[str, int]:
        """Where nothing follows the last block, that is the output layer."""
        every = {name: distances.get(name, 0) for name in self.parameters}
        least = min(every[name] for name, p in self.parameters.items() if p.requires_grad or root in _above(name))
        return {name: max(distance - least, 0) for name, distance in every.items()}


def _preferring(is_better: Callable[[str], bool], paths: list[str]) -> list[str]:
    return list(filter(is_better, paths)) or paths


def _above(path: str) -> list[str]:
    """From the whole module down to this path."""
    return ["", *lineage(path)] if path else [""]


def _parent(path: str) -> str:
    return path.rpartition(".")[0]


def _shared(paths: list[str]) -> str:
    return max(set(_above(paths[0])).intersection(*map(_above, paths)), key=len)


def _is_list(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.Sequential) and not isinstance(module, ParametrizationList)


def _is_timms(module: nn.Module) -> bool:
    return hasattr(type(module), "group_matcher") and any(
        c.__module__.startswith("timm.") for c in type(module).__mro__
    )


def _is_marked(path: str, module: nn.Module) -> bool:
    """Whether this is a model of timm or transformers, or is called a backbone."""
    is_named = path.rpartition(".")[2] in ("backbone", "trunk")
    return is_named or _is_timms(module) or hasattr(type(module), "base_model_prefix")
