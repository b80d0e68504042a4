"""Tests of schedules and memory rules."""
