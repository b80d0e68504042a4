"""Games as pure JAX functions: arrays in, arrays out."""

from envs_jax.game import Game, Split
from envs_jax.minesweeper import MineSweeper

__all__ = ["Game", "MineSweeper", "Split"]
