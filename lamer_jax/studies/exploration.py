"""The study `exploration`: learned policies on a probe, beside its exact optima."""

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from envs_jax import probes
from envs_jax.entries import find
from lamer_jax.config import Config
from lamer_jax.config.games import GAMES
from lamer_jax.studies import tables
from lamer_jax.studies.tables import Result

GAMMA_KEY = "credit.gamma_traj"


class Optima:
    """pass@1, pass@2, … of a config's probe."""

    def __init__(self, config: Config) -> None:
        self._problem = find(str(GAMES[config.env.name].rules))(), config.trial.attempts
        self.best, self.myopic = probes.best(*self._problem), probes.myopic(*self._problem)
        self.turning_point = probes.turning_point(*self._problem)

    def at(self, gamma: float) -> np.ndarray:
        return probes.best(*self._problem, gamma)


def by_gamma(results: Sequence[Result]) -> dict[float, Result]:
    return {r.arm.train[GAMMA_KEY]: r for r in results if GAMMA_KEY in r.arm.train}


def markdown(results: Sequence[Result], optima: Optima) -> str:
    """How much of the gap between the optima each arm closes, and where the policy turns."""
    last, (low, high) = f"pass@{len(optima.best)}", (optima.myopic[-1], optima.best[-1])
    if optima.turning_point is None or high == low:
        return (
            f"\nWith so few attempts, or so many, both optima have a {last} of {100 * low:.1f}.\n"
        )
    rows = [["agent", last, "gap closed", "least and most", "the solver's, at that gamma_traj"]]
    rows += [[name, f"{100 * x:.1f}", "", "", ""] for name, x in (("best", high), ("myopic", low))]
    for result in results:
        closed = [100 * (value - low) / (high - low) for value in result.values(last)]
        gamma = result.arm.train.get(GAMMA_KEY)
        mean, span = statistics.mean(closed), f"{min(closed):.0f}, {max(closed):.0f}"
        solved = "" if gamma is None else f"{100 * optima.at(gamma)[-1]:.1f}"
        rows.append([result.label, tables.cell(result, last), f"{mean:.0f}", span, solved])
    note = "The gap is that from the myopic optimum to the best, and closed is in percent of it."
    return f"\n{tables.table(rows)}\n{note} {_turn(by_gamma(results), optima, last)}\n"


def draw(axes: Any, results: Sequence[Result], optima: Optima) -> None:
    """The last pass@k over gamma_traj, with a point for each seed."""
    last, gammas = f"pass@{len(optima.best)}", np.linspace(0, 1, 201)
    axes.plot(gammas, [100 * optima.at(g)[-1] for g in gammas], "k--", label="solver")
    learned = {gamma: 100 * np.array(r.values(last)) for gamma, r in by_gamma(results).items()}
    axes.plot(list(learned), [values.mean() for values in learned.values()], "C0", label="lamer")
    for gamma, values in learned.items():
        axes.plot([gamma] * len(values), values, "C0o", markersize=3)
    axes.set(xlabel="gamma_traj", ylabel=f"{last}, %")
    axes.legend(frameon=False, loc="lower right")


def _turn(results: dict[float, Result], optima: Optima, last: str) -> str:
    """A policy looks if it is nearer to the solver's first that does than to the myopic one."""
    assert optima.turning_point is not None
    middle = (optima.myopic[-1] + optima.at(optima.turning_point)[-1]) / 2
    looking = {
        gamma: [v > middle for v in result.values(last)] for gamma, result in results.items()
    }
    seeds = ", ".join(f"{sum(each)} of {len(each)} at {g:g}" for g, each in looking.items())
    return (
        f"The solver turns from guessing to looking at gamma_traj {optima.turning_point:.3f}. "
        f"Seeds that look, with {last} above {100 * middle:.1f}: {seeds or 'lamer was not run'}."
    )
