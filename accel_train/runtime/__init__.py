"""The machine under a run: processes, signals, the terminal, and walking modules and batches."""
