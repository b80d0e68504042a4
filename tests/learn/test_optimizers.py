"""A user's optimizer, several epochs, and the filters of groups."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from lamer_jax import LamerError, load_config
from lamer_jax.algorithm import hooks
from lamer_jax.algorithm.build import assemble
from lamer_jax.config import CheckpointConfig, OptimConfig, TrainConfig
from lamer_jax.distributed.mesh import Imagined
from lamer_jax.learn import filters
from lamer_jax.learn.gradient import Batch, gradient
from lamer_jax.learn.optimizer import Optimizer
from lamer_jax.learn.update import TrainState, update
from lamer_jax.model.weights import named_leaves
from lamer_jax.storage.checkpoints import Checkpoints
from tests.helpers.algorithms import (
    first_params,
)
from tests.helpers.batches import batch, step
from tests.helpers.gradients import TINY, flat, optimizer_of, rolled_out, setup_of

WEIGHTS = {"a.weight": jax.ShapeDtypeStruct((6, 8), "f"), "norm": jax.ShapeDtypeStruct((8,), "f")}


def checked(function, **more):
    settings = {"optim.function": function} | {f"optim.{k}": v for k, v in more.items()}
    optim = load_config("minesweeper_tiny", settings).optim
    return hooks.try_out("optim.function", optim, WEIGHTS).follows_rate


def test_the_built_in_is_optaxs_adamw_with_the_configs_betas():
    config = OptimConfig(beta1=0.5, beta2=0.7, weight_decay=0.2, max_grad_norm=100.0)
    ours, theirs = Optimizer(config), optax.adamw(0.1, 0.5, 0.7, weight_decay=0.2)
    a = b = {"w": jnp.array([1.0, -2])}
    own, state = ours.init(a), theirs.init(b)
    for grads in ({"w": jnp.array(g)} for g in ([3.0, 1], [-1.0, 2])):
        a, own = ours.apply(a, grads, own, 0.1, 0.0)
        change, state = theirs.update(grads, state, b)
        b = optax.apply_updates(b, change)
    np.testing.assert_allclose(a["w"], b["w"], rtol=1e-6)


def no_optimizer(rate):
    return optax.sgd


def normalised(rate):
    return optax.stateless_with_tree_map(lambda g, _: -rate * g / jnp.linalg.norm(g))


def widening(rate):
    return optax.stateless_with_tree_map(lambda g, _: -rate * g[None])


def own_rate(rate):
    return optax.inject_hyperparams(optax.sgd)(rate)


def fussy(rate):
    return optax.sgd(float(rate))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (no_optimizer, "must return an optax GradientTransformation"),
        (normalised, "weights that are not finite"),
        (widening, "must keep the shapes"),
        (fussy, r"raised ConcretizationTypeError in .*test_optimizers.py, line \d+"),
        ("optax:lbfgs", "an update of optax:lbfgs raised TypeError"),
    ],
)
def test_a_bad_optimizer_is_named(function, message):
    with pytest.raises(LamerError, match=message):
        checked(function)


def test_settings_that_an_optimizer_would_ignore_are_named():
    assert checked("optax:lion") and not checked(own_rate)
    with pytest.raises(LamerError, match="beta2 has no effect on optax:lion"):
        checked("optax:lion", beta2=0.95)


def odd(rate):
    """Its state has a random key, bfloat16 and a boolean."""
    inner = optax.chain(optax.add_noise(0.1, 0.5, 0), optax.adam(rate, mu_dtype=jnp.bfloat16))
    return optax.apply_if_finite(inner, 3)


def counting(rate):
    return optax.GradientTransformation(lambda _: jnp.int32(7), lambda g, n, _: (g, n + 1))


def test_any_state_is_saved_and_read_back(tmp_path):
    algorithm = assemble(load_config("minesweeper_tiny"))
    model = first_params(algorithm)
    for number, function in enumerate([odd, counting, optax.sgd, optax.adafactor]):
        optimizer = Optimizer(function=lambda rate, _, function=function: function(rate))
        state = jax.jit(functools.partial(TrainState.start, optimizer=optimizer))(model)
        with Checkpoints(tmp_path / str(number), CheckpointConfig()) as store:
            store.save(1, state)
            store.wait()
            read = store.restore(1, state.placed(algorithm.model.hardware))
        state = state._replace(step=1)
        assert jax.tree.all(jax.tree.map(lambda a, b: (a == b).all(), read, state))


def test_an_optimizers_state_is_sharded_like_the_weights():
    settings = {"optim.function": "optax.contrib:muon", "mesh.fsdp": 2, "mesh.tensor": 2}
    algorithm = assemble(load_config("minesweeper_tiny", settings), Imagined(4, "gpu"))
    state = algorithm.model.shapes
    specs = {name: x.sharding.spec for name, x in named_leaves(state.optimizer).items()}
    moments = [spec for name, spec in specs.items() if name.endswith("mlp.up_proj.weight")]
    assert moments == [jax.P("tensor", "fsdp")]


@pytest.mark.slow
@pytest.mark.ci
def test_epochs_over_the_groups_that_are_kept_are_plain_steps_on_those_alone():
    settings = TINY | {"optim.function": "optax:sgd", "train.epochs": 2}
    config = load_config("minesweeper_tiny", settings | {"optim.max_grad_norm": 1e9})
    algorithm, model, trials, advantage = rolled_out(config)
    setup, optimizer = setup_of(algorithm, config), optimizer_of(config)
    program = jax.jit(functools.partial(update, optimizer=optimizer, setup=setup))
    one_gradient = jax.jit(functools.partial(gradient, setup=setup))
    start = TrainState.start(model, optimizer=optimizer)
    for kept in ([1, 1], [0, 1], [0, 0]):
        state, metrics = program(start, Batch(trials, advantage), kept=np.array(kept, bool))
        weights, tokens = jax.device_get(model), 0
        for task in [*np.flatnonzero(kept)] * 2:
            minibatch = jax.tree.map(lambda x, task=task: x[task][None], (trials, advantage))
            grads, _, more = jax.device_get(one_gradient(weights, Batch(*flat(minibatch)), None))
            weights, tokens = jax.tree.map(lambda w, g: w - 1e-3 * g, weights, grads), tokens + more
        for ours, theirs in zip(*map(jax.tree.leaves, (state.params, weights)), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=2e-7)
        assert metrics["update_tokens"] == tokens and metrics["skipped_updates"] == 0
        assert metrics["dropped_groups"] == 1 - np.mean(kept)
        assert metrics["logprob_gap"] < 1e-5 if any(kept) else np.isnan(metrics["logprob_gap"])


def trial(*rewards):
    return [step(attempt, reward) for attempt, reward in enumerate(rewards)]


def test_the_filters_worked_out_on_paper():
    split = [step(0, 0.1), step(0, 0.2)]
    trials = batch(
        [
            [trial(0, 0, 0), trial(0, 0, 0)],
            [trial(10), trial(0, 10)],  # the same total: 25 + 25
            [trial(0, 0, 4), trial(0, 0, 0)],
            [split, trial(0.3)],  # the same but for rounding
            [trial(10), []],  # The other has failed.
            [trial(2), trial(0, 0, 0)],
        ]
    )
    np.testing.assert_allclose(jax.jit(filters.reward_variance)(trials), [0, 50, 4, 0, 0, 1])
    config = TrainConfig(filter="top_variance", filter_share=0.25)
    for function, kept in ((filters.varied, [1, 2, 5]), (filters.top_variance, [1, 2])):
        assert np.flatnonzero(jax.jit(function, static_argnums=1)(trials, config)).tolist() == kept


def by_trial(trials, train):
    return trials.won.any(-1)


def standardised(trials, credit):
    return trials.reward / trials.reward.std()


def test_a_bad_filter_is_refused_and_an_unguarded_advantage_named():
    trials = batch([[trial(0), trial(1)]])
    with pytest.raises(LamerError, match=r"by_trial must return bool\[1\]"):
        hooks.try_out(
            "train.filter",
            load_config("minesweeper_tiny", {"train.filter": by_trial}).train,
            trials,
        )
    credit = load_config("minesweeper_tiny", {"credit.advantage_function": standardised}).credit
    assert (
        "standardised is not finite"
        in hooks.try_out("credit.advantage_function", credit, trials).warnings[0]
    )
