"""Small random models of Qwen3.5's architecture, made without torch."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers

from lamer_jax.model.architecture import LinearShape, as_qwen3_5
from lamer_jax.model.config_json import describe
from lamer_jax.model.weights import abstract_decoder, named_leaves
from tests.helpers.decoder import ARCH
from tests.helpers.small_model import TEMPLATE, write_small_model

HYBRID = as_qwen3_5(ARCH, LinearShape(key_heads=2, value_heads=4, key_size=8, value_size=6), 2)
# Unlike Qwen3's, the template itself opens the block of thinking.
OPENS_THINKING = TEMPLATE.replace(
    "{% endif %}{% endif %}", "{% else %}<think>\n{% endif %}{% endif %}"
)


def remembering(arch):
    """A random model whose heads forget slowly, so that a wrong state shows long afterwards."""
    rng, like = np.random.default_rng(0), abstract_decoder(arch, "float32")
    weights = [
        jnp.float32(rng.normal(-4 if "A_log" in name else 0, 0.3, weight.shape))
        + name.endswith("attn.norm.weight")
        for name, weight in named_leaves(like).items()
    ]
    return jax.tree.unflatten(jax.tree.structure(like), weights)


def write_published(folder, layers=2):
    """A folder in the form of a published one, with weights that a text model does not use."""
    write_small_model(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(OPENS_THINKING)
    (folder / "generation_config.json").unlink()
    vocab = tokenizer.get_vocab_size() + 40
    arch = dataclasses.replace(HYBRID, vocab=vocab, layers=layers, tied=True)
    text = describe(arch) | {"eos_token_id": 0}
    config = {"model_type": "qwen3_5", "text_config": text, "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config))
    weights = named_leaves(remembering(arch))
    weights = {f"model.language_model.{name}": np.array(x) for name, x in weights.items()}
    weights |= {name: np.ones(2, np.float32) for name in ("model.visual.pos", "mtp.fc.weight")}
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
