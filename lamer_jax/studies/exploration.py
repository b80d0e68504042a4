"""The study `exploration`: learned policies on a probe, beside its exact optima."""

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from envs_jax import probes
from lamer_jax.config import Config
from lamer_jax.studies import tables
from lamer_jax.studies.tables import Result
from lamer_jax.tasks.probes import probe_of

GAMMA_KEY = "credit.gamma_traj"


class Optima:
    """The exact optima of a config's probe.

    `best` and `myopic` are float[attempts]: the pass@1, pass@2, … of the best and of the myopic
    policy. `turning_point` is the `gamma_traj` at which the solver turns from guessing to looking,
    or None if it never does.
    """

    def __init__(self, config: Config) -> None:
        self._probe = probe_of(config.env)
        self._attempts = config.trial.attempts
        self.best = probes.best(self._probe, self._attempts)
        self.myopic = probes.myopic(self._probe, self._attempts)
        self.turning_point = probes.turning_point(self._probe, self._attempts)

    def at(self, gamma: float) -> np.ndarray:
        """Returns float[attempts]: each pass@k of the optimal policy for that `gamma_traj`."""
        return probes.best(self._probe, self._attempts, gamma)


def by_gamma(results: Sequence[Result]) -> dict[float, Result]:
    """Returns the results of the arms that set `gamma_traj`, by its value."""
    return {r.arm.train[GAMMA_KEY]: r for r in results if GAMMA_KEY in r.arm.train}


def markdown(results: Sequence[Result], optima: Optima) -> str:
    """Returns the table and the note of `gap_closed` as Markdown."""
    rows, note = gap_closed(results, optima)
    if not rows:
        return f"\n{note}\n"
    return f"\n{tables.table(rows)}\n{note}\n"


def gap_closed(results: Sequence[Result], optima: Optima) -> tuple[list[list[str]], str]:
    """Returns a table of how much of the gap between the optima each arm closes, and a note.

    The note says where the policy turns from guessing to looking. The table is empty if the two
    optima are equal.
    """
    last = f"pass@{len(optima.best)}"
    myopic = optima.myopic[-1]
    best = optima.best[-1]
    if optima.turning_point is None or best == myopic:
        return [], f"With this number of attempts, both optima have a {last} of {100 * myopic:.1f}."
    rows = [
        ["agent", last, "gap closed", "least and most", "the solver's, at that gamma_traj"],
        ["best", f"{100 * best:.1f}", "", "", ""],
        ["myopic", f"{100 * myopic:.1f}", "", "", ""],
    ]
    for result in results:
        closed = [100 * (value - myopic) / (best - myopic) for value in result.values(last)]
        mean = statistics.mean(closed)
        span = f"{min(closed):.0f}, {max(closed):.0f}"
        gamma = result.arm.train.get(GAMMA_KEY)
        solved = "" if gamma is None else f"{100 * optima.at(gamma)[-1]:.1f}"
        rows.append([result.label, tables.cell(result, last), f"{mean:.0f}", span, solved])
    note = (
        "The best policy maximizes the reward of the whole trial, and the myopic policy plays "
        "each attempt"
        "as if it were the last. An arm closes 0% of the gap if it scores like the myopic policy, "
        "and 100% if it scores like the best."
    )
    turning_note = _turning_note(by_gamma(results), optima, last)
    return rows, f"{note} {turning_note}"


def draw(axes: Any, results: Sequence[Result], optima: Optima) -> None:
    """Plots the last pass@k over `gamma_traj`, with a point for each seed."""
    last = f"pass@{len(optima.best)}"
    gammas = np.linspace(0, 1, 201)
    axes.plot(gammas, [100 * optima.at(g)[-1] for g in gammas], "k--", label="solver")
    learned = {gamma: 100 * np.array(r.values(last)) for gamma, r in by_gamma(results).items()}
    axes.plot(list(learned), [values.mean() for values in learned.values()], "C0", label="lamer")
    for gamma, values in learned.items():
        axes.plot([gamma] * len(values), values, "C0o", markersize=3)
    axes.set(xlabel="gamma_traj", ylabel=f"{last}, %")
    axes.legend(frameon=False, loc="lower right")


def _turning_note(results: dict[float, Result], optima: Optima, last: str) -> str:
    """Returns a note on where the solver starts to look, and on how many seeds look.

    A seed counts as looking if its score is nearer to that of the solver's first policy that looks
    than to that of the myopic policy.
    """
    assert optima.turning_point is not None
    middle = (optima.myopic[-1] + optima.at(optima.turning_point)[-1]) / 2
    counts = []
    for gamma, result in results.items():
        looks = [value > middle for value in result.values(last)]
        counts.append(f"{sum(looks)} of {len(looks)} at {gamma:g}")
    seeds = ", ".join(counts)
    return (
        f"The solver turns from guessing to looking at gamma_traj {optima.turning_point:.3f}. "
        f"Seeds that look, with {last} above {100 * middle:.1f}: {seeds or 'lamer was not run'}."
    )
