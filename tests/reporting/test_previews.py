"""Previews on the disk."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from accel_train.reporting.previews import write_png


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_a_png_has_the_pixels_that_were_given(channels):
    pixels = np.random.default_rng(0).integers(256, size=(channels, 5, 7), dtype=np.uint8)
    write_png(Path("picture"), pixels)
    assert Path("picture").read_bytes().startswith(b"\x89PNG")
    np.testing.assert_array_equal(np.atleast_3d(Image.open("picture")), pixels.transpose(1, 2, 0))
