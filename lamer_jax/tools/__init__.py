"""What is done with a config or a run besides training."""
