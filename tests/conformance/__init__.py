"""Tests against recordings and real data."""
