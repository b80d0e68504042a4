"""The decoder against `transformers`, in float32."""

import jax
import numpy as np
import pytest
import transformers

from lamer_jax.model.config_json import read_architecture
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


def compare(name, tokens, tolerance=1e-3):
    files = ModelFiles.find(str(name))
    model = load_decoder(
        abstract_decoder(read_architecture(files.folder), "float32"), files.weights()
    )
    forward = jax.jit(lambda m, t: m.head.logits(m(t, np.arange(t.shape[1])[None])[0]))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        expected = theirs(torch.tensor(tokens)).logits.numpy()
    assert expected.std() > 0.5
    np.testing.assert_allclose(forward(model, tokens), expected, atol=tolerance, rtol=0)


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


LINEAR, FULL = "linear_attention", "full_attention"


@pytest.mark.parametrize(
    ("kinds", "linear", "length", "published"),
    [
        ([LINEAR, LINEAR, LINEAR, FULL], (2, 4, 16, 8, 4), 37, True),
        ([FULL, LINEAR, FULL], (1, 3, 64, 24, 2), 150, False),
        ([LINEAR, FULL], (2, 2, 8, 16, 1), 3, False),
    ],
)
def test_random_models_of_qwen3_5(tmp_path, kinds, linear, length, published):
    names = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    text = {f"linear_{name}": size for name, size in zip(names, linear, strict=True)}
    text |= {"layer_types": kinds, "num_hidden_layers": len(kinds), "head_dim": 32}
    text |= {"vocab_size": 97, "hidden_size": 48, "intermediate_size": 80}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": published}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4}
    text["rope_parameters"] |= {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}
    torch.manual_seed(0)
    if published:
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        config = transformers.Qwen3_5Config(
            text_config=text, vision_config=vision, tie_word_embeddings=True
        )
        model = transformers.Qwen3_5ForConditionalGeneration(config)
    else:
        model = transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**text))
    for name, weight in model.named_parameters():
        # With a low A_log the heads remember, and a mistake between chunks shows.
        weight.data.normal_(-3 if "A_log" in name else name.endswith("attn.norm.weight"), 0.2)
    model.save_pretrained(tmp_path)
    compare(tmp_path, np.random.default_rng(0).integers(97, size=(2, length)), tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.ci
def test_smollm2(smol_name):
    text = "Row 1: ? . 1 ?\nRow 2: 1 2 ? ?\nWhich cell is safe to open, and why? " * 4
    compare(
        smol_name, np.array([transformers.AutoTokenizer.from_pretrained(smol_name).encode(text)])
    )
