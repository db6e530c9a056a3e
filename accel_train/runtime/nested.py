"""Walking batches: any nesting of mappings, tuples, lists and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node
from torch.nn.utils.rnn import PackedSequence


def map_leaves(function: Callable[[Any], Any], value: Any, is_leaf: Callable[[Any], bool] | None = None) -> Any:
    """The same structure, with `function` applied to everything that is not a container, or that `is_leaf`."""
    if isinstance(value, Tensor | PackedSequence) or (is_leaf is not None and is_leaf(value)):
        return function(value)
    if isinstance(value, Mapping):
        items = {key: map_leaves(function, item, is_leaf) for key, item in value.items()}
        if type(value) is dict or not isinstance(value, MutableMapping):
            return items
        mapping = copy.copy(value)
        for key, item in items.items():
            mapping[key] = item
        return mapping
    if isinstance(value, tuple | list):
        members = [map_leaves(function, item, is_leaf) for item in value]
        return type(value)(*members) if hasattr(value, "_fields") else type(value)(members)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, map_leaves(function, getattr(value, field.name), is_leaf))
        return record
    return function(value)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """The same structure, with `function` applied to its tensors."""
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, value)


def leaves(value: Any) -> list[Any]:
    """Everything that is not a container, in order."""
    found: list[Any] = []
    map_leaves(found.append, value)
    return found


def tensors(value: Any) -> list[Tensor]:
    """The tensors among the leaves, in order."""
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def graph_nodes(results: list[Tensor]) -> set[Node]:
    """All that a backward pass from these tensors would go through."""
    seen = set()
    pending = [result.grad_fn for result in results]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return seen
