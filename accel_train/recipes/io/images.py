"""Reading images, however they were saved."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps

from accel_train.errors import InputError
from accel_train.recipes.io.folders import files_under

SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm")


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def find_images(paths: Sequence[Path]) -> list[Path]:
    """The paths, with each folder replaced by the images under it."""
    found: list[Path] = []
    for path in paths:
        if not path.exists():
            raise InputError(f"there is no file or folder {path}. Check the path.")
        images = [file for file in files_under(path) if is_image(file)] if path.is_dir() else [path]
        if not images:
            raise InputError(f"{path} holds no images. Their names must end in one of {' '.join(SUFFIXES)}")
        found += images
    return found


@contextmanager
def opened(path: Path) -> Iterator[ImageFile.ImageFile]:
    """`Image.open`, with the file named in any failure to decode it."""
    try:
        with Image.open(path) as image:
            yield image
    except InputError:
        raise
    except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path} ({error}). Replace or remove it.") from error


def as_rgb(image: Image.Image) -> Image.Image:
    """8-bit RGB, with white behind whatever is transparent."""
    if image.mode[0] in "IF":  # Pillow's own conversion clips these at 255
        values = np.nan_to_num(np.asarray(image, np.float32))
        if image.mode[0] == "I":
            white = 65535
        elif values.max() <= 1:
            white = 1
        else:
            white = 255
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def read_image(path: Path) -> Image.Image:
    """The picture as a viewer shows it: upright, in 8-bit RGB."""
    with opened(path) as image:
        return as_rgb(ImageOps.exif_transpose(image))


def read_depth(path: Path) -> np.ndarray:
    """The values of a 16-bit or floating-point image, as float32 [H, W]."""
    with opened(path) as image:
        if image.mode[0] not in "IF":
            raise InputError(
                f"{path} is not a 16-bit greyscale image (its mode is {image.mode}). Save the depth as one."
            )
        return np.array(ImageOps.exif_transpose(image), np.float32)
