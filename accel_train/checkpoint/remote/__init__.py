"""Runs at an fsspec URL: written locally and uploaded, and downloaded to be read."""
