"""Environments in plain Python, whose observations and actions are text."""

from envs_jax.host.dataset import Dataset, Grade
from envs_jax.host.protocol import ANY_TEXT, Observation, Reply, TextEnv

__all__ = ["ANY_TEXT", "Dataset", "Grade", "Observation", "Reply", "TextEnv"]
