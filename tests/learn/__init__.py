"""Tests of returns, advantages, losses and the update."""
