"""Preconditioning, loss and sampler of EDM (Karras et al., 2022). `sigma` has one entry per sample."""

from collections.abc import Callable
from itertools import pairwise

from torch import Tensor

SIGMA_DATA = 0.5
SIGMA_MAX, SIGMA_MIN, RHO = 80.0, 0.002, 7

Denoise = Callable[[Tensor, Tensor], Tensor]


def per_sample(values: Tensor, like: Tensor) -> Tensor:
    """Values [B], shaped to broadcast over a batch."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def denoise(network: Denoise, noisy: Tensor, sigma: Tensor) -> Tensor:
    """D(x, σ) from the raw network F, in the precision of `noisy` whatever the network's."""
    level = per_sample(sigma, noisy)
    variance = level**2 + SIGMA_DATA**2
    raw = network(noisy / variance.sqrt(), sigma.log() / 4).to(noisy.dtype)
    return SIGMA_DATA**2 / variance * noisy + level * SIGMA_DATA / variance.sqrt() * raw


def losses(denoised: Tensor, clean: Tensor, sigma: Tensor) -> Tensor:
    """Each sample's mean squared error, weighted so that F's target has unit variance at every σ."""
    return (sigma**2 + SIGMA_DATA**2) / (sigma * SIGMA_DATA) ** 2 * (denoised - clean).square().flatten(1).mean(1)


def noise_levels(steps: int) -> list[float]:
    """`steps` levels from SIGMA_MAX down to SIGMA_MIN, then 0."""
    high, low = SIGMA_MAX ** (1 / RHO), SIGMA_MIN ** (1 / RHO)
    return [(high + step / max(steps - 1, 1) * (low - high)) ** RHO for step in range(steps)] + [0.0]


def heun(denoiser: Denoise, noise: Tensor, steps: int) -> Tensor:
    """Follow dx/dσ = (x − D)/σ from SIGMA_MAX × `noise` to σ = 0. The last step is Euler's.

    The state is float64 where the device has it, and the denoiser gets the dtype of `noise`.
    """

    def slope(state: Tensor, sigma: float) -> Tensor:
        return (state - denoiser(state.to(noise.dtype), noise.new_full((len(noise),), sigma))) / sigma

    state = SIGMA_MAX * (noise if noise.is_mps else noise.double())
    for sigma, following in pairwise(noise_levels(steps)):
        direction = slope(state, sigma)
        if following:
            direction = (direction + slope(state + (following - sigma) * direction, following)) / 2
        state = state + (following - sigma) * direction
    return state.to(noise.dtype)
