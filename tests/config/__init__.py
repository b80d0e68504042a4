"""Tests of settings, config files and presets."""
