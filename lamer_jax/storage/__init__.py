"""A run's workdir: checkpoints, metrics and trials, and the loggers."""
