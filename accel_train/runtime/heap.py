"""Giving freed host memory back to the system."""

import ctypes
import sys


def trim_heap() -> None:
    """glibc keeps the holes that freed tensors leave, and seldom fills them, so each edit of a model would add some."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
