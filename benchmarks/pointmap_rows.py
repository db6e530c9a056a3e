"""The pointmap recipe beside guesses that never look at the images."""

import torch
from rows import dataset, stacked, trained

import accel_train as at
from accel_train.recipes.pointmap import geometry

TRAINING_PAIRS = 400  # that the median pointmap is taken over


def true_points(pair):
    """Both views' points [B, N, 3] in the first camera's frame, and which are valid."""
    points, valid = (torch.cat([view[key].flatten(1, 2) for view in pair], 1) for key in ("pts3d", "valid_mask"))
    return geometry.in_camera(points, valid, pair[0]["camera_pose"]), valid


def is_portrait(pair):
    height, width = pair[0]["true_shape"].unbind(1)
    return height > width


def rows(work):
    training = stacked(dataset("pointmap-tiny", "train_data", count=TRAINING_PAIRS))
    points, valid = true_points(training)
    points = torch.where(valid[..., None], geometry.normalized(points, valid), torch.nan)
    portrait = is_portrait(training)
    medians = torch.stack([points[chosen].nanmedian(0).values for chosen in (~portrait, portrait)]).nan_to_num()

    pair = stacked(dataset("pointmap-tiny"))
    truth, valid = true_points(pair)
    planes = [geometry.flat_plane(view["camera_intrinsics"], *view["img"].shape[2:]).flatten(1, 2) for view in pair]

    def point_error(points):
        errors = geometry.invariant_error(points, truth, valid)
        return sum(error.sum() / mask.sum() for error, mask in zip(errors.chunk(2, 1), valid.chunk(2, 1), strict=True))

    guesses = {"a flat plane": torch.cat(planes, 1), "the median training pointmap": medians[is_portrait(pair).long()]}
    scores = {"pointmap-tiny": at.evaluate(trained("pointmap-tiny", work), dataset("pointmap-tiny"))["val/point_error"]}
    yield "Pointmaps, error on generated rooms", scores | {name: point_error(each) for name, each in guesses.items()}
