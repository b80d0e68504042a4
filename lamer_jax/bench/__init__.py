"""Benchmarks of the games and of a training step, beside other libraries."""
