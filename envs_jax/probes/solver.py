"""A probe's exact optima, by dynamic programming over the answers that are still possible.

It plays by the game's own `step`, and knows only what `observe` shows.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax.probes.games import Probe, State

_Path = tuple[int, ...]


def best(game: Probe, attempts: int = 3, gamma: float = 1.0) -> np.ndarray:
    """pass@1, pass@2, … of the policy that earns most, if attempt n counts gamma ** n.

    Of equal ones it is the one that takes the fewest attempts.
    """
    discounts = gamma ** np.arange(attempts)

    def merit(wins: np.ndarray, attempt: int) -> tuple:
        return round(wins[attempt:] @ discounts[: attempts - attempt], 9), wins.cumsum().sum()

    return _solve(game, attempts, merit)


def myopic(game: Probe, attempts: int = 3) -> np.ndarray:
    """The same of the best policy that makes each attempt as likely to win as it can be.

    It remembers all that it has seen, and between equal choices it thinks of later attempts.
    """
    return _solve(game, attempts, lambda wins, attempt: (wins[attempt], wins.sum(), *wins))


def turning_point(game: Probe, attempts: int = 3) -> float | None:
    """The gamma above which the `best` policy is not the `myopic` one, to 10^-6; or None."""
    guessing, low, high = myopic(game, attempts), 0.0, 1.0
    if np.array_equal(best(game, attempts), guessing):
        return None
    while high - low > 1e-6:
        middle = (low + high) / 2
        looks = not np.array_equal(best(game, attempts, middle), guessing)
        low, high = (low, middle) if looks else (middle, high)
    return high


def _solve(game: Probe, attempts: int, merit: Callable[[np.ndarray, int], tuple]) -> np.ndarray:
    """`merit` ranks int[attempts], the answers that a policy wins in each, at some attempt."""

    @functools.cache
    def wins(attempt: int, path: _Path, possible: tuple[int, ...]) -> np.ndarray:
        """From after `path`, with those answers possible."""
        states, _, legal = _played(game, path)
        if states.won[possible[0]]:
            return len(possible) * np.eye(attempts, dtype=int)[attempt]
        if states.done[possible[0]]:
            last = attempt + 1 == attempts
            return np.zeros(attempts, int) if last else wins(attempt + 1, (), possible)
        actions = np.flatnonzero(legal[possible[0]]).tolist()
        each = (after(attempt, (*path, action), possible) for action in actions)
        return max(each, key=lambda found: merit(found, attempt))

    def after(attempt: int, path: _Path, possible: tuple[int, ...]) -> Any:
        states, seen, _ = _played(game, path)
        alike: dict[tuple, list[int]] = {}
        for i in possible:
            alike.setdefault((seen[i].tobytes(), states.done[i], states.won[i]), []).append(i)
        return sum(wins(attempt, path, tuple(answers)) for answers in alike.values())

    answers = len(_played(game, ())[1])
    return wins(0, (), tuple(range(answers))).cumsum() / answers


@functools.cache
def _played(game: Probe, path: _Path) -> tuple[State, np.ndarray, np.ndarray]:
    """For each answer of one task: the state after `path`, its observation and legal actions."""
    if path:
        states = jax.vmap(game.step, (0, None))(_played(game, path[:-1])[0], jnp.int32(path[-1]))[0]
    else:
        options = game.reset(jax.random.key(0)).options
        answers = jnp.array(list(itertools.product(*options.tolist())), options.dtype)
        states = jax.vmap(game.start, (None, 0))(options, answers)
    seen, legal = jax.vmap(game.observe)(states), jax.vmap(game.legal_actions)(states)
    return jax.device_get((states, seen, legal))
