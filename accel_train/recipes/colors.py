"""Brightness, and random changes of colour."""

import math

import numpy as np

LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def jitter_colors(pixels: np.ndarray, strength: float) -> np.ndarray:
    """One random change of brightness, contrast, saturation and hue for all of `pixels` [..., 3], from 0 to 255.

    The first three are scaled by up to 1 ± `strength`, and the hue turns by up to 2 * `strength` radians.
    """
    brightness, contrast, saturation = np.random.uniform(max(0, 1 - strength), 1 + strength, 3)
    angle = np.random.uniform(-2 * strength, 2 * strength)
    eye = np.eye(3)
    hue = math.cos(angle) * eye + (1 - math.cos(angle)) / 3 + math.sin(angle) * np.cross(eye, np.full(3, 3**-0.5))
    mixing = brightness * contrast * (saturation * eye + (1 - saturation) * LUMA[:, None]) @ hue
    grey = float(brightness * (1 - contrast) * (pixels @ LUMA).mean())
    return (pixels @ mixing.astype(np.float32) + grey).clip(0, 255)
