"""Tests of the training step, the loop and the warm start."""
