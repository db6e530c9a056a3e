"""The vectors u and v of spectral norm (Miyato et al., 2018) belong to one weight, so an average needs its own."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from accel_train.runtime.sharding import unsharded


class SpectralNorm(NamedTuple):
    """The names of a normalised weight and of its two vectors."""

    weight: str
    u: str
    v: str

    def vectors(self, average: Tensor, trained: Mapping[str, Tensor], start: Tensor | None = None) -> dict[str, Tensor]:
        """The first singular vectors of an averaged weight, by name, given the tensors that it is the average of.

        With a `start` for u, this is one power iteration from there, and does not wait for the device.
        """
        matrix = self._as_matrix(unsharded(average).float(), trained)
        if start is not None:
            u = start.float()
        elif len(matrix) <= matrix.shape[1]:
            u = torch.linalg.eigh(matrix @ matrix.T).eigenvectors[:, -1]
        else:
            u = matrix @ torch.linalg.eigh(matrix.T @ matrix).eigenvectors[:, -1]
        v = normalize(u @ matrix, dim=0)
        return {self.u: normalize(matrix @ v, dim=0).to(trained[self.u]), self.v: v.to(trained[self.v])}

    def _as_matrix(self, weight: Tensor, trained: Mapping[str, Tensor]) -> Tensor:
        """The rows are a convolution's first axis, and a transposed one's second. The trained vectors tell which."""
        u, v, own = trained[self.u].float(), trained[self.v].float(), unsharded(trained[self.weight]).float()
        first, *others = (axis for axis, size in enumerate(weight.shape) if size == len(u))

        def rows(tensor: Tensor, axis: int) -> Tensor:
            return tensor.movedim(axis, 0).reshape(len(u), -1)

        if not others:
            return rows(weight, first)
        is_first = u @ rows(own, first) @ v >= u @ rows(own, others[0]) @ v
        return torch.where(is_first, rows(weight, first), rows(weight, others[0]))


def spectral_norms(names: Collection[str]) -> list[SpectralNorm]:
    """Among a module's tensors, by the names that torch's two implementations give them in a state dict."""
    found = []
    for name in (name for name in names if name.endswith("_u")):
        if match := re.fullmatch(r"(.*parametrizations\.\w+\.)\d+\._u", name):
            found.append(SpectralNorm(f"{match[1]}original", name, f"{name[:-1]}v"))
        else:
            found.append(SpectralNorm(f"{name[:-1]}orig", name, f"{name[:-1]}v"))
    return [norm for norm in found if norm.weight in names and norm.v in names]
