"""Flow samples in the original's format, and changes that keep their images, events and flow consistent."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

Sample = dict[str, Tensor]


class FlowKeys(NamedTuple):
    """Where a sample keeps the truth of one direction."""

    flow: str
    valid: str


FORWARD = FlowKeys("flow_gt", "flow_valid")
BACKWARD = FlowKeys("flow10_gt", "flow10_valid")
BY_FRAME = "score_by_frame"  # samples with this key have their scores averaged over frames, and not over pixels
SIMULATED = "simulated_events"  # 1 in a sample whose events were made from its true flow, and a score of that name


def make_sample(
    images: np.ndarray, flows: Sequence[tuple[np.ndarray, np.ndarray]], voxels: np.ndarray | None
) -> Sample:
    """From `images` [2, H, W, 3], the (flow, valid) of one or both directions, and event voxels."""
    arrays = {"image1": images[0].transpose(2, 0, 1), "image2": images[1].transpose(2, 0, 1)}
    for keys, (flow, valid) in zip((FORWARD, BACKWARD), flows, strict=False):
        arrays |= {keys.flow: flow, keys.valid: valid[None]}
    if voxels is not None:
        arrays |= {"event_voxel": voxels, "event_valid": voxels.any(0, keepdims=True)}
        if len(flows) > 1:
            arrays["reversed_event_voxel"] = voxels[::-1]
    return {name: torch.from_numpy(array.astype(np.float32, order="C")) for name, array in arrays.items()}


def crop(sample: Sample, size: tuple[int, int], at_random: bool) -> Sample:
    """A window of `size` (height, width), at random or in the middle."""
    spare = [side - wanted for side, wanted in zip(sample["image1"].shape[1:], size, strict=True)]
    top, left = (random.randint(0, room) if at_random else room // 2 for room in spare)
    return {name: value[:, top : top + size[0], left : left + size[1]] for name, value in sample.items()}


def mirror(sample: Sample, component: int) -> Sample:
    """Flipped left to right (0) or top to bottom (1), with that component of the flow negated."""
    flipped = {name: value.flip(2 - component) for name, value in sample.items()}
    for name in flipped.keys() & {FORWARD.flow, BACKWARD.flow}:
        flipped[name][component] *= -1
    return flipped
