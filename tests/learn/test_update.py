"""The loss, its gradient and the optimizer, on real rollouts."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from lamer_jax import load_config
from lamer_jax.algorithm import lowering
from lamer_jax.algorithm.build import assemble
from lamer_jax.config import LossConfig, OptimConfig, SamplingConfig
from lamer_jax.config.overrides import with_overrides
from lamer_jax.learn.flops import useful_flops
from lamer_jax.learn.gradient import Batch, gradient
from lamer_jax.learn.loss import ReplyTokens, clipped_policy_loss
from lamer_jax.learn.microbatch import LOGIT_ROWS, Microbatching
from lamer_jax.learn.objective import Predictions, reinforcement, token_loss
from lamer_jax.learn.optimizer import learning_rate
from lamer_jax.learn.packing import share
from lamer_jax.learn.update import TrainState, update
from tests.helpers.algorithms import (
    batch_at,
    first_params,
    first_update,
    only_env,
)
from tests.helpers.batches import batch, step
from tests.helpers.gradients import (
    TINY,
    flat,
    loss_function,
    optimizer_of,
    rolled_out,
    run_gradient,
    setup_of,
)
from tests.helpers.small_model import english_config

SETTINGS = {"sampling.temperature": 0.7, "loss.entropy_bonus": 0.05}
SETTINGS["loss.reflection_entropy_bonus"] = 0.02


@pytest.fixture(scope="module")
def english(small_folder):
    return rolled_out(english_config(small_folder, SETTINGS))


@pytest.fixture(scope="module")
def turn_by_turn(english):
    """Weights that have moved since sampling, with the loss and gradient of one pass per step."""
    algorithm, model, trials, advantage = english
    grammar, rng = only_env(algorithm).dialogue.grammar, np.random.default_rng(0)
    model = jax.tree.map(lambda w: w + rng.normal(0, 0.03, w.shape).astype(np.float32), model)

    @jax.jit
    @jax.value_and_grad
    def one_step(model, step, advantage):
        index = jnp.arange(len(step.log_probs))
        at = step.prompt_length + index
        hidden, _ = model(step.tokens[None], jnp.arange(len(step.tokens))[None])
        left = jnp.where(step.reflection, 20, 16) - index
        allowed = jax.vmap(grammar.allowed, (0, None, 0))(step.grammar_states, step.legal, left)
        scaled = model.head.logits(hidden[0, at - 1]) / 0.7
        log_probs = jax.nn.log_softmax(jnp.where(allowed, scaled, -1e9))
        ratio = jnp.exp(log_probs[index, step.tokens[at]] - step.log_probs)
        gain = jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage)
        gain = jnp.where(advantage < 0, jnp.maximum(gain, 3 * advantage), gain)
        gain -= jnp.where(step.reflection, 0.02, 0.05) * (jnp.exp(log_probs) * log_probs).sum(-1)
        return -jnp.where(index < step.reply_length, gain, 0).sum() / trials.reply_length.sum()

    steps, advantage = jax.device_get((trials, advantage))
    results = [
        jax.device_get(one_step(model, steps._make(x[where] for x in steps), advantage[where]))
        for where in zip(*np.nonzero(steps.live), strict=True)
    ]
    return model, jax.tree.map(lambda *parts: sum(parts), *results)


@pytest.mark.parametrize(
    ("microbatch", "remat", "attention"),
    [
        pytest.param(1, False, "auto", marks=pytest.mark.slow),
        (1500, True, "auto"),
        (16384, False, "auto"),
        (1500, True, "plain"),
    ],
)
def test_a_packed_microbatch_equals_one_pass_per_turn(
    english, turn_by_turn, microbatch, remat, attention
):
    algorithm, _, trials, advantage = english
    model, (loss, expected) = turn_by_turn
    sizes = {"train.microbatch_tokens": microbatch, "train.remat": remat}
    config = english_config(algorithm.config.model.name, SETTINGS | sizes)
    if attention != "auto":
        algorithm = assemble(with_overrides(config, {"model.attention": attention}))
    grads, stats, tokens = run_gradient(algorithm, config, model, trials, advantage)
    assert stats["loss"] == pytest.approx(float(loss), abs=1e-5) and stats["clip_fraction"] > 0.02
    for ours, theirs in zip(jax.tree.leaves(grads), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())

    if microbatch == 16384:  # One log: a step adds only what the step before it lacks.
        assert tokens == len(added_positions(flat(trials)))


def added_positions(steps):
    order, steps = np.asarray(share(steps)[0]), jax.device_get(steps)
    assert sorted(order) == list(range(len(order)))
    positions, before = [], []
    for i in order[steps.live[order]]:
        prompt = steps.prompt_length[i]
        context = steps.tokens[i, : prompt + steps.reply_length[i] - 1]
        same = [a == b for a, b in zip(before, context[: prompt - 1], strict=False)]
        positions += range([*same, False].index(False), len(context))
        before = context
    return positions


def test_the_order_of_steps_shares_as_much_as_a_trie():
    """Prompts are random paths in a tree whose branches are 8 tokens long."""
    rng = np.random.default_rng(0)
    paths = rng.integers(3, size=(200, 5))
    tokens = np.concatenate([paths.repeat(8, axis=1), np.arange(200)[:, None].repeat(4, 1)], 1)
    live = rng.random(200) < 0.7
    steps = flat(batch([[[step()] * 200]], padding=0))
    steps = steps._replace(tokens=jnp.array(tokens), prompt_length=42 * live, reply_length=2 * live)
    nodes = {tuple(row[:n]) for row in tokens[live] for n in range(1, 44)}
    _, shared, end = share(jax.tree.map(jnp.asarray, steps))
    assert (end - shared).sum() == len(nodes)


def test_useful_flops_counted_token_by_token(english):
    algorithm, model, trials, _ = english
    positions = np.array(added_positions(flat(trials)))
    matrices = sum(w.size for w in jax.tree.leaves(model.layers) if w.ndim == 2)
    attention = 2 * 2 * 4 * 8 * (positions + 1).sum()  # layers, products, heads, head size
    head = int(trials.reply_length.sum()) * model.head.weight[...].size
    expected = 3 * 2 * (len(positions) * matrices + attention + head)
    assert useful_flops(algorithm.model.arch, flat(trials)) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"reply.mask": "none"}, marks=pytest.mark.slow),
        pytest.param(
            {"reply.mask": "grammar", "sampling.temperature": 0.7, "sampling.top_k": 20},
            marks=pytest.mark.slow,
        ),
        {"reply.mask": "legal", "sampling.temperature": 0.7, "sampling.top_p": 0.8},
    ],
)
def test_the_loss_sees_the_samplers_probabilities(small_folder, settings):
    algorithm, model, trials, _ = rolled_out(english_config(small_folder, settings))
    as_of_other_weights = trials._replace(policy_hash=0 * trials.policy_hash)
    _, metrics = first_update(algorithm, model, as_of_other_weights)
    assert metrics["logprob_gap"] < 1e-5 and metrics["clip_fraction"] == 0


def test_the_gap_notices_another_temperature(english):
    algorithm, *rest = english
    config = english_config(algorithm.config.model.name, {"sampling.temperature": 1})
    assert run_gradient(algorithm, config, *rest)[1]["logprob_gap"] > 0.1


def test_logits_exist_for_one_chunk_of_replies_at_a_time(english):
    algorithm = english[0]
    traced = lowering.update(only_env(algorithm), microbatching=Microbatching(4096, False))
    text = traced.lower().as_text()
    shapes = {tuple(map(int, s.split("x"))) for s in re.findall(r"tensor<([\dx]+)xf32>", text)}
    sizes = [np.prod(shape) for shape in shapes if algorithm.model.arch.vocab in shape]
    assert max(sizes) == LOGIT_ROWS["cpu"] * algorithm.model.arch.vocab


@pytest.fixture(scope="module")
def tiny():
    config = load_config("minesweeper_tiny", TINY | {"optim.weight_decay": 0.3})
    algorithm, model, trials, advantage = rolled_out(config)
    program = functools.partial(
        update, optimizer=optimizer_of(config), setup=setup_of(algorithm, config)
    )
    one_gradient = jax.jit(functools.partial(gradient, setup=setup_of(algorithm, config)))
    return algorithm, jax.jit(program), one_gradient, model, trials, advantage


@pytest.mark.parametrize("spoiled", [(), (0,), (1,), (0, 1)])
def test_the_update_is_adamw_on_each_minibatch_with_a_finite_gradient(tiny, spoiled):
    algorithm, program, one_gradient, model, trials, advantage = tiny
    for task in spoiled:
        advantage = advantage.at[task, 1, 0].set([jnp.nan, -jnp.inf][task])
    train_state, metrics = program(TrainState.start(model), Batch(trials, advantage))
    assert metrics["skipped_updates"] == len(spoiled) and train_state.optimizer.count == 2 - len(
        spoiled
    )
    assert all(jnp.isfinite(x).all() for x in jax.tree.leaves(train_state))

    rate = algorithm.config.optim.learning_rate
    weights, structure = jax.tree.flatten(jax.device_get(model))
    moments = [[0, 0] for _ in weights]
    for count, task in enumerate(sorted({0, 1} - set(spoiled)), 1):
        minibatch = jax.tree.map(lambda x, task=task: x[task][None], (trials, advantage))
        now = jax.tree.unflatten(structure, weights)
        grads = jax.device_get(jax.tree.leaves(one_gradient(now, Batch(*flat(minibatch)), None)[0]))
        shrink = min(1, 1 / np.sqrt(sum((g**2).sum() for g in grads)))
        for i, (g, moment) in enumerate(zip(grads, moments, strict=True)):
            moment[0] = 0.9 * moment[0] + 0.1 * shrink * g
            moment[1] = 0.999 * moment[1] + 0.001 * (shrink * g) ** 2
            mean, square = moment[0] / (1 - 0.9**count), moment[1] / (1 - 0.999**count)
            weights[i] = weights[i] - rate * (mean / (np.sqrt(square) + 1e-8) + 0.3 * weights[i])
    for ours, theirs in zip(jax.tree.leaves(train_state.params), weights, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=rate / 100)


@pytest.mark.slow
@pytest.mark.ci
def test_bfloat16_compute_does_not_round_away_small_updates():
    settings = {"model.dtype": "bfloat16", "optim.learning_rate": 1e-6}
    algorithm, model, trials, _ = rolled_out(load_config("minesweeper_tiny", TINY | settings))
    before = np.array(model.layers[0].mlp.up_proj.weight[...])
    train_state, metrics = first_update(algorithm, model, trials)
    change = np.abs(train_state.params.layers[0].mlp.up_proj.weight[...] - before)
    assert (change > 0).mean() > 0.9 and change.max() < 3e-6
    assert metrics["logprob_gap"] < 0.05


@pytest.mark.parametrize(("own", "bonus"), [(None, 0.1), (0, np.array([0.1, 0, 0.1]))])
def test_the_loss_of_a_token_worked_out_on_paper(own, bonus):
    """The policy is (1/4, 3/4) with a third token masked, and the reference is uniform."""
    logits, allowed = jnp.log(jnp.array([[1.0, 3, 9]] * 3)), np.array([[True, True, False]] * 3)
    old, advantage = jnp.log(jnp.array([0.5, 0.5, 0.05])), jnp.array([2.0, 2, -1])
    predictions = Predictions(logits, 0 * logits, allowed, jnp.array([0, 1, 0]), np.arange(3) == 1)
    tokens = ReplyTokens(0 * old, old, advantage, np.ones(3, bool), np.arange(3))
    config = LossConfig(entropy_bonus=0.1, reflection_entropy_bonus=own, kl_weight=2)
    objective = reinforcement(loss_function(config), config, SamplingConfig())
    stats = token_loss(predictions, tokens, objective)
    spread = np.log(4) - 0.75 * np.log(3)
    # The ratios are 0.5, 1.5 (clipped to 1.2) and 5 (to the dual clip, 3).
    expected = np.array([-1, -2.4, 3]) - bonus * spread + 2 * (np.log(2) - spread)
    np.testing.assert_allclose(stats["loss"], expected, rtol=1e-5)


def test_a_huge_ratio_has_a_finite_gradient():
    def loss(log_prob):
        return clipped_policy_loss(log_prob + 200, jnp.array([-1.0, 1.0]), LossConfig())[0].sum()

    assert jax.value_and_grad(loss)(0.0) == (pytest.approx(3 - 1.2), 0)


def test_the_learning_rate_decays_to_a_floor():
    config = OptimConfig(learning_rate=1.0, decay_steps=10, final_fraction=0.2)
    rates = [learning_rate(config, jnp.int32(n)) for n in (1, 6, 11, 500)]
    np.testing.assert_allclose(rates, [1, 0.6, 0.2, 0.2], rtol=1e-6)


def test_the_learning_rate_warms_up_before_it_decays():
    config = OptimConfig(learning_rate=1.0, warmup_steps=4, decay_steps=10, final_fraction=0.2)
    rates = [learning_rate(config, jnp.int32(n)) for n in (1, 2, 4, 9, 14, 500)]
    np.testing.assert_allclose(rates, [0.25, 0.5, 1, 0.6, 0.2, 0.2], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.ci
def test_the_value_loss_and_the_kl_term_equal_one_pass_per_turn():
    settings = {"credit.estimator": "ppo", "loss.kl_weight": 0.7, "loss.value_weight": 0.3}
    settings |= {"loss.entropy_bonus": 0, "sampling.top_k": 4, "train.microbatch_tokens": 1}
    config, rng = load_config("minesweeper_tiny", TINY | settings), np.random.default_rng(0)
    algorithm = assemble(config)

    def moved(model):
        return jax.tree.map(lambda w: w + rng.normal(0, 0.06, w.shape).astype(np.float32), model)

    sampler, grammar = moved(first_params(algorithm)), only_env(algorithm).dialogue.grammar
    steps, model, reference = (
        flat(batch_at(algorithm, sampler, 1)),
        moved(sampler),
        moved(sampler),
    )
    target, index = rng.normal(size=steps.live.shape).astype(np.float32), jnp.arange(3)

    def read(model, step):
        hidden = model(step.tokens[None], jnp.arange(len(step.tokens))[None])[0][0]
        hidden, head = hidden[step.prompt_length - 1 + index], model.value_head
        allowed = jax.vmap(grammar.allowed, (0, None, 0))(
            step.grammar_states, step.legal, step.limit - index
        )
        logits = jnp.where(allowed, model.head.logits(hidden), -1e4)
        return hidden[0] @ head.weight[...] + head.bias[0], logits

    def loss(model):
        (old, _), (new, ours), (_, theirs) = (
            jax.vmap(read, (None, 0))(m, steps) for m in (sampler, model, reference)
        )
        kl = optax.losses.kl_divergence_with_log_targets(*map(jax.nn.log_softmax, (theirs, ours)))
        kl = kl.mean(where=index < steps.reply_length[:, None])
        errors = (optax.l2_loss(v, target) for v in (new, new.clip(old - 0.5, old + 0.5)))
        error = jnp.maximum(*errors).mean(where=steps.live)
        return 0.7 * kl + 0.3 * error, (kl, error, old * steps.live, abs(new - old) > 0.5)

    expected, (kl, error, old, clipped) = jax.jit(jax.grad(loss, has_aux=True))(model)
    np.testing.assert_allclose(steps.value, old, atol=1e-4)
    assert 0 < clipped[steps.live].mean() < 1 and steps.reflection.any()
    program = jax.jit(functools.partial(gradient, setup=setup_of(algorithm, config)))
    grads, stats, _ = program(model, Batch(steps, 0 * target, target), reference)
    np.testing.assert_allclose([stats["kl"], stats["value_loss"]], [kl, error], rtol=1e-4)
    for ours, theirs in zip(jax.tree.leaves(grads), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3 * np.abs(theirs).max())
