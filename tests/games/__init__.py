"""Tests of `envs_jax`. A folder of that name would hide the package, as `tests/` is on the path."""
