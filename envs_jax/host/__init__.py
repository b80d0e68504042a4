"""Environments in plain Python: text in, text out."""

from envs_jax.host.protocol import ANY_TEXT, Observation, TextEnv

__all__ = ["ANY_TEXT", "Observation", "TextEnv"]
