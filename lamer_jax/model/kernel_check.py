"""Compares a device's attention kernels with softmax(q k) v, written out in float32.

An error is that of the worst token, so that one wrong lane or row cannot hide among the others.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lamer_jax.errors import exhausted, first_line
from lamer_jax.model.architecture import Architecture
from lamer_jax.model.attention import NAMES, Kernels
from lamer_jax.model.kv_cache import cached, empty_kv_cache
from lamer_jax.model.tree_attention import tree_attention

ATTENTION_TOLERANCE = {"float32": 1e-4, "bfloat16": 0.04}

# Each is long enough for several blocks of every kernel.
_CACHE = 1100
_CHUNK = 256
_MICROBATCH = 2048
_DEPTH = 700
# Where each lane decodes: at both ends of the cache, and on either side of a block's edge.
_DECODED = np.array([0, 1, 63, 128, 511, 512, 777, _CACHE - 1])
# A prefill's rows: lane, first position and tokens. Two share a lane, and one is idle.
_ROWS = np.array([(6, 400, _CHUNK), (6, 400 + _CHUNK, 101), (3, 0, 77), (7, 0, 0)])


def checked(kernels: Kernels, arch: Architecture, dtype: str) -> Kernels:
    """Returns `kernels`, with plain attention in place of each that fails or gives other results.

    The plain kernel and a CPU's are ordinary XLA operations, which the tests cover. Only those
    that depend on an accelerator and its libraries are tried here, on a small case.
    """
    if kernels.platform == "cpu":
        return kernels
    kv_heads = min(arch.kv_heads, 2)
    small = dataclasses.replace(
        arch, kv_heads=kv_heads, heads=arch.heads // arch.kv_heads * kv_heads
    )
    for use, stage, measure in (
        ("cache", "rollout", cache_errors),
        ("update", "update", update_errors),
    ):
        name = getattr(kernels, use)
        failure = None if name == "plain" else _failure(measure, small, dtype, kernels)
        if failure:
            reason = f"{NAMES.get(name, name)} failed its check for the {stage}: {failure}"
            if kernels.reason:
                reason = f"{kernels.reason}; {reason}"
            changes: dict[str, Any] = {use: "plain", "reason": reason, "failed_check": True}
            kernels = dataclasses.replace(kernels, **changes)
    return kernels


def _failure(
    measure: Callable[..., dict[str, float]], arch: Architecture, dtype: str, kernels: Kernels
) -> str | None:
    """Returns what is wrong with the kernel that `measure` tries, if anything."""
    try:
        errors = measure(arch, dtype, kernels)
    except Exception as error:  # cuDNN, Pallas and their compilers raise many kinds.
        if exhausted(error):
            raise
        return first_line(error)[:200]
    for name, value in errors.items():
        if not value <= ATTENTION_TOLERANCE[dtype]:  # NaN fails too.
            return f"the relative error of {name} is {value:.2g}"
    return None


def cache_errors(arch: Architecture, dtype: str, kernels: Kernels) -> dict[str, float]:
    """Returns the relative errors of prefill and of decoding.

    In the cache that they attend to, stale entries follow each context.
    """
    rng = np.random.default_rng(0)
    lanes = len(_DECODED)

    def attend(qkv: tuple, cache: Any, positions: Any, live: Any, rows: Any) -> tuple:
        q, k, v = qkv
        return cached(positions, live, rows, kernels)(q, k, v, cache)

    @jax.jit
    def filled(k: jax.Array, v: jax.Array) -> Any:
        """Returns a full cache. Its layout depends on the kernel, so it is written by `cached`."""
        positions = jnp.tile(jnp.arange(_CACHE), (lanes, 1))
        q = k.repeat(arch.heads // arch.kv_heads, 2)
        cache = empty_kv_cache(arch, lanes, _CACHE, dtype, kernels)
        return attend((q, k, v), cache, positions, positions >= 0, jnp.arange(lanes))[1]

    # The keys and values that the cache should hold, for the reference.
    shape = (lanes, _CACHE, arch.kv_heads, arch.head_size)
    contents = [_normal(rng, shape, dtype), _normal(rng, shape, dtype)]
    cache = filled(*contents)
    compiled = jax.jit(attend)

    def error(positions: np.ndarray, live: np.ndarray, rows: np.ndarray | None) -> float:
        """Writes random tokens to the cache, and returns the error of their attention."""
        nonlocal cache
        qkv = _inputs(rng, arch, positions.shape, dtype)
        q, *new = qkv
        out, cache = compiled(qkv, cache, positions, live, rows)
        lane = np.arange(lanes) if rows is None else rows
        for old, part in zip(contents, new, strict=True):
            old[lane[np.nonzero(live)[0]], positions[live]] = part[live]
        visible = np.arange(_CACHE) <= positions[..., None]
        return _error(out, _reference(q, contents[0][lane], contents[1][lane], visible), live)

    lane, first, count = _ROWS.T
    prefill = error(first[:, None] + np.arange(_CHUNK), np.arange(_CHUNK) < count[:, None], lane)
    # The lanes that idle first go second, which shows whether their caches have been left alone.
    even = np.arange(lanes) % 2 == 0
    decoding = [error((_DECODED * busy)[:, None], busy[:, None], None) for busy in (even, ~even)]
    return {"decoding": float(np.max(decoding)), "prefill": prefill}


def update_errors(arch: Architecture, dtype: str, kernels: Kernels) -> dict[str, float]:
    """Returns the relative errors of the update's attention and of its gradients.

    The case is a packed microbatch with branches and padding.
    """
    rng = np.random.default_rng(1)
    branches = [(0, _DEPTH), (300, 650), (649, 690), (1, 520), (0, 90), (40, 333)]
    positions = np.concatenate([np.arange(first, end) for first, end in branches])
    positions = np.pad(positions, (0, _MICROBATCH - len(positions)))
    visible = np.zeros((1, _MICROBATCH, _MICROBATCH), bool)
    stack: list[int] = []
    for index, position in enumerate(positions):
        stack[position:] = [index]
        visible[0, index, stack] = True

    def under_test(positions: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return tree_attention(positions, _DEPTH, kernels)(q, k, v, None)[0]

    def plain(visible: jax.Array, *qkv: jax.Array) -> jax.Array:
        return _reference(*qkv, visible)

    @functools.partial(jax.jit, static_argnums=0)
    def output_and_gradients(
        function: Any, layout: jax.Array, qkv: tuple, d_out: jax.Array
    ) -> tuple:
        out, backward = jax.vjp(functools.partial(function, layout), *qkv)
        return out, *backward(d_out)

    qkv = _inputs(rng, arch, (1, _MICROBATCH), dtype)
    inputs = qkv, _normal(rng, qkv[0].shape, dtype)
    actual = output_and_gradients(under_test, positions, *inputs)
    expected = output_and_gradients(
        plain, visible, *jax.tree.map(lambda x: x.astype(np.float32), inputs)
    )
    out, *gradients = (_error(a, b) for a, b in zip(actual, expected, strict=True))
    return {"update": out, "gradients": float(np.max(gradients))}


@jax.jit
def _reference(q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> jax.Array:
    """Computes attention under `visible`, bool[B, T, S], with no code of the model's."""
    k, v = (x.astype(jnp.float32).repeat(q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = jnp.einsum("bthd,bshd->bhts", q.astype(jnp.float32), k, precision="highest")
    weights = jax.nn.softmax(jnp.where(visible[:, None], scores / q.shape[-1] ** 0.5, -jnp.inf))
    return jnp.einsum("bhts,bshd->bthd", weights, v, precision="highest")


def _inputs(rng: np.random.Generator, arch: Architecture, rows: tuple, dtype: str) -> tuple:
    """Returns random queries, keys and values, each [*rows, its heads, head_size]."""
    heads = arch.heads, arch.kv_heads, arch.kv_heads
    return tuple(_normal(rng, (*rows, count, arch.head_size), dtype) for count in heads)


def _normal(rng: np.random.Generator, shape: tuple, dtype: str) -> np.ndarray:
    return rng.standard_normal(shape, np.float32).astype(jnp.dtype(dtype))


def _error(actual: Any, expected: Any, live: Any = ...) -> float:
    """Returns the largest relative error among the `live` tokens of [B, T, heads, D] arrays.

    An error is relative to the token's own norm, or to the median norm if that is larger. The
    result is infinite if any token, live or idle, is not finite.
    """
    actual, expected = (np.asarray(x).astype(np.float32) for x in (actual, expected))
    if not np.isfinite(actual).all():
        return np.inf
    distance = np.linalg.norm(actual - expected, axis=(2, 3))[live]
    size = np.linalg.norm(expected, axis=(2, 3))[live]
    return float((distance / np.maximum(size, np.median(size))).max())
