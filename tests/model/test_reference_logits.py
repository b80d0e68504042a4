"""The decoder against `transformers`, in float32."""

import jax
import numpy as np
import pytest
import transformers

from lamer_jax.model.architecture import read_architecture
from lamer_jax.model.files import ModelFiles
from lamer_jax.model.weights import abstract_decoder, load_decoder

torch = pytest.importorskip("torch", reason="needs torch: install the extra `reference`")

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,  # so that all three bands matter in a short text
}
FAMILIES = {
    "qwen2": {"tie_word_embeddings": False},
    "qwen3": {"tie_word_embeddings": True, "head_dim": 24},
    "llama": {"tie_word_embeddings": False, "rope_parameters": LLAMA3_ROPE, "head_dim": 32},
}


def compare(name, tokens):
    files = ModelFiles.find(str(name))
    model = load_decoder(
        abstract_decoder(read_architecture(files.folder), "float32"), files.weights()
    )
    forward = jax.jit(lambda m, t: m.head.logits(m(t, np.arange(t.shape[1])[None])[0]))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        expected = theirs(torch.tensor(tokens)).logits.numpy()
    assert expected.std() > 0.5
    np.testing.assert_allclose(forward(model, tokens), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("shard", "dtype"), [("1GB", "float32"), ("20KB", "bfloat16")])
@pytest.mark.parametrize("family", FAMILIES)
def test_random_models(tmp_path, family, shard, dtype):
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=97,
        hidden_size=64,
        intermediate_size=80,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        **FAMILIES[family],
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():  # Biases start at 0 and norms at 1.
        weight.data.normal_("norm" in name, 0.2)
    model.to(getattr(torch, dtype)).save_pretrained(tmp_path, max_shard_size=shard)
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == (shard == "20KB")
    compare(tmp_path, np.random.default_rng(0).integers(97, size=(2, 150)))


@pytest.mark.slow
@pytest.mark.ci
def test_smollm2(smol_name):
    text = "Row 1: ? . 1 ?\nRow 2: 1 2 ? ?\nWhich cell is safe to open, and why? " * 4
    compare(
        smol_name, np.array([transformers.AutoTokenizer.from_pretrained(smol_name).encode(text)])
    )
