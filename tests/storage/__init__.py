"""Tests of workdirs, checkpoints and loggers."""
