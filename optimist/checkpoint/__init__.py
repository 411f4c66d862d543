"""The run directory, the checkpoint format, saving and resuming."""
