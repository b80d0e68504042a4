"""That a 95% interval covers the truth about 95% of the time, by simulation."""

import numpy as np
import pytest
import scipy.stats

from lamer_jax.evaluation.intervals import Outcomes, difference, interval
from lamer_jax.studies import tables
from lamer_jax.studies.arms import Arm


@pytest.mark.parametrize(("wins", "trials"), [(0, 16), (1, 1), (5, 16), (600, 1024), (9, 9)])
def test_one_trial_a_task_gives_wilsons_interval(wins, trials):
    expected = scipy.stats.binomtest(wins, trials).proportion_ci(method="wilson")
    won = np.arange(trials) < wins
    assert interval(won, np.ones(trials, int)) == pytest.approx(tuple(expected), abs=1e-6)
    # Copies of a trial tell nothing new.
    assert interval(8 * won, np.full(trials, 8)) == pytest.approx(tuple(expected), abs=1e-6)


@pytest.mark.parametrize(
    ("tasks", "trials", "shape"),
    [
        (279, 2048, (0.6, 0.4)),
        (100, 1600, (0.3, 0.7)),
        (128, 128, (1, 9)),
        (24, 1024, (0.4, 0.6)),
        (13, 128, (1, 2)),
        (24, 1024, (0.02, 0.4)),  # A few tasks are easy, and the rest next to impossible.
        (3, 2048, (2, 6)),
    ],
)
def test_the_interval_covers_the_truth_when_tasks_come_again_and_again(tasks, trials, shape):
    rng, truth, covered = np.random.default_rng(0), shape[0] / sum(shape), []
    for _ in range(2000):
        chances, drawn = rng.beta(*shape, tasks), rng.integers(tasks, size=trials)
        outcomes = Outcomes.of(drawn, rng.random((trials, 1)) < chances[drawn, None])
        low, high = interval(outcomes.wins[:, 0], outcomes.trials)
        covered.append(low <= truth <= high)
    print(f"{tasks} tasks, {trials} trials: {np.mean(covered):.3f}")
    # Where the tasks may all have missed a kind, it has to allow for that, and so covers more.
    assert 0.935 < np.mean(covered) <= (0.965 if tasks > 3 and shape[0] > 0.1 else 1)


def test_the_interval_is_that_of_a_bootstrap_over_tasks():
    rng = np.random.default_rng(0)
    trials = rng.integers(1, 15, 279)
    wins = rng.binomial(trials, rng.beta(0.6, 0.4, 279))
    again = rng.integers(279, size=(8000, 279))
    expected = np.quantile(wins[again].sum(1) / trials[again].sum(1), [0.025, 0.975])
    assert interval(wins, trials) == pytest.approx(expected, abs=0.003)


def test_one_lucky_win_does_not_narrow_the_interval():
    trials, wins = np.full(24, 43), np.eye(24, dtype=int)[0]
    assert interval(wins, trials)[1] == pytest.approx(interval(0 * wins, trials)[1])
    assert interval(trials - wins, trials)[0] == pytest.approx(24 / (24 + 1.96**2), abs=1e-4)


def test_a_single_task_says_next_to_nothing_about_others():
    low, high = interval(np.array([1657]), np.array([2048]))
    assert low < 0.2 and high > 0.98


@pytest.mark.parametrize(
    ("seeds", "by_seed", "by_task"),
    [(1, 0, 0.1), (3, 0.03, 0.1), (3, 0, 0.1), (2, 0.05, 0), (5, 0.02, 0.05)],
)
def test_a_difference_covers_the_truth_over_tasks_and_seeds(seeds, by_seed, by_task):
    rng, covered, trials = np.random.default_rng(0), [], np.full(200, 8)

    def side(chances):
        return [Outcomes(np.arange(200), trials, rng.binomial(8, row)[:, None]) for row in chances]

    for _ in range(1000):
        base = rng.uniform(0.3, 0.6, 200) + np.zeros((seeds, 1))
        gain = 0.05 + rng.uniform(-1.7, 1.7, 200) * by_task + rng.normal(0, by_seed, (seeds, 1))
        _, low, high = difference(side((base + gain).clip(0, 1)), side(base), 1)
        covered.append(low <= 0.05 <= high)
    print(f"{seeds} seeds, spread {by_seed} by seed and {by_task} by task: {np.mean(covered):.3f}")
    assert 0.93 < np.mean(covered) < 0.999


def test_a_difference_worked_out_on_paper():
    def result(agent, tasks, wins):
        outcomes = Outcomes(np.array(tasks), np.full(len(tasks), 10), np.array(wins)[:, None])
        return tables.Result(Arm(agent), {0: [{"eval/pass@1": 0}]}, (outcomes,))

    # Task 4 is not shared. The others differ by 0.1, 0.2 and 0.3: t is 4.303, and s is 0.1.
    ours, theirs = result("a", [1, 2, 3, 4], [1, 6, 10, 0]), result("b", [1, 2, 3], [0, 4, 7])
    released = theirs._replace(arm=Arm("c"), outcomes=(None,))
    assert tables.differences([ours, theirs, released]).splitlines()[3:5] == [
        "| a − b | +20.0 [-4.8, +44.8] | +20.0 [-4.8, +44.8] |",
        "| a − c |  |  |",
    ]
