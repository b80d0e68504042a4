"""Returns, advantages and the policy loss against recordings of the authors' code."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lamer_jax.config import CreditConfig, LossConfig
from lamer_jax.learn.advantages import advantages
from lamer_jax.learn.loss import clipped_policy_loss
from lamer_jax.learn.returns import returns, scores
from tests.helpers.batches import batch, step


@pytest.fixture(scope="module")
def recorded(recordings):
    data = json.loads((recordings / "credit_and_advantages.json").read_text("utf-8-sig"))
    assert data["batches"] and data["policy_loss_cases"]
    return data


def load(case, **settings):
    """Returns the trials, the config and the recorded steps, in the order of `trials.live`."""
    tasks, anchors = {}, {}
    for trial in case["trials"]:
        tasks.setdefault(trial["task"], []).append(trial["steps"])

    def convert(s):
        reflection = s["phase"] == "reflect"
        anchor = anchors.setdefault(s["anchor"], len(anchors))
        reward = 0 if reflection else s["reward"]
        return step(s["attempt"], reward, reflection, s["action_valid"], anchor)

    trials = batch([[list(map(convert, trial)) for trial in task] for task in tasks.values()])
    params = case["params"]
    config = CreditConfig(
        gamma_step=params["step_gamma"],
        gamma_traj=params["traj_gamma"],
        invalid_penalty=params["invalid_action_penalty"],
        step_weight=params["step_advantage_weight"],
        **settings,
    )
    return trials, config, [s for task in tasks.values() for trial in task for s in trial]


def per_step(credit, trials, config):
    each = jax.vmap(jax.vmap(lambda *arrays: credit(*arrays, config)))
    return np.asarray(jax.jit(each)(trials.reward, trials.attempt, trials.reflection))[trials.live]


def test_release_returns_and_scores(recorded):
    for case in recorded["batches"]:
        trials, config, steps = load(case, rule="release")
        for credit, name in ((returns, "step_return"), (scores, "episode_reward")):
            expected = [s["out"][name] for s in steps]
            np.testing.assert_allclose(per_step(credit, trials, config), expected, atol=1e-4)


def test_paper_returns(recorded):
    for case in recorded["batches"]:
        trials, config, steps = load(case, rule="paper")
        # A reflection has the return of the turn after it.
        expected = [steps[i + (s["phase"] == "reflect")] for i, s in enumerate(steps)]
        expected = [s["paper_formula_return"] for s in expected]
        np.testing.assert_allclose(per_step(returns, trials, config), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gigpo_mean_norm", {"estimator": "gigpo"}),
        ("gigpo_mean_std_norm", {"estimator": "gigpo", "divide_by_std": True}),
        ("grpo", {"estimator": "grpo"}),
        ("rloo", {"estimator": "rloo"}),
    ],
)
def test_advantages(recorded, name, settings):
    for case in recorded["batches"]:
        trials, config, steps = load(case, rule="release", **settings)
        ours = np.asarray(jax.jit(advantages, static_argnums=1)(trials, config))[trials.live]
        expected = [s["out"][name] for s in steps]
        np.testing.assert_allclose(ours, expected, atol=1e-4, err_msg=case["name"])


def mean_loss(log_probs, case):
    config = LossConfig(
        clip_low=case["clip_low"], clip_high=case["clip_high"], dual_clip=case["dual_clip_c"]
    )
    old, advantage, mask = (jnp.array(case[k]) for k in ("old_log_probs", "advantages", "mask"))
    loss, metrics = clipped_policy_loss(log_probs - old, advantage, config)
    terms = loss, metrics["clip_fraction"], metrics["dual_clip_fraction"]
    loss, *fractions = ((term * mask).sum() / mask.sum() for term in terms)
    return loss, fractions


def test_policy_loss_and_its_gradient(recorded):
    for case in recorded["policy_loss_cases"]:
        both = jax.value_and_grad(mean_loss, has_aux=True)
        (loss, fractions), grad = both(jnp.array(case["log_probs"]), case)
        expected = [case["out"][k] for k in ("loss", "clip_fraction", "dual_clip_fraction")]
        np.testing.assert_allclose([loss, *fractions], expected, atol=1e-4)
        np.testing.assert_allclose(grad, case["out"]["loss_gradient_wrt_log_probs"], atol=1e-4)
