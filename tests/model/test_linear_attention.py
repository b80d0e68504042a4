"""Linear attention: the rule against its definition, and shared prefixes against whole texts."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lamer_jax.learn.packing import pack, read_microbatch
from lamer_jax.model import delta_rule
from lamer_jax.model.attention import Kernels
from lamer_jax.model.cache import Reuse, copy_positions, empty_cache
from lamer_jax.model.kinds import alignment
from lamer_jax.model.layout import InLanes, Packed
from tests.helpers.batches import batch, step
from tests.helpers.decoder import uncached
from tests.helpers.qwen3_5 import HYBRID, remembering

CPU = Kernels()


def by_definition(memory, q, k, v, log_alpha, beta):
    """The rule for one head, a token at a time and in float64."""
    outputs = []
    for i in range(len(q)):
        memory = np.exp(log_alpha[i]) * memory
        memory = memory + np.outer(k[i], beta[i] * (v[i] - memory.T @ k[i]))
        outputs.append(memory.T @ q[i])
    return np.array(outputs), memory


@pytest.mark.parametrize("case", ["random", "one key again and again", "instant forgetting"])
def test_chunks_and_single_tokens_follow_the_definition(case):
    rng = np.random.default_rng(0)
    q, k, v = rng.normal(size=(3, 4, 64, 2, 8))
    log_alpha, beta = -rng.random((4, 64, 2)) / 20, rng.random((4, 64, 2))
    if case == "one key again and again":
        k, log_alpha, beta = k[:1, :1] + 0 * k, 0 * log_alpha, 1 + 0 * beta
    if case == "instant forgetting":
        log_alpha[:, ::7] = -30
    x = delta_rule.Inputs(q, k / np.linalg.norm(k, axis=-1, keepdims=True), v, log_alpha, beta)
    initial, parent = rng.normal(size=(2, 2, 8, 8)), np.array([1, 2, 2, 0])
    as_float32 = jax.tree.map(jnp.float32, (initial, x))
    output, after = jax.jit(delta_rule.chunks, static_argnums=3)(*as_float32, parent, "highest")
    firsts = jax.tree.map(lambda array: array[::3, 0], as_float32[1])
    single, _ = delta_rule.one_token(as_float32[0][::-1], firsts)
    np.testing.assert_allclose(single, output[::3, 0], atol=1e-4)
    for head in range(2):
        memories = list(initial[:, head])
        for i in range(4):
            expected, memory = by_definition(memories[parent[i]], *(a[i, :, head] for a in x))
            memories.append(memory)
            np.testing.assert_allclose(output[i, :, head], expected, atol=2e-4)
            np.testing.assert_allclose(after[i, head], memory, atol=1e-4)


def random_tree(rng, count, longest):
    """Tokens in which each text branches from an earlier one, and its prompt's and reply's size."""
    tokens = rng.integers(50, size=(count, longest))
    for i in range(1, count):
        common = rng.choice([rng.integers(longest), 16, 32])
        tokens[i, :common] = tokens[rng.integers(i), :common]
    live = rng.random(count) < 0.9
    replies = rng.integers(1, 20, count)
    return tokens, rng.integers(1, longest - replies + 1) * live, replies * live


@pytest.mark.parametrize("layers", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_packed_gradients_equal_unpacked_ones_on_random_trees(layers):
    """With four layers a CPU loops over them. The loss weights the states that predict replies."""
    model = remembering(dataclasses.replace(HYBRID, layers=layers))
    count, longest, length = 8, 70, 160
    blank = jax.tree.map(lambda x: x[0, 0], batch([[[step()] * count]], padding=0))

    @jax.jit
    @jax.value_and_grad
    def packed(model, steps, weights, number):
        packing = pack(steps, length, alignment=alignment(model.arch))
        read = read_microbatch(steps, packing, number, length)
        hidden, _ = model(read.tokens[None], read.positions[None], Packed(CPU, 80))
        return (hidden[0] * weights[read.step, read.positions]).sum(where=read.trained[:, None])

    @jax.jit
    @jax.value_and_grad
    def unpacked(model, steps, weights):
        index = jnp.arange(longest) - (steps.prompt_length[:, None] - 1)
        predicts = (index >= 0) & (index < steps.reply_length[:, None])
        return (uncached(model, steps.tokens) * weights).sum(where=predicts[..., None])

    packings, shared = jax.jit(lambda steps: pack(steps, length, alignment=16)), 0
    for seed in range(12):
        rng = np.random.default_rng(seed)
        tokens, prompts, replies = random_tree(rng, count, longest)
        steps = blank._replace(tokens=tokens, prompt_length=prompts, reply_length=replies)
        weights, packing = rng.normal(size=(count, longest, HYBRID.width)), packings(steps)
        parts = [packed(model, steps, weights, n) for n in range(packing.microbatches)]
        ours = jax.tree.map(lambda *each: np.sum(each, axis=0), *parts)
        for a, b in zip(
            *map(jax.tree.leaves, (ours, unpacked(model, steps, weights))), strict=True
        ):
            np.testing.assert_allclose(a, b, atol=2e-4 * np.abs(b).max() + 1e-4)
        shared += packing.shared.sum()
    assert shared > 500


@pytest.mark.parametrize("layers", [2, 4])
def test_a_lane_goes_on_from_a_saved_state_of_its_own_or_of_another(layers):
    """States are saved every 32 tokens. Lane 0 is cut to 32, and lane 1 gets 64 by a copy."""
    arch = dataclasses.replace(HYBRID, layers=layers)
    model, rng = remembering(arch), np.random.default_rng(0)
    old, *texts = rng.integers(50, size=(4, 96))
    texts = np.array(texts)
    texts[0, :32], texts[1, :64] = old[:32], old[:64]

    @jax.jit
    def extend(cache, tokens, positions, live, lanes=None):
        return model(tokens, positions, InLanes(CPU, live, lanes), cache)

    def prefill(cache, tokens, *rows):
        lanes, first, count = np.array(rows).T
        positions, live = first[:, None] + np.arange(16), np.arange(16) < count[:, None]
        return extend(cache, tokens[lanes[:, None], positions], positions, live, lanes)[1]

    cache = jax.tree.map(jnp.ones_like, empty_cache(arch, 3, 200, "float32", CPU))
    assert Reuse.of(cache) == Reuse(32)
    cache = prefill(cache, old[None], (0, 0, 16), (0, 16, 16), (0, 32, 16))
    cache = prefill(cache, old[None], (0, 48, 16), (0, 64, 7), (0, 80, 0))
    cache = copy_positions(cache, jnp.int32(0), jnp.int32(1), jnp.int32(0), CPU)
    cache = prefill(cache, texts, (0, 32, 16), (0, 48, 2), (1, 64, 1))
    filled, expected = np.array([50, 65, 0]), np.asarray(uncached(model, texts))
    for _ in range(12):
        live = rng.random(3) < 0.7
        tokens = texts[np.arange(3), filled]
        hidden, cache = extend(cache, tokens[:, None], (filled * live)[:, None], live[:, None])
        np.testing.assert_allclose(hidden[live, 0], expected[np.arange(3), filled][live], atol=1e-4)
        filled += live


@pytest.mark.parametrize(
    ("common", "prefilled", "kept"), [(70, 90, 64), (63, 90, 32), (70, 64, 32), (5, 0, 0)]
)
def test_a_prompt_starts_from_the_last_saved_state_that_leaves_a_token(common, prefilled, kept):
    assert Reuse(32).taken(common, prefilled) == kept
    assert Reuse(1).taken(common, prefilled) == min(common, prefilled)
    assert (Reuse(32).offered(80, 60), Reuse(1).offered(80, 60)) == (60, 80)
