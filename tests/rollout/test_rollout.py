"""The compiled trial, with a model."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformers
from flax import nnx

from envs_jax.minesweeper import CLOSED
from lamer_jax import load_config
from lamer_jax.algorithm.build import assemble
from lamer_jax.config import SamplingConfig
from lamer_jax.model.attention import Kernels
from lamer_jax.model.decoder import Decoder
from lamer_jax.rollout import metrics
from lamer_jax.rollout.loop import rollout
from lamer_jax.rollout.policy import draw, log_policy
from lamer_jax.rollout.sizes import RolloutSizes
from tests.helpers import plain
from tests.helpers.algorithms import (
    batch_at,
    first_params,
    only_env,
)
from tests.helpers.small_model import english_config

TASK_KEYS = jax.random.split(jax.random.key(0), 3)
TRIAL_KEYS = jax.random.split(jax.random.key(1), (3, 3))


def play(algorithm, model, sizes=None):
    program = functools.partial(
        rollout,
        dialogue=only_env(algorithm).dialogue,
        split="train",
        sampling=algorithm.config.sampling,
        sizes=sizes or only_env(algorithm).sizes.training,
        hardware=algorithm.model.hardware,
    )
    return jax.device_get(jax.jit(program)(model, TASK_KEYS, TRIAL_KEYS)[0])


def replies(trials):
    for where in zip(*trials.live.nonzero(), strict=True):
        start = trials.prompt_length[where]
        yield where, trials.tokens[where][start : start + trials.reply_length[where]].tolist()


@pytest.fixture(scope="module", params=["small", pytest.param("smol", marks=pytest.mark.slow)])
def played(request, small_folder, smol_name):
    model_name = small_folder if request.param == "small" else smol_name
    algorithm = assemble(english_config(model_name, {"env.reward": "shaped", "env.mines": 1}))
    arch = dataclasses.replace(algorithm.model.arch, layers=1, width=16, mlp=16, head_size=4)
    model = Decoder(arch, nnx.Rngs(0))
    return algorithm, model, play(algorithm, model)


def test_the_record_is_what_plain_python_makes_of_the_replies(played):
    algorithm, _, trials = played
    config, dialogue = algorithm.config, only_env(algorithm).dialogue
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.model.name)
    texts, anchors, wins = (tokenizer.decode(ids) for _, ids in replies(trials)), set(), []
    for task, trial in np.ndindex(3, 3):
        start = plain.Board.of(dialogue.text.game.reset(TASK_KEYS[task]))
        steps = plain.play(config, dialogue.text.wording, start, lambda _: next(texts))
        assert trials.live[task, trial].sum() == len(steps)
        wins.append(steps[-1].attempt if steps[-1].won else 3)
        for i, step in enumerate(steps):
            ours = trials._make(field[task, trial, i] for field in trials)
            prompt = tokenizer.decode(ours.tokens[: ours.prompt_length])
            assert prompt == plain.chat(tokenizer, step.message)
            assert (ours.attempt, ours.reflection) == (step.attempt, step.reflection)
            assert ours.valid and step.valid and ours.won == step.won
            assert ours.reward == pytest.approx(step.reward) and step.reward != -1
            anchors.add((tuple(ours.anchor), step.reflection or step.board.text()))
    assert len(anchors) == len({a for a, _ in anchors}) == len({seen for _, seen in anchors})
    assert trials.reflection.any() and trials.won.any()
    summary = metrics.summarise(metrics.totals(trials, 3))
    assert [summary[f"pass@{k}"] for k in (1, 2, 3)] == [
        np.mean(np.less(wins, k)) for k in (1, 2, 3)
    ]


@pytest.mark.slow
def test_the_turn_entropy_of_a_uniform_policy_is_the_log_of_the_closed_cells():
    algorithm = assemble(load_config("minesweeper_tiny"))
    trials = play(algorithm, jax.tree.map(jnp.zeros_like, first_params(algorithm)))
    boards = trials.before[trials.live & ~trials.reflection]
    closed = (boards == CLOSED).reshape(len(boards), -1).sum(-1)
    learned = {"update_tokens": np.array(1), "update_flops": np.array(1)}
    row = metrics.of_step(metrics.totals(trials, 3), learned, 1, 1)
    assert trials.reflection.any()
    assert row["train/turn_entropy"] == pytest.approx(np.log(closed).mean(), rel=1e-5)


def test_the_record_holds_the_sampled_ids_and_not_a_new_tokenization(played):
    algorithm, _, trials = played
    vocabulary = only_env(algorithm).dialogue.vocabulary
    assert any(vocabulary.encode(vocabulary.decode(ids)) != ids for _, ids in replies(trials))


def test_lanes_change_nothing_and_the_cache_is_reused(played):
    algorithm, model, trials = played
    single = play(algorithm, model, RolloutSizes(lanes=1, prefill_lanes=4, prefill_tokens=7))
    for name in set(trials._fields) - {"reused_tokens", "lane_passes"}:
        np.testing.assert_allclose(getattr(single, name), getattr(trials, name), atol=1e-4, rtol=0)
    in_cache = []
    for where, reply in replies(single):
        prompt = single.tokens[where][: single.prompt_length[where]].tolist()
        same = [a == b for a, b in zip(in_cache, prompt[:-1], strict=False)]
        assert single.reused_tokens[where] == [*same, False].index(False)
        in_cache = prompt + reply[:-1]
    # A reflection's prompt leaves the turns' right after the rules, and the next attempt returns.
    assert single.reused_tokens.sum() > 0.5 * single.prompt_length.sum()
    np.testing.assert_array_equal(single.lane_passes, single.reply_length)


def test_a_gpus_rollout_plays_the_same_trials(played, monkeypatch):
    """It has the GPU's attention call and cache, and gathers replies as a GPU does."""
    algorithm, model, trials = played
    monkeypatch.setattr("lamer_jax.rollout.sizes._LANES_FOR_EACH_REPLY", 2)
    kernels = Kernels("gpu", "plain", "plain")
    hardware = dataclasses.replace(algorithm.model.hardware, kernels=kernels)
    monkeypatch.setattr(algorithm, "model", dataclasses.replace(algorithm.model, hardware=hardware))
    ours = play(algorithm, model, RolloutSizes(lanes=6, prefill_lanes=3, prefill_tokens=40))
    for name in set(trials._fields) - {"reused_tokens", "lane_passes"}:
        np.testing.assert_allclose(getattr(ours, name), getattr(trials, name), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_groups_first_prompt_is_computed_once_and_idle_lanes_are_counted(played):
    """With a lane for each trial, there are as many passes as the longest trial has tokens."""
    algorithm, model, trials = played
    wide = play(algorithm, model, RolloutSizes(lanes=9, prefill_lanes=5, prefill_tokens=16))
    np.testing.assert_array_equal(wide.tokens, trials.tokens)
    np.testing.assert_allclose(wide.log_probs, trials.log_probs, atol=1e-4)
    np.testing.assert_array_equal(wide.reused_tokens[:, 1:, 0], wide.prompt_length[:, 1:, 0] - 1)
    assert wide.lane_passes.sum() == pytest.approx(9 * wide.reply_length.sum(-1).max(), rel=1e-5)


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.ci
def test_free_replies_stop_at_an_end_token_and_use_only_real_ids(small_folder):
    free = {"reply.mask": "none", "reply.max_tokens": 60, "sampling.temperature": 2}
    algorithm = assemble(english_config(small_folder, free))
    model = first_params(algorithm)
    trials, real = play(algorithm, model), algorithm.model.arch.vocab - 40
    last_tokens = set()
    for where, reply in replies(trials):
        assert max(reply) < real and not {0, 2, 3} & set(reply[:-1])
        assert reply[-1] in (0, 2, 3) or len(reply) == (20 if trials.reflection[where] else 60)
        last_tokens.add(reply[-1])
    assert last_tokens >= {0, 2, 3}
    assert trials.live.all() and not trials.valid.any()

    # Cached decoding against the uncached pass, with no code of the sampler's.
    tokens = trials.tokens[1, 2]
    hidden, _ = model(tokens, np.arange(tokens.shape[1])[None])
    expected = np.asarray(jax.nn.log_softmax(model.head.logits(hidden)[..., :real] / 2))
    for i, (start, length) in enumerate(np.stack(trials[1:3], -1)[1, 2]):
        at = np.arange(start, start + length)
        ours = trials.log_probs[1, 2, i, :length]
        np.testing.assert_allclose(ours, expected[i, at - 1, tokens[i, at]], atol=1e-4)


def test_tokens_are_drawn_with_their_recorded_probabilities():
    settings = {"train.tasks": 1, "train.trials_per_task": 4096, "trial.attempts": 1}
    settings |= {"trial.turns": 1, "sampling.temperature": 0.7, "sampling.top_k": 5}
    algorithm = assemble(load_config("minesweeper_tiny", settings))
    trials = jax.device_get(batch_at(algorithm, first_params(algorithm), 1))
    drawn = [reply[0] for _, reply in replies(trials)]
    _, first, counts = np.unique(drawn, return_index=True, return_counts=True)
    assert 1 < len(counts) <= 5
    np.testing.assert_allclose(counts / 4096, np.exp(trials.log_probs[0, first, 0, 0]), atol=0.025)


@pytest.mark.parametrize(
    ("settings", "sampled", "weights"),
    [
        ({}, None, [1, 0, 4, 2, 3]),
        ({"temperature": 0.5}, None, [1, 0, 16, 4, 9]),
        ({"top_k": 2}, None, [0, 0, 4, 0, 3]),
        ({"top_k": 99}, None, [1, 0, 4, 2, 3]),
        ({"top_p": 0.75}, None, [0, 0, 4, 2, 3]),
        ({"top_p": 0.01}, None, [0, 0, 4, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, None, [0, 0, 4, 0, 3]),
        ({"top_k": 2}, 0, [1, 0, 4, 0, 3]),
    ],
)
def test_the_policy_worked_out_on_paper(settings, sampled, weights):
    raw, allowed = jnp.log(jnp.array([1.0, 9, 4, 2, 3])), jnp.arange(5) != 1
    probs = jnp.exp(log_policy(raw, allowed, SamplingConfig(**settings), sampled))
    np.testing.assert_allclose(probs, np.divide(weights, sum(weights)), atol=1e-6)


@pytest.mark.parametrize("top_p", [0.05, 0.5, 0.8, 0.99])
def test_top_p_keeps_what_sorting_would(top_p):
    rng = np.random.default_rng(0)
    logits = (rng.normal(size=(20, 700)) * rng.uniform(0.1, 8, (20, 1))).astype(np.float32)
    policy = functools.partial(log_policy, allowed=True, config=SamplingConfig(top_p=top_p))
    for row, log_probs in zip(logits, np.asarray(jax.vmap(policy)(logits)), strict=True):
        order = np.argsort(-row)
        mass = np.cumsum(np.exp(row[order], dtype=np.float64))
        kept = order[: np.searchsorted(mass / mass[-1], top_p) + 1]
        assert set(np.flatnonzero(log_probs > -1e9)) == set(kept)


@pytest.mark.parametrize(("size", "k"), [(5003, 1), (5003, 7), (40_000, 20), (700, 600)])
def test_top_k_keeps_what_sorting_would(size, k):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(6, size)).astype(np.float32)
    logits[1], logits[2], logits[3] = np.sort(logits[1]), -np.sort(logits[2]), logits[3].round(1)
    allowed = np.ones(logits.shape, bool)
    allowed[4, :-3] = False  # Fewer than k, unless k is 1.
    policy = functools.partial(log_policy, config=SamplingConfig(top_k=k))
    log_probs, masked = jax.jit(jax.vmap(policy))(logits, allowed), np.where(allowed, logits, -99)
    expected = allowed & (masked >= np.sort(masked)[:, -k, None])
    np.testing.assert_array_equal(log_probs > -1e9, expected)


def test_a_large_vocabulary_is_drawn_from_with_its_probabilities():
    tokens, weights = np.array([0, 3, 511, 512, 1100, 1299]), np.array([5, 1, 2, 4, 0.5, 7.5])
    raw = jnp.zeros(1300).at[tokens].set(np.log(weights))
    log_probs = log_policy(raw, np.isin(np.arange(1300), tokens), SamplingConfig())
    keys = jax.random.split(jax.random.key(0), 8000)
    drawn, counts = np.unique(
        jax.jit(jax.vmap(draw, (0, None)))(keys, log_probs), return_counts=True
    )
    np.testing.assert_array_equal(drawn, tokens)
    np.testing.assert_allclose(counts / 8000, weights / 20, atol=0.02)


def test_the_lowered_rollout_has_no_host_callback(played):
    algorithm, model, _ = played

    def has_callback(function):
        return "callback" in jax.jit(function).lower(model, 1).as_text()

    assert has_callback(lambda _, step: jax.pure_callback(abs, step, step))
    assert not has_callback(functools.partial(batch_at, algorithm))


def test_a_temperature_of_0_is_greedy():
    sampling = load_config("minesweeper_tiny", {"eval.temperature": 0}).eval.sampling
    logits, allowed = np.float32([1, 5, 3, 2.9999]), np.array([1, 0, 1, 1], bool)
    policy = jax.jit(log_policy, static_argnums=2)(logits, allowed, sampling)
    assert np.exp(policy).tolist() == [0, 0, 1, 0]
