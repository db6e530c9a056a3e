"""Putting a state dict into a module as torch would, through its own load hooks, and all or nothing."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from accel_train.errors import InputError, abridged
from accel_train.runtime.console import warn
from accel_train.runtime.names import EXTRA_STATE, lineage, members, named_tensors, owners, plain_namer, plain_state
from accel_train.runtime.sharding import is_sharded, sharded_like
from accel_train.runtime.snapshot import TaskSnapshot
from accel_train.runtime.tensors import copy_of, has_same_form, is_dense, overwrite, writable


class Comparison(NamedTuple):
    """Values by plain name, and the state that a module expects, both as its load hooks would leave them."""

    values: dict[str, Any]
    expected: dict[str, Any]

    def differs_in_shape(self, name: str) -> bool:
        expected = self.expected[name]
        if not isinstance(expected, Tensor) or nn.parameter.is_lazy(expected) or name.endswith(EXTRA_STATE):
            return False
        if expected.is_nested:  # which has no one shape
            return False
        return getattr(self.values[name], "shape", None) != expected.shape


def compare(module: nn.Module, values: Mapping[str, Any]) -> Comparison:
    """Line values up with a module, and leave the module unchanged.

    Load hooks may rename entries, as weight norm's do, or resize buffers, as quantization's do. So where the values do
    not fit as they are, they are loaded once, and that load is undone.
    """
    plainly = Comparison(dict(values), plain_state(module))
    fits = all(name in plainly.expected and not plainly.differs_in_shape(name) for name in values)
    if fits or not _has_load_hooks(module):
        return plainly
    if any(is_sharded(tensor) or nn.parameter.is_lazy(tensor) for tensor in named_tensors(module).values()):
        return plainly
    with _undone(module):
        return _try_loading(module, dict(values))


def _has_load_hooks(module: nn.Module) -> bool:
    """Whether any module has a say in how its state dict is read. BatchNorm only fills in a missing counter."""
    # Private names: torch cannot list hooks, and without this test each partial load would copy the whole model.
    usual = (nn.Module._load_from_state_dict, nn.BatchNorm1d._load_from_state_dict)
    return type(module).load_state_dict is not nn.Module.load_state_dict or any(
        child._load_state_dict_pre_hooks or type(child)._load_from_state_dict not in usual for child in module.modules()
    )


def _try_loading(module: nn.Module, values: dict[str, Any]) -> Comparison:
    set_aside: dict[str, Any] = {}
    try:
        result = module.load_state_dict(_as_state_dict(module, values), strict=False)
    except RuntimeError:  # for what the hooks have left in another shape
        after = Comparison(values, plain_state(module))
        misfits = [name for name in values if name in after.expected and after.differs_in_shape(name)]
        if not misfits:
            raise
        set_aside = {name: values.pop(name) for name in misfits}
        result = module.load_state_dict(_as_state_dict(module, values), strict=False)
    plain = plain_namer(module)
    missing, unexpected = set(map(plain, result.missing_keys)), set(map(plain, result.unexpected_keys))
    # Aliases keep the shapes that the hooks gave, when the module is put back.
    expected = {
        name: value.detach() if isinstance(value, Tensor) else value for name, value in plain_state(module).items()
    }
    renamed = {name: copy.deepcopy(expected[name]) for name in expected.keys() - values.keys() - missing}
    if values.keys() <= expected.keys() | unexpected:
        renamed = {}  # the hooks took nothing, so these are only what they fill in by default
    taken = {name: value for name, value in values.items() if name in expected or name in unexpected}
    return Comparison(renamed | taken | set_aside, expected)


@contextlib.contextmanager
def _undone(module: nn.Module) -> Iterator[None]:
    extra = {child: copy.deepcopy(child.get_extra_state()) for child in module.modules() if has_extra_state(child)}
    try:
        with TaskSnapshot(module, module.parameters()):
            yield
    finally:
        for child, state in extra.items():
            child.set_extra_state(state)


def has_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state


def copy_into(module: nn.Module, values: Mapping[str, Any]) -> None:
    """Load values by plain name, leaving the module's other state alone."""
    materialize(module, values)
    current = plain_state(module)
    shards = {
        name: sharded_like(values[name], current[name]) for name in values if isinstance(current.get(name), Tensor)
    }
    # torch cannot copy into a sparse, quantized or nested buffer that has another number of values or another scale.
    odd = {name: each for name, each in named_tensors(module).items() if _is_odd_buffer(each)}
    for name in odd.keys() & values.keys():
        overwrite(odd[name], values[name])
    state = {name: value for name, value in {**current, **values, **shards}.items() if name not in odd}
    with _broadcasts_expanded(module):
        result = module.load_state_dict(_as_state_dict(module, state), strict=False)
    if result is not None and result.unexpected_keys:
        raise InputError(f"the module does not take {abridged(result.unexpected_keys)}, which its own state dict has")
    if empty := [name for name, tensor in named_tensors(module).items() if tensor.is_meta]:
        warn(f"{abridged(empty)} are still on the meta device, with no values. Build or load them too.")


def _is_odd_buffer(tensor: Tensor) -> bool:
    return not (is_dense(tensor) or isinstance(tensor, nn.Parameter) or nn.parameter.is_lazy(tensor))


@contextlib.contextmanager
def _broadcasts_expanded(module: nn.Module) -> Iterator[None]:
    """torch cannot copy into a broadcast view. It becomes one again afterwards, if its new values allow that."""
    views = {buffer: buffer.data for buffer in module.buffers() if is_dense(buffer) and 0 in buffer.stride()}
    for buffer, view in views.items():
        buffer.data = view.contiguous()
    try:
        yield
    finally:
        for buffer, view in views.items():
            if not has_same_form(buffer, view):
                continue
            memory = writable(view)
            values = buffer[tuple(map(slice, memory.shape))]
            if torch.equal(values.expand_as(buffer), buffer):
                memory.copy_(values)
                buffer.data = view


def changed_buffers(module: nn.Module, comparison: Comparison, parameters: Collection[str]) -> list[str]:
    """Those of the values that look like buffers that have appeared, grown or turned to floats since it was built."""
    by_path, names = owners(module), []
    for name, value in comparison.values.items():
        path, _, own_name = name.rpartition(".")
        if name in parameters or path not in by_path or not isinstance(value, Tensor) or name.endswith(EXTRA_STATE):
            continue
        built = comparison.expected.get(name)
        if built is None:
            is_changed = getattr(by_path[path], own_name, None) is None
        elif own_name in members(by_path[path]).buffers:
            has_turned_to_floats = value.is_floating_point() and not built.is_floating_point()
            is_changed = has_turned_to_floats or comparison.differs_in_shape(name)
        else:
            is_changed = False
        if is_changed:
            names.append(name)
    return names


def set_buffer(module: nn.Module, name: str, value: Tensor | None, persistent: bool = True) -> None:
    """Make a copy of this value the buffer of a plain name, on the device of the module's weights."""
    path, _, own_name = name.rpartition(".")
    owner, device = owners(module)[path], next(module.parameters(), torch.empty(0)).device
    present = members(owner).buffers.get(own_name)
    if value is not None:
        value = copy_of(value).to("cpu" if device.type == "meta" else device)
    if present is not None and value is not None and has_same_form(present, value):
        overwrite(present, value)  # which keeps its ties
        return
    vars(owner).pop(own_name, None)  # a plain None that stood in for it
    owner.register_buffer(own_name, value, persistent)


def materialize(module: nn.Module, names: Collection[str]) -> None:
    """Give memory to those of these tensors that are on the meta device. They stay the same objects, so ties hold."""
    for name, tensor in named_tensors(module).items():
        if name in names and tensor.is_meta:
            empty = torch.empty_like(tensor, device="cpu")
            if isinstance(tensor, nn.Parameter):
                empty = nn.Parameter(empty, tensor.requires_grad)
            vars(empty).update(vars(tensor))
            torch.utils.swap_tensors(tensor, empty)


def _as_state_dict(module: nn.Module, values: Mapping[str, Any]) -> dict[str, Any]:
    """The values under the names that the module has with its wrappers, and with its version numbers."""
    plain, state = plain_namer(module), module.state_dict()
    wrapped = {plain(name): name for name in state}
    paths = {plain(path): path for path, _ in module.named_modules(remove_duplicate=False)}
    state.clear()
    for name, value in values.items():
        if name not in wrapped:
            owner = next(above for above in reversed(["", *lineage(name)[:-1]]) if above in paths)
            wrapped[name] = f"{paths[owner]}.{name.removeprefix(owner).lstrip('.')}".lstrip(".")
        state[wrapped[name]] = value
    return state
