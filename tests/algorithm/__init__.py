"""Tests of what is built from a config: hooks, limits and mixes."""
