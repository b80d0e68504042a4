"""Tests of the trial loop and sampling."""
