"""Tests of the command line and its output."""
