"""The signalling bonus, against the gradient of the objective that it stands for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lamer_jax import LamerError, load_config, train
from lamer_jax.config import CreditConfig
from lamer_jax.learn.advantages import advantages
from lamer_jax.learn.signalling import signalling
from lamer_jax.tools.evaluate import evaluate
from tests.helpers.batches import batch, step


def reflections(counts):
    """One trial for each count of [prompts, remarks], from the policy that has those shares."""
    prompt, remark = np.nonzero(np.ones_like(counts))
    prompt, remark = np.repeat(prompt, counts.ravel()), np.repeat(remark, counts.ravel())
    policy = counts / counts.sum(1, keepdims=True)
    trials = batch([[[step(), step(1, reflection=True)]] * len(prompt)], padding=1)

    def at_reflection(values, dtype):
        table = np.zeros((*trials.reward.shape, *np.shape(values)[1:]), dtype)
        table[0, :, 1] = values
        return jnp.asarray(table)

    trials = trials._replace(
        # The reply follows the prompt, and what lies past a reply's end is not 0.
        tokens=at_reflection(np.stack([prompt, remark], -1), np.int32),
        prompt_length=at_reflection(np.ones_like(prompt), np.int32),
        log_probs=at_reflection(np.stack([np.log(policy[prompt, remark]), remark], -1), np.float32),
        entropy=at_reflection(-(policy * np.log(policy)).sum(1)[prompt], np.float32),
        remark_hash=at_reflection(remark + 1, np.uint32),
    )
    return trials, prompt, remark, jnp.log(policy)


def entropy(probabilities):
    return -(probabilities * jnp.log(probabilities)).sum(-1)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("target", [0.5, -2.0])
def test_the_policy_gradient_is_that_of_the_objective_with_all_prompts_alike(seed, target):
    """Far above the target entropy, the objective is the mutual information."""
    random = np.random.default_rng(seed)
    counts = random.permuted(np.tile([1, 2, 4, 9], (3, 1)), axis=1) * np.array([[1], [2], [7]])
    counts[0] = [13, 1, 1, 1]
    trials, prompt, remark, logits = reflections(counts)
    bonus = jax.jit(signalling)(trials, target)[0, :, 1]

    def sampled(logits):
        return (bonus * jax.nn.log_softmax(logits)[prompt, remark]).mean()

    def objective(logits):
        policy = jax.nn.softmax(logits)
        cost = entropy(policy) if target < 0 else (entropy(policy) - target) ** 2 / 4
        return entropy(policy.mean(0)) - cost.mean()

    expected = jax.grad(objective)(logits)
    assert abs(expected).max() > 0.01
    np.testing.assert_allclose(jax.grad(sampled)(logits), expected, atol=1e-5)


def test_only_valid_reflections_get_the_bonus_and_it_adds_to_the_estimators_advantage():
    trials, *_ = reflections(np.array([[3, 1], [1, 1]]))
    trials = trials._replace(
        valid=trials.valid.at[0, 0, 1].set(False), reward=trials.reward.at[0, 2, 0].set(10)
    )
    plain = advantages(trials, CreditConfig())
    added = advantages(trials, CreditConfig(signalling_bonus=3, signalling_entropy=0.2)) - plain
    np.testing.assert_allclose(added, 3 * signalling(trials, 0.2), atol=1e-5)
    np.testing.assert_array_equal(added != 0, trials.reflection & trials.valid)
    no_reflections = trials._replace(reflection=jnp.zeros_like(trials.reflection))
    np.testing.assert_array_equal(signalling(no_reflections, 0.2), 0)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"credit.signalling_bonus": 1, "trial.memory": "trajectories"}, "writes no reflections"),
        ({"credit.signalling_entropy": 1}, "signalling_bonus is null"),
    ],
)
def test_a_key_of_the_bonus_that_has_no_effect_is_refused(settings, reason):
    with pytest.raises(LamerError, match=reason):
        load_config("signpost_tiny", settings)


@pytest.mark.slow
@pytest.mark.heavy
def test_the_agent_invents_reflections_that_name_the_door(tmp_path):
    """Guessing wins half of the trials, and so does an agent whose reflections mean nothing."""
    config = load_config("signpost_reflect")
    assert train(config, tmp_path, progress=False)[-1]["eval/pass@3"] > 0.9
    swapped = load_config("signpost_reflect", {"eval.memory": "swapped"})
    assert evaluate(swapped, tmp_path, progress=False)["eval/pass@3"] < 0.5
