"""The machine under a run: processes, signals, the terminal, memory, compiling and CUDA graphs."""
