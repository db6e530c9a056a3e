"""The flow Tasks."""

import math
from collections.abc import Callable, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from accel_train.errors import InputError
from accel_train.mean import Mean
from accel_train.recipes.flow import events, replay, scores
from accel_train.recipes.flow.model import STRIDE, Correlation, Encoder, Fusion, UpdateBlock, channels, matching_loss
from accel_train.recipes.flow.motion_filters import start_as_motion_filters
from accel_train.recipes.flow.samples import BACKWARD, BY_FRAME, FORWARD, SIMULATED, FlowKeys
from accel_train.recipes.io.events import READERS as EVENT_READERS
from accel_train.recipes.io.events import read_events
from accel_train.recipes.io.flow import write_flo
from accel_train.recipes.io.folders import output_stems, spare_inputs
from accel_train.recipes.io.images import find_images, read_image
from accel_train.recipes.sheets import sheet
from accel_train.reporting.previews import write_png
from accel_train.task import Task

Tensors = Mapping[str, Tensor]
Evidence = Callable[[Tensor], Tensor]  # maps that tell how good a coarse flow in pixels is
MAX_PIXELS = 2560 * 1440  # The correlation pyramid grows with the square of this, and here takes 18 GB.
_MAX_FLOW = 400
_PRESETS = {
    "encoder": ["fnet", "cnet", "enet", "fusion"],
    "allencoder": ["fnet", "cnet", "enet", "fusion"],
    "event": ["enet", "fusion"],
    "eventencoder": ["enet"],
    "eventfusion": ["fusion"],
    "imageencoder": ["fnet", "cnet"],
    "raft": ["fnet", "cnet", "update_block"],
    "update": ["update_block"],
}


def _padded(maps: Tensor, mode: str) -> Tensor:
    """Grown right and down to sides that the stride divides, and twice at least, so that norms see several values."""
    height, width = maps.shape[2:]
    if height * width > MAX_PIXELS:
        raise InputError(f"{width}×{height} pixels are more than the limit of 2560×1440. Crop or scale the input.")
    right = max(-width % STRIDE, 2 * STRIDE - width)
    down = max(-height % STRIDE, 2 * STRIDE - height)
    return F.pad(maps.float(), (0, right, 0, down), mode)


def _as_input(image: Tensor) -> Tensor:
    return _padded(image, "replicate") * (2 / 255) - 1


def _need(batch: Any, keys: list[str], remedy: str) -> None:
    if missing := [key for key in keys if not isinstance(batch, Mapping) or key not in batch]:
        raise InputError(f"the samples have no {', '.join(missing)}. {remedy}")


class _RecurrentFlow(Task):
    """What DCEIFlow and RAFT share. `predict` gives `flows` [iterations, B, 2, H, W]."""

    _evidence_channels = 0  # that the update block reads beside the correlation

    def __init__(
        self, width: float, levels: int, radius: int, iterations: int, gamma: float, with_events: bool
    ) -> None:
        super().__init__()
        if min(width, levels, iterations) <= 0 or radius < 0:
            raise InputError(
                "width, levels and iterations must be positive, and radius 0 or more: "
                f"got {width}, {levels}, {iterations}, {radius}"
            )
        self.levels, self.radius, self.iterations, self.gamma = levels, radius, iterations, gamma
        self.fnet = Encoder(3, channels(256, width), width, "instance")
        self.cnet = Encoder(3, 2 * channels(128, width), width, "batch")
        self.update_block = UpdateBlock(levels * (2 * radius + 1) ** 2 + self._evidence_channels, width, with_events)
        absent = () if with_events else ("enet", "fusion")
        presets = {name: [module for module in preset if module not in absent] for name, preset in _PRESETS.items()}
        self.freeze_presets = {name: preset for name, preset in presets.items() if preset}

    def _features(self, image: Tensor) -> Tensor:
        return self.fnet(_as_input(image))

    def _refine(
        self,
        image: Tensor,
        first: Tensor,
        second: Tensor,
        event_features: Tensor | None = None,
        evidence: Evidence | None = None,
    ) -> Tensor:
        context = self.cnet(_as_input(image))
        correlation = Correlation(first, second, self.levels, self.radius)

        def look_up(flow: Tensor) -> Tensor:
            return torch.cat([correlation(flow), evidence(STRIDE * flow)], 1) if evidence else correlation(flow)

        flows = self.update_block(look_up, context, event_features, self.iterations)
        return flows[..., : image.shape[2], : image.shape[3]]

    def _flow_terms(self, flows: Tensor, batch: Tensors, keys: FlowKeys) -> tuple[Tensor, Mean]:
        truth, valid = scores.known(batch[keys.flow], batch[keys.valid], _MAX_FLOW)
        error = scores.masked_mean(scores.length(flows[-1].detach() - truth), valid)
        return scores.sequence_loss(flows, truth, valid, self.gamma), error

    def evaluate(self, batch: Tensors) -> dict[str, Mean]:
        """The forward flow's scores over valid pixels, and as `emasked_*` over those that also have an event."""
        flow = self.predict(batch)["flows"][-1]
        truth, valid = scores.known(batch["flow_gt"], batch["flow_valid"])
        masks = {"": valid}
        if "event_voxel" in batch:
            if "event_valid" in batch:
                fired = batch["event_valid"].reshape_as(valid) >= 0.5
            else:
                fired = (batch["event_voxel"] > 0).any(1)
            masks["emasked_"] = valid & fired
        by_frame = BY_FRAME in batch
        results: dict[str, Mean] = {}
        for lead, mask in masks.items():
            results |= {lead + name: mean for name, mean in scores.flow_scores(flow, truth, mask, by_frame).items()}
            results[f"{lead}epe_one_vector"] = scores.one_vector_error(truth, mask, by_frame)
        if SIMULATED in batch:
            results[SIMULATED] = Mean(batch[SIMULATED].sum(), len(flow))
        return results

    def preview(self, batch: Tensors) -> dict[str, Tensor]:
        """One row per sample: the image, its events if there are any, and the predicted and true flow."""
        flows = self.predict(batch)["flows"][-1]
        truth, valid = scores.known(batch["flow_gt"], batch["flow_valid"])
        rows = []
        for i, flow in enumerate(flows[:6]):
            longest = float(scores.length(truth[i]).max()) or 1
            fired = [scores.event_colors(batch["event_voxel"][i])] if "event_voxel" in batch else []
            colors = scores.flow_colors(flow, longest), scores.flow_colors(truth[i], longest) * valid[i].cpu()
            rows.append([batch["image1"][i] / 255, *fired, *colors])
        return {"flow": sheet(rows)}

    def _write_flows(self, pairs: list[tuple[Path, Path]], out: Path) -> list[Path]:
        stems = output_stems([image for image, _ in pairs])
        written = [(out / f"{stem}.flo", out / f"{stem}-flow.png") for stem in stems]
        spare_inputs([path for pair in written for path in pair], [path for pair in pairs for path in pair])
        for (path, partner), (flo, png) in zip(pairs, written, strict=True):
            image = _read_input(path)
            sample = {"image1": image} | self._read_partner(partner, *image.shape[1:])
            batch = {name: value[None].to(self.fnet.conv1.weight.device) for name, value in sample.items()}
            flow = self.predict(batch)["flows"][-1, 0].cpu()
            write_flo(flo, flow.numpy())
            write_png(png, scores.flow_colors(flow, float(scores.length(flow).max())))
        return [path for pair in written for path in pair]

    def _read_partner(self, path: Path, height: int, width: int) -> dict[str, Tensor]:
        """The model's other input, for an image of this size."""
        raise NotImplementedError


def _read_input(path: Path) -> Tensor:
    image = read_image(path)
    if image.width * image.height > MAX_PIXELS:
        raise InputError(f"{path} has more pixels than the limit of 2560×1440. Crop or scale it.")
    return torch.from_numpy(np.asarray(image, np.float32)).permute(2, 0, 1)


class RAFT(_RecurrentFlow):
    """Flow from `image1` to `image2`, with learned upsampling.

    Args:
        width: a factor on all channel counts.
        levels: resolutions in the correlation pyramid.
        radius: of the window that is read from each.
        iterations: updates of the flow. Weights work with any number.
        gamma: each iteration's loss is weighted by this times the next one's weight.
        matching_weight: of a cross-entropy that asks each position to correlate best with its true match. It teaches
            the features before the update block has learned to read them.
        lucas_kanade: also tell the update block, at each iteration, where the flow so far fits the images badly and
            which way to correct it. Short runs gain much precision. Published checkpoints need this off.

    Example:
        >>> import torch
        >>> from accel_train.recipes.flow import RAFT
        >>> first, second = 255 * torch.rand(2, 1, 3, 32, 48)
        >>> RAFT(width=0.1, iterations=3).predict({"image1": first, "image2": second})["flows"].shape
        torch.Size([3, 1, 2, 32, 48])
    """

    def __init__(
        self,
        width: float = 1.0,
        levels: int = 4,
        radius: int = 4,
        iterations: int = 12,
        gamma: float = 0.8,
        matching_weight: float = 0.0,
        lucas_kanade: bool = False,
    ) -> None:
        if not 0 <= matching_weight < math.inf:
            raise InputError(f"matching_weight must be finite and 0 or more, not {matching_weight}")
        self._evidence_channels = replay.CHANNELS if lucas_kanade else 0
        super().__init__(width, levels, radius, iterations, gamma, with_events=False)
        self.matching_weight, self.lucas_kanade = matching_weight, lucas_kanade

    def predict(self, batch: Tensors) -> dict[str, Tensor]:
        _need(batch, ["image1", "image2"], "RAFT needs both frames.")
        images = batch["image1"], batch["image2"]
        first, second = map(self._features, images)
        evidence = replay.FramePair(*(_padded(image, "replicate") for image in images)) if self.lucas_kanade else None
        outputs = {"flows": self._refine(images[0], first, second, evidence=evidence)}
        return outputs | ({"features1": first, "features2": second} if self.matching_weight else {})

    def loss(self, outputs: Tensors, batch: Tensors) -> dict[str, Tensor | Mean]:
        """`loss` and `epe`. With a matching_weight, also the terms `flow_loss` and `matching_loss`."""
        loss, error = self._flow_terms(outputs["flows"], batch, FORWARD)
        if not self.matching_weight:
            return {"loss": loss, "epe": error}
        truth, valid = scores.known(batch[FORWARD.flow], batch[FORWARD.valid], _MAX_FLOW)
        middle = slice(STRIDE // 2, None, STRIDE)
        truth, valid = (_padded(maps, "constant")[..., middle, middle] for maps in (truth, valid[:, None]))
        matching = matching_loss(outputs["features1"], outputs["features2"], truth / STRIDE, valid[:, 0] > 0)
        total = loss + self.matching_weight * matching
        return {"loss": total, "flow_loss": loss, "matching_loss": matching, "epe": error}

    def _read_partner(self, path: Path, height: int, width: int) -> dict[str, Tensor]:
        image = _read_input(path)
        if image.shape[1:] != (height, width):
            raise InputError(
                f"{path} must be {width}×{height} like the frame before it, not {image.shape[2]}×{image.shape[1]}"
            )
        return {"image2": image}

    def infer(self, inputs: list[Path], out: Path) -> list[Path]:
        """Write a .flo file and its picture for each frame but the last. Give the frames in order, or their folder."""
        frames = find_images(inputs)
        if len(frames) < 2:
            raise InputError("RAFT needs two or more frames")
        return self._write_flows(list(pairwise(frames)), out)


class DCEIFlow(_RecurrentFlow):
    """Flow from one image and the events that follow it. The second image is used in training alone.

    A batch has `image1` and `image2` [B, 3, H, W] from 0 to 255, `event_voxel` [B, 10, H, W], `flow_gt` [B, 2, H, W]
    and `flow_valid` [B, 1, H, W].

    Args:
        width: a factor on all channel counts.
        levels: resolutions in the correlation pyramid.
        radius: of the window that is read from each.
        iterations: updates of the flow. Weights work with any number.
        gamma: each iteration's loss is weighted by this times the next one's weight.
        feature_weight: of the L1 distance between the second image's features and their stand-in.
        bidirectional: also train from the second image back, on `reversed_event_voxel`, `flow10_gt` and `flow10_valid`.
        event_norm: `layer` normalizes the event encoder's channels together, which keeps their relative strength
            and with it the camera's motion. The published `instance` takes far longer to learn that.
            `pixel` does so at each position, which also evens out how many events the textures fire.
        motion_init: start the event encoder as a bank of motion filters. Short runs from scratch need this.

    Example:
        >>> from torch.utils.data import default_collate
        >>> from accel_train.recipes.flow import DCEIFlow, MovingLayers
        >>> task = DCEIFlow(width=0.1, iterations=2)
        >>> batch = default_collate([MovingLayers(size=(32, 32))[0]])
        >>> list(task.loss(task.predict(batch), batch))
        ['loss', 'flow_loss', 'feature_loss', 'epe']
    """

    def __init__(
        self,
        width: float = 1.0,
        levels: int = 4,
        radius: int = 4,
        iterations: int = 6,
        gamma: float = 0.8,
        feature_weight: float = 10.0,
        bidirectional: bool = True,
        event_norm: Literal["instance", "layer", "pixel"] = "instance",
        motion_init: bool = False,
    ) -> None:
        super().__init__(width, levels, radius, iterations, gamma, with_events=True)
        self.feature_weight, self.bidirectional = feature_weight, bidirectional
        self.fusion = Fusion(width)
        self.enet = Encoder(2 * events.BINS, channels(256, width), width, event_norm)
        if motion_init:
            start_as_motion_filters(self.enet)
            with torch.no_grad():  # The images' features start small, so that their noise does not drown the events'.
                self.fnet.conv2.weight.mul_(0.1)
                self.cnet.conv2.weight.mul_(0.1)

    def _one_way(self, image: Tensor, features: Tensor, voxels: Tensor) -> tuple[Tensor, Tensor]:
        event_features = self.enet(2 * _padded(voxels, "constant") - 1)
        stand_in = self.fusion(features, event_features)
        return self._refine(image, features, stand_in, event_features, self._evidence(image, voxels)), stand_in

    def _evidence(self, image: Tensor, voxels: Tensor) -> Evidence | None:
        return None

    def predict(self, batch: Tensors) -> dict[str, Tensor]:
        """`flows`, and in training what the loss needs besides: features, and `backward_flows` if bidirectional."""
        _need(batch, ["image1", "event_voxel"], "Turn the dataset's events on, or train RAFT.")
        outputs = {"features1": self._features(batch["image1"])}
        outputs["flows"], outputs["stand_in2"] = self._one_way(
            batch["image1"], outputs["features1"], batch["event_voxel"]
        )
        if self.training:
            _need(batch, ["image2", *FORWARD], "Training needs them.")
            outputs["features2"] = self._features(batch["image2"])
        if self.training and self.bidirectional:
            _need(
                batch, ["reversed_event_voxel", *BACKWARD], "Add the backward flow, or pass --task.bidirectional false."
            )
            backward = self._one_way(batch["image2"], outputs["features2"], batch["reversed_event_voxel"])
            outputs["backward_flows"], outputs["stand_in1"] = backward
        return outputs

    def loss(self, outputs: Tensors, batch: Tensors) -> dict[str, Tensor | Mean]:
        """`loss` = `flow_loss` + feature_weight × `feature_loss`, and `epe`, each averaged over the directions."""
        flow_loss, error = self._flow_terms(outputs["flows"], batch, FORWARD)
        feature_loss = F.l1_loss(outputs["stand_in2"], outputs["features2"])
        if self.bidirectional:
            backward_loss, backward_error = self._flow_terms(outputs["backward_flows"], batch, BACKWARD)
            flow_loss, error = (flow_loss + backward_loss) / 2, (error + backward_error) / 2
            feature_loss = (feature_loss + F.l1_loss(outputs["stand_in1"], outputs["features1"])) / 2
        loss = flow_loss + self.feature_weight * feature_loss
        return {"loss": loss, "flow_loss": flow_loss, "feature_loss": feature_loss, "epe": error}

    def _read_partner(self, path: Path, height: int, width: int) -> dict[str, Tensor]:
        voxels = events.voxelize(read_events(path, height, width), height, width)
        return {"event_voxel": torch.from_numpy(voxels)}

    def infer(self, inputs: list[Path], out: Path) -> list[Path]:
        """Write a .flo file and its picture for each image. Give as many event files as images, in the same order."""
        streams = [path for path in inputs if path.suffix.lower() in EVENT_READERS]
        images = find_images([path for path in inputs if path not in streams])
        if len(images) != len(streams):
            raise InputError(
                f"each image needs the events that follow it, in a file ending in one of {' '.join(EVENT_READERS)}, "
                f"but got {len(images)} images and {len(streams)} such files. For flow between two images, train RAFT."
            )
        return self._write_flows(list(zip(images, streams, strict=True)), out)


class ReplayFlow(DCEIFlow):
    """DCEIFlow that also matches the image with later frames, which it rebuilds from the events.

    DCEIFlow has to learn features that match, which a short run does not. This model is told at each iteration where
    the flow so far fits badly, and which way to correct it. The arguments and batches are DCEIFlow's.

    Example:
        >>> from torch.utils.data import default_collate
        >>> from accel_train.recipes.flow import MovingLayers, ReplayFlow
        >>> batch = default_collate([MovingLayers(size=(32, 32))[0]])
        >>> ReplayFlow(width=0.1, iterations=2).predict(batch)["flows"].shape
        torch.Size([2, 1, 2, 32, 32])
    """

    _evidence_channels = replay.CHANNELS

    def _evidence(self, image: Tensor, voxels: Tensor) -> Evidence:
        return replay.Replay(_padded(image, "replicate"), _padded(voxels, "constant"))
