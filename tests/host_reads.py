"""Finding the places where the host waits for a value from the device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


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
        if func is torch.ops.aten.index.Tensor:
            if any(index is not None and index.dtype == torch.bool for index in args[1]):
                self.found.append("indexing with a mask")
        elif func is torch.ops.aten._local_scalar_dense.default:
            self.found.append(".item(), or a test of a tensor")
        elif _DEPENDS_ON_VALUES.intersection(func.tags) and not kwargs.get("output_size"):
            self.found.append(func.overloadpacket.__name__)
        return func(*args, **kwargs)


class _Conversions(TorchFunctionMode):
    def __init__(self, found: list[str]) -> None:
        super().__init__()
        self.found = found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.__array__):
            self.found.append(f".{func.__name__}()")
        return func(*args, **(kwargs or {}))
