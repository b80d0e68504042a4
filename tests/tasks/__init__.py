"""Tests of a user's games and code, and the tasks that a run meets."""
