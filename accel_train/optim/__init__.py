"""Parameter groups, freezing, moving averages, and building and scheduling optimizers."""
