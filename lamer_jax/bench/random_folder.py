"""A Hugging Face folder with random weights at Qwen3's shapes, which every trainer can load."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy
import tokenizers

from lamer_jax import text
from lamer_jax.bench import train_cases
from lamer_jax.model.architecture import Architecture
from lamer_jax.model.config_json import describe
from lamer_jax.model.files import WEIGHTS
from lamer_jax.model.names import file_name
from lamer_jax.model.weights import abstract_decoder, named_leaves

_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_random_model(arch: Architecture, out: Path) -> None:
    """Writes a model of the shape `arch`, with a stand-in tokenizer, as the folder `out`."""
    out.mkdir()
    _tokenizer().save(str(out / "tokenizer.json"))
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": _SPECIAL[0],
        "eos_token": _SPECIAL[2],
        "chat_template": _TEMPLATE,
    }
    (out / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    config = describe(arch) | {"max_position_embeddings": 8192}
    (out / "config.json").write_text(json.dumps(config))

    # Drawing billions of numbers would take minutes, so all matrices repeat a prime number of them.
    drawn = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(ml_dtypes.bfloat16)
    shapes = named_leaves(abstract_decoder(arch, "bfloat16"))
    entries = np.resize(drawn, len(shapes) + max(leaf.size for leaf in shapes.values()))
    weights = {}
    for offset, (name, leaf) in enumerate(shapes.items()):
        matrix = entries[offset : offset + leaf.size].reshape(leaf.shape)
        weights[file_name(name)] = matrix if leaf.ndim > 1 else np.ones_like(matrix)
    safetensors.numpy.save_file(weights, out / WEIGHTS, {"format": "pt"})


def _tokenizer() -> tokenizers.Tokenizer:
    """Returns a byte-level BPE with a token for each word of the prompts, and for each digit."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    steps = tokenizers.pre_tokenizers
    tokenizer.pre_tokenizer = steps.Sequence(
        [steps.Digits(individual_digits=True), steps.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=_SPECIAL, initial_alphabet=steps.ByteLevel.alphabet(), show_progress=False
    )
    wordings = [path.read_text() for path in Path(text.__file__).parent.glob("wordings/*.yaml")]
    tokenizer.train_from_iterator([*wordings, *train_cases.questions(), "Row ? ."], trainer)
    return tokenizer
