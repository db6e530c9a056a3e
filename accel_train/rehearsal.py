"""A discarded forward pass, watched for anything that a CUDA graph would freeze or could not hold."""

from __future__ import annotations

import contextlib
import copy
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from accel_train.nested import leaves, map_leaves
from accel_train.rollback import BufferGuard, call_unless
from accel_train.sampling import undisturbed
from accel_train.step import Step
from accel_train.task import loss_terms

# torch's own bookkeeping, and what evaluation sets.
_NOT_STATE = (vars(nn.Module()).keys() - {"training", "_buffers"}) | {"sample_indices", "init_args"}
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


def _fingerprint(value: Any, depth: int = 2) -> Any:
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, Tensor):  # a graph holds a device tensor by its address, and a host scalar by its value
        return id(value), value._version if value.is_cpu and not value.ndim else 0
    if depth and isinstance(value, list | tuple | dict | set):
        items = list(value.values() if isinstance(value, dict) else value)
        return len(items), [_fingerprint(item, depth - 1) for item in items[:64]]
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return repr(value.get_state())
    return id(value)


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
    attributes = [(module, dict(vars(module))) for module in task.modules()]
    values = [value for _, saved in attributes for value in saved.values()]
    containers: list[Any] = [(v, copy.copy(v)) for v in values if type(v) in (list, dict, set)]
    scalars = [(v, v.clone()) for v in values if isinstance(v, Tensor) and not v.ndim and not v.requires_grad]
    own_generators = (random.Random, np.random.Generator, np.random.RandomState)
    for module, saved in attributes:
        vars(module).update({name: copy.deepcopy(v) for name, v in saved.items() if isinstance(v, own_generators)})
    try:
        with undisturbed(device):
            yield
    finally:
        for module, saved in attributes:
            vars(module).clear()
            vars(module).update(saved)
        for container, contents in containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)
        for scalar, value in scalars:
            scalar.copy_(value)
        guard.restore(torch.ones((), dtype=torch.bool, device=device))


def _generator_states(device: torch.device) -> dict[str, Any]:
    numpy: Any = np.random.get_state()
    on_host = None if device.type == "cpu" else torch.get_rng_state().tolist()
    return {"Python's": random.getstate(), "NumPy's": (numpy[1].tobytes(), numpy[2:]), "torch's CPU": on_host}


@contextlib.contextmanager
def _noting_waits(device: torch.device, found: list[str]) -> Iterator[None]:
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
    found += [f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)]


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
        with _noting_waits(device, reads.found), reads:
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
