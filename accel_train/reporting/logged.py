"""What a caller gives to `Trainer.log`, sorted by where it can go."""

from __future__ import annotations

import io
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from accel_train.data.stream_readers import comes_from
from accel_train.errors import InputError
from accel_train.mesh import Mesh
from accel_train.reporting.previews import check_preview


class Logged(NamedTuple):
    """`media` has pictures, meshes and text."""

    numbers: dict[str, float]
    media: dict[str, Any]
    for_wandb: dict[str, Any]


def sort_out(values: Mapping[str, Any]) -> Logged:
    if not isinstance(values, Mapping) or not all(isinstance(key, str) and key != "step" for key in values):
        raise InputError('log() takes a dict of values by name, with any name but "step"')
    logged = Logged({}, {}, {})
    for key, value in values.items():
        number = value.item() if hasattr(value, "item") and math.prod(value.shape) == 1 else value
        if isinstance(number, int | float):
            logged.numbers[key] = number + 0  # which turns a bool into one
        elif comes_from("wandb", value) or (isinstance(value, list) and value and comes_from("wandb", value[0])):
            logged.for_wandb[key] = value
        else:
            logged.media[key] = _as_media(key, value)
    return logged


def _as_media(key: str, value: Any) -> Any:
    from PIL import Image

    if isinstance(value, str):
        return value
    if comes_from("matplotlib", value) and hasattr(value, "savefig"):
        value.savefig(drawn := io.BytesIO(), format="png")
        value = Image.open(drawn)
    if isinstance(value, Image.Image):
        return np.asarray(value.convert("RGBA" if value.has_transparency_data else "RGB"))
    if not isinstance(value, Mesh | list | tuple) and getattr(value, "ndim", 0) < 2:
        raise InputError(
            f"log(): {key} must be one number, a picture, a Mesh, text or an object of W&B's such as a Histogram, "
            f"not a {type(value).__name__}"
        )
    try:
        check_preview(value)
    except InputError as error:
        raise InputError(f"log(): {key}: {error}") from error
    return value
