"""A probe's exact optima, by dynamic programming over the answers that are still possible.

The solver plays by the game's own `step`, and knows only what `observe` shows.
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
    """Returns the exact pass@1, pass@2, … of the optimal policy for a probe, float[attempts].

    The optimal policy maximizes the sum of its rewards, where attempt n is weighted by gamma ** n.
    If several policies are optimal, the result is for the one that takes the fewest attempts.
    """
    discounts = gamma ** np.arange(attempts)

    def merit(wins: np.ndarray, attempt: int) -> tuple:
        return round(wins[attempt:] @ discounts[: attempts - attempt], 9), wins.cumsum().sum()

    return _solve(game, attempts, merit)


def myopic(game: Probe, attempts: int = 3) -> np.ndarray:
    """Returns the exact pass@1, pass@2, … of the best myopic policy for a probe, float[attempts].

    A myopic policy maximizes the chance of winning the current attempt. It remembers everything
    that it has seen, and breaks ties in favour of wins in later attempts.
    """

    def merit(wins: np.ndarray, attempt: int) -> tuple:
        return wins[attempt], wins.sum(), *wins

    return _solve(game, attempts, merit)


def turning_point(game: Probe, attempts: int = 3) -> float | None:
    """Returns the gamma above which the `best` policy differs from the `myopic` one.

    The result is accurate to 10^-6. It is None if the two policies agree even at a gamma of 1.
    """
    myopic_rates = myopic(game, attempts)
    if np.array_equal(best(game, attempts), myopic_rates):
        return None
    low, high = 0.0, 1.0
    while high - low > 1e-6:
        middle = (low + high) / 2
        if np.array_equal(best(game, attempts, middle), myopic_rates):
            low = middle
        else:
            high = middle
    return high


def _solve(game: Probe, attempts: int, merit: Callable[[np.ndarray, int], tuple]) -> np.ndarray:
    """Returns float[attempts]: pass@1, pass@2, … of the policy that maximises `merit`.

    `merit(wins, attempt)` ranks a choice made during `attempt`. `wins` is int[attempts], and counts
    the answers for which the policy wins in each attempt.
    """

    @functools.cache
    def wins(attempt: int, path: _Path, possible: tuple[int, ...]) -> np.ndarray:
        """Returns int[attempts]: the best wins from after `path`, among the `possible` answers."""
        states, _, legal = _replay(game, path)
        if states.won[possible[0]]:
            return len(possible) * np.eye(attempts, dtype=int)[attempt]
        if states.done[possible[0]]:
            last = attempt + 1 == attempts
            return np.zeros(attempts, int) if last else wins(attempt + 1, (), possible)
        actions = np.flatnonzero(legal[possible[0]]).tolist()
        candidates = (total_wins(attempt, (*path, action), possible) for action in actions)
        return max(candidates, key=lambda candidate: merit(candidate, attempt))

    def total_wins(attempt: int, path: _Path, possible: tuple[int, ...]) -> Any:
        """Sums `wins` over the groups of answers that the player cannot tell apart after `path`."""
        states, observations, _ = _replay(game, path)
        groups: dict[tuple, list[int]] = {}
        for answer in possible:
            outcome = (observations[answer].tobytes(), states.done[answer], states.won[answer])
            groups.setdefault(outcome, []).append(answer)
        return sum(wins(attempt, path, tuple(answers)) for answers in groups.values())

    _, observations, _ = _replay(game, ())
    num_answers = len(observations)
    return wins(0, (), tuple(range(num_answers))).cumsum() / num_answers


@functools.cache
def _replay(game: Probe, path: _Path) -> tuple[State, np.ndarray, np.ndarray]:
    """Returns the state after `path`, its observation and its legal actions.

    Each has a leading axis over all the possible answers of one task.
    """
    if path:
        previous, _, _ = _replay(game, path[:-1])
        states, _ = jax.vmap(game.step, (0, None))(previous, jnp.int32(path[-1]))
    else:
        options = game.reset(jax.random.key(0)).options
        answers = jnp.array(list(itertools.product(*options.tolist())), options.dtype)
        states = jax.vmap(game.start, (None, 0))(options, answers)
    observations = jax.vmap(game.observe)(states)
    legal = jax.vmap(game.legal_actions)(states)
    return jax.device_get((states, observations, legal))
