"""Held-out scores, their intervals, and scripted players."""
