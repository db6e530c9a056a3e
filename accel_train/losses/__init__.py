"""Following a loss as it is computed, to learn what it would be on the whole batch."""
