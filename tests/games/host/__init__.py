"""Tests of `envs_jax.host`."""
