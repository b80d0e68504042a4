"""Tests of `eval`, `export`, `plan`, `play` and endpoints."""
