"""A CPU's loop over layers against the unrolled layers, which accelerators run."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from lamer_jax import load_config
from lamer_jax.algorithm import lowering
from lamer_jax.algorithm.build import assemble
from lamer_jax.model.architecture import Lora
from lamer_jax.model.attention import Kernels
from lamer_jax.model.cache import copy_positions, empty_cache
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.kv_cache import KEYS_AT_ONCE
from lamer_jax.model.layer_loop import loop_over_layers
from lamer_jax.model.layout import InLanes, Packed
from lamer_jax.model.matmul import project
from lamer_jax.model.random_weights import random_weights
from lamer_jax.model.weights import abstract_decoder
from tests.helpers.algorithms import first_update, only_env
from tests.helpers.decoder import ARCH, uncached
from tests.helpers.gradients import TINY, rolled_out
from tests.helpers.small_model import english_config, write_small_model

CPU = Kernels()
DEEP = dataclasses.replace(ARCH, layers=3)


def noisy(arch, dtype="float32"):
    """A model in which no weight is 0 or 1, so that all layers differ."""
    rng = np.random.default_rng(0)
    model = abstract_decoder(arch, dtype)
    return jax.tree.map(lambda w: jnp.asarray(rng.normal(0, 0.3, w.shape), w.dtype), model)


@pytest.mark.parametrize(
    ("extras", "remat", "dtype", "tolerance"),
    [
        ({"adapter_rank": 2}, False, "float32", 1e-4),
        ({"lora": Lora(2, 0.5)}, True, "float32", 1e-4),
        ({"lora": Lora(2, 0.5)}, False, "bfloat16", 0.15),
    ],
)
def test_the_loop_has_the_gradient_of_the_unrolled_layers(extras, remat, dtype, tolerance):
    model = noisy(dataclasses.replace(DEEP, **extras), dtype)
    tokens = positions = np.arange(32)[None]

    def gradient(forward, model):
        def loss(trained):
            return jnp.sin(jnp.float32(forward(model.updated(trained)))).sum()

        return jax.tree.leaves(jax.jit(lambda w: jax.grad(loss)(w).unstacked())(model.trained()))

    def looped(model):
        return model(tokens, positions, Packed(CPU, 32), remat=remat)[0]

    expected = gradient(lambda model: uncached(model, tokens), model)
    for ours, theirs in zip(gradient(looped, model.stacked(CPU)), expected, strict=True):
        assert np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs)


def test_a_batch_of_models_has_a_gradient_for_each():
    """Each layer multiplies by its weight, so a weight's gradient is the product of the others."""

    def product(weights):
        return loop_over_layers(
            lambda x, weight, _: x * weight, jnp.float32(1), [None] * 3, weights
        )

    weights = jnp.array([[2.0, 1], [3, 10], [5, 100]])
    gradients = jax.grad(lambda weights: jax.vmap(product, 1)(weights).sum())(weights)
    np.testing.assert_array_equal(gradients, [[15, 1000], [10, 100], [6, 10]])


def test_float32_activations_are_rounded_only_as_factors():
    x, matrix = jnp.array([[1 + 2**-10, 2**-10]]), jnp.ones((1, 2), jnp.bfloat16)
    assert project(x, matrix) == jnp.float32(1 + 2**-10)
    gradient = jax.grad(lambda x: project(x, matrix).sum())(x)
    assert gradient.dtype == jnp.float32 and (gradient == 1).all()


def test_layers_in_a_loop_decode_from_one_cache(monkeypatch):
    """Lane 0 gets its first six positions by a copy from lane 1."""
    monkeypatch.setitem(KEYS_AT_ONCE, "cpu", 4)
    model = noisy(dataclasses.replace(DEEP, lora=Lora(2, 0.5)))
    tokens = np.random.default_rng(0).integers(50, size=(2, 10))
    tokens[0, :6] = tokens[1, :6]
    positions = np.tile(np.arange(10), (2, 1))

    @jax.jit
    def extend(cache, tokens, positions, lanes=None):
        layout = InLanes(CPU, positions >= 0, lanes)
        return model.for_sampling()(tokens, positions, layout, cache)

    cache = empty_cache(DEEP, 2, 12, "float32", CPU)
    _, cache = extend(cache, tokens[1:, :6], positions[1:, :6], np.array([1]))
    cache = copy_positions(cache, jnp.int32(1), jnp.int32(0), jnp.int32(0), CPU)
    for i in range(6, 10):
        hidden, cache = extend(cache, tokens[:, i : i + 1], positions[:, i : i + 1])
        np.testing.assert_allclose(hidden[:, 0], uncached(model, tokens)[:, i], atol=1e-5)


def test_stacking_moves_the_trained_weights_and_can_be_undone():
    model = noisy(dataclasses.replace(DEEP, lora=Lora(2, 0.5), value_head=True))
    stacked = model.stacked(CPU)
    assert stacked.layers[1].mlp.up_proj.weight[...] is model.layers[1].mlp.up_proj.weight[...]
    assert len(jax.tree.leaves(stacked.trained())) == 7 * 2 + 2  # the factors and the value head
    jax.tree.map(np.testing.assert_array_equal, stacked.unstacked(), model)


def test_weights_drawn_layer_by_layer_are_those_of_the_whole_model():
    arch, key = dataclasses.replace(DEEP, tied=False), jax.random.key(3)
    expected = jax.jit(lambda key: Decoder(arch, nnx.Rngs(key)))(key)
    drawn = random_weights(expected, key)
    jax.tree.map(np.testing.assert_array_equal, drawn, expected)


def deep_config(layers, settings):
    sizes = {"model.scratch.layers": layers, "model.scratch.width": 16, "trial.turns": 2}
    return load_config("minesweeper_tiny", TINY | sizes | settings)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, pytest.param(2, marks=pytest.mark.ci)])
def test_a_step_is_the_same_with_and_without_the_loop(rank, tmp_path):
    """With the `plain` kernels a CPU unrolls its layers too. Only LoRA's state is stacked whole."""
    folder, results = write_small_model(tmp_path, layers=3), []
    for attention in ("auto", "plain"):
        settings = {"model.attention": attention, "env.reward": "shaped", "loss.kl_weight": 0.1}
        settings |= TINY | {"model.lora.rank": rank, "model.dtype": "float32"}
        algorithm, model, trials, _ = rolled_out(english_config(str(folder), settings))
        state, metrics = first_update(algorithm, model, trials)
        results.append((trials.tokens, state, jax.tree.map(float, metrics)))
    (tokens, state, metrics), (expected_tokens, expected_state, expected) = results
    np.testing.assert_array_equal(tokens, expected_tokens)
    assert metrics == pytest.approx(expected, rel=1e-3, abs=1e-5) and metrics["grad_norm"] > 0
    for ours, theirs in zip(*map(jax.tree.leaves, (state, expected_state)), strict=True):
        assert np.linalg.norm(ours - theirs) <= 0.02 * np.linalg.norm(theirs)


@pytest.mark.slow
@pytest.mark.parametrize("dtype, per_layer", [("bfloat16", 0), ("float32", 7)])
def test_a_deeper_model_has_no_more_products_to_compile(dtype, per_layer):
    """But for decoding in float32, where each of a layer's seven matrices is read in place."""
    counts = []
    for layers in (3, 6):
        env = only_env(assemble(deep_config(layers, {"model.dtype": dtype})))
        programs = lowering.rollout(env), lowering.update(env)
        counts.append([len(re.findall(r" dot\(", x.lower().compile().as_text())) for x in programs])
    (rollout, update), deeper = counts
    assert rollout and update and deeper == [rollout + 3 * per_layer, update]
