"""The check of the attention kernels, with a stand-in for cuDNN."""

import jax

from lamer_jax.model import kernel_check
from lamer_jax.model.architecture import Architecture
from tests.helpers.decoder import CUDNN

ARCH = Architecture(vocab=50, width=16, layers=1, heads=4, kv_heads=4, head_size=8, mlp=16)


def stand_in_for_cudnn(monkeypatch, change=lambda k: k):
    plain = jax.nn.dot_product_attention

    def kernel(q, k, v, *, implementation, **rest):
        return plain(q, change(k) if implementation == "cudnn" else k, v, **rest)

    monkeypatch.setattr(jax.nn, "dot_product_attention", kernel)


def test_a_sound_kernel_is_kept(monkeypatch):
    stand_in_for_cudnn(monkeypatch)
    assert kernel_check.checked(CUDNN, ARCH, "bfloat16") == CUDNN


def test_a_wrong_backward_pass_gives_only_the_update_the_plain_kernel(monkeypatch):
    stand_in_for_cudnn(monkeypatch, jax.lax.stop_gradient)
    kernels = kernel_check.checked(CUDNN, ARCH, "bfloat16")
    assert (kernels.cache, kernels.update) == ("cudnn", "plain")
    assert "cuDNN failed its check for the update: the relative error of gradients" in str(kernels)
