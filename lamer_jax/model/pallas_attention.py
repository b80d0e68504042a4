"""Flash attention over a packed microbatch, as Pallas kernels for the TPU.

Scores exist for one pair of blocks at a time, in the chip's fast memory, and a pair in which
nothing is visible is skipped.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from lamer_jax.model.attention import HIDDEN, Attend
from lamer_jax.model.visibility import popped_at, sees

_BLOCK = 512
_LANES = 128


def tree_attention(positions: jax.Array, interpret: bool) -> Attend:
    """Returns the attention function of one microbatch with int[T] `positions`.

    It computes the same as `blockwise_attention.tree_attention`. With `interpret` it runs on any
    platform, but slowly.
    """
    length = len(positions)
    block = min(_BLOCK, length + -length % _LANES)
    padding = -length % block
    popped = _popped(jnp.pad(positions, (0, padding)))

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, cache: Any) -> tuple[jax.Array, Any]:
        q, k, v = (jnp.pad(x[0], ((0, padding), (0, 0), (0, 0))).swapaxes(0, 1) for x in (q, k, v))
        return _flash(q, k, v, popped, block, interpret).swapaxes(0, 1)[None, :length], cache

    return attend


def _popped(positions: jax.Array) -> jax.Array:
    """Returns int[T]: each token's `popped_at`."""
    index = jnp.arange(len(positions))
    return jax.lax.map(
        lambda key: popped_at(key, positions[key], index, positions), index, batch_size=_LANES
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _flash(
    q: jax.Array, k: jax.Array, v: jax.Array, popped: jax.Array, block: int, interpret: bool
) -> jax.Array:
    """Computes attention. q and the result are [heads, T, D], and k and v are [kv_heads, T, D]."""
    return _forward(q, k, v, popped, block, interpret)[0]


def _forward(
    q: jax.Array, k: jax.Array, v: jax.Array, popped: jax.Array, block: int, interpret: bool
) -> tuple[jax.Array, tuple]:
    """Returns the output of `_flash`, and what its backward pass needs."""
    column = jax.ShapeDtypeStruct((*q.shape[:2], 1), jnp.float32)
    call = functools.partial(_call, q, k, v, popped, block, interpret)
    out, log_sum = call(_output_kernel, [], [q, column], [q, column, column])
    return out, (q, k, v, popped, out, log_sum)


def _backward(block: int, interpret: bool, saved: tuple, d_out: jax.Array) -> tuple:
    """Returns the gradients of q, k and v."""
    q, k, v, popped, out, log_sum = saved
    rows = [d_out, log_sum, (d_out.astype(jnp.float32) * out).sum(-1, keepdims=True)]
    call = functools.partial(_call, q, k, v, popped, block, interpret)
    (d_q,) = call(_d_query_kernel, rows, [q], [q])
    d_k, d_v = call(_d_key_value_kernel, rows, [k, v], [k, v], by_keys=True)
    return d_q, d_k, d_v, None


_flash.defvjp(_forward, _backward)


def _call(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    popped: jax.Array,
    block: int,
    interpret: bool,
    kernel: Callable,
    rows: list[jax.Array],
    outputs: list[Any],
    sums: list[Any],
    by_keys: bool = False,
) -> list[jax.Array]:
    """Runs `kernel` on every pair of a block of queries and a block of keys.

    The kernel also gets the queries' `rows`. It accumulates in float32 blocks shaped like `sums`,
    and writes `outputs`: for each block of queries, or if `by_keys` for each block of keys.
    """
    blocks = q.shape[1] // block
    group = len(q) // len(k)
    grid = (len(k), blocks, group * blocks) if by_keys else (len(q), blocks, blocks)

    def pair(head: Any, outer: Any, inner: Any) -> tuple:
        """Returns the query head, the query block and the key block at a point of the grid."""
        if by_keys:
            return head * group + jax.lax.div(inner, blocks), jax.lax.rem(inner, blocks), outer
        return head, outer, inner

    def spec(like: Any, of_keys: bool) -> pl.BlockSpec:
        """Returns which block of the array `like` each point of the grid gets."""

        def where(*point: Any) -> tuple:
            head, i, j = pair(*point[:3])
            # Past the diagonal the block stays the same, and so is not fetched again.
            i, j = (jnp.maximum(i, j), j) if by_keys else (i, jnp.minimum(i, j))
            if like is popped:
                return 0, j
            return (jax.lax.div(head, group), j, 0) if of_keys else (head, i, 0)

        return pl.BlockSpec((1, block) if like is popped else (None, block, like.shape[-1]), where)

    def body(reach: Any, popped: Any, q: Any, k: Any, *refs: Any) -> None:
        """Runs `kernel` on one pair. `reach` is the latest `popped_at` in each block of keys."""
        _, i, j = pair(*map(pl.program_id, range(3)))
        first = pl.program_id(2) == 0
        last = pl.program_id(2) == grid[2] - 1

        def scores() -> jax.Array:
            row, column = (jax.lax.broadcasted_iota(jnp.int32, (block, block), d) for d in (0, 1))
            row, column = row + i * block, column + j * block
            visible = sees(row, column, popped[...])
            return jnp.where(visible, _dot(q[...], k[...], 1) * q.shape[-1] ** -0.5, HIDDEN)

        live = (j <= i) & (i * block < reach[j])
        kernel(first, live, last, scores, q, k, *refs)

    return pl.pallas_call(
        body,
        out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=grid,
            in_specs=[
                spec(popped, of_keys=True),
                spec(q, of_keys=False),
                spec(k, of_keys=True),
                spec(v, of_keys=True),
                *(spec(x, of_keys=False) for x in rows),
            ],
            out_specs=[spec(x, by_keys) for x in outputs],
            scratch_shapes=[pltpu.VMEM((block, x.shape[-1]), jnp.float32) for x in sums],
        ),
        compiler_params=pltpu.CompilerParams(("parallel", "parallel", "arbitrary")),
        interpret=interpret,
    )(popped.reshape(blocks, block).max(-1), popped[None], q, k, v, *rows)


def _output_kernel(first: Any, live: Any, last: Any, scores: Callable, *refs: Any) -> None:
    """Accumulates the output and the log-sum-exp of a block of queries, by an online softmax."""
    _, _, v, out, log_sum, weighted, largest, total = refs

    @pl.when(first)
    def begin() -> None:
        _clear(weighted, total)
        largest[...] = jnp.full(largest.shape, HIDDEN, jnp.float32)

    @pl.when(live)
    def add() -> None:
        score = scores()
        new_largest = jnp.maximum(largest[...], score.max(-1, keepdims=True))
        weights = jnp.exp(score - new_largest)
        rescale = jnp.exp(largest[...] - new_largest)
        weighted[...] = rescale * weighted[...] + _dot(weights, v[...])
        total[...] = rescale * total[...] + weights.sum(-1, keepdims=True)
        largest[...] = new_largest

    @pl.when(last)
    def end() -> None:
        out[...] = (weighted[...] / total[...]).astype(out.dtype)
        log_sum[...] = largest[...] + jnp.log(total[...])


def _d_query_kernel(first: Any, live: Any, last: Any, scores: Callable, *refs: Any) -> None:
    """Accumulates the gradient of a block of queries."""
    _, k, v, d_out, log_sum, mean, d_q, sum_q = refs
    pl.when(first)(lambda: _clear(sum_q))

    @pl.when(live)
    def add() -> None:
        sum_q[...] += _dot(_d_scores(scores(), v, d_out, log_sum, mean)[1], k[...])

    @pl.when(last)
    def end() -> None:
        d_q[...] = sum_q[...].astype(d_q.dtype)


def _d_key_value_kernel(first: Any, live: Any, last: Any, scores: Callable, *refs: Any) -> None:
    """Accumulates the gradients of a block of keys and of their values."""
    q, _, v, d_out, log_sum, mean, d_k, d_v, sum_k, sum_v = refs
    pl.when(first)(lambda: _clear(sum_k, sum_v))

    @pl.when(live)
    def add() -> None:
        weights, d_score = _d_scores(scores(), v, d_out, log_sum, mean)
        sum_k[...] += _dot(d_score.T, q[...])
        sum_v[...] += _dot(weights.T, d_out[...])

    @pl.when(last)
    def end() -> None:
        d_k[...], d_v[...] = sum_k[...].astype(d_k.dtype), sum_v[...].astype(d_v.dtype)


def _d_scores(
    score: jax.Array, v: Any, d_out: Any, log_sum: Any, mean: Any
) -> tuple[jax.Array, jax.Array]:
    """Returns the softmax's weights, and the gradient with respect to the unscaled scores."""
    weights = jnp.exp(score - log_sum[...])
    return weights, weights * (_dot(d_out[...], v[...], 1) - mean[...]) * v.shape[-1] ** -0.5


def _dot(x: jax.Array, y: jax.Array, over: int = 0) -> jax.Array:
    """Contracts the last axis of `x` with axis `over` of `y`, in `y`'s dtype, into float32."""
    precision = jax.lax.Precision.HIGHEST if y.dtype == jnp.float32 else None
    return jax.lax.dot_general(
        x.astype(y.dtype), y, (((1,), (over,)), ((), ())), precision, jnp.float32
    )


def _clear(*refs: Any) -> None:
    for ref in refs:
        ref[...] = jnp.zeros(ref.shape, ref.dtype)
