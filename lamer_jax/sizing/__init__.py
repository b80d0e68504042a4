"""Estimates the memory and the time of a step, and chooses the sizes that a config leaves open."""
