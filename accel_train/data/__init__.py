"""Which samples a step sees, their seeds, and how they reach the device."""
