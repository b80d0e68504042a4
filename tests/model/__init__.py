"""Tests of the decoder, its kernels and its weights."""
