"""The norm of a gradient, and clipping by it."""

import operator

import torch
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from accel_train.runtime.compat import multiply_each, norm_of_each
from accel_train.runtime.sharding import are_alike, unsharded

_GRADIENT = operator.attrgetter("grad")
_IS_SPARSE = operator.attrgetter("is_sparse")


class Clipper:
    """Gives the bits of torch's `clip_grad_norm_`, without sorting the gradients by kind where they have one."""

    def __init__(self, parameters: list[Tensor], limit: float | None) -> None:
        self._parameters, self._limit = parameters, limit
        self._are_alike = are_alike(parameters)

    @torch.no_grad()
    def clip(self) -> Tensor:
        """Scale the gradients down to an L2 norm of the limit, if there is one. Returns their norm from before."""
        gradients = [gradient for gradient in map(_GRADIENT, self._parameters) if gradient is not None]
        if not (gradients and self._are_alike) or any(map(_IS_SPARSE, gradients)):
            return self._clip_any(gradients)
        norm = torch.linalg.vector_norm(torch.stack(list(norm_of_each(gradients))))
        if self._limit is not None:
            multiply_each(gradients, (self._limit / (norm + 1e-6)).clamp(max=1.0))
        return norm.float()

    def _clip_any(self, gradients: list[Tensor]) -> Tensor:
        norm = get_total_norm([grad.coalesce().values() if grad.is_sparse else grad for grad in gradients])
        if self._limit is not None:
            clip_grads_with_norm_(self._parameters, self._limit, norm)
        return unsharded(norm).float()
