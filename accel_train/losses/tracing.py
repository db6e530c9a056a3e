"""Following a Task's loss through torch's operations, to find each term's formula in sums over samples.

Each tensor that derives from the samples gets a mark: `Rows`, `OneSample`, a formula, or `Unproved`. The values that
the Task computes stay as they are.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from accel_train.losses import axes
from accel_train.losses.axes import Rows
from accel_train.losses.formula import Formula, Operation, Sum, Unproved, flatten, quotient, sums
from accel_train.losses.numbers import MarkedNumber, marked_number
from accel_train.mean import Mean
from accel_train.runtime.joining import is_sample_list
from accel_train.runtime.nested import leaves, map_leaves, tensors
from accel_train.task import widened

_LIBRARIES = (os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__)) + os.sep + "losses")
_READS = {"bool", "float", "int", "index", "item", "tolist", "numpy", "array", "equal", "allclose", "contains"}
_FACTORIES = {"zeros", "ones", "full", "empty", "rand", "randn", "randint", "arange", "linspace"}
_ADDS = {"add", "sub", "rsub", "subtract", "stack", "cat"}
_SCALES = {"mul", "multiply", "neg", "sum", "mean", "getitem", "long"} | axes.CASTS | axes.RESHAPES | axes.PERMUTATIONS
_CHANGES_AXES = axes.RESHAPES | axes.PERMUTATIONS | {"resize", "resize_as", "as_strided"}
_DIVISIONS = {"div", "truediv", "divide", "true_divide"}
_WITH_TWO_OPERANDS = _DIVISIONS | {"pad", "layer_norm", "rms_norm"}
_CLAMPS = {"clamp", "clamp_min", "clip", "max", "maximum"}
_NOT_FROM_SAMPLES = "constant"  # marks what has a gradient, and is known to derive from weights alone
_IS_PAUSED = ContextVar("is_paused", default=False)


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """For code of ours that only looks at the Task's tensors."""
    token = _IS_PAUSED.set(True)
    try:
        yield
    finally:
        _IS_PAUSED.reset(token)


class OneSample(NamedTuple):
    """Marks a tensor that belongs to one sample, or that adds up values of several, as a loop over them does."""

    samples: frozenset[int]


class Trace(TorchFunctionMode):
    """For one micro-batch of `size` samples. Mark its inputs, enter it around the Task's code, and ask for formulas."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.is_in_predict = False  # where the networks are taken to keep samples apart
        self.may_mistake_an_axis = False  # as in [iterations, samples, ...] with as many of each
        self.positions_at: str | None = None  # the line at which the loss takes positions within the micro-batch
        self._is_paused = False
        self._marks: dict[int, tuple[weakref.ref[Tensor], Any]] = {}  # by identity, keeping no tensor alive
        self._lines: Counter[str] = Counter()
        self._lengths: set[int] = set()  # of rows, that have gone into plain Python numbers
        self._asked_lengths: set[int] = set()  # those of them that the loss itself is seen to ask for
        self._packed_lengths: set[int] = set()  # of the batch's tensors that have no row for each sample
        # With one sample, only these tell a loop over samples from code that expects one sample.
        self._iterates = self._accumulates = False
        self._has_numbers = False  # whether a pooled value has become a number, which `math` takes unseen
        self._sizes: set[Sum] = set()  # that were read from shapes. A float times one of them is a plain float
        self._communicates = False  # whether the loss pools over the processes by itself
        self._read: Unproved | None = None  # the first value that Python may have branched on

    # The inputs and the results

    def mark_batch(self, batch: Any) -> None:
        def mark_of(tensor: Tensor) -> Rows | None:
            if tensor.ndim and len(tensor) != self.size:
                self._packed_lengths.add(len(tensor))
            return self._on_first_axis(tensor) if tensor.ndim else None

        self._mark_input(batch, mark_of)

    def mark_outputs(self, outputs: Any) -> None:
        """For a `predict` that was not traced."""

        def mark_of(tensor: Tensor) -> Rows | Unproved:
            is_packed = tensor.ndim and len(tensor) in self._packed_lengths
            if self.size in tensor.shape and not is_packed:
                self.may_mistake_an_axis |= tensor.shape[:2] == (self.size, self.size) and self.size > 1
                return Rows(tensor.shape.index(self.size))
            if is_packed or (tensor.ndim and len(tensor) % self.size == 0):
                return self._on_first_axis(tensor)
            return Unproved(f"predict() returns a tensor of shape {list(tensor.shape)}", is_from_predict=True)

        self._mark_input(outputs, mark_of)

    def _on_first_axis(self, tensor: Tensor) -> Rows:
        is_packed = len(tensor) != self.size
        return Rows(is_interleaved=is_packed, may_be_time=is_packed and self.size in tensor.shape)

    def _mark_input(self, value: Any, mark_of: Callable[[Tensor], Any]) -> None:
        def mark(leaf: Any) -> None:
            if is_sample_list(leaf, self.size) and tensors(leaf):
                self._lengths.add(self.size)  # the list's own length cannot be seen being read
                for number, item in enumerate(leaf):
                    self._mark(leaves(item), OneSample(frozenset([number])))
            elif isinstance(leaf, Tensor) and not isinstance(leaf, nn.Parameter) and not self._is_marked(leaf):
                self._mark([leaf], mark_of(leaf))

        map_leaves(mark, value, lambda each: is_sample_list(each, self.size))

    def watched(self, value: Any) -> Any:
        """The same inputs, whose lists of one sample note being looped over."""

        def noting(samples: Any) -> Any:
            def iterate(_: object) -> Iterator[Any]:
                self._iterates = True
                return iter(samples)

            return type("samples", (type(samples),), {"__iter__": iterate})(samples) if is_list(samples) else samples

        def is_list(each: object) -> bool:
            return is_sample_list(each, 1) and bool(tensors(each))

        return map_leaves(noting, value, is_list) if self.size == 1 else value

    @contextlib.contextmanager
    def following(self, *, predict: bool = False) -> Iterator[None]:
        """Trace the block. Compiled code runs as it was written, so that its operations show."""
        self.is_in_predict = predict
        may_be_compiled = "torch._dynamo" in sys.modules
        with torch.compiler.set_stance("force_eager") if may_be_compiled else contextlib.nullcontext(), self:
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For a block that another trace follows."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def formula_of(self, term: Any) -> Formula | Unproved | None:
        """For a term that the loss returned. A Mean's parts with a count are the user's word, and are left out."""
        if isinstance(term, Mean):
            plain = [part.total for part in term.parts if part.count is None]
            return self.formula_of(plain[0]) if plain else None
        mark = self._mark_of(term)
        if self._communicates:
            return None
        if isinstance(mark, Unproved) or self._read:
            return mark if isinstance(mark, Unproved) else self._read
        is_loop = self.size == 1 and self._accumulates and (self._iterates or 1 in self._asked_lengths)
        if isinstance(mark, Rows) or (isinstance(mark, OneSample) and len(mark.samples) == 1 and not is_loop):
            return self._mean_over_samples(term, "the result")
        if isinstance(mark, OneSample) or (self._iterates and 0 in self._lengths and not isinstance(mark, Formula)):
            return Unproved("a loop over samples is not divided by their number")
        if mark is None and self._has_numbers and not isinstance(term, Tensor):
            return Unproved("a term is a number that Python may have computed from a sum")
        degree = mark.shape.degree if isinstance(mark, Formula) else 0
        has_lost_a_size = self._lengths or (self._sizes and self._sizes.isdisjoint(sums(mark)))
        if degree != 0 and (has_lost_a_size or (degree or 0) < 0):
            return Unproved(f"a sum at {next(iter(self._lines))} may be scaled by the size of the micro-batch")
        return mark if isinstance(mark, Formula) else None

    # Following an operation

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name_of(func)
        if self._is_paused or _IS_PAUSED.get():
            return func(*args, **kwargs)
        inputs = [(each, mark) for each in flatten([*args, *kwargs.values()]) if (mark := self._mark_of(each))]
        marked = [(each, mark) for each, mark in inputs if mark is not _NOT_FROM_SAMPLES]
        if name in axes.CLASS_LOSSES and (mean := self._cross_entropy(func, args, kwargs)) is not None:
            return mean
        if getattr(func, "__module__", None) == "torch.distributed.distributed_c10d" and not self.is_in_predict:
            self._communicates = True
        if self._has_numbers and marked and any(type(each) is float for each in flatten(args)):
            self.note_read("a value")
        has_sums = any(isinstance(mark, Formula | OneSample) for _, mark in marked)
        # An operation in place must not change what a formula holds.
        changes_sums = has_sums and args and _is_in_place(func) and isinstance(args[0], Tensor) and args[0].ndim < 2
        before = (args[0].clone(), *args[1:]) if changes_sums else args
        if marked and name in _CHANGES_AXES and _is_in_place(func) and isinstance(self._mark_of(args[0]), Rows):
            # The mark follows from the axes as they were, which an alias keeps.
            self._mark([alias := args[0].detach()], rows := self._mark_of(args[0]))
            result, args = func(*args, **kwargs), (alias, *args[1:])
            self._note_result(name, func, args, args, kwargs, [(alias, rows)], result)
            return result
        result = func(*args, **kwargs)
        if name.removeprefix("new_") in _FACTORIES:
            self._note_factory(name, args, kwargs, result)
        elif not marked:
            if isinstance(result, Tensor) and result.requires_grad:
                self._mark([result], _NOT_FROM_SAMPLES)
        elif func is torch.autograd.grad:  # each gradient is taken to lie like its input
            for gradient, source in zip(result, flatten([(*args, kwargs.get("inputs"))[1]]), strict=True):
                self._mark([gradient], self._mark_of(source))
        elif name == "setitem" or isinstance(next(iter(flatten([result])), None), Tensor):
            self._note_result(name, func, args, before, kwargs, marked, args[0] if name == "setitem" else result)
        else:
            return self._leaving_torch(name, (*args, *kwargs.values()), marked[0][1], result)
        return result

    def _note_result(
        self, name: str, func: Any, args: Any, before: Any, kwargs: Any, marked: list[tuple[Any, Any]], result: Any
    ) -> None:
        if name in axes.RESHAPES or name in ("expand", "repeat", "getitem", "split", "narrow", "interpolate", "pad"):
            marked = [(each, mark) for each, mark in marked if isinstance(each, Tensor)]  # sizes only give the shape
        if name in ("to", "type_as", "view_as", "reshape_as", "expand_as"):
            marked = [(each, mark) for each, mark in marked if each is args[0]]
            if not marked and name == "expand_as":
                marked = [(result, self._mark_of([*args, *kwargs.values()][1]))]
        with_rows = [(each, mark) for each, mark in marked if isinstance(mark, Rows)]
        if not self.is_in_predict and axes.takes_given_positions(name, args, kwargs, with_rows):
            self.positions_at = self.positions_at or _source_line()
        outputs, kinds = flatten([result]), {type(mark) for _, mark in marked}
        has_named_operands = len(args) < (2 if name in _WITH_TWO_OPERANDS else 1)
        for number, output in enumerate(outputs):
            if Unproved in kinds:
                mark: Any = max((mark for _, mark in marked if isinstance(mark, Unproved)), key=lambda each: each[1])
            elif has_named_operands:  # which are not followed
                mark = None
            elif kinds == {Rows}:
                mark = self._from_rows(name, func, args, kwargs, marked, output, number)
                mark = axes.with_origin(mark, name, args, marked) if isinstance(mark, Rows) else mark
            elif kinds <= {Rows, OneSample} and (self.size == 1 or kinds == {OneSample}):
                mark = self._from_single_samples(name, args, kwargs, marked, output)
            elif marked and Rows not in kinds and len(outputs) == 1 and name != "setitem":
                mark = self._from_sums(name, func, args, before, kwargs)
            else:
                mark = None
            is_lost = mark is None or isinstance(mark, Unproved)
            if is_lost and self.is_in_predict and isinstance(output, Tensor) and output.ndim and Rows in kinds:
                mark = Rows(0 if self.size not in output.shape else output.shape.index(self.size))
            if marked:
                self._mark(
                    [output], mark or Unproved(f"`{name}` at {_source_line()} may mix samples", self.is_in_predict)
                )

    def _from_rows(self, name: str, func: Any, args: Any, kwargs: Any, marked: Any, result: Any, number: int) -> Any:
        first, rows = marked[0]
        if not isinstance(result, Tensor) or self._is_scaled_by_length(name, args):
            return None
        if name == "setitem":
            taken = axes.rows_after("getitem", func, args, {}, [*marked, (args[0], rows)], args[0][args[1]], self.size)
            return taken and (self._mark_of(args[0]) if isinstance(self._mark_of(args[0]), Rows) else Rows())
        if name in axes.LOSSES:
            return self._from_loss(name, func, args, kwargs, marked, result)
        dims = axes.dims_of(name, args, kwargs) if args and args[0] is first else None
        is_along_samples = dims is not None and rows.axis in dims
        if is_along_samples and rows.may_be_time and result.ndim:
            return None
        if is_along_samples and name in ("sum", "nansum", "count_nonzero"):
            return self._sum(result.clone())
        if is_along_samples and name == "mean":
            count = first.numel() // max(result.numel(), 1)
            total = widened(result) * count if count else first.sum(dims)
            return quotient(self._sum(total), self._sum(count, rows.is_selection))
        if name == "bincount":
            return self._sum(result.clone())
        if first.shape[rows.axis] == self.size:
            if is_along_samples and name == "unbind":
                self._iterates = True
                return OneSample(frozenset([number]))
            index = axes.spelt_out(args[1], first.ndim) if name == "getitem" and args[0] is first else []
            if picked := [item % self.size for axis, item in index if axis == rows.axis and isinstance(item, int)]:
                return OneSample(frozenset(picked))
        if self.size == 1 and name in axes.RESHAPES and axes.drops_the_axis(name, args, first, rows, result):
            return OneSample(frozenset([0]))
        after = axes.rows_after(name, func, args, kwargs, marked, result, self.size)
        return None if after and self._may_name_another_axis(name, args, after.axis, result) else after

    def _may_name_another_axis(self, name: str, args: Any, axis: int, result: Tensor) -> bool:
        """Whether a new shape may have the number of samples elsewhere than on `axis`, as `view(T, B)` has."""
        if name in ("view_as", "reshape_as"):
            return isinstance(other := self._mark_of(args[-1]), Rows) and args[-1] is not args[0] and other.axis != axis
        if name not in ("view", "reshape"):
            return False
        sizes = flatten(args[1:])
        if named := [place for place, each in enumerate(sizes) if isinstance(each, MarkedNumber)]:
            return axis not in named
        if -1 in sizes[:axis] and result.shape[axis] == 1:
            return True
        return 1 in self._asked_lengths and result.shape[:2] == (1, 1)  # either may be the `len` of one sample

    def _from_loss(self, name: str, func: Any, args: Any, kwargs: Any, marked: Any, result: Tensor) -> Any:
        first, rows = marked[0]
        if not axes.loss_keeps_rows(name, marked):
            return None
        given = _arguments(func, args, kwargs)
        reduction = given["reduction"] if given.get("size_average") is None and given.get("reduce") is None else None
        if reduction == "none":
            axis = max(rows.axis - (name in axes.CLASS_LOSSES), 0)
            return rows._replace(axis=axis) if axis < result.ndim else None
        if reduction == "sum" or (reduction == "batchmean" and rows.axis > 0):  # which divides by another axis
            return self._sum(result.clone())
        if reduction not in ("mean", "batchmean") or (
            name.endswith(("l1_loss", "mse_loss")) and given.get("weight") is not None
        ):
            return None
        # Any count will do that is in the same ratio to the true one in every micro-batch.
        count = len(first) if reduction == "batchmean" else max(each.numel() for each, _ in marked)
        return quotient(self._sum(result * count if count else first.sum()), self._sum(count, rows.is_selection))

    def _cross_entropy(self, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        """A mean over class indices is taken as its sum over its count, which the labels and class weights decide."""
        if func not in (F.cross_entropy, F.nll_loss):
            return None
        given = _arguments(func, args, kwargs)
        scores, target, weight = given.pop("input"), given.pop("target"), given["weight"]
        is_plain_mean = given["reduction"] == "mean" and given["size_average"] is None and given["reduce"] is None
        mark = self._mark_of(scores)
        if not is_plain_mean or target.is_floating_point() or not isinstance(mark, Rows) or scores.ndim < 2:
            return None
        total = self.__torch_function__(func, (), (scores, target), given | {"reduction": "sum"})
        is_counted = target != given["ignore_index"]
        count = is_counted.sum() if weight is None else (weight[target * is_counted] * is_counted).sum()
        result, mark = total / count, self._mark_of(total)
        self._mark([result], quotient(mark, self._sum(count, True)) if isinstance(mark, Sum) else mark)
        return result

    def _from_single_samples(self, name: str, args: Any, kwargs: Any, marked: Any, result: Any) -> Any:
        every = [mark.samples if isinstance(mark, OneSample) else frozenset([0]) for _, mark in marked]
        samples = frozenset().union(*every)
        is_all, is_over_samples = len(samples) == self.size, self.size > 1 or len(flatten(args[:1])) == 1
        self._accumulates |= name == "add" and len(marked) == 1 and not result.ndim
        if name in ("stack", "cat") and is_all and all(len(each) == 1 for each in every) and is_over_samples:
            axis = axes.joining_axis(args, kwargs, result)
            is_in_order = name == "stack" and len(every) == self.size
            return Rows(axis, is_selection=name == "cat", is_interleaved=not is_in_order)
        is_by_number = (
            name in _DIVISIONS and len(marked) == 1 and type(args[1]) in (int, float) and args[1] == self.size
        )
        if is_by_number and is_all and (self.size > 1 or self._accumulates):
            return self._mean_over_samples(result, _source_line())
        if len(samples) == 1 or name == "add":
            return OneSample(samples)
        is_scaled = name == "mul" or (name in _DIVISIONS and marked[0][0] is args[0])
        return OneSample(samples) if is_scaled and len(marked) == 1 else None

    def _from_sums(self, name: str, func: Any, args: Any, before: Any, kwargs: Any) -> Any:
        def replaced(value: Any, copy: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(replaced, value, copy))
            mark = self._mark_of(value)
            if not isinstance(mark, OneSample):
                return mark if isinstance(mark, Formula) else copy
            if len(mark.samples) == self.size and (self.size > 1 or name in _DIVISIONS):
                return self._sum(copy.clone())
            return self._mean_over_samples(copy, _source_line())

        operands, kind = replaced(tuple(args), tuple(before)), _kind_of(name, args, kwargs)
        if name in _DIVISIONS and not isinstance(operands[1], Formula) and kind == "divide":
            kind, divisor = "scale", operands[1]
            if type(divisor) in (int, float) and divisor in self._lengths and operands[0].shape.is_sum:
                return quotient(operands[0], self._sum(divisor))
        is_by_list_length = name == "mul" and any(type(each) is int and each in self._lengths for each in operands)
        if is_by_list_length or self._is_scaled_by_length(name, operands):
            return None
        function = (lambda first, *rest, **more: func(first.clone(), *rest, **more)) if _is_in_place(func) else func
        if not any(isinstance(each, Formula) for each in flatten([*operands, *map(self._mark_of, kwargs.values())])):
            return None
        return Operation(kind, function, operands, {key: replaced(x, x) for key, x in kwargs.items()})

    def _note_factory(self, name: str, args: Any, kwargs: Any, result: Tensor) -> None:
        """Noise or labels that are made for as many samples as there are."""
        sizes = [each for each in flatten([*args, *kwargs.values()]) if isinstance(each, int)]
        if result.ndim and any(
            each == len(result) and (isinstance(each, MarkedNumber) or each in self._lengths) for each in sizes
        ):
            self._mark([result], Rows(is_index=name in ("arange", "linspace"), is_made=True))

    def _leaving_torch(self, name: str, args: Any, mark: Any, result: Any) -> Any:
        """Sizes and scalars stay formulas in Python, for as long as they are only computed with."""
        if (
            isinstance(mark, Rows)
            and isinstance(args[0], Tensor)
            and name in ("len", "numel", "nelement", "size", "shape")
        ):
            if name == "len":
                if mark.axis == 0 and mark.is_selection:
                    self.note_read("the length of a selection")
                if mark.axis == 0:
                    self.note_length(result)
                return result
            if isinstance(result, torch.Size):
                return torch.Size([self._size(n, mark) if dim == mark.axis else n for dim, n in enumerate(result)])
            is_other_axis = name == "size" and len(args) > 1 and args[1] % args[0].ndim != mark.axis
            return result if is_other_axis else self._size(result, mark)
        if name == "item" and isinstance(mark, Formula | Unproved) and not isinstance(result, bool):
            self._has_numbers = True
            detached = Operation("scale", _detached, (mark,)) if isinstance(mark, Formula) else mark
            return marked_number(result, self, detached, is_size=False)
        if name in _READS and not (isinstance(mark, OneSample) and len(mark.samples) == 1):
            if self.size > 1 or not isinstance(mark, Rows):
                self.note_read("a value")
        elif isinstance(mark, OneSample) and name in _READS | {"len", "numel", "size", "shape"}:
            self._lengths.add(0)  # a number that may scale a sum
        return result

    # Marks

    def note_read(self, what: str) -> None:
        if not self.is_in_predict:
            self._read = self._read or Unproved(f"{what} is read into Python at {_source_line()}")

    def note_length(self, length: int) -> None:
        self._lengths.add(length)
        if not self.is_in_predict:
            self._asked_lengths.add(length)

    def _is_scaled_by_length(self, name: str, args: Any) -> bool:
        is_scaling = name == "mul" or name in _DIVISIONS
        return is_scaling and any(type(each) in (int, float) and each in self._asked_lengths for each in args)

    def _mark_of(self, value: Any) -> Any:
        if isinstance(value, MarkedNumber):
            return value.mark if value.trace is self else None
        if not isinstance(value, Tensor):
            return None
        reference, mark = self._marks.get(id(value), (None, None))
        mark = mark if reference is not None and reference() is value else None
        if isinstance(value.grad_fn, BackwardCFunction) and (isinstance(mark, Formula) or not (mark or value.ndim)):
            return Unproved(f"{type(value.grad_fn).__name__} is the gradient of a reduction", self.is_in_predict)
        if mark is None and value.grad_fn is not None and value.shape[:1] == (self.size,):
            return Rows()  # from code that cannot be followed, such as a compiled extension or a hook
        return mark

    def _mark(self, values: list[Any], mark: Any) -> None:
        for value in values:
            if isinstance(value, Tensor) and mark is not None:
                self._marks[id(value)] = weakref.ref(value), mark

    def _is_marked(self, tensor: Tensor) -> bool:
        return id(tensor) in self._marks and self._marks[id(tensor)][0]() is tensor

    def _sum(self, value: Tensor | float, is_selection: bool = False, line: str | None = None) -> Sum:
        line = line or _source_line()
        self._lines[line] += 1
        return Sum((line, self._lines[line]), value, is_selection)

    def _size(self, size: int, rows: Rows) -> Any:
        self._sizes.add(count := self._sum(size, rows.is_selection))
        return marked_number(size, self, count, is_size=not rows.is_selection)

    def _mean_over_samples(self, mean: Tensor, line: str) -> Formula:
        return quotient(self._sum(mean * self.size, line=line), self._sum(self.size, line=line))


def _detached(value: Tensor) -> Tensor:
    return value.detach()


@functools.cache
def _name_of(func: Any) -> str:
    """The same for a function, a method, its form in place and its operator."""
    name = getattr(func.__self__, "__name__", "") if func.__name__ == "__get__" else func.__name__
    if name.startswith(("__i", "__r")) and name[3:-2] in ("add", "sub", "mul", "and", "or", "pow", "div", "truediv"):
        name = name[3:] if name[2] == "i" or name[3:-2] in ("add", "mul", "and", "or") else name
    return name.strip("_").removeprefix("linalg_").removeprefix("special_").removeprefix("fft_")


def _is_in_place(func: Any) -> bool:
    name = func.__name__
    return name in ("__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__") or name[-1:] == "_" != name[-2:-1]


def _kind_of(name: str, args: Any, kwargs: Mapping[str, Any]) -> str:
    if name in _DIVISIONS:
        return "other" if kwargs.get("rounding_mode") else "divide"
    if name in _CLAMPS and (len(args) > 1 or kwargs):
        return "clamp"
    return "add" if name in _ADDS else "scale" if name in _SCALES else "other"


@functools.cache
def _signature(func: Any) -> inspect.Signature:
    return inspect.signature(func)


def _arguments(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    if not inspect.isfunction(func):
        return {"reduction": None}
    bound = _signature(func).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def _source_line() -> str:
    """Of the innermost call that is neither torch's nor ours."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
