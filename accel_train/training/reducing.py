"""DDP's one reduction of a step, made to carry what else the processes must agree on.

Whether a loss was non-finite, and which parameters got no gradient, would each take an exchange of their own. Here
they are the gradient of one more parameter, the notes. DDP finishes once every parameter has had a gradient, and the
notes get theirs last.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge

from accel_train.optim.freezing import set_requires_grad
from accel_train.runtime.compat import without_gradient_hooks, write_count
from accel_train.runtime.nested import graph_nodes, map_tensors, parameters_among


class Carrier(nn.Module):
    """What DDP wraps: a module and the notes, which hold the poison and then a flag for each parameter."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        trained = [parameter for parameter in inner.parameters() if parameter.requires_grad]
        self.notes = nn.Parameter(trained[0].real.new_zeros(1 + len(trained)))  # of a dtype that shares their bucket
        self.inner = inner

    def forward(self, *arguments: object, is_idle: bool = False) -> object:
        return None if is_idle else self.inner(*arguments)


class Reduction:
    """Put `last_pass` around a step's last backward pass, and then call `finish`. Every process must do so."""

    def __init__(self, carrier: Carrier, ddp: nn.Module) -> None:
        self._notes = carrier.notes
        self._parameters: list[Tensor] = [p for p in carrier.inner.parameters() if p.requires_grad]
        self._sparse = sparse_tables(carrier)
        self._usual_notes = torch.ones_like(self._notes)  # in which every parameter is used
        self._poison = self._usual_notes[0]
        self._never_reached: list[Tensor] | None = None  # by any last pass so far
        self._unused: set[Tensor] = set()  # those whose gradient in this step is only our zeros
        self._fix_buckets(ddp)

    @torch.enable_grad()
    def _fix_buckets(self, ddp: nn.Module) -> None:
        """DDP lays its buckets out by the order of its first gradients, and the layout decides how sums are rounded.

        So those gradients come in a fixed order, and not from the step that a run happens to be resumed at.
        """
        ddp(is_idle=True)
        for parameter in [*reversed(self._parameters), self._notes]:
            self._give_zeros([parameter])
        for parameter in [*self._parameters, self._notes]:
            parameter.grad = None

    @contextlib.contextmanager
    def last_pass(self, loss: Tensor) -> Iterator[None]:
        """Give a gradient of zeros to each parameter that the pass does not reach."""
        self._unused = set()
        before = list(map(_watched_gradient, self._parameters))
        early = self._known_to_be_unreached(loss)
        self._give_zeros(early)
        yield
        late = list(itertools.compress(self._parameters, map(_is_unchanged, self._parameters, before)))
        if late:  # a pass may also reach a parameter and hand it None, which DDP counts as a gradient
            late = _outside(graph_nodes([loss]), late)
        self._give_zeros(late)
        self._never_reached = late if self._never_reached is None else early

    def finish(self, poison: Tensor) -> Tensor:
        """Wait for the mean gradients. Returns NaN if any process's `poison` is, and else zero.

        A parameter that no process has used is left without a gradient. Only a process that has not used them all has
        to read the notes, and so to wait for the device.
        """
        unused = {parameter for parameter in self._parameters if parameter.grad is None} | self._unused
        self._poison.copy_(poison)
        own_notes = self._usual_notes.clone()  # autograd may keep it as the gradient, which DDP overwrites
        if unused:
            used = own_notes.new_tensor([parameter not in unused for parameter in self._parameters])
            own_notes = torch.cat([own_notes[:1], used])
        self._notes.backward(own_notes)
        notes, self._notes.grad = self._notes.grad, None
        assert notes is not None
        if unused:
            for parameter, share_of_users in zip(self._parameters, notes[1:].tolist(), strict=True):
                if not share_of_users:
                    parameter.grad = None
        return notes[0].float()

    def _known_to_be_unreached(self, loss: Tensor) -> list[Tensor]:
        """These get their zeros before the pass, or their bucket would hold up all later ones until its end."""
        if not self._never_reached:
            return []
        nodes = graph_nodes([loss])
        is_partly_hidden = any("CheckpointFunction" in node.name() for node in nodes)  # by reentrant checkpointing
        return [] if is_partly_hidden else _outside(nodes, self._never_reached)

    def _give_zeros(self, parameters: list[Tensor]) -> None:
        if not parameters:
            return
        self._unused.update(parameter for parameter in parameters if parameter.grad is None)
        zeros = [_sparse_zeros(p) if p in self._sparse else torch.zeros_like(p) for p in parameters]
        with _requiring_grad(parameters), without_gradient_hooks(parameters):
            torch.autograd.backward(parameters, zeros)


def sparse_tables(module: nn.Module) -> set[Tensor]:
    """The trained parameters for which DDP expects a sparse gradient."""
    tables = (table for table in module.modules() if isinstance(table, nn.Embedding | nn.EmbeddingBag))
    return {table.weight for table in tables if table.sparse and table.weight.requires_grad}


def copy_sparse_gradients(ddp: nn.Module) -> None:
    """DDP divides a sparse gradient in place, but its values may be the memory of a dense one that is still in use."""
    for table in sparse_tables(ddp):
        get_gradient_edge(table).node.register_prehook(lambda gradients: map_tensors(Tensor.clone, gradients))


def _watched_gradient(parameter: Tensor) -> Tensor | None:
    """What earlier micro-batches have left, with a count of writes that starts at zero and is its own."""
    if parameter.grad is not None:
        parameter.grad = parameter.grad.data
    return parameter.grad


def _is_unchanged(parameter: Tensor, before: Tensor | None) -> bool:
    return parameter.grad is before and (before is None or write_count(before) == 0)


def _outside(nodes: set[Node], parameters: list[Tensor]) -> list[Tensor]:
    reached = parameters_among(nodes)
    return [parameter for parameter in parameters if parameter not in reached]


@contextlib.contextmanager
def _requiring_grad(parameters: list[Tensor]) -> Iterator[None]:
    """For those of an optimizer that is not due."""
    resting = [parameter for parameter in parameters if not parameter.requires_grad]
    try:
        set_requires_grad(resting, True)
        yield
    finally:
        set_requires_grad(resting, False)


def _sparse_zeros(table: Tensor) -> Tensor:
    no_rows = torch.empty(1, 0, dtype=torch.int64, device=table.device)
    return torch.sparse_coo_tensor(no_rows, table.detach()[:0].clone(), table.shape, check_invariants=False)
