"""The settings of a run: their types, YAML, class paths, and what may change on a resume."""
