"""Returns and advantages, against their equations and values worked out on paper."""

import random
import statistics

import jax
import numpy as np
import pytest
import scipy.stats

from lamer_jax.config import CreditConfig
from lamer_jax.learn.advantages import advantages, step_returns, value_targets
from lamer_jax.learn.returns import returns
from tests.helpers.batches import batch, step

ESTIMATORS = [("gigpo", False), ("gigpo", True), ("grpo", False), ("rloo", False)]
compiled = jax.jit(advantages, static_argnums=1)


@pytest.mark.parametrize(("rule", "first"), [("paper", 6.0), ("release", 0.95**6 * 6)])
def test_seven_failed_turns_and_then_a_win(rule, first):
    trials = batch([[[step()] * 7 + [step(1, reflection=True), step(1, reward=10)]]])
    trial = (x[0, 0] for x in (trials.reward, trials.attempt, trials.reflection))
    values = returns(*trial, CreditConfig(rule=rule))
    np.testing.assert_allclose(values[np.array([0, 6, 7, 8])], [first, 6, 10, 10], rtol=1e-6)


def test_the_default_rule_worked_out_on_paper():
    """Two trials of one task: one wins its second attempt in two turns, and one its first at once.

    Returns:  0.6 x 9.5, 9.5 for the reflection, 9.5, 10; and 10.
    Scores:   6, 10 - 0.5 for the invalid reflection, 10, 10; and 10. Their mean is 9.1.
    The first turns of all three attempts share an anchor, and their mean return is 8.4.
    """
    reflection = step(1, reflection=True, valid=False, anchor=0)
    slow = [step(anchor=1), reflection, step(1, anchor=1), step(1, reward=10, anchor=2)]
    trials = batch([[slow, [step(reward=10, anchor=1)]]])
    values = step_returns(trials, CreditConfig())[trials.live]
    np.testing.assert_allclose(values, [5.7, 9.5, 9.5, 10, 10], rtol=1e-6)
    expected = [-3.1 - 2.7, 0.4, 0.9 + 1.1, 0.9, 0.9 + 1.6]
    np.testing.assert_allclose(compiled(trials, CreditConfig())[trials.live], expected, atol=1e-5)


def test_a_shared_first_attempt_is_compared_with_other_tasks_and_its_branches_with_each_other():
    """Task 1's first attempt fails, and one of two branches wins. Task 2's is won at once.

    The first attempts' mean returns are 0.6 x 5 = 3 and 10, so their scores are -3.5 and 3.5 from
    the mean. Their anchors differ. The branches' scores and returns are 5 from theirs.
    """
    failed, won = step(anchor=1, shared=True), step(reward=10, anchor=2, shared=True)
    branches = [[failed, step(1, reflection=True), step(1, reward, anchor=1)] for reward in (10, 0)]
    trials = batch([branches, [[won], [won]]])
    expected = [-3.5, 10, 10, -3.5, -10, -10, 3.5, 3.5]
    np.testing.assert_allclose(compiled(trials, CreditConfig())[trials.live], expected, atol=1e-5)
    rloo = compiled(trials, CreditConfig(estimator="rloo"))
    np.testing.assert_allclose(rloo[:, :, 0], [[-7, -7], [7, 7]], atol=1e-5)
    targets = np.array([3, 10, 10, 0, 0, 10])  # PPO counts each first attempt once.
    whitened = (targets - targets.mean()) / targets.std(ddof=1)
    ppo = compiled(trials, CreditConfig(estimator="ppo"))[trials.live]
    np.testing.assert_allclose(ppo, whitened[[0, 1, 2, 0, 3, 4, 5, 5]], atol=1e-5)


def random_trial(rng):
    steps = []
    for attempt in range(rng.randint(1, 3)):
        if attempt:
            steps.append(step(attempt, reflection=True, valid=rng.random() < 0.7, anchor=99))
        for _ in range(rng.randint(1, 4)):
            reward = rng.uniform(-1, 10)
            steps.append(step(attempt, reward, valid=rng.random() < 0.7, anchor=rng.randrange(12)))
    return steps


def paper_advantages(group, config):
    """The equations, term by term."""
    rows = []
    for trial in group:
        rewards = [
            [s["reward"] for s in trial if s["attempt"] == n and not s["reflection"]]
            for n in range(trial[-1]["attempt"] + 1)
        ]
        g = [
            [sum(config.gamma_step**k * x for k, x in enumerate(r[t:])) for t in range(len(r))]
            for r in rewards
        ]
        for i, s in enumerate(trial):
            n, p = s["attempt"], config.invalid_penalty * (not s["valid"])
            t = sum(x["attempt"] == n and not x["reflection"] for x in trial[:i])
            later = [(config.gamma_traj ** (m - n), m) for m in range(n + 1, len(g))]
            score = sum(rewards[n]) + sum(w * sum(rewards[m]) for w, m in later)
            value = g[n][t] + sum(w * g[m][0] for w, m in later)
            rows.append((score - p, value - p, s["anchor"][0]))

    def centred(x, peers, divide):
        spread = statistics.stdev(peers) + 1e-6 if divide and len(peers) > 1 else 1
        return (x - statistics.mean(peers)) / spread

    all_scores, k = [row[0] for row in rows], len(rows)
    for score, value, anchor in rows:
        if config.estimator == "grpo":
            yield centred(score, all_scores, True)
        elif config.estimator == "rloo":
            yield score - (sum(all_scores) - score) / (k - 1)
        else:
            peers = [row[1] for row in rows if row[2] == anchor]
            step_term = centred(value, peers, config.divide_by_std)
            yield centred(score, all_scores, config.divide_by_std) + config.step_weight * step_term


@pytest.mark.parametrize(("estimator", "divide"), ESTIMATORS)
@pytest.mark.parametrize("gamma_traj", [0.0, 0.6])
def test_the_paper_rule_follows_its_equations(estimator, divide, gamma_traj):
    rng = random.Random(0)
    tasks = [[random_trial(rng) for _ in range(4)] for _ in range(8)]
    config = CreditConfig(
        estimator=estimator, divide_by_std=divide, gamma_traj=gamma_traj, step_weight=0.5
    )
    trials = batch(tasks)
    ours = np.asarray(compiled(trials, config))
    expected = [a for group in tasks for a in paper_advantages(group, config)]
    np.testing.assert_allclose(ours[trials.live], expected, atol=1e-4)
    assert not ours[~trials.live].any()


@pytest.mark.parametrize(("estimator", "divide"), ESTIMATORS)
def test_tied_and_single_scores_give_exactly_zero(estimator, divide):
    rewards = [-0.1, 0.9, -0.1, -1.1, 0.7, 10.9]
    orders = [random.Random(seed).sample(rewards, 6) for seed in range(24)]
    assert len({sum(map(np.float32, order)) for order in orders}) > 1
    reordered = [
        [step(reward=r, anchor=6 * i + t) for t, r in enumerate(order)]
        for i, order in enumerate(orders)
    ]
    trials = batch([[[step(reward=10.9)]] * 24, [[step(reward=10)]], reordered])
    config = CreditConfig(estimator=estimator, divide_by_std=divide)
    assert not np.asarray(compiled(trials, config)).any()


def test_mage_pays_each_attempt_its_improvement():
    rng = random.Random(1)
    tasks = [[random_trial(rng) for _ in range(4)] for _ in range(8)]
    ours, trials = compiled(batch(tasks), CreditConfig(attempt_reward="improvement")), batch(tasks)
    for trial in (trial for group in tasks for trial in group):
        attempts = [
            [s for s in trial if s["attempt"] == n] for n in range(trial[-1]["attempt"] + 1)
        ]
        sums = [sum(s["reward"] for s in steps) for steps in attempts]
        for steps, before in zip(attempts[1:], sums, strict=False):
            steps[-1]["reward"] -= before
    expected = [a for group in tasks for a in paper_advantages(group, CreditConfig())]
    np.testing.assert_allclose(ours[trials.live], expected, atol=1e-4)


def valued(seed):
    rng = random.Random(seed)
    tasks = [[random_trial(rng) for _ in range(4)] for _ in range(8)]
    trials = batch(tasks)
    value = np.random.default_rng(seed).normal(3, 2, trials.live.shape) * trials.live
    return tasks, trials._replace(value=value.astype(np.float32))


@pytest.mark.parametrize("lam", [0.0, 0.8, 1.0])
def test_ppo_under_the_release_rule_is_textbook_gae(lam):
    (tasks, trials), expected = valued(2), []
    for task, number in np.ndindex(8, 4):
        trial, values, gae = tasks[task][number], trials.value[task, number].tolist(), [0]
        for t, s in reversed(list(enumerate(trial))):
            ends = t + 1 == len(trial) or trial[t + 1]["attempt"] != s["attempt"]
            gamma = 1 if s["reflection"] else 0.6 if ends else 0.95
            gae.insert(0, s["reward"] + gamma * values[t + 1] - values[t] + gamma * lam * gae[0])
        expected += [a - 0.5 * (not s["valid"]) for a, s in zip(gae, trial, strict=False)]
    ours = compiled(trials, CreditConfig(estimator="ppo", rule="release", gae_lambda=lam))
    np.testing.assert_allclose(ours[trials.live], scipy.stats.zscore(expected, ddof=1), atol=1e-4)
    assert not ours[~trials.live].any()


@pytest.mark.parametrize("rule", ["paper", "release"])
def test_gae_gives_the_returns_at_lambda_1_and_for_a_perfect_critic(rule):
    (_, trials), config = valued(3), CreditConfig(rule=rule)
    each = jax.vmap(jax.vmap(lambda *trial: returns(*trial, config)))
    true = each(trials.reward, trials.attempt, trials.reflection) * trials.live
    for lam, value in ((1.0, trials.value), (0.3, true)):
        target = value_targets(
            trials._replace(value=value), CreditConfig(rule=rule, gae_lambda=lam)
        )
        np.testing.assert_allclose(target[trials.live], true[trials.live], atol=1e-4)
