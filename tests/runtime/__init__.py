"""Tests of start-up, and of running out of memory."""
