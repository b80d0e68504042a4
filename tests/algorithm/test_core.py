"""The pure functions of `lamer_jax.build`, against plain passes and against a run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lamer_jax
from lamer_jax import LamerError, build, load_config
from lamer_jax.model.weights import named_leaves
from tests.helpers.small_model import english_config
from tests.helpers.text_envs import COUNTER

KEY = jax.random.key(3)
# One minibatch of plain SGD with no clipping, so that a step is minus the gradient.
PLAIN = {"train.tasks": 4, "train.minibatch_trials": 16, "seed": 3, "trial.memory": "both"}
PLAIN |= {"optim.function": "optax:sgd", "optim.learning_rate": 1, "optim.max_grad_norm": 1e9}
PLAIN |= {"optim.decay_steps": None, "eval.tasks": 40, "log.report": False}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def played():
    algorithm = build(load_config("signpost_tiny", PLAIN))
    state = algorithm.init(KEY)
    return algorithm, state, algorithm.rollout(state.params, KEY, step=1)


def assert_close(ours, theirs, **tolerances):
    for a, b in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
        np.testing.assert_allclose(a, b, **{"rtol": 1e-4, "atol": 2e-6} | tolerances)


def plain_log_probs(algorithm, params, trials):
    """One causal pass for each step, under the sampler's mask."""
    index = np.arange(trials.log_probs.shape[-1])
    at = jnp.maximum(trials.prompt_length[..., None] + index - 1, 0)
    logits = jnp.take_along_axis(algorithm.logits(params, trials.tokens), at[..., None], -2)
    allowed = jax.vmap(algorithm.environments[0].dialogue.grammar.allowed, (0, None, 0))
    for _ in range(3):
        allowed = jax.vmap(allowed)
    mask = allowed(trials.grammar_states, trials.legal, trials.limit[..., None] - index)
    log_probs = jax.nn.log_softmax(jnp.where(mask, logits, -1e30))
    sampled = jnp.take_along_axis(trials.tokens, at + 1, -1)
    return jnp.where(
        trials.reply_mask, jnp.take_along_axis(log_probs, sampled[..., None], -1)[..., 0], 0
    )


def test_the_gradient_of_the_loss_is_what_the_update_applies(played):
    algorithm, state, trials = played
    advantages = lamer_jax.advantages(trials, algorithm.config.credit)
    grads, metrics = jax.grad(algorithm.loss, has_aux=True)(state.params, trials, advantages)
    after, learned = algorithm.update(state, trials, advantages)
    assert_close(jax.tree.map(jnp.subtract, state.params, after.params), grads)
    assert learned["grad_norm"] > 0.1
    assert float(learned["loss"]) == pytest.approx(float(metrics["loss"]), 1e-4)
    assert (state.step, after.step) == (0, 1)  # The caller's state is still there.


def test_a_run_takes_the_steps_of_these_functions(played, tmp_path):
    algorithm, state, trials = played
    config = load_config("signpost_tiny", PLAIN | {"eval.every": None})
    with lamer_jax.Run(config, tmp_path, progress=False) as run:
        assert_close(run.rollout(), trials, rtol=0, atol=0)
        after, _ = algorithm.update(state, trials, algorithm.advantages(trials))
        assert_close(run.train(1).state, after, rtol=0, atol=0)


def test_log_probs_and_their_gradient_after_other_prompts_equal_plain_passes(played):
    algorithm, state, trials = played
    prompts = algorithm.prompts(trials)
    assert algorithm.tokenizer(prompts[0, 0, 0])["input_ids"] == list(
        trials.tokens[0, 0, 0, : trials.prompt_length[0, 0, 0]]
    )
    assert_close(algorithm.with_prompts(trials, prompts), trials, rtol=0, atol=0)
    longer = algorithm.with_prompts(trials, prompts * 5)
    assert longer.tokens.shape[-1] > trials.tokens.shape[-1]
    assert (algorithm.replies(longer) == algorithm.replies(trials)).all()
    assert (algorithm.prompts(longer) == prompts * 5).all()

    weights = np.random.default_rng(0).normal(size=trials.log_probs.shape)

    def with_gradient(function):
        def total(params):
            log_probs = function(params, longer)
            return (log_probs * weights).sum(), log_probs

        return jax.jit(jax.grad(total, has_aux=True))(state.params)

    ours = with_gradient(algorithm.log_probs)
    assert_close(ours, with_gradient(lambda *args: plain_log_probs(algorithm, *args)), atol=1e-4)
    assert np.abs(ours[1] - trials.log_probs).max() > 1e-3


@slow
def test_each_token_is_trained_by_its_own_advantage(played):
    algorithm, state, trials = played
    assert trials.reply_length.max() > 1
    advantages = np.random.default_rng(0).normal(size=trials.log_probs.shape)

    def step(advantages):
        after, _ = algorithm.update(state, trials, advantages)
        return jax.tree.map(jnp.subtract, after.params, state.params)

    def reinforce(params):
        total = (plain_log_probs(algorithm, params, trials) * advantages).sum()
        return total / trials.reply_length.sum()

    without_the_entropy_bonus = jax.tree.map(jnp.subtract, step(advantages), step(0 * advantages))
    assert_close(without_the_entropy_bonus, jax.jit(jax.grad(reinforce))(state.params))


def test_a_batch_counts_as_on_policy_only_as_it_was_sampled(played):
    algorithm, state, trials = played
    advantages = np.ones(trials.reward.shape, np.float32)

    def clipped(state, trials):
        return float(algorithm.update(state, trials, advantages)[1]["clip_fraction"])

    moved, _ = algorithm.update(state, trials, advantages)
    less_likely = trials._replace(log_probs=trials.log_probs - trials.reply_mask)
    assert clipped(state, trials) == 0 < clipped(moved, trials)
    assert clipped(state, less_likely) == pytest.approx(1)


def test_bad_arguments_are_refused(played):
    algorithm, state, trials = played
    some = jax.tree.map(lambda x: np.asarray(x)[:1], trials)
    for call, message in [
        (lambda: algorithm.init(0), "not one random key"),
        (lambda: algorithm.rollout(state.params, KEY, split="dev"), "no split 'dev'"),
        (lambda: algorithm.rollout(state.params, KEY, environment="a"), "no environment 'a'"),
        (lambda: algorithm.update(state, trials, trials.reward[..., :1]), "must be an array"),
        (lambda: algorithm.update(state, some, some.reward), "do not fill minibatches of 16"),
        (lambda: algorithm.loss(state.params, trials, trials.reward, state.params), "kl_weight"),
        (lambda: algorithm.logits(state.params, [10**6]), "must be ids from 0"),
        (lambda: algorithm.with_prompts(trials, algorithm.prompts(trials) + "é"), "be spelled"),
        (lambda: algorithm.with_prompts(trials, ["start:"]), "strings in the shape"),
    ]:
        with pytest.raises(LamerError, match=message):
            call()


@slow
def test_another_split_gives_the_trials_of_an_evaluation(played):
    algorithm, state, _ = played
    for split, rollout in (
        ("test", algorithm.rollout),
        ("validation", jax.jit(algorithm.rollout, static_argnums=2)),
    ):
        trials = rollout(state.params, KEY, split)
        row = lamer_jax.evaluate(load_config("signpost_tiny", PLAIN | {"eval.split": split}))
        assert trials.won.shape[:2] == (40, 1)
        assert trials.won.any(-1).mean() == pytest.approx(row["eval/pass@3"])
        assert trials.reply_length.sum() / trials.live.sum() == pytest.approx(
            row["eval/reply_tokens"]
        )


@slow
def test_scan_and_vmap_give_what_a_python_loop_does():
    settings = PLAIN | {"optim.learning_rate": 0.01, "train.minibatch_trials": 8}
    algorithm = build(load_config("signpost_tiny", settings | {"loss.kl_weight": 0.1}))

    def one_step(state, key):
        trials = algorithm.rollout(state.params, key)
        return algorithm.update(state, trials, algorithm.advantages(trials))

    def scanned(key):
        return jax.lax.scan(one_step, algorithm.init(key), jax.random.split(key, 2))[0]

    keys = jax.random.split(KEY, 2)
    states = jax.jit(jax.vmap(scanned))(keys)
    for seed, key in enumerate(keys):
        state = algorithm.init(key)
        for step_key in jax.random.split(key, 2):
            state, _ = one_step(state, step_key)
        assert_close(jax.tree.map(lambda x, seed=seed: x[seed], states), state)


@slow
def test_frozen_weights_are_no_constants_and_have_no_gradient(small_folder):
    settings = {"model.lora.rank": 2, "loss.kl_weight": 0.1, "train.filter": "varied"}
    algorithm = build(english_config(small_folder, settings | {"env.reward": "shaped"}))
    state = algorithm.init(KEY)
    traced = jax.jit(algorithm.init).trace(KEY)
    assert sum(x.size for x in traced.jaxpr.consts) < 100
    assert_close(traced.lower().compile()(KEY), state)

    trials = algorithm.rollout(state.params, KEY)
    assert_close(algorithm.log_probs(state.params, trials), trials.log_probs, atol=1e-4)
    gradient = jax.jit(jax.grad(algorithm.loss, has_aux=True))
    grads, _ = gradient(state.params, trials, algorithm.advantages(trials), state.reference)
    moving = {name.rpartition(".")[2] for name, x in named_leaves(grads).items() if x.any()}
    assert moving == {"lora_b"}
    injected = algorithm.with_prompts(trials, algorithm.prompts(trials) + "<|im_end|>")
    end = algorithm.tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert (injected.tokens == end).sum() == (trials.tokens == end).sum()


@slow
def test_init_has_the_warm_start_of_a_run(tmp_path):
    settings = {"train.tasks": 2, "train.warm_start.steps": 3, "eval.every": None}
    config = load_config("minesweeper_reflect", settings)
    with lamer_jax.Run(config, tmp_path, progress=False) as run:
        assert_close(build(config).init(jax.random.key(0)), run.state, atol=1e-4)
    from_a_run = load_config("minesweeper_reflect", settings | {"train.init_from": tmp_path})
    with pytest.raises(LamerError, match=r"Run\(config\).state"):
        build(from_a_run).init(KEY)


@slow
def test_the_trials_of_a_mix_know_their_environment():
    mix = [{"name": "a"}, {"name": "b", "credit.gamma_traj": 0.1}]
    algorithm = build(load_config("signpost_tiny", PLAIN | {"train.mix": mix}))
    params = algorithm.init_params(KEY)
    trials = algorithm.rollout(params, KEY, step=2)
    credit = algorithm.config.credit.model_copy(update={"gamma_traj": 0.1})
    assert_close(algorithm.advantages(trials), lamer_jax.advantages(trials, credit))
    drawn = {
        int(algorithm.rollout(params, key).environment.max()) for key in jax.random.split(KEY, 8)
    }
    assert drawn == {0, 1}
    with pytest.raises(LamerError, match="Give environment=, one of a, b"):
        jax.jit(algorithm.advantages)(trials)


@slow
@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit])
def test_a_text_environments_failures_are_not_passed_over(wrap):
    faults = {"env.args": {"faults": dict.fromkeys("0123", "raise")}}
    algorithm = build(load_config("minesweeper_tiny", COUNTER | faults))
    with (
        algorithm,
        pytest.warns(match="trial.s. failed"),
        pytest.raises(Exception, match="failed in"),
    ):
        jax.block_until_ready(wrap(algorithm.rollout)(algorithm.init_params(KEY), KEY))
        jax.effects_barrier()
