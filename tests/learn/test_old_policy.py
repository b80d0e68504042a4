"""The ratio is 1 until a weight has moved, however the sampler has rounded."""

import jax
import numpy as np
import pytest

from lamer_jax import Run, load_config
from lamer_jax.algorithm.build import assemble
from lamer_jax.config import LossConfig, SamplingConfig
from lamer_jax.learn.old_policy import feels_rounding, with_policy_hash
from tests.helpers.algorithms import (
    batch_at,
    first_params,
    state_of,
)

SMALL = {"train.tasks": 2, "train.trials_per_task": 4, "trial.turns": 3, "env.reward": "shaped"}
SMALL |= {"train.minibatch_trials": 4, "eval.every": None, "log.report": False}
slow = pytest.mark.slow


def learned(settings):
    """Returns the metrics of a batch as it was sampled, and with its log-probabilities spoiled."""
    algorithm = assemble(load_config("minesweeper_tiny", SMALL | settings))
    trials = batch_at(algorithm, first_params(algorithm), 1)
    noise = jax.random.normal(jax.random.key(0), trials.log_probs.shape)
    advantage = jax.random.normal(jax.random.key(1), trials.reward.shape)
    results = []
    for log_probs in (trials.log_probs, trials.log_probs + noise):
        state = state_of(algorithm, first_params(algorithm))
        batch = trials._replace(log_probs=log_probs)
        mark = jax.jit(with_policy_hash, static_argnums=2)  # as if it had been sampled so
        marked = mark(state.params, batch, algorithm.model.hardware.kernels)
        batch = batch._replace(policy_hash=marked.policy_hash)
        results.append(algorithm.update(state, batch, advantage)[1])
    return jax.device_get(results)


@pytest.mark.parametrize(
    "settings",
    [
        {"loss.function": "gspo", "model.dtype": "bfloat16", "train.minibatch_trials": 8},
        {"loss.function": "clip", "optim.learning_rate": 0},
        pytest.param({"loss.function": "cispo", "train.minibatch_trials": 8}, marks=slow),
        pytest.param({"sampling.top_k": 3, "train.minibatch_trials": 8}, marks=slow),
    ],
)
def test_nothing_is_clipped_before_a_weight_has_moved(settings):
    sampled, spoiled = learned(settings)
    assert sampled["clip_fraction"] == spoiled["clip_fraction"] == 0
    assert sampled["grad_norm"] == spoiled["grad_norm"] > 0
    assert sampled["logprob_gap"] < 0.05 and spoiled["logprob_gap"] > 0.5


@pytest.mark.parametrize(
    "settings",
    [
        {"sampling.top_p": 0.9, "train.epochs": 2},
        pytest.param(
            {"loss.function": "gspo", "model.dtype": "bfloat16"}, marks=[slow, pytest.mark.ci]
        ),
    ],
)
def test_later_minibatches_of_a_sensitive_loss_do_not_read_the_sampler(settings):
    sampled, spoiled = learned(settings | {"optim.learning_rate": 1e-7})
    assert sampled["loss"] == spoiled["loss"] and sampled["grad_norm"] == spoiled["grad_norm"]
    assert sampled["clip_fraction"] < 0.1 and spoiled["logprob_gap"] > 0.5


@slow
def test_the_pass_gives_the_samplers_results_where_those_are_exact():
    """A top-k that keeps every token changes nothing, but that it calls for the pass."""
    settings = {"train.epochs": 2, "optim.learning_rate": 0.01}
    with_pass, without = learned(settings | {"sampling.top_k": 10_000})[0], learned(settings)[0]
    assert without["clip_fraction"] > 0
    for name in ("loss", "grad_norm", "clip_fraction"):
        np.testing.assert_allclose(with_pass[name], without[name], rtol=1e-3)


def test_only_a_sensitive_loss_pays_for_a_pass():
    gspo, whole = LossConfig(function="gspo"), SamplingConfig()
    assert feels_rounding(gspo, whole, "bfloat16") and not feels_rounding(gspo, whole, "float32")
    assert feels_rounding(LossConfig(), SamplingConfig(top_p=0.9), "float32")
    for name in ("clip", "cispo"):
        assert not feels_rounding(LossConfig(function=name), whole, "bfloat16")


def test_a_batch_of_older_weights_keeps_the_samplers_ratio():
    settings = SMALL | {"loss.function": "gspo", "train.minibatch_trials": 8}
    with Run(load_config("minesweeper_tiny", settings), progress=False) as run:
        trials = jax.tree.map(jax.numpy.copy, run.rollout())
        advantage = np.random.default_rng(0).normal(size=trials.reward.shape)
        fresh, stale = (run.update(trials, advantage)["train/clip_fraction"] for _ in range(2))
    assert fresh == 0 and stale > 0.3
