"""Weighted least-squares fits of similarities and of pinhole cameras to points, many at a time."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_LONGEST_STEP = 0.3  # in radians, and in the logarithm of a focal length


class Similarities(NamedTuple):
    scale: Tensor  # [B]
    rotation: Tensor  # [B, 3, 3]
    shift: Tensor  # [B, 3]

    def move(self, points: Tensor) -> Tensor:
        """Each one's `points` [B, P, 3]."""
        return torch.baddbmm(self.shift[:, None], points, self.scale[:, None, None] * self.rotation.mT)

    def inverse(self) -> "Similarities":
        shift = -(self.shift[:, None] @ self.rotation)[:, 0] / self.scale[:, None]
        return Similarities(1 / self.scale, self.rotation.mT, shift)


def fit_similarities(source: Tensor, target: Tensor, weights: Tensor) -> Similarities:
    """Those that take `source` [B, P, 3] nearest to `target`, in closed form (Umeyama, 1991)."""
    shares = (weights / weights.sum(1, keepdim=True))[:, None]
    start, end = shares @ source, shares @ target
    offsets = source - start
    weighted = offsets * shares.mT
    left, values, right = torch.linalg.svd(target.mT @ weighted)
    signs = F.pad(torch.linalg.det(left @ right).sign()[:, None], (2, 0), value=1.0)  # never a mirror image
    rotation = left * signs[:, None] @ right
    scale = (values * signs).sum(1) / torch.linalg.vecdot(offsets.flatten(1), weighted.flatten(1))
    return Similarities(scale, rotation, (end - scale[:, None, None] * start @ rotation.mT)[:, 0])


class Cameras(NamedTuple):
    """Pinhole cameras. Their `pixels` [B, P, 3] are (x, y, 1) from the image's centre, or 0 for the camera's own."""

    focal: Tensor  # [B]
    rotation: Tensor  # [B, 3, 3], from the camera to the world
    centre: Tensor  # [B, 3]

    def rays(self, pixels: Tensor) -> Tensor:
        """Unit vectors in the world's frame."""
        return F.normalize(pixels * F.pad(self.focal[:, None, None], (2, 0), value=1.0), dim=-1) @ self.rotation.mT

    def nearest(self, pixels: Tensor, points: Tensor) -> Tensor:
        """On each pixel's ray, the place that is nearest to its point."""
        rays, centre = self.rays(pixels), self.centre[:, None]
        return centre + rays * torch.linalg.vecdot(points - centre, rays).clamp(min=0)[..., None]

    def improved(self, pixels: Tensor, points: Tensor, weights: Tensor) -> "Cameras":
        """After a Gauss-Newton step on the squared distances of `points` from their rays."""
        rays, nearest = self.rays(pixels), self.nearest(pixels, points)
        arms, axis = nearest - self.centre[:, None], self.rotation[:, None, :, 2]
        shifts = torch.eye(3, dtype=arms.dtype).expand(*arms.shape, 3)
        zooms = torch.linalg.vecdot(arms, axis)[..., None] * axis
        jacobian = torch.cat([-_cross_matrix(arms), shifts, zooms[..., None]], -1)
        jacobian -= rays[..., None] * (rays[..., None] * jacobian).sum(2, keepdim=True)  # the depths are free
        weighted = (jacobian * weights[..., None, None]).flatten(1, 2).mT
        curvature = weighted @ jacobian.flatten(1, 2)
        # A little damping leaves alone what the points do not decide.
        curvature += torch.diag_embed(1e-6 * curvature.diagonal(0, 1, 2).mean(1, keepdim=True).expand(-1, 7))
        step = torch.linalg.solve(curvature, weighted @ (points - nearest).flatten(1)[..., None])[..., 0]
        step /= (step[:, [0, 1, 2, 6]].norm(dim=1, keepdim=True) / _LONGEST_STEP).clamp(min=1)
        turn = torch.linalg.matrix_exp(_cross_matrix(step[:, :3]))
        return Cameras(self.focal * step[:, 6].exp(), turn @ self.rotation, self.centre + step[:, 3:6])


def _cross_matrix(vectors: Tensor) -> Tensor:
    x, y, z = vectors.unbind(-1)
    zero = torch.zeros_like(x)
    return torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], -1).unflatten(-1, (3, 3))


def reweighted(confidence: Tensor, distances: Tensor) -> Tensor:
    """Weights with which least squares lowers Σ confidence × distance (Weiszfeld, 1937).

    Below the median distance the cost stays quadratic, or a point that fits exactly would hold everything still.
    """
    return confidence / distances.clamp(min=max(float(distances[confidence > 0][::7].median()), 1e-9))
