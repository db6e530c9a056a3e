"""A discarded forward pass, watched for anything that a CUDA graph would freeze or could not hold."""

from __future__ import annotations

import contextlib
import copy
import logging
import operator
import random
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from accel_train.data.seeds import undisturbed
from accel_train.runtime.buffers import BufferGuard, call_unless
from accel_train.runtime.nested import leaves, map_leaves
from accel_train.task import loss_terms
from accel_train.training.step import Step

# torch's own bookkeeping, and what evaluation sets.
_NOT_STATE = (vars(nn.Module()).keys() - {"training", "_buffers"}) | {"sample_indices", "init_args"}
_DEPTH, _MAX_PARTS, _MAX_VALUES = 3, 256, 2**16  # how far attributes are searched for state
_aten = torch.ops.aten


class HostReads(TorchDispatchMode):
    """Lists the operations that make the host wait for a device value. It sees them on a CPU too."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []
        self._conversions = _Conversions(self.found)

    def __enter__(self) -> HostReads:
        self._conversions.__enter__()
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        self._conversions.__exit__(*details)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _aten.index.Tensor:
            if any(index is not None and index.dtype == torch.bool for index in args[1]):
                self.found.append("indexing with a mask")
        elif func is _aten._local_scalar_dense.default:
            self.found.append(".item(), or a test of a tensor")
        elif {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
            self.found += [] if kwargs.get("output_size") else [func.overloadpacket.__name__]
        return func(*args, **kwargs)


class _Conversions(TorchFunctionMode):
    def __init__(self, found: list[str]) -> None:
        super().__init__()
        self.found = found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.__array__):
            self.found.append(f".{func.__name__}()")
        return func(*args, **(kwargs or {}))


def _watched_text(looks: list[str]) -> type[str]:
    """A kind of str that notes when it is compared, hashed or taken apart."""

    def noting(name: str) -> Callable[..., Any]:
        def method(self: str, *args: Any, **kwargs: Any) -> Any:
            looks.append(name)
            return getattr(str, name)(self, *args, **kwargs)

        return method

    special = ("eq", "ne", "lt", "gt", "hash", "contains", "getitem", "iter", "len", "add", "format", "str")
    names = [f"__{name}__" for name in special] + [name for name in vars(str) if not name.startswith("_")]
    return type("text", (str,), {name: noting(name) for name in names})


def _contents(value: Any) -> Any:
    """The container that holds a value's parts, for a plain object its `vars`, or None."""
    if isinstance(value, list | tuple | dict | set):
        return value
    is_code = isinstance(value, nn.Module | Tensor | type | ModuleType | logging.Logger)
    return None if is_code else getattr(value, "__dict__", None)


def _parts(container: Any) -> list[Any]:
    return list(islice(container.values() if isinstance(container, dict) else container, _MAX_PARTS))


def _fingerprint(value: Any, depth: int = _DEPTH) -> Any:
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, Tensor):  # a graph holds a device tensor by its address, and a host one by its value
        return id(value), value._version if value.is_cpu and not value.requires_grad else 0
    if isinstance(value, np.ndarray | np.generic):
        return value.tobytes() if value.size <= _MAX_VALUES else id(value)
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return repr(value.bit_generator.state if isinstance(value, np.random.Generator) else value.get_state())
    if depth and (container := _contents(value)):
        return len(container), [_fingerprint(part, depth - 1) for part in _parts(container)]
    return None if isinstance(value, list | tuple | dict | set) and not value else id(value)


def _undoers(value: Any, depth: int = _DEPTH) -> Iterator[Callable[[], object]]:
    """Calls that put a value, and what it holds, back as it is now."""
    if isinstance(value, Tensor):
        if (
            value.numel() <= _MAX_VALUES
            and not value.requires_grad
            and value.layout == torch.strided
            and value.is_contiguous()
        ):
            yield partial(value.data.copy_, value.clone())  # through .data, or that would count as a change
    elif isinstance(value, np.ndarray):
        if value.size <= _MAX_VALUES and value.flags.writeable:
            yield partial(np.copyto, value, value.copy())
    elif isinstance(value, random.Random):
        yield partial(value.setstate, value.getstate())
    elif isinstance(value, np.random.RandomState):
        yield partial(value.set_state, value.get_state())
    elif isinstance(value, np.random.Generator):
        yield partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif depth and (container := _contents(value)) is not None:
        if type(container) in (list, dict, set):
            yield partial(_refill, container, copy.copy(container))
        for part in _parts(container):
            yield from _undoers(part, depth - 1)


def _refill(container: Any, contents: Any) -> None:
    if len(container) != len(contents) or any(map(operator.is_not, _parts(container), _parts(contents))):
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(contents)


def host_state(modules: list[nn.Module]) -> dict[tuple[int, str], Any]:
    """The modules' plain attributes, and where their buffers are."""
    return {
        (index, name): [*map(id, value.values())] if name in ("_buffers", "scheduled") else _fingerprint(value)
        for index, module in enumerate(modules)
        for name, value in vars(module).items()
        if name not in _NOT_STATE
    }


@contextlib.contextmanager
def discarded(task: nn.Module, device: torch.device) -> Iterator[None]:
    """Put the generators, and the Task's buffers and attributes, back as they were."""
    guard = BufferGuard(task)
    guard.remember()
    undoers: list[Callable[[], object]] = []
    for module in task.modules():
        undoers += [partial(_refill, own, dict(own)) for own in (vars(module), module._buffers)]
        for name in vars(module).keys() - _NOT_STATE - {"_buffers"}:
            undoers += _undoers(vars(module)[name])
    try:
        with undisturbed(device):
            yield
    finally:
        for undo in undoers:
            undo()
        guard.restore()


def _generator_states(device: torch.device) -> dict[str, Any]:
    numpy: Any = np.random.get_state()
    on_host = None if device.type == "cpu" else torch.get_rng_state().tolist()
    return {"Python's": random.getstate(), "NumPy's": (numpy[1].tobytes(), numpy[2:]), "torch's CPU": on_host}


@contextlib.contextmanager
def noting_waits(device: torch.device, found: list[str]) -> Iterator[None]:
    """CUDA knows of waits that no operator shows, such as a copy from a host tensor."""
    if device.type != "cuda":
        yield
        return
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    for warning in caught:
        if "called a synchronizing" in str(warning.message):
            found.append(f"{warning.filename}:{warning.lineno}")
        elif "prototype feature" not in str(warning.message):
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)


def rehearse(step: Step, data: Any) -> tuple[str | None, set[Tensor]]:
    """Why the Task cannot be captured on this batch, if it cannot, and the parameters that its loss depends on."""
    task, device, modules = step.task, step.device, list(step.task.modules())
    if odd := [leaf for leaf in leaves(data) if not (leaf is None or isinstance(leaf, Tensor | str | int | float))]:
        return f"the batch holds a {type(odd[0]).__name__}, which a graph cannot be fed", set()
    looks: list[str] = []
    text = _watched_text(looks)
    never = torch.ones((), dtype=torch.bool, device=device)

    def once() -> set[Tensor]:
        batch = map_leaves(lambda x: text(x) if isinstance(x, str) else x.clone() if isinstance(x, Tensor) else x, data)
        with step.accelerator.autocast():
            totals = [part.total for part in loss_terms(task, batch)["loss"].parts]
        if hasattr(task, "after_update"):
            call_unless(never, task.after_update, step.all_parameters)  # type: ignore[arg-type]
        return _leaves_of(totals)

    with discarded(task, device):
        once()  # so that caches which are filled on first use do not count as changing state
        state, generators = host_state(modules), _generator_states(device)
        reads = HostReads()
        with noting_waits(device, reads.found), reads:
            used = once()
        after = host_state(modules)
        changed = [name for (index, name), value in after.items() if state.get((index, name)) != value]
        drawn = [name for name, now in _generator_states(device).items() if now != generators[name]]
    if reads.found:
        return f"the Task reads a value on the host ({reads.found[0]})", used
    if drawn:
        return f"the Task draws from {drawn[0]} generator in its forward pass", used
    if changed:
        what = "assigns a new buffer" if changed[0] == "_buffers" else f"changes its attribute {changed[0]!r}"
        return f"the Task {what} in its forward pass", used
    return "the Task looks at the text in its batch" if looks else None, used


def _leaves_of(totals: list[Tensor]) -> set[Tensor]:
    seen: set[Any] = set()
    pending: list[Any] = [total.grad_fn for total in totals]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return {node.variable for node in seen if isinstance(getattr(node, "variable", None), nn.Parameter)}
