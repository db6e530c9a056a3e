"""Checkpoints: the format, the run folder, background writing, and weights from elsewhere."""
