"""Taking steps again, which the same seed and step make possible: `check`, `tune`, `replay` and `branch`."""
