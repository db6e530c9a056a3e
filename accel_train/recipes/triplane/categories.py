"""The six categories of LASA (Liu et al., 2024), and the folders that make up each."""

import numpy as np

# In the order of the original model's one-hot code. The numbers are ShapeNet's.
_FURTHER_FOLDERS = {
    "chair": ("03001627", "future_stool", "arkit_stool"),
    "sofa": ("04256520",),
    "table": ("04379243",),
    "cabinet": (
        *("02933112", "03207941"),
        *("arkit_dishwasher", "arkit_refrigerator", "arkit_oven", "arkit_stove", "arkit_washer"),
    ),
    "bed": ("02818832",),
    "shelf": ("02871439",),
}
LASA_CATEGORIES = tuple(_FURTHER_FOLDERS)
LASA_FOLDERS = {
    folder: category
    for category, further in _FURTHER_FOLDERS.items()
    for folder in (f"future_{category}", f"ABO_{category}", f"arkit_{category}", *further)
}


def category_code(name: str) -> np.ndarray:
    """One-hot [6] for one of LASA's categories or folders, and all zero for any other."""
    return np.array([category == LASA_FOLDERS.get(name, name) for category in LASA_CATEGORIES], np.float32)
