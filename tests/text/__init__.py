"""Tests of prompts, parsers, masks and the bridge to text environments."""
