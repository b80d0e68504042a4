"""Small games in which information has a price, and their exact optima."""

from envs_jax.probes.games import Lockers, Maze, Probe, Signpost, State
from envs_jax.probes.solver import best, myopic, turning_point

__all__ = ["Lockers", "Maze", "Probe", "Signpost", "State", "best", "myopic", "turning_point"]
