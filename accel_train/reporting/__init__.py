"""What a run tells: the progress bar, metrics.jsonl, trackers and previews, and past runs."""
