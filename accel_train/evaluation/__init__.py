"""One pass over a dataset, and the scores that are built on it."""
