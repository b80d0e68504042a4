"""Tests of held-out scores, their intervals and the table of trials."""
