"""Which of torch's operations keep samples apart, and where the samples then lie. What is not listed is not proved."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel_train.losses.formula import flatten
from accel_train.losses.numbers import MarkedNumber


class Rows(NamedTuple):
    """Marks a tensor in which each index along `axis` belongs to one sample, and was computed from that one alone."""

    axis: int = 0
    is_selection: bool = False  # whether its length depends on the samples' values
    is_interleaved: bool = False  # whether a sample's rows may lie apart, as where two views are concatenated
    may_be_time: bool = False  # whether another axis has the samples' number, so that this one may be a sequence's
    is_index: bool = False  # whether its values are positions of rows, each of the sample that the value belongs to
    is_made: bool = False  # whether its values derive from noise or positions that the loss itself has made


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


CASTS = _words("to type type_as float double half bfloat16 cpu cuda clone contiguous detach data requires_grad")
_COPIES = CASTS | _words("long int expand expand_as broadcast_to")
_ELEMENTWISE = _COPIES | _words(
    """short byte bool uint8 copy fill zero real imag and or xor invert truediv floordiv mod rsub rdiv rpow
    where masked_fill clip nan_to_num isfinite isclose isin dropout alpha_dropout logsigmoid log_sigmoid softplus
    softsign tanhshrink hardtanh hardswish hardsigmoid relu6 elu selu celu leaky_relu gelu silu mish threshold arccos
    arcsin arctan arctan2 subtract multiply divide true_divide floor_divide absolute negative square expit bucketize
    zeros_like ones_like full_like empty_like rand_like randn_like randint_like bernoulli normal uniform polar complex
    broadcast_tensors"""
)
_BATCH_FIRST = _words(
    """conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d interpolate grid_sample affine_grid
    group_norm instance_norm batch_norm pixel_shuffle pixel_unshuffle im2col fold prelu dropout1d dropout2d dropout3d
    scaled_dot_product_attention"""
)
# How many of the last axes an operation mixes. One that takes a `dim` belongs in `_ALONG`.
_LAST_AXES = {"one_hot": 0, "embedding": 0, "view_as_real": 0, "linear": 1, "pairwise_distance": 1, "diag_embed": 1}
_LAST_AXES |= dict.fromkeys(_words("cdist det inv inverse svd svdvals solve triu tril eigh cholesky logdet"), 2)
# The position of an operation's `dim` among its arguments, and its default. None means all axes.
_ALONG: dict[str, tuple[int, Any]] = {
    **dict.fromkeys(_words("sum mean nansum prod max min amax amin argmax argmin any all std var median"), (1, None)),
    **dict.fromkeys(_words("logsumexp softmax log_softmax cumsum cumprod gather scatter scatter_add flip"), (1, None)),
    **dict.fromkeys(_words("count_nonzero index_select select narrow unfold std_mean var_mean"), (1, None)),
    **dict.fromkeys(_words("norm vector_norm roll take_along_dim quantile"), (2, None)),
    **dict.fromkeys(_words("split chunk tensor_split"), (2, 0)),
    **dict.fromkeys(_words("topk kthvalue diff cross vecdot fft rfft"), (2, -1)),
    **dict.fromkeys(_words("fft2 rfft2 ifft2 irfft2 matrix_norm"), (2, (-2, -1))),
    **dict.fromkeys(_words("normalize cosine_similarity"), (2, 1)),
    **{"sort": (1, -1), "argsort": (1, -1), "unbind": (1, 0), "repeat_interleave": (2, None)},
}
PERMUTATIONS = _words("permute transpose t T mT movedim moveaxis swapaxes swapdims unsqueeze")
_INDEX_ITEMS = (int, slice, list, Tensor, type(None), type(Ellipsis))
_TAKES = _words("index_select gather")
RESHAPES = _words("view reshape flatten unflatten squeeze view_as reshape_as ravel")
CLASS_LOSSES = _words("cross_entropy nll_loss")
_VECTOR_LOSSES = _words(
    "cosine_embedding_loss triplet_margin_loss multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss"
)
_ELEMENTWISE_LOSSES = _words(
    """l1_loss mse_loss smooth_l1_loss huber_loss kl_div binary_cross_entropy binary_cross_entropy_with_logits
    gaussian_nll_loss poisson_nll_loss hinge_embedding_loss margin_ranking_loss soft_margin_loss"""
)
LOSSES = CLASS_LOSSES | _VECTOR_LOSSES | _ELEMENTWISE_LOSSES


def dims_of(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[int] | None:
    """The axes of the first argument that an operation works along, or None if it is not of that kind."""
    if name not in _ALONG or (name in ("max", "min") and len(args) > 1 and isinstance(args[1], Tensor)):
        return None
    (position, default), ndim = _ALONG[name], args[0].ndim
    given = args[position:] if name == "flip" else (*args, *[default] * 3)[position]
    given = next((kwargs[key] for key in ("dim", "dims", "axis") if key in kwargs), given)
    dims = [] if given is None or isinstance(given, bool) else flatten([given])
    return [int(dim) % max(ndim, 1) for dim in dims] or list(range(ndim))


def joining_axis(args: Sequence[Any], kwargs: dict[str, Any], result: Tensor) -> int:
    """Of a `cat` or a `stack`."""
    return int(args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))) % result.ndim


def rows_after(
    name: str,
    func: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    marked: list[tuple[Tensor, Rows]],
    result: Tensor,
    size: int,
) -> Rows | None:
    """Where the samples lie in an operation's result. `marked` holds its inputs that have rows, of `size` samples."""
    first, rows = marked[0]
    is_first = bool(args) and args[0] is first
    if name in RESHAPES:
        after = _reshaped(first, rows, result, size) if is_first else None
        is_ambiguous = after and first.shape[rows.axis] == 1 and result.shape[after.axis :][:2] == (1, 1)
        return _among_unit_axes(name, args, kwargs, rows, result) if is_ambiguous else after
    if name in PERMUTATIONS:
        probe = torch.empty([2 if dim == rows.axis else 1 for dim in range(first.ndim)], device="cpu")
        return rows._replace(axis=list(func(probe, *args[1:], **kwargs).shape).index(2))
    if name in ("cat", "concat", "concatenate", "stack"):
        return _joined(name, joining_axis(args, kwargs, result), marked, result)
    if name == "getitem":
        return _indexed(args[0], args[1], marked, result, size)
    if name in _TAKES and takes_given_positions(name, args, kwargs, marked):
        return marked[-1][1]._replace(axis=rows.axis)
    if name == "nonzero" or (name == "where" and len(args) == 1):
        return Rows(0, is_selection=True, is_interleaved=True, is_index=True)
    if name == "masked_select":
        return Rows(0, is_selection=True, is_interleaved=True)
    if name in ("repeat", "tile"):
        axis = rows.axis + result.ndim - first.ndim
        return rows._replace(
            axis=axis, is_interleaved=rows.is_interleaved or result.shape[axis] > first.shape[rows.axis]
        )
    if name == "einsum":
        return _einsum(args[0], args[1] if isinstance(args[1], list | tuple) else args[1:], marked)
    if (dims := dims_of(name, args, kwargs)) is not None and is_first:
        operands = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        if name == "quantile" and operands[-1] is not first and operands[-1].ndim:  # the quantiles' axis comes first
            after = _along(name, dims, marked, result[0], size)
            return after and after._replace(axis=after.axis + 1)
        return _along(name, dims, marked, result, size) if all(t.ndim <= first.ndim for t in operands) else None
    if name in ("matmul", "mm", "bmm", "rmatmul"):
        is_left_only = len(marked) == 1 and is_first and name != "rmatmul"
        if is_left_only:
            return (
                rows._replace(axis=rows.axis + max(0, result.ndim - first.ndim)) if rows.axis < first.ndim - 1 else None
            )
        if not all(r.axis < t.ndim - 2 for t, r in marked):
            return None
        return rows if result.ndim < first.ndim else _aligned(marked, result)  # a vector takes one axis away
    if _shares_its_other_operands(name) and (len(marked) > 1 or not is_first):
        return None
    if _is_elementwise(name):  # but not with a row's position, which is another in the whole batch
        after = None if len(marked) > 1 and any(r.is_index for _, r in marked) else _aligned(marked, result)
        return after and after._replace(is_index=after.is_index and name in _COPIES)
    if name == "diag_embed" and (args[2:] or kwargs.keys() & {"dim1", "dim2"}):
        return None
    if name in _BATCH_FIRST or (name == "unfold" and first.ndim == 4) or "pool" in name:
        mixed = max(first.ndim - 1, _axes_without_batch(name))
    elif name in ("pad", "layer_norm", "rms_norm"):
        mixed = len(args[1]) // (2 if name == "pad" else 1)
    else:
        mixed = _LAST_AXES.get(name, first.ndim)
    is_kept = all(r.axis == rows.axis < t.ndim - mixed for t, r in marked) and rows.axis < result.ndim
    return rows._replace(is_index=False) if is_kept else None


def loss_keeps_rows(name: str, marked: list[tuple[Tensor, Rows]]) -> bool:
    """Whether each value of one of the `LOSSES`, before its reduction, belongs to one sample."""
    first, rows = marked[0]
    if name in _ELEMENTWISE_LOSSES:
        return _line_up(marked)
    compared = min(1, first.ndim - 1) if name in CLASS_LOSSES else first.ndim - 1
    return all(each.axis == rows.axis != compared for _, each in marked)


def with_origin(rows: Rows, name: str, args: Sequence[Any], marked: list[tuple[Tensor, Rows]]) -> Rows:
    """An operation's result is made if an input is. The values of a selection are those of its source alone."""
    sources = marked[:1] if name == "getitem" and marked[0][0] is args[0] else marked
    return rows._replace(is_made=rows.is_index or any(each.is_made for _, each in sources))


def takes_given_positions(name: str, args: Sequence[Any], kwargs: dict[str, Any], marked: list[Any]) -> bool:
    """Whether rows are chosen by an index from the loss's inputs, such as each box's image or mixup's permutation.

    Only `collate` or `predict` can have made that index, so it counts within the micro-batch.
    """
    marks = {id(tensor): rows for tensor, rows in marked}
    if not args or id(args[0]) not in marks:
        return False
    if name in _TAKES:
        indices = [(dim, args[2] if len(args) > 2 else kwargs["index"]) for dim in dims_of(name, args, kwargs) or ()]
    else:
        indices = spelt_out(args[1], args[0].ndim) if name in ("getitem", "setitem") else []
    along = [index for axis, index in indices if axis == marks[id(args[0])].axis and id(index) in marks]
    return any(index.dtype != torch.bool and not marks[id(index)].is_made for index in along)


def _axes_without_batch(name: str) -> int:
    """How many axes an operator for batches mixes if it is given a single input, whose first axis is not a batch's."""
    spatial = 3 if "3d" in name else 2 if "2d" in name else int("1d" in name)
    return 2 if name == "scaled_dot_product_attention" else spatial + name.startswith("conv")


def _shares_its_other_operands(name: str) -> bool:
    """Whether each row of the first operand meets the whole of the others, which are weights or a table."""
    return name in ("isin", "bucketize") or name.startswith(("linear", "conv", "embedding")) or name.endswith("_norm")


@functools.cache
def _is_elementwise(name: str) -> bool:
    operator = getattr(torch.ops.aten, name, None)
    overloads = [getattr(operator, each) for each in operator.overloads()] if hasattr(operator, "overloads") else []  # type: ignore[union-attr]
    return name in _ELEMENTWISE or any(torch.Tag.pointwise in overload.tags for overload in overloads)


def _merged(every: list[Rows], axis: int) -> Rows:
    is_index = len(every) == 1 and every[0].is_index
    _, *flags = zip(*every, strict=True)
    return Rows(axis, *map(any, flags))._replace(is_index=is_index)


def _line_up(marked: list[tuple[Tensor, Rows]]) -> bool:
    """Whether broadcasting puts all samples on one axis. Two axes would pair each sample with every other."""
    return len({rows.axis - tensor.ndim for tensor, rows in marked}) == 1


def _aligned(marked: list[tuple[Tensor, Rows]], result: Tensor) -> Rows | None:
    """After broadcasting."""
    first, rows = marked[0]
    return _merged([each for _, each in marked], rows.axis + result.ndim - first.ndim) if _line_up(marked) else None


def _reshaped(tensor: Tensor, rows: Rows, result: Tensor, size: int) -> Rows | None:
    outer, length = math.prod(tensor.shape[: rows.axis]), tensor.shape[rows.axis]
    if result.ndim == 1:
        return rows._replace(axis=0, is_interleaved=rows.is_interleaved or outer > 1)
    unit = length if rows.is_interleaved or rows.is_selection else size
    for axis, new in enumerate(result.shape):
        if math.prod(result.shape[:axis]) == outer and (new == length or (unit and new % unit == 0)):
            return rows._replace(axis=axis)
    if (
        result.ndim and length and len(result) % (outer * length) == 0
    ):  # the axes before the samples' are merged into it
        return rows._replace(axis=0, is_interleaved=True)
    return None


def drops_the_axis(name: str, args: Any, tensor: Tensor, rows: Rows, result: Tensor) -> bool:
    """Whether code that expects one sample has taken the batch's axis away."""
    if name == "squeeze" and args[1:]:
        return rows.axis in [dim % tensor.ndim for dim in flatten(args[1:])]
    has_free_size = name in ("flatten", "ravel", "view_as", "reshape_as") or (
        name != "squeeze" and any(isinstance(each, MarkedNumber) or each == -1 for each in flatten(args[1:]))
    )
    is_gone = result.shape[rows.axis : rows.axis + 1] != (1,) and tensor.shape[rows.axis] == 1
    return is_gone and (not has_free_size or not result.ndim)


def _among_unit_axes(name: str, args: Sequence[Any], kwargs: dict[str, Any], rows: Rows, result: Tensor) -> Rows | None:
    """Shapes cannot tell `view(1, B, D)` of one sample from `view(B, 1, D)`, so the arguments must."""
    given = flatten([*args[1:], *kwargs.values()])
    if name == "squeeze":
        return rows._replace(axis=rows.axis - sum(dim % args[0].ndim < rows.axis for dim in given))
    if name in ("view", "reshape"):
        units = [axis for axis in range(len(given)) if math.prod(result.shape[: axis + 1]) == 1]
        if marked := [axis for axis in units if isinstance(given[axis], MarkedNumber)]:
            return rows._replace(axis=marked[0])
        if any(given[axis] == -1 for axis in units[1:]):
            return None
    return rows if rows.axis == 0 or result.shape[: rows.axis + 1] == args[0].shape[: rows.axis + 1] else None


def _joined(name: str, dim: int, marked: list[tuple[Tensor, Rows]], result: Tensor) -> Rows | None:
    every = [rows for _, rows in marked]
    if len({rows.axis for rows in every}) > 1:
        return None
    rows = _merged(every, every[0].axis)
    if name == "stack":
        return rows._replace(axis=rows.axis + (dim <= rows.axis))
    if dim == rows.axis and result.shape[dim] > sum(tensor.shape[dim] for tensor, _ in marked):
        return None  # other rows, such as a memory bank's, would count once for each micro-batch
    return rows._replace(is_interleaved=True) if dim == rows.axis and len(marked) > 1 else rows


def _along(name: str, dims: list[int], marked: list[tuple[Tensor, Rows]], result: Tensor, size: int) -> Rows | None:
    first, rows = marked[0]
    if not _line_up(marked):
        return None
    if rows.axis not in dims:
        return rows._replace(axis=rows.axis - (result.ndim < first.ndim) * sum(dim < rows.axis for dim in dims))
    if name == "repeat_interleave" and len(dims) == 1:
        return rows
    if name in ("split", "chunk", "narrow") and _is_whole_views(rows, result.shape[rows.axis], size):
        return rows._replace(is_interleaved=result.shape[rows.axis] > size)
    return None


def _is_whole_views(rows: Rows, length: int, size: int) -> bool:
    """Whether so many rows of a concatenation, such as that of real and fake images, hold every sample."""
    return rows.is_interleaved and not rows.is_selection and length % size == 0


def _einsum(equation: str, operands: Sequence[Tensor], marked: list[tuple[Tensor, Rows]]) -> Rows | None:
    inputs, _, output = equation.replace(" ", "").replace("...", ".").partition("->")
    by_identity = {id(tensor): rows for tensor, rows in marked}
    subscripts = [(text, by_identity.get(id(each))) for text, each in zip(inputs.split(","), operands, strict=True)]
    letters = {text[rows.axis] if "." not in text[: rows.axis] else "" for text, rows in subscripts if rows}
    letter = letters.pop()
    if letters or not letter or letter not in output or "." in output[: output.index(letter)]:
        return None
    return _merged(list(by_identity.values()), output.index(letter))


def spelt_out(index: Any, ndim: int) -> list[tuple[int, Any]]:
    """Each item of an index with the first axis that it takes, and with slices in place of `...`.

    A NumPy index, a range or an inner tuple becomes the tensor that torch takes it for.
    """
    items = [
        item if type(item) is not bool and isinstance(item, _INDEX_ITEMS) else torch.as_tensor(item, device="cpu")
        for item in (index if isinstance(index, tuple) else [index])
    ]

    def width(item: Any) -> int:
        is_mask = isinstance(item, Tensor) and item.dtype == torch.bool
        return item.ndim if is_mask else int(item is not None and item is not Ellipsis)

    at = next((position for position, item in enumerate(items) if item is Ellipsis), len(items))
    items[at : at + 1] = [slice(None)] * (ndim - sum(map(width, items)))
    return [(sum(map(width, items[:position])), item) for position, item in enumerate(items)]


def _indexed(tensor: Tensor, index: Any, marked: list[tuple[Tensor, Rows]], result: Tensor, size: int) -> Rows | None:
    marks = {id(each): rows for each, rows in marked}
    items = [(axis, item) for axis, item in spelt_out(index, tensor.ndim) if not _is_integer(item)]
    arrays = [position for position, (_, item) in enumerate(items) if isinstance(item, Tensor | list)]
    # torch puts the axes of index arrays where they stood if they are neighbours, and in front if not.
    start = arrays[0] if arrays and arrays[-1] - arrays[0] < len(arrays) else 0
    width = result.ndim - (len(items) - len(arrays))
    by_rows = [(axis, item) for axis, item in items if id(item) in marks]
    rows = marks.get(id(tensor))
    if rows is None:  # a table, looked up for each sample
        return _of_index_arrays(by_rows, marks, start, width)
    for position, (axis, item) in enumerate(items):
        if isinstance(item, slice) and axis == rows.axis:
            place = position + (width - sum(each < position for each in arrays)) * (bool(arrays) and start <= position)
            is_kept = item == slice(None) or _is_whole_views(rows, result.shape[place], size)
            is_cut = item != slice(None) and result.shape[place] == size
            kept = rows._replace(axis=place, is_interleaved=rows.is_interleaved and not is_cut)
            return kept if is_kept and not by_rows else None
        if isinstance(item, Tensor) and item.dtype == torch.bool and axis <= rows.axis < axis + item.ndim:
            is_aligned = id(item) not in marks or marks[id(item)].axis == rows.axis - axis
            return Rows(start, is_selection=True, is_interleaved=True) if is_aligned else None
        if axis == rows.axis and id(item) in marks and (marks[id(item)].is_index or not marks[id(item)].is_made):
            return _of_index_arrays(by_rows, marks, start, width)
    return None


def _of_index_arrays(by_rows: list[tuple[int, Tensor]], marks: dict[int, Rows], start: int, width: int) -> Rows | None:
    if any(item.dtype == torch.bool for _, item in by_rows):
        return Rows(start, is_selection=True, is_interleaved=True)
    axes = {start + width - item.ndim + marks[id(item)].axis for _, item in by_rows}
    merged = _merged([marks[id(item)] for _, item in by_rows], min(axes, default=0))
    return merged._replace(is_index=False) if len(axes) == 1 else None


def _is_integer(item: object) -> bool:
    return isinstance(item, int) or (isinstance(item, Tensor) and item.ndim == 0 and item.dtype != torch.bool)
