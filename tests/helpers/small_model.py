"""A Hugging Face folder with a random Qwen3 model and an awkward tokenizer, made without torch.

Like Qwen's it has several end tokens and more embedding rows than tokens. Many of its tokens
straddle a tag or hold part of a character.
"""

import json

import numpy as np
import safetensors.numpy
import tokenizers

from lamer_jax.config.files import read_config

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
CORPUS = [
    'So <action>(1, 2)</action>. <remark>"Avoid it."</remark>\n <remark>.</remark>, é√ ',
    "Row 1: ? . 1 ?\nRow 2: * ? ? .\nTurn 1: (2, 3), a mine\nAttempt 1, which failed:\n",
    "You are playing MineSweeper on a board of rows and columns that hides mines. Open every "
    "safe cell to win. This attempt, from the board at the start is a closed an open with no "
    "mine among its neighbours. Each turn you the and Think step by step, then end, as plan",
]
# Cuts like Qwen's and Llama 3's: a word takes the mark before it, and marks the newlines after.
CUTS = r"[^\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+\n*|\s*\n+|\s+(?!\S)|\s+"
WIDTH, HEAD, MLP = 16, 8, 24


def write_small_model(folder, layers=2):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    steps = tokenizers.pre_tokenizers
    tokenizer.pre_tokenizer = steps.Sequence(
        [
            steps.Split(tokenizers.Regex(CUTS), "isolated"),
            steps.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|stop|>"],
        initial_alphabet=steps.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    vocab = tokenizer.get_vocab_size() + 40
    files = {
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "<|im_end|>",
            "chat_template": TEMPLATE,
        },
        "generation_config.json": {"eos_token_id": [0, 3]},
        "config.json": {
            "model_type": "qwen3",
            "vocab_size": vocab,
            "hidden_size": WIDTH,
            "intermediate_size": MLP,
            "num_hidden_layers": layers,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": HEAD,
            "tie_word_embeddings": True,
            "max_position_embeddings": 4096,
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))

    layer = {
        "input_layernorm": (WIDTH,),
        "post_attention_layernorm": (WIDTH,),
        "self_attn.q_norm": (HEAD,),
        "self_attn.k_norm": (HEAD,),
        "self_attn.q_proj": (4 * HEAD, WIDTH),
        "self_attn.k_proj": (2 * HEAD, WIDTH),
        "self_attn.v_proj": (2 * HEAD, WIDTH),
        "self_attn.o_proj": (WIDTH, 4 * HEAD),
        "mlp.gate_proj": (MLP, WIDTH),
        "mlp.up_proj": (MLP, WIDTH),
        "mlp.down_proj": (WIDTH, MLP),
    }
    shapes = {"embed_tokens": (vocab, WIDTH), "norm": (WIDTH,)}
    shapes |= {f"layers.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    rng = np.random.default_rng(0)
    weights = {
        f"model.{name}.weight": rng.normal(len(shape) == 1, 0.3, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return folder


def english_config(name, overrides=None):
    """A small experiment in English for the model `name`."""
    settings = {
        "model.name": name,
        "env.size": 4,
        "env.mines": 2,
        "trial.turns": 3,
        "prompt.history_window": 2,
        "prompt.memory_window": 1,
        "prompt.reflect_window": None,
        "prompt.remark_tokens": 40,
        "reply.reasoning": True,
        "reply.max_tokens": 16,
        "reply.reflection_tokens": 20,
        "rollout.lanes": 3,
        "rollout.prefill_lanes": 2,
        "train.tasks": 2,
        "train.trials_per_task": 2,
    }
    if "env.entry" in (overrides := overrides or {}):
        del settings["env.size"], settings["env.mines"]
    return read_config("minesweeper_smol", settings | overrides)
