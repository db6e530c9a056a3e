"""The step, and the state that it changes. The loop around it is in `trainer.py`."""
