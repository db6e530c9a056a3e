"""The norm of a gradient, and clipping by it."""

from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from accel_train.runtime.sharding import unsharded


def clip_gradients(parameters: list[Tensor], limit: float | None) -> Tensor:
    """Scale the gradients down to an L2 norm of `limit`, if there is one. Returns their norm from before."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    norm = get_total_norm([grad.coalesce().values() if grad.is_sparse else grad for grad in gradients])
    if limit is not None:
        clip_grads_with_norm_(parameters, limit, norm)
    return unsharded(norm).float()
