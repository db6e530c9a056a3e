"""The flow recipe's figures: each CPU config beside methods with no network.

It needs Debian's opencv-doc, or its examples/data as OPENCV_DATA. Every setting of a baseline is chosen on generated
validation scenes. Nothing is trained or chosen on the two Middlebury pairs.
"""

import functools
import os
import shutil
from pathlib import Path

import numpy as np
import skimage
import torch
import torch.nn.functional as F
from PIL import Image
from rows import dataset, label, stacked, trained, tuned
from skimage.registration import optical_flow_ilk, optical_flow_tvl1

import accel_train as at
from accel_train.recipes.flow import FlyingChairs2
from accel_train.recipes.flow.replay import Replay
from accel_train.recipes.io.flow import write_flo

OPENCV_DATA = "/usr/share/doc/opencv-doc/examples/data"
SHRINK = 8  # each real pair is scored at an eighth of the size in its package
TRAINING_PHOTOS = {  # in scikit-image, whose documentation gives these credits
    "astronaut": "NASA, public domain",
    "brick": "CC0Textures, CC0",
    "camera": "Lav Varshney, CC0",
    "chelsea": "Stefan van der Walt, CC0",
    "coffee": "Rachel Michetti, CC0",
    "coins": "Brooklyn Museum, no known copyright restrictions",
    "grass": "linolafett on DeviantArt, CC0",
    "gravel": "CC0Textures, CC0",
    "immunohistochemistry": "Center for Microscopy and Molecular Imaging, no known copyright restrictions",
    "rocket": "SpaceX, public domain",
}
VALIDATION_PHOTOS = [
    f"{name}.jpg"
    for name in (
        "aero1",
        "baboon",
        "board",
        "building",
        "butterfly",
        "fruits",
        "home",
        "leuvenA",
        "messi5",
        "squirrel_cls",
    )
]
PAIR_CREDITS = """\
motorcycle: Middlebury's 2014 stereo data (Scharstein et al., 2014), from scikit-image
aloe: Middlebury's 2006 stereo data (Scharstein and Pal, 2007; Hirschmüller and Scharstein, 2007), from opencv-doc
"""
# The values that each setting may take, beginning with the one that the search starts from.
REPLAY_SETTINGS = {
    "early_steps": (3, 0, 1, 2, 4, 6),
    "wide_steps": (6, 2, 4, 8, 12, 16),
    "wide": (15, 7, 9, 11, 19, 23),
    "narrow_steps": (8, 2, 4, 12, 24, 48),
    "narrow": (7, 3, 5, 9, 11),
}
IMAGE_METHODS = {
    "TV-L1": (  # Zach, Pock and Bischof, 2007
        optical_flow_tvl1,
        {
            "attachment": (8, 2, 4, 15, 30),
            "tightness": (3, 0.3, 1, 10, 30),
            "prefilter": (False, True),
            "num_warp": (20, 5, 10, 40, 80),
            "num_iter": (2, 1, 3, 5, 10),
        },
    ),
    "iterative Lucas-Kanade": (  # Le Besnerais and Champagnat, 2005
        optical_flow_ilk,
        {
            "radius": (14, 5, 7, 10, 20),
            "gaussian": (True, False),
            "prefilter": (False, True),
            "num_warp": (10, 3, 5, 20),
        },
    ),
}


def write_pair(folder, left, right, disparity):
    """A stereo pair as a FlyingChairs2 sample, SHRINK times smaller. An unknown disparity is not finite."""
    folder.mkdir(parents=True, exist_ok=True)
    height, width = (side - side % SHRINK for side in disparity.shape)
    for index, image in enumerate((left, right)):
        small = skimage.transform.downscale_local_mean(image[:height, :width], (SHRINK, SHRINK, 1))
        Image.fromarray(small.round().astype(np.uint8)).save(folder / f"0-img_{index}.png")
    across = -disparity[SHRINK // 2 : height : SHRINK, SHRINK // 2 : width : SHRINK] / SHRINK
    write_flo(folder / "0-flow_01.flo", np.stack([across, np.zeros_like(across)]))


def prepare(work):
    """Write photos/train, photos/val, middlebury/motorcycle and middlebury/aloe under `work`, with their credits."""
    opencv = Path(os.environ.get("OPENCV_DATA", OPENCV_DATA))
    aloe = ["aloeL.jpg", "aloeR.jpg", "aloeGT.png"]
    if missing := [name for name in aloe + VALIDATION_PHOTOS if not (opencv / name).is_file()]:
        raise at.InputError(
            f"there is no {opencv / missing[0]}. Install Debian's package opencv-doc, or unpack it "
            "with `dpkg -x` and set OPENCV_DATA to its usr/share/doc/opencv-doc/examples/data."
        )
    for split in ("train", "val"):
        (work / "photos" / split).mkdir(parents=True, exist_ok=True)
    for name in TRAINING_PHOTOS:
        Image.fromarray(getattr(skimage.data, name)()).save(work / f"photos/train/{name}.png")
    for name in VALIDATION_PHOTOS:
        shutil.copyfile(opencv / name, work / "photos/val" / name)
    credits = [f"train/{name}.png: {credit}, from scikit-image\n" for name, credit in TRAINING_PHOTOS.items()]
    credits += [f"val/{name}: OpenCV's sample data, from opencv-doc\n" for name in VALIDATION_PHOTOS]
    (work / "photos/credits.txt").write_text("".join(credits), "utf-8")

    write_pair(work / "middlebury/motorcycle", *skimage.data.stereo_motorcycle())
    left, right, grey = (skimage.io.imread(opencv / name) for name in aloe)
    write_pair(work / "middlebury/aloe", left, right, np.where(grey > 0, grey, np.nan))
    (work / "middlebury/credits.txt").write_text(PAIR_CREDITS, "utf-8")


def validation_scenes(config, **changes):
    return stacked(dataset(config, **changes))


def epe(flows, batch):
    """The mean endpoint error of `flows` [B, 2, H, W] over all valid pixels."""
    return float((flows - batch["flow_gt"]).norm(dim=1)[batch["flow_valid"][:, 0] > 0].mean())


@torch.no_grad()
def predicted(task, batch):
    return task.predict(batch)["flows"][-1]


def best_settings(method, choices, batch):
    return tuned(lambda **settings: epe(method(batch, **settings), batch), choices)


def best_fit(flow, basis):
    """The combination of `basis` [N, K] with the least endpoint error to `flow` [N, 2], by reweighted least squares."""
    weights = np.ones((len(flow), 1))
    for _ in range(100):
        fitted = basis @ np.linalg.solve(basis.T @ (weights * basis), basis.T @ (weights * flow))
        weights = 1 / np.linalg.norm(fitted - flow, axis=1, keepdims=True).clip(1e-6)
    return fitted


def fitted_to_truth(batch):
    """The errors of one motion for each whole scene. All but zero flow are read off its true flow."""
    errors = {}
    for flow, valid in zip(batch["flow_gt"].numpy(), batch["flow_valid"][:, 0].numpy() > 0, strict=True):
        truth, ones = flow[:, valid].T, np.ones((valid.sum(), 1))
        guesses = {
            "the best affine motion": best_fit(truth, np.hstack([ones, np.argwhere(valid)])),
            "the best vector": best_fit(truth, ones),
            "one true vector, the median": np.median(truth, 0),
            "zero flow": 0,
        }
        for name, guess in guesses.items():
            errors.setdefault(name, []).append(np.linalg.norm(truth - guess, axis=1))
    return {name: float(np.concatenate(values).mean()) for name, values in errors.items()}


def replay_alone(batch, early_steps, wide_steps, wide, narrow_steps, narrow):
    """ReplayFlow's corrections with no network. A median filter follows each, first a wide and then a narrow one."""
    replay, flow = Replay(batch["image1"], batch["event_voxel"]), torch.zeros_like(batch["flow_gt"][..., ::2, ::2])
    for step, window in enumerate([wide] * wide_steps + [narrow] * narrow_steps):
        evidence = replay.evidence(F.interpolate(flow, scale_factor=2, mode="bilinear"))
        flow += evidence[:, :2] if step < early_steps else evidence[:, 4:6]  # by the early frame, and then by the last
        around = F.pad(flow, [window // 2] * 4, "reflect").unfold(2, window, 1).unfold(3, window, 1)
        flow = around.flatten(-2).median(-1).values
    return F.interpolate(flow, scale_factor=2, mode="bilinear")


def from_images(method, batch, **settings):
    """The flow by one of scikit-image's methods, which take grey images and give the rows' motion first."""
    frames = (skimage.color.rgb2gray(batch[key].numpy() / 255, channel_axis=1) for key in ("image1", "image2"))
    return torch.from_numpy(np.stack([method(*pair, **settings) for pair in zip(*frames, strict=True)])).flip(1)


def event_rows(work):
    task, scenes = trained("flow-tiny", work), validation_scenes("flow-tiny")
    settings = best_settings(replay_alone, REPLAY_SETTINGS, validation_scenes("flow-tiny", count=32, seed=2))
    flows = {"flow-tiny": predicted(task, scenes), label("Lucas-Kanade", settings): replay_alone(scenes, **settings)}
    scores = {name: epe(flow, scenes) for name, flow in flows.items()}
    yield "Flow from an image and events, EPE on generated scenes", scores | fitted_to_truth(scenes)


def image_rows(work):
    photos = work / "photos"
    task = trained(
        "flow-photos", work, "--train_data.textures", photos / "train", "--val_data.textures", photos / "val"
    )
    tuning = validation_scenes("flow-photos", textures=str(photos / "val"), count=16)
    methods = {"flow-photos": functools.partial(predicted, task)}
    for name, (function, choices) in IMAGE_METHODS.items():
        method = functools.partial(from_images, function)
        settings = best_settings(method, choices, tuning)
        methods[label(name, settings)] = functools.partial(method, **settings)
    for pair in ("motorcycle", "aloe"):
        batch = stacked(FlyingChairs2(work / "middlebury", pair, events="none"))
        scores = {name: epe(method(batch), batch) for name, method in methods.items()}
        yield f"Flow from two images, EPE on Middlebury's {pair}", scores | fitted_to_truth(batch)


def rows(work: Path):
    """Yield (title, {label: endpoint error in pixels}), with the model first and then its baselines."""
    prepare(work)
    yield from event_rows(work)
    yield from image_rows(work)
