"""Published systems, each a Task with its data. Nothing in the core imports them."""
