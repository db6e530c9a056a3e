"""Comparing, copying and taking apart any tensor that torch accepts as a buffer."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_ROWS_COMPRESSED = (torch.sparse_csr, torch.sparse_bsr)
_COLUMNS_COMPRESSED = (torch.sparse_csc, torch.sparse_bsc)


def is_dense(tensor: Tensor) -> bool:
    """Whether it is a plain array of values: not sparse, quantized, nested or lazy."""
    is_array = tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested
    return is_array and not nn.parameter.is_lazy(tensor)


def is_storable(tensor: Tensor) -> bool:
    """Whether safetensors can hold it as it is."""
    return is_dense(tensor) and tensor.dtype not in (torch.complex128, torch.complex32)


def has_same_form(a: Tensor | None, b: Tensor | None) -> bool:
    """Whether both are dense tensors of one shape, dtype and device."""
    if a is None or b is None or not is_dense(a) or not is_dense(b):
        return False
    return a.shape == b.shape and a.dtype == b.dtype and a.device == b.device


def writable(tensor: Tensor) -> Tensor:
    """A dense tensor's own memory, with each value of a broadcast view once. Autograd does not see writes to it."""
    view = tensor.data
    if view.is_contiguous():
        return view
    for dim, stride in enumerate(view.stride()):
        if stride == 0:
            view = view.narrow(dim, 0, 1)
    return view


def as_bytes(tensor: Tensor) -> Tensor:
    """A dense tensor's values as a vector of uint8, which is a view if it is contiguous."""
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    return (flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)


def copy_of(tensor: Tensor, *, on_host: bool = False) -> Tensor:
    return tensor.detach().cpu() if on_host and not tensor.is_cpu else tensor.detach().clone()


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Give a tensor the form and the values of another, and keep its device. It stays the same object."""
    if not is_dense(tensor) or not is_dense(values):
        if not is_equal(tensor, values):
            torch.utils.swap_tensors(tensor, copy_of(values).to(tensor.device))
    elif (tensor.shape, tensor.dtype) != (values.shape, values.dtype):
        tensor.data = values.to(tensor.device, copy=True)
    else:
        memory = writable(tensor)
        memory.copy_(values[tuple(map(slice, memory.shape))])


def is_equal(a: Any, b: Any) -> bool:
    """Bit for bit, for any nesting of tensors, arrays and plain values. It waits for a device."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        if not is_dense(a) or not is_dense(b):
            return not is_dense(a) and not is_dense(b) and is_equal(taken_apart(a), taken_apart(b))
        return (a.shape, a.dtype) == (b.shape, b.dtype) and torch.equal(as_bytes(a), as_bytes(b).to(a.device))
    if type(a) is not type(b):
        return False
    if isinstance(a, np.ndarray):
        return (a.shape, a.dtype) == (b.shape, b.dtype) and a.tobytes() == b.tobytes()
    if isinstance(a, dict):
        return is_equal(list(a.items()), list(b.items()))
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(is_equal, a, b))
    return bool(a == b)


def taken_apart(tensor: Tensor) -> tuple[str, list[Any]]:
    """A tensor that is not storable, as the name of its kind and what `put_together` needs. These are in the format."""
    tensor = tensor.detach()
    if tensor.is_nested:
        return "nested", [list(tensor.unbind()), tensor.layout == torch.jagged]
    shape = list(tensor.shape)
    if tensor.is_sparse:
        # Private names: the public ones need a coalesced tensor, and coalescing changes how later sums round.
        return "sparse", [tensor._indices(), tensor._values(), shape, tensor.is_coalesced()]
    layout = str(tensor.layout).removeprefix("torch.")
    if tensor.layout in _ROWS_COMPRESSED:
        return "compressed", [tensor.crow_indices(), tensor.col_indices(), tensor.values(), shape, layout]
    if tensor.layout in _COLUMNS_COMPRESSED:
        return "compressed", [tensor.ccol_indices(), tensor.row_indices(), tensor.values(), shape, layout]
    if tensor.is_mkldnn:
        return "mkldnn", [tensor.to_dense()]
    if not tensor.is_quantized:
        return "complex", [torch.view_as_real(tensor.resolve_conj())]
    if tensor.qscheme() == torch.per_tensor_affine:
        return "quantized", [tensor.dequantize(), tensor.q_scale(), tensor.q_zero_point(), tensor.dtype]
    scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return "quantized", [tensor.dequantize(), scales, zero_points, tensor.q_per_channel_axis(), tensor.dtype]


def put_together(kind: str, parts: list[Any]) -> Tensor:
    """The inverse of `taken_apart`."""
    match kind, parts:
        case "nested", [rows, is_jagged]:
            return torch.nested.nested_tensor(rows, layout=torch.jagged if is_jagged else torch.strided)
        case "sparse", [indices, values, shape, is_coalesced]:
            return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=is_coalesced, check_invariants=True)
        case "compressed", [*arrays, layout]:
            return torch.sparse_compressed_tensor(*arrays, layout=getattr(torch, layout), check_invariants=True)
        case "mkldnn", [values]:
            return values.to_mkldnn()
        case "complex", [pairs]:
            return torch.view_as_complex(pairs)
        case _:
            return (torch.quantize_per_tensor if len(parts) == 4 else torch.quantize_per_channel)(*parts)


KINDS = ("nested", "sparse", "compressed", "mkldnn", "complex", "quantized")
