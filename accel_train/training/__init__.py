"""A run's state, the step that changes it, and what surrounds the loop in `trainer.py`."""
