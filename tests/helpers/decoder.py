"""A tiny decoder's architecture, its pass without a cache, and a choice of kernels."""

import jax
import jax.numpy as jnp

from lamer_jax.model.architecture import Architecture
from lamer_jax.model.attention import Kernels

ARCH = Architecture(
    vocab=50, width=16, layers=2, heads=4, kv_heads=2, head_size=8, mlp=24, qk_norm=True
)


@jax.jit
def uncached(model, tokens):
    return model(tokens, jnp.arange(tokens.shape[1])[None])[0]


CUDNN = Kernels("gpu", "cudnn", "cudnn")
