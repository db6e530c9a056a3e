"""Previews, on the disk and in trackers."""

import io
from pathlib import Path

import numpy as np
import pytest
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from PIL import Image
from toys import Points, Regression, fit

import accel_train as at
from accel_train.reporting.previews import write_png


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_a_png_has_the_pixels_that_were_given(channels):
    pixels = np.random.default_rng(0).integers(256, size=(channels, 5, 7), dtype=np.uint8)
    write_png(Path("picture"), pixels)
    assert Path("picture").read_bytes().startswith(b"\x89PNG")
    np.testing.assert_array_equal(np.atleast_3d(Image.open("picture")), pixels.transpose(1, 2, 0))


GREYS = {"error<0": 10, "error>0": 20, "Error 0": 30, "error-0-2": 40, "é" * 200: 50}


class Previewing(Regression):
    def preview(self, batch):
        pictures = {name: np.full((8, 8), grey, np.uint8) for name, grey in GREYS.items()}
        half_clear = np.full((8, 8, 4), [0, 0, 0, 195], np.uint8)
        return pictures | {"overlay": half_clear, "shape": at.Mesh(np.eye(3), [[0, 1, 2]])}


def test_each_preview_has_its_own_file_and_reaches_every_tracker():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def first_pixels(folder):
        events = EventAccumulator(folder).Reload()
        opened = (Image.open(io.BytesIO(events.Images(tag)[0].encoded_image_string)) for tag in events.Tags()["images"])
        return [picture.getpixel((0, 0)) for picture in opened], events.Tags()["tensors"]

    accelerator = Accelerator(log_with="tensorboard", project_dir="theirs")
    accelerator.init_trackers("own")
    try:
        fit(Previewing(), val_data=Points(2), accelerator=accelerator, steps=1, tensorboard=True)
    finally:
        accelerator.end_training()
        AcceleratorState._reset_state(True)
    in_files = [Image.open(path).getpixel((0, 0)) for path in Path("run/previews").glob("*.png")]
    assert set(in_files) == {*GREYS.values(), (0, 0, 0, 195)}
    greys = [(grey,) * 3 for grey in GREYS.values()]
    assert first_pixels("run/tensorboard") == ([*greys, (0, 0, 0, 195)], ["val/shape_VERTEX", "val/shape_FACE"])
    assert first_pixels("theirs/own")[0] == [*greys, (60, 60, 60)]
