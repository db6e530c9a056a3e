"""Capturing what a forward pass or a change of mode can alter in a module, and putting it back."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from accel_train.runtime.cells import Cell, Cells, find_cells, holds, refill
from accel_train.runtime.foreach import copy_each
from accel_train.runtime.names import all_members
from accel_train.runtime.sharding import is_sharded
from accel_train.runtime.tensors import copy_of, has_same_form, is_dense, is_equal, overwrite, writable

_PACKED_BYTES = 2**18  # buffers up to this size share one copy, and so one kernel launch
_FROZEN_BYTES_TO_COPY = 2**28


class TaskSnapshot:
    """A module's state as it is now. As a context manager, it restores that state on exit.

    It covers the buffers, persistent or not, also where they are later added, replaced or resized. It covers modes,
    `requires_grad`, submodules and hooks, and the numbers, tensors, arrays and random generators that the modules hold
    as plain attributes, also inside containers and other objects.

    Args:
        module: the root of the modules to cover.
        parameters: also cover the values of these parameters.
        on_host: keep the parameters' copies in host memory.
        changing: if given, a large attribute is covered only if one of these paths lies within it.
        earlier: the cells of a snapshot that was taken in the same way, which may save the search.
    """

    def __init__(
        self,
        module: nn.Module,
        parameters: Iterable[Tensor] = (),
        *,
        on_host: bool = True,
        changing: Collection[str] | None = None,
        earlier: Cells | None = None,
    ) -> None:
        every = all_members(module)
        self._tables = [(own.buffers, dict(own.buffers)) for own in every]
        self._switches = [(p, p.requires_grad) for own in every for p in own.parameters.values() if p is not None]
        buffers = {id(b): b for _, entries in self._tables for b in entries.values() if _has_values(b)}.values()
        self._packs = _packed(filter(is_dense, buffers))
        self.cells = (earlier and earlier.again()) or find_cells(module, changing=changing)
        self._odd_buffers = [Cell("", buffer, copy_of(buffer)) for buffer in buffers if not is_dense(buffer)]
        # The alias keeps the parameter's memory and shape.
        self._parameters = {p: (p.data, copy_of(p, on_host=on_host)) for p in parameters if _has_values(p)}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def restore(self) -> None:
        """Put everything back. This can be repeated."""
        for cell in self.cells + self._odd_buffers:
            cell.restore()
        for parameter, requires_grad in self._switched():
            parameter.requires_grad_(requires_grad)
        for table, entries in self._tables:
            refill(table, entries)
        for pack in self._packs:
            pack.write(pack.saved)
        for parameter, (alias, values) in self._parameters.items():
            if is_dense(alias):
                parameter.data = alias
            overwrite(parameter, values)

    @torch.no_grad()
    def restore_if(self, flag: Tensor) -> None:
        """`restore` if a boolean scalar is true. A GPU is not waited for if only values on it can differ."""
        if flag.is_cpu or self._parameters or self._odd_buffers or not self._has_same_forms():
            if flag:
                self.restore()
            return
        for pack in self._packs:
            pack.write(torch.where(flag.to(pack.saved.device), pack.saved, pack.read()))
        for cell in (cell for cell in self.cells.others if cell.is_on_device):
            overwrite(cell.held, torch.where(flag, cell.then, cell.held))
        for table, name, then in self._replaced():  # into new memory, as the new one may be a view of the batch
            table[name] = torch.where(flag.to(then.device), then, table[name])

    @torch.no_grad()
    def nonfinite_flags(self) -> list[Tensor]:
        """Boolean scalars, one of which is true if a buffer is no longer finite. Old infinities do not count."""
        flags = []
        for pack in self._packs:
            if not _can_overflow(pack.saved):
                continue
            if pack.has_same_forms():
                flags.append((pack.saved.isfinite() > pack.read().isfinite()).any())
            else:
                flags += map(_has_become_nonfinite, pack.split(pack.saved), pack.tensors)
        for table, name, then in self._replaced():
            if (now := table[name]) is not None and _can_overflow(now):
                flags.append(_has_become_nonfinite(then, now))
        return flags + [_has_become_nonfinite(t, p) for p, (_, t) in self._parameters.items() if _can_overflow(p)]

    def changed_attributes(self) -> list[str]:
        """The names of the plain attributes that differ by now. A tensor on a GPU is compared only by identity."""
        names = ["requires_grad"] * bool(self._switched())
        names += [cell.path_of(key) for cell, key in self.cells.changed_entries()]
        return names + [cell.path for cell in self.cells.others if not cell.is_on_device and cell.has_changed()]

    def changed_cells(self) -> set[str]:
        """The paths of the objects that were changed in place. This waits for the device."""
        return {cell.path for cell in self.cells if cell.has_changed()}

    def changed_parameters(self) -> list[Tensor]:
        """Those of the covered ones whose values differ by now. This waits for the device."""
        return [parameter for parameter, (_, then) in self._parameters.items() if not is_equal(then, parameter)]

    def keep_parameters(self, kept: Iterable[Tensor]) -> None:
        """Cover only these from now on."""
        self._parameters = {p: self._parameters[p] for p in kept if p in self._parameters}

    def has_same_buffers(self) -> bool:
        """Whether the modules still hold the very same tensors, whatever their values."""
        return all(holds(table, entries) for table, entries in self._tables)

    def _switched(self) -> list[tuple[Tensor, bool]]:
        return [(parameter, was) for parameter, was in self._switches if parameter.requires_grad != was]

    def _replaced(self) -> Iterator[tuple[dict[str, Any], str, Any]]:
        """Each table entry that is new or holds another tensor, with the tensor that it held."""
        for table, entries in self._tables:
            if (table or entries) and not holds(table, entries):
                yield from ((table, n, entries.get(n)) for n, now in list(table.items()) if now is not entries.get(n))

    def _has_same_forms(self) -> bool:
        """Whether all that differs is values on a device."""
        return (
            all(len(table) == len(entries) for table, entries in self._tables)
            and all(pack.has_same_forms() for pack in self._packs)
            and all(has_same_form(then, table[name]) for table, name, then in self._replaced())
            and all(has_same_form(cell.then, cell.held) for cell in self.cells.others if cell.is_on_device)
            and not self.changed_attributes()
        )


def affordable_frozen(task: nn.Module, trained: list[Tensor]) -> list[Tensor]:
    """All other parameters, unless they far outweigh these, as a frozen backbone does, which a copy would double."""
    frozen: list[Tensor] = list(set(task.parameters()).difference(trained))
    limit = max(_FROZEN_BYTES_TO_COPY, 2 * sum(parameter.nbytes for parameter in trained))
    return frozen if sum(parameter.nbytes for parameter in frozen) <= limit else []


@contextlib.contextmanager
def in_mode(module: nn.Module, training: bool) -> Iterator[None]:
    """A mode may change what the weights mean, as where eval mode merges a LoRA into them."""
    were_training = {child: child.training for child in module.modules()}
    if any(was != training for was in were_training.values()):
        module.train(training)
    try:
        yield
    finally:
        for child, was in were_training.items():
            if child.training != was:
                child.train(was)
                child.training = was  # also where its `train` decides otherwise


def _has_values(tensor: Tensor | None) -> bool:
    return tensor is not None and not (tensor.is_meta or nn.parameter.is_lazy(tensor) or is_sharded(tensor))


def _can_overflow(tensor: Tensor) -> bool:
    return is_dense(tensor) and (tensor.is_floating_point() or tensor.is_complex()) and tensor.element_size() > 1


def _has_become_nonfinite(before: Tensor | None, now: Tensor) -> Tensor:
    if before is None or not _can_overflow(before) or before.numel() == 0:  # it may be a mask that is built late
        return now.isnan().any()
    return before.isfinite().all().to(now.device) & ~now.isfinite().all()


class _Pack:
    """Dense buffers of one dtype and device, and a copy of their values laid end to end."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors
        self._shapes = [tensor.shape for tensor in tensors]
        with torch.no_grad():
            self.saved = self.read().clone() if len(tensors) == 1 else self.read()

    def read(self) -> Tensor:
        if len(self.tensors) == 1:
            return self.tensors[0].detach()
        return torch.cat([tensor if tensor.ndim == 1 else tensor.reshape(-1) for tensor in self.tensors])

    def split(self, values: Tensor) -> list[Tensor]:
        if len(self.tensors) == 1:
            return [values]
        pieces = values.split([shape.numel() for shape in self._shapes])
        return [piece.view(shape) for piece, shape in zip(pieces, self._shapes, strict=True)]

    def has_same_forms(self) -> bool:
        dtype = self.saved.dtype
        return [t.shape for t in self.tensors] == self._shapes and all(t.dtype == dtype for t in self.tensors)

    def write(self, values: Tensor) -> None:
        targets, sources = [], []
        for tensor, piece in zip(self.tensors, self.split(values), strict=True):
            if not has_same_form(tensor, piece):
                tensor.data = torch.empty_like(piece)
            if tensor.is_conj():  # which the operator for lists does not take
                overwrite(tensor, piece)
                continue
            targets.append(target := writable(tensor))
            sources.append(piece if target.shape == piece.shape else piece[tuple(map(slice, target.shape))])
        if targets:
            copy_each(targets, sources)


def _packed(buffers: Iterable[Tensor]) -> list[_Pack]:
    groups: dict[object, list[Tensor]] = {}
    for buffer in buffers:
        is_small = buffer.nbytes < _PACKED_BYTES
        groups.setdefault((buffer.dtype, buffer.device) if is_small else id(buffer), []).append(buffer)
    return [_Pack(group) for group in groups.values()]
