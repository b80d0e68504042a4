"""The built-in losses and aggregations, and a user's."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lamer_jax import LamerError, ReplyTokens, load_config, presets
from lamer_jax.algorithm import hooks
from lamer_jax.algorithm.build import assemble
from lamer_jax.config import LossConfig
from lamer_jax.config.hooks import HOOKS
from lamer_jax.config.overrides import with_overrides
from lamer_jax.learn.microbatch import LOGIT_ROWS
from lamer_jax.learn.objective import needs_whole_replies
from tests.helpers.algorithms import (
    only_env,
)
from tests.helpers.gradients import TINY, flat, loss_function, rolled_out, run_gradient

FUNCTIONS = list(HOOKS["loss.function"].built_in)
# Two replies, with the ratios (4, 1) and (1/2, 1/8, 1/4), whose geometric means are 2 and 1/4.
RATIOS = np.array([4, 1, 1, 1 / 2, 1 / 8, 1 / 4], np.float32)
MASK = np.array([1, 1, 0, 1, 1, 1], bool)
OLD = np.float32(-2) * MASK
TOKENS = ReplyTokens(
    OLD + np.log(RATIOS), OLD, np.float32([-1, -1, 0, 2, 2, 2]), MASK, np.array([0, 0, 0, 1, 1, 1])
)


def loss_and_slope(name, tokens=TOKENS, **settings):
    def total(log_prob):
        loss, _ = loss_function(config)(tokens._replace(log_prob=log_prob))
        return loss.sum(where=MASK), loss[MASK]

    config = LossConfig(function=name, **{"clip_low": 0.2, "clip_high": 0.2} | settings)
    slope, loss = jax.jit(jax.grad(total, has_aux=True))(tokens.log_prob)
    return loss, slope[MASK]


def test_each_loss_worked_out_on_paper():
    close = functools.partial(np.testing.assert_allclose, rtol=1e-5)
    close(loss_and_slope("clip"), [[3, 1, -1, -0.25, -0.5], [0, 1, -1, -0.25, -0.5]])
    close(loss_and_slope("clip", dual_clip=None)[0], [4, 1, -1, -0.25, -0.5])
    close(loss_and_slope("gspo"), [[2, 2, -0.5, -0.5, -0.5]] * 2)
    slope = np.array([1.2, 1, -1, -0.25, -0.5])  # Even the clipped token has one.
    close(loss_and_slope("cispo", clip_low=1.0), [slope * TOKENS.log_prob[MASK], slope])
    flipped = TOKENS._replace(advantage=-TOKENS.advantage)
    close(loss_and_slope("gspo", flipped), [[-1.2, -1.2, 1.6, 1.6, 1.6], [0] * 5])


def test_gspo_gives_each_token_the_gradient_of_its_own_advantage():
    tokens = TOKENS._replace(advantage=np.float32([-1, 0, 0, 2, 0, 4]))
    np.testing.assert_allclose(loss_and_slope("gspo", tokens)[1], [2, 0, -0.5, 0, -1], rtol=1e-5)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_at_a_ratio_of_1_they_have_the_same_gradient(name):
    slope = loss_and_slope(name, TOKENS._replace(log_prob=OLD))[1]
    np.testing.assert_allclose(slope, -TOKENS.advantage[MASK], rtol=1e-6)
    assert needs_whole_replies(loss_function(LossConfig(function=name))) == (name == "gspo")


def test_a_loss_brings_its_papers_settings_and_takes_them_along():
    gspo = load_config("minesweeper_tiny", {"loss.function": "gspo"})
    assert (gspo.loss.clip_low, gspo.loss.clip_high, gspo.loss.aggregation) == (3e-4, 4e-4, "reply")
    assert with_overrides(gspo, {"loss.function": "clip"}) == load_config("minesweeper_tiny")
    for preset in presets():  # Some spell the defaults out.
        found = load_config(preset, {"loss.function": "gspo"}).loss
        assert (found.clip_low, found.clip_high, found.dual_clip) == (3e-4, 4e-4, None), preset
    own = load_config("minesweeper_tiny", {"loss.clip_high": 0.28})
    cispo = with_overrides(own, {"loss.function": "cispo"}).loss
    assert (cispo.clip_low, cispo.clip_high, cispo.dual_clip) == (1, 0.28, None)
    with pytest.raises(LamerError, match="should be clip, gspo, cispo or a function"):
        load_config("minesweeper_tiny", {"loss.function": "gsop"})


@pytest.fixture(scope="module")
def moved():
    """Weights that have moved since sampling, and a plain pass over each step with them."""
    algorithm, model, trials, advantage = rolled_out(load_config("minesweeper_tiny", TINY))
    rng, steps, index = np.random.default_rng(0), flat(trials), jnp.arange(3)
    model = jax.tree.map(lambda w: w + rng.normal(0, 0.03, w.shape).astype(np.float32), model)

    def log_probs(model, step):
        at = step.prompt_length + index
        hidden, _ = model(step.tokens[None], jnp.arange(len(step.tokens))[None])
        allowed = jax.vmap(only_env(algorithm).dialogue.grammar.allowed, (0, None, 0))(
            step.grammar_states, step.legal, step.limit - index
        )
        logits = jnp.where(allowed, model.head.logits(hidden[0, at - 1]), -1e9)
        return jax.nn.log_softmax(logits)[index, step.tokens[at]]

    each = jax.jit(lambda model: jax.vmap(log_probs, (None, 0))(model, steps))
    assert len(set(np.asarray(steps.reply_length))) > 2
    return algorithm, model, trials, advantage, *jax.vjp(each, model)


def plain_loss(new, steps, advantage, name, aggregation):
    """Of [steps, tokens], as the papers write them."""
    mask, length = np.arange(3) < steps.reply_length[:, None], steps.reply_length[:, None]
    log_ratio, advantage = jnp.where(mask, new - steps.log_probs, 0), advantage[:, None]
    if name == "gspo":
        log_ratio = log_ratio.sum(-1, keepdims=True) / jnp.maximum(length, 1)
    ratio = jnp.exp(log_ratio)
    if name == "cispo":
        loss = -jax.lax.stop_gradient(ratio.clip(0.9, 1.15)) * advantage * new
    else:
        loss = -jnp.minimum(ratio * advantage, ratio.clip(0.9, 1.15) * advantage)
    replies = steps.live.sum()
    count = {"token": length.sum(), "reply": length * replies, "constant": 3 * replies}
    return jnp.where(mask, loss / jnp.maximum(count[aggregation], 1), 0).sum()


QUICK = [("gspo", "reply", 1), ("cispo", "constant", 4096)]
ALL = itertools.product(FUNCTIONS, ("token", "reply", "constant"), (1, 4096))


@pytest.mark.parametrize(
    ("name", "aggregation", "microbatch"),
    [pytest.param(*case, marks=[] if case in QUICK else pytest.mark.slow) for case in ALL],
)
def test_the_gradient_equals_a_plain_pass_over_each_turn(
    moved, monkeypatch, name, aggregation, microbatch
):
    algorithm, model, trials, advantage, new, backward = moved
    monkeypatch.setitem(LOGIT_ROWS, "cpu", 2)  # so that replies span chunks
    settings = {"loss.function": name, "loss.aggregation": aggregation, "loss.dual_clip": None}
    settings |= {"loss.clip_low": 0.1, "loss.clip_high": 0.15, "loss.entropy_bonus": 0}
    config = with_overrides(algorithm.config, settings | {"train.microbatch_tokens": microbatch})
    grads, stats, _ = run_gradient(algorithm, config, model, trials, advantage)
    plain = jax.jit(jax.value_and_grad(plain_loss), static_argnums=(3, 4))
    loss, slope = plain(new, *flat((trials, advantage)), name, aggregation)
    assert stats["loss"] == pytest.approx(float(loss), abs=1e-5)
    assert 0.02 < stats["clip_fraction"] < 0.9
    for ours, theirs in zip(*map(jax.tree.leaves, (grads, backward(slope))), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())


def by_length(tokens, loss):
    length = tokens.reply_sum(jnp.ones_like(tokens.log_prob))
    return -tokens.advantage * tokens.log_prob / length, {"length": length}


@pytest.mark.slow
def test_a_users_loss_sees_whole_replies_and_its_metrics_are_means_over_tokens(moved, monkeypatch):
    algorithm, model, trials, advantage, *_ = moved
    monkeypatch.setitem(LOGIT_ROWS, "cpu", 2)
    config = with_overrides(algorithm.config, {"loss.function": by_length})
    hooks.try_out("loss.function", config.loss)
    grads, stats, _ = run_gradient(algorithm, config, model, trials, advantage)
    lengths = np.asarray(trials.reply_length)
    assert stats["loss/length"] == pytest.approx((lengths**2).sum() / lengths.sum())
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(grads))


def averaged(tokens, loss):
    return (-tokens.advantage * tokens.log_prob).mean(), {}


def bare(tokens, loss):
    return -tokens.advantage * tokens.log_prob


def whitened(tokens, loss):
    return -(tokens.advantage - tokens.advantage.mean(where=tokens.mask)) * tokens.log_prob, {}


def cumulative(tokens, loss):
    return -tokens.advantage * jnp.cumsum(tokens.log_prob), {}


def unguarded(tokens, loss):
    return tokens.log_prob / tokens.advantage, {}


def rooted(tokens, loss):
    return jnp.sqrt(jnp.abs(tokens.log_prob - tokens.old_log_prob)), {}


def constant(tokens, loss):
    return tokens.old_log_prob, {}


def branching(tokens, loss):
    return (tokens.log_prob if tokens.advantage[0] > 0 else -tokens.log_prob), {}


def summarised(tokens, loss):
    return tokens.log_prob, {"worst": tokens.log_prob.min()}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (averaged, r"averaged gives float32\[\] as its loss"),
        (bare, "and a dictionary of metrics"),
        (summarised, "as its worst"),
        (whitened, "depend on other replies"),
        (cumulative, "depend on other replies"),
        (unguarded, "the loss of .*unguarded is not finite where .* advantage 0"),
        (rooted, "the gradient of .*rooted is not finite"),
        (constant, "has no gradient"),
        (branching, r"raised TracerBoolConversionError in .*test_losses.py, line \d+"),
        (flat, r"must be a function of \(tokens, loss\)"),
        ("nowhere:loss", "Cannot import nowhere:loss"),
    ],
)
def test_a_bad_loss_is_named_before_the_model_is_looked_for(function, message):
    with pytest.raises(LamerError, match=message):
        assemble(load_config("minesweeper_smol", {"model.name": "/", "loss.function": function}))
