"""Small games in which looking for a clue costs an attempt, and their exact optimal scores."""

from envs_jax.probes.games import Lockers, Maze, Probe, Signpost, State
from envs_jax.probes.solver import best, myopic, turning_point

__all__ = ["Lockers", "Maze", "Probe", "Signpost", "State", "best", "myopic", "turning_point"]
