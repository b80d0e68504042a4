"""A model's folder is read as `transformers` reads it, or refused."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
import tokenizers
import transformers

from lamer_jax import LamerError
from lamer_jax.algorithm.build import assemble
from lamer_jax.text.vocabulary import pretrained
from tests.helpers.algorithms import (
    first_params,
    only_env,
)
from tests.helpers.small_model import TEMPLATE, english_config

MARKERS = ["<think>", "</think>", "<tool_response>", "<|fim_pad|>", "[TOOL]"]
ORDINARY = ["<action>", "</action>", "minefield"]


@pytest.fixture
def folder(small_folder, tmp_path):
    return shutil.copytree(small_folder, tmp_path / "model")


def test_a_tied_head_may_be_repeated_but_not_differ(folder):
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].copy()
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    first_params(assemble(english_config(folder)))
    weights["lm_head.weight"][-1, -1] += 1
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    with pytest.raises(LamerError, match="Set tie_word_embeddings to false"):
        first_params(assemble(english_config(folder)))
    config = json.loads((folder / "config.json").read_text()) | {"tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config))
    head = first_params(assemble(english_config(folder))).head.weight[...]
    np.testing.assert_array_equal(head, weights["lm_head.weight"])


def test_an_adapter_beside_the_weights_is_not_passed_over(folder):
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(LamerError, match="holds an adapter that is not plain LoRA"):
        assemble(english_config(folder))


def test_added_markers_stay_text_and_other_added_tokens_are_used(folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([*MARKERS, *ORDINARY])
    tokenizer.save(str(folder / "tokenizer.json"))
    dialogue = only_env(assemble(english_config(folder, {"reply.reasoning": False}))).dialogue
    words, grammar, find = dialogue.vocabulary, dialogue.grammar, tokenizer.token_to_id

    page = f"A review: {' and '.join(MARKERS)}<|im_end|>"
    assert words.decode(words.encode(page)) == page
    assert not set(words.encode(page)) & set(map(find, [*MARKERS, "<|im_end|>"]))
    assert find("<think>") in words.after  # The template's own stay tokens.

    reply, reference = "<action>(1, 2)</action>", transformers.AutoTokenizer.from_pretrained(folder)
    for text in (reply, "a minefield"):
        assert words.encode(text) == reference.encode(text, add_special_tokens=False)
    # A model that has tokens for the tags may use them under the mask, and is understood.
    state, legal = grammar.start(False), np.ones(17, bool)
    for token in words.encode(reply):
        allowed = grammar.allowed(state, legal, 16)
        assert allowed[token] and not allowed[np.array([*map(find, MARKERS)])].any()
        state = grammar.advance(state, token)
    assert grammar.outcome(state) == 1


@pytest.mark.parametrize(
    ("opening", "expected"),
    [
        ("<think>\n", "<think>\n\n</think>\n\n"),
        ("<seed:think>", "<seed:think>\n</seed:think>\n\n"),
        ("", ""),
    ],
)
def test_a_template_that_always_thinks_is_closed(folder, opening, expected):
    always = TEMPLATE.replace(
        "{% if enable_thinking is false %}<think>\n\n</think>\n\n", "{% if 1 %}{{ X }}"
    )
    (folder / "chat_template.jinja").write_text(always.replace("X", json.dumps(opening)))
    words = pretrained(folder, 9999, [])
    assert words.decode(words.after) == f"<|im_end|>\n<|im_start|>assistant\n{expected}"
