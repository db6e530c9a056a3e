"""Making a skipped step leave no trace in any buffer, at little cost to the steps that are not skipped."""

from __future__ import annotations

import operator
from collections.abc import Callable

import torch
from torch import Tensor, nn

from accel_train.runtime.buffers import Kept, has_same_form, is_dense, writable
from accel_train.runtime.compat import copy_each, own_buffers, refill, write_count
from accel_train.runtime.listing import Listing

LARGE_BYTES = 2**18
_SHAPE = operator.attrgetter("shape")
_ADDRESS = operator.methodcaller("data_ptr")


def is_large(buffer: Tensor) -> bool:
    return is_dense(buffer) and buffer.is_contiguous() and buffer.nbytes >= LARGE_BYTES


class BufferGuard:
    """Call `remember` before each step, `spoiled` before its update, and `restore_if` after it.

    Small buffers are copied at each step, packed by dtype, and a device flag puts them back. A large or sparse one
    is copied once and taken for a constant, until it is seen to change. Only a step that adds, removes or resizes a
    buffer makes the host read the flag.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._tables: list[dict[str, Tensor | None]] = []
        self._entries: list[dict[str, Tensor | None]] = []  # the tables as remembered
        self._listing: Listing | None = None
        self._aliases: dict[Tensor, Tensor] = {}
        self._shapes: list[torch.Size] = []
        self._packs: list[_Pack] = []
        self._constants: dict[Tensor, _Constant] = {}
        self._moving: set[Tensor] = set()  # large buffers that have proved to be no constants
        self._apart: list[Kept] = []  # what this step keeps outside the packs
        self._steps = 0
        self.find_modules()

    def find_modules(self) -> None:
        """Call this when submodules have been added or replaced."""
        self._tables = [own_buffers(owner) for owner in self.module.modules()]
        self._listing = None

    def remember(self) -> None:
        self._steps += 1
        self._apart = []
        if self._constants:
            self._demote([buffer for buffer, constant in self._constants.items() if constant.was_written()])
        if not self._is_as_listed():
            self._take_stock()
        for pack in self._packs:
            pack.remember()

    def spoiled(self) -> list[Tensor]:
        """Flags that say whether a value has stopped being finite. Masks that always held an infinity have not."""
        # A write through `.data` shows only in the values. Looking at steps 1, 2, 4, ... costs nothing in the long run.
        self._notice_writes(by_value=self._steps.bit_count() == 1)
        flags = [pack.spoiled() for pack in self._packs if pack.is_float]
        pairs: list[tuple[Tensor | None, Tensor]] = [(kept.values, kept.buffer) for kept in self._apart]
        if not self._is_as_listed():
            pairs += self._replaced()
        for before, now in pairs:
            if not is_dense(now) or not now.is_floating_point():
                continue
            if before is None or not is_dense(before) or before.numel() == 0:  # it may be a mask that is built late
                flags.append(now.isnan().any())
            else:
                flags.append(before.isfinite().all() & ~now.isfinite().all())
        return flags

    def restore_if(self, skip: Tensor) -> None:
        self._notice_writes(by_value=False)
        is_as_listed = self._is_as_listed()
        if self._apart or not (is_as_listed or self._has_same_forms()):
            if skip:
                self.restore()
            return
        for pack in self._packs:
            pack.restore_if(skip)
        if not is_as_listed:
            self._choose_replaced(skip)

    def restore(self) -> None:
        self._notice_writes(by_value=False)
        for table, entries in zip(self._tables, self._entries, strict=False):
            refill(table, entries)
        for buffer, alias in self._aliases.items():
            if not has_same_form(buffer, alias):
                buffer.data = alias
        for pack in self._packs:
            pack.restore()
        for kept in self._apart:
            kept.restore()

    def constant_value(self, buffer: Tensor) -> Callable[[], Tensor] | None:
        """For a buffer that has stayed the same for a step or more: how to get its present value later."""
        constant = self._constants.get(buffer)
        return constant.value if constant and constant.is_proven else None

    def is_constant(self, buffer: Tensor) -> bool:
        constant = self._constants.get(buffer)
        return constant is not None and not constant.was_written()

    def missed_writes(self) -> list[Tensor]:
        """The buffers that were taken for constants, but have changed unnoticed. They are guarded from now on."""
        missed = [buffer for buffer, constant in self._constants.items() if constant.differs()]
        self._demote(missed)
        return missed

    def _notice_writes(self, by_value: bool) -> None:
        for buffer, constant in list(self._constants.items()):
            if constant.was_written() or (by_value and constant.differs()):
                self._apart.append(constant.kept)
                self._demote([buffer])

    def _demote(self, buffers: list[Tensor]) -> None:
        for buffer in buffers:
            del self._constants[buffer]
            self._moving.add(buffer)
            self._shapes = []  # so that the next step takes stock

    def _is_as_listed(self) -> bool:
        is_same = self._listing is not None and self._listing.is_current()
        return is_same and list(map(_SHAPE, self._aliases)) == self._shapes

    def _take_stock(self) -> None:
        self._entries = [dict(table) for table in self._tables]
        self._listing = Listing(self._tables)
        self._aliases = {b: b.data for b in self._listing.members if b is not None and not nn.parameter.is_lazy(b)}
        self._shapes = list(map(_SHAPE, self._aliases))
        self._moving = {buffer for buffer in self._moving if buffer in self._aliases}
        constants = {}
        kinds: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
        for buffer in self._aliases:
            if buffer in self._constants:
                constants[buffer] = self._constants[buffer]
            elif not is_dense(buffer) or (is_large(buffer) and buffer not in self._moving):
                constants[buffer] = _Constant(buffer)
            else:
                kinds.setdefault((buffer.dtype, buffer.device), []).append(buffer)
        self._constants = constants
        self._packs = [_Pack(buffers) for buffers in kinds.values()]

    def _replaced(self) -> list[tuple[Tensor | None, Tensor]]:
        """What each new or resized buffer was when it was remembered, if anything, and what it is now."""
        pairs = []
        for table, entries in zip(self._tables, self._entries, strict=True):
            for name, now in table.items():
                then = entries.get(name)
                before = None if then is None else self._aliases.get(then)
                if now is not None and (now is not then or before is None or now.shape != before.shape):
                    pairs.append((before, now))
        return pairs

    def _has_same_forms(self) -> bool:
        """Whether buffers were at most replaced by others of their own shape and type."""
        for table, entries in zip(self._tables, self._entries, strict=True):
            if list(table.keys()) != list(entries):
                return False
            for now, then in zip(table.values(), entries.values(), strict=True):
                if now is None and then is None:
                    continue
                if now is None or then not in self._aliases or not has_same_form(now, self._aliases[then]):
                    return False
        return True

    @torch.no_grad()
    def _choose_replaced(self, skip: Tensor) -> None:
        """In new memory, as a buffer that was assigned may be a view of a weight or of the batch."""
        for table, entries in zip(self._tables, self._entries, strict=True):
            for name, then in entries.items():
                if then is not None and (now := table[name]) is not None and now is not then:
                    table[name] = torch.where(skip.to(now.device), then, now)


class _Constant:
    def __init__(self, buffer: Tensor) -> None:
        self.kept = Kept.of(buffer)
        self.is_proven = False
        self._write_count = write_count(buffer)

    def was_written(self) -> bool:
        return write_count(self.kept.buffer) != self._write_count

    def differs(self) -> bool:
        """By its bytes, which makes the host wait."""
        buffer, values = self.kept.buffer.data, self.kept.values
        is_comparable = is_dense(buffer)
        self.is_proven = has_same_form(buffer, values) and (
            not is_comparable or torch.equal(_as_words(buffer), _as_words(values))
        )
        return not self.is_proven

    def value(self) -> Tensor:
        return self.kept.values.clone() if self.was_written() else self.kept.buffer


def _as_words(tensor: Tensor) -> Tensor:
    flat = tensor.reshape(-1)
    is_aligned = flat.nbytes % 8 == 0 and flat.storage_offset() == 0
    return flat.view(torch.int64 if is_aligned else torch.uint8)


class _Pack:
    """Buffers of one dtype, laid end to end: as they were `before`, and as they are `now`."""

    def __init__(self, buffers: list[Tensor]) -> None:
        self.buffers = buffers
        self.is_float = buffers[0].is_floating_point()
        self._live = [writable(buffer) for buffer in buffers]
        self._rows = _as_rows(self._live)
        self._addresses = list(map(_ADDRESS, buffers))
        sizes = [live.numel() for live in self._live]
        self._before, self._now = (self._live[0].new_empty(sum(sizes)) for _ in range(2))
        self._before_views, self._now_views = (
            [piece.view(live.shape) for live, piece in zip(self._live, flat.split(sizes), strict=True)]
            for flat in (self._before, self._now)
        )

    def remember(self) -> None:
        self._copy_to(self._before, self._before_views)

    def spoiled(self) -> Tensor:
        self._copy_to(self._now, self._now_views)
        was_not_finite, is_not_finite = ((flat - flat).isnan() for flat in (self._before, self._now))
        return (is_not_finite > was_not_finite).any()

    def restore(self) -> None:
        copy_each(self._located(), self._before_views)

    def restore_if(self, skip: Tensor) -> None:
        self._copy_to(self._now, self._now_views)
        torch.where(skip.to(self._now.device), self._before, self._now, out=self._now)
        copy_each(self._live, self._now_views)

    def _copy_to(self, flat: Tensor, views: list[Tensor]) -> None:
        live = self._located()
        if self._rows is None:
            copy_each(views, live)
        else:
            torch.cat(self._rows, out=flat)  # which costs the host less for each tensor

    def _located(self) -> list[Tensor]:
        """The buffers' memory, which `buffer.data = ...` moves."""
        addresses = list(map(_ADDRESS, self.buffers))
        if addresses != self._addresses:
            self._addresses = addresses
            for position, buffer in enumerate(self.buffers):
                if has_same_form(memory := writable(buffer), self._live[position]):
                    self._live[position] = memory
            self._rows = _as_rows(self._live)
        return self._live


def _as_rows(tensors: list[Tensor]) -> list[Tensor] | None:
    """Flat views, if all of them have one."""
    return [tensor.view(-1) for tensor in tensors] if all(map(Tensor.is_contiguous, tensors)) else None
