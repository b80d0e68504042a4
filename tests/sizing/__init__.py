"""Tests of the estimates and the choice of sizes."""
