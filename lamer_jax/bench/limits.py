"""The peak rates of a device, from its data sheet or else as measured."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from lamer_jax.model.matmul import einsum
from lamer_jax.sizing.devices import find_card


class Limit(NamedTuple):
    """A device's peak rate, and where the figure comes from."""

    per_second: float
    source: str  # "data sheet" or "measured"


def bandwidth(device: Any) -> Limit:
    """Returns the device's memory bandwidth, in bytes a second."""
    card = find_card(device.device_kind)
    return Limit(card.bandwidth, "data sheet") if card else Limit(_memory_rate(), "measured")


def flops(device: Any, dtype: str) -> Limit:
    """Returns the device's peak FLOP/s in `dtype`. A data sheet's figure is for bfloat16 only."""
    card = find_card(device.device_kind) if dtype == "bfloat16" else None
    if card:
        return Limit(card.flops, "data sheet")
    return Limit(matmul_rate(dtype), "measured")


def matmul_rate(dtype: str) -> float:
    """Measures the FLOP/s of the default device on large square matrices."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    x = jax.random.normal(jax.random.key(0), (size, size), dtype)
    return 2 * size**3 / _seconds(lambda x: einsum("ij,jk->ik", x, x), x)


def _memory_rate() -> float:
    """Measures bytes a second, in the faster of two ways to read a matrix that no cache holds."""
    x = jnp.ones((2**17 if jax.default_backend() == "cpu" else 2**19, 2048))
    sum_seconds = _seconds(lambda x: x.sum(1), x)
    product_seconds = _seconds(lambda x: x @ x[0], x)
    return x.nbytes / min(sum_seconds, product_seconds)


def _seconds(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> float:
    """Compiles `function`, calls it for a second, and returns the median time of a call."""
    compiled = jax.jit(function).lower(x).compile()
    times: list[float] = []
    while sum(times) < 1:
        start = time.perf_counter()
        compiled(x).block_until_ready()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
