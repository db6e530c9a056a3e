"""The readers that the I-JEPA, pointmap and flow recipes share."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from accel_train import InputError
from accel_train.recipes.colors import jitter_colors
from accel_train.recipes.io.folders import files_under, output_stems
from accel_train.recipes.io.images import read_image
from accel_train.recipes.io.tables import read_table

GREY = np.arange(24, dtype=np.uint8).reshape(4, 6) * 11
RGB = np.stack([GREY, 255 - GREY, GREY // 2], -1)


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("grey.png", Image.fromarray(GREY), GREY[..., None]),
        ("deep.png", Image.fromarray(GREY.astype(np.uint16) * 257), GREY[..., None]),
        ("deep.pgm", Image.fromarray(GREY.astype(np.uint16) * 257), GREY[..., None]),
        ("float.tif", Image.fromarray(GREY / np.float32(255)), GREY[..., None]),
        ("alpha.png", Image.fromarray(RGB).convert("RGBA"), RGB),
        ("clear.png", Image.new("LA", (6, 4)), 255),
        ("ink.tif", Image.fromarray(RGB).convert("CMYK"), RGB),
        ("palette.GIF", Image.fromarray(RGB).quantize(), RGB),
    ],
)
def test_every_mode_reads_as_rgb(name, image, expected):
    image.save(name)
    assert np.array_equal(read_image(Path(name)), np.broadcast_to(expected, RGB.shape))


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).save("turned.png", exif=exif)
    assert np.array_equal(read_image(Path("turned.png")), RGB)


@pytest.mark.parametrize("name", ["cut.png", "cut.jpg"])
@pytest.mark.parametrize("share", [0, 0.1, 0.7])
def test_a_corrupt_image_is_named(name, share):
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)).save(name)
    data = Path(name).read_bytes()
    Path(name).write_bytes(data[: int(share * len(data))])
    with pytest.raises(InputError, match=name):
        read_image(Path(name))


def test_listing_counts_naturally_and_survives_a_loop_of_links(tmp_path):
    for name in ("10.png", "9.png", ".DS_Store", "._9.png"):
        Path(name).touch()
    Path("again").symlink_to(tmp_path)
    assert [path.name for path in files_under(tmp_path)] == ["9.png", "10.png"]


def test_outputs_get_distinct_names():
    assert output_stems([Path("a/x.png"), Path("b/X.jpg"), Path("x-2.png")]) == ["x", "X-2", "x-2-2"]


def test_jitter_changes_both_frames_alike_and_keeps_grey_grey():
    np.random.seed(0)
    frames = np.stack([RGB, RGB[::-1]]).astype(np.float32)
    first, second = jitter_colors(frames, 0.3)
    assert np.allclose(first, second[::-1]) and abs(first - RGB).mean() > 3
    assert np.allclose(jitter_colors(frames, 0), frames, atol=1e-3)
    assert np.ptp(jitter_colors(np.full((1, 3), 100.0), 0.3)) < 1e-3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize(
    "text",
    [
        "1.5 -2\n3 4e1",
        "1.5,-2\r\n3,40\r\n\r\n",
        "1,5;-2\r3;40",
        "# pose\n1,5\t−2\n3\t40 # end",
        "a b\n[1.5, -2],\n[3, 40]",
    ],
)
def test_tables_read_however_they_were_saved(text, encoding):
    Path("table.txt").write_bytes(text.encode(encoding))
    assert np.array_equal(read_table(Path("table.txt")).columns, [[1.5, 3], [-2, 40]])


@pytest.mark.parametrize("text", ["1 2\n3", "1 2\n3 x", "\n1 2x\n3 4", "a b c\nn/a 1 2", "1 2\n#DIV/0! 3"])
def test_a_bad_line_is_named(text):
    Path("table.txt").write_text(text)
    with pytest.raises(InputError, match=r"table\.txt, line 2"):
        read_table(Path("table.txt"))
